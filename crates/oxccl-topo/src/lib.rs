//! What a machine looks like: its CPUs, PCI switches, GPUs and NICs, and the links between them.
//!
//! - **One way in.** Discovery, topology files and built-in models all produce the element tree of NCCL's topology
//!   XML, and one function checks that tree and makes a [`Machine`] of it. A dump therefore reads back the same.
//! - **Bandwidths are attainable, not nominal**: bytes a second in one direction, with NCCL's and RCCL's figures.
//! - **Each pair of devices has one route**, on which [`Machine::path`] and every other answer rest.
//! - **Nothing is guessed in silence.** What was inferred or ignored is in [`Machine::notes`].
//!
//! ```
//! use oxccl_topo::{GpuId, Machine};
//!
//! let machine = Machine::model("mi300x")?;
//! assert_eq!(machine.path(GpuId(0), GpuId(7)).kind.to_string(), "XGMI");
//! assert_eq!(machine.rings(&machine.gpu_ids()).unwrap().rings.len(), 7);
//! println!("{}", machine.without(&["gpu0-gpu1"])?.warnings()[0].message);
//! # Ok::<(), oxccl_topo::TopoError>(())
//! ```

mod assemble;
mod bus_id;
mod catalog;
mod device;
mod discover;
mod error;
mod infer;
mod machine;
mod models;
mod overview;
mod path;
mod peer_access;
mod rack;
mod rings;
mod warnings;
mod without;
mod xml;

pub use bus_id::BusId;
pub use device::{Cpu, Fabric, Gpu, GpuId, Link, LinkId, LinkKind, Nic, NicId, Node, PciSlot, PciSwitch, Port, Vendor};
pub use discover::{Capability, GpuReport, Probe, kfd_gpu_id, numa_node};
pub use error::TopoError;
pub use infer::ReadOptions;
pub use machine::Machine;
pub use models::Model;
pub use overview::{Branch, NearestNic};
pub use path::{Hop, Path, PathKind};
pub use peer_access::PeerLevel;
pub use rings::{Cut, Ring, Rings};
pub use warnings::{Warning, WarningKind};
