// The data that a block moves between two signals. An algorithm only describes it, with a thread for each rank.
#pragma once

#include "reduce_copy.h"

namespace oxccl {

// One range to two places. A place that is the source stands for none.
struct Fork {
  u64 from, to[2], bytes;
  Passage passage;

  OXCCL_INLINE void move_tile(u64 offset) const {
    bool moves = offset < bytes && (from != to[0] || from != to[1]);
    if (moves) copy_tile(from, to, 2, offset, bytes, u32(from | to[0] | to[1]), passage);
  }
};

// None of its parts depends on another, so waves take them in any order.
struct Step {
  ReduceCopy reduce_copy;
  Fork copies[2 * kMaxRanks];
  u64 longest_copy;
  u32 copy_count;
  Passage reduce_copy_passage;

  // By the whole block. Slots are read before others are filled, so that the cache holds fewer at once.
  template <bool kIsAlone>
  OXCCL_INLINE void run(const CollectiveArgs& args) const {
    reduce_copy.run<kIsAlone>(reduction_of(args), reduce_copy_passage);
    run_copies();
  }

 private:
  // Tiles alternate between the copies, so that all links work at once. They are dealt from the last wave down,
  // and the reduce-copy's from the first up.
  OXCCL_INLINE void run_copies() const {
    if (copy_count == 0) return;
    u64 offset = 0;
    for (u32 index = kWaves - 1 - wave_index();; index += kWaves) {
      offset += index / copy_count * kTileBytes;
      index %= copy_count;
      if (offset >= longest_copy) return;
      copies[index].move_tile(offset);
    }
  }
};

}  // namespace oxccl
