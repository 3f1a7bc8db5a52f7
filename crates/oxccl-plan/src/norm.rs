//! What follows a fused allreduce: a bias, or a residual add and an RMSNorm with the order of their arithmetic.

use crate::experts::SCALE_GROUP;
use crate::{Call, Collective, DataType, MAX_WORLD, Op};

/// One rank's norm of `tokens` rows of `hidden` elements. With every operation in f32:
///
/// ```text
/// new_residual = round(sum + residual)
/// output       = round(new_residual * (1 / sqrt(squares / hidden + epsilon)) * weight)
/// ```
///
/// `squares` is added up in one order on every device. A row's 16-byte pieces are dealt out in turn to
/// [`Self::LANES`] lanes, and the lanes to [`Self::GROUPS`] groups. A lane adds the squares of its elements, a group
/// adds its lanes, and the total adds the groups, each from first to last.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Norm {
    /// Where the allreduce has left its result: one of the two outputs.
    pub sum: usize,
    pub residual: usize,
    pub weight: usize,
    pub output: usize,
    pub new_residual: usize,
    pub tokens: usize,
    pub hidden: usize,
    pub epsilon: f32,
    pub data_type: DataType,
    pub fp8: Option<Fp8Output>,
}

/// Where a norm's rounded output also goes as FP8, with an `f32` scale for each 128 channels.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Fp8Output {
    pub values: usize,
    pub scales: usize,
    /// Zero for a row of scales for each token. Otherwise they are column-major, with this many in a column.
    pub column_len: usize,
}

impl Norm {
    /// The partial sums of the first level.
    pub const LANES: usize = 512;
    /// The partial sums of the second level.
    pub const GROUPS: usize = 32;
    /// The longest row: a fingerprint carries its length in place of a root.
    pub const MAX_HIDDEN: usize = MAX_WORLD;

    /// Bytes in one token.
    pub const fn row_bytes(&self) -> usize {
        self.hidden * self.data_type.size()
    }

    /// How many scales its FP8 output has room for.
    pub const fn scales(&self) -> usize {
        let column_len = match self.fp8 {
            Some(Fp8Output { column_len: len @ 1.., .. }) => len,
            _ => self.tokens,
        };
        column_len * (self.hidden / SCALE_GROUP)
    }

    /// What all ranks must agree on. The engines run it as an allreduce.
    pub const fn call(&self) -> Call {
        let call = Call::new(Collective::AllReduceRmsNorm, self.tokens * self.hidden, self.data_type);
        Call { root: self.hidden - 1, ..call }
    }
}

/// What is folded into one rank's result of an allreduce, after that has been rounded.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Bias {
    pub output: usize,
    pub bias: usize,
    pub bytes: usize,
    pub data_type: DataType,
    /// Neither an average nor a scaled sum.
    pub op: Op,
}
