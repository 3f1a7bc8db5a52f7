//! Runs one program on one chunk.

use std::ops::Range;
use std::sync::Arc;

use oxccl_bootstrap::wire::{Span, Tag};
use oxccl_plan::Work;
use oxccl_plan::cluster::{Action, Area, Program, Spot};
use smallvec::SmallVec;

use crate::frame::Frame;
use crate::loans::Loans;
use crate::staging::Staging;
use crate::wires::{Ticket, Wires};
use crate::worker::Worker;

/// All that an engine's runners share.
pub struct Means {
    pub rank: usize,
    /// The ranks of this host, in order.
    pub neighbours: Vec<usize>,
    pub staging: Staging,
    pub wires_reach_all: bool,
    pub wires: Wires,
    pub loans: Loans,
    pub worker: Worker,
    /// Set by whatever makes progress.
    pub moved: bool,
}

impl Means {
    /// A rank's number on this host, if it is here.
    pub fn local(&self, rank: usize) -> Option<usize> {
        self.neighbours.binary_search(&rank).ok()
    }

    fn neighbour(&self, rank: usize) -> usize {
        self.local(rank).expect("loans stay within the host")
    }

    fn near_of(&self, rank: usize) -> usize {
        self.staging.near + self.neighbour(rank) * self.staging.near_stride
    }
}

/// Why a runner has stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Halt {
    /// For this rank's own worker.
    Work,
    /// For a peer whose wire would tell of its going.
    Wire(usize),
    /// For a peer on this host, or one that is not connected yet.
    Peer(usize),
    /// For good: a peer's loan is for another call.
    Unexpected(usize, Tag),
}

/// It keeps its lists' room from one chunk to the next.
#[derive(Default)]
pub struct Runner {
    task: Option<(Arc<Program>, Frame)>,
    pub halt: Option<Halt>,
    next_action: usize,
    has_asked_for_wires: bool,
    expected: Vec<Ticket>,
    puts: Vec<Ticket>,
    /// The address and lender of each loan taken.
    borrowed: Vec<(usize, usize)>,
    borrowers: Vec<usize>,
    last_work: u64,
}

impl Runner {
    pub fn start(&mut self, program: Arc<Program>, frame: Frame) {
        (self.task, self.next_action, self.has_asked_for_wires) = (Some((program, frame)), 0, false);
    }

    pub fn frame(&self) -> Option<&Frame> {
        self.task.as_ref().map(|(_, frame)| frame)
    }

    /// Goes as far as it can. Unless `awaits_loans`, the caller must see them back before it reuses the memory.
    ///
    /// # Safety
    /// The frame's buffers must be valid, and its staging memory this runner's alone, until it has no frame any more or
    /// the wires are closed.
    pub unsafe fn advance(&mut self, means: &mut Means, awaits_loans: bool) {
        let Some((program, frame)) = self.task.take() else { return };
        let mut run = || {
            while let Some(action) = program.actions.get(self.next_action) {
                // SAFETY: passed on from the caller.
                unsafe { self.act(action, &program, &frame, means) }?;
                (self.next_action, means.moved) = (self.next_action + 1, true);
            }
            self.end(&frame, means, awaits_loans)
        };
        self.halt = run().err();
        match self.halt {
            Some(_) => self.task = Some((program, frame)),
            None => means.moved = true,
        }
    }

    unsafe fn act(&mut self, action: &Action, program: &Program, frame: &Frame, means: &mut Means) -> Result<(), Halt> {
        match *action {
            Action::Work { treatment, ref pieces, ref sources, ref destinations } => {
                let formula = frame.formula(treatment);
                for (skipped, count) in frame.runs(pieces, sources.iter().chain(destinations)) {
                    let [sources, destinations] = [sources, destinations].map(|spots| {
                        let addresses =
                            spots.iter().map(|&spot| self.address(spot, skipped, frame, means, means.staging.far));
                        addresses.collect::<SmallVec<[usize; 8]>>()
                    });
                    let work = Work { formula, count, sources: &sources, destinations: &destinations };
                    // SAFETY: passed on from the caller; the program has waited for what the work reads.
                    self.last_work = unsafe { means.worker.start(&work) };
                }
            }
            Action::Put { peer, ref parts } => {
                let wire = self.wire(peer, program, frame, means)?;
                let mut spans = SmallVec::new();
                parts.iter().for_each(|(spot, pieces)| self.add_spans(&mut spans, spot, pieces, frame, means));
                // SAFETY: passed on from the caller; the program's end waits for the put.
                self.puts.push(unsafe { means.wires.start(wire, true, frame.tag, &spans) });
            }
            Action::Expect { peer, ref spot, ref pieces } => {
                let wire = self.wire(peer, program, frame, means)?;
                let mut spans = SmallVec::new();
                self.add_spans(&mut spans, spot, pieces, frame, means);
                // SAFETY: passed on from the caller; the program's end waits for the message.
                self.expected.push(unsafe { means.wires.start(wire, false, frame.tag, &spans) });
            }
            Action::Lend { peer, piece } => {
                let offset = frame.near + frame.staged_offset(piece);
                if !means.loans.lend(frame.strand, means.neighbour(peer), frame.tag, offset) {
                    return Err(Halt::Peer(peer));
                }
                self.borrowers.push(peer);
            }
            Action::Borrow { peer } => {
                if let Some(halt @ Halt::Unexpected(..)) = self.halt {
                    return Err(halt);
                }
                let (tag, offset) = means.loans.take(frame.strand, means.neighbour(peer)).ok_or(Halt::Peer(peer))?;
                if tag != frame.tag {
                    return Err(Halt::Unexpected(peer, tag));
                }
                self.borrowed.push((means.near_of(peer) + offset, peer));
            }
            Action::AwaitMessage(number) => {
                if let Some(peer) = means.wires.holds_up(self.expected[number]) {
                    return Err(Halt::Wire(peer));
                }
            }
            Action::AwaitWork => self.await_work(means)?,
            Action::AwaitPuts => await_all(&mut self.puts, &means.wires)?,
        }
        Ok(())
    }

    fn end(&mut self, frame: &Frame, means: &mut Means, awaits_loans: bool) -> Result<(), Halt> {
        self.await_work(means)?;
        await_all(&mut self.puts, &means.wires)?;
        self.borrowed.drain(..).for_each(|(_, lender)| means.loans.give_back(frame.strand, means.neighbour(lender)));
        await_all(&mut self.expected, &means.wires)?;
        while let Some(&peer) = self.borrowers.last() {
            if awaits_loans && !means.loans.are_back(frame.strand, means.neighbour(peer)) {
                return Err(Halt::Peer(peer));
            }
            self.borrowers.pop();
        }
        Ok(())
    }

    fn await_work(&mut self, means: &mut Means) -> Result<(), Halt> {
        if means.worker.has_done(self.last_work) { Ok(()) } else { Err(Halt::Work) }
    }

    fn wire(&mut self, peer: usize, program: &Program, frame: &Frame, means: &mut Means) -> Result<usize, Halt> {
        let wire = means.wires.find(peer, frame.strand);
        // Connections are made side by side.
        if wire.is_none() && !std::mem::replace(&mut self.has_asked_for_wires, true) {
            for action in &program.actions {
                if let &(Action::Put { peer, .. } | Action::Expect { peer, .. }) = action {
                    means.wires.find(peer, frame.strand);
                }
            }
        }
        wire.ok_or(Halt::Peer(peer))
    }

    fn add_spans(
        &self,
        spans: &mut SmallVec<[Span; 4]>,
        spot: &Spot,
        pieces: &Range<usize>,
        frame: &Frame,
        means: &Means,
    ) {
        spans.extend(frame.runs(pieces, std::iter::once(spot)).map(|(skipped, count)| Span {
            address: self.address(*spot, skipped, frame, means, means.staging.far_on_wires),
            bytes: count * frame.carrier().size(),
        }));
    }

    fn address(&self, spot: Spot, skipped: usize, frame: &Frame, means: &Means, far: usize) -> usize {
        let piece = spot.piece + skipped;
        let start = match spot.area {
            Area::Input => return frame.in_buffer(0, piece),
            Area::Output => return frame.in_buffer(1, piece),
            Area::Near => means.near_of(means.rank) + frame.near,
            Area::Far => far + frame.far,
            Area::Borrowed(loan) => self.borrowed[loan].0,
        };
        start + frame.staged_offset(piece)
    }
}

/// Forgets the messages that are complete, from the last.
fn await_all(tickets: &mut Vec<Ticket>, wires: &Wires) -> Result<(), Halt> {
    while let Some(&ticket) = tickets.last() {
        if let Some(peer) = wires.holds_up(ticket) {
            return Err(Halt::Wire(peer));
        }
        tickets.pop();
    }
    Ok(())
}
