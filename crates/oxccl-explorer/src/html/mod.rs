//! The report as one page, which loads nothing and has no script.

mod chart;

use maud::{DOCTYPE, Markup, PreEscaped, html};
use oxccl_topo::PathKind;

use crate::tables::{self, PATH_LEGEND, PLAN_LEGEND, Table};
use crate::{Drawn, Error, Report, words};

/// A whole page, which may load nothing and run no script. `head` adds to its head.
pub fn html_page(title: &str, head: Markup, body: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { (title) }
                (head)
            }
            body { (body) }
        }
    };
    page.into_string() + "\n"
}

impl Report {
    /// The page, which opens with one plan or ring drawn.
    pub fn to_html(&self, drawn: Drawn) -> Result<String, Error> {
        let layer = self.layer_of(drawn)?;
        let body = html! {
            h1 { (self.source) }
            p.summary { (self.summary()) }
            (remarks("caveat", self.caveats.iter()))
            (remarks("warning", self.warnings.iter().map(|warning| &warning.message)))
            (remarks("note", self.machine.notes().iter()))
            @if !self.losses.is_empty() { section { h2 { "What is lost" } (table(&self.loss_table())) } }
            (self.diagram_section(layer))
            @if !self.collectives.is_empty() { (self.plan_section()) }
            @if self.paths.len() > 1 { (self.path_section()) }
            div.pair {
                @for (title, sentence, rings) in self.ring_tables() {
                    section { h2 { (title) } p { (sentence) } (table(&rings)) }
                }
                @if !self.nics.is_empty() { section { h2 { "Each GPU's NIC" } (table(&self.nic_table())) } }
                @if !self.trees.is_empty() {
                    section { h2 { "Trees between hosts" } @for line in self.tree_lines() { p { (line) } } }
                }
            }
        };
        let head = html! { style { (PreEscaped(include_str!("style.css"))) } };
        Ok(html_page(&format!("oxccl topo: {}", self.source), head, body))
    }

    fn diagram_section(&self, chosen: usize) -> Markup {
        let rings = self.listed_rings().map_or(0, |found| found.rings.len());
        let plans = self.drawn_plans().map(|plans| plans.name.to_owned());
        let labels: Vec<_> = plans.chain((0..rings).map(|ring| format!("ring {ring}"))).collect();
        html! {
            section {
                h2 { "One host" }
                (switches("layer", labels.into_iter(), chosen))
                div.scroll { (self.diagram(|_| true)) }
            }
        }
    }

    fn plan_section(&self) -> Markup {
        html! {
            section {
                h2 { "Plans and predicted times"  }
                (switches("plan", self.collectives.iter().map(|plans| plans.name.to_owned()), 0))
                div {
                    @for (number, plans) in self.collectives.iter().enumerate() {
                        div class={ "plan plan-" (number) } {
                            div.pair {
                                (chart::time_against_size(&plans.sizes))
                                (table(&tables::plans(plans.sizes.iter().filter(|plan| plan.size.ilog2() % 2 == 0))))
                            }
                        }
                    }
                }
                p.legend { (PLAN_LEGEND) }
            }
        }
    }

    fn path_section(&self) -> Markup {
        let Table { columns, rows } = self.path_table();
        let shade = |kind, hops| match kind {
            PathKind::Local => "local",
            PathKind::Xgmi if hops > 1 && self.machine.gpus()[0].fabric.is_none() => "relayed",
            PathKind::Nvlink(_) | PathKind::Xgmi => "linked",
            PathKind::Pix | PathKind::Pxb => "switched",
            PathKind::Phb | PathKind::Node => "near",
            PathKind::Sys => "far",
        };
        html! {
            section {
                h2 { "Paths, with GB/s" }
                div.scroll { table.matrix {
                    tr { @for (heading, _) in &columns { th { (heading) } } }
                    @for (cells, paths) in rows.iter().zip(&self.paths) {
                        tr {
                            th { (cells[0]) }
                            @for (cell, path) in cells[1..].iter().zip(paths) {
                                td class=(shade(path.kind, path.hops.len())) { (cell) }
                            }
                        }
                    }
                } }
                p.legend { (PATH_LEGEND) }
            }
        }
    }
}

fn remarks<'a>(class: &str, lines: impl ExactSizeIterator<Item = &'a String>) -> Markup {
    html! { @if lines.len() > 0 { ul class=(class) { @for line in lines { li { (words::plain(line)) } } } } }
}

/// Radio buttons, each of which shows the elements of class `group-n` that follow.
fn switches(group: &'static str, labels: impl ExactSizeIterator<Item = String>, chosen: usize) -> Markup {
    html! {
        style {
            @for number in 0..labels.len() {
                "#" (group) (number) ":checked ~ div ." (group) "-" (number) " { display: block; }"
            }
        }
        @for (number, label) in labels.enumerate() {
            input type="radio" name=(group) id={ (group) (number) } checked[number == chosen];
            label for={ (group) (number) } { (label) }
        }
    }
}

fn table(Table { columns, rows }: &Table) -> Markup {
    html! {
        div.scroll { table {
            tr { @for (heading, is_number) in columns { th.number[*is_number] { (heading) } } }
            @for row in rows {
                tr { @for (cell, (_, is_number)) in row.iter().zip(columns) { td.number[*is_number] { (cell) } } }
            }
        } }
    }
}
