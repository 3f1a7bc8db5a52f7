//! Writes a timeline in Chrome's format for trace events: a process for each of the job's, with a track for each of its
//! communicators, and one more for each on a GPU.

use std::collections::HashMap;
use std::io::Write;

use anyhow::Result;
use oxccl_core::raw::trace::{TracedCall, VERSION};
use serde_json::{Value, json};

use super::timeline::{Timeline, describe};

/// A group lists this many of its calls.
const MOST_LISTED: usize = 16;

struct Events<'a> {
    file: &'a mut dyn Write,
    is_first: bool,
    /// The first and the last time in the trace.
    extent: (i64, i64),
}

impl Events<'_> {
    fn add(&mut self, event: &Value) -> Result<()> {
        self.file.write_all(if std::mem::take(&mut self.is_first) { b"\n" } else { b",\n" })?;
        Ok(serde_json::to_writer(&mut self.file, event)?)
    }

    fn name(&mut self, what: &str, [pid, tid]: [usize; 2], name: String) -> Result<()> {
        self.add(&json!({ "ph": "M", "name": what, "pid": pid, "tid": tid, "args": { "name": name } }))
    }

    /// One that has not ended lasts to the end of the trace.
    fn slice(
        &mut self,
        [pid, tid]: [usize; 2],
        name: &str,
        (start, end): (i64, Option<i64>),
        args: &Value,
    ) -> Result<()> {
        let [ts, dur] =
            [start - self.extent.0, (end.unwrap_or(self.extent.1) - start).max(0)].map(|ns| ns as f64 / 1e3);
        let name = if end.is_some() { name.into() } else { format!("{name} (unfinished)") };
        self.add(&json!({ "ph": "X", "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args }))
    }
}

pub fn write(timeline: &Timeline, file: &mut dyn Write) -> Result<()> {
    let calls = timeline.traces.iter().flat_map(|trace| &trace.calls);
    let spans = calls.flat_map(|call| [Some(call.on_host), call.on_device]).flatten();
    let times = spans.flat_map(|(start, end)| [start, end.unwrap_or(start)]);
    let extent = (times.clone().min().unwrap_or(0), times.max().unwrap_or(0));
    let about = json!({ "oxccl_trace_version": VERSION, "start_unix_ns": extent.0.to_string() });
    write!(file, r#"{{"displayTimeUnit":"ns","otherData":{about},"traceEvents":["#)?;
    let (mut events, mut processes) = (Events { file, is_first: true, extent }, HashMap::new());
    let mut order = Vec::from_iter(timeline.traces.iter().enumerate());
    order.sort_by_key(|(_, trace)| (trace.owner.member.alias.global, trace.owner.rank));
    for (at, trace) in order {
        let (member, next) = (&trace.owner.member, processes.len() + 1);
        let pid = *processes.entry(member.process).or_insert(next);
        if pid == next {
            let rank = member.alias.global.map_or(String::new(), |rank| format!("rank {rank}, "));
            events.name("process_name", [pid, 0], format!("{rank}host {}, pid {}", member.host, member.pid))?;
        }
        // Perfetto takes a thread whose id is its process's for that process's first.
        let tracks = [0, 1].map(|side| [pid, timeline.traces.len() + 1 + 2 * at + side]);
        let title = format!("{}, rank {}", trace.name, trace.owner.rank);
        events.name("thread_name", tracks[0], title.clone())?;
        if let Some(gpu) = &trace.owner.gpu {
            events.name("thread_name", tracks[1], format!("{title}, GPU {gpu}"))?;
        }
        write_calls(timeline, at, tracks, &mut events)?;
    }
    Ok(events.file.write_all(b"\n]}\n")?)
}

fn write_calls(timeline: &Timeline, at: usize, tracks: [[usize; 2]; 2], events: &mut Events<'_>) -> Result<()> {
    for (step, wait) in timeline.steps(at) {
        let (first, label) = (&step[0], timeline.traces[at].labels.get(&step[0].label));
        let own = label.map(|label| &*label.name).filter(|name| !name.is_empty());
        let name = own.unwrap_or(if step.len() == 1 { first.call.name() } else { "group" });
        let mut args = json!({ "call": describe(step), "number": first.number, "bytes": timeline.bytes(at, step) });
        let listed = || step.iter().take(MOST_LISTED).map(|TracedCall { call, .. }| call.to_string()).collect();
        let optional = [
            ("algorithm", timeline.algorithm(at, step).map(Value::from)),
            ("site", label.filter(|label| !label.site.is_empty()).map(|label| Value::from(&*label.site))),
            ("replay", first.is_replay.then_some(Value::Bool(true))),
            ("calls", (step.len() > 1).then(listed)),
        ];
        optional.into_iter().for_each(|(key, value)| value.into_iter().for_each(|value| args[key] = value));
        if !first.is_replay {
            events.slice(tracks[0], name, first.on_host, &args)?;
        }
        first.on_device.map_or(Ok(()), |span| events.slice(tracks[1], name, span, &args))?;
        if let Some(wait) = wait {
            let (track, (start, _)) = first.on_device.map_or((tracks[0], first.on_host), |span| (tracks[1], span));
            let name = format!("waits for {}", timeline.name_rank(wait.awaited));
            events.slice(track, &name, (start, Some(start + wait.nanoseconds)), &json!({}))?;
        }
    }
    Ok(())
}
