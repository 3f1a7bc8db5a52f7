//! The safe API on slices, which a communicator on a GPU takes too, and on raw pointers.

use oxccl::ErrorKind::{Aborted, InvalidArgument};
use oxccl::{
    CallOptions, Collectives, Communicator, Config, Device, Op, RawDeviceSlice, RawStream, ScaledSum, ScaledSumAt,
    UniqueId,
};

use crate::harness::{GPUS, HOST, Job, Target};
use crate::rank::{Rank, Setup, assert_fails};

pub fn jobs() -> Vec<Job> {
    let job = |name, scenario| Job::new(name, Target::Cpu, 2, scenario);
    let on_gpus = GPUS.map(|target| Job::new("raw_pointers_and_streams", target, 2, raw_calls).in_processes());
    let others = [
        job("every_method", every_method),
        Job::new("every_method", HOST, 2, every_method),
        job("lengths_are_checked", lengths_are_checked),
        job("background_calls_keep_their_order", background_calls_keep_their_order),
        Job::new("all_ranks_in_one_thread", Target::Cpu, 1, all_ranks_in_one_thread).with("NCCL_MAX_CTAS", "3"),
        Job::new("a_group_finishes_on_its_healthy_communicator", Target::Cpu, 1, a_group_finishes_where_it_can),
        Job::new("communicators_with_one_id_have_their_own_children", Target::Cpu, 1, children_are_apart),
        job("a_background_set_up_is_cancelled", a_background_set_up_is_cancelled),
        job("windows", windows).in_processes(),
    ];
    others.into_iter().chain(on_gpus).collect()
}

fn raw_calls(setup: &Setup) {
    let rank = Rank::without_window(setup.connect(), 4096);
    let (comm, own, peer) = (&rank.comm, 1 + setup.rank as i32, 1 - setup.rank);
    let addresses = [[own, 10 * own], [0; 2], [0; 2]].map(|values| rank.buffer(&values, false));
    // SAFETY: the rank has that memory and that stream, which is drained before either goes.
    let ([input, mut sum, mut swapped], stream) = unsafe {
        let slices = addresses.map(|address| RawDeviceSlice::<i32>::new(address.cast(), 2));
        (slices, RawStream::new(rank.stream.unwrap().0 as _))
    };
    assert_fails(comm.all_reduce(&input, &mut sum, Op::Sum), InvalidArgument, &["needs a call in a stream"]);
    assert_fails(comm.on_raw(&stream).all_reduce(&input, &mut [0; 2], Op::Sum), InvalidArgument, &["host memory"]);
    comm.on_raw(&stream).all_reduce(&input, &mut sum, Op::Sum).unwrap();
    let swap = oxccl::group(|group| {
        group.on_raw(comm, &stream).send(&input, peer)?;
        group.on_raw(comm, &stream).recv(&mut swapped, peer)
    });
    swap.unwrap();
    rank.drain_stream();
    assert_eq!([1, 2].map(|index| rank.read::<i32>(addresses[index], 2)), [[3, 30], [3 - own, 30 - 10 * own]]);
}

fn every_method(setup: &Setup) {
    let (comm, rank) = (setup.connect(), setup.rank);
    let input = [[1, 2], [10, 20]][rank];
    let result = |len: usize, call: &dyn Fn(&mut Vec<i64>) -> oxccl::Result<()>| {
        let mut output: Vec<i64> = input.into_iter().cycle().take(len).collect();
        call(&mut output).map(|()| output).unwrap()
    };
    assert_eq!(result(2, &|output| comm.all_reduce(&input, output, Op::Prod)), [10, 40]);
    assert_eq!(result(2, &|data| comm.all_reduce_in_place(data, ScaledSum([3, -1][rank]))), [-7, -14]);
    let (scalar, capped) = ([[2], [1]][rank], comm.with_options(CallOptions::new().max_blocks(1)));
    assert_eq!(result(2, &|data| capped.all_reduce_in_place(data, ScaledSumAt(&scalar))), [12, 24]);
    assert_eq!(result(2 * rank, &|output| comm.reduce(&input, output, Op::Min, 1)), [&[][..], &[1, 2]][rank]);
    assert_eq!(result(2, &|data| comm.reduce_in_place(data, Op::Avg, 0)), [[5, 11], [10, 20]][rank]);
    assert_eq!(result(2, &|output| comm.broadcast(&input[..2 * rank], output, 1)), [10, 20]);
    assert_eq!(result(2, &|data| comm.broadcast_in_place(data, 0)), [1, 2]);
    assert_eq!(result(4, &|output| comm.all_gather(&input, output)), [1, 2, 10, 20]);
    assert_eq!(result(2, &|data| comm.all_gather_in_place(data)), [1, 20]);
    assert_eq!(result(1, &|output| comm.reduce_scatter(&input, output, Op::Max)), [[10], [20]][rank]);
    assert_eq!(result(2, &|data| comm.reduce_scatter_in_place(data, Op::Sum)), [[11, 2], [10, 22]][rank]);
    assert_eq!(result(2, &|output| comm.all_to_all(&input, output)), [[1, 10], [2, 20]][rank]);
    let (sent, received) = [([0..0, 0..2], [0..0, 1..2]), ([1..2, 0..0], [0..2, 0..0])][rank].clone();
    assert_eq!(result(2, &|output| comm.all_to_all_v(&input, &sent, output, &received)), [[1, 20], [1, 2]][rank]);
    assert_eq!(result(4 * rank, &|output| comm.gather(&input, output, 1)), [&[][..], &[1, 2, 10, 20]][rank]);
    assert_eq!(result(1, &|output| comm.scatter(&input, output, 1)), [[10], [20]][rank]);
    assert_eq!(result(2, &|data| if rank == 0 { comm.send(data, 1) } else { comm.recv(data, 0) }), [1, 2]);
    let exchange = |output: &mut Vec<i64>| {
        oxccl::group(|group| group.of(&comm).recv(output, 1 - rank).and(group.of(&comm).send(&input, 1 - rank)))
    };
    assert_eq!(result(2, &exchange), [[10, 20], [1, 2]][rank]);
    comm.barrier().unwrap();
}

fn lengths_are_checked(setup: &Setup) {
    let comm = setup.connect();
    let refused = |outcome, phrase| assert_fails::<()>(outcome, InvalidArgument, &[phrase]);
    refused(comm.all_reduce(&[1u8; 3], &mut [0; 2], Op::Sum), "all_reduce: the output has 2 elements, not 1 x 3");
    refused(comm.all_gather(&[1u8; 3], &mut [0; 7]), "the output has 7 elements, not 2 x 3");
    refused(comm.all_to_all(&[1u8; 3], &mut [0; 3]), "the input has 3 elements");
    refused(comm.reduce_scatter_in_place(&mut [0u8; 3], Op::Sum), "the input has 3 elements");
    refused(comm.all_to_all_v(&[1u8; 3], &[0..1, 1..4], &mut [0; 2], &[0..1, 1..2]), "1..4 is not within the input");
    refused(comm.all_reduce_in_place(&mut [1u8], ScaledSumAt(&[1, 2])), "the scalar of a scaled sum has 2 elements");
    refused(comm.gather(&[1u8], &mut [0; 2], 64), "root is 64");
    let mut unreceived = [0u8];
    let group = oxccl::group(|group| {
        group.of(&comm).recv(&mut unreceived, 1 - setup.rank).and(group.of(&comm).send(&[1u8], 2))
    });
    refused(group, "peer is 2");
    comm.barrier().unwrap();
}

fn background_calls_keep_their_order(setup: &Setup) {
    let comm = setup.connect();
    if setup.rank == 1 {
        setup.await_post("started");
    }
    let pending = [3, 4].map(|len| comm.start(vec![1u32; len], |comm, data| comm.all_reduce_in_place(data, Op::Sum)));
    assert!(setup.rank == 1 || !pending[0].is_done());
    setup.post("started", &[]);
    comm.barrier().unwrap();
    assert_eq!(pending.map(|pending| pending.wait().unwrap()), [vec![2; 3], vec![2; 4]]);
}

/// Each rank has an id of its own, so no other ever comes.
fn a_background_set_up_is_cancelled(setup: &Setup) {
    let pending = Communicator::start_new(&oxccl::UniqueId::new().unwrap(), setup.rank, 3, setup.config());
    pending.cancel();
    assert_fails(pending.wait(), Aborted, &[]);
}

/// More windows than there are slots, which rank 1 gives up while rank 0 still sends from its own part.
fn windows(setup: &Setup) {
    let comm = setup.connect();
    let mut window = comm.window::<f32>(1 << 20).unwrap();
    window.fill(1.5);
    comm.all_reduce_in_place(&mut window, Op::Sum).unwrap();
    if setup.rank == 0 {
        setup.await_post("dropped");
        comm.send(&window, 1).unwrap();
    } else {
        drop(window);
        setup.post("dropped", &[]);
        let mut sums = vec![0f32; 1 << 20];
        comm.recv(&mut sums, 0).unwrap();
        assert!(sums.iter().all(|&sum| sum == 3.0));
    }
    for len in 0..2100 {
        assert_eq!(comm.window::<u8>(len).unwrap().len(), len);
    }
}

fn a_group_finishes_where_it_can(setup: &Setup) {
    let healthy = setup.connect();
    let failed = healthy.split(Some(0), 0, healthy.config()).unwrap().unwrap();
    failed.abort();
    let (mut data, mut residual, weight) = ([1f32; 8], [3f32; 8], [5f32; 8]);
    let outcome = oxccl::group(|group| {
        group.of(&failed).barrier()?;
        group.of(&healthy).all_reduce_rms_norm_in_place(&mut data, &mut residual, &weight, 0.0)
    });
    assert_fails(outcome, Aborted, &["aborted"]);
    assert_eq!((data, residual), ([5.0; 8], [4.0; 8]));
}

fn children_are_apart(_: &Setup) {
    let id = UniqueId::new().unwrap();
    let parents = [(); 2].map(|()| Communicator::new(&id, 0, 1, Config::new().device(Device::Cpu)).unwrap());
    assert!(!oxccl_core::raw::is_growth_id(&parents[0], &parents[1].growth_id()));
}

fn all_ranks_in_one_thread(_: &Setup) {
    let comms = Communicator::new_all(&[Device::Cpu; 3], &Config::new()).unwrap();
    let mut data = [[1u32; 2], [2; 2], [3; 2]];
    oxccl::group(|group| {
        comms.iter().zip(&mut data).try_for_each(|(comm, data)| group.of(comm).all_reduce_in_place(data, Op::Sum))
    })
    .unwrap();
    assert_eq!(data, [[6; 2]; 3]);

    let predict = |len| {
        let mut data = vec![0f32; len];
        oxccl::simulate(|group| group.of(&comms[0]).all_reduce_in_place(&mut data, Op::Sum)).unwrap()
    };
    assert!(predict(1 << 20) > 100 * predict(1));
    assert!(oxccl::settings().unwrap().contains(&("NCCL_MAX_CTAS", "3".into())));
    assert_fails(
        Communicator::new_all(&[Device::Cpu, Device::Gpu(99)], &Config::new()),
        InvalidArgument,
        &["no GPU 99"],
    );
}
