//! What every transport's wires must do.

use std::io::Write;

use fastrand::Rng;
use oxccl_bootstrap::wire::{EAGER_BYTES, Lasting, Span, Transport, WireError};
use rustix::event::{PollFd, Timespec, poll};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use crate::rig::*;

const LARGE: usize = 700_001;

crate::tests! {
    fn(&dyn Transport);
    sizes_around_every_limit, huge_message, thousands_of_small_messages, spans_cut_differently_at_each_end,
    adopted_memory, both_directions_at_once, unread_messages_do_not_hold_up_the_other_direction,
    eager_puts_outlive_their_sender, a_mismatch_writes_nothing, lengths_are_compared_in_64_bits,
    a_closed_peer_ends_what_is_unfinished, a_dropped_wire_is_written_no_more, an_idle_wire_sleeps,
    memory_that_is_mapped_again_is_not_stale, a_fork_disturbs_nothing, junk_on_the_stream_writes_nothing
}

fn sizes_around_every_limit(transport: &dyn Transport) {
    let near = (0..=18).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1]);
    let with_headers = [4096 - 24, 4096 - 23, 1024 - 32, 1024 - 31, 32768 - 32, 32768 - 31, 0, 0];
    carry(open(transport), &mut Message::whole(near.chain(with_headers)));
}

fn huge_message(transport: &dyn Transport) {
    carry(open(transport), &mut Message::whole([(21 << 20) + 5, 1]));
}

fn thousands_of_small_messages(transport: &dyn Transport) {
    carry(open(transport), &mut Message::whole((0..2000).map(|index| index * 37 % 1500)));
}

/// Each end has tiny, middling or large spans.
pub fn oddly_cut() -> Vec<Message> {
    let mut random = Rng::with_seed(2);
    let shapes = [(5000, [2, 5000]), (60_000, [30, 9000]), (LARGE + LARGE / 2, [5000, LARGE])];
    let ends = shapes.into_iter().flat_map(|(bytes, [short, long])| {
        [(bytes, short, short), (bytes, short, long), (bytes, long, short), (bytes, long, long)]
    });
    let message =
        |(seed, (bytes, from, to))| Message::new(seed, &cuts(&mut random, bytes, from), &cuts(&mut random, bytes, to));
    ends.enumerate().map(message).collect()
}

fn spans_cut_differently_at_each_end(transport: &dyn Transport) {
    carry(open(transport), &mut oddly_cut());
}

fn adopted_memory(transport: &dyn Transport) {
    let mut messages = oddly_cut();
    // Only the middle, so that spans cross into it and out again.
    let mut adopt = |end: &mut Scattered| {
        let Span { address, bytes } = span_of(end.memory());
        transport.adopt(Lasting::Host(Span { address: address + bytes / 4, bytes: (bytes / 2).min(500_000) })).unwrap()
    };
    let _kept: Vec<_> = messages.iter_mut().flat_map(|it| [&mut it.source, &mut it.target]).map(&mut adopt).collect();
    carry(open(transport), &mut messages);
}

fn both_directions_at_once(transport: &dyn Transport) {
    let sizes =
        |seed| (0..120).scan(Rng::with_seed(seed), |random, _| Some(random.usize(..400_000) >> random.u8(..14)));
    let (mut out, mut back) = (Message::whole(sizes(3)), Message::whole(sizes(4)));
    let mut wires = open(transport);
    let [near, far] = &mut wires;
    queue(&mut out, near, far);
    queue(&mut back, far, near);
    run(&mut wires, |signals| signals.iter().all(|end| (end.sent, end.received) == (120, 120))).unwrap();
    assert_arrived(&out);
    assert_arrived(&back);
}

fn unread_messages_do_not_hold_up_the_other_direction(transport: &dyn Transport) {
    let (mut unread, mut back) = (Message::whole([EAGER_BYTES; 200]), Message::whole([LARGE, 60_000, 1]));
    let mut wires = open(transport);
    let [near, far] = &mut wires;
    unread.iter().for_each(|message| message.put(near));
    queue(&mut back, far, near);
    run(&mut wires, |signals| signals[0].received == 3).unwrap();
    unread.iter_mut().for_each(|message| message.expect(&mut wires[1]));
    deliver(&mut wires, 200);
    assert_arrived(&unread);
    assert_arrived(&back);
}

fn eager_puts_outlive_their_sender(transport: &dyn Transport) {
    let mut messages = Message::whole([0, 1, 100].into_iter().chain([EAGER_BYTES; 6]));
    let [near, far] = open(transport);
    let (mut near, mut far) = ([near], [far]);
    // A socket that closes with this unread is reset.
    messages[1].put(&mut far[0]);
    run(&mut far, |signals| signals[0].sent == 1).unwrap();
    messages.iter().for_each(|message| message.put(&mut near[0]));
    run(&mut near, |signals| signals[0].sent == 9).unwrap();
    drop(near);
    // One at a time, so that the end is known before the last is asked for.
    for (count, message) in (1..).zip(&mut messages) {
        message.source.memory().fill(0);
        message.expect(&mut far[0]);
        run(&mut far, |signals| signals[0].received == count).unwrap();
    }
    assert_arrived(&messages);
    assert_eq!(far[0].poll().unwrap().received, 9, "nothing is unfinished, so there is no error");
}

fn a_mismatch_writes_nothing(transport: &dyn Transport) {
    let sizes = [0, 9, 60_000, LARGE];
    let lengths = sizes.into_iter().flat_map(|sent| sizes.map(|expected| (sent, expected))).chain([(LARGE, LARGE + 1)]);
    for (index, (sent, expected)) in lengths.enumerate() {
        let mut tag = TAG;
        tag[index % 2] ^= u64::from(sent == expected) << 40;
        let (source, mut target) = (Scattered::filled(0, &[sent]), Scattered::empty(&[expected]));
        let mut earlier = Message::whole([5]);
        let mut wires = open(transport);
        let [near, far] = &mut wires;
        queue(&mut earlier, near, far);
        source.put(near, tag);
        target.expect(far, TAG);
        run(&mut wires, |signals| signals[1].received == 1).unwrap();
        for error in [error_of(&mut wires), error_of(&mut wires)] {
            let is_right =
                matches!(error, WireError::Unexpected { tag: seen, bytes } if (seen, bytes) == (tag, sent as u64));
            assert!(is_right, "{sent} bytes for {expected}: {error:?}");
        }
        drop(wires);
        assert!(target.is_untouched(), "{sent} bytes for {expected}");
        assert_arrived(&earlier);
    }
}

fn lengths_are_compared_in_64_bits(transport: &dyn Transport) {
    let (mut source, mut target) = (vec![0; 1 << 20], Scattered::empty(&[1 << 20]));
    let mut wires = open(transport);
    // SAFETY: the source outlives the wires.
    unsafe { wires[0].put(TAG, &[span_of(&mut source); 4097]) };
    target.expect(&mut wires[1], TAG);
    assert!(matches!(error_of(&mut wires), WireError::Unexpected { tag: TAG, bytes: 0x1_0010_0000 }));
    assert!(target.is_untouched());
}

fn a_closed_peer_ends_what_is_unfinished(transport: &dyn Transport) {
    let (mut source, mut target) = (vec![0; 1 << 20], Scattered::empty(&[LARGE]));
    for (is_put, closes_first) in [(false, false), (false, true), (true, false), (true, true)] {
        let [mut near, far] = open(transport);
        let far = Some(far).filter(|_| !closes_first);
        if is_put {
            // SAFETY: the source outlives the wires.
            unsafe { near.put(TAG, &[span_of(&mut source); 200]) }
        } else {
            target.expect(&mut near, TAG)
        }
        if far.is_some() {
            near.poll().unwrap();
        }
        drop(far);
        let mut near = [near];
        assert!(matches!([error_of(&mut near), error_of(&mut near)], [WireError::Closed, WireError::Closed]));
    }
}

fn a_dropped_wire_is_written_no_more(transport: &dyn Transport) {
    let (mut messages, mut signal) = (Message::whole([LARGE, 400_000]), Message::whole([1]));
    let _kept = transport.adopt(Lasting::Host(span_of(messages[1].target.memory()))).unwrap();
    let mut wires = open(transport);
    let [near, far] = &mut wires;
    messages.iter_mut().for_each(|message| message.expect(far));
    // Any grants have arrived once a later message has.
    queue(&mut signal, far, near);
    run(&mut wires, |signals| signals[0].received == 1).unwrap();
    let [mut near, far] = wires;
    drop(far);
    let mut endless = vec![0; 1 << 20];
    messages.iter().for_each(|message| message.put(&mut near));
    // SAFETY: it outlives the wire.
    unsafe { near.put(TAG, &[span_of(&mut endless); 200]) };
    assert!(matches!(error_of(&mut [near]), WireError::Closed));
    assert!(messages.iter().all(|message| message.target.is_untouched()));
}

fn an_idle_wire_sleeps(transport: &dyn Transport) {
    let rings = |wire: &mut Box<dyn oxccl_bootstrap::wire::Wire>| {
        let (fd, events) = wire.alarm();
        poll(&mut [PollFd::new(&fd, events)], Some(&Timespec::default())).unwrap() > 0
    };
    let (mut messages, mut awaited) = (Message::whole([1, 60_000]), Scattered::empty(&[1]));
    let mut wires = open(transport);
    let [near, far] = &mut wires;
    queue(&mut messages, near, far);
    awaited.expect(far, TAG);
    deliver(&mut wires, 2);
    // Late completions may ring a few times, but a peer that does nothing is neither an error nor a reason to wake.
    let [near, mut far] = wires;
    assert!((0..50).filter(|_| far.poll().map(|_| rings(&mut far)).unwrap()).count() < 10);

    let mut wires = open(transport);
    messages[0].put(&mut wires[0]);
    run(&mut wires[..1], |signals| signals[0].sent == 1).unwrap();
    let [sender, mut unasked] = wires;
    drop((sender, near));
    unasked.poll().unwrap();
    assert!(!rings(&mut unasked), "neither a message nor an end is of use until something is expected");
}

fn memory_that_is_mapped_again_is_not_stale(transport: &dyn Transport) {
    let map = |address: usize, flags| {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: it replaces only this test's own mapping, of which no slice is left.
        unsafe {
            let start = mmap_anonymous(address as _, 2 * LARGE, access, MapFlags::PRIVATE | flags).unwrap();
            std::slice::from_raw_parts_mut(start.cast::<u8>(), 2 * LARGE)
        }
    };
    let (mut wires, address) = (open(transport), map(0, MapFlags::empty()).as_ptr() as usize);
    for round in 1..=4 {
        let (source, target) = map(address, MapFlags::FIXED).split_at_mut(LARGE);
        source.copy_from_slice(&content(round, LARGE));
        let adopt = |half: &mut [u8]| transport.adopt(Lasting::Host(span_of(&mut half[..500_000]))).unwrap();
        let _kept = (round == 3).then(|| [adopt(source), adopt(target)]);
        // SAFETY: the mapping stays until the message is complete.
        unsafe { (wires[0].put(TAG, &[span_of(source)]), wires[1].expect(TAG, &[span_of(target)])) };
        deliver(&mut wires, round as usize);
        assert!(source == target, "round {round}");
    }
    // SAFETY: it is no longer used.
    unsafe { munmap(address as _, 2 * LARGE) }.unwrap();
}

fn a_fork_disturbs_nothing(transport: &dyn Transport) {
    let mut messages = Message::whole([LARGE, 100]);
    let mut wires = open(transport);
    messages[0].expect(&mut wires[1]);
    wires[1].poll().unwrap();
    let mut status = -1;
    // SAFETY: the child only reads its memory, drops its copies and ends.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            drop(wires);
            libc::_exit(i32::from(!messages[0].target.has_its_gaps()));
        }
        // A write is what would part the pinned pages from this process.
        messages[0].target.memory()[4096..LARGE].fill(0);
        libc::waitpid(child, &mut status, 0);
    }
    assert_eq!(status, 0);
    messages[1].expect(&mut wires[1]);
    messages.iter().for_each(|message| message.put(&mut wires[0]));
    deliver(&mut wires, 2);
    assert_arrived(&messages);
}

fn junk_on_the_stream_writes_nothing(transport: &dyn Transport) {
    for seed in 0..8 {
        let (mut target, junk) = (Scattered::empty(&[100 << seed]), content(seed, 24 + 90 * seed as usize));
        let [near, far] = streams();
        let mut stranger = far.try_clone().unwrap();
        let mut wires = try_open([transport; 2], [near, far], 0).unwrap();
        stranger.write_all(&junk).unwrap();
        target.expect(&mut wires[0], TAG);
        assert!(!matches!(error_of(&mut wires), WireError::Closed));

        let [near, mut far] = streams();
        far.write_all(&junk).unwrap();
        drop(far);
        if let Ok(mut wire) = transport.open(near, 0) {
            target.expect(&mut wire, TAG);
            error_of(&mut [wire]);
        }
        assert!(target.is_untouched());
    }
}
