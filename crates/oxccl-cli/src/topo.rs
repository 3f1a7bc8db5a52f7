//! `oxccl topo`: a cluster's topology, and the plans for it.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::builder::{PossibleValue, PossibleValuesParser};
use oxccl_core::raw::Settings;
use oxccl_explorer::{COLLECTIVES, Checked, Drawn, Question, Report, SWEPT_HOSTS, Sweep};
use oxccl_plan::AlgorithmFilter;
use oxccl_plan::Collective;
use oxccl_plan::cluster::GinBackEnd;
use oxccl_topo::{BusId, Machine, ReadOptions};
use serde::Serialize;

use crate::bench::{self, Kind};
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// An NCCL or RCCL topology file [default: this machine]
    file: Option<PathBuf>,
    /// A built-in machine
    #[arg(long, value_name = "NAME", conflicts_with = "file", ignore_case = true, value_parser = models())]
    model: Option<String>,
    /// Predict for this many such hosts [default: 1]
    #[arg(long, value_name = "N")]
    hosts: Option<usize>,
    /// Show what is lost without a part: gpu3, nic1, gpu0-gpu1, two links as gpu0-switch/2, or a rack's fabric
    #[arg(long, value_name = "PART", value_delimiter = ',')]
    without: Vec<String>,
    /// The algorithms allowed between hosts: ring, tree, halving-doubling, direct, one-shot, gin [default: NCCL_ALGO,
    /// or all]
    #[arg(long, value_name = "LIST")]
    algorithm: Option<AlgorithmFilter>,
    /// GIN's back end: proxy, copy-engine, sdma or gda
    #[arg(long, value_name = "NAME", default_value = "copy-engine", conflicts_with = "check")]
    gin: GinBackEnd,
    /// Run the checker on every plan [default: all built-in machines on 1, 2, 4, 8 and 16 hosts]
    #[arg(long, conflicts_with_all = ["algorithm", "collective", "html", "svg", "xml", "ring"])]
    check: bool,

    /// Print every size of one collective, in place of a few sizes of each
    #[arg(long, help_heading = "Output", value_name = "NAME", conflicts_with = "json", value_parser = collective)]
    collective: Option<Collective>,
    /// Print everything as JSON
    #[arg(long, help_heading = "Output")]
    json: bool,
    /// Write a self-contained page
    #[arg(long, help_heading = "Output", value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write the diagram alone
    #[arg(long, help_heading = "Output", value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Write the machine as a topology file
    #[arg(long, help_heading = "Output", value_name = "FILE")]
    xml: Option<PathBuf>,
    /// The ring to draw, in place of what a large allreduce or the --collective sends
    #[arg(long, help_heading = "Output", value_name = "N")]
    ring: Option<usize>,

    #[command(flatten, next_help_heading = "What a file leaves out")]
    hints: Hints,
}

#[derive(clap::Args)]
#[group(requires = "file", conflicts_with = "model")]
struct Hints {
    /// The model of its GPUs, such as h100
    #[arg(long, value_name = "MODEL")]
    gpu: Option<String>,
    /// A device without a class that is a GPU
    #[arg(long, value_name = "BUS_ID", value_delimiter = ',')]
    gpu_at: Vec<BusId>,
    /// A device without a class that is a NIC
    #[arg(long, value_name = "BUS_ID", value_delimiter = ',')]
    nic_at: Vec<BusId>,
    /// The speed of each NIC
    #[arg(long, value_name = "GBITS")]
    nic_speed: Option<u32>,
}

fn models() -> PossibleValuesParser {
    PossibleValuesParser::new(
        Machine::models().iter().map(|model| PossibleValue::new(model.name).help(model.description)),
    )
}

fn collective(text: &str) -> Result<Collective, String> {
    let named = bench::kind(text).ok().map(Kind::collective).filter(|named| COLLECTIVES.contains(named));
    named.ok_or_else(|| format!("expected one of {}", COLLECTIVES.map(Collective::name).join(", ")))
}

pub fn main(args: Args) -> Result<ExitCode> {
    Settings::get()?.warnings.iter().for_each(output::note);
    if args.check {
        return check(&args);
    }
    if args.ring.is_some() && args.html.is_none() && args.svg.is_none() {
        output::note("--ring has no effect without --html or --svg");
    }
    let (source, machine) = args.machine()?;
    let report = Report::new(machine, &args.question(&source)?)?;
    let drawn = args.ring.map_or(Drawn::Plan(args.collective.unwrap_or(Collective::AllReduce)), Drawn::Ring);
    let files = [
        args.html.map(|path| (path, report.to_html(drawn))),
        args.svg.map(|path| (path, report.to_svg(drawn))),
        args.xml.map(|path| (path, Ok(report.machine.to_xml()))),
    ];
    for (path, contents) in files.into_iter().flatten() {
        std::fs::write(&path, contents?).with_context(|| format!("cannot write {}", path.display()))?;
    }
    if args.json { output::print_json(&report) } else { output::print(report.to_text(args.collective)) }?;
    Ok(ExitCode::SUCCESS)
}

impl Args {
    /// What the options ask, and else what a job with this process's settings would do.
    fn question(&self, source: &str) -> Result<Question> {
        let settings = Settings::get()?;
        let algorithms = match &self.algorithm {
            Some(algorithms) => algorithms.clone(),
            None => settings.algorithms.as_deref().unwrap_or_default().parse()?,
        };
        Ok(Question {
            source: source.to_owned(),
            hosts: self.hosts.unwrap_or(1),
            without: self.without.clone(),
            summed_in_switch: settings.summed_in_switch(&algorithms).unwrap_or_default(),
            algorithms,
            gin: self.gin,
            peer_level: settings.peer_level(),
        })
    }

    /// With a name for it.
    fn machine(&self) -> Result<(String, Machine)> {
        let Hints { gpu, gpu_at, nic_at, nic_speed } = &self.hints;
        let options =
            ReadOptions { gpu: gpu.clone(), gpu_at: gpu_at.clone(), nic_at: nic_at.clone(), nic_speed: *nic_speed };
        let (source, machine) = match (&self.file, &self.model) {
            (Some(path), _) => {
                let name = path.file_name().unwrap_or_default().to_string_lossy().replace(char::is_control, " ");
                (name, Machine::from_file_with(path, &options)?)
            }
            (None, Some(model)) => (model.clone(), Machine::model(model)?),
            (None, None) => {
                ("this machine".to_owned(), Machine::discover_with(Settings::get()?.topology_file.as_deref(), None)?)
            }
        };
        let is_turned_off = !Settings::get()?.uses_fabric && machine.fabric_of(&machine.gpu_ids()).is_some();
        Ok((source, if is_turned_off { machine.without(&["fabric"])? } else { machine }))
    }
}

#[derive(Serialize)]
struct Verdict {
    source: String,
    #[serde(flatten)]
    checked: Checked,
}

fn check(args: &Args) -> Result<ExitCode> {
    let machines = if args.file.is_some() || args.model.is_some() {
        vec![args.machine()?]
    } else {
        let built_in = Machine::models().iter().map(|model| Ok((model.name.to_owned(), Machine::model(model.name)?)));
        built_in.collect::<Result<_>>()?
    };
    let (mut sweep, mut verdicts) = (Sweep::default(), Vec::new());
    for (source, machine) in machines {
        for hosts in args.hosts.map_or(SWEPT_HOSTS.into(), |hosts| vec![hosts]) {
            let checked = sweep.check(&machine, &Question { hosts, ..args.question(&source)? })?;
            verdicts.push(Verdict { source: source.clone(), checked });
        }
    }
    let defects: usize = verdicts.iter().map(|verdict| verdict.checked.defects.len()).sum();
    if args.json {
        output::print_json(&serde_json::json!({ "clusters": verdicts }))?;
    } else {
        for Verdict { source, checked: Checked { hosts, ranks, plans, defects } } in &verdicts {
            let (hosts, proved) = (output::counted(*hosts, "host"), plans - defects.len());
            output::print(format_args!("{source:<10} {hosts:<9} {ranks:>4} ranks: {proved} of {plans} plans proved"))?;
            defects.iter().try_for_each(|defect| output::print(format_args!("  {defect}")).map(drop))?;
        }
        let defects = output::counted(defects, "defect");
        output::print(format_args!("{defects}"))?;
    }
    Ok(if defects == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
