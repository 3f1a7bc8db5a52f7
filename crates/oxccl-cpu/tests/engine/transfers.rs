//! Sends and receives.

use oxccl_cpu::{Buffer, Transfer};
use oxccl_plan::{Call, Collective as Kind, DataType};
use proptest::prelude::*;
use proptest::sample::select;

use crate::case::{Case, Placement};
use crate::collectives::first_sequences;
use crate::world::{Rank, Region, on_threads, run_together, world};
use crate::{assert_same, noise, seeded};

pub fn send(peer: usize, bytes: usize, buffer: Buffer) -> Transfer {
    Transfer { call: Call { root: peer, ..Call::new(Kind::Send, bytes, DataType::U8) }, buffer }
}

pub fn receive(peer: usize, bytes: usize, buffer: Buffer) -> Transfer {
    Transfer { call: Call { root: peer, ..Call::new(Kind::Recv, bytes, DataType::U8) }, buffer }
}

#[derive(Clone, Copy, Debug)]
struct Message {
    sender: usize,
    receiver: usize,
    bytes: usize,
    in_window: bool,
}

prop_compose! {
    fn messages()(
        (sender, receiver, in_window, nudge) in (0usize..60, 0usize..60, any::<bool>(), -1isize..=1),
        bytes in prop_oneof![select(&[0usize, 40, 64][..]), 0usize..5000, (1usize..20).prop_map(|pieces| pieces << 15)],
    ) -> Message {
        Message { sender, receiver, bytes: bytes.saturating_add_signed(nudge), in_window }
    }
}

/// One rank's transfers, and what each of its receives must bring.
struct Mail {
    transfers: Vec<Transfer>,
    expected: Vec<(Region, Vec<u8>)>,
}

impl Mail {
    fn new(rank: &mut Rank, ranks: usize, messages: &[Message]) -> Self {
        let mut mail = Self { transfers: Vec::new(), expected: Vec::new() };
        for (index, &Message { sender, receiver, bytes, in_window }) in messages.iter().enumerate() {
            if sender % ranks == rank.index {
                let region = rank.holding(&noise(index as u64, bytes));
                mail.transfers.push(send(receiver % ranks, bytes, region.buffer(0, in_window)));
            }
            if receiver % ranks == rank.index {
                let region = rank.allocate(bytes, index % 64);
                mail.transfers.push(receive(sender % ranks, bytes, region.plain()));
                mail.expected.push((region, noise(index as u64, bytes)));
            }
        }
        // Only the order within a pair and direction matters, and this one is the likeliest to deadlock.
        mail.transfers.sort_by_key(|transfer| transfer.call.collective == Kind::Send);
        mail
    }

    fn check(&self) {
        self.expected.iter().for_each(|(region, expected)| assert_same(region.read(), expected, "a message"));
    }
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn groups_deliver_every_message_beside_a_collective(
        ranks in 1usize..=5,
        first_sequence in first_sequences(),
        groups in prop::collection::vec(prop::collection::vec(messages(), 0..20), 3),
    ) {
        let case = Case::random(Call::new(Kind::AllGather, 150_000, DataType::U8), ranks, 1);
        on_threads(&mut world(ranks), |rank| {
            rank.engine.start_sequences_at(first_sequence);
            for messages in &groups {
                let (mail, collective) = (Mail::new(rank, ranks, messages), case.prepare(rank, Placement::default()));
                assert_eq!(rank.run_batch(&[collective.work], &mail.transfers), Ok(()));
                mail.check();
                collective.check();
            }
        });
    }

    #[test]
    fn one_thread_delivers_every_message(ranks in 1usize..=5, messages in prop::collection::vec(messages(), 0..20)) {
        let mut world = world(ranks);
        let mail: Vec<_> = world.iter_mut().map(|rank| Mail::new(rank, ranks, &messages)).collect();
        let work = world.iter_mut().zip(&mail).map(|(rank, mail)| (rank, &[][..], &mail.transfers[..]));
        assert_eq!(run_together(work, |_, _| {}), vec![Ok(()); ranks]);
        mail.iter().for_each(Mail::check);
    }
}

fn exchange(ranks: usize, messages: &[Message], prepare: impl Fn(&mut Rank) + Sync) {
    on_threads(&mut world(ranks), |rank| {
        prepare(rank);
        let mail = Mail::new(rank, ranks, messages);
        assert_eq!(rank.run_batch(&[], &mail.transfers), Ok(()));
        mail.check();
    });
}

#[test]
fn more_messages_than_a_ring_holds_arrive_in_order() {
    let message = |index: usize| Message { sender: 0, receiver: 1, bytes: index % 90, in_window: false };
    exchange(2, &(0..1000).map(message).collect::<Vec<_>>(), |rank| rank.engine.start_sequences_at(u64::MAX - 30));
}

#[test]
fn sixty_four_ranks_all_send_to_one_another() {
    let message =
        |index: usize| Message { sender: index / 64, receiver: index % 64, bytes: index * 7 % 9000, in_window: false };
    exchange(64, &(0..64 * 64).map(message).collect::<Vec<_>>(), |_| {});
}

#[test]
fn messages_beyond_the_cache_arrive() {
    exchange(
        2,
        &[false, true].map(|in_window| Message { sender: 0, receiver: 1, bytes: 9_000_001, in_window }),
        |_| {},
    );
}

#[test]
fn messages_beyond_the_cache_cross() {
    let message = |sender, bytes| Message { sender, receiver: 1 - sender, bytes, in_window: false };
    let messages = [message(0, 9_000_001), message(0, 8 << 20), message(1, 12 << 20), message(1, 700_000)];
    exchange(2, &messages, |_| {});

    // On one thread, the two ranks keep in step.
    let mut world = world(2);
    let mail: Vec<_> = world.iter_mut().map(|rank| Mail::new(rank, 2, &messages)).collect();
    let batches = world.iter_mut().zip(&mail).map(|(rank, mail)| (rank, &[][..], &mail.transfers[..]));
    assert_eq!(run_together(batches, |_, _| {}), [Ok(()), Ok(())]);
    mail.iter().for_each(Mail::check);
}

#[test]
fn small_sends_finish_without_their_receiver_and_outlive_their_sender() {
    let messages = [0, 8, 1000, 4096].map(|bytes| Message { sender: 0, receiver: 1, bytes, in_window: true });
    for mut rank in world(2) {
        let mail = Mail::new(&mut rank, 2, &messages);
        for transfer in &mail.transfers {
            assert_eq!(rank.run_batch(&[], &[*transfer]), Ok(()));
        }
        mail.check();
        rank.leave();
    }
}

/// The ranks take turns, so no send can wait for room. The large messages fill the ring and every ping-pong slot at
/// hand.
#[test]
fn ping_pong_slots_come_back_with_the_replies() {
    let mut world = world(2);
    for (turn, bytes) in [768 << 10, 1 << 20, 1 << 20, 1000, 1000].into_iter().enumerate() {
        let (sender, receiver) = (turn % 2, 1 - turn % 2);
        let content = noise(turn as u64 + 1, bytes);
        let (source, target) = (world[sender].holding(&content), world[receiver].allocate(bytes, turn));
        assert_eq!(world[sender].run_batch(&[], &[send(receiver, bytes, source.plain())]), Ok(()));
        assert_eq!(world[receiver].run_batch(&[], &[receive(sender, bytes, target.plain())]), Ok(()));
        assert_same(target.read(), &content, "a message");
    }
}

#[test]
fn a_send_pairs_with_a_receive_of_the_same_bytes_in_another_type() {
    on_threads(&mut world(2), |rank| {
        let region = rank.holding(&[rank.index as u8 + 1; 8]);
        let as_word = Transfer { call: Call::new(Kind::Recv, 1, DataType::U64), buffer: region.plain() };
        let transfer = if rank.index == 0 { send(1, 8, region.plain()) } else { as_word };
        assert_eq!(rank.run_batch(&[], &[transfer]), Ok(()));
        assert_eq!(region.read(), [1; 8]);
    });
}

/// Were the buffers lent, one rank would read what the other had already overwritten.
#[test]
fn a_buffer_that_is_also_received_into_is_not_lent() {
    const BYTES: usize = 60_000;
    let mut world = world(2);
    let regions = [0, 1].map(|rank| world[rank].holding(&noise(rank as u64 + 1, BYTES)));
    let lists = [0, 1].map(|rank| [send, receive].map(|make| make(1 - rank, BYTES, regions[rank].in_window())));
    let outcomes = run_together(world.iter_mut().zip(&lists).map(|(rank, list)| (rank, &[][..], &list[..])), |_, _| {});
    assert_eq!(outcomes, [Ok(()), Ok(())]);
    assert_same(regions[0].read(), &noise(2, BYTES), "rank 0's buffer");
    assert_same(regions[1].read(), &noise(1, BYTES), "rank 1's buffer");
}
