//! What the two ends of a wire tell each other, and the sizes on which they agree. Words are little-endian.

use std::io;

use super::abi;
pub use super::queues::{Address, Remote};
use oxccl_bootstrap::wire::{EAGER_BYTES, Tag, WireError};

/// Records start at multiples of this, which bounds their number in the ring.
pub const UNIT: usize = 1024;
/// The ring of records at each end.
pub const RING_BYTES: usize = 160 * UNIT;
/// The largest record. One that starts near the ring's end runs on past it, into as much spare room.
pub const RECORD_BYTES: usize = 32 * UNIT;
/// The most data in a record.
pub const CARRIED_BYTES: usize = RECORD_BYTES - Record::BYTES;
/// A message up to this size goes into the ring without a grant.
pub const UNGRANTED_BYTES: usize = 2 * EAGER_BYTES;
/// The most that one grant covers.
pub const PLACE_BYTES: usize = 4 << 20;
/// The most grants that are open at once.
pub const GRANTS: usize = 64;

/// Where the grants are in a wire's pages, after the ring.
pub const GRANTS_AT: usize = RING_BYTES + RECORD_BYTES;
/// The end of what the peer writes there.
pub const SHARED_BYTES: usize = GRANTS_AT + GRANTS * Grant::BYTES;

/// The error for a peer that does not keep to this file.
pub fn violation(what: &str) -> WireError {
    WireError::Broken(io::Error::new(io::ErrorKind::InvalidData, format!("the peer sent {what}")))
}

fn encode<const WORDS: usize, const BYTES: usize>(words: [u64; WORDS]) -> [u8; BYTES] {
    words.map(u64::to_le_bytes).as_flattened().try_into().expect("eight bytes a word")
}

fn decode<const WORDS: usize>(bytes: &[u8]) -> [u64; WORDS] {
    std::array::from_fn(|index| u64::from_le_bytes(bytes.as_chunks().0[index]))
}

/// What both ends must agree on about a message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Label {
    pub tag: Tag,
    pub bytes: u64,
}

/// The header of a record in the ring. A large message opens with one that accounts for no bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Record {
    pub label: Label,
    /// The next bytes of the message, which follow this header.
    pub carried: u32,
    /// The next bytes of the message, which have been written to the oldest open grant.
    pub placed: u32,
}

impl Record {
    pub const BYTES: usize = 32;

    pub fn encode(self) -> [u8; Self::BYTES] {
        let Label { tag, bytes } = self.label;
        encode([tag[0], tag[1], bytes, u64::from(self.carried) | u64::from(self.placed) << 32])
    }

    pub fn decode(bytes: [u8; Self::BYTES]) -> Self {
        let [first, second, bytes, counts] = decode(&bytes);
        Self { label: Label { tag: [first, second], bytes }, carried: counts as u32, placed: (counts >> 32) as u32 }
    }

    /// How much of the ring it takes.
    pub fn footprint(self) -> usize {
        (Self::BYTES + self.carried as usize).next_multiple_of(UNIT)
    }
}

/// The receiver's leave to send the next bytes of a large message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Grant {
    /// How many messages came before it.
    pub number: u64,
    pub label: Label,
    pub bytes: usize,
    /// Where they go, unless into records.
    pub place: Option<Remote>,
}

impl Grant {
    pub const BYTES: usize = 64;

    pub fn encode(self) -> [u8; Self::BYTES] {
        let (Label { tag, bytes }, Remote { address, key }) = (self.label, self.place.unwrap_or_default());
        encode([
            self.number,
            tag[0],
            tag[1],
            bytes,
            self.bytes as u64,
            self.place.is_some().into(),
            address,
            key.into(),
        ])
    }

    pub fn decode(bytes: [u8; Self::BYTES]) -> Result<Self, WireError> {
        let [number, first, second, all, bytes, is_placed, address, key] = decode(&bytes);
        if !(1..=PLACE_BYTES as u64).contains(&bytes) {
            return Err(violation("a grant of an impossible size"));
        }
        let place = (is_placed != 0).then_some(Remote { address, key: key as u32 });
        Ok(Self { number, label: Label { tag: [first, second], bytes: all }, bytes: bytes as usize, place })
    }
}

/// The immediate data of a write, which wakes the peer: what has just become complete there.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Notice {
    pub records: u8,
    pub grants: u8,
    /// Units of the ring that the peer may fill again.
    pub credits: u16,
}

impl Notice {
    pub fn encode(self) -> u32 {
        u32::from(self.records) | u32::from(self.grants) << 8 | u32::from(self.credits) << 16
    }

    pub fn decode(immediate: u32) -> Self {
        let word = u32::from_be(immediate);
        Self { records: word as u8, grants: (word >> 8) as u8, credits: (word >> 16) as u16 }
    }
}

/// What each end sends first, over the stream.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Hello {
    pub address: Address,
    pub pages: Remote,
}

impl Hello {
    pub const BYTES: usize = 88;
    const MAGIC: u64 = u64::from_le_bytes(*b"oxcclRC1");

    pub fn encode(self) -> [u8; Self::BYTES] {
        let Address { is_roce, is_global, mtu, lid, gid, number, first_packet } = self.address;
        let ([subnet, host], Remote { address, key }) = (decode(&gid), self.pages);
        let [roce, global, mtu, lid, number, first, key] =
            [is_roce.into(), is_global.into(), mtu, lid.into(), number, first_packet, key].map(u64::from);
        encode([Self::MAGIC, roce, global, mtu, lid, subnet, host, number, first, address, key])
    }

    pub fn decode(bytes: [u8; Self::BYTES]) -> Option<Self> {
        let [magic, roce, global, mtu, lid, subnet, host, number, first, address, key] = decode(&bytes);
        let field = |word: u64| (word < 1 << 24).then_some(word as u32);
        let pages = Remote { address, key: key.try_into().ok()? };
        let address = Address {
            is_roce: roce != 0,
            is_global: global != 0,
            mtu: field(mtu).filter(|mtu| (abi::MTU_256..=abi::MTU_4096).contains(mtu))?,
            lid: lid.try_into().ok()?,
            gid: encode([subnet, host]),
            number: field(number)?,
            first_packet: field(first)?,
        };
        (magic == Self::MAGIC).then_some(Self { address, pages })
    }
}
