//! What RCCL exports beside its header, and its clients bind all the same. None has a `p` twin.

use std::ffi::{CStr, c_char, c_int};

use oxccl_core::raw::{self, Call, Collective};

use crate::boundary::guarded;
use crate::comm::{COMMS, Comm};
use crate::error::{Code, Error, Result};
use crate::handle::Handle;
use crate::operator;
use crate::pointer::Out;

/// The selector's names, which these calls give by their places here.
const ALGORITHMS: [&CStr; 7] = [c"one-shot", c"two-shot", c"ring", c"tree", c"halving-doubling", c"direct", c"gin"];
const PROTOCOLS: [&CStr; 3] = [c"packets", c"staged", c"other"];

/// In the order of `ncclFunc_t`.
const COLLECTIVES: [Collective; 5] = [
    Collective::Broadcast,
    Collective::Reduce,
    Collective::AllGather,
    Collective::ReduceScatter,
    Collective::AllReduce,
];
const ALL_TO_ALL: c_int = 8;

/// Gives the algorithm, the protocol and the channels of a call.
fn describe(
    comm: Handle,
    function: c_int,
    count: usize,
    kind: c_int,
    [algorithm, protocol, channels]: [Out<c_int>; 3],
) -> Result<()> {
    let collective =
        COLLECTIVES.get(function as usize).copied().or((function == ALL_TO_ALL).then_some(Collective::AllToAll));
    let collective = collective.ok_or_else(|| Error::range("coll", function, "0 to 4, or 8"))?;
    if count >> 38 != 0 {
        return Err(Error::argument(format!("count is {count}, but must be below 2^38")));
    }
    let call = Call::new(collective, count, operator::data_type(kind)?);
    let estimate = raw::selector_of(Comm::find(comm)?.idle_core()?).predict(&call);
    let number = |names: &[&CStr], name: &str| {
        names.iter().position(|known| known.to_bytes() == name.as_bytes()).unwrap_or(names.len() - 1) as c_int
    };
    algorithm.set("algo", number(&ALGORITHMS, &estimate.algorithm))?;
    protocol.set("protocol", number(&PROTOCOLS, &estimate.protocol))?;
    channels.set("maxChannels", estimate.channels as c_int)
}

fn name_in(names: &[&CStr], number: c_int, out: Out<*const c_char>) -> Result<()> {
    let name =
        names.get(number as usize).ok_or_else(|| Error::range("the number", number, "one from rcclGetAlgoInfo"))?;
    out.set("name", name.as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn rcclGetAlgoInfo(
    comm: Handle,
    function: c_int,
    count: usize,
    kind: c_int,
    _has_collnet: c_int,
    _has_nvls: c_int,
    _pipelined_calls: c_int,
    algorithm: Out<c_int>,
    protocol: Out<c_int>,
    channels: Out<c_int>,
) -> Code {
    guarded("rcclGetAlgoInfo", || describe(comm, function, count, kind, [algorithm, protocol, channels]))
}

#[unsafe(no_mangle)]
extern "C" fn rcclGetCollImplInfo(
    comm: Handle,
    function: c_int,
    count: usize,
    kind: c_int,
    _op: c_int,
    _input: usize,
    _output: usize,
    _is_captured: c_int,
    algorithm: Out<c_int>,
    protocol: Out<c_int>,
    channels: Out<c_int>,
) -> Code {
    guarded("rcclGetCollImplInfo", || describe(comm, function, count, kind, [algorithm, protocol, channels]))
}

#[unsafe(no_mangle)]
extern "C" fn rcclGetAlgoName(algorithm: c_int, name: Out<*const c_char>) -> Code {
    guarded("rcclGetAlgoName", || name_in(&ALGORITHMS, algorithm, name))
}

#[unsafe(no_mangle)]
extern "C" fn rcclGetProtocolName(protocol: c_int, name: Out<*const c_char>) -> Code {
    guarded("rcclGetProtocolName", || name_in(&PROTOCOLS, protocol, name))
}

/// `ncclCommDump(ncclComm_t, std::unordered_map<std::string, std::string>&)`, which PyTorch for ROCm links to. As in
/// RCCL, the state goes to the log and the map stays as it is.
#[unsafe(export_name = "_Z12ncclCommDumpP8ncclCommRSt13unordered_mapINSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEES7_St4hashIS7_ESt8equal_toIS7_ESaISt4pairIKS7_S7_EEE")]
extern "C" fn dump(comm: Handle) -> Code {
    guarded("ncclCommDump", || {
        let comm = COMMS.get(comm)?;
        let core = comm.core()?;
        let state = match core.check() {
            Err(error) => format!("has failed: {error}"),
            Ok(()) => "has not failed; `oxccl status` shows what each rank waits for".into(),
        };
        raw::logged(|| tracing::warn!("the communicator of rank {} of {} {state}", core.rank(), core.size()));
        Ok(())
    })
}
