//! Checks and times the link between the two ranks of a communicator, one direction at a time.

use std::ops::Range;
use std::time::Instant;

use anyhow::Result;
use oxccl::{Collectives, Communicator, ErrorKind, Op};
use oxccl_core::raw::{self, Batch, Call, Collective, DataType, Memory, OneSided, Payload, Request, WindowId};
use serde::{Deserialize, Serialize};

use super::members::gather;
use crate::bench::processor::Processor;
use crate::bench::values::mix;

const BATCH_SECONDS: f64 = 5e-3;
const MOST_CALLS: usize = 200;
/// The best of so many batches counts, or of fewer if they take this long.
const BATCHES: usize = 5;
const ENOUGH_SECONDS: f64 = 0.5;
/// The lengths of a round's messages, again and again while there is room. They straddle the protocols' limits.
const LENGTHS: [usize; 9] = [8, 24, 136, 1000, 4104, 8, 40_000, 300_000, 3_000_000];
const MOST_MESSAGES: usize = 64;
const MOST_CHECKED_BYTES: usize = 8 << 20;

/// What has been seen of one direction.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Figures {
    /// Half of a small message's round trip.
    pub latency_us: f64,
    pub bandwidth_gb_s: f64,
    /// How many messages and puts were checked, and how many of them came wrong or after their signals.
    pub messages: u64,
    pub puts: u64,
    pub wrong: u64,
    pub first_wrong: Option<String>,
}

pub struct Pair<'a> {
    comm: &'a Communicator,
    processor: Processor,
    /// Puts land in the first.
    buffers: [Memory; 2],
    bytes: usize,
    window: Option<WindowId>,
}

impl<'a> Pair<'a> {
    /// With both ranks. The buffers are on their device, unless they are to be `in_host_memory`.
    pub fn new(comm: &'a Communicator, bytes: usize, in_host_memory: bool) -> Result<Self> {
        let gpu = raw::gpu_of(comm).filter(|_| !in_host_memory);
        let processor = if in_host_memory { Processor::on_host() } else { Processor::of(comm)? };
        let buffers = [Memory::new(gpu, bytes.min(MOST_CHECKED_BYTES))?, Memory::new(gpu, bytes)?];
        // SAFETY: the window is closed before its buffer is dropped.
        let window =
            unsafe { raw::open_window(comm, buffers[0].address(), bytes.min(MOST_CHECKED_BYTES), gpu.is_some()) }?;
        let mut pair = Self { comm, processor, buffers, bytes, window: Some(window) };
        // Some links take no puts.
        let refusal = Batch::default().push_one_sided(comm, pair.put(0..8), pair.processor.stream()).err();
        let takes_puts = refusal.is_none_or(|error| error.kind() != ErrorKind::InvalidUsage);
        if gather(comm, &takes_puts)?.contains(&false) {
            raw::close_window(comm, pair.window.take().expect("it has just been opened"))?;
        }
        Ok(pair)
    }

    /// With both ranks, which get the same figures.
    pub fn test(&self, sender: usize, rounds: u64) -> Result<Figures> {
        let (mut figures, is_sender) = (Figures::default(), self.comm.rank() == sender);
        for round in 0..rounds {
            self.race(is_sender, 2 * round, false, &mut figures)?;
            self.window.map_or(Ok(()), |_| self.race(is_sender, 2 * round + 1, true, &mut figures))?;
        }
        let there_and_back =
            self.time(|| self.transfer(is_sender, 0..8).and_then(|()| self.transfer(!is_sender, 0..8)))?;
        figures.latency_us = there_and_back / 2.0 * 1e6;
        figures.bandwidth_gb_s = self.bytes as f64 / self.time(|| self.transfer(is_sender, 0..self.bytes))? / 1e9;
        Ok(gather(self.comm, &figures)?.swap_remove(1 - sender))
    }

    /// Sends messages back to back, each unlike all before it. So one whose signal overtakes its data shows what was there
    /// earlier: in the library's slots, or for a put in the window, which is read as soon as the signal has come.
    fn race(&self, is_sender: bool, salt: u64, by_puts: bool, figures: &mut Figures) -> Result<()> {
        let (messages, [window, own]) = (self.messages(salt), self.buffers.each_ref().map(Memory::address));
        let salt = mix(2 * salt + u64::from(is_sender == (self.comm.rank() == 0)));
        let words = 0..messages[messages.len() - 1].end as u64 / 8;
        let expected = Vec::from_iter(words.flat_map(|index| mix(salt.wrapping_add(index)).to_le_bytes()));
        let mut found = Vec::from_iter(expected.iter().map(|byte| !byte));
        // SAFETY: both buffers hold all messages, and no call is running.
        unsafe {
            self.processor.write(own, if is_sender { &expected } else { &found })?;
            self.processor.write(window, &found)?;
        }
        self.comm.barrier()?;
        for message in &messages {
            match (by_puts, is_sender) {
                (false, _) => self.transfer(is_sender, message.clone())?,
                (true, true) => self.one_sided(self.put(message.clone()))?,
                (true, false) => {
                    self.one_sided(OneSided::Wait { count: 1, peer: 1 - self.comm.rank(), signal: 0 })?;
                    // SAFETY: as above, and the copy has finished below.
                    unsafe {
                        self.processor.enqueue_copy(own.add(message.start), window.add(message.start), message.len())
                    }?;
                }
            }
        }
        self.finish()?;
        // SAFETY: as above.
        unsafe { self.processor.read(own, &mut found) }?;
        let (what, count) = if by_puts { ("put", &mut figures.puts) } else { ("message", &mut figures.messages) };
        *count += messages.len() as u64;
        for message in messages.into_iter().filter(|message| found[message.clone()] != expected[message.clone()]) {
            let at = message.clone().position(|at| found[at] != expected[at]).unwrap_or(0);
            figures.wrong += 1;
            figures.first_wrong.get_or_insert(format!("a {what} of {} bytes was wrong at byte {at}", message.len()));
        }
        Ok(())
    }

    fn messages(&self, salt: u64) -> Vec<Range<usize>> {
        let (room, mut end) = (self.bytes.min(MOST_CHECKED_BYTES), 0);
        let lengths = LENGTHS.into_iter().cycle().skip(salt as usize / 2 % LENGTHS.len()).take(MOST_MESSAGES);
        let range = |length: usize| {
            let start = end;
            end = (start + length.min(room / 16 * 8)).min(room);
            start..end
        };
        lengths.map(range).filter(|message| !message.is_empty()).collect()
    }

    fn put(&self, message: Range<usize>) -> OneSided {
        let (input, count) = (self.buffers[1].address().wrapping_add(message.start).cast_const(), message.len());
        let payload =
            self.window.map(|window| Payload { input, count, data_type: DataType::U8, window, offset: message.start });
        OneSided::Put { payload, peer: 1 - self.comm.rank(), signal: 0 }
    }

    fn one_sided(&self, call: OneSided) -> Result<()> {
        // SAFETY: the buffers are kept until the calls have ended.
        Ok(unsafe { Batch::with_spare(|batch| batch.push_one_sided(self.comm, call, self.processor.stream())) }?)
    }

    fn transfer(&self, is_send: bool, message: Range<usize>) -> Result<()> {
        let collective = if is_send { Collective::Send } else { Collective::Recv };
        let call = Call { root: 1 - self.comm.rank(), ..Call::new(collective, message.len(), DataType::U8) };
        let address = self.buffers[1].address().wrapping_add(message.start);
        // SAFETY: as in `one_sided`.
        Ok(unsafe { raw::submit(self.comm, &Request::new(call, address, address, self.processor.stream())) }?)
    }

    fn finish(&self) -> Result<()> {
        self.processor.finish().and_then(|()| Ok(self.comm.check()?))
    }

    /// The seconds of one `step` on the slower rank.
    fn time(&self, step: impl Fn() -> Result<()>) -> Result<f64> {
        let batch = |calls: usize| {
            self.comm.barrier()?;
            let started = Instant::now();
            (0..calls).try_for_each(|_| step()).and_then(|()| self.finish())?;
            // A sender may be done before its data has left, and a receiver start late.
            self.comm.barrier()?;
            let mut seconds = [started.elapsed().as_secs_f64()];
            self.comm.all_reduce_in_place(&mut seconds, Op::Max)?;
            anyhow::Ok(seconds[0])
        };
        let (mut best, mut spent) = (batch(1)?, 0.0);
        for _ in 0..BATCHES {
            let calls = ((BATCH_SECONDS / best) as usize).clamp(1, MOST_CALLS);
            let seconds = batch(calls)?;
            (best, spent) = (best.min(seconds / calls as f64), spent + seconds);
            if spent > ENOUGH_SECONDS {
                break;
            }
        }
        Ok(best)
    }
}

impl Drop for Pair<'_> {
    fn drop(&mut self) {
        // An error here has been reported by the call that met it.
        let _ = self.processor.finish();
        self.window.iter().for_each(|&window| drop(raw::close_window(self.comm, window)));
    }
}
