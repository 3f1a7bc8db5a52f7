//! The two halves of a dispatch.

use oxccl_plan::experts::{Dispatch, ExpertPeer, ExpertPlan, ExpertShape, RouteLayout, SCALE_GROUP};
use oxccl_plan::{ExpertFault, ExpertLayout, TokenFormat};

use super::windows::{ExpertPut, ExpertWindows, copy, elements, elements_mut};
use crate::kernel::quantize;

const NO_ID: u32 = 0xffff;

/// The id and the token, the weight, the position in the bin, and the return slot.
type Record = [u32; 4];

/// For each of a token's ids that is not -1: its place, the id, and the place of the first id with its bin.
fn leaders(ids: &[i64], bin_experts: usize) -> impl Iterator<Item = (usize, usize, usize)> {
    let bin = move |id: i64| id.div_euclid(bin_experts as i64);
    let leader = move |id| ids.iter().position(|&other| bin(other) == bin(id)).expect("it finds itself");
    ids.iter().enumerate().filter(|(_, id)| **id >= 0).map(move |(k, &id)| (k, id as usize, leader(id)))
}

impl ExpertWindows<'_> {
    fn message_to(&self, rank: usize) -> usize {
        let peer = &self.plan.peers[rank];
        match self.starts[peer.carrier] {
            0 => self.own() + self.plan.outboxes + peer.draft,
            window => window + peer.landing + self.area_shift(),
        }
    }

    fn header_words(&self) -> usize {
        self.plan.header_bytes / 4
    }

    /// Writes the messages. Nothing has been written if an id is bad.
    ///
    /// # Safety
    /// The call must be checked, its buffers valid, and this rank's earlier calls on the buffer complete.
    pub unsafe fn send_dispatch(&self, call: &Dispatch) -> Result<Vec<ExpertPut>, ExpertFault> {
        let (plan, ranks, ExpertShape { top_k, experts, .. }) = (self.plan, self.starts.len(), self.plan.shape);
        let (bin_experts, parts) = (plan.bin_experts(call.layout), plan.route(call.layout));
        // A copy, so that the ids stay as they were checked whatever other threads do.
        // SAFETY: the caller vouches for the ids.
        let ids = unsafe { elements::<i64>(call.ids, call.tokens * top_k) }.to_vec();
        if let Some(entry) = ids.iter().position(|id| !(-1..experts as i64).contains(id)) {
            return Err(ExpertFault::BadId { token: entry / top_k, id: ids[entry] });
        }
        // SAFETY: the caller vouches for both.
        let (route, weights) = unsafe {
            let weights = if call.weights == 0 { 0 } else { ids.len() };
            (elements_mut::<u32>(call.route, parts.len), elements::<u32>(call.weights, weights))
        };
        route[..3].copy_from_slice(&[self.number, plan.route_tag(call.layout, call.room), call.tokens as u32]);

        let mut starts = vec![0u32; ranks + 1];
        let all_leaders = ids.chunks(top_k).flat_map(|ids| leaders(ids, bin_experts)).filter(|it| it.0 == it.2);
        all_leaders.for_each(|(_, id, _)| starts[id / plan.rank_experts() + 1] += 1);
        (0..ranks).for_each(|rank| starts[rank + 1] += starts[rank]);

        let (mut next_slots, mut totals, mut carried) = (starts.clone(), vec![0u32; experts], vec![0; ranks]);
        let (mut records, mut carriers) = (vec![Record::default(); top_k], Vec::new());
        let slot_bytes = plan.slot_bytes(call.format);
        let mut quantized = (vec![0; plan.shape.hidden], vec![0.0; plan.shape.hidden / SCALE_GROUP]);
        for (token, ids) in ids.chunks(top_k).enumerate() {
            let terms = &mut route[parts.slots + token * top_k..][..top_k];
            terms.fill(RouteLayout::NONE);
            records.fill([NO_ID, 0, RouteLayout::NONE, RouteLayout::NONE]);
            carriers.clear();
            for (k, id, leader) in leaders(ids, bin_experts) {
                let rank = id / plan.rank_experts();
                let (mut position, mut slot) = (RouteLayout::NONE, records[leader][3]);
                if k == leader {
                    (position, slot) = (totals[id / bin_experts], next_slots[rank]);
                    (totals[id / bin_experts], next_slots[rank]) = (position + 1, slot + 1);
                }
                terms[k] = if k == leader { slot } else { slot | RouteLayout::REPEATED };
                let weight = weights.get(token * top_k + k).copied().unwrap_or(0);
                records[k] = [(token << 16 | id) as u32, weight, position, slot];
                let ExpertPeer { carrier, sums, .. } = plan.peers[rank];
                let opens = !carriers.contains(&carrier);
                carriers.extend(opens.then_some(carrier));
                if call.layout == ExpertLayout::Flat && sums > 0 {
                    terms[k] = if opens { (sums + carried[carrier]) as u32 } else { RouteLayout::NONE };
                }
            }
            // SAFETY: the caller vouches for the input, and a message has a slot for each token.
            unsafe {
                let [row, scales] = self.payload(call, token, &mut quantized);
                for &carrier in &carriers {
                    let mut to = self.message_to(carrier) + plan.header_bytes + carried[carrier] * slot_bytes;
                    for (from, bytes) in [row, (records.as_ptr().addr(), size_of_val(&records[..])), scales] {
                        copy(to, from, bytes);
                        to += bytes;
                    }
                    carried[carrier] += 1;
                }
            }
        }

        let bins = plan.rank_bins(call.layout);
        for rank in 0..ranks {
            // SAFETY: nobody reads the message until this half is over.
            let header = unsafe { elements_mut::<u32>(self.message_to(rank), self.header_words()) };
            header[0] = carried[plan.peers[rank].carrier] as u32;
            let (runs, bin_totals) = header[ExpertPlan::HEADER_RUNS..].split_at_mut(2 * ranks);
            runs[2 * rank..][..2].copy_from_slice(&[starts[rank], starts[rank + 1] - starts[rank]]);
            bin_totals[rank * bins..][..bins].copy_from_slice(&totals[rank * bins..][..bins]);
        }
        let gateways = (0..ranks).filter(|&rank| self.starts[rank] == 0 && plan.peers[rank].carrier == rank);
        let put = |peer: usize| ExpertPut {
            peer,
            from: self.message_to(peer),
            to: plan.peers[peer].landing + self.area_shift(),
            bytes: plan.header_bytes + carried[peer] * slot_bytes,
        };
        Ok(gateways.map(put).collect())
    }

    /// The address and the length of a token's row and of its scales, as they travel.
    unsafe fn payload(&self, call: &Dispatch, token: usize, room: &mut (Vec<u8>, Vec<f32>)) -> [(usize, usize); 2] {
        let (plan, hidden) = (self.plan, self.plan.shape.hidden);
        let (row_bytes, scale_bytes) = (plan.row_bytes(call.format), plan.scale_bytes(call.format));
        let row = match call.format {
            TokenFormat::Plain => call.input + token * row_bytes,
            TokenFormat::Fp8 => {
                return [(call.input + token * row_bytes, row_bytes), (call.scales + token * scale_bytes, scale_bytes)];
            }
            format => {
                // SAFETY: the caller vouches for the input.
                let input = unsafe { elements(call.input + 2 * token * hidden, hidden) };
                quantize(plan.data_type, input, format != TokenFormat::Quantize, &mut room.0, &mut room.1);
                room.0.as_ptr().addr()
            }
        };
        [(row, row_bytes), (room.1.as_ptr().addr(), scale_bytes)]
    }

    /// Lays out the rows of the messages.
    ///
    /// # Safety
    /// The call must be checked, its buffers valid, and every rank's message for it in this host's windows.
    pub unsafe fn receive_dispatch(&self, call: &Dispatch) -> Result<(), ExpertFault> {
        let (plan, ranks, ExpertShape { top_k, max_tokens, .. }) = (self.plan, self.starts.len(), self.plan.shape);
        let (bins, parts, room) = (plan.rank_bins(call.layout), plan.route(call.layout), call.room);
        let (rows, row_bytes) = (plan.matrices(call.layout) * room, plan.row_bytes(call.format));
        // SAFETY: the caller vouches for all of them.
        let (route, counts, ids, weights, sources) = unsafe {
            (
                elements_mut::<u32>(call.route, parts.len),
                elements_mut::<u32>(call.counts, plan.counts(call.layout)),
                elements_mut::<i64>(call.output_ids, rows * top_k),
                elements_mut::<u32>(call.output_weights, rows * top_k),
                elements_mut::<u32>(call.sources, rows),
            )
        };
        let messages = plan.peers.iter().map(|peer| self.starts[peer.holder] + peer.inbox + self.area_shift());
        // SAFETY: no sender writes to this area until it has heard from this rank in the next call.
        let headers: Vec<&[u32]> = messages.map(|message| unsafe { elements(message, self.header_words()) }).collect();

        // For each sender and bin, the first row.
        let (mut firsts, mut used) = (Vec::new(), vec![0; plan.matrices(call.layout)]);
        for (sender, header) in headers.iter().enumerate() {
            let totals = &header[ExpertPlan::HEADER_RUNS + 2 * ranks + plan.rank * bins..][..bins];
            for (bin, &total) in totals.iter().enumerate() {
                let matrix = if call.layout == ExpertLayout::RankMajor { sender } else { bin };
                firsts.push(matrix * room + used[matrix]);
                used[matrix] += total as usize;
                match call.layout {
                    ExpertLayout::ExpertMajor => counts[bin] = used[bin] as u32,
                    _ => counts[sender] = total,
                }
            }
        }
        if let Some(&rows) = used.iter().find(|&&rows| rows > room) {
            return Err(ExpertFault::TooManyRows { rows, room });
        }
        ids.fill(-1);
        weights.fill(0);

        let own_expert = |record: &Record| {
            let expert = (record[0] & NO_ID) as usize;
            expert.checked_sub(plan.rank * plan.rank_experts()).filter(|&expert| expert < plan.rank_experts())
        };
        for (sender, header) in headers.iter().enumerate() {
            let run = &header[ExpertPlan::HEADER_RUNS + 2 * plan.rank..][..2];
            route[RouteLayout::RUNS + 2 * sender..][..2].copy_from_slice(run);
            let first_slot = header.as_ptr().addr() + plan.header_bytes;
            let round = plan.held[..plan.rounds(call.layout)].iter().position(|&held| held == Some(sender));
            let table = round.map(|round| parts.held + round * parts.held_len);
            table.into_iter().for_each(|table| route[table] = header[0]);
            for index in 0..header[0] as usize {
                let slot = first_slot + index * plan.slot_bytes(call.format);
                // SAFETY: the message has that many slots.
                let records = unsafe { elements::<Record>(slot + row_bytes, top_k) };
                if let Some(table) = table {
                    let words = route[table + 1 + index * top_k..].iter_mut();
                    words.zip(records).for_each(|(word, record)| *word = self.relay_row(record));
                }
                for record @ &[token, _, position, return_slot] in records {
                    let Some(expert) = own_expert(record).filter(|_| position != RouteLayout::NONE) else { continue };
                    let row = firsts[sender * bins + expert / plan.bin_experts(call.layout)] + position as usize;
                    route[parts.lists + sender * parts.list_len + (return_slot - run[0]) as usize] = row as u32;
                    if let Some(source) = sources.get_mut(row) {
                        *source = (sender * max_tokens) as u32 + (token >> 16);
                    }
                    for (k, record) in records.iter().enumerate() {
                        let Some(expert) = own_expert(record) else { continue };
                        ids.get_mut(row * top_k + k).into_iter().for_each(|id| *id = expert as i64);
                        weights.get_mut(row * top_k + k).into_iter().for_each(|weight| *weight = record[1]);
                    }
                    // SAFETY: the row is below its bin's total, for which the output has room.
                    unsafe { self.deliver(call, slot, row) };
                }
            }
        }
        Ok(())
    }

    /// The row of the relay in which a rank of this host leaves a term for the record, if any does.
    fn relay_row(&self, &[id, _, position, slot]: &Record) -> u32 {
        let is_here = || self.starts[(id & NO_ID) as usize / self.plan.rank_experts()] != 0;
        if position != RouteLayout::NONE && is_here() { slot } else { RouteLayout::NONE }
    }

    /// Copies a slot's row and scales to the output.
    unsafe fn deliver(&self, call: &Dispatch, slot: usize, row: usize) {
        let (row_bytes, groups) = (self.plan.row_bytes(call.format), self.plan.scale_bytes(call.format) / 4);
        let scales = slot + row_bytes + self.plan.shape.top_k * ExpertPlan::RECORD_BYTES;
        let (first, stride) = match call.scales_by_column {
            true => (row / call.room * groups * call.room + row % call.room, call.room),
            false => (row * groups, 1),
        };
        // SAFETY: the caller vouches for the slot and the row.
        unsafe {
            copy(call.output + row * row_bytes, slot, row_bytes);
            (0..groups)
                .for_each(|group| copy(call.output_scales + 4 * (first + group * stride), scales + 4 * group, 4));
        }
    }
}
