//! One-sided transports between hosts, behind the traits [`Transport`] and [`Connection`].
//!
//! - **The sender says where a message goes**, as a place in one of the receiver's regions. The receiver posts nothing.
//! - **No place is believed unchecked.** The receiver's [`Target`] turns it into an address, or its NIC does.
//! - **The bootstrap makes every stream** and proves both of its ends. A transport only builds on one.
//! - **Nothing blocks**, so one thread serves any number of connections.
//!
//! This crate is a part of `oxccl` and has no stable interface of its own.

mod decoder;
mod interface;
mod pages;
pub mod plugin;
mod share;
pub mod tcp;
pub mod trial;
pub mod verbs;

pub use interface::*;
pub use oxccl_bootstrap::Stream;
pub use share::Share;
