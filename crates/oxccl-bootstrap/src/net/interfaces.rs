//! Which machine this is, and the addresses at which others may reach it.

use std::ffi::CStr;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::{fs, io};

use oxccl_os::while_trying;
use serde::{Deserialize, Serialize};

/// The most addresses at which a process listens: as many as fit in a unique id.
pub(crate) const MAX_ADDRESSES: usize = 4;
/// Bridges that most hosts have, with the same addresses on each.
const BRIDGES: [&str; 3] = ["docker", "virbr", "br-"];
/// Tunnels and containers' networks. Their packets leave through another interface, or not at all.
const OVERLAYS: [&str; 14] = [
    "cali",
    "cilium",
    "cni",
    "dummy",
    "flannel",
    "kube",
    "lxc",
    "tailscale",
    "tap",
    "tun",
    "vxlan",
    "weave",
    "wg",
    "zt",
];

/// A network interface, as its rank describes it to others.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Interface {
    /// Such as `eth0`.
    pub name: String,
    /// One at which the rank listens.
    pub address: IpAddr,
    /// Its line rate, if the kernel knows.
    pub megabits: Option<u32>,
}

/// The interfaces that have `addresses`, each once, without those that are no path to other hosts by themselves.
pub(crate) fn physical(addresses: impl Iterator<Item = IpAddr>) -> Vec<Interface> {
    let (running, mut found) = (running().unwrap_or_default(), Vec::<Interface>::new());
    for address in addresses.filter(|address| !address.is_loopback()) {
        // An alias, such as `eth0:1`, is its interface.
        let name = running.iter().find(|(_, own)| *own == address).and_then(|(name, _)| name.split(':').next());
        let is_virtual = |name: &str| BRIDGES.iter().chain(&OVERLAYS).any(|prefix| name.starts_with(prefix));
        if let Some(name) = name.filter(|name| !is_virtual(name) && found.iter().all(|other| other.name != *name)) {
            let speed = fs::read_to_string(format!("/sys/class/net/{name}/speed"));
            found.push(Interface {
                name: name.into(),
                address,
                megabits: speed.ok().and_then(|it| it.trim().parse().ok()),
            });
        }
    }
    found
}

/// The same for processes that reach one another's Unix sockets. Never zero.
pub(crate) fn machine() -> u64 {
    let boot = fs::read("/proc/sys/kernel/random/boot_id");
    let boot = boot.unwrap_or_else(|_| rustix::system::uname().nodename().to_bytes().into());
    digest((boot, oxccl_os::socket_name::scope())).max(1)
}

/// The same in every process of one build.
pub(crate) fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

pub(crate) fn is_own(address: IpAddr) -> bool {
    UdpSocket::bind((address, 0)).is_ok()
}

/// A version of IP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum IpFamily {
    /// IPv4.
    V4,
    /// IPv6.
    V6,
}

impl IpFamily {
    /// Its name in `NCCL_SOCKET_FAMILY`.
    pub fn name(self) -> &'static str {
        ["AF_INET", "AF_INET6"][self as usize]
    }
}

/// The addresses at which a process may listen.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct InterfaceFilter {
    pub(crate) names: Option<String>,
    pub(crate) family: Option<IpFamily>,
}

/// From a value of `NCCL_SOCKET_IFNAME`.
impl From<Option<&str>> for InterfaceFilter {
    fn from(names: Option<&str>) -> Self {
        Self { names: names.map(Into::into), family: None }
    }
}

impl InterfaceFilter {
    /// Why it leaves no interface on this host, or else each name that it asks for in vain.
    pub fn flaws(&self) -> Vec<String> {
        let (Some(names), Ok(running)) = (&self.names, running()) else { return Vec::new() };
        if let Err(error) = choose(running.clone(), self) {
            return vec![format!("a job on several hosts would fail: {error}")];
        }
        let (mode, list) = names.split_at(usize::from(names.starts_with('=')));
        let is_vain =
            |entry: &&str| running.iter().all(|(name, _)| preference(Some(&format!("{mode}{entry}")), name).is_none());
        let vain =
            list.split(',').map(str::trim).filter(|entry| !entry.is_empty() && !names.starts_with('^')).filter(is_vain);
        vain.map(|entry| format!("NCCL_SOCKET_IFNAME names {entry:?}, but no such interface is up on this host"))
            .collect()
    }
}

/// The addresses that `filter` allows, best first.
pub(crate) fn chosen(filter: &InterfaceFilter) -> io::Result<Vec<IpAddr>> {
    choose(running()?, filter)
}

fn choose(mut interfaces: Vec<(String, IpAddr)>, filter: &InterfaceFilter) -> io::Result<Vec<IpAddr>> {
    let (family, filter) = (filter.family, filter.names.as_deref());
    // A link-local address means nothing without the caller's own interface.
    interfaces.retain(|(_, address)| !matches!(address, IpAddr::V6(address) if address.is_unicast_link_local()));
    interfaces.retain(|(_, address)| family.is_none_or(|family| address.is_ipv6() == (family == IpFamily::V6)));
    let mut allowed: Vec<_> = interfaces
        .iter()
        .filter_map(|(name, address)| {
            let is_bridge = BRIDGES.iter().any(|bridge| name.starts_with(bridge));
            let is_infiniband = name.starts_with("ib");
            let order =
                (address.is_loopback(), preference(filter, name)?, is_bridge, !is_infiniband, address.is_ipv6());
            Some((order, *address))
        })
        .collect();
    allowed.sort_by_key(|&(order, _)| order);
    let Some(&(_, best)) = allowed.first() else {
        let mut names: Vec<_> = interfaces.iter().map(|(name, _)| &**name).collect();
        names.sort_unstable();
        names.dedup();
        let cause = match filter {
            Some(filter) => format!("NCCL_SOCKET_IFNAME is {filter:?}, which leaves none of the interfaces {names:?}"),
            None => "no network interface is up".into(),
        };
        let family = family.map(|family| format!(" with NCCL_SOCKET_FAMILY={}", family.name()));
        return Err(io::Error::other(cause + &family.unwrap_or_default()));
    };
    // Loopback is the last resort. InfiniBand leaves a place for a network that every host is on.
    allowed.retain(|(_, address)| address.is_loopback() == best.is_loopback());
    if let Some(plain) = allowed.iter().position(|&((_, _, is_bridge, is_plain, _), _)| is_plain && !is_bridge) {
        allowed.swap(plain, plain.min(MAX_ADDRESSES - 1));
    }
    Ok(allowed.into_iter().map(|(_, address)| address).take(MAX_ADDRESSES).collect())
}

/// The place of `name` in the filter's list, unless the filter rules it out.
fn preference(filter: Option<&str>, name: &str) -> Option<usize> {
    let Some(filter) = filter else { return Some(0) };
    let (excludes, list) = filter.strip_prefix('^').map_or((false, filter), |rest| (true, rest));
    let (is_exact, list) = list.strip_prefix('=').map_or((false, list), |rest| (true, rest));
    let mut entries = list.split(',').map(str::trim).filter(|entry| !entry.is_empty());
    let place = entries.position(|entry| if is_exact { name == entry } else { name.starts_with(entry) });
    if excludes { place.is_none().then_some(0) } else { place }
}

fn running() -> io::Result<Vec<(String, IpAddr)>> {
    const IN_SERVICE: u32 = (libc::IFF_UP | libc::IFF_RUNNING) as u32;
    let (mut list, mut found) = (std::ptr::null_mut(), Vec::new());
    // SAFETY: libc's list is read as getifaddrs(3) describes it, each address as the type of its family, and then
    // freed.
    unsafe {
        if libc::getifaddrs(&mut list) != 0 {
            return Err(while_trying("list the network interfaces")(io::Error::last_os_error()));
        }
        for entry in std::iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref()) {
            let address = entry.ifa_addr;
            let address = match address.as_ref().map(|address| address.sa_family.into()) {
                _ if entry.ifa_flags & IN_SERVICE != IN_SERVICE => continue,
                Some(libc::AF_INET) => {
                    Ipv4Addr::from((*address.cast::<libc::sockaddr_in>()).sin_addr.s_addr.to_ne_bytes()).into()
                }
                Some(libc::AF_INET6) => {
                    Ipv6Addr::from((*address.cast::<libc::sockaddr_in6>()).sin6_addr.s6_addr).into()
                }
                _ => continue,
            };
            found.push((CStr::from_ptr(entry.ifa_name).to_string_lossy().into_owned(), address));
        }
        libc::freeifaddrs(list);
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choice(interfaces: &str, filter: impl Into<InterfaceFilter>) -> io::Result<String> {
        let pairs = interfaces.split(' ').map(|pair| pair.split_once('=').unwrap());
        let chosen =
            choose(pairs.map(|(name, address)| (name.into(), address.parse().unwrap())).collect(), &filter.into())?;
        Ok(chosen.iter().map(ToString::to_string).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn the_filter_has_prefixes_exact_names_and_exclusions() {
        let host = "lo=127.0.0.1 docker0=172.17.0.1 eth1=fd00::1 eth1=fe80::1 eth10=10.0.0.1 ib0=10.1.0.1";
        for (filter, expected) in [
            (None, "10.1.0.1 10.0.0.1 fd00::1 172.17.0.1"),
            (Some("eth1"), "10.0.0.1 fd00::1"),
            (Some("=eth1"), "fd00::1"),
            (Some("=eth1, ib0,"), "fd00::1 10.1.0.1"),
            (Some("^eth,docker"), "10.1.0.1"),
            (Some("^=eth1,ib0"), "10.0.0.1 172.17.0.1"),
            (Some("lo"), "127.0.0.1"),
        ] {
            assert_eq!(choice(host, filter).unwrap(), expected, "{filter:?}");
        }
        let refusal = choice(host, Some("=eth")).unwrap_err().to_string();
        assert!(refusal.contains(r#""=eth""#) && refusal.contains(r#""eth1", "eth10""#), "{refusal}");
    }

    #[test]
    fn a_family_leaves_out_the_other() {
        let of = |family, host| choice(host, InterfaceFilter { names: None, family: Some(family) });
        let host = "eth0=10.0.0.1 eth0=fd00::1";
        assert_eq!([IpFamily::V4, IpFamily::V6].map(|family| of(family, host).unwrap()), ["10.0.0.1", "fd00::1"]);
        assert!(of(IpFamily::V6, "eth0=10.0.0.1").unwrap_err().to_string().ends_with("NCCL_SOCKET_FAMILY=AF_INET6"));
    }

    #[test]
    fn many_infiniband_ports_leave_a_place_for_ethernet() {
        let host = "ib0=10.1.0.1 ib1=10.1.0.2 ib2=10.1.0.3 ib3=10.1.0.4 ib4=10.1.0.5 eth0=10.0.0.1";
        assert_eq!(choice(host, None).unwrap(), "10.1.0.1 10.1.0.2 10.1.0.3 10.0.0.1");
    }
}
