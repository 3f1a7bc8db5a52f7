//! Drives the `oxccl` binary as a user would.

mod bench;
mod doctor;
mod exec;
mod json_keys;
mod launched;
mod qualify;
mod run;
mod status;
mod support;
mod topo;
mod trace;
