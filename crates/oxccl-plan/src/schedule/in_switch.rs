//! Sums that NVSwitch makes. Its order is its own, so only users who ask get them.

use super::Schedule;
use super::programs::Programs;
use crate::Links;
use crate::program::{Fold, Place, Recipe};

pub(super) const NAME: &str = "nvls";
/// The part of a link's rate that multicast reaches. NCCL's allreduce gets 480 GB/s where the links would allow 577.
const EFFICIENCY: f64 = 0.83;

/// Every rank stages its input in its own heap. Each then has the switch sum one piece, and gives that to its receivers.
pub(super) fn schedule(recipe: Recipe, links: &Links) -> Schedule {
    let slowed = Links { capacities: links.capacities.iter().map(|it| it * EFFICIENCY).collect(), ..links.clone() };
    let (ranks, shape, mut programs) = (links.ranks, recipe.shape(), Programs::new(recipe, &slowed));
    let up = |rank: usize| links.way(rank, (rank + 1) % ranks).next();
    let down = |rank: usize| links.way((rank + 1) % ranks, rank).next_back();
    let (sum, count) = (Some(Fold { reads_inputs: true, continues: false, is_final: true }), ranks as u32);
    for rank in 0..ranks {
        let (own, number) = (rank as u8, rank as u32);
        let output = Place::Output { rank: own, segment: 0 };
        let segments = if shape.split_input { count } else { 1 };
        programs.pieces = [0, count / segments];
        for segment in 0..segments {
            let (from, to) = (Place::Input { rank: own, segment }, Place::Outbox { rank: own, offset: segment });
            programs.add_move((0, rank), None, vec![from], vec![to]);
        }
        programs.add_traffic(1, up(rank), count);
        programs.add_traffic(1, down(rank), 1);
        programs.pieces = [if shape.split_input { 0 } else { number }, 1];
        programs.staged[rank] = if shape.split_input { count } else { 2 * count };
        if shape.split_input {
            programs.add_move((1, rank), sum, vec![Place::Multicast(number)], vec![output]);
            continue;
        }
        programs.add_move((1, rank), sum, vec![Place::Multicast(number)], vec![Place::Multicast(count + number)]);
        programs.add_traffic(1, up(rank), 1);
        programs.add_traffic(1, down(rank), count);
        programs.pieces = [0, count];
        programs.add_move((2, rank), None, vec![Place::Inbox { rank: own, offset: count }], vec![output]);
    }
    programs.finish(NAME, if shape.split_input { 1 } else { ranks })
}
