// The data that a block moves between two signals. An algorithm only describes it, with a thread for each rank.
#pragma once

#include "reduce_copy.h"

namespace oxccl {

// One range to two places. A place that is the source stands for none.
struct Fork {
  u64 from, to[2], bytes;
  Passage passage;
};

// None of its parts depends on another, so waves take them in any order.
struct Step {
  ReduceCopy reduce_copy;
  Fork copies[2 * kMaxRanks];
  u64 longest_copy;
  u32 copy_count;
  Passage reduce_copy_passage;

  // By the whole block. Slots are read before others are filled, so that the cache holds fewer at once.
  template <u32 kSummed>
  OXCCL_INLINE void run(const CollectiveArgs& args) const {
    reduce_copy.run<kSummed>(reduction_of(args), reduce_copy_passage);
    reconverge();
    if (copy_count) run_copies<true>(kWaves - 1 - uniform(wave_index()), 0);
  }

 private:
  // Tiles alternate between the copies, so that all links work at once. They are dealt from the last wave down,
  // and the reduce-copy's from the first up.
  template <bool kIsAligned>
  OXCCL_INLINE void run_copies(u32 index, u64 offset) const {
    for (;; index += kWaves) {
      offset += index / copy_count * kTileBytes;
      index %= copy_count;
      if (offset >= longest_copy) return;
      const Fork& copy = copies[index];
      if (offset >= copy.bytes || (copy.from == copy.to[0] && copy.from == copy.to[1])) continue;
      const u32 length = tile_bytes_at(offset, copy.bytes);
      if constexpr (kIsAligned) {
        if ((copy.from | copy.to[0] | copy.to[1] | length) % 16) return run_misaligned_copies(index, offset);
        copy_aligned(copy.from, copy.to, 2, offset, length, copy.passage);
      } else {
        copy_misaligned<kLoadsInFlight>(copy.from, copy.to, 2, offset, length, copy.passage);
      }
    }
  }

  // As `copy_misaligned_tiles`.
  OXCCL_COLD void run_misaligned_copies(u32 index, u64 offset) const { run_copies<false>(index, offset); }
};

}  // namespace oxccl
