//! Runs queues of operations in order, with only so many blocks on a device at once. It has no thread of its own:
//! whoever adds or finishes work starts what can run next.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use super::kernel::Grid;
use super::op::{Mark, Op, Task};
use super::pool;

pub(super) struct Scheduler {
    seed: u64,
    state: Mutex<State>,
}

struct State {
    /// A queue exists from its first operation until it is closed and empty.
    queues: BTreeMap<usize, StreamQueue>,
    /// The queues whose first operation waits for another queue.
    stalled: Vec<usize>,
    devices: Vec<Slots>,
}

#[derive(Default)]
struct StreamQueue {
    device: usize,
    /// The first one has started.
    ops: VecDeque<Op>,
    done: usize,
    /// The first operation's jobs that have not finished.
    unfinished: usize,
    closed: bool,
    /// The earliest position that a thread waits for.
    wake_at: Option<usize>,
    reached: Arc<Condvar>,
}

/// A device's room for blocks, and the blocks that wait for it, oldest first.
struct Slots {
    free: usize,
    waiting: VecDeque<Blocks>,
}

/// The blocks of a grid from `next` on.
#[derive(Clone)]
struct Blocks {
    grid: Arc<Grid>,
    launched_at: Mark,
    next: usize,
}

enum Runnable {
    Block(Blocks),
    Task(usize, Task),
}

impl Scheduler {
    pub fn new(devices: usize, slots: usize, seed: u64) -> Arc<Self> {
        let devices = (0..devices).map(|_| Slots { free: slots, waiting: VecDeque::new() }).collect();
        Arc::new(Self { seed, state: Mutex::new(State { queues: BTreeMap::new(), stalled: Vec::new(), devices }) })
    }

    /// The present end of a queue.
    pub fn end(&self, queue: usize) -> Mark {
        let position = self.state.lock().queues.get(&queue).map_or(0, |queue| queue.done + queue.ops.len());
        Mark { queue, position }
    }

    /// Adds operations to a queue. Their addresses must stay live until they are done.
    pub fn push(self: &Arc<Self>, id: usize, device: usize, ops: impl IntoIterator<Item = Op>) {
        let mut state = self.state.lock();
        let queue = state.queues.entry(id).or_insert_with(|| StreamQueue { device, ..StreamQueue::default() });
        let was_idle = queue.ops.is_empty();
        queue.ops.extend(ops);
        let jobs = if was_idle { state.advance(id) } else { Vec::new() };
        drop(state);
        jobs.into_iter().for_each(|job| self.spawn(job));
    }

    /// Forgets a queue once it is empty.
    pub fn close(&self, id: usize) {
        let mut state = self.state.lock();
        match state.queues.get_mut(&id) {
            Some(queue) if !queue.ops.is_empty() => queue.closed = true,
            _ => drop(state.queues.remove(&id)),
        }
    }

    pub fn is_reached(&self, mark: Mark) -> bool {
        self.state.lock().is_reached(mark)
    }

    pub fn wait(&self, mark: Mark) {
        let mut state = self.state.lock();
        while let Some(queue) = state.queues.get_mut(&mark.queue).filter(|queue| queue.done < mark.position) {
            queue.wake_at = Some(queue.wake_at.map_or(mark.position, |earlier| earlier.min(mark.position)));
            Arc::clone(&queue.reached).wait(&mut state);
        }
    }

    /// Waits for the kernels that have been launched on a device so far.
    pub fn wait_for_kernels(&self, device: usize) {
        let last_kernel = |(&id, queue): (&usize, &StreamQueue)| {
            let index = queue.ops.iter().rposition(|op| matches!(op, Op::Kernel(_)))?;
            (queue.device == device).then_some(Mark { queue: id, position: queue.done + index + 1 })
        };
        let marks: Vec<_> = self.state.lock().queues.iter().filter_map(last_kernel).collect();
        marks.into_iter().for_each(|mark| self.wait(mark));
    }

    /// A worker takes one of the jobs that its last one let start, which saves waking another.
    fn spawn(self: &Arc<Self>, job: Runnable) {
        let scheduler = Arc::clone(self);
        pool::spawn(move || {
            let mut next = Some(job);
            while let Some(job) = next {
                let mut jobs = scheduler.run(job).into_iter();
                next = jobs.next();
                jobs.for_each(|job| scheduler.spawn(job));
            }
        });
    }

    fn run(&self, job: Runnable) -> Vec<Runnable> {
        match job {
            Runnable::Block(Blocks { grid, launched_at: Mark { queue, position }, next }) => {
                let mix =
                    |seed: u64, part: usize| (seed ^ part as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29);
                grid.run_block(next, [position, next].into_iter().fold(mix(self.seed, 0), mix));
                self.state.lock().finish(queue, 1)
            }
            Runnable::Task(queue, task) => {
                // SAFETY: whoever enqueued the task vouched for its addresses.
                unsafe { task.run() };
                self.state.lock().finish(queue, 0)
            }
        }
    }
}

impl State {
    fn is_reached(&self, mark: Mark) -> bool {
        self.queues.get(&mark.queue).is_none_or(|queue| queue.done >= mark.position)
    }

    fn queue(&mut self, id: usize) -> &mut StreamQueue {
        self.queues.get_mut(&id).expect("a queue with work in it exists")
    }

    /// Notes the end of one job, and gives the jobs that can now run.
    fn finish(&mut self, id: usize, freed_slots: usize) -> Vec<Runnable> {
        let queue = self.queue(id);
        let device = queue.device;
        queue.unfinished -= 1;
        let mut jobs = Vec::new();
        if queue.unfinished == 0 {
            queue.complete_first();
            jobs = self.advance(id);
        }
        self.devices[device].free += freed_slots;
        self.devices[device].dispatch(&mut jobs);
        jobs
    }

    /// Starts a queue's first operation, and then those of the queues that waited for it.
    fn advance(&mut self, id: usize) -> Vec<Runnable> {
        let mut jobs = Vec::new();
        self.start_first(id, &mut jobs);
        while let Some(index) = self.stalled.iter().position(|id| self.can_resume(&self.queues[id])) {
            let id = self.stalled.remove(index);
            self.start_first(id, &mut jobs);
        }
        jobs
    }

    fn can_resume(&self, queue: &StreamQueue) -> bool {
        matches!(queue.ops.front(), Some(&Op::Await(mark)) if self.is_reached(mark))
    }

    fn start_first(&mut self, id: usize, jobs: &mut Vec<Runnable>) {
        while let Some(op) = self.queue(id).ops.front().cloned() {
            match op {
                Op::Await(mark) if !self.is_reached(mark) => return self.stalled.push(id),
                Op::Await(_) | Op::Hold(_) => self.queue(id).complete_first(),
                Op::Task(task) => {
                    self.queue(id).unfinished = 1;
                    return jobs.push(Runnable::Task(id, task));
                }
                Op::Kernel(grid) => {
                    let queue = self.queue(id);
                    queue.unfinished = grid.blocks;
                    let (device, launched_at) = (queue.device, Mark { queue: id, position: queue.done });
                    self.devices[device].waiting.push_back(Blocks { grid, launched_at, next: 0 });
                    return self.devices[device].dispatch(jobs);
                }
            }
        }
        if self.queue(id).closed {
            self.queues.remove(&id);
        }
    }
}

impl StreamQueue {
    fn complete_first(&mut self) {
        self.ops.pop_front();
        self.done += 1;
        if self.wake_at.take_if(|position| *position <= self.done).is_some() {
            self.reached.notify_all();
        }
    }
}

impl Slots {
    fn dispatch(&mut self, jobs: &mut Vec<Runnable>) {
        while let Some(blocks) = self.waiting.front_mut().filter(|_| self.free > 0) {
            self.free -= 1;
            jobs.push(Runnable::Block(blocks.clone()));
            blocks.next += 1;
            if blocks.next == blocks.grid.blocks {
                self.waiting.pop_front();
            }
        }
    }
}
