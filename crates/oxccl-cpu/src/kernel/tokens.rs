//! The arithmetic on tokens: FP8 with a scale for each group of channels, and weighted sums of rows. The kernels'
//! `quantize.h` and `combine.h` give the same bits.

use multiversion::multiversion;
use oxccl_plan::DataType;
use oxccl_plan::experts::{LEAST_MAGNITUDE, SCALE_GROUP};

use super::element::{Bf16, Element, F8E4M3, F16};
use super::float_mode::FloatMode;

const LARGEST_FP8: f32 = 448.0;

/// Turns whole groups of bf16 or f16 into FP8 and their scales.
pub fn quantize(data_type: DataType, input: &[u16], is_power_of_two: bool, output: &mut [u8], scales: &mut [f32]) {
    let _standard = FloatMode::current().suspend();
    match data_type {
        DataType::Bf16 => quantize_groups::<Bf16>(input, is_power_of_two, output, scales),
        _ => quantize_groups::<F16>(input, is_power_of_two, output, scales),
    }
}

#[multiversion(targets("x86_64+avx+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx+avx2"))]
fn quantize_groups<E: Element<Bits = u16, Wide = f32>>(
    input: &[u16],
    is_power_of_two: bool,
    output: &mut [u8],
    scales: &mut [f32],
) {
    let infinity = f32::INFINITY.to_bits();
    let groups = input.as_chunks::<SCALE_GROUP>().0.iter().zip(output.as_chunks_mut::<SCALE_GROUP>().0);
    for ((group, bytes), scale) in groups.zip(scales) {
        let (mut values, mut largest) = ([0.0; SCALE_GROUP], LEAST_MAGNITUDE.to_bits());
        for index in 0..SCALE_GROUP {
            values[index] = E::widen(group[index]);
            largest = largest.max(values[index].abs().to_bits());
        }
        let magnitude = f32::from_bits(largest.min(infinity));
        *scale = magnitude / LARGEST_FP8;
        let mut factor = LARGEST_FP8 / magnitude;
        if is_power_of_two {
            *scale = f32::from_bits((scale.to_bits() + 0x7f_ffff) & infinity);
            factor = 1.0 / *scale;
        }
        for index in 0..SCALE_GROUP {
            bytes[index] = F8E4M3::narrow(values[index] * factor);
        }
    }
}

/// Adds the rows, each times its weight, from first to last in f32, and rounds once. Rows are whole groups.
pub fn add_rows(data_type: DataType, terms: &[(&[u16], f32)], output: &mut [u16]) {
    let _standard = FloatMode::current().suspend();
    match data_type {
        DataType::Bf16 => add_groups::<Bf16>(terms, output),
        _ => add_groups::<F16>(terms, output),
    }
}

#[multiversion(targets("x86_64+avx+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx+avx2"))]
fn add_groups<E: Element<Bits = u16, Wide = f32>>(terms: &[(&[u16], f32)], output: &mut [u16]) {
    for (group, results) in output.as_chunks_mut::<SCALE_GROUP>().0.iter_mut().enumerate() {
        let mut sums = [0f32; SCALE_GROUP];
        for &(row, weight) in terms {
            let values = &row.as_chunks::<SCALE_GROUP>().0[group];
            for index in 0..SCALE_GROUP {
                sums[index] += E::widen(values[index]) * weight;
            }
        }
        for index in 0..SCALE_GROUP {
            results[index] = E::narrow(sums[index]);
        }
    }
}
