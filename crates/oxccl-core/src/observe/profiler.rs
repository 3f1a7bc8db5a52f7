//! Turns a rank's calls into the events that NCCL would give a profiler plugin.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ffi::{CStr, CString, c_char, c_int};
use std::ops::Range;

use oxccl_plan::{Call, Collective, DataType, Selector};
use parking_lot::Mutex;
use rustix::time::ClockId;

use super::clock::nanoseconds;
use super::profiler_abi::*;
use super::seen::Seen;

/// Past this many, the paths of all calls are forgotten.
const MOST_PATHS: usize = 1024;

pub struct Profiler {
    context: Context,
    /// The events of the group that is under way, outermost first, and whether each call among them is on a GPU.
    frame: Vec<Handle>,
    calls: Vec<(Handle, bool)>,
    started: u64,
    sequences: HashMap<Collective, u64>,
    paths: HashMap<(u64, bool), [&'static CStr; 2]>,
    /// The calls whose kernels have not ended, oldest first, each with its launches and the start of the first.
    on_gpu: VecDeque<(Handle, Range<u64>, u64)>,
}

impl Profiler {
    pub fn new(context: Context) -> Self {
        let (frame, calls, started, sequences, paths, on_gpu) = Default::default();
        Self { context, frame, calls, started, sequences, paths, on_gpu }
    }

    /// Starts a call, which is in one group with any others since the last [`Self::end`].
    pub fn add(&mut self, seen: &Seen, selector: &Selector, is_captured: bool) {
        let (Call { collective, count, root, .. }, context) = (seen.call, &self.context);
        let (function, data_type) = (function_name(&seen.call), type_name(seen.call.data_type));
        let (root, stream) = (root as c_int, seen.stream.map_or(0, |stream| stream.0));
        let inner = COLLECTIVE | TRANSFER | KERNEL_CHANNEL;
        if self.frame.is_empty() {
            let all = inner | COLLECTIVE_API | TRANSFER_API | KERNEL_LAUNCH;
            let api = context.start([GROUP_API, all], 0, Details { group_api: GroupApi(is_captured, 1) });
            self.frame.extend([api, context.start([GROUP, inner], 0, Details { none: () })]);
            self.frame.extend(seen.stream.map(|_| context.start([KERNEL_LAUNCH, 0], api, Details { stream })));
            self.started = nanoseconds(ClockId::Realtime);
        }
        let (group_api, group) = (self.frame[0], self.frame[1]);
        let (api, kind, details) = match seen.is_collective() {
            true => {
                if self.paths.len() == MOST_PATHS {
                    self.paths.clear();
                }
                let path = self.paths.entry((seen.call.fingerprint().0, seen.stream.is_some())).or_insert_with(|| {
                    let (algorithm, protocol, _) = seen.describe_path(selector).unwrap_or_default();
                    [algorithm, protocol].map(for_ever)
                });
                let event = CollectiveEvent {
                    sequence: *self.sequences.entry(collective).and_modify(|sequence| *sequence += 1).or_insert(0),
                    function,
                    buffers: seen.buffers,
                    count,
                    root: if collective.is_rooted() { root } else { 0 },
                    data_type,
                    channels: 1,
                    warps: 0,
                    algorithm: path[0].as_ptr(),
                    protocol: path[1].as_ptr(),
                    group,
                };
                let collective_api = CollectiveApi(function, count, data_type, event.root, stream, is_captured);
                let api =
                    context.start([COLLECTIVE_API, COLLECTIVE | KERNEL_CHANNEL], group_api, Details { collective_api });
                (api, COLLECTIVE, Details { collective: event })
            }
            false => {
                let transfer_api = TransferApi(function, count, data_type, stream, is_captured);
                let api = context.start([TRANSFER_API, TRANSFER | KERNEL_CHANNEL], group_api, Details { transfer_api });
                let (buffer, peer) = (seen.buffers[0], root);
                (
                    api,
                    TRANSFER,
                    Details {
                        transfer: TransferEvent { function, buffer, data_type, count, peer, channels: 1, group },
                    },
                )
            }
        };
        context.stop(api);
        self.calls.push((context.start([kind, KERNEL_CHANNEL], api, details), seen.stream.is_some()));
    }

    /// The calls have returned, and have made these `launches`.
    pub fn end(&mut self, launches: Range<u64>) {
        let now = nanoseconds(ClockId::Realtime);
        for (event, on_gpu) in self.calls.drain(..).filter(|&(event, _)| event != 0) {
            match on_gpu {
                false => self.context.tell_times(event, [self.started, now]),
                // A plugin keeps the event until it has heard of its channel.
                true if launches.is_empty() => self.context.tell_times(event, [0, 0]),
                true => self.on_gpu.push_back((event, launches.clone(), 0)),
            }
            self.context.stop(event);
        }
        self.frame.drain(..).rev().for_each(|event| self.context.stop(event));
    }

    /// A launch has ended.
    pub fn launched(&mut self, number: u64, [start, end]: [u64; 2]) {
        let begun = self.on_gpu.iter_mut().take_while(|(_, launches, _)| launches.start <= number);
        begun.filter(|(_, launches, _)| launches.start == number).for_each(|call| call.2 = start);
        while let Some(&(event, _, start)) = self.on_gpu.front().filter(|(_, launches, _)| launches.end <= number + 1) {
            self.context.tell_times(event, [start, end]);
            self.on_gpu.pop_front();
        }
    }
}

impl Drop for Profiler {
    fn drop(&mut self) {
        self.on_gpu.drain(..).for_each(|(event, ..)| self.context.tell_times(event, [0, 0]));
    }
}

/// Plugins keep the pointers. There are few algorithms and protocols.
fn for_ever(text: String) -> &'static CStr {
    static TEXTS: Mutex<BTreeMap<String, &CStr>> = Mutex::new(BTreeMap::new());
    TEXTS.lock().entry(text).or_insert_with_key(|text| Box::leak(CString::new(&**text).unwrap_or_default().into()))
}

fn function_name(call: &Call) -> *const c_char {
    let name = match call.collective {
        _ if call.experts().is_some() => for_ever(call.name().into()),
        Collective::AllReduce | Collective::AllReduceRmsNorm => c"AllReduce",
        Collective::Reduce => c"Reduce",
        Collective::Broadcast => c"Broadcast",
        Collective::AllGather => c"AllGather",
        Collective::ReduceScatter => c"ReduceScatter",
        Collective::AllToAll => c"AlltoAll",
        Collective::AllToAllV => c"AlltoAllv",
        Collective::Gather => c"Gather",
        Collective::Scatter => c"Scatter",
        Collective::Barrier => c"Barrier",
        Collective::Send => c"Send",
        Collective::Recv => c"Recv",
        Collective::Put => c"PutSignal",
        Collective::WaitSignal => c"WaitSignal",
    };
    name.as_ptr()
}

fn type_name(data_type: DataType) -> *const c_char {
    let name = match data_type {
        // NCCL's events know only one type of bytes.
        DataType::I8 | DataType::U8 => c"ncclInt8",
        DataType::I32 => c"ncclInt32",
        DataType::U32 => c"ncclUint32",
        DataType::I64 => c"ncclInt64",
        DataType::U64 => c"ncclUint64",
        DataType::F16 => c"ncclFloat16",
        DataType::F32 => c"ncclFloat32",
        DataType::F64 => c"ncclFloat64",
        DataType::Bf16 => c"ncclBfloat16",
        DataType::F8E4M3 => c"ncclFloat8e4m3",
        DataType::F8E5M2 => c"ncclFloat8e5m2",
        _ => c"Unknown",
    };
    name.as_ptr()
}
