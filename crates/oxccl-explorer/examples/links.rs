//! Sets the predicted bandwidth of large calls beside what the rings carry, for every built-in model and the given files.

use std::time::Instant;

use oxccl_explorer::{Question, Report};
use oxccl_topo::Machine;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let models = Machine::models().iter().map(|model| (model.name.to_owned(), Machine::model(model.name)));
    let files = std::env::args()
        .skip(1)
        .map(|file| (file.rsplit('/').next().unwrap_or_default().to_owned(), Machine::from_file(file)));
    println!(
        "{:28} rings GB/s, then % of that: allreduce allgather reduce-scatter alltoall broadcast reduce gather scatter",
        ""
    );
    for (name, machine) in models.chain(files) {
        let (Ok(machine), started) = (machine, Instant::now()) else { continue };
        let report = Report::new(machine, &Question::about(&name))?;
        let Some(rings) = report.host_rings.map(|rings| rings.bandwidth) else { continue };
        let largest = report.collectives.iter().filter_map(|plans| plans.sizes.last());
        let shares: String = largest.map(|plan| format!("{:6.0}", 100.0 * plan.bus_bandwidth / rings)).collect();
        println!("{name:28} {:5.0} {shares}  in {:.0?}", rings / 1e9, started.elapsed());
    }
    Ok(())
}
