//! A connection string and the PG variables, as libpq's keywords and their values.
//!
//! tokio-postgres has a reader too, but it refuses `verify-full`, gives each host of a URL a port, and cannot say
//! what was left out. No error here quotes the string, which may hold a password.

use std::collections::BTreeMap;

use anyhow::{Context as _, ensure};
use percent_encoding::percent_decode_str;
use regex_lite::Regex;

pub type Parameters = BTreeMap<String, String>;

/// The keywords that have a variable. Those that the console cannot honour are here to be refused, and not ignored.
const WITH_VARIABLE: &str = "application_name channel_binding connect_timeout dbname gssencmode host hostaddr \
    load_balance_hosts options passfile password port require_auth requirepeer requiressl service sslcert \
    sslcertmode sslcrl sslcrldir sslkey ssl_max_protocol_version ssl_min_protocol_version sslmode \
    sslnegotiation sslrootcert target_session_attrs user";

const URL: &str = r"(?sx) ^postgres(?:ql)?://
    (?: (?<user>[^:@/]*) (?: :(?<password>[^@/]*) )? @ )?
    (?<servers>[^/?]*) (?: /(?<dbname>[^?]*) )? (?: \?(?<query>.*) )? $";
const SERVER: &str = r"(?:^|,)(?:\[(?<address>[^\]]*)\]|(?<name>[^:,]*)):?(?<port>[^,]*)";
const PAIR: &str = r"(?s)\s*(?<name>\w+)\s*=\s*(?:'(?<quoted>(?:\\.|[^'\\])*)'|(?<bare>(?:\\.|[^\s'\\])(?:\\.|[^\s\\])*)|$)\s*";

/// `text` is a URL, `keyword=value` pairs, or the name of a database. Empty values are left out.
pub fn read(text: &str, variable: impl Fn(&str) -> Option<String>) -> anyhow::Result<Parameters> {
    let mut parameters = if text.is_empty() || text.contains('=') || text.contains("://") {
        from_url(text)?.map_or_else(|| from_keywords(text), Ok)?
    } else {
        Parameters::from([("dbname".to_owned(), text.to_owned())])
    };
    for keyword in WITH_VARIABLE.split_whitespace() {
        if let Some(value) = variable(&variable_of(keyword)) {
            parameters.entry(keyword.to_owned()).or_insert(value);
        }
    }
    parameters.retain(|_, value| !value.is_empty());
    Ok(parameters)
}

fn variable_of(keyword: &str) -> String {
    match keyword {
        "application_name" => "PGAPPNAME".to_owned(),
        "connect_timeout" => "PGCONNECT_TIMEOUT".to_owned(),
        "dbname" => "PGDATABASE".to_owned(),
        _ => format!("PG{}", keyword.replace('_', "").to_uppercase()),
    }
}

fn from_url(text: &str) -> anyhow::Result<Option<Parameters>> {
    let Some(url) = Regex::new(URL)?.captures(text) else { return Ok(None) };
    let part = |name| url.name(name).map_or("", |found| found.as_str());
    let server = Regex::new(SERVER)?;
    let list = |column| server.replace_all(part("servers"), column);
    let (hosts, ports) = (list(",$address$name"), list(",$port"));
    let mut pairs = vec![("host", &hosts[1..]), ("port", &ports[1..])];
    pairs.extend(["user", "password", "dbname"].map(|name| (name, part(name))));
    pairs.retain(|(_, value)| !value.is_empty());
    for pair in part("query").split_terminator('&') {
        pairs.push(match pair {
            "ssl=true" => ("sslmode", "require"),
            _ => pair.split_once('=').context("a parameter of the URL has no \"=\"")?,
        });
    }
    let decode = |text| anyhow::Ok(percent_decode_str(text).decode_utf8()?.into_owned());
    pairs.into_iter().map(|(name, value)| Ok(Some((decode(name)?, decode(value)?)))).collect()
}

fn from_keywords(text: &str) -> anyhow::Result<Parameters> {
    let (pair, escape) = (Regex::new(PAIR)?, Regex::new(r"(?s)\\(.)")?);
    ensure!(pair.replace_all(text, "").is_empty(), "it is neither a URL nor keyword=value pairs");
    let pairs = pair.captures_iter(text).map(|pair| {
        let value = pair.name("quoted").or(pair.name("bare")).map_or("", |found| found.as_str());
        (pair["name"].to_owned(), escape.replace_all(value, "$1").into_owned())
    });
    Ok(pairs.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listed(text: &str) -> String {
        let port = |name: &str| (name == "PGPORT").then(|| "1".to_owned());
        let pairs = read(text, port).unwrap().into_iter();
        pairs.map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join("|")
    }

    #[test]
    fn each_form_is_read_and_wins_over_the_variables() {
        for (text, expected) in [
            ("", "port=1"),
            ("app", "dbname=app|port=1"),
            ("postgres://db", "host=db|port=1"),
            ("postgres://db:2?port=3&ssl=true", "host=db|port=3|sslmode=require"),
            (
                "postgres://me:a%40?b@[::1]:2,db/x",
                "dbname=x|host=::1,db|password=a@?b|port=2,|user=me",
            ),
            ("postgresql://%2Ftmp/x?user=a@b", "dbname=x|host=/tmp|port=1|user=a@b"),
            (r"host = db password='a \' b=' port='' user=x\ y", "host=db|password=a ' b=|user=x y"),
        ] {
            assert_eq!(listed(text), expected, "{text}");
        }
    }

    #[test]
    fn broken_strings_are_refused() {
        for text in ["host='db", "host=db secret port=1", "postgres://db?x", "mysql://me:pw@db"] {
            assert!(read(text, |_| None).is_err(), "{text}");
        }
    }
}
