//! Jobs whose processes have a key.

use std::io::Read;

use rustix::net::{AddressFamily, Protocol, SocketFlags, SocketType, socket_with};

use crate::Test;
use crate::actor::{all_ask, all_do, all_say, joined, start_joining};
use crate::namespaces::Site;

pub const TESTS: &[Test] = &[
    ("no_data_is_on_the_wire", no_data_is_on_the_wire),
    ("a_rank_without_the_key_is_told_why", a_rank_without_the_key_is_told_why),
];

/// For an actor: whether the bytes that actors send are in the packets of its own namespace while it does `work`.
pub fn overhear(work: impl FnOnce() -> oxccl::Result<()>) -> oxccl::Result<String> {
    let all = Protocol::from_raw(u32::from((libc::ETH_P_ALL as u16).to_be()).try_into().unwrap());
    let tap = socket_with(AddressFamily::PACKET, SocketType::RAW, SocketFlags::NONBLOCK, Some(all)).unwrap();
    println!("listening");
    work()?;
    let (mut tap, mut packet, mut total, mut is_plain) = (std::fs::File::from(tap), vec![0; 1 << 16], 0, false);
    while let Ok(count) = tap.read(&mut packet) {
        is_plain |= packet[..count].windows(16).any(|bytes| bytes == [7; 16]);
        total += count;
    }
    assert!(total > 1000);
    Ok(if is_plain { "plain" } else { "hidden" }.into())
}

fn no_data_is_on_the_wire() {
    let site = Site::new(2, true);
    for (order, expected) in [("encrypt", "plain"), ("encrypt sesame", "hidden")] {
        let mut actors = site.actors(&[0, 1, 0, 1], "");
        all_do(&mut actors, order);
        let mut actors = joined(actors);
        ["sum 1", "sum 1000000", "split 4"].into_iter().for_each(|order| all_do(&mut actors, order));
        // The split has turned the ranks round.
        assert_eq!(actors[1].ask("overhear 3 5000"), "listening");
        all_do(&mut actors[..1], "send 2 5000");
        assert_eq!(actors[1].answer(), expected);
        all_say(all_ask(&mut actors[..1], "encrypt other"), &["InvalidUsage", "cannot be changed"]);
        all_do(&mut actors, "sum 1000");
        drop(actors.pop());
        all_say(all_ask(&mut actors, "await-failure"), &["Remote [0]", "crashed or was killed"]);
    }
}

fn a_rank_without_the_key_is_told_why() {
    let site = Site::new(2, true);
    for (first, second, cause) in [
        ("encrypt sesame", "encrypt barley", "it has another encryption key"),
        ("encrypt sesame", "encrypt", "it encrypts, but this process does not"),
        ("encrypt", "encrypt sesame", "it does not encrypt, but this process does"),
    ] {
        let mut actors = site.actors(&[0, 1], "");
        all_say([actors[0].ask(first), actors[1].ask(second)], &["ok"]);
        let id = actors[0].ask("id");
        start_joining(&mut actors, 2, &id);
        all_say([actors[1].answer()], &["Remote", cause]);
    }
}
