//! The results of a comparison, in the shape of `--json` and as text.

use std::process::ExitCode;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::args::Args;
use super::report::{Report, geometric_mean, status_for};
use super::table::verdict;
use crate::output;

const FORMAT_VERSION: u32 = 1;
/// How many of a sweep's worst cases are shown.
const WORST: usize = 10;
const HEADER: &str = "     time     other speed-up  aligned floor  case\n       us        us";

#[derive(Serialize, Deserialize)]
pub struct Comparison {
    format_version: u32,
    version: String,
    /// The device and the options that bear on speed, in words.
    conditions: String,
    against: Option<String>,
    /// Of a sweep.
    seed: Option<u64>,
    pub cells: Vec<Cell>,
}

/// One case.
#[derive(Serialize, Deserialize)]
pub struct Cell {
    pub collective: String,
    #[serde(rename = "type")]
    pub data_type: String,
    pub op: Option<String>,
    pub root: Option<usize>,
    pub ranks: usize,
    pub bytes: usize,
    pub count: usize,
    pub group: usize,
    pub in_place: bool,
    /// How many elements in each rank's two buffers start.
    pub shifts: Vec<[u64; 2]>,
    pub time_us: f64,
    pub against_us: Option<f64>,
    /// Of oxccl on the aligned neighbour, unless the case is its own.
    pub aligned_us: Option<f64>,
    pub floor_us: Option<f64>,
    pub wrong: Option<u64>,
}

impl Cell {
    fn speedup(&self) -> Option<f64> {
        self.against_us.map(|other| other / self.time_us)
    }

    fn over_aligned(&self) -> Option<f64> {
        self.aligned_us.map(|aligned| self.time_us / aligned)
    }

    fn case(&self) -> String {
        let shifts: Vec<_> = self.shifts.iter().map(|[input, output]| format!("{input}/{output}")).collect();
        let shifts = if shifts.iter().all(|it| *it == shifts[0]) { shifts[0].clone() } else { shifts.join(" ") };
        let parts = [
            Some(format!("{} of {}", self.collective, output::bytes(self.bytes as u64))),
            Some(output::counted(self.ranks, "rank")),
            Some(format!("{} x {}", self.count, self.data_type)),
            self.op.clone(),
            self.root.map(|root| format!("root {root}")),
            (self.group > 1).then(|| format!("group of {}", self.group)),
            self.in_place.then(|| "in place".into()),
            (shifts != "0/0").then(|| format!("shifts {shifts}")),
            self.wrong.filter(|&wrong| wrong > 0).map(|_| "WRONG".into()),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }

    fn line(&self) -> String {
        let show = |value: Option<f64>, decimals: usize, unit: &str| {
            value.map_or("-".into(), |value| format!("{value:.decimals$}{unit}"))
        };
        let [time, other] = [Some(self.time_us), self.against_us].map(|it| show(it, 1, ""));
        let [speedup, aligned] = [self.speedup(), self.over_aligned()].map(|it| show(it, 2, "x"));
        let floor = show(self.floor_us.map(|floor| 100.0 * floor / self.time_us), 0, "%");
        format!("{time:>9} {other:>9} {speedup:>8} {aligned:>8} {floor:>5}  {}", self.case())
    }
}

/// The cells that have a `figure`, from the lowest.
fn ranked<'a>(cells: &[&'a Cell], figure: impl Fn(&Cell) -> Option<f64>) -> Vec<(f64, &'a Cell)> {
    let mut ranked: Vec<_> = cells.iter().filter_map(|&cell| Some((figure(cell)?, cell))).collect();
    ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
    ranked
}

/// The geometric means of the speed-ups, of each collective and of all, and the worst cells.
fn means(cells: &[&Cell]) -> Vec<String> {
    let mut lines = Vec::new();
    if let Some((worst, cell)) = ranked(cells, Cell::speedup).first() {
        let mean = |name: Option<&str>| {
            geometric_mean(
                cells.iter().filter(|it| name.is_none_or(|name| it.collective == name)).flat_map(|it| it.speedup()),
            )
        };
        let mut names: Vec<_> = cells.iter().map(|cell| &cell.collective[..]).collect();
        names.sort_unstable();
        names.dedup();
        let each: Vec<_> = names.into_iter().map(|name| format!("{name} {:.2}x", mean(Some(name)))).collect();
        lines.push(format!("Geometric mean of the speed-ups: {:.2}x ({})", mean(None), each.join(", ")));
        lines.push(format!("Least speed-up: {worst:.2}x, in {}", cell.case()));
    }
    if let Some((worst, cell)) = ranked(cells, Cell::over_aligned).last() {
        lines.push(format!("Most time over the aligned neighbour's: {worst:.2}x, in {}", cell.case()));
    }
    lines
}

impl Comparison {
    pub fn new(args: &Args, report: &Report, cells: Vec<Cell>) -> Self {
        let blocks = args.blocks.map(|blocks| format!(", with {}", output::counted(blocks, "block")));
        let hosts = args.hosts.map(|hosts| format!(", as {}", output::counted(hosts, "host")));
        Self {
            format_version: FORMAT_VERSION,
            version: report.version.into(),
            conditions: [Some(report.conditions()), blocks, hosts].into_iter().flatten().collect(),
            against: report.against.clone(),
            seed: args.sweep.map(|_| args.seed),
            cells,
        }
    }

    /// Keeps the other library's better time for each cell, of this run and of another with the same cases.
    pub fn take_better_of(&mut self, again: Self) {
        for (cell, again) in self.cells.iter_mut().zip(again.cells) {
            cell.against_us = cell.against_us.zip(again.against_us).map(|(one, other)| one.min(other));
            cell.wrong = cell.wrong.max(again.wrong);
        }
    }

    pub fn finish(&self, as_json: bool) -> Result<ExitCode> {
        let wrong = self.cells.iter().map(|cell| cell.wrong).sum();
        if as_json { output::print_json(self) } else { output::print(self.text(wrong)) }?;
        Ok(status_for(wrong))
    }

    fn text(&self, wrong: Option<u64>) -> String {
        let cells: Vec<_> = self.cells.iter().collect();
        let seed = self.seed.map_or(String::new(), |seed| format!(" from seed {seed}"));
        let count = output::counted(cells.len(), "case");
        let mut lines = vec![format!("oxccl {}: {count}{seed}, on {}", self.version, self.conditions)];
        let mut table = |title: &str, cells: Vec<&Cell>, below: Vec<String>| {
            if !cells.is_empty() {
                lines.push(format!("\n{title}\n{HEADER}"));
                lines.extend(cells.into_iter().map(Cell::line).chain(below));
            }
        };
        if self.seed.is_some() {
            let worst =
                |figure: fn(&Cell) -> Option<f64>| ranked(&cells, figure).iter().take(WORST).map(|it| it.1).collect();
            table("The least speed-ups", worst(Cell::speedup), Vec::new());
            table("The slowest beside their aligned neighbours", worst(|it| Some(-it.over_aligned()?)), Vec::new());
            table("The wrong ones", worst(|it| it.wrong.filter(|&wrong| wrong > 0).map(|_| 0.0)), Vec::new());
            lines.extend([String::new()].into_iter().chain(means(&cells)));
        } else {
            for alike in cells.chunk_by(|one, next| one.ranks == next.ranks) {
                table(&output::counted(alike[0].ranks, "rank"), alike.to_vec(), means(alike));
            }
        }
        lines.push("\ntime:    one call or group, on the slowest rank".into());
        lines.extend(self.against.iter().map(|other| format!("other:   the time of {other}")));
        lines.push("aligned: the time over that of the same case on whole, unshifted lines of 64 bytes".into());
        lines.push(
            "floor:   the share of the time that reading each input and writing each output once would take".into(),
        );
        lines.join("\n") + "\n" + verdict(wrong)
    }
}
