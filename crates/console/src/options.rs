//! The command line.

use std::net::SocketAddr;
use std::num::NonZeroUsize;

use clap::Parser;

use crate::check::Proxies;

#[derive(Parser)]
#[command(version, about)]
pub struct Options {
    /// Connection URL, such as postgres://console@db/app?sslmode=verify-full. Keyword pairs and the PG
    /// variables work too, as they do for psql
    pub url: Option<String>,

    /// Address to listen on; port 0 picks a free port. Any address but loopback needs a token
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8429")]
    pub listen: SocketAddr,

    /// Secret of at least 16 characters that every request must carry
    #[arg(long, env = "RATE_LIMIT_CONSOLE_TOKEN", hide_env_values = true)]
    pub token: Option<String>,

    /// Another secret, which opens /check and nothing else. Give this one to proxies
    #[arg(long, env = "RATE_LIMIT_CONSOLE_CHECK_TOKEN", hide_env_values = true)]
    pub check_token: Option<String>,

    /// Let the page reset, block, override, exempt, ban, credit and pause
    #[arg(long)]
    pub allow_actions: bool,

    /// Most database connections that /check uses at once. With few, its batches are larger and cheaper
    #[arg(long, value_name = "N", default_value = "3")]
    pub pool_size: NonZeroUsize,

    #[command(flatten)]
    pub proxies: Proxies,
}
