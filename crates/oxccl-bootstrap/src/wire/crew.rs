//! Threads that move large messages, since one thread's system calls cannot fill a fast network.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::time::{Duration, Instant};

use oxccl_os::{Bell, keep_from_children};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags};

use super::{Signals, Span, Tag, Wire, WireError};

/// A message of this size takes longer to move than a thread takes to wake.
const LARGE_BYTES: usize = 128 << 10;
/// How long a thread polls a wire on which nothing moves, before it sleeps.
const ALERT: Duration = Duration::from_micros(200);

/// Threads that wires borrow while they have large messages. They start on first need, and end with the last wire.
///
/// Its wires share their alarms, so one thread must poll them all.
#[derive(Clone)]
pub struct Crew(Arc<Mutex<Bench>>);

struct Bench {
    idle: Vec<Arc<Hand>>,
    threads: usize,
    hired: usize,
}

/// A wire, the hand that is to serve it, and the crew that the hand then goes back to.
type Task = (Arc<Shared>, Arc<Hand>, Crew);

struct Hand {
    work: Sender<Task>,
    bells: Arc<Bells>,
}

struct Bells {
    for_hand: Bell,
    for_owner: Bell,
}

/// A wire while a hand has it.
struct Shared {
    /// Locked for each poll, so that the owner can take it away between two.
    wire: Mutex<Option<Box<dyn Wire>>>,
    ledger: Mutex<Ledger>,
}

#[derive(Default)]
struct Ledger {
    orders: Vec<Order>,
    /// How many puts and expected messages have been ordered.
    wanted: Signals,
    signals: Signals,
    error: Option<WireError>,
    is_handed_back: bool,
    is_owner_asleep: bool,
    is_hand_asleep: bool,
}

struct Order {
    is_put: bool,
    tag: Tag,
    spans: Vec<Span>,
}

struct Assisted {
    crew: Crew,
    /// None while it is lent.
    wire: Option<Box<dyn Wire>>,
    loan: Option<(Arc<Shared>, Arc<Bells>)>,
    wanted: Signals,
    signals: Signals,
    /// The last large put and expected message.
    large: Signals,
    /// Each counts as activity, since it changes what the owner must sleep on.
    loans: u64,
}

impl Crew {
    /// A crew of at most `threads`. A wire that finds none free moves its messages itself.
    pub fn new(threads: usize) -> Self {
        Self(Arc::new(Mutex::new(Bench { idle: Vec::new(), threads, hired: 0 })))
    }

    /// The same wire, with this crew's help.
    pub fn assist(&self, wire: Box<dyn Wire>) -> Box<dyn Wire> {
        if self.0.lock().threads == 0 {
            return wire;
        }
        let [wanted, signals, large] = Default::default();
        Box::new(Assisted { crew: self.clone(), wire: Some(wire), loan: None, wanted, signals, large, loans: 0 })
    }

    fn free_hand(&self) -> Option<Arc<Hand>> {
        let mut bench = self.0.lock();
        bench.idle.pop().or_else(|| {
            bench.hired = (bench.hired < bench.threads).then_some(bench.hired + 1)?;
            hire().inspect_err(|error| tracing::warn!("large messages will be slower: {error}")).ok()
        })
    }
}

fn hire() -> io::Result<Arc<Hand>> {
    let bells = Arc::new(Bells { for_hand: Bell::new()?, for_owner: Bell::new()? });
    let (work, inbox) = channel::<Task>();
    oxccl_os::spawn("oxccl-crew", move || {
        for (shared, hand, crew) in inbox {
            shared.serve(&hand.bells);
            crew.0.lock().idle.push(hand);
        }
    })?;
    Ok(Arc::new(Hand { work, bells }))
}

fn has_reached(signals: Signals, wanted: Signals) -> bool {
    signals.sent >= wanted.sent && signals.received >= wanted.received
}

/// # Safety
/// As for [`Wire::put`] or [`Wire::expect`].
unsafe fn start(wire: &mut dyn Wire, is_put: bool, tag: Tag, spans: &[Span]) {
    // SAFETY: passed on from the caller.
    unsafe { if is_put { wire.put(tag, spans) } else { wire.expect(tag, spans) } }
}

impl Shared {
    /// Polls until all that was ordered is done, the wire has failed, or its owner has taken it away.
    fn serve(&self, bells: &Bells) {
        let (mut moved_at, mut alarm) = (Instant::now(), None);
        loop {
            let mut held = self.wire.lock();
            let Some(wire) = held.as_deref_mut() else { return };
            for Order { is_put, tag, spans } in std::mem::take(&mut self.ledger.lock().orders) {
                // SAFETY: the owner's caller vouched for the spans, and the owner drops the wire when it is dropped.
                unsafe { start(wire, is_put, tag, &spans) };
                (moved_at, alarm) = (Instant::now(), None);
            }
            if moved_at.elapsed() > ALERT {
                let (descriptor, events) = wire.alarm();
                // A copy, since the owner may close the wire's own during the sleep.
                alarm = descriptor.try_clone_to_owned().ok().map(|copy| (keep_from_children(copy), events));
            }
            let polled = wire.poll();
            drop(held);

            let mut ledger = self.ledger.lock();
            let has_news = polled.as_ref().ok() != Some(&ledger.signals);
            match polled {
                Ok(signals) => ledger.signals = signals,
                Err(error) => ledger.error = Some(error),
            }
            ledger.is_handed_back = ledger.error.is_some() || has_reached(ledger.signals, ledger.wanted);
            if (has_news || ledger.is_handed_back) && std::mem::take(&mut ledger.is_owner_asleep) {
                bells.for_owner.ring();
            }
            if ledger.is_handed_back {
                return;
            }
            let sleep = alarm.take().filter(|_| !has_news && ledger.orders.is_empty());
            ledger.is_hand_asleep = sleep.is_some();
            drop(ledger);
            if let Some((descriptor, events)) = sleep {
                let mut alarms = [PollFd::new(&descriptor, events), PollFd::new(&bells.for_hand, PollFlags::IN)];
                // Whatever ends the sleep, the thing to do is to look again.
                let _ = rustix::event::poll(&mut alarms, None);
                bells.for_hand.clear();
            } else if has_news {
                moved_at = Instant::now();
            } else {
                std::thread::yield_now();
            }
        }
    }
}

impl Assisted {
    /// # Safety
    /// As for [`Wire::put`] or [`Wire::expect`].
    unsafe fn order(&mut self, is_put: bool, tag: Tag, spans: &[Span]) {
        *if is_put { &mut self.wanted.sent } else { &mut self.wanted.received } += 1;
        if spans.iter().map(|span| span.bytes).sum::<usize>() >= LARGE_BYTES {
            self.large = self.wanted;
        }
        if let Some((shared, bells)) = &self.loan {
            let mut ledger = shared.ledger.lock();
            ledger.orders.push(Order { is_put, tag, spans: spans.to_vec() });
            ledger.wanted = self.wanted;
            if std::mem::take(&mut ledger.is_hand_asleep) {
                bells.for_hand.ring();
            }
        } else if let Some(wire) = self.wire.as_deref_mut() {
            // SAFETY: passed on from the caller.
            unsafe { start(wire, is_put, tag, spans) };
        }
    }

    fn advance(&mut self) -> Result<(), WireError> {
        if let Some((shared, _)) = &self.loan {
            let mut ledger = shared.ledger.lock();
            let has_news = std::mem::replace(&mut self.signals, ledger.signals) != ledger.signals;
            if !ledger.is_handed_back || has_news && ledger.error.is_some() {
                return Ok(());
            }
            let (orders, error) = (std::mem::take(&mut ledger.orders), ledger.error.take());
            drop(ledger);
            let mut wire = shared.wire.lock().take().expect("only the owner takes the wire");
            for Order { is_put, tag, spans } in orders {
                // SAFETY: those who gave the orders vouched for the spans.
                unsafe { start(&mut *wire, is_put, tag, &spans) };
            }
            (self.wire, self.loan) = (Some(wire), None);
            if has_news || error.is_some() {
                return error.map_or(Ok(()), Err);
            }
        }
        match (!has_reached(self.signals, self.large)).then(|| self.crew.free_hand()).flatten() {
            Some(hand) => self.lend(hand),
            None => self.signals = self.wire.as_mut().expect("the wire is not lent").poll()?,
        }
        Ok(())
    }

    fn lend(&mut self, hand: Arc<Hand>) {
        let ledger = Ledger { wanted: self.wanted, signals: self.signals, ..Ledger::default() };
        let shared = Arc::new(Shared { wire: Mutex::new(self.wire.take()), ledger: Mutex::new(ledger) });
        (self.loan, self.loans) = (Some((shared.clone(), hand.bells.clone())), self.loans + 1);
        hand.work.send((shared, hand.clone(), self.crew.clone())).expect("a hand's thread lasts as long as the hand");
    }
}

impl Wire for Assisted {
    unsafe fn put(&mut self, tag: Tag, spans: &[Span]) {
        // SAFETY: passed on from the caller.
        unsafe { self.order(true, tag, spans) }
    }

    unsafe fn expect(&mut self, tag: Tag, spans: &[Span]) {
        // SAFETY: passed on from the caller.
        unsafe { self.order(false, tag, spans) }
    }

    fn poll(&mut self) -> Result<Signals, WireError> {
        self.advance().map(|()| Signals { activity: self.signals.activity + self.loans, ..self.signals })
    }

    fn alarm(&mut self) -> (BorrowedFd<'_>, PollFlags) {
        match (&self.loan, &mut self.wire) {
            (Some((shared, bells)), _) => {
                bells.for_owner.clear();
                shared.ledger.lock().is_owner_asleep = true;
                (bells.for_owner.as_fd(), PollFlags::IN)
            }
            (None, wire) => wire.as_mut().expect("the wire is not lent").alarm(),
        }
    }
}

impl Drop for Assisted {
    fn drop(&mut self) {
        if let Some((shared, bells)) = self.loan.take() {
            shared.wire.lock().take();
            bells.for_hand.ring();
        }
    }
}
