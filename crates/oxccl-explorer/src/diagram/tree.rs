//! The PCI tree, from the CPUs on the left to a column of GPUs and NICs.

use std::collections::BTreeMap;

use maud::{Markup, html};
use oxccl_topo::{Branch, LinkId, LinkKind, Node, Ring};

use super::{MARGIN, TOP, stroke};
use crate::{Flow, Report, words};

const ROW: f64 = 32.0;
const BOX_HEIGHT: f64 = 24.0;
const HUB_WIDTH: f64 = 56.0;
const DEVICE_WIDTH: f64 = 206.0;
const COLUMN: f64 = 126.0;
/// Where the line that joins the CPUs runs, and where they start.
const CPU_BUS: f64 = MARGIN + 14.0;
const LEFT: f64 = CPU_BUS + 16.0;
/// The characters that fit beside a device's name.
const DETAIL_LENGTH: usize = 24;

pub(super) struct Tree<'a> {
    report: &'a Report,
    /// The middle of each box's left side.
    places: BTreeMap<Node, (f64, f64)>,
    device_column: f64,
    pub right: f64,
    pub bottom: f64,
}

fn is_device(node: Node) -> bool {
    matches!(node, Node::Gpu(_) | Node::Nic(_))
}

fn hub_levels(branch: &Branch) -> usize {
    usize::from(!is_device(branch.node)) + branch.children.iter().map(hub_levels).max().unwrap_or(0)
}

impl<'a> Tree<'a> {
    pub fn new(report: &'a Report) -> Self {
        let device_column = LEFT + COLUMN * report.device_tree.iter().map(hub_levels).max().unwrap_or(0) as f64;
        let right = device_column + DEVICE_WIDTH;
        let mut tree = Self { report, places: BTreeMap::new(), device_column, right, bottom: TOP };
        for cpu in &report.device_tree {
            tree.place(cpu, LEFT);
            tree.bottom += ROW / 4.0;
        }
        tree
    }

    fn place(&mut self, branch: &Branch, x: f64) -> f64 {
        let rows: Vec<_> = branch.children.iter().map(|child| self.place(child, x + COLUMN)).collect();
        let y = match rows.first().zip(rows.last()) {
            Some((first, last)) => (first + last) / 2.0,
            None => {
                self.bottom += ROW;
                self.bottom - ROW / 2.0
            }
        };
        self.places.insert(branch.node, (if is_device(branch.node) { self.device_column } else { x }, y));
        y
    }

    /// The line of a link that this panel shows.
    fn line(&self, link: LinkId) -> Option<String> {
        let link = &self.report.machine.links()[link.0];
        let (&(x, y), &(parent_x, parent_y)) = (self.places.get(&link.ends[0])?, self.places.get(&link.ends[1])?);
        match link.kind {
            LinkKind::Pcie => Some(format!("M{} {parent_y}h12V{y}H{x}", parent_x + HUB_WIDTH)),
            LinkKind::CpuInterconnect => Some(format!("M{x} {y}H{CPU_BUS}V{parent_y}H{x}")),
            _ => None,
        }
    }

    pub fn edges(&self) -> Markup {
        let links = self.report.machine.links();
        let between_cpus = links.iter().filter(|link| link.kind == LinkKind::CpuInterconnect);
        html! {
            @for line in (0..links.len()).filter_map(|link| self.line(LinkId(link))) { path.edge d=(line) {} }
            @for (&node, &(x, y)) in &self.places {
                @if let Some(link) = self.report.machine.slot(node).map(|slot| &links[slot.uplink.0]) {
                    text.label text-anchor="end" x=(x - 5.0) y=(y - 5.0) {
                        "x" (link.count) " · " (words::gigabytes(link.bandwidth))
                    }
                }
            }
            @if let Some(slowest) = between_cpus.min_by(|a, b| a.bandwidth.total_cmp(&b.bandwidth)) {
                text.label.middle transform={ "translate(" (CPU_BUS - 6.0) " " ((TOP + self.bottom) / 2.0) ") rotate(-90)" } {
                    (words::link(slowest))
                }
            }
        }
    }

    pub fn ring(&self, ring: &Ring) -> Markup {
        html! { @for line in ring.hops.iter().filter_map(|hop| self.line(hop.link)) { path d=(line) {} } }
    }

    pub fn flows(&self, flows: &[Flow]) -> Markup {
        let mut shares = BTreeMap::<_, f64>::new();
        for flow in flows {
            flow.hops.iter().for_each(|hop| *shares.entry(hop.link).or_default() += flow.share);
        }
        let lines: Vec<_> = shares.into_iter().filter_map(|(link, share)| Some((self.line(link)?, share))).collect();
        let widest = lines.iter().map(|line| line.1).fold(0.0, f64::max);
        html! { @for (line, share) in lines { path d=(line) style=(stroke(share / widest)) {} } }
    }

    pub fn nodes(&self) -> Markup {
        let machine = &self.report.machine;
        html! {
            @for (&node, &(x, y)) in &self.places {
                @let (classes, tooltip) = self.report.look_of(node);
                @let width = if is_device(node) { DEVICE_WIDTH } else { HUB_WIDTH };
                g class=(classes) transform={ "translate(" (x) " " (y) ")" } {
                    (tooltip)
                    rect y=(-BOX_HEIGHT / 2.0) width=(width) height=(BOX_HEIGHT) rx="5" {}
                    @match node {
                        Node::PciSwitch(_) => text.small.middle x=(width / 2.0) y="4" { "switch" },
                        Node::Cpu(_) => text.name.middle x=(width / 2.0) y="4" { (machine.name(node)) },
                        _ => {
                            text.name x="8" y="4" { (machine.name(node)) }
                            text.small x="60" y="4" { (shortened(&words::details(machine, node))) }
                        }
                    }
                }
            }
        }
    }
}

/// Drops the last details, or else the last characters, until the rest fits its box.
fn shortened(details: &str) -> String {
    match details.char_indices().nth(DETAIL_LENGTH) {
        None => details.to_owned(),
        Some((end, _)) => match details[..end].rsplit_once(", ") {
            Some((whole_parts, _)) => whole_parts.to_owned(),
            None => format!("{}…", &details[..end]),
        },
    }
}
