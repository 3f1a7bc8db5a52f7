//! The steps of a combine. The route is the caller's memory, so every number from it is checked before it is used.

use oxccl_plan::ExpertFault;
use oxccl_plan::experts::{Combine, ExpertShape, RouteLayout};

use super::windows::{ExpertPut, ExpertWindows, copy, elements, elements_mut};
use crate::kernel::add_rows;

impl ExpertWindows<'_> {
    fn row_bytes(&self) -> usize {
        2 * self.plan.shape.hidden
    }

    fn id_slots(&self) -> usize {
        self.plan.shape.max_tokens * self.plan.shape.top_k
    }

    /// The offset of the first return slot in a window.
    fn returns(&self) -> usize {
        self.plan.areas + self.area_shift()
    }

    fn stamp_for(&self, call: &Combine, peer: usize) -> ExpertPut {
        ExpertPut { peer, from: call.route, to: self.stamp_from(self.plan.rank), bytes: 4 }
    }

    /// Writes the rows of a round to their return slots or relays. Round 0 is the sending half. Nothing has been written
    /// if the route is bad.
    ///
    /// # Safety
    /// As for [`Self::send_dispatch`], and this host's ranks must have ended the round before. The puts read the call's
    /// input and route.
    pub unsafe fn send_rows(&self, call: &Combine, round: usize) -> Result<Vec<ExpertPut>, ExpertFault> {
        let (plan, parts, row_bytes) = (self.plan, self.plan.route(call.layout), self.row_bytes());
        // SAFETY: the caller vouches for the route.
        let route = unsafe { elements::<u32>(call.route, parts.len) };
        if route[1..3] != [plan.route_tag(call.layout, call.room), call.tokens as u32] {
            return Err(ExpertFault::BadRoute);
        }
        let (mut puts, rounds) = (Vec::<ExpertPut>::new(), plan.rounds(call.layout));
        for (sender, entry) in plan.peers.iter().enumerate() {
            let [slot, rows] = [0, 1].map(|word| route[RouteLayout::RUNS + 2 * sender + word] as usize);
            if rows > parts.list_len || slot + rows > self.id_slots() {
                return Err(ExpertFault::BadRoute);
            }
            // A held sender's stamp follows its sums.
            if round == 0 && !plan.held[..rounds].contains(&Some(sender)) {
                puts.push(self.stamp_for(call, sender));
            }
            if rounds > 0 && entry.round != round {
                continue;
            }
            let (peer, start) = if round > 0 { (entry.holder, plan.relays) } else { (sender, self.returns()) };
            for (slot, &row) in (slot..).zip(&route[parts.lists + sender * parts.list_len..][..rows]) {
                if row as usize >= plan.matrices(call.layout) * call.room {
                    return Err(ExpertFault::BadRoute);
                }
                let (from, to) = (call.input + row as usize * row_bytes, start + slot * row_bytes);
                match puts.last_mut() {
                    Some(last) if (last.peer, last.from + last.bytes, last.to + last.bytes) == (peer, from, to) => {
                        last.bytes += row_bytes
                    }
                    _ => puts.push(ExpertPut { peer, from, to, bytes: row_bytes }),
                }
            }
        }
        for put in puts.extract_if(.., |put| self.starts[put.peer] != 0) {
            // SAFETY: both ranges are checked, and nobody reads the slots until this step is over.
            unsafe { copy(self.starts[put.peer] + put.to, put.from, put.bytes) };
        }
        Ok(puts)
    }

    /// Adds up this host's rows for the round's held sender, if this rank has one.
    ///
    /// # Safety
    /// As for [`Self::send_rows`], which this host's ranks must have run for the round. The puts read the outbox.
    pub unsafe fn relay_sums(&self, call: &Combine, round: usize) -> Result<Vec<ExpertPut>, ExpertFault> {
        let (plan, parts) = (self.plan, self.plan.route(call.layout));
        let Some(peer) = plan.held[round - 1] else { return Ok(Vec::new()) };
        // SAFETY: the caller vouches for the route.
        let table = unsafe { &elements::<u32>(call.route, parts.len)[parts.held + (round - 1) * parts.held_len..] };
        let (tokens, from) = (table[0] as usize, self.own() + plan.outboxes);
        let words = table[1..parts.held_len].get(..tokens * plan.shape.top_k).ok_or(ExpertFault::BadRoute)?;
        // SAFETY: the outbox has room for a message, and nobody writes to the relay until the next round.
        unsafe { self.add_up(words, &[], (plan.relays, self.id_slots()), from) }?;
        let (to, bytes) = (self.returns() + plan.sums * self.row_bytes(), tokens * self.row_bytes());
        Ok(vec![ExpertPut { peer, from, to, bytes }, self.stamp_for(call, peer)])
    }

    /// Adds up this rank's tokens.
    ///
    /// # Safety
    /// The call must be checked, its buffers valid, and every rank's rows for it in this rank's window.
    pub unsafe fn receive_combine(&self, call: &Combine) -> Result<(), ExpertFault> {
        let (parts, entries) = (self.plan.route(call.layout), call.tokens * self.plan.shape.top_k);
        // SAFETY: the caller vouches for both.
        let (route, weights) = unsafe {
            let weights = if call.weights == 0 { 0 } else { entries };
            (elements::<u32>(call.route, parts.len), elements::<f32>(call.weights, weights))
        };
        // SAFETY: no sender writes to this call's stamps and slots until it has heard from this rank in the next.
        let stamp = |peer: usize| unsafe { elements::<u32>(self.own() + self.stamp_from(peer), 1) }[0];
        if let Some(peer) = (0..self.starts.len()).find(|&peer| stamp(peer) != route[0]) {
            return Err(ExpertFault::OtherRoute { peer });
        }
        let slots = (self.returns(), self.plan.return_slots);
        // SAFETY: as for the stamps, and the caller vouches for the output.
        unsafe { self.add_up(&route[parts.slots..][..entries], weights, slots, call.output) }
    }

    /// Each of `words` names one of the `slots` rows at `start` in this rank's window. A token's are added in that order.
    ///
    /// # Safety
    /// Nothing may write to those rows, and `output` must have a row for each `top_k` words.
    unsafe fn add_up(
        &self,
        words: &[u32],
        weights: &[f32],
        (start, slots): (usize, usize),
        output: usize,
    ) -> Result<(), ExpertFault> {
        let (ExpertShape { top_k, hidden, .. }, mut terms) = (self.plan.shape, Vec::new());
        // SAFETY: the caller vouches for it.
        let output = unsafe { elements_mut::<u16>(output, words.len() / top_k * hidden) };
        for (token, output) in output.chunks_mut(hidden).enumerate() {
            terms.clear();
            for (entry, &word) in words.iter().enumerate().skip(token * top_k).take(top_k) {
                let (slot, weight) = (word & !RouteLayout::REPEATED, weights.get(entry).copied());
                if word == RouteLayout::NONE || word != slot && weight.is_none() {
                    continue;
                }
                if slot as usize >= slots {
                    return Err(ExpertFault::BadRoute);
                }
                // SAFETY: the slot is checked.
                let row = unsafe { elements(self.own() + start + slot as usize * self.row_bytes(), hidden) };
                terms.push((row, weight.unwrap_or(1.0)));
            }
            add_rows(self.plan.data_type, &terms, output);
        }
        Ok(())
    }
}
