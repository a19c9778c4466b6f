//! `sslmode` and `sslrootcert`, with libpq's meaning.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, bail, ensure};
use native_tls::{Certificate, Protocol, TlsConnector};
use postgres_native_tls::MakeTlsConnector;
use tokio_postgres::config::SslMode;

pub struct Tls {
    /// To be tried in order, on each server that is reached over TCP.
    pub modes: &'static [SslMode],
    pub checks_name: bool,
    pub connector: MakeTlsConnector,
}

impl Tls {
    pub fn new(
        mode: Option<&str>,
        roots: Option<&str>,
        home: Option<&Path>,
    ) -> anyhow::Result<Self> {
        let system = roots == Some("system");
        let mode = mode.unwrap_or(if system { "verify-full" } else { "prefer" });
        let modes: &[_] = match mode {
            "disable" => &[SslMode::Disable],
            "allow" => &[SslMode::Disable, SslMode::Require],
            "prefer" => &[SslMode::Prefer, SslMode::Disable],
            "require" | "verify-ca" | "verify-full" => &[SslMode::Require],
            _ => bail!("unknown sslmode \"{mode}\""),
        };
        let checks_name = mode == "verify-full";
        // Anyone can get a certificate from a public authority, so only the name makes it mean something.
        ensure!(checks_name || !system, "sslrootcert system needs sslmode verify-full");

        let in_home =
            |name| Some(home?.join(".postgresql").join(name)).filter(|path| path.exists());
        let file = if system || mode == "disable" {
            None
        } else {
            roots.map(PathBuf::from).or_else(|| in_home("root.crt"))
        };
        ensure!(file.is_some() || mode != "verify-ca", "sslmode verify-ca needs sslrootcert");
        let checks_issuer = checks_name || file.is_some();
        if checks_issuer && let Some(list) = in_home("root.crl") {
            bail!("the console cannot check the revocation list {}", list.display());
        }

        let mut builder = TlsConnector::builder();
        builder
            .min_protocol_version(Some(Protocol::Tlsv12))
            .danger_accept_invalid_certs(!checks_issuer)
            .danger_accept_invalid_hostnames(!checks_name);
        if let Some(file) = file {
            let pem = std::fs::read(&file)
                .with_context(|| format!("cannot read sslrootcert \"{}\"", file.display()))?;
            builder.disable_built_in_roots(true);
            for certificate in Certificate::stack_from_pem(&pem)? {
                builder.add_root_certificate(certificate);
            }
        }
        Ok(Self { modes, checks_name, connector: MakeTlsConnector::new(builder.build()?) })
    }
}
