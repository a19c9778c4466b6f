//! Where and how to connect. What psql would do with the same settings is either done, or refused at start-up.

mod parameters;
mod tls;

use std::time::Duration;

use anyhow::{anyhow, ensure};
use deadpool_postgres::ClientWrapper;
use postgres_native_tls::MakeTlsConnector;
use tokio::time::timeout;
use tokio_postgres::Config;
use tokio_postgres::config::SslMode;

use self::parameters::Parameters;
use self::tls::Tls;

/// Where Debian's and PostgreSQL's own builds put the server's socket.
const SOCKET_DIRECTORIES: &str = "/var/run/postgresql,/tmp";
/// For each server, unless `connect_timeout` is given.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// Settings that are accepted only where they ask for what the console does anyway.
const FIXED: &[(&str, &[&str])] = &[
    ("gssencmode", &["disable", "prefer"]),
    ("load_balance_hosts", &["disable"]),
    ("requiressl", &["0"]),
    ("ssl_min_protocol_version", &["TLSv1.2"]),
    ("sslcertmode", &["disable"]),
    ("sslnegotiation", &["postgres"]),
];

#[derive(Clone)]
pub struct Connection {
    /// For each server, each TLS mode, in the order to try them.
    servers: Vec<Vec<Config>>,
    tls: MakeTlsConnector,
}

impl Connection {
    pub fn new(text: &str) -> anyhow::Result<Self> {
        let mut parameters = parameters::read(text, |name| std::env::var(name).ok())?;
        for (name, accepted) in FIXED {
            let value = parameters.remove(*name);
            ensure!(value.is_none_or(|it| accepted.contains(&&*it)), "{name} must be {accepted:?}");
        }
        let name = parameters.remove("fallback_application_name");
        let name = name.unwrap_or(env!("CARGO_PKG_NAME").to_owned());
        parameters.entry("application_name".to_owned()).or_insert(name);
        let (mode, roots) = (parameters.remove("sslmode"), parameters.remove("sslrootcert"));
        let tls = Tls::new(mode.as_deref(), roots.as_deref(), std::env::home_dir().as_deref())?;
        let servers = each_server(&parameters)?.into_iter().map(|server| attempts(server, &tls));
        Ok(Self { servers: servers.collect::<Result<_, _>>()?, tls: tls.connector })
    }

    /// tokio-postgres would wait for ever on a server that accepts and then says nothing, so each is timed here.
    /// If every attempt fails, the error is the first one's.
    pub async fn open(&self) -> anyhow::Result<ClientWrapper> {
        let mut first_error = None;
        for server in &self.servers {
            for config in server {
                let patience = *config.get_connect_timeout().unwrap_or(&CONNECT_TIMEOUT);
                match timeout(patience, config.connect(self.tls.clone())).await {
                    Ok(Ok((client, connection))) => {
                        // The client reports a lost connection, to whoever uses it next.
                        let task = tokio::spawn(async { _ = connection.await });
                        return Ok(ClientWrapper::new(client, task));
                    }
                    Ok(Err(error)) => _ = first_error.get_or_insert(error.into()),
                    Err(_) => {
                        first_error.get_or_insert(anyhow!("no answer in {patience:?}"));
                        break;
                    }
                }
            }
        }
        Err(first_error.unwrap_or(anyhow!("no server is named")))
    }
}

/// The parameters once for each server, with its own entry of the lists. One port serves them all.
fn each_server(parameters: &Parameters) -> anyhow::Result<Vec<Parameters>> {
    let list = |name| parameters.get(name).map_or(vec![], |list| list.split(',').collect());
    let count = list("host").len().max(list("hostaddr").len()).max(1);
    let mut servers = vec![parameters.clone(); count];
    for name in ["host", "hostaddr", "port"] {
        let entries = list(name);
        ensure!(
            [0, count].contains(&entries.len()) || (name == "port" && entries.len() == 1),
            "host, hostaddr and port list different numbers of servers"
        );
        for (server, entry) in servers.iter_mut().zip(entries.iter().cycle()) {
            server.insert(name.to_owned(), (*entry).to_owned());
            server.retain(|_, value| !value.is_empty());
        }
    }
    Ok(servers)
}

/// tokio-postgres reads the keywords, and refuses those that it does not know.
fn attempts(mut server: Parameters, tls: &Tls) -> anyhow::Result<Vec<Config>> {
    let name = server.remove("host");
    let (hosts, modes) = match (name.as_deref(), server.get("hostaddr")) {
        (Some(name), _) if !name.starts_with('/') => (name, tls.modes),
        (directory, None) => (directory.unwrap_or(SOCKET_DIRECTORIES), &[SslMode::Disable][..]),
        // tokio-postgres wants a name for TLS, even one that is not checked.
        (_, Some(address)) => {
            ensure!(!tls.checks_name, "sslmode verify-full needs host");
            (address.as_str(), tls.modes)
        }
    };
    let quote = |value: &str| value.replace('\\', r"\\").replace('\'', r"\'");
    let pairs = server.iter().map(|(name, value)| format!("{name}='{}' ", quote(value)));
    let config: Config = format!("{}host='{}'", String::from_iter(pairs), quote(hosts)).parse()?;
    Ok(modes.iter().map(|mode| config.clone().ssl_mode(*mode).clone()).collect())
}
