//! Shows a rank's calls to those who ask: a trace file, a profiler plugin, and a tool that takes NVTX ranges.
//!
//! A rank that nobody observes has no [`Observer`], so its calls pay one branch at either end.

mod clock;
mod file;
pub mod format;
mod nvtx;
mod profiler;
mod profiler_abi;
mod recorder;
mod replays;
mod seen;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use oxccl_gpu::driver::Device;
use oxccl_plan::Selector;
use parking_lot::Mutex;

use self::file::TraceFile;
use self::format::{Note, Owner};
use self::nvtx::Nvtx;
use self::profiler::Profiler;
use self::profiler_abi::Context;
use self::recorder::Recorder;
use self::replays::Replays;
pub use self::seen::Seen;
use crate::config::log::logged;
use crate::config::settings::Settings;
use crate::exec::on_gpu::Gpu;
use crate::health::{Health, Occasion};

/// Belongs to whoever has locked the communicator.
pub struct Observer {
    health: Arc<Health>,
    recorder: Option<Recorder>,
    nvtx: Option<Nvtx>,
    sinks: Arc<Sinks>,
    gpu: Option<Arc<dyn Device>>,
    /// Whether there is no more to do than to record calls on the host.
    only_records: bool,
    /// Otherwise, whether calls have begun and not ended.
    is_open: bool,
    /// The first that those calls can have made, and how many had been captured before them.
    first_launch: u64,
    captures: usize,
    /// The GPU's count of them, as of the last end.
    copy_engine_calls: u64,
}

/// The part that the watchdog uses too.
struct Sinks {
    file: Option<Arc<TraceFile>>,
    profiler: Option<Mutex<Profiler>>,
    replays: Mutex<Replays>,
    /// Launches from this one on belong to calls that have not returned.
    launched: AtomicU64,
    /// The name that the file has, and whether it has the failure. It is locked for the whole of a catching up.
    noted: Mutex<(String, bool)>,
}

impl Observer {
    /// `id` is the same on all ranks. An observer that cannot start costs a warning, and not the job.
    pub fn new(
        health: &Arc<Health>,
        id: u64,
        gpu: Option<&Gpu>,
        hosts: usize,
        settings: &Settings,
    ) -> Option<Box<Self>> {
        let (table, gpu) = (&health.rank_table, gpu.map(|gpu| gpu.engine.device().clone()));
        let (rank, size) = (table.rank, table.members.len());
        let file = settings.trace_folder.as_ref().and_then(|folder| {
            let (member, gpu) = (table.members[rank].clone(), gpu.as_ref().map(|gpu| gpu.info().bus_id.clone()));
            let file =
                TraceFile::create(folder, Owner { communicator: id, rank, size, member, gpu }, settings.trace_calls);
            file.inspect_err(|error| tracing::warn!("OXCCL_TRACE: cannot write in {}: {error}", folder.display())).ok()
        });
        let is_amd = gpu.as_ref().is_some_and(|gpu| gpu.info().architecture.starts_with("gfx"));
        let plugin = profiler_abi::load(settings.profiler_plugin.as_deref(), is_amd);
        let context = plugin.and_then(|plugin| Context::new(plugin, id, &table.name.get(), [hosts, size, rank]));
        let (file, nvtx) = (file.map(Arc::new), (!settings.no_nvtx).then(Nvtx::get).flatten());
        if file.is_none() && context.is_none() {
            nvtx?;
        } else if let Some(status) = health.device_status.get() {
            status.launch_times().switch_on();
        }
        let (recorder, profiler) = (file.clone().map(Recorder::new), context.map(|it| Mutex::new(Profiler::new(it))));
        let sinks =
            Arc::new(Sinks { file, profiler, replays: Mutex::default(), launched: 0.into(), noted: Mutex::default() });
        sinks.catch_up(health, Occasion::Tick);
        let of_watchdog = Arc::downgrade(&sinks);
        health.catch_up.get_or_init(|| {
            Box::new(move |health, occasion| of_watchdog.upgrade().iter().for_each(|it| it.catch_up(health, occasion)))
        });
        Some(Box::new(Self {
            only_records: gpu.is_none() && nvtx.is_none() && sinks.profiler.is_none(),
            health: health.clone(),
            recorder,
            nvtx,
            sinks,
            gpu,
            is_open: false,
            first_launch: 0,
            captures: 0,
            copy_engine_calls: 0,
        }))
    }

    /// A call, or a group of them, is about to run. `selector` gives that for the GPU, or for host memory.
    #[inline(always)]
    pub fn begin<'a>(&mut self, calls: impl Iterator<Item = Seen> + Clone, selector: impl Fn(bool) -> &'a Selector) {
        if let Some(recorder) = &mut self.recorder {
            for seen in calls.clone() {
                recorder.add(&seen, || selector(seen.stream.is_some()), &self.health.control_block);
            }
        }
        if self.only_records {
            return;
        }
        self.is_open = true;
        if let Some(times) = self.health.device_status.get().map(|status| status.launch_times()) {
            (self.first_launch, self.captures) = (times.next(), times.captures());
        }
        if self.nvtx.is_some() || self.sinks.profiler.is_some() {
            self.tell_tools(&Vec::from_iter(calls), &selector);
        }
    }

    #[inline(never)]
    fn tell_tools<'a>(&self, calls: &[Seen], selector: &dyn Fn(bool) -> &'a Selector) {
        if let Some(nvtx) = self.nvtx {
            let name = &self.health.rank_table.name;
            nvtx.push(match calls {
                [seen] => format!("{} on {name:?}", seen.call),
                _ => format!("a group of {} calls on {name:?}", calls.len()),
            });
        }
        if let Some(mut profiler) = self.sinks.profiler.as_ref().map(Mutex::lock) {
            // NCCL's profilers have no event for dispatch or combine.
            for seen in calls.iter().filter(|seen| seen.call.experts().is_none()) {
                // SAFETY: the call's maker vouches for its stream.
                let capture = self.gpu.as_ref().zip(seen.stream).map(|(gpu, stream)| unsafe { gpu.capture_id(stream) });
                profiler.add(seen, selector(seen.stream.is_some()), matches!(capture, Some(Ok(Some(_)))));
            }
        }
    }

    /// The calls that have begun, if any, are done or enqueued or have failed. It is called on the same thread.
    #[inline(never)]
    pub fn end(&mut self, gpu: Option<&Gpu>) {
        if self.is_open {
            self.end_for_all(gpu);
        } else if let Some(recorder) = &mut self.recorder {
            recorder.end();
        }
    }

    #[inline(never)]
    fn end_for_all(&mut self, gpu: Option<&Gpu>) {
        self.is_open = false;
        let times = gpu.map(|gpu| gpu.engine.device_status().launch_times());
        let launches = self.first_launch..times.as_ref().map_or(0, |times| times.next());
        let copy_engine_calls = gpu.map_or(0, |gpu| gpu.copy_engine_calls);
        let on_copy_engines = copy_engine_calls - std::mem::replace(&mut self.copy_engine_calls, copy_engine_calls);
        // The copy engines are timed by the host's clock, and kernels by the GPU's.
        let has_one_clock = on_copy_engines == 0 || on_copy_engines == launches.end - launches.start;
        let timed = if has_one_clock { launches.clone() } else { 0..0 };
        if let Some((recorder, file)) = self.recorder.as_mut().zip(self.sinks.file.as_ref()) {
            let marks = self.captures..times.as_ref().map_or(0, |times| times.captures());
            if !marks.is_empty() {
                self.sinks.replays.lock().capture(file, recorder.open_calls(), marks);
            }
            recorder.note_launches(timed.clone(), on_copy_engines > 0);
            recorder.end();
        }
        self.sinks.profiler.iter().for_each(|profiler| profiler.lock().end(timed.clone()));
        self.nvtx.iter().for_each(|nvtx| nvtx.pop());
        if let Some(times) = times {
            self.sinks.launched.store(launches.end, Release);
            if times.is_filling() {
                self.sinks.catch_up(&self.health, Occasion::Tick);
            }
        }
    }
}

impl Drop for Observer {
    fn drop(&mut self) {
        self.sinks.catch_up(&self.health, Occasion::Tick);
    }
}

impl Sinks {
    /// Passes on what no call could: the times of kernels, a new name, and a failure.
    fn catch_up(&self, health: &Health, occasion: Occasion) {
        let mut noted = self.noted.lock();
        // At exit, a plugin's own handlers may have run, and the thread has lost what logging needs.
        let is_exit = occasion == Occasion::Exit;
        if let Some(status) = health.device_status.get() {
            status.launch_times().collect(self.launched.load(Acquire), |number, times| {
                self.file.iter().for_each(|file| file.set_launch(number, times));
                let profiler = self.profiler.iter().filter(|_| times[1] != 0 && !is_exit);
                profiler.for_each(|profiler| profiler.lock().launched(number, times));
            });
        }
        let Some(file) = &self.file else { return };
        health.device_status.get().inspect(|status| self.replays.lock().collect(file, &status.launch_times()));
        file.read_clock();
        if *health.rank_table.name.0.lock() != noted.0 {
            noted.0 = health.rank_table.name.get();
            file.note(&Note::Name(noted.0.chars().take(256).collect()));
        }
        if let Some(failure) = (!noted.1).then(|| health.control_block.failure()).flatten() {
            noted.1 = true;
            file.note(&Note::Failure(failure.message));
            if !is_exit {
                let (name, path) = (&health.rank_table.name, file.path.display());
                logged(|| {
                    tracing::warn!("communicator {name:?} has failed; `oxccl trace` shows its last calls, from {path}")
                });
            }
        }
    }
}
