//! Turns a group into one launch.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use bytemuck::Zeroable;
use oxccl_plan::net::NetLayout;
use oxccl_plan::{Collective as Kind, Fingerprint, HostLayout, Part};

use crate::driver::{Address, Device, Result, Stream};
use crate::kernels::executor_threads;
use crate::launch::Engine;
use crate::launch::collective::{Collective, GroupCall};
use crate::launch::template::{Description, Template};
use crate::launch::transfers::{Queued, Transfer, queues};
use crate::layout::{self, BucketArgs, CallArgs, Group, GroupArgs, Port, TransferList};
use crate::memory::pinned::PinnedPages;

/// Descriptions that are too long for a kernel's argument are laid one after another in pinned slabs of this size.
const SLAB_BYTES: usize = 1 << 20;

/// The collectives of a group.
#[derive(Clone, Copy)]
pub enum Collectives<'a> {
    /// It has only sends and receives.
    None,
    /// One on a single host, which other ranks may make alone.
    Lone(&'a Collective),
    /// Several for the hand-written code, with what the ranks compare.
    Parts(Fingerprint, &'a [Part], &'a [GroupCall]),
    /// Any for the executor.
    Planned(Fingerprint, &'a Template, &'a [GroupCall], &'a HostLayout),
}

/// What an engine keeps for its groups.
pub(crate) struct Groups {
    /// With the net buffer's layout and the number of all ranks.
    pub port: Option<(Port, NetLayout, usize)>,
    /// How many eager launches have been given a number.
    pub launched: Arc<AtomicU64>,
    description: Description,
    /// The slab that is being filled, and its words in use. Set-up takes the first, since pinning is slow.
    slab: (Arc<PinnedPages>, usize),
    /// The slabs that eager launches read, by their numbers.
    in_use: VecDeque<(u64, Arc<PinnedPages>)>,
}

impl Groups {
    pub fn new(device: &Arc<dyn Device>) -> Result<Self> {
        let slab = (Arc::new(PinnedPages::take(device, SLAB_BYTES)?), 0);
        Ok(Self {
            port: None,
            launched: Arc::default(),
            description: Description::default(),
            slab,
            in_use: VecDeque::new(),
        })
    }

    /// Copies the description to pinned memory, where it stays for as long as the result is held.
    fn spill(&mut self, device: &Arc<dyn Device>, finished: u64) -> Result<(Address, Arc<PinnedPages>)> {
        self.in_use.drain(..self.in_use.partition_point(|(number, _)| *number <= finished));
        let (words, (slab, used)) = (&self.description.0, &mut self.slab);
        if Arc::strong_count(slab) == 1 {
            *used = 0;
        }
        if *used + words.len() > slab.words().len() {
            (*slab, *used) =
                (Arc::new(PinnedPages::take(device, (8 * words.len()).next_power_of_two().max(SLAB_BYTES))?), 0);
        }
        slab.words()[*used..].iter().zip(words).for_each(|(to, &word)| to.store(word, Relaxed));
        let address = slab.address() + 8 * *used as u64;
        *used += words.len().next_multiple_of(16);
        Ok((address, slab.clone()))
    }
}

impl Engine {
    /// Enqueues a group as one launch. Its transfers all progress together and beside its collectives, in order for each
    /// peer and direction. Those in `local` name their peers by their numbers on this host.
    ///
    /// # Safety
    /// `stream` must be live, and the buffers valid until the group has run. Sends to self and receives from self must
    /// pair up in order, with equal sizes. A template must have been made for these calls.
    pub unsafe fn enqueue_group(
        &mut self,
        collectives: Collectives<'_>,
        [local, remote]: [&[Transfer]; 2],
        stream: Stream,
    ) -> Result<()> {
        let is_simple = remote.is_empty() && Self::has_kernel_for(local.len());
        // SAFETY: the caller's promises are the same.
        unsafe {
            match collectives {
                Collectives::None if is_simple => self.enqueue_transfers(local, 0, stream),
                Collectives::Lone(work) if is_simple && work.call.collective == Kind::AllToAllV => {
                    self.enqueue_transfers(local, work.call.fingerprint().0, stream)
                }
                Collectives::Lone(work) if local.is_empty() => self.enqueue(work, stream),
                _ => self.launch_group(collectives, local, remote, stream),
            }
        }
    }

    /// Fills an empty description with a group's programs, and gives the blocks that they take.
    fn describe_programs(
        &self,
        description: &mut Description,
        (fingerprint, template): (Fingerprint, &Template),
        calls: &[GroupCall],
        layout: &HostLayout,
    ) -> usize {
        description.0.extend(&template.description.0);
        description.at::<Group>(0).fingerprint = fingerprint.0;
        for (GroupCall { input, output, .. }, [entry, _]) in calls.iter().zip(&template.slots) {
            let entry = description.at::<CallArgs>(*entry);
            (entry.input, entry.output) = (input.address, output.address);
        }
        for bucket in template.plan.buckets.iter().filter(|bucket| bucket.may_share || bucket.plan.recipe.scales) {
            let (number, recipe) = (bucket.calls[0].0, &bucket.plan.recipe);
            let GroupCall { call, input, output, scale } = &calls[number];
            let arguments = description.at::<BucketArgs>(template.slots[number][1]);
            (arguments.scale, arguments.scale_bytes) = scale.words(call);
            let [inputs, outputs] = [input, output].map(|buffer| self.views_of(buffer));
            (arguments.views, arguments.offsets) = ([inputs.0, outputs.0], [inputs.1, outputs.1]);
            let buffers = [input, output].map(|buffer| (buffer.address as usize, buffer.window.is_some()));
            arguments.can_share =
                (bucket.may_share && self.pcie_peers.is_empty() && recipe.can_share(layout, call, buffers)).into();
        }
        for bucket in
            template.plan.buckets.iter().filter(|bucket| bucket.scheduled.iter().any(|it| it.schedule.is_in_switch()))
        {
            description.at::<BucketArgs>(template.slots[bucket.calls[0].0][1]).multicast = self.multicast_offset;
        }
        template.plan.channels() + template.plan.helpers
    }

    /// Ends a description, and gives the blocks that the transfers take.
    fn describe_transfers(&mut self, description: &mut Description, local: &[Transfer], remote: &[Transfer]) -> usize {
        let mut queued = std::mem::take(&mut self.queued);
        self.fill_queues(local, &mut queued);
        description.at::<Group>(0).local = push_queues(description, &queued);
        let mut blocks = self.transfer_blocks(local);
        if let Some((port, net, ranks)) = self.groups.port {
            queued.clear();
            for Transfer { call, buffer } in remote {
                // Counting from this rank keeps the ranks from all starting with the same peer.
                let queue = (call.root + ranks - port.rank as usize) % ranks
                    + ranks * usize::from(call.collective == Kind::Recv);
                queued
                    .push((queue, layout::Transfer { call: call.fingerprint().0, address: buffer.address, remote: 0 }));
                blocks = blocks.max(call.segment_bytes().div_ceil(net.stripe_bytes(call.segment_bytes())).max(1));
            }
            queued.sort_by_key(|&(queue, _)| queue);
            let (list, sends) =
                (push_queues(description, &queued), queues(&queued).filter(|it| it[0].0 < ranks).count());
            let group = description.at::<Group>(0);
            (group.port, group.remote, group.remote_sends) = (port, list, sends as u32);
            group.slot_bytes = [list.queues as usize - sends, sends].map(|peers| NetLayout::slot_bytes(peers) as u32);
        }
        self.queued = queued;
        blocks
    }

    unsafe fn launch_group(
        &mut self,
        collectives: Collectives<'_>,
        local: &[Transfer],
        remote: &[Transfer],
        stream: Stream,
    ) -> Result<()> {
        let mut description = std::mem::take(&mut self.groups.description);
        description.0.clear();
        let mut blocks = 0;
        match collectives {
            Collectives::Planned(fingerprint, template, calls, layout) => {
                blocks = self.describe_programs(&mut description, (fingerprint, template), calls, layout);
            }
            _ => _ = description.push(&[Group::zeroed()]),
        }
        blocks = blocks.max(self.describe_transfers(&mut description, local, remote));
        let parts = match collectives {
            Collectives::Parts(fingerprint, parts, calls) => {
                Some(self.describe_parts(&mut description, fingerprint, parts, calls))
            }
            Collectives::Lone(&Collective { call, plan, input, output, scale }) => {
                let part = Part { call, plan, first_channel: 0, calls: vec![(0, 0)] };
                let calls = [GroupCall { call, input, output, scale }];
                Some(self.describe_parts(&mut description, call.fingerprint(), &[part], &calls))
            }
            _ => None,
        };
        let threads = self.device.info().block_threads;
        let for_parts = match collectives {
            Collectives::Parts(_, parts, _) if local.is_empty() => self.kernel_for(parts),
            _ => self.kernels.parts,
        };
        let (kernel, shape, common_bytes) = match parts {
            Some((more, common_bytes)) => (for_parts, [blocks.max(more), threads], common_bytes),
            None => (self.kernels.group, [blocks, executor_threads(threads)], description.bytes()),
        };

        let (mut arguments, mut slab) = (GroupArgs::zeroed(), None);
        let given = description.0.len().min(arguments.words.len());
        arguments.words[..given].copy_from_slice(&description.0[..given]);
        arguments.bytes = description.bytes().into();
        self.groups.description = description;
        if given < self.groups.description.0.len() {
            let finished = self.device_status().finished_group();
            let (address, pages) = self.groups.spill(&self.device, finished)?;
            (arguments.spilled, arguments.bytes, slab) = (address, common_bytes.into(), Some(pages));
        }
        // SAFETY: the argument is the kernel's; the caller vouches for the rest.
        unsafe {
            if slab.is_some() || self.groups.port.is_some() {
                if self.device.capture_id(stream)?.is_none() {
                    arguments.number = self.groups.launched.fetch_add(1, SeqCst) + 1;
                    self.groups.in_use.extend(slab.map(|slab| (arguments.number, slab)));
                } else if let Some(slab) = slab {
                    self.device.keep_with_capture(stream, Box::new(slab))?;
                }
            }
            self.launch(kernel, shape, stream, |comm| GroupArgs { comm, ..arguments })
        }
    }
}

fn push_queues(description: &mut Description, queued: &[Queued]) -> TransferList {
    if queued.is_empty() {
        return TransferList::zeroed();
    }
    let mut starts = vec![0];
    queues(queued).for_each(|queue| starts.push(starts[starts.len() - 1] + queue.len() as u32));
    let transfers = description.push(&queued.iter().map(|(_, transfer)| *transfer).collect::<Vec<_>>());
    TransferList { queues: starts.len() as u32 - 1, starts: description.push(&starts), transfers }
}
