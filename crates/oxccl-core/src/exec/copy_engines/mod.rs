//! Collectives on the GPU's copy engines: which calls take them, and their hand-over to the progress thread.

mod abandon;
mod barriers;
mod rail;
mod scoreboard;

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};

use barriers::StreamBarriers;
use oxccl_bootstrap::{ControlPlane, Failure, LocalComm, name_ranks};
use oxccl_gpu::driver::{self, Address, Stream};
use oxccl_gpu::{Chunk, Copier, Engine, MAX_COPY_HOSTS, Schedule, Segment};
use oxccl_plan::{Collective, Fingerprint, Op};
use oxccl_proxy::{Handle, KernelsExpected, Proxy};
use rail::Rail;
use scoreboard::{Scoreboard, WindowOffset};

use crate::config::log::logged;
use crate::exec::check::{Planned, Span, Transfer};
use crate::exec::network::all_gather;
use crate::health::Health;
use crate::memory::windows::{OwnKey, Windows};
use crate::port::net_buffer::NetBuffer;

/// One rank's way to the copy engines.
pub struct CopyEngines {
    copier: Copier,
    /// On this host.
    ranks: usize,
    calls: Sender<Pending>,
    proxy: Handle,
    /// The calls that have been left to kernels, and why. Each is logged once.
    declined: HashSet<(Collective, &'static str)>,
}

/// A call that is in a stream.
struct Pending {
    call: Fingerprint,
    place: WindowOffset,
    /// In an all-to-all-v, the send to each rank and then the receive from each.
    transfers: Vec<Fingerprint>,
    outputs: Vec<Span>,
    /// The number of the barrier ahead of the call's own.
    barrier_before: u32,
    barriers: u32,
    chunks: VecDeque<Chunk>,
    /// As for an eager kernel.
    timing: u16,
    _expected: KernelsExpected,
}

/// A call that the copy engines can carry out.
pub struct Accepted(Schedule, Pending);

impl CopyEngines {
    /// With all ranks. There are none unless every rank asks for them and can have them.
    pub fn connect<'p>(
        local: &LocalComm,
        health: &Arc<Health>,
        engine: &mut Engine,
        is_wanted: bool,
        start_proxy: impl FnOnce() -> Result<&'p Proxy, Failure>,
    ) -> Result<Option<Self>, Failure> {
        let control_plane = health.control_plane.as_deref();
        let wishes = all_gather(local, control_plane, "agree on copy engines", &is_wanted)?;
        let unwilling: Vec<_> = (0..wishes.len()).filter(|&rank| !wishes[rank]).collect();
        let hosts = control_plane.map(ranks_by_host).unwrap_or_default();
        let own_host = control_plane.map_or(0, |control_plane| control_plane.hosts()[control_plane.rank()] as usize);
        let obstacle = if !unwilling.is_empty() {
            Some(format!("the CTA policy is not ZERO on {}", name_ranks(&unwilling)))
        } else if hosts.len() > MAX_COPY_HOSTS {
            Some(format!("there are more than {MAX_COPY_HOSTS} hosts"))
        } else if hosts.iter().any(|ranks| ranks.len() != hosts[0].len()) {
            Some("the hosts have different numbers of ranks".into())
        } else {
            // Their barriers are in host memory.
            let own = local.is_rack().then(|| "the GPUs of several hosts are one rack".into());
            all_gather(local, control_plane, "try the copy engines", &own.or(engine.obstacle_to_copies()))?
                .into_iter()
                .flatten()
                .next()
        };
        if let Some(reason) = obstacle {
            if is_wanted {
                tracing::info!("all calls use kernels and not the copy engines: {reason}");
            }
            return Ok(None);
        }
        let proxy = start_proxy()?;
        let (copier, rail) = match &health.control_plane {
            Some(control_plane) => {
                let bytes = Rail::bytes(hosts.len());
                let buffer = NetBuffer::pinned(proxy, control_plane, engine, OwnKey::CopyEngines, bytes)?;
                engine.keep_for_graphs(Box::new(buffer.clone()));
                let rail =
                    Rail::new(control_plane.clone(), buffer.clone(), hosts.iter().map(|ranks| ranks[local.rank()]));
                (Copier::across(local, hosts, own_host, buffer.address()), Some(rail))
            }
            None => (engine.open_copier(local)?, None),
        };
        let (calls, intake) = mpsc::channel();
        proxy.set_task(Box::new(StreamBarriers::new(Scoreboard::new(local)?, rail, health.clone(), engine, intake)));
        Ok(Some(Self { copier, ranks: local.size(), calls, proxy: proxy.handle().clone(), declined: HashSet::new() }))
    }

    /// Frees the staging memory.
    pub fn suspend(&self, engine: &Engine) -> Result<(), Failure> {
        self.copier.suspend(engine)
    }

    /// With all ranks: undoes [`Self::suspend`].
    pub fn resume(&self, engine: &Engine, local: &LocalComm) -> Result<(), Failure> {
        self.copier.resume(engine, local)
    }

    /// Works out a call's copies, unless it is one for the kernels. Its result must be the next to be enqueued.
    ///
    /// # Safety
    /// The stream must be live.
    pub unsafe fn accept(
        &mut self,
        engine: &Engine,
        windows: &Windows,
        work: &Planned,
        transfers: &[Transfer],
        stream: Stream,
    ) -> driver::Result<Option<Accepted>> {
        if !work.may_use_copy_engines {
            return Ok(None);
        }
        // SAFETY: the caller vouches for the stream.
        let scheduled = match unsafe { engine.device().capture_id(stream) }? {
            Some(_) => Err("it is being captured"),
            None => self.schedule(work, transfers, windows),
        };
        let (mut schedule, place) = match scheduled {
            Ok(scheduled) => scheduled,
            Err(reason) => {
                if self.declined.insert((work.call.collective, reason)) {
                    logged(|| tracing::info!("{} uses a kernel and not the copy engines: {reason}", work.call));
                }
                return Ok(None);
            }
        };
        let receives = transfers[transfers.len() / 2..].iter().map(|transfer| transfer.buffer);
        let pending = Pending {
            call: work.call.fingerprint(),
            place,
            transfers: transfers.iter().map(|transfer| transfer.call.fingerprint()).collect(),
            outputs: receives.chain([work.output]).filter(|output| output.bytes > 0).collect(),
            barrier_before: self.copier.last_barrier(),
            barriers: schedule.barriers(),
            chunks: std::mem::take(&mut schedule.chunks).into(),
            timing: 0,
            _expected: self.proxy.expect_kernels(),
        };
        Ok(Some(Accepted(schedule, pending)))
    }

    /// # Safety
    /// The call must be checked, and its buffers valid until it has run; its stream must be live.
    pub unsafe fn enqueue(&mut self, engine: &mut Engine, call: Accepted, stream: Stream) -> driver::Result<()> {
        let Accepted(schedule, mut pending) = call;
        pending.timing = engine.device_status().launch_times().mark_launch();
        // The thread hears first, so that it is opening barriers if the driver's queue fills up.
        self.calls.send(pending).map_err(|_| driver::DriverError("the progress thread has stopped".into()))?;
        self.proxy.kernel_enqueued();
        // SAFETY: a peer's buffer lies within its window; the caller vouches for the rest.
        unsafe { self.copier.enqueue(engine, &schedule, stream) }
    }

    /// The copies, with the place of the buffer that peers read; or why there are none.
    fn schedule(
        &self,
        work: &Planned,
        transfers: &[Transfer],
        windows: &Windows,
    ) -> Result<(Schedule, WindowOffset), &'static str> {
        use Collective::*;
        let Planned { call, input, output, .. } = *work;
        let (plain, empty) = (|| oxccl_plan::Plan::of(&call, self.ranks), self.copier.schedule(call));
        let [from, to] = [input, output].map(|buffer| buffer.address as Address);
        let rails = self.copier.rails();
        if rails.is_some() && !matches!(call.collective, AllGather | AllToAll) {
            return Err("across hosts, only all_gather and all_to_all are made of copies");
        }
        if call.collective == AllToAllV {
            let segment = |it: &Transfer| Segment { address: it.buffer.address as Address, bytes: it.buffer.bytes };
            let segments: Vec<_> = transfers.iter().map(segment).collect();
            let (sent, received) = segments.split_at(segments.len() / 2);
            return Ok((empty.exchange(sent, received), None));
        }
        // Only a buffer that every rank has can decide.
        let (decisive, outside) = match call.collective {
            AllReduce if call.op == Op::ScaledSum => return Err("a pre-multiplied sum needs the peers' scalars"),
            AllReduce | AllGather | Broadcast | AllToAll | Scatter => (output, "its output is not in a window"),
            Gather => (input, "its input is not in a window"),
            _ => return Err("that collective has no form made of copies"),
        };
        if call.count == 0 {
            return Err("it is empty");
        }
        let place = windows.locate(decisive.address, decisive.bytes, true).ok_or(outside)?;
        let twins = |buffer: Span, place| windows.twins(place, buffer.bytes);
        let outputs = || twins(output, place).ok_or("a peer's part of the window is too short for its output");
        let is_in_place = input.address.abs_diff(output.address) < input.bytes;
        let readable_inputs = windows.locate(input.address, input.bytes, true).filter(|_| !is_in_place);
        let inputs = readable_inputs.and_then(|place| Some((twins(input, place)?, place)));
        Ok(match (call.collective, rails, inputs) {
            (AllGather, Some(rails), _) => (rails.all_gather(empty, from, &outputs()?), Some(place)),
            (AllToAll, Some(rails), Some((inputs, place))) => (rails.all_to_all(empty, &inputs, to), Some(place)),
            (_, Some(_), _) => return Err("across hosts, its input must be in a window too, and not in place"),
            (AllReduce, ..) => (empty.all_reduce(from, &outputs()?), Some(place)),
            (AllGather | Broadcast, ..) => (empty.through_outputs(&plain(), from, &outputs()?), Some(place)),
            (AllToAll, _, Some((inputs, place))) => (empty.through_inputs(&inputs, to), Some(place)),
            _ => (empty.staged(&plain(), from, to), None),
        })
    }
}

/// Each host's ranks, in the order of their local ranks.
fn ranks_by_host(control_plane: &ControlPlane) -> Vec<Vec<usize>> {
    let mut hosts = vec![Vec::new(); control_plane.hosts().iter().max().map_or(0, |&last| last as usize + 1)];
    control_plane.hosts().iter().enumerate().for_each(|(rank, &host)| hosts[host as usize].push(rank));
    hosts
}
