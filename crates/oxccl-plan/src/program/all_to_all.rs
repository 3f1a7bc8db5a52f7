//! The all-to-all.
//!
//! A host's segments for a remote rank meet at the local rank on the same rail, and cross the network as one message.

use super::build::{Builder, FIRST_HOP, Signal, part};
use super::steps::{Place, Program};

pub(super) fn program(mut program: Builder<'_>) -> Program {
    let Builder { layout, host, local, locals, .. } = program;
    let (hosts, members) = (layout.hosts(), layout.members(host));
    let output_from = |sender: usize| vec![Place::Output { rank: local as u8, segment: sender as u32 }];
    // The net buffer has a piece from every rank, and then those that this rank forwards.
    let (first_position, mut forwarded) = (layout.position_of(members[0]), 0);
    for distance in 0..hosts {
        for targets in layout.members((host + distance) % hosts).chunks(locals) {
            for (forwarder, &target) in targets.iter().enumerate() {
                let mut collect = |sender| program.collect(sender, forwarder, [target as u32, 0], forwarded + sender);
                if forwarder != local {
                    collect(local);
                    continue;
                }
                let sources: Vec<_> = (0..locals).map(collect).collect();
                let mut parts = Vec::new();
                for (sender, source) in sources.into_iter().enumerate() {
                    // In place, the input must have been read before anything arrives in the output.
                    let phase = if sender == local { 0 } else { FIRST_HOP };
                    let staged = Place::Net((layout.ranks() + forwarded + sender) as u32);
                    let is_direct = locals == 1 && program.variant.puts_input;
                    if distance == 0 {
                        program.add_move(FIRST_HOP + 1, 0, None, vec![source], output_from(members[sender]));
                    } else if !is_direct {
                        program.add_move(phase, 0, None, vec![source], vec![staged]);
                    }
                    parts.push(part(if is_direct { source } else { staged }, 0, 1, first_position + sender));
                }
                if distance > 0 {
                    program.add_message(FIRST_HOP, target, program.signal(0, Signal::ToOwner, host), parts);
                }
            }
            forwarded += locals;
        }
        let from = (host + hosts - distance) % hosts;
        if from != host {
            let senders = layout.members(from);
            program.add_wait(FIRST_HOP + 2, senders[local % senders.len()], program.signal(0, Signal::ToOwner, from));
            for &sender in senders {
                let arrival = Place::Net(layout.position_of(sender) as u32);
                program.add_move(FIRST_HOP + 2, 0, None, vec![arrival], output_from(sender));
            }
        }
    }
    program.finish()
}
