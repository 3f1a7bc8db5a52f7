//! The results of a run, in the shape of `--json`.

use std::process::ExitCode;

use serde::Serialize;

use super::args::{ExpertArgs, Registration};
use super::case::{Case, Kind};
use super::measure::Measurement;
use crate::output;

#[derive(Serialize)]
pub struct Report {
    #[serde(skip)]
    pub kind: Kind,
    pub version: &'static str,
    pub collective: &'static str,
    pub ranks: usize,
    /// `threads` or `processes`.
    pub ranks_are: &'static str,
    pub device: String,
    pub registration: Registration,
    pub graph_replays: usize,
    pub against: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub experts: Option<ExpertArgs>,
    /// Wrong elements in all results; none if nothing was checked.
    pub wrong: Option<u64>,
    pub results: Vec<Row>,
}

/// One size, type, operator and root.
#[derive(Serialize)]
pub struct Row {
    pub bytes: usize,
    pub count: usize,
    #[serde(rename = "type")]
    pub data_type: Option<&'static str>,
    pub op: Option<&'static str>,
    pub root: Option<usize>,
    pub out_of_place: Timing,
    pub in_place: Option<Timing>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub predicted: Option<Prediction>,
}

#[derive(Serialize)]
pub struct Timing {
    #[serde(flatten)]
    pub own: Figures,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub against: Option<Figures>,
    /// The other library's time over oxccl's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub speedup: Option<f64>,
}

#[derive(Serialize)]
pub struct Figures {
    pub time_us: f64,
    pub algbw_gb_s: f64,
    pub busbw_gb_s: f64,
    pub wrong: Option<u64>,
}

#[derive(Serialize)]
pub struct Prediction {
    pub time_us: f64,
    pub plan: String,
}

impl Report {
    /// What ran, and where.
    pub fn title(&self) -> String {
        let ranks = match self.ranks {
            1 => "1 rank".into(),
            ranks => format!("{ranks} ranks ({})", self.ranks_are),
        };
        let shape = self.experts.as_ref().map_or_else(
            String::new,
            |ExpertArgs { top_k, experts, hidden, layout, fp8, .. }| {
                format!(
                    " (top {top_k} of {experts}, hidden {hidden}, {layout}{})",
                    if *fp8 { ", FP8 dispatch" } else { "" }
                )
            },
        );
        format!("{}{shape}, {ranks} on {}", self.collective, self.conditions())
    }

    pub fn conditions(&self) -> String {
        let windows = if self.registration == Registration::Window { ", in windows" } else { "" };
        let graphs = if self.graph_replays > 0 { ", from graphs" } else { "" };
        format!("{}{windows}{graphs}", self.device)
    }
}

pub fn geometric_mean(values: impl Iterator<Item = f64>) -> f64 {
    let logs: Vec<_> = values.map(f64::ln).collect();
    (logs.iter().sum::<f64>() / logs.len() as f64).exp()
}

/// The command's exit status, with a note if it is a failure.
pub fn status_for(wrong: Option<u64>) -> ExitCode {
    let Some(wrong @ 1..) = wrong else { return ExitCode::SUCCESS };
    output::note(format_args!("the check found {}", output::counted(wrong as usize, "wrong element")));
    ExitCode::FAILURE
}

impl Row {
    /// `timings` are out of place and then, if there is a second, in place.
    pub fn new(case: &Case, timings: Vec<Timing>, predicted: Option<Prediction>) -> Self {
        let (collective, mut timings) = (case.kind.collective(), timings.into_iter());
        Self {
            bytes: case.bytes(),
            count: case.count,
            data_type: (case.kind != Kind::Barrier).then_some(case.data_type.name()),
            op: collective.reduces().then_some(case.op.name()),
            root: collective.is_rooted().then_some(case.root),
            out_of_place: timings.next().expect("every collective runs out of place"),
            in_place: timings.next(),
            predicted,
        }
    }

    pub fn timings(&self) -> impl Iterator<Item = &Timing> {
        [&self.out_of_place].into_iter().chain(&self.in_place)
    }

    pub fn wrong(&self) -> Option<u64> {
        self.timings().flat_map(|timing| [&timing.own].into_iter().chain(&timing.against)).map(|it| it.wrong).sum()
    }
}

impl Timing {
    /// `measurements` are oxccl's and then, if there is a second, the other library's.
    pub fn new(case: &Case, measurements: &[Measurement], is_checked: bool) -> Self {
        let figures = |measurement: &Measurement| {
            let algbw_gb_s = case.bytes() as f64 / measurement.seconds / 1e9;
            Figures {
                time_us: measurement.seconds * 1e6,
                algbw_gb_s,
                busbw_gb_s: algbw_gb_s * case.kind.bus_factor(case.ranks),
                wrong: is_checked.then_some(measurement.wrong),
            }
        };
        let (own, other) = (&measurements[0], measurements.get(1));
        Self { own: figures(own), against: other.map(figures), speedup: other.map(|other| other.seconds / own.seconds) }
    }
}
