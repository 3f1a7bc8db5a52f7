//! One rank's trace file, and its reading. The rank has it mapped, so it is current even after a kill.
//!
//! It holds a header, a list of notes, and rings of calls, launches and replays, in little-endian words of 64 bits.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use oxccl_bootstrap::{Label, Member};
use oxccl_plan::{Call, Fingerprint};
use serde::{Deserialize, Serialize};

pub(super) const MAGIC: u64 = u64::from_le_bytes(*b"oxccltrc");
/// Raise it with any change to this file's layouts, or to those of fingerprints and members.
pub const VERSION: u64 = 1;
/// The ending of a trace file's name.
pub const EXTENSION: &str = "oxtrace";

/// The header's words, after the magic number and the version.
pub(super) mod at {
    pub const CAPACITY: usize = 2;
    /// The time of day less the monotonic clock.
    pub const EPOCH: usize = 3;
    /// Ticks and monotonic nanoseconds at the start.
    pub const FIRST_READING: usize = 4;
    /// How often they have been read since, and the last two such readings.
    pub const READINGS: usize = 6;
    pub const LATER_READINGS: usize = 7;
    pub const NOTE_WORDS: usize = 11;
    pub const REPLAY_COUNT: usize = 12;
    /// It changes with each call, and so has a cache line to itself.
    pub const CALL_COUNT: usize = 16;
    /// Each note is its length in bytes, and then those.
    pub const NOTES: usize = 32;
    pub const CALLS: usize = 1 << 15;
}

/// The fingerprint; the number; the places of the notes with its label and its algorithm, and flags; the first launch
/// and, in the top bits, how many; the ticks at its start, and at its end or else zero.
pub(super) const CALL_WORDS: usize = 6;
pub(super) const PLACE_BITS: u32 = 16;
pub(super) const LAUNCH_BITS: u32 = 48;
pub(super) const ON_GPU: u64 = 1 << 32;
/// It was made in one group with the call before.
pub(super) const FOLLOWS: u64 = 1 << 33;
pub(super) const ON_COPY_ENGINES: u64 = 1 << 34;
/// The number, the start and the end.
pub(super) const LAUNCH_WORDS: usize = 3;
/// The number, above the place of the note with its calls; the start; the end; and the ticks when it was collected.
pub(super) const REPLAY_WORDS: usize = 4;

pub(super) const fn words_for(capacity: usize) -> usize {
    at::CALLS + capacity * (CALL_WORDS + LAUNCH_WORDS + REPLAY_WORDS)
}

/// Whose trace it is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    /// The same on all ranks, and on no other communicator.
    pub communicator: u64,
    /// Its rank there.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// Where it runs.
    pub member: Member,
    /// The PCI address of its GPU.
    pub gpu: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Note {
    Owner(Owner),
    Name(String),
    Failure(String),
    Label(Label),
    Algorithm(String),
    /// A call or a group in a graph: the first and the third word of each call.
    Captured(Vec<[u64; 2]>),
}

/// One call in a [`Trace`]. Times are in nanoseconds.
#[derive(Clone, Debug)]
pub struct TracedCall {
    /// What was called.
    pub call: Call,
    /// From 1, among the collectives, or among the calls of this kind with this peer. Replays count apart, and
    /// have zero if the ranks' numbers may differ.
    pub number: u64,
    /// The key of its label in [`Trace::labels`], if that is there.
    pub label: u16,
    /// The same for [`Trace::algorithms`].
    pub algorithm: u16,
    /// Whether it was enqueued on a GPU.
    pub on_gpu: bool,
    /// Whether that was on the copy engines, whatever its algorithm says.
    pub on_copy_engines: bool,
    /// Whether it was in one group with the call before, whose times it then shares.
    pub follows: bool,
    /// Whether a graph has run it. On the host it then has only the time when it was seen to have ended.
    pub is_replay: bool,
    /// When it was made and when it returned, by the host's time of day.
    pub on_host: (i64, Option<i64>),
    /// When its kernels started and ended, by the GPU's clock; or its copies, by the host's.
    pub on_device: Option<(i64, Option<i64>)>,
}

/// What one rank of one communicator has recorded.
#[derive(Clone, Debug, Default)]
pub struct Trace {
    /// Whose it is.
    pub owner: Owner,
    /// The communicator's.
    pub name: String,
    /// Why the communicator failed.
    pub failure: Option<String>,
    /// How many earlier calls the ring has lost.
    pub overwritten: u64,
    /// Oldest first.
    pub calls: Vec<TracedCall>,
    /// The calls in their user's terms.
    pub labels: BTreeMap<u16, Label>,
    /// How they ran.
    pub algorithms: BTreeMap<u16, String>,
}

impl Trace {
    /// The rank may still be running.
    pub fn read(path: &Path) -> io::Result<Self> {
        let invalid = |why: String| io::Error::new(io::ErrorKind::InvalidData, why);
        let (mut file, mut bytes, mut count_after) = (File::open(path)?, Vec::new(), [0; 8]);
        (&mut file).take(16).read_to_end(&mut bytes)?;
        match words_of(&bytes)[..] {
            [MAGIC, VERSION] => {}
            [MAGIC, other] => {
                return Err(invalid(format!("its format has version {other}, and this oxccl reads {VERSION}")));
            }
            _ => return Err(invalid("it is not a trace of oxccl's".into())),
        }
        file.read_to_end(&mut bytes)?;
        let words = words_of(&bytes);
        let capacity = words.get(at::CAPACITY).map_or(0, |&capacity| capacity as u32 as usize);
        let damaged = || invalid("it is cut short or damaged".into());
        if capacity == 0 || words.len() != words_for(capacity) {
            return Err(damaged());
        }
        file.read_exact_at(&mut count_after, 8 * at::CALL_COUNT as u64)?;
        let mut trace = Self::default();
        let captured = trace.read_notes(&bytes[..8 * at::CALLS], words[at::NOTE_WORDS] as usize).ok_or_else(damaged)?;
        // The oldest may be half replaced by a call that has not been counted yet.
        trace.overwritten = u64::from_le_bytes(count_after).saturating_sub(capacity as u64 - 1);
        let indices = (trace.overwritten..words[at::CALL_COUNT]).take(capacity);
        trace.calls =
            indices.map(|index| read_call(&words, capacity, index)).collect::<Option<_>>().ok_or_else(damaged)?;
        trace.calls.extend(read_replays(&words, capacity, &captured).ok_or_else(damaged)?);
        trace.calls.sort_by_key(|call| call.on_host.0);
        Ok(trace)
    }

    fn read_notes(&mut self, bytes: &[u8], words: usize) -> Option<Captured> {
        let (mut place, mut captured) = (at::NOTES, Captured::new());
        while place - at::NOTES < words {
            let (length, rest) = bytes.get(8 * place..)?.split_first_chunk()?;
            let note = rest.get(..u64::from_le_bytes(*length) as usize)?;
            match postcard::from_bytes(note).ok()? {
                Note::Owner(owner) => self.owner = owner,
                Note::Name(name) => self.name = name,
                Note::Failure(failure) => self.failure = Some(failure),
                Note::Label(label) => _ = self.labels.insert(place as u16, label),
                Note::Algorithm(algorithm) => _ = self.algorithms.insert(place as u16, algorithm),
                Note::Captured(calls) => _ = captured.insert(place as u16, calls),
            }
            place += 1 + note.len().div_ceil(8);
        }
        (self.owner.rank < self.owner.size && self.owner.size <= oxccl_plan::MAX_WORLD).then_some(captured)
    }
}

type Captured = BTreeMap<u16, Vec<[u64; 2]>>;

fn words_of(bytes: &[u8]) -> Vec<u64> {
    bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).collect()
}

fn read_call(words: &[u64], capacity: usize, index: u64) -> Option<TracedCall> {
    let (calls, launches) = words[at::CALLS..].split_at(capacity * CALL_WORDS);
    let [call, number, details, launched, start, end] = calls.as_chunks().0[index as usize % capacity];
    let launch = |number: u64| match launches.as_chunks().0[number as usize % capacity] {
        [found, start, end] if found == number => Some((sane(start as i64), (end != 0).then_some(sane(end as i64)))),
        _ => None,
    };
    let (first, count) = (launched % (1 << LAUNCH_BITS), launched >> LAUNCH_BITS);
    let started = (count > 0).then(|| launch(first)).flatten();
    Some(TracedCall {
        on_host: (time_of_day(words, start), (end != 0).then(|| time_of_day(words, end))),
        on_device: started.map(|(start, _)| (start, launch(first + count - 1).and_then(|last| last.1))),
        ..untimed_call([call, details], number)?
    })
}

fn read_replays(words: &[u64], capacity: usize, captured: &Captured) -> Option<Vec<TracedCall>> {
    let ring: &[[u64; REPLAY_WORDS]] = words[words.len() - capacity * REPLAY_WORDS..].as_chunks().0;
    let (count, mut replays) = (words[at::REPLAY_COUNT], Vec::new());
    for index in count.saturating_sub(capacity as u64 - 1)..count {
        let [which, start, end, seen] = ring[index as usize % capacity];
        let (seen, mut number) = (time_of_day(words, seen), which >> PLACE_BITS);
        let (on_host, on_device) = ((seen, Some(seen)), Some((sane(start as i64), Some(sane(end as i64)))));
        for &call in captured.get(&(which as u16)).into_iter().flatten() {
            replays.push(TracedCall {
                is_replay: true,
                on_host,
                on_device,
                ..untimed_call(call, std::mem::take(&mut number))?
            });
        }
    }
    Some(replays)
}

fn untimed_call([call, details]: [u64; 2], number: u64) -> Option<TracedCall> {
    Some(TracedCall {
        call: Fingerprint(call).call()?,
        number,
        label: details as u16,
        algorithm: (details >> PLACE_BITS) as u16,
        on_gpu: details & ON_GPU != 0,
        on_copy_engines: details & ON_COPY_ENGINES != 0,
        follows: details & FOLLOWS != 0,
        is_replay: false,
        on_host: (0, None),
        on_device: None,
    })
}

/// So that sums of a damaged file's times do not overflow.
fn sane(time: i64) -> i64 {
    time.clamp(0, i64::MAX / 4)
}

fn time_of_day(words: &[u64], ticks: u64) -> i64 {
    let [first, last] = [at::FIRST_READING, at::LATER_READINGS + 2 * (words[at::READINGS] as usize % 2)];
    let since_first = |word: u64, side: usize| word.wrapping_sub(words[first + side]) as i64 as f64;
    let rate = since_first(words[last + 1], 1) / since_first(words[last], 0);
    sane((words[at::EPOCH].wrapping_add(words[first + 1]) as i64).saturating_add((since_first(ticks, 0) * rate) as i64))
}
