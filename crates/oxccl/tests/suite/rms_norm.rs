//! The fused allreduce, residual add and RMSNorm, against a reference that works an element at a time.

use oxccl::{Collectives, ErrorKind, F8E4M3, bf16};
use oxccl_core::raw::{self, Batch, Call, Collective, DataType, Fp8Output, Op, Request, RmsNorm};

use crate::harness::{EVERYWHERE, GPUS, HOST, Job, Target};
use crate::rank::{Rank, Setup, assert_fails};
use crate::reference::{self, narrow, widen};

const EPSILON: f32 = 1e-5;
const TYPES: [DataType; 3] = [DataType::Bf16, DataType::F16, DataType::F32];

pub fn jobs() -> Vec<Job> {
    let mut jobs = Vec::new();
    for target in EVERYWHERE {
        jobs.extend([1, 2, 3, 8].map(|ranks| Job::new("rms_norm_results", target, ranks, results)));
        jobs.extend([2, 3].map(|ranks| Job::new("rms_norm_to_fp8", target, ranks, to_fp8)));
        jobs.push(Job::new("all_reduce_with_bias", target, 2, with_bias));
        jobs.push(Job::new("rms_norm_arguments", target, 1, arguments));
        jobs.push(Job::new("rms_norm_other_hidden_size", target, 3, other_hidden_size));
        jobs.push(Job::new("rms_norm_beside_all_reduce", target, 2, beside_all_reduce));
        let on_hosts = |name, scenario| Job::on_hosts(name, target, &[0, 1, 0], scenario).in_processes();
        jobs.push(on_hosts("rms_norm_results", results));
        jobs.push(on_hosts("rms_norm_other_hidden_size", other_hidden_size));
    }
    jobs.extend(GPUS.map(|target| Job::new("rms_norm_in_graphs", target, 3, in_graphs)));
    jobs.push(Job::new("rms_norm_results", Target::Host { devices: 2, wave: 64 }, 2, results).in_processes());
    jobs.push(Job::new("rms_norm_results", Target::Host { devices: 8, wave: 64 }, 9, results));
    jobs.push(Job::new("rms_norm_to_fp8", Target::Host { devices: 2, wave: 64 }, 1, to_fp8));
    jobs.push(Job::on_hosts("rms_norm_in_graphs", HOST, &[0, 0, 1], in_graphs));
    jobs.push(Job::new("rms_norm_of_slices", Target::Cpu, 2, of_slices));
    jobs
}

/// Every rank's input, and this rank's own residual and weight, as bits.
struct Case {
    data_type: DataType,
    hidden: usize,
    inputs: Vec<Vec<u64>>,
    residual: Vec<u64>,
    weight: Vec<u64>,
}

impl Case {
    fn new(rank: &Rank, data_type: DataType, tokens: usize, hidden: usize) -> Self {
        let values = |seed: usize, len: usize| -> Vec<u64> {
            let mut random = fastrand::Rng::with_seed((seed * 1000 + len) as u64);
            // Magnitudes differ, so that another order of addition gives other bits.
            (0..len).map(|_| narrow(data_type, (random.f32() - 0.5) * (1 << random.u8(..6)) as f32)).collect()
        };
        let mut inputs: Vec<_> = (0..rank.ranks).map(|sender| values(sender, tokens * hidden)).collect();
        if tokens > 2 {
            inputs[0][hidden] = narrow(data_type, f32::INFINITY);
        }
        let (residual, weight) = (values(100 + rank.rank, tokens * hidden), values(200 + rank.rank, hidden));
        Self { data_type, hidden, inputs, residual, weight }
    }

    /// The output and the new residual.
    fn expected(&self) -> [Vec<u64>; 2] {
        let sum = |bits: &[u64]| reference::reduce(self.data_type, Op::Sum, bits, &[]);
        let reduced = |index: usize| sum(&self.inputs.iter().map(|input| input[index]).collect::<Vec<_>>());
        let new_residual: Vec<_> =
            self.residual.iter().enumerate().map(|(at, &old)| sum(&[reduced(at), old])).collect();
        let wide = |bits: &u64| widen(self.data_type, *bits);
        let mut output = Vec::new();
        for row in new_residual.chunks(self.hidden) {
            let (mut lanes, mut groups) = ([0f32; 512], [0f32; 32]);
            for (index, value) in row.iter().map(wide).enumerate() {
                lanes[index * self.data_type.size() / 16 % 512] += value * value;
            }
            lanes.iter().enumerate().for_each(|(lane, squares)| groups[lane % 32] += squares);
            let factor = 1.0 / (groups.iter().sum::<f32>() / self.hidden as f32 + EPSILON).sqrt();

            let exact = row.iter().map(|bits| f64::from(wide(bits)).powi(2)).sum::<f64>() / self.hidden as f64;
            let error = f64::from(factor) * (exact + f64::from(EPSILON)).sqrt() - 1.0;
            assert!(!exact.is_finite() || error.abs() < 1e-6, "the order of addition loses {error}");
            let scaled = row.iter().zip(&self.weight).map(|(value, weight)| wide(value) * factor * wide(weight));
            // A sum of one makes a NaN the canonical one.
            output.extend(scaled.map(|value| sum(&[narrow(self.data_type, value)])));
        }
        [output, new_residual]
    }

    fn bytes(&self, elements: &[u64]) -> Vec<u8> {
        elements.iter().flat_map(|bits| bits.to_le_bytes().into_iter().take(self.data_type.size())).collect()
    }

    /// Buffers out of place, which start `shift` elements past an aligned address.
    fn place(&self, rank: &Rank, shift: usize, in_window: bool) -> RmsNorm {
        let Self { data_type, hidden, .. } = *self;
        let buffer = |elements: &[u64]| {
            let padded = [&vec![0; shift], elements, &[GUARD]].concat();
            rank.buffer(&self.bytes(&padded), in_window).wrapping_add(shift * data_type.size())
        };
        let blank = vec![0; self.residual.len()];
        let [input, residual, weight, output, new_residual] =
            [&self.inputs[rank.rank], &self.residual, &self.weight, &blank, &blank].map(|elements| buffer(elements));
        let tokens = blank.len() / hidden;
        RmsNorm {
            input,
            residual,
            weight,
            output,
            new_residual,
            tokens,
            hidden,
            epsilon: EPSILON,
            data_type,
            fp8: None,
        }
    }

    #[track_caller]
    fn check(&self, rank: &Rank, request: &RmsNorm) {
        let outputs = [("output", request.output), ("new residual", request.new_residual)];
        for ((name, address), expected) in outputs.into_iter().zip(self.expected()) {
            let expected = self.bytes(&[&expected[..], &[GUARD]].concat());
            let found = rank.read::<u8>(address, expected.len());
            let wrong = found.iter().zip(&expected).position(|(found, expected)| found != expected);
            assert_eq!(wrong, None, "the first wrong byte of the {name} in {request:?}");
        }
    }
}

/// The element behind each buffer.
const GUARD: u64 = 0x1234;

fn submit(rank: &Rank, request: &RmsNorm) -> oxccl::Result<()> {
    // SAFETY: the buffers are in the arenas, which outlive their calls.
    unsafe { raw::Batch::with_spare(|batch| batch.push_rms_norm(&rank.comm, request, rank.stream)) }
}

fn results(setup: &Setup) {
    let rank = setup.join();
    let small = [(0, 8), (1, 1), (3, 7), (1, 8), (5, 72), (37, 136), (3, 4099), (1, 8192), (2, 8200), (1, 32768)];
    let large: &[_] = match setup.job.target {
        Target::Cuda => &[(16, 8192), (50, 8192), (7, 16384), (300, 2048)],
        _ if rank.ranks == 2 => &[(70, 1024)],
        _ => &[],
    };
    for (index, &(tokens, hidden)) in small.iter().chain(large).enumerate() {
        let types = if tokens * hidden < 1000 { &TYPES[..] } else { &TYPES[(index + rank.ranks) % 3..][..1] };
        for (turn, &data_type) in (index..).zip(types) {
            rank.release_all();
            // Ranks differ in their alignment, and in which outputs replace which inputs.
            let (case, own) = (Case::new(&rank, data_type, tokens, hidden), turn + rank.rank);
            let apart = case.place(&rank, usize::from(own % 3 == 2), turn % 2 == 1);
            let (input, residual) = (apart.input.cast_mut(), apart.residual.cast_mut());
            let outputs =
                [(apart.output, apart.new_residual), (input, residual), (apart.output, input), (residual, input)];
            let (output, new_residual) = outputs[own % 4];
            let request = RmsNorm { output, new_residual, ..apart };
            rank.finish(submit(&rank, &request)).unwrap();
            case.check(&rank, &request);
        }
    }
    rank.sum_ranks().unwrap();
}

fn to_fp8(setup: &Setup) {
    let rank = setup.join();
    for (turn, (tokens, hidden, column_len)) in
        [(0, 128, 0), (3, 384, 4), (2, 4224, 0), (5, 128, 5)].into_iter().enumerate()
    {
        let (case, groups) = (Case::new(&rank, TYPES[turn % 2], tokens, hidden), hidden / 128);
        let mut expected_scales = vec![7f32; groups * tokens.max(column_len) + 1];
        let (values, scales) =
            (rank.buffer(&vec![7u8; tokens * hidden + 1], false), rank.buffer(&expected_scales, false));
        let fp8 = Fp8Output { values: values.addr(), scales: scales.addr(), column_len };
        let request = RmsNorm { fp8: Some(fp8), ..case.place(&rank, 0, false) };
        for (request, phrase) in [
            (RmsNorm { hidden: 64, ..request }, "a multiple of 128, and not 64"),
            (RmsNorm { fp8: Some(Fp8Output { column_len: 1, ..fp8 }), ..request }, "a column of 1 scales"),
            (RmsNorm { fp8: Some(Fp8Output { values: request.input.addr(), ..fp8 }), ..request }, "overlap the input"),
        ] {
            (tokens > 0).then(|| assert_fails(submit(&rank, &request), ErrorKind::InvalidArgument, &[phrase]));
        }
        rank.finish(submit(&rank, &request)).unwrap();
        case.check(&rank, &request);
        let output: Vec<_> = case.expected()[0].iter().map(|&bits| widen(case.data_type, bits)).collect();
        let (bytes, by_row) = reference::quantize(&output, false);
        for (index, scale) in by_row.into_iter().enumerate() {
            expected_scales[if column_len == 0 { index } else { index % groups * column_len + index / groups }] = scale;
        }
        assert_eq!(rank.read::<f32>(scales, expected_scales.len()), expected_scales);
        assert!(rank.read::<u8>(values, bytes.len() + 1) == [bytes, vec![7]].concat());
    }
}

/// Rank 1 has no bias, and rank 0 one that is aligned or not.
fn with_bias(setup: &Setup) {
    let (rank, mut random) = (setup.join(), setup.random());
    let kinds = DataType::ALL.iter().zip([Op::Max, Op::Prod, Op::Avg, Op::Min].into_iter().cycle());
    for (turn, (&data_type, op)) in kinds.chain(TYPES.iter().zip([Op::Sum; 3])).enumerate() {
        let (count, size) = (1103, data_type.size());
        let mut elements = || Vec::from_iter((0..count).map(|_| random.u64(..) >> (64 - 8 * size)));
        let (inputs, bias) = ([elements(), elements()], elements());
        let bytes =
            |elements: &[u64]| Vec::from_iter(elements.iter().flat_map(|it| it.to_le_bytes().into_iter().take(size)));
        let place = |elements: &[u64]| {
            rank.buffer(&bytes(&[&[0][..turn % 2], elements, &[GUARD]].concat()), false).wrapping_add(turn % 2 * size)
        };
        let (data, own_bias) = (place(&inputs[rank.rank]), place(&bias));
        let request =
            Request::new(Call { op, ..Call::new(Collective::AllReduce, count, data_type) }, data, data, rank.stream);
        // SAFETY: as in `submit`.
        let biased = |bias| unsafe { Batch::with_spare(|batch| batch.push_with_bias(&rank.comm, &request, bias)) };
        assert_fails(biased(data), ErrorKind::InvalidArgument, &["the bias overlaps recvbuff"]);
        rank.finish(if rank.rank == 0 { biased(own_bias) } else { rank.submit_request(&request) }).unwrap();
        let expected = (0..count).map(|at| {
            let result = reference::reduce(data_type, op, &[inputs[0][at], inputs[1][at]], &[]);
            let fold = if op == Op::Avg { Op::Sum } else { op };
            if rank.rank == 0 { reference::reduce(data_type, fold, &[result, bias[at]], &[]) } else { result }
        });
        let expected = bytes(&Vec::from_iter(expected.chain([GUARD])));
        assert!(rank.read::<u8>(data, expected.len()) == expected, "{op} of {data_type}");
    }
}

fn in_graphs(setup: &Setup) {
    let rank = setup.join();
    let cases = [(2, 1024), (20, 512), (2, 13)].map(|(tokens, hidden)| Case::new(&rank, TYPES[0], tokens, hidden));
    let requests = cases.each_ref().map(|case| case.place(&rank, 0, false));
    let graph = rank.capture(|| {
        // One rank's group must meet the others' single calls.
        let fill =
            |batch: &mut Batch| requests.iter().try_for_each(|it| batch.push_rms_norm(&rank.comm, it, rank.stream));
        // SAFETY: as in `submit`.
        let grouped = || unsafe { Batch::with_spare(fill) };
        if rank.rank == 0 { grouped() } else { requests.iter().try_for_each(|it| submit(&rank, it)) }.unwrap();
    });
    for _ in 0..3 {
        requests.iter().for_each(|request| rank.write(request.output, &[0u8; 16]));
        rank.replay(graph);
        rank.sum_ranks().unwrap();
        cases.iter().zip(&requests).for_each(|(case, request)| case.check(&rank, request));
    }
}

fn arguments(setup: &Setup) {
    let rank = setup.join();
    let case = Case::new(&rank, DataType::F16, 2, 16);
    let valid = case.place(&rank, 0, false);
    let shifted = valid.input.cast_mut().wrapping_add(2);
    for (request, phrase) in [
        (RmsNorm { data_type: DataType::F64, ..valid }, "f32, f16 or bf16"),
        (RmsNorm { hidden: 0, ..valid }, "hidden size is 0"),
        (RmsNorm { hidden: 32769, ..valid }, "from 1 to 32768"),
        (RmsNorm { tokens: usize::MAX, ..valid }, "above the limit"),
        (RmsNorm { epsilon: f32::NAN, ..valid }, "epsilon is NaN"),
        (RmsNorm { epsilon: -1.0, ..valid }, "epsilon is -1"),
        (RmsNorm { weight: std::ptr::null(), ..valid }, "weight is null"),
        (RmsNorm { residual: valid.residual.wrapping_add(1), ..valid }, "not aligned"),
        (RmsNorm { new_residual: valid.output, ..valid }, "output overlaps the new residual"),
        (RmsNorm { output: shifted, ..valid }, "output overlaps the input"),
        (RmsNorm { weight: valid.new_residual, ..valid }, "new residual overlaps the weight"),
    ] {
        assert_fails(submit(&rank, &request), ErrorKind::InvalidArgument, &["all_reduce_rms_norm", phrase]);
    }
    rank.finish(submit(&rank, &valid)).unwrap();
    case.check(&rank, &valid);
}

/// Checks that the call fails and, on a GPU, leaves NaN in both outputs.
fn assert_lost(rank: &Rank, request: &RmsNorm, phrases: &[&str]) {
    assert_fails(rank.finish(submit(rank, request)), ErrorKind::InvalidUsage, phrases);
    for output in [request.output, request.new_residual].into_iter().filter(|_| rank.gpu.is_some()) {
        assert!(rank.read::<bf16>(output, request.tokens * request.hidden).iter().all(|value| value.is_nan()));
    }
}

fn other_hidden_size(setup: &Setup) {
    let rank = setup.join();
    // The odd rank's rows are not whole packs, so it does not even run the same kernel.
    let (tokens, hidden) = if rank.rank == 2 { (16, 4) } else { (2, 32) };
    let case = Case::new(&rank, DataType::Bf16, tokens, hidden);
    let phrases = ["all_reduce_rms_norm(2 x 32 x bf16)", "all_reduce_rms_norm(16 x 4 x bf16)"];
    for _ in 0..2 {
        assert_lost(&rank, &case.place(&rank, 0, false), &phrases);
    }
    setup.meet("done");
}

fn beside_all_reduce(setup: &Setup) {
    let rank = setup.join();
    let request = Case::new(&rank, DataType::Bf16, 4, 64).place(&rank, 0, false);
    let phrases = ["all_reduce_rms_norm(4 x 64 x bf16)", "all_reduce(sum, 256 x bf16)"];
    if rank.rank == 0 {
        assert_lost(&rank, &request, &phrases);
    } else {
        let plain = Call::new(Collective::AllReduce, 256, DataType::Bf16);
        assert_fails(rank.run(plain, request.input, request.output), ErrorKind::InvalidUsage, &phrases);
    }
    setup.meet("done");
}

fn of_slices(setup: &Setup) {
    let comm = setup.connect();
    let (mut data, mut residual, weight) = ([1f32, -1.0, 3.0, 3.0], [2f32, -2.0, 2.0, 2.0], [0.5f32, 3.0]);
    let (mut output, mut new_residual) = ([0.0; 4], [0.0; 4]);
    comm.all_reduce_rms_norm(&data, &residual, &weight, &mut output, &mut new_residual, 0.0).unwrap();
    assert_eq!((output, new_residual), ([0.5, -3.0, 0.5, 3.0], [4.0, -4.0, 8.0, 8.0]));
    oxccl::group(|group| group.of(&comm).all_reduce_rms_norm_in_place(&mut data, &mut residual, &weight, 0.0)).unwrap();
    assert_eq!((data, residual), (output, new_residual));
    let ([mut rows, mut residuals, weights], mut fp8, mut scales) =
        ([[bf16::ONE; 128]; 3], [F8E4M3::ZERO; 128], [0.0; 4]);
    comm.all_reduce_rms_norm_to_fp8(&mut rows, &mut residuals, &weights, 0.0, (&mut fp8, &mut scales), true).unwrap();
    assert_eq!((rows[9], fp8[9].to_f32(), scales), (bf16::ONE, 448.0, [1.0 / 448.0, 0.0, 0.0, 0.0]));
    let refused =
        comm.all_reduce_rms_norm_to_fp8(&mut rows, &mut residuals, &weights, 0.0, (&mut fp8, &mut scales), false);
    assert_fails(refused, ErrorKind::InvalidArgument, &["4 scales are not for 1 rows"]);
    let refused = comm.all_reduce_rms_norm_in_place(&mut data, &mut residual[..2], &weight, 0.0);
    assert_fails(refused, ErrorKind::InvalidArgument, &["the residual has 2 elements, not 2 rows"]);
}
