//! `ncclDataType_t` and `ncclRedOp_t`, and the operators that a program makes.

use std::ffi::c_int;

use oxccl_core::raw::{DataType, Op, Scale};

use crate::comm::Comm;
use crate::error::{Error, Result};
use crate::handle::Handle;
use crate::pointer::{In, Out};

const BUILT_IN: [Op; 5] = [Op::Sum, Op::Prod, Op::Max, Op::Min, Op::Avg];

const SCALAR_ON_DEVICE: c_int = 0;
const SCALAR_BY_VALUE: c_int = 1;

/// This rank's factor in a pre-multiplied sum.
#[derive(Clone, Copy)]
pub struct Scalar {
    data_type: DataType,
    scale: Scale,
}

#[inline(always)]
pub fn data_type(number: c_int) -> Result<DataType> {
    DataType::ALL.get(number as usize).copied().ok_or_else(|| Error::range("datatype", number, "an ncclDataType_t"))
}

#[inline(always)]
pub fn built_in(op: c_int) -> Option<Op> {
    BUILT_IN.get(op as usize).copied()
}

/// The factor of an operator that is not built in.
pub fn scale_of(comm: &Comm, op: c_int, data_type: DataType) -> Result<Scale> {
    let scalar = comm.scalars.get(handle_of(op))?;
    if scalar.data_type != data_type {
        return Err(Error::argument(format!("op was made for {}, but datatype is {data_type}", scalar.data_type)));
    }
    Ok(scalar.scale)
}

fn handle_of(op: c_int) -> Handle {
    Handle(op as u32 as usize)
}

export! {
    fn ncclRedOpCreatePreMulSum(op: Out<c_int>, scalar: In<u8>, kind: c_int, residence: c_int, comm: Handle) {
        let (comm, data_type) = (Comm::find(comm)?, data_type(kind)?);
        let scale = match residence {
            SCALAR_ON_DEVICE if scalar.is_null() => return Err(Error::null("scalar")),
            SCALAR_ON_DEVICE => Scale::At(scalar.address() as u64),
            SCALAR_BY_VALUE => {
                let mut bytes = [0; 8];
                bytes[..data_type.size()].copy_from_slice(scalar.slice("scalar", data_type.size())?);
                Scale::Value(u64::from_le_bytes(bytes))
            }
            _ => return Err(Error::range("residence", residence, "an ncclScalarResidence_t")),
        };
        let handle = comm.scalars.insert(Scalar { data_type, scale });
        op.set("op", handle.0 as c_int).inspect_err(|_| drop(comm.scalars.remove(handle)))
    }

    fn ncclRedOpDestroy(op: c_int, comm: Handle) {
        if let Some(op) = built_in(op) {
            return Err(Error::argument(format!("op is the built-in {op}, which cannot be destroyed")));
        }
        Comm::find(comm)?.scalars.remove(handle_of(op)).map(drop)
    }
}
