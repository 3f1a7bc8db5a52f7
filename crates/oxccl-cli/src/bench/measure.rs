//! Times and checks one case, with all ranks.

use std::time::{Duration, Instant};

use anyhow::Result;
use oxccl::{Collectives, Communicator, Op};
use rustix::time::{ClockId, clock_gettime};

use super::args::Args;
use super::case::{Case, Kind};
use super::check::Check;
use super::library::{Library, Wrong};
use super::processor::{Processor, Recording};
use super::values::Values;
use crate::output::note;

/// How long a batch should take, unless the user gives its length.
const BATCH_SECONDS: f64 = 5e-3;
const BATCH_SECONDS_IN_SWEEP: f64 = 1.5e-3;
const GRAPH_WARM_UP_SECONDS: f64 = 0.15;
/// Enough to fill a batch on the CPU, and few enough for a GPU's launch queue.
const MOST_CALLS_ON_CPU: usize = 10_000;
const MOST_CALLS_ON_GPU: usize = 200;
/// How late one rank comes to a checked barrier.
const LATENESS: Duration = Duration::from_millis(5);

pub struct Measurement {
    /// For one call: the median over batches of the slowest rank's mean.
    pub seconds: f64,
    /// Over all ranks and checks.
    pub wrong: u64,
}

pub struct Meter<'a> {
    pub args: &'a Args,
    /// Its calls on host memory bring the ranks together, outside the timed part.
    pub control: &'a Communicator,
    pub processor: &'a Processor,
    pub salt: u64,
    pub has_shown_wrong: bool,
}

/// Calls that are ready to be made.
struct Batch<'a> {
    library: &'a dyn Library,
    case: Case,
    calls: usize,
    recording: Option<Recording<'a>>,
}

impl<'a> Meter<'a> {
    /// The libraries' batches alternate, so that a drift in the machine's speed touches all alike.
    pub fn measure(&mut self, case: Case, libraries: &[&dyn Library]) -> Result<Vec<Measurement>> {
        self.measure_each(&Vec::from_iter(libraries.iter().map(|&library| (library, case))))
    }

    /// As [`Self::measure`], with a case for each library.
    pub fn measure_each(&mut self, cases: &[(&dyn Library, Case)]) -> Result<Vec<Measurement>> {
        let mut runs = Vec::new();
        for &(library, case) in cases {
            let mut wrong = Wrong::default();
            (0..self.args.checks).try_for_each(|_| self.check_one_call(library, case, &mut wrong))?;
            runs.push((self.warm_batch(library, case)?, Vec::new(), wrong));
        }
        for round in 1..=self.args.batches {
            // Calls back to back can race where one alone does not. In place, each changes the next one's input.
            let is_checked = round == self.args.batches && self.args.checks > 0;
            for (batch, times, wrong) in &mut runs {
                let check = (is_checked && !batch.case.in_place)
                    .then(|| self.prepare(batch.library, batch.case))
                    .transpose()?;
                times.push(self.time(batch, self.args.replays.max(1))?);
                check.map_or(Ok(()), |check| check.verify(wrong))?;
            }
        }
        runs.into_iter().map(|(batch, times, wrong)| self.conclude(&batch, times, wrong)).collect()
    }

    /// Replays `case` for long enough that a library which maps captured buffers in the background has done so.
    pub fn warm_graphs(&self, library: &dyn Library, case: Case) -> Result<()> {
        let (batch, started) = (self.batch(library, case, 1)?, Instant::now());
        while self.largest(started.elapsed().as_secs_f64())? < GRAPH_WARM_UP_SECONDS {
            self.run(&batch, 1)?;
        }
        Ok(())
    }

    fn conclude(&mut self, batch: &Batch<'_>, mut times: Vec<f64>, wrong: Wrong) -> Result<Measurement> {
        if let Some(first) = wrong.first.filter(|_| !std::mem::replace(&mut self.has_shown_wrong, true)) {
            let (name, case) = (batch.library.name(), batch.case);
            let placement = if case.in_place { " in place" } else { "" };
            let is_experts = matches!(case.kind, Kind::Experts(_));
            let call = if is_experts { format!("experts({} tokens)", case.count) } else { case.call().to_string() };
            note(format_args!("{name} is wrong on rank {} in {}{placement}: {first}", case.rank, call));
        }
        let mut total = [wrong.count];
        self.control.all_reduce_in_place(&mut total, Op::Sum)?;
        times.sort_by(f64::total_cmp);
        Ok(Measurement { seconds: times[times.len() / 2], wrong: total[0] })
    }

    fn prepare<'l>(&mut self, library: &'l dyn Library, case: Case) -> Result<Check<'l>>
    where
        'a: 'l,
    {
        self.salt += 1;
        let check = Check { processor: self.processor, library, values: Values { case, salt: self.salt } };
        check.prepare().map(|()| check)
    }

    fn check_one_call(&mut self, library: &dyn Library, case: Case, wrong: &mut Wrong) -> Result<()> {
        let (check, batch) = (self.prepare(library, case)?, self.batch(library, case, 1)?);
        if case.kind == Kind::Barrier {
            return self.check_barrier(&batch, wrong);
        }
        self.time(&batch, 1)?;
        check.verify(wrong)
    }

    /// No rank may leave before the last has come, by the host's clock.
    fn check_barrier(&self, batch: &Batch<'_>, wrong: &mut Wrong) -> Result<()> {
        let now = || Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default().as_secs_f64();
        self.control.barrier()?;
        if self.control.rank() == self.salt as usize % self.control.size() {
            std::thread::sleep(LATENESS);
        }
        let came = now();
        self.run(batch, 1)?;
        if now() < self.largest(came)? {
            wrong.count += 1;
            wrong.first.get_or_insert_with(|| "it returned before every rank had come".into());
        }
        Ok(())
    }

    fn warm_batch<'l>(&mut self, library: &'l dyn Library, case: Case) -> Result<Batch<'l>>
    where
        'a: 'l,
    {
        if self.args.checks == 0 {
            // Pages that were never written would all be one page of zeros, and read too fast.
            self.prepare(library, case)?;
        }
        let eager = |calls| self.time(&Batch { library, case, calls, recording: None }, 1);
        eager(self.args.warmups)?;
        let most = if self.processor.stream().is_some() { MOST_CALLS_ON_GPU } else { MOST_CALLS_ON_CPU };
        let wanted = if self.args.sweep.is_some() { BATCH_SECONDS_IN_SWEEP } else { BATCH_SECONDS };
        let fitting = |seconds: f64| ((wanted / seconds) as usize).clamp(2, most);
        let calls = match self.args.calls {
            Some(calls) => calls,
            // A lone call is mostly the ranks' skew, so it only gives the length of a better trial.
            None => fitting(eager(fitting(eager(1)?).div_ceil(4))?),
        };
        let batch = self.batch(library, case, calls)?;
        if batch.recording.is_some() {
            // A graph's first replay also uploads it.
            self.time(&batch, 1)?;
        }
        Ok(batch)
    }

    fn batch<'l>(&self, library: &'l dyn Library, case: Case, calls: usize) -> Result<Batch<'l>>
    where
        'a: 'l,
    {
        let mut batch = Batch { library, case, calls, recording: None };
        if self.args.replays > 0 {
            // A capture restricts every thread of its process, so all ranks capture at the same time.
            self.control.barrier()?;
            batch.recording = Some(self.processor.capture(|| library.enqueue(&case, calls))?);
            self.control.barrier()?;
        }
        Ok(batch)
    }

    /// The slowest rank's seconds for each call.
    fn time(&self, batch: &Batch<'_>, repeats: usize) -> Result<f64> {
        self.control.barrier()?;
        let started = Instant::now();
        self.run(batch, repeats)?;
        self.largest(started.elapsed().as_secs_f64() / (batch.calls * repeats).max(1) as f64)
    }

    fn run(&self, batch: &Batch<'_>, repeats: usize) -> Result<()> {
        for _ in 0..repeats {
            match &batch.recording {
                Some(recording) => recording.replay()?,
                None => batch.library.enqueue(&batch.case, batch.calls)?,
            }
        }
        self.processor.finish()
    }

    fn largest(&self, value: f64) -> Result<f64> {
        let mut value = [value];
        self.control.all_reduce_in_place(&mut value, Op::Max)?;
        Ok(value[0])
    }
}
