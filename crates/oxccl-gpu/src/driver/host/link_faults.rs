//! Links between devices that are slow or that lose writes, each in one direction.

use std::str::FromStr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// A slow link takes this long for so many bytes.
const SLOWNESS: (Duration, u64) = (Duration::from_millis(2), 1 << 10);
/// A lossy link loses a plain store once in so many bytes.
const BYTES_BETWEEN_LOSSES: u64 = 10_000;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Slow,
    /// Flags and signals still arrive, so set-up finds nothing wrong.
    Lossy,
    /// It loses all writes.
    Dead,
}

/// From a list such as `0-1:slow,2-0:lossy,1-2:dead`, in which data goes from the first device to the second.
#[derive(Debug, Default)]
pub struct LinkFaults(Vec<([usize; 2], Fault, AtomicU64)>);

impl FromStr for LinkFaults {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = |entry: &str| {
            let (ends, name) = entry.split_once(':')?;
            let (from, to) = ends.split_once('-')?;
            let faults = [("slow", Fault::Slow), ("lossy", Fault::Lossy), ("dead", Fault::Dead)];
            let (_, fault) = faults.into_iter().find(|known| known.0 == name)?;
            Some(([from.parse().ok()?, to.parse().ok()?], fault, AtomicU64::new(0)))
        };
        let entries = text.split(',').filter(|entry| !entry.is_empty());
        let refusal = |entry| format!("{entry:?} is not FROM-TO:slow, FROM-TO:lossy or FROM-TO:dead");
        entries.map(|entry| parse(entry).ok_or_else(|| refusal(entry))).collect::<Result<_, _>>().map(Self)
    }
}

impl LinkFaults {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn is_dead(&self, ends: [usize; 2]) -> bool {
        self.0.iter().any(|link| (link.0, link.1) == (ends, Fault::Dead))
    }

    /// Delays a plain access by `device` to the memory of `owner` as its link would, and says whether it arrives.
    pub(super) fn carry(&self, [device, owner]: [usize; 2], bytes: u64, is_write: bool) -> bool {
        let ends = if is_write { [device, owner] } else { [owner, device] };
        self.0.iter().filter(|link| link.0 == ends).all(|(_, fault, carried)| {
            let before = carried.fetch_add(bytes, Relaxed);
            let passes_mark = |step: u64| before / step != (before + bytes) / step;
            if *fault == Fault::Slow && passes_mark(SLOWNESS.1) {
                std::thread::sleep(SLOWNESS.0);
            }
            !(*fault == Fault::Lossy && is_write && passes_mark(BYTES_BETWEEN_LOSSES))
        })
    }
}
