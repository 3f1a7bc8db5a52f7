//! The `oxccl` command.

mod bench;
mod cache;
mod doctor;
mod exec;
mod output;
mod qualify;
mod run;
mod status;
mod topo;
mod trace;

use std::process::ExitCode;

use clap::Parser;

/// Collective communication on GPUs and CPUs.
#[derive(Parser)]
#[command(name = "oxccl", version)]
enum Command {
    /// Time a collective and check its results
    Bench(Box<bench::Args>),
    /// Start the ranks of a job on this host
    Run(run::Args),
    /// Run a program on oxccl in place of NCCL
    Exec(exec::Args),
    /// Show your live jobs on this host, and who is holding them up
    Status(status::Args),
    /// Merge the ranks' traces into one for Perfetto, and sum them up
    Trace(trace::Args),
    /// Say what this host can do, and try a collective
    Doctor(doctor::Args),
    /// Check and measure every link and path of this machine, and write a report
    Qualify(Box<qualify::Args>),
    /// Show a cluster's topology, and the plans and predicted times for it
    Topo(Box<topo::Args>),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Bench(args) => bench::main(*args),
        Command::Run(args) => run::main(args),
        Command::Exec(args) => exec::main(args),
        Command::Status(args) => status::main(args),
        Command::Trace(args) => trace::main(args),
        Command::Doctor(args) => doctor::main(args),
        Command::Qualify(args) => qualify::main(*args),
        Command::Topo(args) => topo::main(*args),
    };
    outcome.unwrap_or_else(|error| {
        output::note(format_args!("{error:#}"));
        ExitCode::FAILURE
    })
}
