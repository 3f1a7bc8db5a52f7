//! Chooses what goes where in each of oxccl's collectives. It does no I/O.
//!
//! A [`Call`] is what every rank must agree on. The [`Selector`] turns it into a [`Path`], and a group of them into a
//! [`GroupPlan`], by a cost model. Neither depends on anything that can differ between ranks, so all ranks take the same
//! path without asking one another. The executors run [programs](program), which the checker proves.
//!
//! This crate is a part of `oxccl` and has no stable interface of its own.
#![forbid(unsafe_code)]

mod algorithm;
mod call;
pub mod cluster;
mod cost;
mod element;
mod expert_call;
pub mod experts;
mod fault;
mod gpus;
mod group;
mod layout;
mod links;
pub mod net;
mod norm;
mod parts;
mod plan;
pub mod program;
mod ranks;
mod rounds;
mod schedule;
mod selector;
mod shape;

pub use algorithm::{AlgorithmFilter, GinWish, NetworkAlgorithm};
pub use call::{Call, Collective, Fingerprint, MAX_COUNT};
pub use cost::{Costs, Domain, LlCosts};
pub use element::{DataType, Op};
pub use expert_call::{ExpertCall, ExpertFault, ExpertLayout, TokenFormat};
pub use fault::Fault;
pub use gpus::{LlSizes, LocalGpus, Placement};
pub use group::{Bucket, GroupPath, GroupPlan, Task};
pub use layout::{HostLayout, PlanError};
pub use links::Links;
pub use norm::{Bias, Fp8Output, Norm};
pub use parts::{MOST_JOINED_CALLS, Part};
pub use plan::{Algorithm, Plan, Protocol};
pub use ranks::{MAX_HOST_RANKS, MAX_RANKS, MAX_WORLD, RankSet};
pub use rounds::{Lead, Round, Rounds};
pub use schedule::{SCHEDULE_STAGING_BYTES, Schedule, ScheduledPlan};
pub use selector::{Estimate, Path, Selector};
pub use shape::Shape;
