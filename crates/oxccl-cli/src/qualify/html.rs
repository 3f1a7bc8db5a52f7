//! The report as one page, which loads nothing and has no script.

use std::collections::HashMap;

use maud::{Markup, PreEscaped, html};

use super::findings::rate;
use super::report::{Link, Mode, Report};
use crate::output::{bytes, seconds};

/// A matrix of more ranks would not fit on a screen.
const MOST_RANKS_IN_MATRIX: usize = 32;

pub fn page(report: &Report) -> String {
    // A link's worst finding comes first, and so is put in last.
    let marks = HashMap::from_iter(report.findings.iter().rev().filter_map(|it| Some((it.link?, it.severity.name()))));
    let head = html! {
        meta name="oxccl-report-version" content=(report.format_version);
        style { (PreEscaped(include_str!("style.css"))) }
    };
    let body = html! {
        h1 { (report.headline()) }
        p {
            "oxccl " (report.oxccl_version) ", in " (seconds(report.seconds))
            @if let Some(network) = &report.network { ", with the network " (network) }
            @if let Some(other) = &report.against { ", beside " (other) }
        }
        ul { @for finding in &report.findings {
            li class=(finding.severity.name()) { b { (finding.severity.name()) ": " } (finding.message) }
        } }
        @if !report.links.is_empty() {
            @if report.ranks.len() <= MOST_RANKS_IN_MATRIX { (matrix(report, &marks)) }
            (links(report, &marks))
        }
        @for (index, mode) in report.modes.iter().enumerate() { (paths(mode, index == 0)) }
        details {
            summary { "Ranks" }
            table { @for rank in &report.ranks {
                tr { td { (rank.rank) } td.text { (rank.host) } td.text { (rank.device) } td.text { (or_dash(rank.bus_id.clone())) } }
            } }
        }
    };
    oxccl_explorer::html_page(&format!("oxccl qualify: {}", report.headline()), head, body)
}

fn or_dash(text: Option<String>) -> String {
    text.unwrap_or("-".into())
}

fn micros(time: Option<f64>) -> String {
    or_dash(time.map(|time| seconds(time / 1e6)))
}

fn matrix(report: &Report, marks: &HashMap<usize, &str>) -> Markup {
    let find =
        |from, to| report.links.iter().position(|link| (link.from, link.to) == (from, to) && link.nics.is_none());
    let cell = |link: &Link| link.measured.as_ref().map_or("failed".into(), |it| format!("{:.2}", it.bandwidth_gb_s));
    html! {
        section {
            h2 { "GB/s from each row's rank to each column's" }
            table {
                tr { th {} @for to in 0..report.ranks.len() { th { (to) } } }
                @for from in 0..report.ranks.len() {
                    tr {
                        th { (from) }
                        @for index in (0..report.ranks.len()).map(|to| find(from, to)) {
                            td class=[index.and_then(|index| marks.get(&index))] { (or_dash(index.map(|index| cell(&report.links[index])))) }
                        }
                    }
                }
            }
        }
    }
}

fn links(report: &Report, marks: &HashMap<usize, &str>) -> Markup {
    let mut order = Vec::from_iter(report.links.iter().enumerate());
    order.sort_by_key(|(index, link)| (!marks.contains_key(index), link.nics.is_none(), link.from, link.to));
    html! {
        details open[!marks.is_empty() || report.network.is_some()] {
            summary { "Links" }
            table {
                tr {
                    @for heading in ["from", "to", "kind"] { th.text { (heading) } }
                    @for heading in ["latency", "predicted", "bandwidth", "predicted", "rated", "messages", "puts", "wrong"] { th { (heading) } }
                }
                @for (index, link) in order {
                    @let figures = link.measured.as_ref();
                    tr class=[marks.get(&index)] {
                        td.text { (report.name_end(link, 0)) } td.text { (report.name_end(link, 1)) } td.text { (link.kind) }
                        td { (micros(figures.map(|it| it.latency_us))) } td { (micros(link.predicted_latency_us)) }
                        @for gb_s in [figures.map(|it| it.bandwidth_gb_s), link.predicted_gb_s, link.rated_gb_s] { td { (or_dash(gb_s.map(rate))) } }
                        @for count in figures.iter().flat_map(|it| [it.messages, it.puts, it.wrong]) { td { (count) } }
                    }
                }
            }
        }
    }
}

fn paths(mode: &Mode, is_first: bool) -> Markup {
    let has_other = mode.paths.iter().any(|path| path.against_us.is_some());
    html! {
        details open[is_first || mode.error.is_some() || mode.paths.iter().any(|path| path.wrong > 0)] {
            summary { "Collectives with " (mode.name) }
            @if let Some(error) = &mode.error { ul { li.faulty { (error) } } }
            table {
                tr {
                    th.text { "collective" } th { "size" } th.text { "plan" } th { "time" } th { "predicted" }
                    @if has_other { th { "other library" } th { "speed-up" } }
                    th { "bus bandwidth" } th { "wrong" }
                }
                @for path in &mode.paths {
                    tr.faulty[path.wrong > 0] {
                        td.text { (path.collective) } td { (bytes(path.bytes as u64)) } td.text { (or_dash(path.plan.clone())) }
                        td { (micros(Some(path.time_us))) } td { (micros(path.predicted_us)) }
                        @if let Some(other) = path.against_us { td { (micros(Some(other))) } td { (format!("{:.2}", other / path.time_us)) } }
                        td { (rate(path.busbw_gb_s)) } td { (path.wrong) }
                    }
                }
            }
        }
    }
}
