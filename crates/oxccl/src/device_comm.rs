//! Users' own kernels, which communicate through `nccl_device.h`.

use std::sync::Arc;

use bytemuck::{NoUninit, Pod, Zeroable};
use oxccl_core::raw::device_abi::user_program_with_queues;
use oxccl_core::raw::driver::{Kernel, Launch};
use oxccl_core::raw::{self, DevComm};

use crate::buffer::Loans;
use crate::modes::stream_for;
use crate::{Communicator, DeviceRequirements, DeviceWindow, Error, OnStream, Result};

/// The barriers, signals and queues of this rank's kernels, from [`Communicator::device_comm`].
///
/// ```no_run
/// # fn run(comm: &oxccl::Communicator, stream: &oxccl::cudarc::driver::CudaStream) -> oxccl::Result<()> {
/// const SOURCE: &str = r#"
///     #include <nccl_device.h>
///     extern "C" __global__ void meet(ncclDevComm comm) {
///       ncclLsaBarrierSession<ncclCoopCta> barrier(ncclCoopCta(), comm, ncclTeamTagLsa(), blockIdx.x);
///       barrier.sync(ncclCoopCta(), cuda::memory_order_acq_rel);
///     }"#;
/// let kernel = comm.compile(SOURCE, "meet")?;
/// let mut wanted = oxccl::DeviceRequirements::default();
/// wanted.lsa_barriers = 4;
/// let device_comm = comm.device_comm(&wanted)?;
/// // SAFETY: the argument is the kernel's, and the stream is drained before `device_comm` is dropped.
/// unsafe { comm.on(stream).launch(&kernel, 4, 256, &device_comm.handle()) }?;
/// stream.synchronize().expect("the kernel runs");
/// comm.check()
/// # }
/// ```
#[derive(Debug)]
pub struct DeviceComm {
    comm: Communicator,
    handle: DevComm,
}

/// An `ncclDevComm`, for a kernel's argument.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(transparent)]
pub struct DeviceCommHandle(DevComm);

/// An `ncclWindow_t`, for a kernel's argument.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(transparent)]
pub struct WindowHandle(u64);

/// A kernel that is loaded on one GPU, from [`Communicator::compile`]. It stays loaded.
#[derive(Clone, Copy, Debug)]
pub struct DeviceKernel {
    kernel: Kernel,
    device: crate::Device,
}

impl DeviceComm {
    /// Valid until this is dropped.
    pub fn handle(&self) -> DeviceCommHandle {
        DeviceCommHandle(self.handle)
    }
}

impl Drop for DeviceComm {
    fn drop(&mut self) {
        raw::destroy_device_comm(&self.comm, &self.handle).expect("it is live until now");
    }
}

impl<T> DeviceWindow<T> {
    /// Valid until the window is dropped.
    pub fn handle(&self, comm: &Communicator) -> Result<WindowHandle> {
        Ok(WindowHandle(raw::window_addresses(comm, self.id_in(comm)?)?.handle))
    }
}

impl Communicator {
    /// With all ranks, which must ask for the same.
    pub fn device_comm(&self, wanted: &DeviceRequirements) -> Result<DeviceComm> {
        Ok(DeviceComm { handle: raw::create_device_comm(self, wanted, &[])?.0, comm: self.clone() })
    }

    /// Compiles `source`, or takes it from the cache, and loads its `extern "C"` kernel `name` on this rank's GPU. It
    /// may include `nccl_device.h`, and no toolkit header. Loading may wait for running kernels.
    pub fn compile(&self, source: &str, name: &str) -> Result<DeviceKernel> {
        let program = user_program_with_queues(source, raw::reach_of(self).has_kernel_queues);
        let kernels = raw::logged(|| self.gpu()?.load(&program, &[name]).map_err(Error::of))?;
        Ok(DeviceKernel { kernel: kernels[0], device: self.device() })
    }

    fn gpu(&self) -> Result<&Arc<dyn raw::driver::Device>> {
        raw::gpu_of(self).ok_or_else(|| Error::usage("there is no device API: the communicator is on the CPU"))
    }
}

impl OnStream<'_> {
    /// Enqueues `blocks` blocks of `threads` threads of a kernel that has one parameter.
    ///
    /// # Safety
    /// `argument` must have that parameter's layout, the kernel must be sound, and all that it uses must outlive it.
    pub unsafe fn launch(
        &self,
        kernel: &DeviceKernel,
        blocks: u32,
        threads: u32,
        argument: &impl NoUninit,
    ) -> Result<()> {
        self.comm.check()?;
        if kernel.device != self.comm.device() {
            return Err(Error::argument(format!(
                "the kernel is loaded on {:?}, but the communicator is on {:?}",
                kernel.device,
                self.comm.device()
            )));
        }
        let stream = stream_for(self.comm, &Loans::new(Some(self.stream)))?.unwrap_or_default();
        let (blocks, threads, argument) = (blocks as usize, threads as usize, bytemuck::bytes_of(argument));
        let launch =
            Launch { kernel: kernel.kernel, blocks, threads, argument, stream, overlaps: false, padding_bytes: 0 };
        // SAFETY: the caller vouches for the kernel and its argument.
        unsafe { self.comm.gpu()?.launch(&launch) }.map_err(Error::of)
    }
}
