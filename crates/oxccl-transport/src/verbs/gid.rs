//! Which of a RoCE port's addresses to use.

use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use super::abi::{self, GidEntry};

/// What the settings prefer. An address that differs is still taken if there is no other.
#[derive(Clone, Copy, Debug, Default)]
pub struct GidPreference {
    /// `NCCL_IB_ADDR_FAMILY`
    pub is_ipv6: bool,
    /// `NCCL_IB_ROCE_VERSION_NUM`
    pub is_version_1: bool,
    /// `NCCL_IB_ADDR_RANGE`
    pub subnet: Option<Subnet>,
}

/// An address and the length of its prefix.
#[derive(Clone, Copy, Debug)]
pub struct Subnet(pub IpAddr, pub u32);

impl Subnet {
    fn holds(self, address: Ipv6Addr) -> bool {
        let (first, free_bits) = match self.0 {
            IpAddr::V4(first) => (first.to_ipv6_mapped(), 32 - self.1),
            IpAddr::V6(first) => (first, 128 - self.1),
        };
        (first.to_bits() ^ address.to_bits()).unbounded_shr(free_bits) == 0
    }
}

impl FromStr for Subnet {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts = text.split_once('/').and_then(|(first, bits)| Some(Self(first.parse().ok()?, bits.parse().ok()?)));
        parts
            .filter(|subnet| subnet.1 <= if subnet.0.is_ipv4() { 32 } else { 128 })
            .ok_or("a subnet, such as 10.1.0.0/16")
    }
}

impl GidPreference {
    /// Lower is better. By default that is what routers carry, and IPv4 first, since every host of a fabric must choose
    /// the same family.
    pub(super) fn rank(&self, entry: &GidEntry) -> [bool; 4] {
        let address = Ipv6Addr::from(entry.gid);
        let version_4 = address.to_ipv4_mapped();
        [
            self.subnet.is_some_and(|subnet| !subnet.holds(address)),
            (entry.gid_type != abi::GID_TYPE_ROCE_V2) != self.is_version_1,
            version_4.map_or(address.is_unicast_link_local(), |address| address.is_link_local()),
            version_4.is_none() != self.is_ipv6,
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_preference_picks_its_address() {
        let addresses = ["fe80::1", "fd00::1", "::ffff:10.0.0.1", "::ffff:10.1.0.1"].map(|text| text.parse().unwrap());
        let entry = |index: usize| {
            let mut entry = GidEntry::default();
            let version = abi::GID_TYPE_ROCE_V2 - 1 + index as u32 % 2;
            (entry.gid, entry.gid_type) = (Ipv6Addr::octets(&addresses[index / 2]), version);
            entry
        };
        let best = |preference: GidPreference| (0..8).min_by_key(|&index| preference.rank(&entry(index))).unwrap();
        let usual = GidPreference::default();
        let within = |subnet: &str| GidPreference { subnet: subnet.parse().ok(), ..usual };
        assert_eq!(best(usual), 5);
        assert_eq!(best(GidPreference { is_ipv6: true, ..usual }), 3);
        assert_eq!(best(GidPreference { is_version_1: true, ..usual }), 4);
        assert_eq!(["10.1.0.0/16", "fd00::/8", "10.2.0.0/16", "::/0"].map(within).map(best), [7, 3, 5, 5]);
        assert!("10.0.0.0/33".parse::<Subnet>().is_err());
    }
}
