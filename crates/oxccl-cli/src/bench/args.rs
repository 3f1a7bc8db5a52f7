//! The options of `oxccl bench`. The short ones are those of nccl-tests.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use clap::builder::{ArgPredicate, RangedU64ValueParser};
use oxccl_core::raw::{DataType, ExpertLayout, Op};
use oxccl_plan::MAX_HOST_RANKS;

use super::case::Kind;
use crate::output;

const DEFAULT_SIZES: (usize, usize) = (16, 64 << 20);
const MOST_SIZES: usize = 100_000;

/// nccl-tests' names, in the order of [`DataType::ALL`].
const LONG_TYPE_NAMES: [&str; 12] =
    ["int8", "uint8", "int32", "uint32", "int64", "uint64", "half", "float", "double", "bfloat16", "f8e4m3", "f8e5m2"];

#[derive(clap::Args, Clone)]
pub struct Args {
    /// all-reduce, reduce, broadcast, all-gather, reduce-scatter, all-to-all, all-to-all-v, gather, scatter, send-recv,
    /// barrier or experts; several with commas, or all, give a comparison
    #[arg(value_parser = kinds, value_name = "COLLECTIVE")]
    pub kinds: List<Kind>,
    /// How many ranks to start; several numbers with commas give a comparison [default: one for each GPU, and at least 2]
    #[arg(long = "ranks", value_name = "N", value_delimiter = ',', value_parser = crate::run::rank_count())]
    pub rank_counts: Vec<usize>,
    /// The number for this run.
    #[arg(skip)]
    pub ranks: Option<usize>,
    /// Make the ranks threads [default where they share a GPU without MPS]
    #[arg(long)]
    pub threads: bool,
    /// Make the ranks processes [default elsewhere]
    #[arg(long, conflicts_with = "threads")]
    pub processes: bool,
    /// As in nccl-tests: -g times -t ranks, in one process
    #[arg(short = 'g', long, value_name = "N", value_parser = crate::run::rank_count())]
    ngpus: Option<usize>,
    /// See -g
    #[arg(short = 't', long, value_name = "N", value_parser = crate::run::rank_count())]
    nthreads: Option<usize>,
    /// Deal the ranks out to this many pretended hosts, which TCP loopback joins
    #[arg(long, value_name = "N", value_parser = crate::run::rank_count(), conflicts_with = "threads")]
    pub hosts: Option<usize>,
    /// Hold oxccl and the other library to this many thread blocks for each rank
    #[arg(long, value_name = "N", value_parser = at_least(1))]
    pub blocks: Option<usize>,
    /// Where the buffers are [default: OXCCL_DEVICE, or else auto]
    #[arg(long, value_parser = ["auto", "cpu", "cuda", "hip"], ignore_case = true)]
    pub device: Option<String>,

    /// The smallest size, in bytes or with K, M or G [default: 16]
    #[arg(short = 'b', long, value_name = "SIZE", value_parser = size)]
    minbytes: Option<usize>,
    /// The largest size [default: 64M]
    #[arg(short = 'e', long, value_name = "SIZE", value_parser = size)]
    maxbytes: Option<usize>,
    /// Multiply the size by this at each step
    #[arg(short = 'f', long, value_name = "N", default_value_t = 4, value_parser = at_least(2))]
    stepfactor: usize,
    /// Add this to the size at each step instead
    #[arg(short = 'i', long, value_name = "SIZE", value_parser = size, conflicts_with = "stepfactor")]
    stepbytes: Option<usize>,
    /// Element types, with commas: i8, u8, i32, u32, i64, u64, f16, f32, f64, bf16, f8e4m3, f8e5m2, nccl-tests' names,
    /// or all
    #[arg(short = 'd', long = "datatype", value_name = "TYPES", default_value = "f32", value_parser = data_types)]
    #[arg(default_value_if("sweep", ArgPredicate::IsPresent, "all"))]
    pub data_types: List<DataType>,
    /// Operators, with commas: sum, prod, max, min, avg, or all
    #[arg(short = 'o', long = "op", value_name = "OPS", default_value = "sum", value_parser = ops)]
    #[arg(default_value_if("sweep", ArgPredicate::IsPresent, "all"))]
    ops: List<Op>,
    /// The root's rank, or all
    #[arg(short = 'r', long, default_value = "0", value_parser = root, allow_negative_numbers = true)]
    root: Root,
    /// Make each count odd
    #[arg(long)]
    pub odd: bool,
    /// Start the buffers this many elements in
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = RangedU64ValueParser::<usize>::from(0..=1 << 20))]
    pub shift: usize,
    /// Cut each size into a group of this many calls
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = RangedU64ValueParser::<usize>::from(1..=1024))]
    pub group: usize,
    /// Compare on this many random cases, with any size, shifts, root, placement and group, and show the worst
    #[arg(long, value_name = "CASES", value_parser = RangedU64ValueParser::<usize>::from(1..=MOST_SIZES as u64))]
    #[arg(conflicts_with_all = ["odd", "shift", "group", "root", "stepfactor", "stepbytes"])]
    pub sweep: Option<usize>,
    /// Decides the sweep's cases
    #[arg(long, value_name = "N", default_value_t = 1, requires = "sweep")]
    pub seed: u64,

    /// Calls in a timed batch [default: as many as take about 5 ms]
    #[arg(short = 'n', long = "iters", value_name = "N", value_parser = at_least(1))]
    pub calls: Option<usize>,
    /// Untimed calls before the first batch
    #[arg(short = 'w', long = "warmup_iters", value_name = "N", default_value_t = 2)]
    pub warmups: usize,
    /// Timed batches, of which the median counts
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = at_least(1))]
    pub batches: usize,
    /// Checked calls, each on new data; 0 turns checking off
    #[arg(short = 'c', long = "check", value_name = "N", default_value_t = 1)]
    pub checks: usize,
    /// Capture a batch's calls in a graph, and replay it N times
    #[arg(short = 'G', long = "cudagraph", value_name = "N", default_value_t = 0)]
    pub replays: usize,
    /// How buffers are registered
    #[arg(short = 'R', long = "local_register", value_name = "MODE", default_value = "0")]
    pub registration: Registration,

    /// Also time this library, which has NCCL's C interface
    #[arg(long, value_name = "LIBRARY")]
    pub against: Option<PathBuf>,
    /// Show the cost model's time and plan
    #[arg(long)]
    pub predict: bool,
    /// Print JSON instead of a table
    #[arg(long)]
    pub json: bool,
    /// Draw time and bus bandwidth
    #[arg(long, value_name = "FILE.svg")]
    pub plot: Option<PathBuf>,
    /// In a part of a comparison: which of the numbers of ranks it has, and where its results go.
    #[arg(long, hide = true, requires = "part_file")]
    pub part: Option<usize>,
    #[arg(long, hide = true)]
    pub part_file: Option<PathBuf>,
    /// In a part of a comparison: leaves it to the other library to take fewer blocks.
    #[arg(long, hide = true)]
    pub only_cap: bool,
    #[command(flatten)]
    pub experts: ExpertArgs,
}

#[derive(clap::Args, Clone, serde::Serialize)]
#[command(next_help_heading = "For experts")]
pub struct ExpertArgs {
    /// Each rank's tokens, with commas
    #[arg(long, value_name = "N", default_value = "16,128", value_delimiter = ',', value_parser = at_least(1))]
    #[serde(skip)]
    pub tokens: Vec<usize>,
    /// The elements of a token
    #[arg(long, value_name = "N", default_value_t = 7168, value_parser = at_least(1))]
    pub hidden: usize,
    /// The experts on all ranks together
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = at_least(1))]
    pub experts: usize,
    /// The experts of each token
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = at_least(1))]
    pub top_k: usize,
    /// How a rank's rows are laid out
    #[arg(long, default_value = "expert-major", value_parser = ExpertLayout::ALL.map(ExpertLayout::name))]
    pub layout: String,
    /// Dispatch as FP8
    #[arg(long)]
    pub fp8: bool,
}

/// To clap, a plain `Vec` would mean a repeated option.
type List<T> = Vec<T>;
/// None for each rank in turn.
type Root = Option<usize>;

#[derive(Clone, Copy, PartialEq, ValueEnum, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Registration {
    /// Plain buffers
    #[value(name = "0")]
    None,
    /// Buffers that each rank registers by itself, as with ncclCommRegister
    #[value(name = "1")]
    Local,
    /// Windows
    #[value(name = "2")]
    Window,
}

impl Args {
    /// The first collective, which is the only one unless this is a comparison.
    pub fn kind(&self) -> Kind {
        self.kinds[0]
    }

    pub fn is_comparison(&self) -> bool {
        self.kinds.len() > 1 || self.rank_counts.len() > 1 || self.sweep.is_some()
    }

    /// Turns `-g` and `-t` into `--ranks` and `--threads`. A product of 1 only says that each process has one rank.
    pub fn apply_ranks_per_process(&mut self, is_launched: bool) -> Result<()> {
        let Some(ranks) = [self.ngpus, self.nthreads].into_iter().flatten().reduce(|gpus, threads| gpus * threads)
        else {
            return Ok(());
        };
        if ranks == 1 {
            self.ranks = self.ranks.or((!is_launched).then_some(1));
            return Ok(());
        }
        ensure!(ranks <= MAX_HOST_RANKS, "-g and -t make {ranks} ranks, and the most is {MAX_HOST_RANKS}");
        ensure!(
            !self.processes && self.ranks.is_none_or(|given| given == ranks),
            "-g and -t make {ranks} ranks in one process, which --ranks or --processes contradicts"
        );
        (self.ranks, self.threads) = (Some(ranks), true);
        Ok(())
    }

    /// Refuses what cannot be done with this many ranks on this sort of device.
    pub fn check(&self, ranks: usize, on_gpu: bool) -> Result<()> {
        if let Some(root) = self.root.filter(|&root| root >= ranks) {
            bail!("the root (-r) is {root}, but the ranks are 0 to {}", ranks - 1);
        }
        ensure!(on_gpu || self.replays == 0, "graphs (-G) need a GPU, and this run is on the CPU");
        ensure!(self.hosts.is_none_or(|hosts| hosts <= ranks), "--hosts is above the {ranks} ranks");
        if self.is_comparison() || self.odd || self.shift > 0 || self.group > 1 {
            let with_data = self.kinds.iter().all(|kind| Kind::WITH_DATA.contains(kind));
            ensure!(with_data, "barrier and experts take neither a comparison, --odd, --shift nor --group");
        }
        ensure!(
            !self.is_comparison() || self.plot.is_none() && !self.predict,
            "a comparison takes neither --plot nor --predict"
        );
        if let Kind::Experts(_) = self.kind() {
            let is_plain = self.against.is_none() && !self.predict && self.registration == Registration::None;
            ensure!(is_plain, "experts takes neither --against, --predict nor -R");
            ensure!(self.minbytes.or(self.maxbytes).is_none(), "experts takes --tokens in place of -b and -e");
            ensure!(self.experts.top_k <= self.experts.experts, "--top-k is above --experts");
        }
        let is_empty = self.sizes()?.iter().all(|&size| size == 0);
        ensure!(self.plot.is_none() || !is_empty, "--plot draws time against size, and these calls carry no data");
        Ok(())
    }

    /// In rising order, and never empty.
    pub fn sizes(&self) -> Result<Vec<usize>> {
        if self.kind() == Kind::Barrier {
            return Ok(vec![0]);
        }
        let first = self.minbytes.unwrap_or(DEFAULT_SIZES.0.min(self.maxbytes.unwrap_or(usize::MAX)));
        let last = self.maxbytes.unwrap_or(DEFAULT_SIZES.1.max(first));
        let [from, to] = [first, last].map(|size| output::bytes(size as u64));
        ensure!(first <= last, "the smallest size (-b), {from}, is above the largest (-e), {to}");
        ensure!(self.stepbytes != Some(0), "the step (-i) must be above zero");
        if self.sweep.is_some() {
            return Ok(vec![first, last]);
        }
        let next = |&size: &usize| match self.stepbytes {
            Some(step) => size.checked_add(step),
            None => size.checked_mul(self.stepfactor).map(|size| size.max(1)),
        };
        let sizes = std::iter::successors(Some(first), next).take_while(|&size| size <= last);
        let sizes: Vec<_> = sizes.take(MOST_SIZES + 1).collect();
        ensure!(sizes.len() <= MOST_SIZES, "the step (-i) gives over {MOST_SIZES} sizes from {from} to {to}");
        Ok(sizes)
    }

    pub fn ops(&self, kind: Kind) -> &[Op] {
        if kind.collective().reduces() { &self.ops } else { &[Op::Sum] }
    }

    pub fn roots(&self, kind: Kind, ranks: usize) -> std::ops::Range<usize> {
        if kind.collective().is_rooted() { self.root.map_or(0..ranks, |root| root..root + 1) } else { 0..1 }
    }
}

fn at_least(least: u64) -> RangedU64ValueParser<usize> {
    (least..=u32::MAX.into()).into()
}

pub fn kind(text: &str) -> Result<Kind, String> {
    let letters = |name: &str| name.to_lowercase().replace(['-', '_'], "");
    let text = text.strip_suffix("_perf").unwrap_or(text);
    let found = Kind::all().find(|kind| letters(kind.name()) == letters(text));
    found.ok_or_else(|| format!("expected one of {}", Vec::from_iter(Kind::all().map(Kind::name)).join(", ")))
}

fn kinds(text: &str) -> Result<List<Kind>, String> {
    if text.eq_ignore_ascii_case("all") { Ok(Kind::WITH_DATA.into()) } else { text.split(',').map(kind).collect() }
}

pub fn size(text: &str) -> Result<usize, &'static str> {
    const LARGEST: f64 = oxccl_plan::MAX_COUNT as f64;
    let text = text.to_uppercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let is_unit = |prefix: &&str| unit.strip_prefix(prefix).is_some_and(|rest| ["", "B", "IB"].contains(&rest));
    let power = ["", "K", "M", "G"].iter().position(is_unit);
    let bytes = number.trim().parse::<f64>().ok().zip(power).map(|(number, power)| number * 1024f64.powi(power as i32));
    let bytes = bytes.filter(|bytes| (0.0..=LARGEST).contains(bytes));
    bytes.map(|bytes| bytes as usize).ok_or("expected a size below 256G, such as 512, 4K, 1.5M or 2G")
}

fn root(text: &str) -> Result<Root, &'static str> {
    if matches!(text, "all" | "-1") { Ok(None) } else { text.parse().map(Some).map_err(|_| "expected a rank, or all") }
}

fn data_types(text: &str) -> Result<List<DataType>, String> {
    let named: Vec<_> = DataType::ALL.iter().zip(LONG_TYPE_NAMES).map(|(&it, long)| (it, [it.name(), long])).collect();
    list(text, &named)
}

fn ops(text: &str) -> Result<List<Op>, String> {
    list(text, &[Op::Sum, Op::Prod, Op::Max, Op::Min, Op::Avg].map(|op| (op, [op.name(); 2])))
}

fn list<T: Copy>(text: &str, named: &[(T, [&str; 2])]) -> Result<List<T>, String> {
    let text = text.to_lowercase();
    if text == "all" {
        return Ok(named.iter().map(|&(value, _)| value).collect());
    }
    let find = |word| named.iter().find(|(_, names)| names.contains(&word)).map(|&(value, _)| value);
    let names: Vec<_> = named.iter().map(|(_, names)| names[0]).collect();
    text.split(',').map(find).collect::<Option<_>>().ok_or_else(|| format!("expected {}, or all", names.join(", ")))
}
