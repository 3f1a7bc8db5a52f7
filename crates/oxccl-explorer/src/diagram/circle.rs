//! The GPUs on a circle, in the order of their first ring, with their NVLinks or xGMI links.

use std::collections::BTreeMap;
use std::f64::consts::TAU;

use maud::{Markup, html};
use oxccl_topo::{GpuId, Link, Node, PathKind, Ring};

use super::{TOP, stroke};
use crate::{Flow, Report, words};

const GPU_RADIUS: f64 = 23.0;
/// Around the circle, for the GPUs and the names of a chain's NICs.
const RIM: f64 = 90.0;

type Point = (f64, f64);

pub(super) struct Circle<'a> {
    report: &'a Report,
    places: BTreeMap<Node, Point>,
    centre: Point,
    left: f64,
    pub right: f64,
    pub bottom: f64,
}

fn distance(a: Point, b: Point) -> f64 {
    (b.0 - a.0).hypot(b.1 - a.1)
}

/// The point `length` along the way from one point to another.
fn along(from: Point, to: Point, length: f64) -> Point {
    let share = length / distance(from, to);
    ((from.0 + (to.0 - from.0) * share).round(), (from.1 + (to.1 - from.1) * share).round())
}

/// From each GPU to the next. A chain does not close.
fn steps(ring: &Ring) -> impl Iterator<Item = (GpuId, GpuId)> {
    let next = ring.gpus.iter().copied().cycle().skip(1);
    ring.gpus.iter().copied().zip(next).take(ring.gpus.len() - usize::from(ring.nics.is_some()))
}

impl<'a> Circle<'a> {
    /// Beside a panel that ends at `left` and `bottom`. `None` for fewer than two GPUs.
    pub fn new(report: &'a Report, left: f64, bottom: f64) -> Option<Self> {
        let order = &report.listed_rings()?.rings.first().filter(|ring| ring.gpus.len() > 1)?.gpus;
        let radius = (16.0 * order.len() as f64).max(170.0);
        let bottom = bottom.max(TOP + 2.0 * radius + RIM + GPU_RADIUS);
        let centre = (left + RIM + radius + GPU_RADIUS, TOP + radius + RIM * 0.7);
        let places = order.iter().enumerate().map(|(index, &gpu)| {
            let (sin, cos) = (TAU * index as f64 / order.len() as f64).sin_cos();
            (Node::Gpu(gpu), ((centre.0 + radius * sin).round(), (centre.1 - radius * cos).round()))
        });
        let has_switch = report.machine.links().iter().any(|link| link.ends.contains(&Node::GpuSwitch));
        let places = places.chain(has_switch.then_some((Node::GpuSwitch, centre))).collect();
        Some(Self { report, places, centre, left, right: centre.0 + radius + RIM, bottom })
    }

    fn wires(&self) -> impl Iterator<Item = (&Link, Point, Point)> {
        let links = self.report.machine.links().iter().filter(|link| link.is_gpu_link());
        links.filter_map(|link| Some((link, *self.places.get(&link.ends[0])?, *self.places.get(&link.ends[1])?)))
    }

    pub fn links(&self) -> Markup {
        let rings = self.report.listed_rings().into_iter().flat_map(|found| &found.rings);
        let mut steps = rings.flat_map(steps).map(|(from, to)| self.report.paths[from.0][to.0].kind);
        let dashes = if steps.any(|kind| kind >= PathKind::Pix) { "; dashed steps cross PCIe" } else { "" };
        let heading = match self.wires().next() {
            Some((link, ..)) => {
                let each = words::rate(link.bandwidth / f64::from(link.count));
                format!("Links between GPUs: {}, {each} each{dashes}", link.kind)
            }
            None => "No links between GPUs: every step crosses PCIe".to_owned(),
        };
        html! {
            text.heading x=(self.left + RIM / 2.0) y=(TOP - 14.0) { (heading) }
            @for (link, a, b) in self.wires() {
                line.wire x1=(a.0) y1=(a.1) x2=(b.0) y2=(b.1) stroke-width=(1.5 * f64::from(link.count.min(4))) {}
            }
        }
    }

    pub fn ring(&self, ring: &Ring) -> Markup {
        let machine = &self.report.machine;
        let ends = ring.nics.into_iter().flatten().zip([("from", ring.gpus.first()), ("to", ring.gpus.last())]);
        html! {
            @for (from, to) in steps(ring) { (self.step(from, to)) }
            @for (nic, (word, gpu)) in ends {
                @if let Some(&place) = gpu.and_then(|&gpu| self.places.get(&Node::Gpu(gpu))) {
                    @let (x, y) = along(place, self.centre, -2.0 * GPU_RADIUS);
                    @let sideways = (x - self.centre.0) / distance((x, y), self.centre) * 16.0;
                    text.end.middle x=((x + sideways).round()) y=(y + 4.0) { (word) " " (machine.name(Node::Nic(nic))) }
                }
            }
        }
    }

    /// An arrow for each pair, bent to its right so that both directions show. It is dashed over PCIe.
    pub fn flows(&self, flows: &[Flow]) -> Markup {
        let widest = flows.iter().map(|flow| flow.share).fold(0.0, f64::max);
        html! {
            @for flow in flows {
                @let [from, to] = [flow.from, flow.to].map(Node::Gpu);
                @let (a, b) = (self.places[&from], self.places[&to]);
                @let aside = 14.0 / distance(a, b);
                @let bend = (((a.0 + b.0) / 2.0 - (b.1 - a.1) * aside).round(), ((a.1 + b.1) / 2.0 + (b.0 - a.0) * aside).round());
                @let bend = if flow.hops[0].to == Node::GpuSwitch { self.centre } else { bend };
                @let is_over_pcie = flow.through_host || self.report.paths[flow.from.0][flow.to.0].kind >= PathKind::Pix;
                path.step.pcie[is_over_pcie] d=(self.arrow(from, Some(bend), to)) style=(stroke(flow.share / widest)) {
                    title {
                        (self.report.machine.name(from)) " to " (self.report.machine.name(to)) ": "
                        (format!("{:.1}% of the call's size", 100.0 * flow.share))
                        @if flow.through_host { ", through host memory" }
                    }
                }
            }
        }
    }

    fn arrow(&self, a: Node, bend: Option<Point>, b: Node) -> String {
        let (a, b) = (self.places[&a], self.places[&b]);
        let bend = bend.unwrap_or(((a.0 + b.0) / 2.0, (a.1 + b.1) / 2.0));
        let (start, end) = (along(a, bend, GPU_RADIUS), along(b, bend, GPU_RADIUS + 5.0));
        format!("M{} {}Q{} {} {} {}", start.0, start.1, bend.0, bend.1, end.0, end.1)
    }

    /// Follows the links, bends in to a switch, and is dashed over PCIe.
    fn step(&self, from: GpuId, to: GpuId) -> Markup {
        let path = &self.report.paths[from.0][to.0];
        html! {
            @if path.kind >= PathKind::Pix {
                path.step.pcie d=(self.arrow(Node::Gpu(from), None, Node::Gpu(to))) {}
            } @else if path.hops[0].to == Node::GpuSwitch {
                path.step d=(self.arrow(Node::Gpu(from), Some(self.centre), Node::Gpu(to))) {}
            } @else {
                @for hop in &path.hops { path.step d=(self.arrow(hop.from, None, hop.to)) {} }
            }
        }
    }

    pub fn nodes(&self) -> Markup {
        html! {
            @for (link, a, b) in self.wires().filter(|(link, ..)| link.count > 1) {
                // Off the middle, where diameters meet, and outside the arrows along the rim.
                @let (x, y) = along(along(a, b, distance(a, b) * 0.45), self.centre, -14.0);
                text.count.middle x=(x) y=(y + 4.0) { "×" (link.count) }
            }
            @for (&node, &(x, y)) in &self.places {
                @let (classes, tooltip) = self.report.look_of(node);
                g class=(classes) {
                    (tooltip)
                    circle cx=(x) cy=(y) r=(if node == Node::GpuSwitch { 2.0 * GPU_RADIUS } else { GPU_RADIUS }) {}
                    text.name.middle font-size="11" x=(x) y=(y + 4.0) { (self.report.machine.name(node)) }
                }
            }
        }
    }
}
