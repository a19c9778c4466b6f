//! IP addresses and ranges of them, however they are spelled.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use crate::error::{Error, Result, quoted};

/// How many bits of an IPv6 address say that the rest is an IPv4 address.
const MAPPED_PREFIX: u8 = 96;

/// A CIDR range. One address is the narrowest range.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Network {
    pub is_v6: bool,
    /// The first address, from the highest bit down in both families.
    pub bits: u128,
    pub prefix: u8,
}

impl Network {
    /// One address, with or without brackets, a port or a host's mask.
    pub(crate) fn address(text: &str) -> Option<Self> {
        Self::range(text).ok().flatten().filter(|network| network.prefix == network.width())
    }

    /// An address or a range. `None` if the text does not start with an address.
    pub(crate) fn range(text: &str) -> Result<Option<Self>> {
        let text = text.trim();
        let (host, prefix) = text.split_once('/').map_or((text, None), |(a, b)| (a, Some(b)));
        let bare = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host);
        let address = bare.parse().or_else(|_| host.parse().map(|socket: SocketAddr| socket.ip()));
        let Some(address): Option<IpAddr> = address.ok() else { return Ok(None) };
        let whole = match address.to_canonical() {
            IpAddr::V4(v4) => {
                Self { is_v6: false, bits: u128::from(v4.to_bits()) << MAPPED_PREFIX, prefix: 32 }
            }
            IpAddr::V6(v6) => Self { is_v6: true, bits: v6.to_bits(), prefix: 128 },
        };
        let Some(prefix) = prefix else { return Ok(Some(whole)) };
        let mapped = if address.is_ipv6() && !whole.is_v6 { MAPPED_PREFIX } else { 0 };
        let prefix = prefix.parse::<u8>().ok().and_then(|prefix| prefix.checked_sub(mapped));
        let network = prefix.filter(|&prefix| prefix <= whole.prefix).map(|it| whole.widen(it));
        match network {
            Some(network) if network.bits == whole.bits => Ok(Some(network)),
            Some(network) => {
                Err(Error::invalid(format!("{} has bits set beyond its prefix", quoted(text)))
                    .hint(format!("The range that it lies in is {network}.")))
            }
            None => Err(Error::invalid(format!("{} has no valid prefix length", quoted(text)))),
        }
    }

    fn width(self) -> u8 {
        if self.is_v6 { 128 } else { 32 }
    }

    /// The range with this shorter prefix that it lies in.
    pub fn widen(self, prefix: u8) -> Self {
        let host = u128::MAX.checked_shr(prefix.into()).unwrap_or(0);
        Self { bits: self.bits & !host, prefix, ..self }
    }
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_v6 {
            Ipv6Addr::from_bits(self.bits).fmt(f)?;
        } else {
            Ipv4Addr::from_bits((self.bits >> MAPPED_PREFIX) as u32).fmt(f)?;
        }
        if self.prefix < self.width() { write!(f, "/{}", self.prefix) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_have_one_spelling() {
        for (text, canonical) in [
            ("::ffff:192.0.2.0/120", "192.0.2.0/24"),
            ("0.0.0.0/0", "0.0.0.0/0"),
            ("2001:DB8:0::/32", "2001:db8::/32"),
            ("[::1]:80", "::1"),
        ] {
            assert_eq!(Network::range(text).unwrap().unwrap().to_string(), canonical);
        }
        for text in ["192.0.2.1/24", "192.0.2.0/33", "192.0.2.0/", "::ffff:0.0.0.0/95"] {
            assert!(Network::range(text).is_err(), "{text}");
        }
        assert_eq!(Network::range("a/b"), Ok(None));
    }
}
