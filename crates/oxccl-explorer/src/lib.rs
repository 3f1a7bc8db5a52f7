//! Shows a cluster's topology and the plans that oxccl makes for it, without owning the cluster.
//!
//! - **The planner is the library's.** For one host, a [`Report`] has the plans that a communicator would run.
//! - **Every time is a prediction**.
//! - **The report is data.** serde gives its JSON; the text, HTML and SVG forms add nothing to it.
//! - **Names from files stay text**: markup is escaped where it is built, and control characters become spaces.
//!
//! ```
//! use oxccl_explorer::{Question, Report};
//!
//! let report = Report::new(oxccl_topo::Machine::model("mi300x")?, &Question::about("mi300x"))?;
//! assert_eq!((report.ranks, report.rings.len()), (8, 7));
//! println!("{}", report.to_text(None));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! This crate is a part of `oxccl` and has no stable interface of its own.
#![forbid(unsafe_code)]

mod diagram;
mod html;
mod planner;
mod report;
mod sweep;
mod tables;
mod text;
mod words;

pub use diagram::Drawn;
pub use html::html_page;
pub use planner::{Alternative, COLLECTIVES, CollectivePlans, Flow, SizePlan};
pub use report::{Loss, MAX_HOSTS, Question, Report};
pub use sweep::{Checked, SWEPT_HOSTS, Sweep};

/// Why there is no answer.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A part to leave out is not one of the machine's.
    #[error(transparent)]
    Topology(#[from] oxccl_topo::TopoError),
    /// The planner cannot take the cluster.
    #[error(transparent)]
    Cluster(#[from] oxccl_plan::PlanError),
    /// The question does not fit the machine.
    #[error("{0}")]
    Question(String),
}
