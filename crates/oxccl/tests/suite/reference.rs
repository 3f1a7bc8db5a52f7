//! What a reduction must give, an element at a time, written apart from the engines.

use std::ops::{Add, Div, Mul};
use std::sync::{LazyLock, OnceLock};

use oxccl::{bf16, f16};
use oxccl_core::raw::{DataType, Op};

/// Whether fp8 has an exponent bias that is one more, no infinity, and its one NaN in place of -0.
pub static IS_FNUZ: OnceLock<bool> = OnceLock::new();

pub fn is_fnuz(data_type: DataType) -> bool {
    matches!(data_type, DataType::F8E4M3 | DataType::F8E5M2) && IS_FNUZ.get() == Some(&true)
}

/// Each rank's host, numbered by their lowest ranks; empty if there is one.
pub static HOSTS: OnceLock<&[usize]> = OnceLock::new();

/// Folds each host's values in rank order, and then the hosts' results, sixteen at a time. `carry` rounds a partial
/// result to the type that travels.
fn by_host<F: Copy>(values: impl Iterator<Item = F> + Clone, step: fn(F, F) -> F, carry: &dyn Fn(F) -> F) -> Option<F> {
    let Some(hosts @ [_, ..]) = HOSTS.get() else { return values.reduce(step) };
    let of_host = |host| values.clone().zip(*hosts).filter(|pair| *pair.1 == host).map(|pair| pair.0).reduce(step);
    let mut level: Vec<_> = (0..).map_while(of_host).collect();
    while level.len() > 1 {
        level = level.chunks(16).filter_map(|node| node.iter().copied().map(carry).reduce(step)).collect();
    }
    level.pop()
}

/// The bits of each rank's element in, with each rank's scalar; the bits of the result out.
pub fn reduce(data_type: DataType, op: Op, inputs: &[u64], scales: &[u64]) -> u64 {
    let bits = 8 * data_type.size() as u32;
    let nan = if is_fnuz(data_type) { 0x80 } else { u64::MAX >> (65 - bits) };
    match data_type {
        DataType::F64 => Some(fold(op, inputs, scales, f64::from_bits, &|sum| sum))
            .filter(|sum| !sum.is_nan())
            .map_or(nan, f64::to_bits),
        _ if is_float(data_type) => {
            let travels_narrow = data_type == DataType::Bf16 && op != Op::ScaledSum;
            let carry = |sum: f32| if travels_narrow { bf16::from_f32(sum).to_f32() } else { sum };
            let result = fold(op, inputs, scales, |bits| widen(data_type, bits), &carry);
            if result.is_nan() { nan } else { narrow(data_type, result) }
        }
        _ => {
            let is_signed = matches!(data_type, DataType::I8 | DataType::I32 | DataType::I64);
            let wrap =
                |value: i128| if is_signed { value << (128 - bits) >> (128 - bits) } else { value & ((1 << bits) - 1) };
            let values = inputs.iter().map(|&bits| wrap(bits.into()));
            let result = match op {
                Op::Sum => values.sum(),
                Op::Avg => wrap(values.sum()) / inputs.len() as i128,
                Op::Prod => values.fold(1, i128::wrapping_mul),
                Op::Max => values.max().unwrap(),
                Op::Min => values.min().unwrap(),
                Op::ScaledSum => values.zip(scales).map(|(value, &scale)| wrap(value.wrapping_mul(scale.into()))).sum(),
            };
            result as u64 & (u64::MAX >> (64 - bits))
        }
    }
}

pub fn is_float(data_type: DataType) -> bool {
    data_type as u8 >= DataType::F16 as u8
}

/// The bits of the nearest value of a float type.
pub fn narrow(data_type: DataType, value: f32) -> u64 {
    match data_type {
        DataType::F64 => f64::from(value).to_bits(),
        DataType::F32 => value.to_bits().into(),
        DataType::F16 => f16::from_f32(value).to_bits().into(),
        DataType::Bf16 => bf16::from_f32(value).to_bits().into(),
        _ => {
            let finite = finite_fp8(data_type);
            let above = finite.partition_point(|&candidate| candidate < value.abs()).clamp(1, finite.len() - 1);
            let middle = (finite[above - 1] + finite[above]) / 2.0;
            let rounds_up = value.abs() > middle || (value.abs() == middle && above % 2 == 0);
            let magnitude = (above - usize::from(!rounds_up)) as u64;
            magnitude | u64::from(value.is_sign_negative() && (magnitude > 0 || !is_fnuz(data_type))) << 7
        }
    }
}

pub fn widen(data_type: DataType, bits: u64) -> f32 {
    match data_type {
        DataType::F32 => f32::from_bits(bits as u32),
        DataType::F16 => f16::from_bits(bits as u16).to_f32(),
        DataType::Bf16 => bf16::from_bits(bits as u16).to_f32(),
        _ if bits == 0x80 && is_fnuz(data_type) => f32::NAN,
        _ => {
            let beyond = if bits & 0x7f == 0x7c { f32::INFINITY } else { f32::NAN };
            let magnitude = finite_fp8(data_type).get(bits as usize & 0x7f).copied().unwrap_or(beyond);
            if bits & 0x80 == 0 { magnitude } else { -magnitude }
        }
    }
}

/// The finite values from zero up, at the index of their bits.
fn finite_fp8(data_type: DataType) -> &'static [f32] {
    fn table(count: i32, steps: i32, smallest: f32) -> Vec<f32> {
        let value = |bits: i32| {
            if bits < steps { bits as f32 } else { (steps + bits % steps) as f32 * 2f32.powi(bits / steps - 1) }
        };
        (0..count).map(|bits| value(bits) * smallest).collect()
    }
    static E4M3: LazyLock<Vec<f32>> = LazyLock::new(|| table(0x7f, 8, 2f32.powi(-9)));
    static E5M2: LazyLock<Vec<f32>> = LazyLock::new(|| table(0x7c, 4, 2f32.powi(-16)));
    static E4M3_FNUZ: LazyLock<Vec<f32>> = LazyLock::new(|| table(0x80, 8, 2f32.powi(-10)));
    static E5M2_FNUZ: LazyLock<Vec<f32>> = LazyLock::new(|| table(0x80, 4, 2f32.powi(-17)));
    match (data_type, is_fnuz(data_type)) {
        (DataType::F8E4M3, false) => &E4M3,
        (DataType::F8E4M3, true) => &E4M3_FNUZ,
        (_, false) => &E5M2,
        (_, true) => &E5M2_FNUZ,
    }
}

fn fold<F>(op: Op, inputs: &[u64], scales: &[u64], widen: impl Fn(u64) -> F, carry: &dyn Fn(F) -> F) -> F
where
    F: Copy + Into<f64> + From<f32> + Add<Output = F> + Mul<Output = F> + Div<Output = F>,
{
    let values = inputs.iter().map(|&bits| widen(bits));
    let order = |a: &F, b: &F| (*a).into().total_cmp(&(*b).into());
    match op {
        Op::Max | Op::Min if values.clone().any(|value| value.into().is_nan()) => Some(f32::NAN.into()),
        Op::Max => values.max_by(order),
        Op::Min => values.min_by(order),
        Op::Sum => by_host(values, F::add, carry),
        Op::Prod => by_host(values, F::mul, carry),
        Op::Avg => by_host(values, F::add, carry).map(|sum| sum / (inputs.len() as f32).into()),
        Op::ScaledSum => by_host(values.zip(scales).map(|(value, &scale)| value * widen(scale)), F::add, carry),
    }
    .unwrap()
}

/// FP8, and a scale for each 128 values.
pub fn quantize(values: &[f32], is_power_of_two: bool) -> (Vec<u8>, Vec<f32>) {
    let (kind, mut bytes) = (DataType::F8E4M3, Vec::new());
    let largest = *finite_fp8(kind).last().unwrap();
    let scale_group = |group: &[f32]| {
        let magnitudes = group.iter().map(|value| if value.is_nan() { f32::INFINITY } else { value.abs() });
        let magnitude = magnitudes.fold(1e-4, f32::max);
        let power = f64::from(magnitude / largest).log2().ceil().exp2() as f32;
        let [scale, factor] =
            if is_power_of_two { [power, 1.0 / power] } else { [magnitude / largest, largest / magnitude] };
        let nan = if is_fnuz(kind) { 0x80 } else { 0x7f };
        bytes.extend(
            group.iter().map(|it| it * factor).map(|it| if it.is_nan() { nan } else { narrow(kind, it) as u8 }),
        );
        scale
    };
    let scales = values.chunks(128).map(scale_group).collect();
    (bytes, scales)
}
