//! How many blocks a rank may launch.
//!
//! A block spins until its counterparts run, so ranks that share a GPU must all fit on it together, and so must all
//! their communicators. The first communicator takes half of the GPU's room, the next a quarter, and so on.

use oxccl_bootstrap::UniqueId;
use parking_lot::Mutex;

/// Users want the rest of a GPU of their own for compute.
const BLOCKS_ON_OWN_GPU: usize = 32;

/// The most that a rank can ask for, as in NCCL, or that fast links give it.
pub const MOST_CHANNELS: usize = 64;

/// The most ranks of one communicator on a GPU.
pub const MAX_RANKS_ON_GPU: usize = 8;

/// One rank's hold on a fraction of a GPU: `1 / 2^(level + 1)` for its whole communicator.
#[derive(Clone, Copy, PartialEq)]
struct Hold {
    gpu: [u8; 16],
    communicator: [u8; 128],
    level: u32,
}

static HOLDS: Mutex<Vec<Hold>> = Mutex::new(Vec::new());

/// A rank's blocks, which go back to the GPU's budget when it is dropped.
pub struct Budget {
    pub blocks: usize,
    hold: Option<Hold>,
}

impl Budget {
    /// For one of `sharers` ranks on a GPU that holds `resident_blocks` at once.
    pub fn take(gpu: [u8; 16], communicator: &UniqueId, sharers: usize, resident_blocks: usize) -> Self {
        if sharers == 1 {
            return Self { blocks: BLOCKS_ON_OWN_GPU.min(resident_blocks / 2).max(1), hold: None };
        }
        let communicator = communicator.to_bytes();
        let mut holds = HOLDS.lock();
        let on_gpu = || holds.iter().filter(|hold| hold.gpu == gpu);
        let sibling = on_gpu().find(|hold| hold.communicator == communicator).map(|hold| hold.level);
        let level = sibling.or_else(|| (0..).find(|&level| on_gpu().all(|hold| hold.level != level))).unwrap_or(0);
        let hold = Hold { gpu, communicator, level };
        holds.push(hold);
        Self { blocks: (resident_blocks.unbounded_shr(level + 1) / sharers).max(1), hold: Some(hold) }
    }
}

impl Drop for Budget {
    fn drop(&mut self) {
        let mut holds = HOLDS.lock();
        if let Some(index) = holds.iter().position(|&hold| Some(hold) == self.hold) {
            holds.swap_remove(index);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn communicators_on_a_shared_gpu_fit_together() {
        let take = |name: &str, sharers: usize| Budget::take([7; 16], &UniqueId::from_name(name), sharers, 264);
        let (first, sibling, second) = (take("a", 8), take("a", 8), take("b", 8));
        assert_eq!([first.blocks, sibling.blocks, second.blocks], [16, 16, 8]);
        drop((first, sibling));
        assert_eq!(take("c", 2).blocks, 66);
        assert_eq!(take("d", 1).blocks, 32);
    }
}
