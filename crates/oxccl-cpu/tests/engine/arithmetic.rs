//! The bits of reductions.

use half::bf16;
use oxccl_plan::{Call, Collective as Kind, DataType, Op};

use crate::case::{Case, Placement};
use crate::noise;
use crate::world::{on_threads, world};

fn all_reduce(data_type: DataType, op: Op, inputs: &[Vec<u8>], scales: &[u64]) -> Case {
    let call = Call { op, ..Call::new(Kind::AllReduce, inputs[0].len() / data_type.size(), data_type) };
    Case::new(call, inputs.to_vec(), scales[..inputs.len()].to_vec())
}

fn check_every_op(data_type: DataType, inputs: &[Vec<u8>], scales: &[u64]) {
    let cases: Vec<_> = Op::ALL.iter().map(|&op| all_reduce(data_type, op, inputs, scales)).collect();
    on_threads(&mut world(inputs.len()), |rank| cases.iter().for_each(|case| case.run(rank, Placement::default())));
}

#[test]
fn every_pair_of_bytes_matches_the_reference() {
    let [low, high] = [0, 1].map(|byte| (0..=u16::MAX).map(|pair| pair.to_le_bytes()[byte]).collect::<Vec<_>>());
    let inputs = [low, high, noise(1, 1 << 16)];
    for data_type in [DataType::F8E4M3, DataType::F8E5M2, DataType::I8, DataType::U8] {
        for ranks in 1..=3 {
            check_every_op(data_type, &inputs[..ranks], &[0x35, 0xC1, 0x3B]);
        }
    }
}

#[test]
fn every_half_matches_the_reference() {
    let every = |change: fn(u16) -> u16| (0..=u16::MAX).flat_map(|bits| change(bits).to_le_bytes()).collect::<Vec<_>>();
    // Neighbours make ties, and opposites make zeros.
    let partners = [every(|bits| bits.wrapping_add(1)), every(|bits| bits ^ 0x8000), noise(1, 2 << 16)];
    for data_type in [DataType::F16, DataType::Bf16] {
        let scales = [0x3E01, 0xBD55, 0x3F80];
        check_every_op(data_type, &[every(|bits| bits)], &scales);
        check_every_op(data_type, &[every(|bits| bits), partners[0].clone(), partners[2].clone()], &scales);
        for partner in &partners {
            check_every_op(data_type, &[every(|bits| bits), partner.clone()], &scales);
        }
    }
}

/// Zeros, subnormals, extremes, infinities and NaNs of both signs; as integers, the edges of their ranges.
fn edge_values(data_type: DataType) -> Vec<Vec<u8>> {
    let size = data_type.size();
    let (sign, infinity) =
        if size == 4 { (1 << 31, f32::INFINITY.to_bits().into()) } else { (1 << 63, f64::INFINITY.to_bits()) };
    let magnitudes: [u64; 9] = [0, 1, 3, sign >> 8, sign >> 1, infinity - 1, infinity, infinity + 1, sign - 1];
    magnitudes.iter().flat_map(|bits| [*bits, bits | sign]).map(|bits| bits.to_le_bytes()[..size].to_vec()).collect()
}

#[test]
fn every_triple_of_edge_values_matches_the_reference() {
    for &data_type in DataType::ALL.iter().filter(|data_type| data_type.size() >= 4) {
        let values = edge_values(data_type);
        let digits = |place| {
            (0..values.len().pow(3))
                .flat_map(|index| values[index / values.len().pow(place) % values.len()].clone())
                .collect()
        };
        let inputs: [Vec<u8>; 3] = [0, 1, 2].map(digits);
        let scales = if data_type.size() == 4 {
            [0.3f32, -1.7, 1.0].map(|x| x.to_bits().into())
        } else {
            [0.3, -1.7, 1.0].map(f64::to_bits)
        };
        for ranks in 1..=3 {
            check_every_op(data_type, &inputs[..ranks], &scales);
        }
    }
}

#[test]
fn small_floats_are_rounded_once() {
    on_threads(&mut world(5), |rank| {
        for large in 0..5 {
            let region = rank.holding(&bf16::from_f32(if rank.index == large { 256.0 } else { 1.0 }).to_le_bytes());
            let call = Call::new(Kind::AllReduce, 1, DataType::Bf16);
            let (plan, buffer) = (oxccl_cpu::domain(5, false).plan(&call), region.plain());
            assert_eq!(
                rank.run(&oxccl_cpu::Collective {
                    call,
                    fingerprint: call.fingerprint(),
                    plan,
                    input: buffer,
                    output: buffer,
                    scale: 0
                }),
                Ok(())
            );
            assert_eq!(region.read(), bf16::from_f32(260.0).to_le_bytes());
        }
    });
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[test]
fn a_thread_that_flushes_subnormals_gets_exact_results_and_keeps_its_mode() {
    use std::hint::black_box;

    let subnormals = [1u32, 2].map(|bits| bits.to_le_bytes().repeat(100));
    let case = all_reduce(DataType::F32, Op::Sum, &subnormals, &[0, 0]);
    on_threads(&mut world(2), |rank| {
        // SAFETY: the thread ends with the test, and does no other arithmetic on floats.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!("ldmxcsr [{}]", in(reg) &0x9FC0u32);
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!("msr fpcr, {}", in(reg) 1u64 << 24);
        }
        case.run(rank, Placement::default());
        assert_eq!(black_box(black_box(f32::from_bits(1)) + black_box(f32::from_bits(2))).to_bits(), 0);
    });
}
