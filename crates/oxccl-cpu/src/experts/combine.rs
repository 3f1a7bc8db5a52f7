//! The two halves of a combine. The route is the caller's memory, so every number from it is checked before it is used.

use oxccl_plan::ExpertFault;
use oxccl_plan::experts::{Combine, ExpertShape, RouteLayout};

use super::windows::{ExpertPut, ExpertWindows, copy, elements, elements_mut};
use crate::kernel::add_rows;

impl ExpertWindows<'_> {
    fn return_slots(&self) -> usize {
        self.plan.shape.max_tokens * self.plan.shape.top_k
    }

    /// Its offset in a window.
    fn return_slot(&self, slot: usize) -> usize {
        self.plan.areas + self.area_shift() + slot * 2 * self.plan.shape.hidden
    }

    /// Writes each row to its return slot. Nothing has been written if the route is bad.
    ///
    /// # Safety
    /// As for [`Self::send_dispatch`]. The puts read the call's input and route.
    pub unsafe fn send_combine(&self, call: &Combine) -> Result<Vec<ExpertPut>, ExpertFault> {
        let (plan, parts, row_bytes) = (self.plan, self.plan.route(call.layout), 2 * self.plan.shape.hidden);
        // SAFETY: the caller vouches for the route.
        let route = unsafe { elements::<u32>(call.route, parts.len) };
        if route[1..3] != [plan.route_tag(call.layout, call.room), call.tokens as u32] {
            return Err(ExpertFault::BadRoute);
        }
        let mut puts: Vec<ExpertPut> = Vec::new();
        for peer in 0..self.starts.len() {
            let [slot, rows] = [0, 1].map(|word| route[RouteLayout::RUNS + 2 * peer + word] as usize);
            if rows > parts.list_len || slot + rows > self.return_slots() {
                return Err(ExpertFault::BadRoute);
            }
            puts.push(ExpertPut { peer, from: call.route, to: self.stamp_from(plan.rank), bytes: 4 });
            for (slot, &row) in (slot..).zip(&route[parts.lists + peer * parts.list_len..][..rows]) {
                if row as usize >= plan.matrices(call.layout) * call.room {
                    return Err(ExpertFault::BadRoute);
                }
                let (from, to) = (call.input + row as usize * row_bytes, self.return_slot(slot));
                match puts.last_mut() {
                    Some(last) if (last.from + last.bytes, last.to + last.bytes) == (from, to) => {
                        last.bytes += row_bytes
                    }
                    _ => puts.push(ExpertPut { peer, from, to, bytes: row_bytes }),
                }
            }
        }
        for put in puts.extract_if(.., |put| self.starts[put.peer] != 0) {
            // SAFETY: both ranges are checked, and nobody reads the slots until this half is over.
            unsafe { copy(self.starts[put.peer] + put.to, put.from, put.bytes) };
        }
        Ok(puts)
    }

    /// Adds up each token's rows, in the order of its ids.
    ///
    /// # Safety
    /// The call must be checked, its buffers valid, and every rank's rows for it in this rank's window.
    pub unsafe fn receive_combine(&self, call: &Combine) -> Result<(), ExpertFault> {
        let (ExpertShape { top_k, hidden, .. }, parts) = (self.plan.shape, self.plan.route(call.layout));
        let entries = call.tokens * top_k;
        // SAFETY: the caller vouches for all of them.
        let (route, weights, output) = unsafe {
            (
                elements::<u32>(call.route, parts.len),
                elements::<f32>(call.weights, if call.weights == 0 { 0 } else { entries }),
                elements_mut::<u16>(call.output, call.tokens * hidden),
            )
        };
        // SAFETY: no sender writes to this call's stamps and slots until it has heard from this rank in the next.
        let stamp = |peer: usize| unsafe { elements::<u32>(self.own() + self.stamp_from(peer), 1) }[0];
        if let Some(peer) = (0..self.starts.len()).find(|&peer| stamp(peer) != route[0]) {
            return Err(ExpertFault::OtherRoute { peer });
        }
        let mut terms = Vec::new();
        for (token, output) in output.chunks_mut(hidden).enumerate() {
            terms.clear();
            for entry in token * top_k..(token + 1) * top_k {
                let (word, weight) = (route[parts.slots + entry], weights.get(entry).copied());
                let slot = word & !RouteLayout::REPEATED;
                if word == RouteLayout::NONE || word != slot && weight.is_none() {
                    continue;
                }
                if slot as usize >= self.return_slots() {
                    return Err(ExpertFault::BadRoute);
                }
                // SAFETY: as for the stamps.
                let row = unsafe { elements(self.own() + self.return_slot(slot as usize), hidden) };
                terms.push((row, weight.unwrap_or(1.0)));
            }
            add_rows(self.plan.data_type, &terms, output);
        }
        Ok(())
    }
}
