//! The one check of a call's arguments, for every interface and device.
//!
//! Calls go to the error paths by value: one whose address is taken leaves its registers on every path.

use oxccl_gpu::Scale;
use oxccl_gpu::driver::{Device, Stream};
use oxccl_plan::{Call, Collective, DataType, MAX_COUNT, Norm, Path, Selector, Shape};

use crate::exec::Request;
pub use crate::memory::Span;
use crate::{Error, Result};

/// A checked and planned collective.
#[derive(Clone, Copy)]
pub struct Planned {
    pub call: Call,
    /// Its path when it is made alone, unless it takes GIN or the copy engines.
    pub usual_path: Path,
    pub input: Span,
    pub output: Span,
    pub scale: Scale,
    pub stream: Option<Stream>,
    pub may_use_copy_engines: bool,
    /// The cap that its options put on a group's blocks.
    pub most_blocks: usize,
}

impl Planned {
    /// What an executor does for it. A fused call's norm is done apart, and so is the data of a call for experts.
    #[inline]
    pub fn carried(&self) -> Call {
        match self.call {
            Call { collective: Collective::AllReduceRmsNorm, data_type, .. } => {
                Call::new(Collective::AllReduce, self.input.bytes / data_type.size(), data_type)
            }
            Call { collective: Collective::Barrier, data_type, .. } => Call::new(Collective::Barrier, 0, data_type),
            call => call,
        }
    }
}

/// A checked send or receive.
#[derive(Clone, Copy)]
pub struct Transfer {
    pub call: Call,
    pub buffer: Span,
    pub stream: Option<Stream>,
    /// The peer's number on this host, if it is here.
    pub local_peer: Option<usize>,
}

impl Transfer {
    #[inline]
    pub fn is_send(&self) -> bool {
        self.call.collective == Collective::Send
    }
}

/// The norm of a checked call, which follows its allreduce.
#[derive(Clone, Copy)]
pub struct Epilogue {
    pub norm: Norm,
    pub stream: Option<Stream>,
}

/// One communicator's checked collectives, sends and receives in a group.
#[derive(Default)]
pub struct Calls {
    pub collectives: Vec<Planned>,
    /// The transfers of each all-to-all-v in turn: a send and a receive for every rank.
    pub exchanges: Vec<Transfer>,
    pub transfers: Vec<Transfer>,
    /// The norm of each fused allreduce in turn.
    pub norms: Vec<Epilogue>,
}

/// What a rank's calls on one kind of memory are checked against.
pub struct Checker<'a> {
    pub rank: usize,
    pub ranks: usize,
    pub selector: &'a Selector,
    pub gpu: Option<&'a dyn Device>,
    pub mixes_fp8: bool,
}

impl Checker<'_> {
    #[inline(always)]
    pub fn collective(&self, request: &Request) -> Result<Planned> {
        let Request { call, scale, stream, .. } = *request;
        let [input, output] = self.buffers(request, self.buffer_bytes(&call)?)?;
        let usual_path = self.selector.usual_path(&call);
        Ok(Planned {
            call,
            usual_path,
            input,
            output,
            scale,
            stream,
            may_use_copy_engines: true,
            most_blocks: usize::MAX,
        })
    }

    /// Checks a collective without its buffers, and gives the bytes of its input and its output.
    #[inline(always)]
    pub fn buffer_bytes(&self, call: &Call) -> Result<[usize; 2]> {
        self.shape(call, "root")?;
        if self.mixes_fp8 && call.collective.reduces() && matches!(call.data_type, DataType::F8E4M3 | DataType::F8E5M2)
        {
            return Err(refusal(call, format_args!("fp8 is FNUZ on some ranks' GPUs and OCP on others")));
        }
        let [read, written] = Shape::of(call.collective).segments(self.rank, call.root, self.ranks);
        Ok([read * call.segment_bytes(), written * call.segment_bytes()])
    }

    /// Checks a collective's scalar, and its input and output, which have those bytes.
    #[inline(always)]
    pub fn buffers(&self, request: &Request, [read, written]: [usize; 2]) -> Result<[Span; 2]> {
        let Request { call, scale, .. } = *request;
        let input = self.buffer(&call, "sendbuff", request.input.addr(), read)?;
        let output = self.buffer(&call, "recvbuff", request.output.addr(), written)?;
        if let Scale::At(address) = scale {
            self.buffer(&call, "scalar", address as usize, call.data_type.size())?;
        }
        Ok([input, output])
    }

    #[inline(always)]
    pub fn transfer(&self, request: &Request) -> Result<Transfer> {
        let Request { call, stream, .. } = *request;
        self.shape(&call, "peer")?;
        let (name, address) = if call.collective == Collective::Send {
            ("sendbuff", request.input.addr())
        } else {
            ("recvbuff", request.output.addr())
        };
        let layout = self.selector.cluster().layout();
        let local_peer = match self.selector.single_host() {
            Some(_) => Some(call.root),
            None => (layout.host_of(call.root) == layout.host_of(self.rank)).then(|| layout.local_rank(call.root)),
        };
        Ok(Transfer { call, buffer: self.buffer(&call, name, address, call.segment_bytes())?, stream, local_peer })
    }

    #[inline(always)]
    pub fn shape(&self, call: &Call, root_name: &str) -> Result<()> {
        if call.root >= self.ranks {
            // A negative number from C reads as itself.
            let (root, last) = (call.root as isize, self.ranks - 1);
            return Err(refusal(call, format_args!("{root_name} is {root}, but the ranks are 0 to {last}")));
        }
        if call.count > MAX_COUNT {
            let count = call.count;
            return Err(refusal(call, format_args!("count is {count}, above the limit of {MAX_COUNT}")));
        }
        Ok(())
    }

    #[inline(always)]
    pub fn buffer(&self, call: &Call, name: &str, address: usize, bytes: usize) -> Result<Span> {
        if bytes == 0 {
            return Ok(Span::default());
        }
        let is_plausible =
            address != 0 && address & (call.data_type.size() - 1) == 0 && address.checked_add(bytes).is_some();
        if is_plausible && self.gpu.is_none_or(|gpu| gpu.can_access(address as u64) && reaches_end(gpu, address, bytes))
        {
            return Ok(Span { address, bytes });
        }
        Err(refuse_buffer(self.gpu, *call, name, address, bytes))
    }
}

/// For memory that is to be registered as `what`.
pub fn check_range(what: &str, address: *mut u8, bytes: usize) -> Result<Span> {
    if address.is_null() || bytes == 0 || address.addr().checked_add(bytes).is_none() {
        return Err(Error::argument(format!("{what} cannot be {bytes} bytes at {address:p}")));
    }
    Ok(Span { address: address.addr(), bytes })
}

#[cold]
fn refuse_buffer(gpu: Option<&dyn Device>, call: Call, name: &str, address: usize, bytes: usize) -> Error {
    let flaw = match gpu {
        _ if address == 0 => return refusal(&call, format_args!("{name} is null")),
        _ if !address.is_multiple_of(call.data_type.size()) => format!("is not aligned for {}", call.data_type),
        Some(gpu) if !gpu.can_access(address as u64) => {
            format!("is not memory that GPU {} can reach: use device, pinned or managed memory", gpu.info().ordinal)
        }
        _ => format!("does not hold the {bytes} bytes that a count of {} needs", call.count),
    };
    refusal(&call, format_args!("{name} ({address:#x}) {flaw}"))
}

/// Asking the driver twice would be felt in a small call, and a small overrun seldom leaves mapped memory.
#[inline]
fn reaches_end(gpu: &dyn Device, address: usize, bytes: usize) -> bool {
    bytes <= 1 << 20 || gpu.can_access((address + bytes - 1) as u64)
}

/// The error for a call with this flaw in its arguments.
#[inline(always)]
pub fn refusal(call: &Call, flaw: std::fmt::Arguments<'_>) -> Error {
    #[cold]
    fn explain(call: Call, flaw: std::fmt::Arguments<'_>) -> Error {
        Error::argument(format!("{}: {flaw}", call.name()))
    }
    explain(*call, flaw)
}
