//! Puts into a peer's window, and the signals that announce them.

use std::ffi::{c_int, c_uint};

use oxccl_core::raw::{OneSided, Payload, SIGNALS};

use crate::collectives::{batched, stream_of};
use crate::error::{Error, Result};
use crate::handle::Handle;
use crate::operator;
use crate::pointer::In;

/// `ncclWaitSignalDesc_t`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Expected {
    count: c_int,
    peer: c_int,
    signal: c_int,
    context: c_int,
}

fn checked_signal(signal: c_int, context: c_int) -> Result<usize> {
    if context != 0 {
        return Err(Error::range("ctx", context, 0));
    }
    let checked = Some(signal as usize).filter(|&signal| signal < SIGNALS);
    checked.ok_or_else(|| Error::range("sigIdx", signal, format_args!("0 to {}", SIGNALS - 1)))
}

fn put(payload: Option<Payload>, peer: c_int, signal: c_int, context: c_int, flags: c_uint) -> Result<OneSided> {
    if flags != 0 {
        return Err(Error::range("flags", flags, 0));
    }
    Ok(OneSided::Put { payload, peer: peer as usize, signal: checked_signal(signal, context)? })
}

export! {
    fn ncclPutSignal(
        input: *const u8, count: usize, kind: c_int, peer: c_int, window: Handle, offset: usize,
        signal: c_int, context: c_int, flags: c_uint, comm: Handle, stream: usize,
    ) {
        batched(comm, |comm, core, batch| {
            let (data_type, window) = (operator::data_type(kind)?, comm.windows.get(window)?.id);
            let call = put(Some(Payload { input, count, data_type, window, offset }), peer, signal, context, flags)?;
            Ok(batch.push_one_sided(core, call, stream_of(core, stream))?)
        })
    }

    fn ncclSignal(peer: c_int, signal: c_int, context: c_int, flags: c_uint, comm: Handle, stream: usize) {
        batched(comm, |_, core, batch| {
            Ok(batch.push_one_sided(core, put(None, peer, signal, context, flags)?, stream_of(core, stream))?)
        })
    }

    fn ncclWaitSignal(len: c_int, expected: In<Expected>, comm: Handle, stream: usize) {
        batched(comm, |_, core, batch| {
            let len = usize::try_from(len).map_err(|_| Error::range("nDesc", len, "at least 0"))?;
            expected.slice("signalDescs", len)?.iter().try_for_each(|&Expected { count, peer, signal, context }| {
                let count = u32::try_from(count).map_err(|_| Error::range("opCnt", count, "at least 0"))?;
                let call = OneSided::Wait { count, peer: peer as usize, signal: checked_signal(signal, context)? };
                Ok(batch.push_one_sided(core, call, stream_of(core, stream))?)
            })
        })
    }
}
