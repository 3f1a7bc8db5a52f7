//! cudarc's buffers, and the kinds of memory that only a real GPU has.

use oxccl::cudarc::driver::{CudaContext, result, sys};
use oxccl::{CallOptions, Collectives, Device, ErrorKind, Op, ScaledSumAt};
use oxccl_core::raw::{self, Call, Collective, DataType};

use crate::harness::{Job, Target};
use crate::rank::{Setup, assert_fails};

pub fn jobs() -> Vec<Job> {
    // Allocating and freeing wait for other threads' kernels, so these ranks are processes.
    let job = |name, scenario| Job::new(name, Target::Cuda, 2, scenario).in_processes().needing_cuda();
    vec![
        job("cudarc_buffers", cudarc_buffers),
        job("buffers_outlive_their_calls", buffers_outlive_their_calls),
        job("kinds_of_memory", kinds_of_memory),
        job("registered_device_buffers", device_buffers),
    ]
}

fn cudarc_buffers(setup: &Setup) {
    const LEN: usize = 1 << 20;
    let comm = setup.connect();
    let Device::Gpu(ordinal) = comm.device() else { panic!("the rank is on a GPU") };
    let stream = CudaContext::new(ordinal).unwrap().new_stream().unwrap();
    let input = stream.clone_htod(&vec![1.0 + setup.rank as f32; LEN]).unwrap();
    let (mut output, mut window) =
        (stream.alloc_zeros::<f32>(LEN).unwrap(), comm.device_window::<f32>(LEN, &stream).unwrap());

    comm.all_reduce(&input, &mut output, Op::Sum).unwrap();
    comm.on(&stream).broadcast(&output.slice(..LEN / 2), &mut window.view_mut().slice_mut(..LEN / 2), 0).unwrap();
    comm.on(&stream).all_reduce_in_place(&mut window, Op::Sum).unwrap();
    let peer = 1 - setup.rank;
    oxccl::group(|group| {
        group.on(&comm, &stream).send(&window, peer).and(group.on(&comm, &stream).recv(&mut output, peer))
    })
    .unwrap();
    assert!(stream.clone_dtoh(&output).unwrap() == [vec![6.0; LEN / 2], vec![0.0; LEN / 2]].concat());
    assert_fails(
        comm.all_reduce(&[0f32; 1], &mut output.slice_mut(..1), Op::Sum),
        ErrorKind::InvalidArgument,
        &["host memory"],
    );
}

/// Rank 0 drops each input while its call still waits for rank 1, and allocates zeros that may take its place.
fn buffers_outlive_their_calls(setup: &Setup) {
    const LEN: usize = 1 << 20;
    let comm = setup.connect();
    let Device::Gpu(ordinal) = comm.device() else { panic!("the rank is on a GPU") };
    let [context, untracked] = [(); 2].map(|()| CudaContext::new(ordinal).unwrap());
    let [stream, other] = [(); 2].map(|()| context.new_stream().unwrap());
    for (case, owner) in [untracked.default_stream(), context.default_stream(), other].into_iter().enumerate() {
        let (input, mut output) =
            (owner.clone_htod(&vec![1f32; LEN]).unwrap(), stream.alloc_zeros::<f32>(LEN).unwrap());
        let mut copy = owner.alloc_zeros::<f32>(LEN).unwrap();
        owner.synchronize().unwrap();
        setup.meet(&format!("ready-{case}"));
        std::thread::sleep(std::time::Duration::from_millis(100 * setup.rank as u64));
        comm.on(&stream).all_reduce(&input, &mut output, Op::Sum).unwrap();
        owner.memcpy_dtod(&input, &mut copy).unwrap();
        drop(input);
        let _zeros = owner.alloc_zeros::<f32>(LEN).unwrap();
        assert!(stream.clone_dtoh(&output).unwrap() == vec![2.0; LEN], "case {case}");
    }

    let mut data = stream.alloc_zeros::<f32>(8).unwrap();
    let apart = CudaContext::new_non_primary(ordinal, 0).unwrap().new_stream().unwrap();
    assert_fails(comm.on(&apart).all_reduce_in_place(&mut data, Op::Sum), ErrorKind::InvalidArgument, &["primary"]);
    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED).unwrap();
    assert_fails(comm.on(&stream).barrier(), ErrorKind::InvalidArgument, &["disable_event_tracking"]);
    // SAFETY: the graph has no buffer.
    unsafe { context.disable_event_tracking() };
    comm.on(&stream).barrier().unwrap();
    stream.end_capture(sys::CUgraphInstantiate_flags(0)).unwrap().unwrap().launch().unwrap();
    comm.synchronize().unwrap();
}

fn device_buffers(setup: &Setup) {
    const LEN: usize = 1 << 21;
    let comm = setup.connect();
    let other = comm.split(Some(0), 0, setup.config()).unwrap().unwrap();
    let Device::Gpu(ordinal) = comm.device() else { panic!("the rank is on a GPU") };
    let stream = CudaContext::new(ordinal).unwrap().new_stream().unwrap();
    let _of_one_rank = (setup.rank == 0).then(|| comm.device_buffer::<u8>(0, &stream).unwrap());
    let mut data = comm.device_buffer::<f32>(LEN, &stream).unwrap();
    assert!(data.why_staged(&other).is_some());
    data.register_with(&other).unwrap();
    assert_eq!([&comm, &other].map(|comm| data.why_staged(comm)), [None; 2]);
    stream.memcpy_htod(&vec![1.0; LEN / 2], &mut data.view_mut().slice_mut(..LEN / 2)).unwrap();
    let scalar = stream.clone_htod(&[1.0 + setup.rank as f32]).unwrap();

    let capped = |blocks| CallOptions::new().max_blocks(blocks);
    comm.on(&stream).with_options(capped(2)).all_reduce_in_place(&mut data, ScaledSumAt(&scalar)).unwrap();
    oxccl::group(|group| group.of(&other).with_options(capped(3)).all_reduce_in_place(&mut data, Op::Sum)).unwrap();
    assert!(stream.clone_dtoh(&data.view()).unwrap() == [vec![6.0; LEN / 2], vec![0.0; LEN / 2]].concat());
    assert_eq!([&comm, &other].map(|comm| raw::launched_blocks(comm)), [2, 3]);
    setup.meet("done");
}

fn kinds_of_memory(setup: &Setup) {
    const LEN: usize = 300_000;
    let rank = setup.join();
    let context = CudaContext::new(rank.gpu.as_ref().unwrap().info().ordinal).unwrap();
    context.bind_to_thread().unwrap();
    let call = |count| Call::new(Collective::AllReduce, count, DataType::U32);
    // SAFETY: plain allocations, which last until the process ends.
    let kinds = unsafe {
        let managed = result::malloc_managed(4 * LEN, sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL).unwrap();
        [result::malloc_sync(4 * LEN).unwrap(), result::malloc_host(4 * LEN, 0).unwrap() as u64, managed]
    };
    for data in kinds.map(|address| address as *mut u8) {
        for count in [10, LEN] {
            rank.write(data, &vec![21u32; count]);
            rank.run(call(count), data, data).unwrap();
            assert!(rank.read::<u32>(data, count) == vec![42; count]);
        }
    }
    let unmapped = 0x1000 as *mut u8;
    assert_fails(rank.submit(call(1), unmapped, unmapped), ErrorKind::InvalidArgument, &["sendbuff", "can reach"]);
}
