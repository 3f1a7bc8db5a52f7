//! Says which of a run's results are faults, and which links are slow.

use std::collections::BTreeMap;
use std::time::Duration;

use super::report::{Finding, Link, Report, Severity, Verdict};
use crate::output::bytes;

/// A link is slow below this share of the bandwidth of its kind. One that has lost half of its lanes is.
const LEAST_SHARE: f64 = 0.6;
/// Between cores, the share depends on which caches and memory they have in common.
const LEAST_SHARE_IN_MEMORY: f64 = 0.25;
/// It is also slow above this many times the latency of its kind, with this much more.
const MOST_LATENCY: (f64, f64) = (3.0, 20.0);
/// Below this share of its rating, all of a kind may be slow alike.
const LEAST_SHARE_OF_RATING: f64 = 0.2;
/// Smaller messages reach no link's rating.
const BYTES_FOR_RATING: usize = 16 << 20;

/// The index of each link that is slow for its kind, and how, worst first. A kind's figures are those of its better
/// quarter, since one bad end slows many links.
pub fn slow_links(links: &[Link]) -> Vec<(usize, String)> {
    let (mut kinds, mut slow) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for (index, link) in links.iter().enumerate().filter(|(_, link)| link.error.is_none()) {
        kinds.entry(&*link.kind).or_default().extend(link.measured.as_ref().map(|figures| (index, figures)));
    }
    for (kind, alike) in kinds {
        let mut bandwidths = Vec::from_iter(alike.iter().map(|(_, figures)| -figures.bandwidth_gb_s));
        let mut latencies = Vec::from_iter(alike.iter().map(|(_, figures)| figures.latency_us));
        [&mut bandwidths, &mut latencies].into_iter().for_each(|figures| figures.sort_by(f64::total_cmp));
        let least_share = if kind == Link::SHARED_MEMORY { LEAST_SHARE_IN_MEMORY } else { LEAST_SHARE };
        for &(index, figures) in &alike {
            let (bandwidth, latency) = (-bandwidths[alike.len() / 4], latencies[alike.len() / 4]);
            let (share, own) = (figures.bandwidth_gb_s / bandwidth, figures.latency_us);
            if share < least_share {
                let (own, percent) = (rate(figures.bandwidth_gb_s), 100.0 * share);
                slow.push((
                    share,
                    index,
                    format!("carries {own}, {percent:.0}% of the {} of its kind ({kind})", rate(bandwidth)),
                ));
            } else if own > MOST_LATENCY.0 * latency + MOST_LATENCY.1 {
                slow.push((
                    1.0,
                    index,
                    format!("has a latency of {own:.1} us, where its kind ({kind}) has {latency:.1} us"),
                ));
            }
        }
    }
    slow.sort_by(|a, b| a.0.total_cmp(&b.0));
    slow.into_iter().map(|(_, index, how)| (index, how)).collect()
}

pub fn rate(gb_s: f64) -> String {
    if gb_s < 1.0 { format!("{:.1} MB/s", gb_s * 1e3) } else { format!("{gb_s:.1} GB/s") }
}

impl Report {
    /// `outcome` has the warnings, or what has ended the run early.
    pub fn conclude(&mut self, outcome: anyhow::Result<Vec<String>>, time: Duration) {
        let general = |severity, message| Finding { severity, link: None, message };
        let mut findings = self.of_links();
        for mode in &self.modes {
            for path in &mode.paths {
                let what = format!("{} of {} with {}", path.collective, bytes(path.bytes as u64), mode.name);
                let first = path.first_wrong.as_ref().map_or(String::new(), |first| format!("; {first}"));
                findings
                    .extend((path.wrong > 0).then(|| {
                        general(Severity::Faulty, format!("{what} had {} wrong elements{first}", path.wrong))
                    }));
                let theirs = path.against_wrong.filter(|&wrong| wrong > 0);
                findings.extend(theirs.map(|wrong| {
                    general(Severity::Warning, format!("in the other library, {what} had {wrong} wrong elements"))
                }));
            }
            findings.extend(
                mode.error
                    .iter()
                    .map(|error| general(Severity::Faulty, format!("a collective with {} failed: {error}", mode.name))),
            );
        }
        match outcome {
            Ok(warnings) => findings.extend(warnings.into_iter().map(|warning| general(Severity::Warning, warning))),
            Err(error) => findings.insert(0, general(Severity::Faulty, format!("the run ended early: {error:#}"))),
        }
        findings.sort_by_key(|finding| finding.severity);
        self.verdict = match findings.first().map(|finding| finding.severity) {
            Some(Severity::Faulty) => Verdict::Faulty,
            Some(Severity::Slow) => Verdict::Slow,
            _ => Verdict::Passed,
        };
        (self.findings, self.seconds) = (findings, time.as_secs_f64());
    }

    fn of_links(&self) -> Vec<Finding> {
        let about = |severity, index: usize, what: &str| {
            let [from, to] = [0, 1].map(|side| self.name_end(&self.links[index], side));
            Finding { severity, link: Some(index), message: format!("the link from {from} to {to} {what}") }
        };
        let slow = slow_links(&self.links);
        let mut findings = self.of_ends(&slow);
        findings.extend(slow.iter().map(|(index, how)| about(Severity::Slow, *index, how)));
        let mut best_of_kind = BTreeMap::<_, (f64, f64)>::new();
        for (index, link) in self.links.iter().enumerate() {
            if let Some(wrong) = link.measured.as_ref().filter(|figures| figures.wrong > 0) {
                let (all, first) = (wrong.messages + wrong.puts, wrong.first_wrong.as_deref().unwrap_or_default());
                findings.push(about(
                    Severity::Faulty,
                    index,
                    &format!("lost or reordered writes in {} of {all} messages: {first}", wrong.wrong),
                ));
            }
            // A failure ends the test of both directions.
            let is_told = |other: &Link| (other.from, other.to, &other.error) == (link.to, link.from, &link.error);
            if let Some(error) = link.error.as_ref().filter(|_| !self.links[..index].last().is_some_and(is_told)) {
                let [one, other] = [0, 1].map(|side| self.name_end(link, side));
                let message = format!("the link between {one} and {other} has failed: {error}");
                findings.push(Finding { severity: Severity::Faulty, link: Some(index), message });
            }
            if let (Some(figures), Some(rated)) = (&link.measured, link.rated_gb_s) {
                let best = best_of_kind.entry(&link.kind).or_insert((0.0, rated));
                best.0 = best.0.max(figures.bandwidth_gb_s);
            }
        }
        best_of_kind.retain(|_, (best, rated)| {
            self.largest_bytes >= BYTES_FOR_RATING && *best < LEAST_SHARE_OF_RATING * *rated
        });
        for (kind, (best, rated)) in best_of_kind {
            let message =
                format!("no link of the kind {kind} carries more than {}, of a rated {}", rate(best), rate(rated));
            findings.push(Finding { severity: Severity::Warning, link: None, message });
        }
        findings
    }

    /// The ranks and NICs whose links of some kind are all slow one way, and so are the likely cause.
    fn of_ends(&self, slow: &[(usize, String)]) -> Vec<Finding> {
        let mut ends = BTreeMap::<_, (usize, usize)>::new();
        for (index, link) in self.links.iter().enumerate() {
            for side in 0..2 {
                let counts = ends.entry((self.name_end(link, side), side, &link.kind)).or_default();
                *counts = (counts.0 + 1, counts.1 + usize::from(slow.iter().any(|slow| slow.0 == index)));
            }
        }
        let finding = |((end, side, kind), (all, _)): ((String, usize, _), _)| {
            let message = format!("all {all} links {} {end} are slow ({kind})", ["from", "to"][side]);
            Finding { severity: Severity::Slow, link: None, message }
        };
        ends.into_iter().filter(|&(_, (all, slow))| all > 1 && slow == all).map(finding).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::super::pair::Figures;
    use super::*;

    #[test]
    fn a_link_is_slow_only_beside_others_of_its_kind() {
        let link = |(kind, bandwidth_gb_s, latency_us): (&str, f64, f64)| Link {
            kind: kind.into(),
            measured: Some(Figures { bandwidth_gb_s, latency_us, ..Figures::default() }),
            ..Link::default()
        };
        let nvlinks =
            [(200.0, 5.0), (100.0, 5.0), (190.0, 6.0), (50.0, 5.0), (195.0, 40.0)].map(|it| ("NV18", it.0, it.1));
        let links = Vec::from_iter(nvlinks.into_iter().chain([("SYS", 10.0, 50.0), ("SYS", 9.0, 50.0)]).map(link));
        assert_eq!(Vec::from_iter(slow_links(&links).into_iter().map(|slow| slow.0)), [3, 1, 4]);
    }
}
