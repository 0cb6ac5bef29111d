//! How the sidecar makes the app see its caller's address, though it has no capability.
//!
//! Only a privileged process may connect from an address that is not its own. So the sidecar connects from one that is:
//! the caller's, with its first byte replaced by that of a local network. The replaced byte travels as the packets' time
//! to live, and one of connect-init's rules puts it back. Connection tracking then leads the app's replies to the
//! sidecar.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    ops::RangeInclusive,
};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

pub const LOCAL_IPV4: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(127, 0, 0, 0), 8);
/// IPv6 has only one loopback address, so connect-init makes this reserved network local.
pub const LOCAL_IPV6: Ipv6Net = Ipv6Net::new_assert(Ipv6Addr::new(0x100, 0, 0, 0, 0, 0, 0, 0), 8);

/// The source of the sidecar's connection to the app, for one caller.
#[derive(Debug, PartialEq)]
pub struct Source {
    pub address: IpAddr,
    pub time_to_live: u8,
}

/// The first bytes that a unicast address in the family of `local` can have. Each needs a rule.
pub fn first_bytes(local: IpNet) -> impl Iterator<Item = u8> {
    let ranges: &[RangeInclusive<u8>] = match local {
        // Some clusters give pods addresses from the reserved 240.0.0.0/4.
        IpNet::V4(_) => &[1..=126, 128..=223, 240..=254],
        IpNet::V6(_) => &[0x20..=0x3f, 0xfc..=0xfd],
    };
    ranges.iter().cloned().flatten()
}

/// Gives `None` for an address that no rule restores, such as a link-local one.
pub fn source_for(caller: IpAddr) -> Option<Source> {
    let source = match caller {
        IpAddr::V4(caller) => {
            let address = caller & LOCAL_IPV4.hostmask() | LOCAL_IPV4.network();
            Source { address: address.into(), time_to_live: caller.octets()[0] }
        }
        IpAddr::V6(caller) => {
            let address = caller & LOCAL_IPV6.hostmask() | LOCAL_IPV6.network();
            Source { address: address.into(), time_to_live: caller.octets()[0] }
        }
    };
    let has_a_rule = first_bytes(source.address.into()).any(|first_byte| first_byte == source.time_to_live);
    has_a_rule.then_some(source)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_byte_moves_into_the_time_to_live() {
        let source = |caller: &str| source_for(caller.parse().unwrap());
        let expected = |address: &str, time_to_live| Some(Source { address: address.parse().unwrap(), time_to_live });
        assert_eq!(source("10.244.0.7"), expected("127.244.0.7", 10));
        assert_eq!(source("fd12:244::7"), expected("112:244::7", 0xfd));
        assert_eq!([source("127.0.0.1"), source("fe80::1")], [None, None]);
    }
}
