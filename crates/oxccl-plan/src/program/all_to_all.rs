//! The all-to-all.
//!
//! A host's segments for a remote rank meet at the local rank on the same rail, and cross the network as one message.

use super::build::{Builder, FIRST_HOP, Signal};
use super::steps::{Place, Program};

pub(super) fn program(mut program: Builder<'_>) -> Program {
    let Builder { layout, host, local, locals, .. } = program;
    let (hosts, members) = (layout.hosts(), layout.members(host));
    let output_from = |sender: usize| Place::Output { rank: local as u8, segment: sender as u32 };
    // The net buffer has a piece from every rank, and then those that this rank forwards.
    let (first_position, mut forwarded) = (layout.position_of(members[0]), 0);
    for distance in 0..hosts {
        for targets in layout.members((host + distance) % hosts).chunks(locals) {
            for (forwarder, &target) in targets.iter().enumerate() {
                for sender in if forwarder == local { 0..locals } else { local..local + 1 } {
                    let source = program.collect(sender, forwarder, target as u32, 0..1, forwarded + sender);
                    if forwarder != local {
                        continue;
                    }
                    if distance == 0 {
                        program.add_copy(FIRST_HOP + 1, 0..1, source, output_from(members[sender]));
                        continue;
                    }
                    let staged = Place::Net((layout.ranks() + forwarded + sender) as u32);
                    let is_direct = locals == 1 && program.variant.puts_input;
                    if !is_direct {
                        // In place, the input must have been read before anything arrives in the output.
                        program.add_copy(if sender == local { 0 } else { FIRST_HOP }, 0..1, source, staged);
                    }
                    let to = (first_position + sender) as u32;
                    program.add_put(FIRST_HOP, target, if is_direct { source } else { staged }, [0, 1, to]);
                }
                if forwarder == local && distance > 0 {
                    program.end_message(FIRST_HOP, target, program.signal(0, Signal::ToOwner, host));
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
                program.add_copy(FIRST_HOP + 2, 0..1, arrival, output_from(sender));
            }
        }
    }
    program.finish()
}
