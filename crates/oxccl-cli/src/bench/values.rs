//! The data that ranks send, and the results that it must give.
//!
//! Floats are small whole numbers, so that every order of reduction gives the same bits in every type, and the check
//! suits any library.

use oxccl::{F8E4M3, F8E5M2, bf16, f16};
use oxccl_core::raw::{DataType, Op};

use super::case::{Case, Piece};

/// A piece repeats after this many elements, so that it is made and checked at the speed of a copy. It is a prime, so
/// that data misplaced by a whole number of chunks still shows.
pub const PERIOD: usize = 1021;

/// The data of one checked call.
pub struct Values {
    pub case: Case,
    /// Differs from call to call, so that stale data shows.
    pub salt: u64,
}

/// How a floating-point type is written and read.
struct Float {
    significant_bits: u32,
    encode: fn(f64) -> u64,
    decode: fn(u64) -> f64,
}

impl Float {
    fn of(data_type: DataType) -> Option<Self> {
        macro_rules! narrow {
            ($type:ty, $bits:literal) => {
                Self {
                    significant_bits: $bits,
                    encode: |value| <$type>::from_f32(value as f32).to_bits().into(),
                    decode: |bits| <$type>::from_bits(bits as _).to_f32().into(),
                }
            };
        }
        Some(match data_type {
            DataType::F8E5M2 => narrow!(F8E5M2, 3),
            DataType::F8E4M3 => narrow!(F8E4M3, 4),
            DataType::Bf16 => narrow!(bf16, 8),
            DataType::F16 => narrow!(f16, 11),
            DataType::F32 => Self {
                significant_bits: 24,
                encode: |value| (value as f32).to_bits().into(),
                decode: |bits| f32::from_bits(bits as u32).into(),
            },
            DataType::F64 => Self { significant_bits: 53, encode: f64::to_bits, decode: f64::from_bits },
            _ => return None,
        })
    }
}

impl Values {
    /// The bytes of a piece's first period.
    pub fn period(&self, piece: &Piece) -> Vec<u8> {
        let (size, float) = (self.case.data_type.size(), self.float());
        let senders = piece.sender.map_or(0..self.case.ranks, |sender| sender..sender + 1);
        let divisor = if piece.sender.is_none() && self.case.op == Op::Avg { self.case.ranks } else { 1 };
        let element = |index: usize| {
            let key = mix(mix(self.salt) ^ (piece.receiver.map_or(0, |rank| rank + 1) * PERIOD + index) as u64);
            match &float {
                Some(float) => {
                    let inputs = senders.clone().map(|sender| self.whole_float(float, key, sender));
                    (float.encode)(inputs.reduce(|a, b| self.combine_floats(a, b)).unwrap_or(0.0) / divisor as f64)
                }
                None => {
                    let inputs = senders.clone().map(|sender| self.integer(key, sender));
                    (inputs.reduce(|a, b| self.combine_integers(a, b)).unwrap_or(0) / divisor as i128) as u64
                }
            }
        };
        (0..piece.count.min(PERIOD)).flat_map(|index| element(index).to_le_bytes().into_iter().take(size)).collect()
    }

    /// Whether an element is as close as a library gets that multiplies by a rounded `1 / ranks` to average.
    pub fn is_near_average(&self, found: &[u8], expected: &[u8]) -> bool {
        let Some(float) = self.float().filter(|_| self.case.op == Op::Avg) else { return false };
        let [found, expected] = [found, expected].map(|bytes| (float.decode)(bits(bytes)));
        let roundings = (self.case.ranks + 2) as f64;
        (found - expected).abs() <= expected * (roundings / (1u64 << float.significant_bits) as f64).min(0.5)
    }

    pub fn show(&self, element: &[u8]) -> String {
        match self.float() {
            Some(float) => (float.decode)(bits(element)).to_string(),
            None if self.case.kind.collective().reduces() => self.wrap(bits(element).into()).to_string(),
            None => format!("{:#x}", bits(element)),
        }
    }

    /// What is only copied is any bits, whatever its type.
    fn float(&self) -> Option<Float> {
        Float::of(self.case.data_type).filter(|_| self.case.kind.collective().reduces())
    }

    fn whole_float(&self, float: &Float, key: u64, sender: usize) -> f64 {
        let (ranks, largest) = (self.case.ranks as u64, 1 << float.significant_bits);
        let random = mix(key.wrapping_add(sender as u64));
        // Where a type is too narrow for all ranks to count in one element, they take turns.
        let turn = (key % ranks + sender as u64) % ranks;
        let magnitude = match self.case.op {
            Op::Prod if turn < 3 => 1 + random % 2,
            Op::Prod => 1,
            Op::Max | Op::Min => 1 + random % largest,
            _ if turn < largest => 1 + random % (largest / ranks).max(1),
            _ => return 0.0,
        };
        // Without cancellation, the error of another library's average is relative to the result.
        if random >> 63 == 1 && self.case.op != Op::Avg { -(magnitude as f64) } else { magnitude as f64 }
    }

    fn combine_floats(&self, a: f64, b: f64) -> f64 {
        match self.case.op {
            Op::Prod => a * b,
            Op::Max => a.max(b),
            Op::Min => a.min(b),
            _ => a + b,
        }
    }

    /// Factors are odd, or a long product would always wrap to zero.
    fn integer(&self, key: u64, sender: usize) -> i128 {
        self.wrap((mix(key.wrapping_add(sender as u64)) | u64::from(self.case.op == Op::Prod)).into())
    }

    fn combine_integers(&self, a: i128, b: i128) -> i128 {
        match self.case.op {
            Op::Prod => self.wrap(a.wrapping_mul(b)),
            Op::Max => a.max(b),
            Op::Min => a.min(b),
            _ => self.wrap(a + b),
        }
    }

    fn wrap(&self, value: i128) -> i128 {
        let spare = 128 - 8 * self.case.data_type.size();
        let is_signed = matches!(self.case.data_type, DataType::I8 | DataType::I32 | DataType::I64);
        if is_signed { value << spare >> spare } else { ((value as u128) << spare >> spare) as i128 }
    }
}

fn bits(element: &[u8]) -> u64 {
    element.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte))
}

/// SplitMix64.
pub fn mix(seed: u64) -> u64 {
    let mut bits = seed.wrapping_add(0x9e37_79b9_7f4a_7c15);
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

#[cfg(test)]
mod tests {
    use super::super::case::Kind;
    use super::*;

    #[test]
    fn only_an_average_may_be_off_by_rounding() {
        let is_near = |op, found: f32| {
            let case = Case { op, ..Case::new(Kind::AllReduce, 0, 3) };
            Values { case, salt: 0 }.is_near_average(&found.to_le_bytes(), &7f32.to_le_bytes())
        };
        assert!(is_near(Op::Avg, 7f32.next_up()));
        assert!(!is_near(Op::Avg, 7.001) && !is_near(Op::Avg, f32::NAN) && !is_near(Op::Sum, 7f32.next_up()));
    }
}
