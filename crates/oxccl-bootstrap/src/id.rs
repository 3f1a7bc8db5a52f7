//! The id that brings a communicator together, and the secret inside it.

use std::net::{Ipv6Addr, SocketAddr};
use std::ops::Range;
use std::{fmt, io};

use serde::{Deserialize, Serialize};

use crate::Failure;
use crate::net::interfaces::{self, MAX_ADDRESSES};
use crate::secret::Secret;

const MAGIC: &[u8; 7] = b"oxcclid";
const FORMAT: u8 = 2;
const FORMAT_AT: usize = MAGIC.len();
const SECRET_AT: Range<usize> = 8..40;
/// The part of a named id's secret that follows from the name alone.
const TAG_AT: Range<usize> = 24..32;
const ROOT_AT: Range<usize> = 40..124;
const CHECK_AT: Range<usize> = 124..128;

/// Names a communicator, and is the password to it. Whoever makes one need not be a rank, nor, on one host, stay alive.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct UniqueId {
    pub(crate) secret: Secret,
    pub(crate) root: Root,
    /// Set if each rank works the id out for itself, so that they can get different ones.
    pub(crate) key: Option<KeySource>,
}

/// How ranks came by the key of a [named](UniqueId::named) id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum KeySource {
    /// The user or the launcher gave it to each. One with another key is a stranger, and fails alone.
    Given,
    /// Each read a file that their hosts are only assumed to share. One with another key fails all.
    Assumed,
}

/// Where ranks on several hosts meet.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Root {
    pub kind: RootKind,
    /// Ranks on this machine first try to meet without the network. Zero if it is not known.
    #[serde(with = "postcard::fixint::le")]
    pub machine: u64,
    /// Addresses in IPv6's form, and their ports, which are zero in unused places.
    addresses: [([u8; 16], [u8; 2]); MAX_ADDRESSES],
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum RootKind {
    /// The id works on one machine only.
    #[default]
    None,
    /// The process that made the id.
    Maker,
    /// Rank 0, where its process listens already.
    RankZero,
    /// Rank 0, which opens these ports for the purpose.
    RankZeroAtPort,
}

impl Root {
    pub fn new(kind: RootKind, machine: u64, addresses: &[SocketAddr]) -> Self {
        let mut root = Self { kind, machine, ..Self::default() };
        for (place, address) in root.addresses.iter_mut().zip(addresses) {
            let ip = match address {
                SocketAddr::V4(address) => address.ip().to_ipv6_mapped(),
                SocketAddr::V6(address) => *address.ip(),
            };
            *place = (ip.octets(), address.port().to_le_bytes());
        }
        root
    }

    pub fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        let read = |&(ip, port)| SocketAddr::new(Ipv6Addr::from(ip).to_canonical(), u16::from_le_bytes(port));
        self.addresses.iter().map(read).filter(|address| address.port() != 0)
    }
}

impl UniqueId {
    fn of(secret: Secret) -> Self {
        Self { secret, root: Root::default(), key: None }
    }

    /// A new random id, for ranks on one machine.
    pub fn generate() -> io::Result<Self> {
        Secret::generate().map(Self::of)
    }

    /// The id for `name`, the same in every process of one machine. It is as hard to guess as `name` is.
    pub fn from_name(name: &str) -> Self {
        Self::of(Secret([0; 32]).derive("name", name.as_bytes()))
    }

    /// The id for the job `name`, as hard to guess as `key` is. Ranks with the same name and different keys find one
    /// another only to say so.
    pub fn named(name: &str, key: &str, source: KeySource) -> Self {
        let mut id = Self::from_name(key).derive(name.as_bytes());
        id.secret.0[TAG_AT].copy_from_slice(&Self::from_name(name).secret.0[TAG_AT]);
        Self { key: Some(source), ..id }
    }

    /// What all know who know the name of a named id.
    pub(crate) fn public_secret(&self) -> Secret {
        Secret([0; 32]).derive("tag", &self.secret.0[TAG_AT])
    }

    /// The id of an offspring communicator on one machine, the same for all who know this id and `label`.
    pub fn derive(&self, label: &[u8]) -> Self {
        Self::of(self.secret.derive("derive", label))
    }

    /// This id for ranks on any hosts, which meet at rank 0. It listens at those of the first four `addresses` that it
    /// can.
    pub fn served_at(&self, addresses: &[SocketAddr]) -> Self {
        let is_here = addresses.iter().any(|address| interfaces::is_own(address.ip()));
        let machine = if is_here { interfaces::machine() } else { 0 };
        Self { root: Root::new(RootKind::RankZeroAtPort, machine, addresses), ..*self }
    }

    pub(crate) fn at_rank_zero(&self, addresses: &[SocketAddr]) -> Self {
        Self { root: Root::new(RootKind::RankZero, 0, addresses), ..*self }
    }

    /// Whether the two name one communicator, wherever its ranks are to meet.
    pub fn is_for_same_comm(&self, other: &Self) -> bool {
        self.secret == other.secret
    }

    /// The form to send to other ranks.
    pub fn to_bytes(&self) -> [u8; 128] {
        let mut bytes = [0; 128];
        bytes[..FORMAT_AT].copy_from_slice(MAGIC);
        bytes[FORMAT_AT] = FORMAT;
        bytes[SECRET_AT].copy_from_slice(&self.secret.0);
        postcard::to_slice(&(self.root, self.key), &mut bytes[ROOT_AT]).expect("a root has a fixed length, which fits");
        let check = checksum(&bytes);
        bytes[CHECK_AT].copy_from_slice(&check);
        bytes
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8; 128]) -> Result<Self, Failure> {
        if !bytes.starts_with(MAGIC) {
            return Err(Failure::invalid_argument(
                "the unique id was not made by oxccl: it is uninitialised, damaged or from another library",
            ));
        }
        if bytes[FORMAT_AT] != FORMAT {
            return Err(Failure::invalid_argument(format!(
                "the unique id has format {}, and this version of oxccl reads format {FORMAT}",
                bytes[FORMAT_AT]
            )));
        }
        let root = postcard::from_bytes(&bytes[ROOT_AT]).ok().filter(|_| bytes[CHECK_AT] == checksum(bytes));
        let (root, key) = root
            .ok_or_else(|| Failure::invalid_argument("the unique id is damaged: were all 128 bytes of it copied?"))?;
        let mut secret = Secret([0; 32]);
        secret.0.copy_from_slice(&bytes[SECRET_AT]);
        Ok(Self { secret, root, key })
    }
}

fn checksum(bytes: &[u8; 128]) -> [u8; 4] {
    let [a, b, c, d, ..] = Secret([0; 32]).sign("checksum", &[&bytes[..CHECK_AT.start]]);
    [a, b, c, d]
}

impl fmt::Debug for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "UniqueId({})", self.secret.public_name())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn ids_are_equal_only_when_made_alike() {
        let named = UniqueId::from_name("job");
        assert_eq!(named.derive(b"a"), UniqueId::from_name("job").derive(b"a"));
        let other = UniqueId::from_name("job2");
        let [first, second] = [(); 2].map(|()| UniqueId::generate().unwrap());
        let ids = [named, other, named.derive(b""), named.derive(b"a"), other.derive(b"a"), first, second];
        assert_eq!(HashSet::from(ids).len(), ids.len());
    }

    #[test]
    fn bytes_round_trip_and_damage_is_named() {
        let addresses = ["10.0.0.1:1", "[fd00::1]:65535", "127.0.0.1:256", "[::1]:2"].map(|text| text.parse().unwrap());
        let id = UniqueId::named("job", "key", KeySource::Assumed).at_rank_zero(&addresses);
        assert_eq!(UniqueId::from_bytes(&id.to_bytes()), Ok(id));
        assert!(id.root.addresses().eq(addresses));
        for (at, cause) in [
            (0, "not made by oxccl"),
            (FORMAT_AT, "format 0"),
            (20, "damaged"),
            (60, "damaged"),
            (127, "all 128 bytes"),
        ] {
            let mut bytes = id.to_bytes();
            bytes[at] ^= 2;
            assert!(UniqueId::from_bytes(&bytes).unwrap_err().message.contains(cause));
        }
    }

    #[test]
    fn debug_hides_the_secret() {
        let shown = format!("{:?}", UniqueId::of(Secret([0xab; 32])));
        assert!(!shown.contains("abab") && !shown.contains("171, 171"), "{shown}");
    }
}
