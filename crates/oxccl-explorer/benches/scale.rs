//! Time and peak memory of a whole report, with its JSON, text and page: for the topology files given as arguments,
//! each built-in machine, and growing numbers of hosts.

use std::hint::black_box;
use std::time::Instant;

use oxccl_explorer::{Question, Report};
use oxccl_topo::{Machine, TopoError};

type Outcome = Result<(), Box<dyn std::error::Error>>;

fn main() -> Outcome {
    for file in std::env::args().skip(1).filter(|argument| argument != "--bench") {
        measure(&file, 1, |file| Machine::from_file(file))?;
    }
    Machine::models().iter().try_for_each(|model| measure(model.name, 1, Machine::model))?;
    // Peak memory only grows, so the sizes do too.
    [256, 1024, 4096, 16_384, 65_536].into_iter().try_for_each(|hosts| measure("mi300x", hosts, Machine::model))
}

fn measure(source: &str, hosts: usize, read: fn(&str) -> Result<Machine, TopoError>) -> Outcome {
    let start = Instant::now();
    let report = Report::new(read(source)?, &Question { hosts, ..Question::about(source) })?;
    black_box((
        serde_json::to_string_pretty(&report)?,
        report.to_text(None),
        report.to_html(oxccl_explorer::Drawn::Ring(0))?,
    ));
    let milliseconds = start.elapsed().as_secs_f64() * 1e3;
    let status = std::fs::read_to_string("/proc/self/status")?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).ok_or("the system gives no peak")?;
    println!("{milliseconds:>8.1} ms {:>10} at the peak {hosts:>6} hosts of {source}", peak.trim());
    Ok(())
}
