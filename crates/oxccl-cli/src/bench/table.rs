//! The results as a table that is printed a row at a time.

use super::case::Kind;
use super::report::{Report, Row, Timing, geometric_mean};
use crate::output;

/// One value, with the headings of its column.
struct Cell {
    title: &'static str,
    unit: &'static str,
    /// Zero for a last column of any length.
    width: usize,
    text: String,
}

/// Neighbouring cells, under one heading.
struct Group(&'static str, Vec<Cell>);

fn cell(title: &'static str, unit: &'static str, width: usize, text: impl ToString) -> Cell {
    Cell { title, unit, width, text: text.to_string() }
}

fn groups(report: &Report, row: &Row) -> Vec<Group> {
    let has_data = report.kind != Kind::Barrier;
    let call = [
        has_data.then(|| cell("size", "", 10, output::bytes(row.bytes as u64))),
        has_data.then(|| cell(if report.experts.is_some() { "tokens" } else { "count" }, "", 10, row.count)),
        row.data_type.map(|name| cell("type", "", 6, name)),
        row.op.map(|name| cell("op", "", 4, name)),
        row.root.map(|root| cell("root", "", 4, root)),
    ];
    let timed = |heading, timing: &Timing| {
        let cells = [
            Some(cell("time", "us", 9, microseconds(timing.own.time_us))),
            has_data.then(|| cell("algbw", "GB/s", 7, format!("{:.2}", timing.own.algbw_gb_s))),
            has_data.then(|| cell("busbw", "GB/s", 7, format!("{:.2}", timing.own.busbw_gb_s))),
            timing.against.as_ref().map(|other| cell("other", "us", 9, microseconds(other.time_us))),
            timing.speedup.map(|speedup| cell("speed-up", "", 8, format!("{speedup:.2}x"))),
        ];
        Group(if has_data { heading } else { "" }, cells.into_iter().flatten().collect())
    };
    let mut groups = vec![Group("", call.into_iter().flatten().collect())];
    groups
        .extend(["out of place", "in place"].into_iter().zip(row.timings()).map(|(name, timing)| timed(name, timing)));
    let verdict = row.wrong().map(|wrong| if wrong == 0 { "ok" } else { "WRONG" });
    groups.extend(verdict.map(|verdict| Group("", vec![cell("check", "", 5, verdict)])));
    if let Some(predicted) = &row.predicted {
        let time = cell("predicted", "us", 9, microseconds(predicted.time_us));
        groups.push(Group("", vec![time, cell(" plan", "", 0, format!(" {}", predicted.plan))]));
    }
    groups
}

fn microseconds(time: f64) -> String {
    format!("{time:.*}", if time < 100.0 { 2 } else { 0 })
}

fn join(groups: &[Group], show: impl Fn(&Group) -> String) -> String {
    groups.iter().map(show).collect::<Vec<_>>().join("  ").trim_end().to_owned()
}

impl Group {
    fn line(&self, pick: fn(&Cell) -> &str) -> String {
        self.1.iter().map(|cell| format!("{:>1$}", pick(cell), cell.width)).collect::<Vec<_>>().join(" ")
    }

    fn heading(&self) -> String {
        let width = self.line(|cell| cell.title).len();
        if self.0.is_empty() { " ".repeat(width) } else { format!("{:-^width$}", format!(" {} ", self.0)) }
    }
}

/// What comes before `first`.
pub fn header(report: &Report, first: &Row) -> String {
    let groups = groups(report, first);
    let build = if cfg!(debug_assertions) { " (a debug build, which is slow)" } else { "" };
    let mut lines = vec![format!("oxccl {}{build}: {}\n", report.version, report.title())];
    lines.push(join(&groups, Group::heading));
    lines.push(join(&groups, |group| group.line(|cell| cell.title)));
    lines.push(join(&groups, |group| group.line(|cell| cell.unit)));
    lines.retain(|line| !line.is_empty());
    lines.join("\n")
}

pub fn line(report: &Report, row: &Row) -> String {
    join(&groups(report, row), |group| group.line(|cell| &cell.text))
}

pub fn footer(report: &Report) -> String {
    let mut text = String::from("\ntime:  one call, on the slowest rank\n");
    if report.kind != Kind::Barrier {
        let factor = report.kind.bus_factor(report.ranks);
        text += "algbw: size / time\n";
        text += &format!("busbw: algbw x {factor:.2}, the rate on each rank's link\n");
    }
    if let Some(other) = &report.against {
        let mean = geometric_mean(report.results.iter().flat_map(Row::timings).filter_map(|it| it.speedup));
        text += &format!("other: the time of {other}; the speed-ups' geometric mean is {mean:.2}x\n");
    }
    text + verdict(report.wrong)
}

pub fn verdict(wrong: Option<u64>) -> &'static str {
    match wrong {
        None => "\nResults were not checked.",
        Some(0) => "\nEvery result was checked, and is right.",
        Some(_) => "\nSome results are WRONG.",
    }
}
