//! Where and how to connect: a URL, completed by the PG variables, with libpq's meaning of `sslmode`.

use anyhow::{Context as _, bail};
use native_tls::{Certificate, TlsConnector};
use percent_encoding::percent_decode_str;
use postgres_native_tls::MakeTlsConnector;
use tokio_postgres::Config;
use tokio_postgres::config::SslMode;

/// Where Debian's and PostgreSQL's own builds put the server's socket.
const SOCKET_DIRECTORIES: [&str; 2] = ["/var/run/postgresql", "/tmp"];

pub struct Connection {
    pub config: Config,
    pub tls: MakeTlsConnector,
}

impl Connection {
    /// `variable` reads an environment variable.
    pub fn new(
        url: Option<&str>,
        variable: impl Fn(&str) -> Option<String>,
    ) -> anyhow::Result<Self> {
        let variable = |name: &str| variable(name).filter(|value| !value.is_empty());
        let mut url = url.unwrap_or_default().to_owned();
        // tokio-postgres leaves certificates to its caller, and refuses the parameters that describe them.
        let mode = take_parameter(&mut url, "sslmode");
        let roots = take_parameter(&mut url, "sslrootcert").or_else(|| variable("PGSSLROOTCERT"));
        let mut config: Config = url.parse().context("cannot read the connection URL")?;
        complete(&mut config, variable)?;

        // A keyword string, unlike a URL, has set its mode already; `prefer` is also what silence gives.
        let mode = match (mode, config.get_ssl_mode()) {
            (Some(mode), _) => mode,
            (None, SslMode::Disable) => "disable".to_owned(),
            (None, SslMode::Require) => "require".to_owned(),
            (None, _) => variable("PGSSLMODE").unwrap_or_else(|| "prefer".to_owned()),
        };
        let tls = secure(&mut config, &mode, roots.as_deref())?;
        Ok(Self { config, tls })
    }
}

/// Removes a parameter from the URL's query and returns its value.
fn take_parameter(url: &mut String, name: &str) -> Option<String> {
    let (base, query) = url.split_once('?')?;
    let prefix = format!("{name}=");
    let (taken, kept): (Vec<_>, Vec<_>) =
        query.split('&').partition(|pair| pair.starts_with(&prefix));
    let value = percent_decode_str(&taken.last()?[prefix.len()..]).decode_utf8_lossy().into_owned();
    *url = format!("{base}?{}", kept.join("&"));
    Some(value)
}

fn complete(config: &mut Config, variable: impl Fn(&str) -> Option<String>) -> anyhow::Result<()> {
    if config.get_hosts().is_empty() && config.get_hostaddrs().is_empty() {
        let hosts = variable("PGHOST").unwrap_or_else(|| SOCKET_DIRECTORIES.join(","));
        for host in hosts.split(',') {
            config.host(host);
        }
    }
    if let ([], Some(ports)) = (config.get_ports(), variable("PGPORT")) {
        for port in ports.split(',') {
            config.port(port.parse().with_context(|| format!("PGPORT has no port in \"{port}\""))?);
        }
    }
    if let (None, Some(user)) = (config.get_user(), variable("PGUSER")) {
        config.user(user);
    }
    if let (None, Some(password)) = (config.get_password(), variable("PGPASSWORD")) {
        config.password(password);
    }
    if let (None, Some(database)) = (config.get_dbname(), variable("PGDATABASE")) {
        config.dbname(database);
    }
    if let (None, Some(options)) = (config.get_options(), variable("PGOPTIONS")) {
        config.options(options);
    }
    if config.get_application_name().is_none() {
        config.application_name(env!("CARGO_PKG_NAME"));
    }
    Ok(())
}

/// Sets the mode, and builds a connector that trusts `roots` (a PEM file) or else the system's authorities.
fn secure(
    config: &mut Config,
    mode: &str,
    roots: Option<&str>,
) -> anyhow::Result<MakeTlsConnector> {
    let (ssl_mode, check_issuer, check_name) = match mode {
        "disable" => (SslMode::Disable, false, false),
        "allow" | "prefer" => (SslMode::Prefer, roots.is_some(), false),
        "require" => (SslMode::Require, roots.is_some(), false),
        "verify-ca" if roots.is_none() => bail!("sslmode verify-ca needs sslrootcert"),
        "verify-ca" => (SslMode::Require, true, false),
        "verify-full" => (SslMode::Require, true, true),
        _ => bail!("unknown sslmode \"{mode}\""),
    };
    config.ssl_mode(ssl_mode);
    let mut builder = TlsConnector::builder();
    builder.danger_accept_invalid_certs(!check_issuer).danger_accept_invalid_hostnames(!check_name);
    match roots {
        // Anyone can get a certificate from a public authority, so only the name makes it mean something.
        Some("system") if !check_name => bail!("sslrootcert system needs sslmode verify-full"),
        Some("system") | None => {}
        Some(path) => {
            let pem = std::fs::read(path)
                .with_context(|| format!("cannot read sslrootcert \"{path}\""))?;
            builder.disable_built_in_roots(true);
            for certificate in Certificate::stack_from_pem(&pem)? {
                builder.add_root_certificate(certificate);
            }
        }
    }
    Ok(MakeTlsConnector::new(builder.build()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(url: &str, variables: &[(&str, &str)]) -> anyhow::Result<Config> {
        let variable =
            |name: &str| variables.iter().find(|(n, _)| *n == name).map(|(_, v)| v.to_string());
        Ok(Connection::new(Some(url), variable)?.config)
    }

    #[test]
    fn the_url_wins_over_the_variables() {
        let variables = [("PGUSER", "other"), ("PGPASSWORD", "secret"), ("PGPORT", "1")];
        let config = config("postgres://me@db:6543/app", &variables).unwrap();
        assert_eq!(config.get_user(), Some("me"));
        assert_eq!(config.get_ports(), [6543]);
        assert_eq!(config.get_password(), Some(&b"secret"[..]));
    }

    #[test]
    fn sslmode_is_read_from_urls_keywords_and_the_environment() {
        for (url, variable, expected) in [
            ("postgres://db", "", SslMode::Prefer),
            ("postgres://db", "require", SslMode::Require),
            ("postgres://db?sslmode=disable", "require", SslMode::Disable),
            ("postgres://db?user=me&sslmode=verify-full&dbname=app", "", SslMode::Require),
            ("host=db sslmode=require", "disable", SslMode::Require),
        ] {
            let config = config(url, &[("PGSSLMODE", variable)]).unwrap();
            assert_eq!(config.get_ssl_mode(), expected, "{url}");
        }
    }

    #[test]
    fn settings_that_would_check_less_than_they_say_are_refused() {
        for query in ["sslmode=verify", "sslmode=verify-ca", "sslmode=require&sslrootcert=system"] {
            assert!(config(&format!("postgres://db?{query}"), &[]).is_err(), "{query}");
        }
    }
}
