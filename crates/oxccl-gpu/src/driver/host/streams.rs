//! Streams, events and captures: sends each operation to the scheduler or into a graph, and refuses what CUDA refuses.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use super::graph::Recording;
use super::op::{Mark, Op};
use super::scheduler::Scheduler;
use crate::driver::{DriverError, Event, Graph, Result, Stream};

/// Handles below this are CUDA's names for a default stream.
const DEFAULT_STREAMS: usize = 3;

pub(super) struct Streams {
    scheduler: Arc<Scheduler>,
    last_id: usize,
    /// By the id of their queue, which is also their handle unless that is an earlier stream's.
    streams: BTreeMap<usize, StreamState>,
    /// The queues of those that have such a handle, and the next handle to be given again.
    heirs: BTreeMap<usize, usize>,
    free_handle: Option<usize>,
    events: BTreeMap<usize, EventState>,
    captures: BTreeMap<usize, Capture>,
    graphs: BTreeMap<usize, Recording>,
}

#[derive(Clone, Copy)]
struct StreamState {
    device: usize,
    capture: Option<Membership>,
}

#[derive(Clone, Copy)]
struct Membership {
    capture: usize,
    branch: usize,
}

#[derive(Clone, Copy)]
struct EventState {
    device: usize,
    mark: Option<Mark>,
    /// The capture whose branch the mark is in.
    capture: Option<usize>,
}

struct Capture {
    thread: ThreadId,
    recording: Recording,
    invalidated_by: Option<String>,
}

impl Capture {
    fn invalidate(&mut self, what: &str) -> DriverError {
        self.invalidated_by.get_or_insert_with(|| what.to_owned());
        DriverError(format!("{what} is not permitted during a capture"))
    }

    fn recording(&mut self) -> Result<&mut Recording> {
        match &self.invalidated_by {
            None => Ok(&mut self.recording),
            Some(what) => Err(DriverError(format!("the capture was invalidated by {what}"))),
        }
    }
}

fn unknown(kind: &str, handle: usize) -> DriverError {
    DriverError(format!("there is no {kind} {handle:#x}"))
}

impl Streams {
    pub fn new(scheduler: Arc<Scheduler>, devices: usize) -> Self {
        let streams =
            (0..devices).map(|device| (DEFAULT_STREAMS + device, StreamState { device, capture: None })).collect();
        let (heirs, free_handle, events, captures, graphs) = Default::default();
        Self { scheduler, last_id: DEFAULT_STREAMS + devices, streams, heirs, free_handle, events, captures, graphs }
    }

    fn new_id(&mut self) -> usize {
        self.last_id += 1;
        self.last_id
    }

    /// A stream's queue, and its place in a capture.
    fn find(&self, device: usize, stream: Stream) -> Result<(usize, Option<Membership>)> {
        let id = if stream.0 < DEFAULT_STREAMS { DEFAULT_STREAMS + device } else { stream.0 };
        let id = self.heirs.get(&id).copied().unwrap_or(id);
        match self.streams.get(&id) {
            Some(state) if state.device == device => Ok((id, state.capture)),
            Some(state) => Err(DriverError(format!("stream {id:#x} is on device {}, not {device}", state.device))),
            None => Err(unknown("stream", id)),
        }
    }

    fn capture(&mut self, member: Membership) -> &mut Capture {
        self.captures.get_mut(&member.capture).expect("streams leave a capture when it ends")
    }

    /// A stream's queue, for `what`, which no capture can record.
    fn live_queue(&mut self, device: usize, stream: Stream, what: &str) -> Result<usize> {
        match self.find(device, stream)? {
            (id, None) => Ok(id),
            (_, Some(member)) => Err(self.capture(member).invalidate(what)),
        }
    }

    fn join(&mut self, id: usize, device: usize, capture: usize) -> Result<Membership> {
        let branch = self.capture(Membership { capture, branch: 0 }).recording()?.add_branch(device);
        let member = Membership { capture, branch };
        self.streams.insert(id, StreamState { device, capture: Some(member) });
        Ok(member)
    }

    pub fn id(&self, device: usize, stream: Stream) -> Result<u64> {
        self.find(device, stream).map(|(id, _)| id as u64)
    }

    pub fn create(&mut self, device: usize, reuses_handle: bool) -> Stream {
        let id = self.new_id();
        self.streams.insert(id, StreamState { device, capture: None });
        let handle = self.free_handle.take().filter(|_| reuses_handle);
        self.heirs.extend(handle.map(|handle| (handle, id)));
        Stream(handle.unwrap_or(id))
    }

    pub fn destroy(&mut self, device: usize, stream: Stream) -> Result<()> {
        let (id, member) = self.find(device, stream)?;
        if stream.0 < DEFAULT_STREAMS {
            return Err(DriverError("the default stream cannot be destroyed".into()));
        }
        if let Some(origin) = member.filter(|member| member.branch == 0) {
            self.take_capture(origin);
        }
        self.streams.remove(&id);
        self.heirs.remove(&stream.0);
        self.free_handle = Some(stream.0);
        self.scheduler.close(id);
        Ok(())
    }

    /// The present end of a stream, for the host to poll or wait for.
    pub fn end(&mut self, device: usize, stream: Stream) -> Result<Mark> {
        let id = self.live_queue(device, stream, "querying or synchronising the stream")?;
        Ok(self.scheduler.end(id))
    }

    pub fn enqueue(&mut self, device: usize, stream: Stream, op: Op) -> Result<()> {
        match self.find(device, stream)? {
            (id, None) => self.scheduler.push(id, device, [op]),
            (_, Some(member)) => self.capture(member).recording()?.branches[member.branch].ops.push(op),
        }
        Ok(())
    }

    pub fn create_event(&mut self, device: usize) -> Event {
        let id = self.new_id();
        self.events.insert(id, EventState { device, mark: None, capture: None });
        Event(id)
    }

    pub fn destroy_event(&mut self, event: Event) -> Result<()> {
        self.events.remove(&event.0).map(drop).ok_or_else(|| unknown("event", event.0))
    }

    fn event(&self, event: Event) -> Result<EventState> {
        self.events.get(&event.0).copied().ok_or_else(|| unknown("event", event.0))
    }

    pub fn mark_of(&self, event: Event) -> Result<Option<Mark>> {
        self.event(event).map(|state| state.mark)
    }

    pub fn record(&mut self, device: usize, event: Event, stream: Stream) -> Result<()> {
        let owner = self.event(event)?.device;
        if owner != device {
            return Err(DriverError(format!("an event of device {owner} cannot be recorded on device {device}")));
        }
        let (id, member) = self.find(device, stream)?;
        let mark = match member {
            None => self.scheduler.end(id),
            Some(member) => Mark {
                queue: member.branch,
                position: self.capture(member).recording()?.branches[member.branch].ops.len(),
            },
        };
        self.events
            .insert(event.0, EventState { device, mark: Some(mark), capture: member.map(|member| member.capture) });
        Ok(())
    }

    pub fn wait_for_event(&mut self, device: usize, stream: Stream, event: Event) -> Result<()> {
        let (id, member) = self.find(device, stream)?;
        let EventState { mark: Some(mark), capture, .. } = self.event(event)? else { return Ok(()) };
        match (member, capture) {
            (Some(member), _) if capture != Some(member.capture) => {
                return Err(self.capture(member).invalidate("waiting for an event from outside the capture"));
            }
            (None, Some(capture)) => match self.captures.get_mut(&capture) {
                None => return Err(DriverError("the event was last recorded in a capture that has ended".into())),
                Some(capture) if stream.0 < DEFAULT_STREAMS => {
                    return Err(capture.invalidate("drawing in the default stream"));
                }
                Some(_) => _ = self.join(id, device, capture)?,
            },
            _ => {}
        }
        self.enqueue(device, stream, Op::Await(mark))
    }

    /// Refuses `what` on a thread that has begun a capture.
    pub fn check_not_capturing(&mut self, what: &str) -> Result<()> {
        let thread = thread::current().id();
        let mut outcome = Ok(());
        for capture in self.captures.values_mut().filter(|capture| capture.thread == thread) {
            outcome = Err(capture.invalidate(what));
        }
        outcome
    }

    pub fn capture_id(&mut self, device: usize, stream: Stream) -> Result<Option<u64>> {
        let Some(member) = self.find(device, stream)?.1 else { return Ok(None) };
        self.capture(member).recording().map(|_| Some(member.capture as u64))
    }

    fn membership(&self, device: usize, stream: Stream) -> Result<Membership> {
        self.find(device, stream)?.1.ok_or_else(|| DriverError("the stream is not being captured".into()))
    }

    /// The graph that a stream is being captured into.
    pub fn recording(&mut self, device: usize, stream: Stream) -> Result<&mut Recording> {
        let member = self.membership(device, stream)?;
        self.capture(member).recording()
    }

    pub fn begin_capture(&mut self, device: usize, stream: Stream) -> Result<()> {
        match self.find(device, stream)? {
            (_, Some(_)) => Err(DriverError("the stream is already being captured".into())),
            _ if stream.0 < DEFAULT_STREAMS => Err(DriverError("the default stream cannot be captured".into())),
            (id, None) => {
                let capture = self.new_id();
                let (thread, recording) = (thread::current().id(), Recording::default());
                self.captures.insert(capture, Capture { thread, recording, invalidated_by: None });
                self.join(id, device, capture).map(drop)
            }
        }
    }

    fn take_capture(&mut self, member: Membership) -> Capture {
        for stream in self.streams.values_mut() {
            stream.capture.take_if(|other| other.capture == member.capture);
        }
        self.captures.remove(&member.capture).expect("streams leave a capture when it ends")
    }

    pub fn end_capture(&mut self, device: usize, stream: Stream) -> Result<Graph> {
        let member = self.membership(device, stream)?;
        if member.branch != 0 || self.capture(member).thread != thread::current().id() {
            return Err(self.capture(member).invalidate("ending it from another stream or thread than began it"));
        }
        let mut capture = self.take_capture(member);
        if !capture.recording()?.is_joined() {
            return Err(DriverError("the capture has work in a stream that was not joined back".into()));
        }
        self.graphs.insert(member.capture, capture.recording);
        Ok(Graph(member.capture))
    }

    pub fn replay(&mut self, device: usize, graph: Graph, stream: Stream) -> Result<()> {
        let id = self.live_queue(device, stream, "replaying a graph")?;
        let (awaited, marked) =
            self.graphs.get(&graph.0).map(|it| (it.awaited.clone(), it.marked.clone())).unwrap_or_default();
        awaited.into_iter().try_for_each(|event| self.wait_for_event(device, stream, event))?;
        let recording = self.graphs.get_mut(&graph.0).ok_or_else(|| unknown("graph", graph.0))?;
        if recording.branches[0].device != device {
            return Err(DriverError(format!("the graph is of device {}, not {device}", recording.branches[0].device)));
        }
        let queues: Vec<_> = [id].into_iter().chain(self.last_id + 1..).take(recording.branches.len()).collect();
        self.last_id += queues.len();
        recording.replay(&self.scheduler, &queues);
        marked.into_iter().try_for_each(|event| self.record(device, event, stream))
    }

    pub fn destroy_graph(&mut self, graph: Graph) -> Result<()> {
        self.graphs.remove(&graph.0).map(drop).ok_or_else(|| unknown("graph", graph.0))
    }
}
