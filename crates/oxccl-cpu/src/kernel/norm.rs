//! What follows a fused allreduce: a bias, or a residual add and RMSNorm with the arithmetic that [`Norm`] lays down.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use multiversion::multiversion;
use oxccl_plan::experts::SCALE_GROUP;
use oxccl_plan::{Bias, DataType, Fp8Output, Norm};

use super::copy::Store;
use super::element::{Bf16, Element, F16};
use super::float_mode::FloatMode;
use super::reducer::Reducer;
use super::tokens::quantize;

/// The elements that are worked on at once. Each tile is read whole before it is written, so outputs may be inputs.
const TILE: usize = 64;

/// Writes the outputs from the sum.
///
/// # Safety
/// The buffers must be valid and aligned for their type, and overlap only where they are the same.
pub unsafe fn normalize(norm: &Norm) {
    let _standard = FloatMode::current().suspend();
    // SAFETY: passed on from the caller.
    unsafe { normalize_any(norm) };
    let Some(Fp8Output { values, scales, column_len }) = norm.fp8 else { return };
    let (hidden, groups) = (norm.hidden, norm.hidden / SCALE_GROUP);
    let mut row_scales = vec![0.0; groups];
    for token in 0..norm.tokens {
        // SAFETY: each buffer has a row for the token, and the FP8 outputs overlap no other.
        unsafe {
            let output = from_raw_parts((norm.output as *const u16).add(token * hidden), hidden);
            let bytes = from_raw_parts_mut((values as *mut u8).add(token * hidden), hidden);
            quantize(norm.data_type, output, false, bytes, &mut row_scales);
            for (group, &scale) in row_scales.iter().enumerate() {
                let place = if column_len == 0 { token * groups + group } else { group * column_len + token };
                (scales as *mut f32).add(place).write(scale);
            }
        }
    }
}

/// Folds the bias into the output.
///
/// # Safety
/// Both must be valid, and aligned for their type.
pub unsafe fn fold_bias(bias: &Bias) {
    let (mut reducer, sources) = (Reducer::new(2), [bias.output, bias.bias]);
    reducer.select(bias.data_type, bias.op);
    // SAFETY: passed on from the caller.
    unsafe {
        reducer.reduce(|index| sources[index] as *const u8, [(bias.output as *mut u8, Store::Cached)], bias.bytes)
    }
}

#[multiversion(targets("x86_64+avx+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx+avx2"))]
unsafe fn normalize_any(norm: &Norm) {
    // SAFETY: passed on from the caller.
    unsafe {
        match norm.data_type {
            DataType::F32 => normalize_rows::<f32>(norm),
            DataType::F16 => normalize_rows::<F16>(norm),
            DataType::Bf16 => normalize_rows::<Bf16>(norm),
            other => unreachable!("no kernel normalises {other}"),
        }
    }
}

#[inline(always)]
unsafe fn normalize_rows<E: Element<Wide = f32>>(norm: &Norm) {
    let (size, row_bytes) = (size_of::<E::Bits>(), norm.row_bytes());
    let tiles = || (0..row_bytes).step_by(TILE * size).map(|at| (at, (row_bytes - at) / size));
    for row in (0..norm.tokens).map(|token| token * row_bytes) {
        let mut lanes = [0f32; Norm::LANES];
        for (at, left) in tiles() {
            // SAFETY: every access here and below is to a part of this row.
            let (mut tile, residual) =
                unsafe { (read::<E>(norm.sum + row + at, left), read::<E>(norm.residual + row + at, left)) };
            let mut squares = [0f32; TILE];
            for index in 0..TILE {
                tile[index] = E::narrow(E::widen(tile[index]) + E::widen(residual[index]));
                squares[index] = E::widen(tile[index]) * E::widen(tile[index]);
            }
            // SAFETY: as above.
            unsafe { write::<E>(norm.new_residual + row + at, left, tile) };
            for (lane, piece) in lanes[at / 16 % Norm::LANES..].iter_mut().zip(squares.chunks_exact(16 / size)) {
                *lane = piece.iter().fold(*lane, |sum, square| sum + square);
            }
        }
        let factor = 1.0 / (total(&lanes) / norm.hidden as f32 + norm.epsilon).sqrt();
        for (at, left) in tiles() {
            // SAFETY: as above.
            unsafe {
                let (mut tile, weight) =
                    (read::<E>(norm.new_residual + row + at, left), read::<E>(norm.weight + at, left));
                for index in 0..TILE {
                    tile[index] = E::narrow(E::widen(tile[index]) * factor * E::widen(weight[index]));
                }
                write::<E>(norm.output + row + at, left, tile);
            }
        }
    }
}

#[inline(always)]
fn total(lanes: &[f32; Norm::LANES]) -> f32 {
    let mut groups = [0f32; Norm::GROUPS];
    for round in lanes.chunks_exact(Norm::GROUPS) {
        groups.iter_mut().zip(round).for_each(|(group, lane)| *group += lane);
    }
    groups.iter().sum()
}

/// Up to `left` elements, followed by zeros, which leave a sum of squares as it is.
#[inline(always)]
unsafe fn read<E: Element>(address: usize, left: usize) -> [E::Bits; TILE] {
    let mut tile = [E::Bits::default(); TILE];
    // SAFETY: the caller vouches for `left` elements.
    unsafe {
        if left >= TILE {
            return (address as *const [E::Bits; TILE]).read();
        }
        tile.as_mut_ptr().copy_from_nonoverlapping(address as *const E::Bits, left);
    }
    tile
}

#[inline(always)]
unsafe fn write<E: Element>(address: usize, left: usize, tile: [E::Bits; TILE]) {
    // SAFETY: the caller vouches for `left` elements.
    unsafe {
        if left >= TILE {
            return (address as *mut [E::Bits; TILE]).write(tile);
        }
        (address as *mut E::Bits).copy_from_nonoverlapping(tile.as_ptr(), left);
    }
}
