//! What every transport's connections must do.

use std::io::Write;
use std::time::Duration;

use fastrand::Rng;
use oxccl_transport::{Error, Header, Memory, Span, place, trial};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use crate::rig::*;

const LARGE: usize = 700_001;
const BRIEF: Duration = Duration::from_millis(30);

crate::tests! {
    fn(Make);
    sizes_around_every_limit, huge_message, thousands_of_small_messages, sources_in_a_registered_region,
    both_directions_at_once, puts_and_requests_keep_their_order, a_target_may_wait_and_take_little_at_a_time,
    a_put_out_of_range_writes_nothing, delivered_puts_outlive_their_sender, a_closed_peer_ends_what_is_unfinished,
    a_dropped_connection_is_written_no_more, an_idle_connection_sleeps, memory_that_is_mapped_again_is_not_stale,
    a_fork_disturbs_nothing, a_window_is_written_until_it_is_dropped, junk_on_the_stream_writes_nothing, it_passes_its_trial
}

fn sizes_around_every_limit(make: Make) {
    let near = (0..=18).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1]);
    let with_headers = [17 << 10, 32 << 10, 192 << 10].into_iter().flat_map(|limit| [limit - 40, limit - 39]);
    Messages::new(near.chain(with_headers).chain([0, 0])).carry(|bytes| open(make, bytes));
}

fn huge_message(make: Make) {
    Messages::new([(21 << 20) + 5, 1]).carry(|bytes| open(make, bytes));
}

fn thousands_of_small_messages(make: Make) {
    Messages::new((0..2000).map(|index| index * 37 % 1500)).carry(|bytes| open(make, bytes));
}

fn sources_in_a_registered_region(make: Make) {
    let mut messages = Messages::new([1, 255, 256, 5000, 300_000, 0, 9]);
    let source = Memory::Host(span_of(&mut messages.image));
    let mut kept = Vec::new();
    messages.carry(|bytes| {
        let ends = open(make, bytes);
        kept.push(ends[0].transport.register(9, source).unwrap());
        ends
    });
}

fn both_directions_at_once(make: Make) {
    let sizes =
        |seed| (0..120).scan(Rng::with_seed(seed), |random, _| Some(random.usize(..400_000) >> random.u8(..14)));
    let (out, back) = (Messages::new(sizes(3)), Messages::new(sizes(4)));
    for [to_far, to_near] in [[REGISTERED, REGISTERED], [WINDOW, WINDOW], [REGISTERED, WINDOW]] {
        let mut ends = open(make, out.image.len().max(back.image.len()));
        out.put(&mut ends[0], to_far);
        back.put(&mut ends[1], to_near);
        deliver(&mut ends);
        out.assert_arrived(&ends[1], to_far);
        back.assert_arrived(&ends[0], to_near);
    }
}

/// Requests always pass through the target, and plain puts need not.
fn puts_and_requests_keep_their_order(make: Make) {
    let (mut ends, mut sources) = (open(make, 3000), [1, 2].map(|seed| content(seed, 3000)));
    ends[0].put(place(REGISTERED, 0), &[]);
    deliver(&mut ends);
    for kinds in [[REQUEST, Header::PUT], [Header::PUT, REQUEST]] {
        ends[1].regions.is_held = true;
        for (kind, source) in kinds.into_iter().zip(&mut sources) {
            ends[0].send(kind, place(REGISTERED, 0), span_of(source));
        }
        ends[0].put(place(REGISTERED, 0), &[]);
        assert!(!run_for(&mut ends, BRIEF, |ends| ends[1].signal() == ends[0].queued).unwrap());
        ends[1].regions.is_held = false;
        deliver(&mut ends);
        assert!(ends[1].regions.data[0] == sources[1], "{kinds:?}");
    }
    assert_eq!(ends[1].regions.requests.iter().map(|it| (it.kind, it.value)).collect::<Vec<_>>(), [(77, 2), (77, 6)]);
}

fn a_target_may_wait_and_take_little_at_a_time(make: Make) {
    let (messages, back) = (Messages::new([0, 5, LARGE, 0, 40_000]), Messages::new([LARGE]));
    let mut ends = open(make, messages.image.len());
    (ends[1].regions.is_held, ends[1].regions.appetite) = (true, 7001);
    ends[0].send(REQUEST, 0, Span::default());
    messages.put(&mut ends[0], WINDOW);
    back.put(&mut ends[1], REGISTERED);
    run(&mut ends, |ends| ends[0].signal() == 1).unwrap();
    assert!(ends[1].signal() == 0 && ends[1].regions.requests.is_empty());
    ends[1].regions.is_held = false;
    deliver(&mut ends);
    messages.assert_arrived(&ends[1], WINDOW);
}

fn a_put_out_of_range_writes_nothing(make: Make) {
    for (key, offset, bytes) in [(REGISTERED, 1, 5000), (REGISTERED, 1 << 40, 1), (WINDOW, 0, 5001), (99, 0, 1)] {
        let (source, mut ends) = (content(0, bytes), open(make, 5000));
        ends[0].put(place(key, offset), &source);
        assert!(matches!(error_of(&mut ends), Error::Refused(_)));
        assert!(ends[1].signal() == 0 && ends[1].regions.data.concat() == [UNTOUCHED; 10_000]);
    }
}

fn delivered_puts_outlive_their_sender(make: Make) {
    let mut messages = Messages::new([0, 1, 100].into_iter().chain([8192; 6]));
    let mut ends = open(make, messages.image.len());
    [REGISTERED, WINDOW].into_iter().for_each(|key| ends[0].put(place(key, 0), &[UNTOUCHED]));
    deliver(&mut ends);
    // A socket that closes with this unread is reset.
    ends[1].send(REQUEST, 0, Span::default());
    messages.put(&mut ends[0], WINDOW);
    run(&mut ends[..1], |ends| ends[0].sent == 11).unwrap();
    run(&mut ends[1..], |ends| ends[0].sent == 1).unwrap();
    ends[0].connection.as_mut().unwrap().finish();
    while !ends[0].connection.as_ref().unwrap().is_delivered() {
        // A plugin moves nothing by itself.
        if ends[0].transport.name() == "Strict" {
            ends.iter_mut().for_each(|end| _ = end.poll().unwrap());
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    ends[0].connection = None;
    let image = std::mem::take(&mut messages.image);
    assert!(matches!(error_of(&mut ends), Error::Closed));
    assert!(ends[1].signal() == 11 && ends[1].regions.data[WINDOW as usize] == image);
}

fn a_closed_peer_ends_what_is_unfinished(make: Make) {
    let source = vec![0; 1 << 20];
    for (puts, was_in_touch) in [(0, false), (0, true), (200, false), (200, true)] {
        let mut ends = open(make, 1 << 20);
        if was_in_touch {
            ends[0].put(place(REGISTERED, 0), &[1]);
            deliver(&mut ends);
        }
        (0..puts).for_each(|_| ends[0].put(place(WINDOW, 0), &source));
        ends[0].poll().unwrap();
        ends[1].connection = None;
        assert!(matches!(error_of(&mut ends), Error::Closed));
    }
}

fn a_dropped_connection_is_written_no_more(make: Make) {
    let (source, mut ends) = (content(0, LARGE), open(make, LARGE));
    (0..200).for_each(|_| ends[0].put(place(REGISTERED, 0), &source));
    run(&mut ends, |ends| ends[1].signal() > 0).unwrap();
    ends[1].connection = None;
    ends[1].regions.data[0].fill(0);
    assert!(matches!(error_of(&mut ends), Error::Closed));
    assert!(ends[1].regions.data[0] == vec![0; LARGE]);
}

fn an_idle_connection_sleeps(make: Make) {
    let messages = Messages::new([1, LARGE]);
    let (mut ends, mut polls) = (open(make, messages.image.len()), 0);
    messages.put(&mut ends[0], WINDOW);
    deliver(&mut ends);
    // Late completions may ring a few times, but a peer that does nothing is neither an error nor a reason to wake.
    let count = |_: &[End]| {
        polls += 1;
        polls > 300
    };
    assert!(!run_for(&mut ends, BRIEF, count).unwrap());
}

fn memory_that_is_mapped_again_is_not_stale(make: Make) {
    let map = |address: usize, flags| {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: it replaces only this test's own mapping, of which no slice is left.
        unsafe {
            let start = mmap_anonymous(address as _, LARGE, access, MapFlags::PRIVATE | flags).unwrap();
            std::slice::from_raw_parts_mut(start.cast::<u8>(), LARGE)
        }
    };
    let (mut ends, address) = (open(make, LARGE), map(0, MapFlags::empty()).as_ptr() as usize);
    for round in 1..=4 {
        let source = map(address, MapFlags::FIXED);
        source.copy_from_slice(&content(round, LARGE));
        let _kept = (round == 3).then(|| ends[0].transport.register(9, Memory::Host(span_of(source))).unwrap());
        ends[0].put(place(REGISTERED, 0), source);
        deliver(&mut ends);
        assert!(ends[1].regions.data[0] == source, "round {round}");
    }
    // SAFETY: it is no longer used.
    unsafe { munmap(address as _, LARGE) }.unwrap();
}

fn a_fork_disturbs_nothing(make: Make) {
    let messages = Messages::new([LARGE, 100]);
    let (mut ends, mut status) = (open(make, messages.image.len()), -1);
    ends[0].put(place(REGISTERED, 0), &[0]);
    deliver(&mut ends);
    // SAFETY: the child only drops its copies and ends.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            ends.iter_mut().for_each(|end| end.connection = None);
            libc::_exit(0);
        }
        // A write is what would part the pinned pages from this process.
        ends[1].regions.data[0].fill(UNTOUCHED);
        libc::waitpid(child, &mut status, 0);
    }
    assert_eq!(status, 0);
    messages.put(&mut ends[0], REGISTERED);
    deliver(&mut ends);
    messages.assert_arrived(&ends[1], REGISTERED);
}

fn a_window_is_written_until_it_is_dropped(make: Make) {
    let messages = Messages::new([1, 300, LARGE, 0, 5000]);
    let mut ends = open(make, messages.image.len());
    let window = Memory::Host(span_of(&mut ends[1].regions.data[WINDOW as usize]));
    let registration = ends[1].transport.register_window(WINDOW, window);
    assert_eq!(registration.is_ok(), ends[1].transport.takes_windows());
    messages.put(&mut ends[0], WINDOW);
    // The signal of this one is the target's to give, once its data is there.
    let mut last = messages.image[..9].to_vec();
    ends[0].send(*Header::PUT_AND_TELL.start(), place(WINDOW, 0), span_of(&mut last));
    run(&mut ends, |ends| ends[0].sent == 6 && ends[1].regions.requests.len() == 1).unwrap();
    messages.assert_arrived(&ends[1], WINDOW);

    // The peer still has its key, and the target takes nothing more.
    drop(registration);
    ends[1].regions.is_held = true;
    ends[0].put(place(WINDOW, 0), &[0; 300]);
    let _ = run_for(&mut ends, BRIEF, |_| false);
    messages.assert_arrived(&ends[1], WINDOW);
}

fn junk_on_the_stream_writes_nothing(make: Make) {
    for seed in 0..8 {
        let [near, mut far] = streams();
        far.write_all(&content(seed, 128 + 90 * seed as usize)).unwrap();
        let mut ends = [End::new(make(), near, 0, 100)];
        assert!(!matches!(error_of(&mut ends), Error::Closed));
        assert!(ends[0].regions.data.concat() == [UNTOUCHED; 200]);
    }
}

fn it_passes_its_trial(make: Make) {
    trial::alone(&*make()).unwrap();
}
