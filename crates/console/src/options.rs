//! The command line.

use std::net::SocketAddr;
use std::num::NonZeroUsize;

use clap::Parser;

use crate::context::Proxies;

#[derive(Parser)]
#[command(version, about)]
pub struct Options {
    /// Connection URL, such as postgres://console@db/app?sslmode=verify-full. What it leaves out comes from
    /// PGHOST, PGPORT, PGUSER, PGPASSWORD, PGDATABASE, PGOPTIONS, PGSSLMODE and PGSSLROOTCERT
    pub url: Option<String>,

    /// Address to listen on; port 0 picks a free port. Any address but loopback needs a token
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8429")]
    pub listen: SocketAddr,

    /// Secret of at least 16 characters that every request must carry
    #[arg(long, env = "RATE_LIMIT_CONSOLE_TOKEN", hide_env_values = true)]
    pub token: Option<String>,

    /// Most database connections that /check uses at once
    #[arg(long, value_name = "N", default_value = "8")]
    pub pool_size: NonZeroUsize,

    #[command(flatten)]
    pub proxies: Proxies,
}
