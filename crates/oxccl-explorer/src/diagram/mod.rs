//! One host as a picture: its PCI tree on the left, the links between its GPUs on the right, and over both a ring, or
//! what a collective sends.

mod circle;
mod tree;

use maud::{Markup, PreEscaped, html};
use oxccl_plan::Collective;
use oxccl_topo::Node;

use self::circle::Circle;
use self::tree::Tree;
use crate::{CollectivePlans, Error, Report, words};

const MARGIN: f64 = 20.0;
/// Room for the title, the ring's caption and the panels' headings.
const TOP: f64 = 96.0;
const LEAST_WIDTH: f64 = 860.0;

/// What is drawn over the machine.
#[derive(Clone, Copy, Debug)]
pub enum Drawn {
    /// What the largest call of a collective sends. Across hosts, the first ring stands in for it.
    Plan(Collective),
    /// One of [`Report::rings`].
    Ring(usize),
}

/// The width of a line that carries a part of what the widest does.
fn stroke(part: f64) -> String {
    format!("stroke-width:{:.1}", 0.6 + 3.0 * part)
}

impl Report {
    /// The diagram alone.
    pub fn to_svg(&self, drawn: Drawn) -> Result<String, Error> {
        let chosen = self.layer_of(drawn)?;
        Ok(self.diagram(|layer| layer == chosen).into_string() + "\n")
    }

    /// The plans that can be drawn, whose layers come before those of the rings.
    pub(crate) fn drawn_plans(&self) -> impl Iterator<Item = &CollectivePlans> {
        self.collectives.iter().filter(|plans| !plans.flows.is_empty())
    }

    pub(crate) fn layer_of(&self, drawn: Drawn) -> Result<usize, Error> {
        let last = self.listed_rings().map_or(self.rings.len(), |found| found.rings.len()).saturating_sub(1);
        match drawn {
            Drawn::Plan(collective) => Ok(self.drawn_plans().position(|it| it.name == collective.name()).unwrap_or(0)),
            Drawn::Ring(ring) if ring <= last => Ok(self.drawn_plans().count() + ring),
            Drawn::Ring(ring) => Err(Error::Question(format!("there is no ring {ring}; --ring takes 0 to {last}"))),
        }
    }

    /// Layer `n`, if `includes` it, is a group of class `layer layer-n`.
    pub(crate) fn diagram(&self, includes: impl Fn(usize) -> bool) -> Markup {
        let plans = self.drawn_plans().count();
        let rings = self.listed_rings().map_or(&[][..], |found| &found.rings);
        let tree = Tree::new(self);
        let circle = Circle::new(self, tree.right, tree.bottom);
        let width = circle.as_ref().map_or(tree.right, |circle| circle.right).max(LEAST_WIDTH).ceil() + MARGIN;
        let height = circle.as_ref().map_or(tree.bottom, |circle| circle.bottom).ceil() + MARGIN;
        html! {
            svg.diagram xmlns="http://www.w3.org/2000/svg" viewBox={ "0 0 " (width) " " (height) }
                width=(width) height=(height) role="img" {
                style { (PreEscaped(include_str!("style.css"))) }
                marker id="arrow" viewBox="0 0 10 10" refX="7" refY="5" markerWidth="4" markerHeight="4" orient="auto" {
                    path d="M0 0L10 5L0 10z" {}
                }
                rect.paper width="100%" height="100%" {}
                text.title x=(MARGIN) y="28" {
                    (self.source) ": " (self.summary())
                }
                text.heading x=(MARGIN) y=(TOP - 14.0) {
                    "PCI tree, with lanes and GB/s" @if !self.warnings.is_empty() { "; amber has a warning" }
                }
                (tree.edges())
                @if let Some(circle) = &circle { (circle.links()) }
                @for (layer, plan) in self.drawn_plans().enumerate().filter(|&(layer, _)| includes(layer)) {
                    g class={ "layer layer-" (layer) } {
                        @if let Some(largest) = plan.sizes.last() {
                            text.caption x=(MARGIN) y="52" {
                                (plan.name) " of " (words::size(largest.size)) ", " (largest.algorithm) ": "
                                (words::rate(largest.bus_bandwidth)) " of bus bandwidth. Wider lines carry more."
                            }
                        }
                        (tree.flows(&plan.flows))
                        @if let Some(circle) = &circle { (circle.flows(&plan.flows)) }
                    }
                }
                @for (number, ring) in rings.iter().enumerate().filter(|&(number, _)| includes(plans + number)) {
                    g class={ "layer layer-" (plans + number) } {
                        text.caption x=(MARGIN) y="52" {
                            "Ring " (number) ", " (words::rate(ring.bandwidth)) ": "
                            (words::ring_order(&self.machine, ring))
                        }
                        (tree.ring(ring))
                        @if let Some(circle) = &circle { (circle.ring(ring)) }
                    }
                }
                (tree.nodes())
                @if let Some(circle) = &circle { (circle.nodes()) }
            }
        }
    }

    /// A node's classes, and the tooltip that goes with them.
    fn look_of(&self, node: Node) -> (String, Markup) {
        let kind = match node {
            Node::Cpu(_) => "cpu",
            Node::Gpu(_) => "gpu",
            Node::Nic(_) => "nic",
            _ => "switch",
        };
        let warnings: Vec<_> = self.warnings.iter().filter(|warning| warning.devices.contains(&node)).collect();
        let tooltip = html! {
            title {
                (self.machine.name(node)) " " (words::details(&self.machine, node))
                @for warning in &warnings { "\n" (words::plain(&warning.message)) }
            }
        };
        (format!("node {kind}{}", if warnings.is_empty() { "" } else { " warned" }), tooltip)
    }
}
