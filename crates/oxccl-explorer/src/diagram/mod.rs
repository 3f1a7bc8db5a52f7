//! One host as a picture: its PCI tree on the left, the links between its GPUs on the right, and a ring over both.

mod circle;
mod tree;

use maud::{Markup, PreEscaped, html};
use oxccl_topo::Node;

use self::circle::Circle;
use self::tree::Tree;
use crate::{Error, Report, words};

const MARGIN: f64 = 20.0;
/// Room for the title, the ring's caption and the panels' headings.
const TOP: f64 = 96.0;
const LEAST_WIDTH: f64 = 860.0;

impl Report {
    /// The diagram alone, with one of [`Report::rings`] drawn on it.
    pub fn to_svg(&self, ring: usize) -> Result<String, Error> {
        self.require_ring(ring)?;
        Ok(self.diagram(|number| number == ring).into_string() + "\n")
    }

    pub(crate) fn require_ring(&self, ring: usize) -> Result<(), Error> {
        match self.listed_rings().map_or(self.rings.len(), |found| found.rings.len()).saturating_sub(1) {
            last if ring > last => Err(Error::Question(format!("there is no ring {ring}; --ring takes 0 to {last}"))),
            _ => Ok(()),
        }
    }

    /// Ring `n`, if `includes` it, is a group of class `ring ring-n`.
    pub(crate) fn diagram(&self, includes: impl Fn(usize) -> bool) -> Markup {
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
                @for (number, ring) in rings.iter().enumerate().filter(|&(number, _)| includes(number)) {
                    g class={ "ring ring-" (number) } {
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
