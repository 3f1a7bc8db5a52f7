//! Collective communication on GPUs and CPUs.
//!
//! ```
//! use oxccl::{Collectives, Communicator, Op};
//!
//! let comm = Communicator::from_env()?;
//! let mut grads = vec![1.0f32; 1 << 20];
//! comm.all_reduce_in_place(&mut grads, Op::Sum)?;
//! assert_eq!(grads[0], comm.size() as f32);
//! # Ok::<(), oxccl::Error>(())
//! ```
//!
//! The calls are the methods of [`Collectives`]. They take slices, or cudarc's buffers on a GPU, in four ways:
//!
//! | Through | The call |
//! |---|---|
//! | a [`Communicator`] | returns when it is complete |
//! | [`Communicator::on`] | is enqueued in a CUDA stream |
//! | [`Communicator::start`] | runs on a background thread that owns the buffers meanwhile |
//! | [`group()`] | makes progress together with the others of its group |
//!
//! Any other GPU memory and stream, such as HIP's, come in as a [`RawDeviceSlice`] and a [`RawStream`].
//!
//! Each way takes [`CallOptions`] too. Large calls skip staging on a [`Window`], a [`DeviceWindow`] or a
//! [`DeviceBuffer`]. An [`ExpertBuffer`] takes tokens to the experts of a mixture and back.
//!
//! - **Results are exact.** Within a host, reductions fold in rank order, 8- and 16-bit floats in f32, and round once.
//!   An element's bits depend on neither the message's size nor the device. Across hosts, they also depend on
//!   which ranks share a host.
//! - **Every wait can end.** Calls that differ between ranks, and ranks that die or leave, give an [`Error`] that names
//!   them. The communicator has then failed for good; [`Communicator::shrink`] makes a new one of the survivors.

mod allocation;
mod background;
mod buffer;
mod collectives;
mod communicator;
mod device_comm;
mod element;
mod experts;
mod foreign;
mod group;
mod modes;
mod one_sided;
mod reduction;
mod registered;
mod window;

pub use background::Pending;
pub use buffer::{Buffer, BufferMut};
pub use collectives::Collectives;
pub use communicator::Communicator;
pub use cudarc;
pub use device_comm::{DeviceComm, DeviceCommHandle, DeviceKernel, WindowHandle};
pub use element::Element;
pub use experts::{Combine, Dispatch, ExpertBuffer, ExpertCall};
pub use float8::{F8E4M3, F8E5M2};
pub use foreign::{OnRawStream, RawDeviceSlice, RawStream};
pub use group::{Group, InGroup, group, simulate};
pub use half::{bf16, f16};
pub use modes::{OnStream, WithOptions};
#[doc(inline)]
pub use oxccl_core::raw::{ExpertLayout, experts::ExpertShape};
#[doc(inline)]
pub use oxccl_core::{
    CallOptions, Config, Device, DeviceRequirements, Error, ErrorKind, GinType, MemoryUse, Result, UniqueId,
    set_encryption, settings,
};
pub use reduction::{Op, Reduction, ScaledSum, ScaledSumAt};
pub use registered::DeviceBuffer;
pub use window::{DeviceWindow, Window};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/guides/rust.md")]
struct Guide;
