// Reads several buffers, reduces them in rank order, and writes the result to several more.
#pragma once

#include "accumulator.h"
#include "channel.h"
#include "copy.h"
#include "fold_rows.h"

namespace oxccl {

// Many streams of this length come from memory 2 to 3% faster if the cache does not drop their lines early.
constexpr u32 kLongStreamBytes = 512 << 10;

// With room for `kMost` buffers on each side, and shared out among `kWorkWaves` consecutive waves.
template <u32 kMost, u32 kWorkWaves>
struct BasicReduceCopy {
  u64 sources[kMost], destinations[kMost];
  u64 bytes;
  u32 source_count, destination_count;

  // By all threads of its waves. Unless `kSummed` is zero, this is a plain sum of at most that many sources. Otherwise
  // it is anything, and a misaligned sum is left to the general code, which takes less time to compile.
  template <u32 kSummed = 0>
  OXCCL_INLINE void run(const Reduction& args, Passage passage = kDirect) const {
    if (bytes == 0) return;
    const u32 first = u32(sources[0]);
    u32 source_differences = 0;
    for (u32 i = 1; i < source_count; i++) source_differences |= u32(sources[i]) ^ first;
    u32 differences = source_differences;
    for (u32 i = 0; i < destination_count; i++) differences |= u32(destinations[i]) ^ first;
    const u32 address_bits = first | differences;
    if (!kSummed && !args.reduces) {
      return copy_tiles(sources[0], destinations, destination_count, own_wave() * kTileBytes, kWorkWaves * kTileBytes,
                        bytes, address_bits, passage);
    }
    const float factor = args.plain_sum_factor;
    const bool are_alike = differences % 16 == 0;
    // Whole packs start where most sources are aligned. Among more than two, those in staging are.
    const u32 anchor = source_differences % 16 == 0             ? first
                       : passage != kDirect && source_count > 2 ? 0
                                                                : u32(destinations[0]);
    const u32 head = u32(least<u64>(bytes, (0 - anchor) % 16));
    if (!kSummed && !(kServesPlainTypes && factor != 0 && are_alike)) {
      const Alike alike = {source_differences % 16 == 0, are_alike};
      return fold_rows<kWorkWaves>(*this, args.arithmetic, passage, head, alike, own_wave());
    }
    const u64 end = bytes - (bytes - head) % 16;
    if constexpr (kSummed > 0) {
      if (!are_alike) sum_misaligned<kSummed>(*this, args.arithmetic, factor, head, passage);
    }
    with_plain_format(args.arithmetic, [&](auto format) {
      // The last wave has the fewest packs.
      if ((head || end < bytes) && own_wave() == kWorkWaves - 1) sum_edges<decltype(format)>(head, end, factor);
      if (are_alike) sum<decltype(format), kSummed>(head, end, factor, passage);
    });
  }

 private:
  static OXCCL_INLINE u32 own_wave() { return kWorkWaves == 1 ? 0 : uniform(wave_index()); }

  // A lane for each element ahead of `head` or from `end` on.
  template <class Format>
  OXCCL_INLINE void sum_edges(u32 head, u64 end, float factor) const {
    constexpr u32 kSize = Format::kElementBits / 8;
    const u32 own = kSize * lane_index();
    const u64 at = own < head ? own : end + (own - head);
    if (at >= bytes) return;
    Accumulator<Format> total = {};
    OXCCL_ROLLED for (u32 first = 0; first < source_count; first += kLoadsInFlight) {
      u32 elements[kLoadsInFlight] = {};
      OXCCL_UNROLL for (u32 s = 0; s < kLoadsInFlight; s++) {
        const u64 from = sources[first + s] + at;
        if (first + s < source_count) elements[s] = kSize == 4 ? load<u32>(from) : load<u16>(from);
      }
      OXCCL_UNROLL for (u32 s = 0; s < kLoadsInFlight; s++) {
        if (first + s < source_count) first + s == 0 ? total.start(elements[s]) : total.add(elements[s]);
      }
    }
    const u32 result = u32(total.finish_times(factor));
    OXCCL_ROLLED for (u32 d = 0; d < destination_count; d++) {
      kSize == 4 ? store(destinations[d] + at, result) : store(destinations[d] + at, u16(result));
    }
  }

  // Keeps all loads in flight whatever the number of sources.
  template <class Format, u32 kSummed>
  OXCCL_INLINE void sum(u32 begin, u64 end, float factor, Passage passage) const {
    if constexpr (kSummed > 0) {
      sum_packs<Format, kLoadsInFlight / kSummed>(begin, end, factor, passage);
    } else if (source_count <= 2) {
      sum_packs<Format, kLoadsInFlight / 2>(begin, end, factor, passage);
    } else if (source_count <= 4) {
      sum_packs<Format, kLoadsInFlight / 4>(begin, end, factor, passage);
    } else {
      sum_packs<Format, 1>(begin, end, factor, passage);
    }
  }

  // With more than one pack to a thread, all the sources fit in one batch.
  template <class Format, u32 kPacks>
  OXCCL_INLINE void sum_packs(u32 begin, u64 end, float factor, Passage passage) const {
    constexpr u32 kBatch = kLoadsInFlight / kPacks, kRow = 16 * kWave;
    u32 count = source_count;
    for (u64 at = begin + own_wave() * kPacks * kRow + 16 * lane_index(); at < end; at += kWorkWaves * kPacks * kRow) {
      u32 left = u32(least<u64>(end - at, kPacks * kRow));
      Accumulator<Format> low = {}, high = {};
      Pack results[kPacks] = {};
      OXCCL_ROLLED for (u32 first = 0; first < (kPacks > 1 ? 1 : count); first += kBatch) {
        Pack packs[kBatch][kPacks] = {};
        auto load_batch = [&](auto load_one) {
          OXCCL_UNROLL for (u32 s = 0; s < kBatch; s++) {
            OXCCL_UNROLL for (u32 p = 0; p < kPacks; p++) {
              if (first + s < count && p * kRow < left) packs[s][p] = load_one(sources[first + s] + at + p * kRow);
            }
          }
        };
        if (kPacks == 1 && passage == kDirect && end >= kLongStreamBytes) {
          load_batch([](u64 address) { return load_lasting(address); });
        } else {
          load_batch([](u64 address) { return load<Pack>(address); });
        }
        // Short of registers, the compiler would start to add before the last load. It cannot across a branch.
        if (kPacks > 1 && static_cast<const volatile u32&>(destination_count) == 0) return;
        OXCCL_UNROLL for (u32 p = 0; p < kPacks; p++) {
          OXCCL_UNROLL for (u32 s = 0; s < kBatch; s++) {
            if (first + s == 0) {
              low.start(packs[s][p].low), high.start(packs[s][p].high);
            } else if (first + s < count) {
              low.add(packs[s][p].low), high.add(packs[s][p].high);
            }
          }
          if (kPacks > 1) results[p] = {low.finish_times(factor), high.finish_times(factor)};
        }
      }
      if (kPacks == 1) results[0] = {low.finish_times(factor), high.finish_times(factor)};
      OXCCL_ROLLED for (u32 d = 0; d < destination_count; d++) {
        store_rows(destinations[d] + at, results, left, is_passing(passage, d));
      }
    }
  }

  template <u32 kBatch>
  static OXCCL_COLD void sum_misaligned(const BasicReduceCopy& work, Arithmetic args, float factor, u32 begin,
                                        Passage passage) {
    work.sum_realigned<kBatch>(args, factor, begin, passage);
  }

  // As `sum_packs`, for at most `kBatch` sources at any addresses.
  template <u32 kBatch>
  OXCCL_INLINE void sum_realigned(Arithmetic args, float factor, u32 begin, Passage passage) const {
    constexpr u32 kRows = kLoadsInFlight / kBatch, kBytes = kRows * kPackRowBytes;
    const u32 lane = least(lane_index(), kBatch), at = 16 * lane_index(), count = source_count;
    u32 misaligned = 0;
    OXCCL_ROLLED for (u32 s = 0; s < count; s++) misaligned |= u32((sources[s] + begin) % 16 != 0) << s;
    OXCCL_ROLLED for (u64 tile = begin + own_wave() * kBytes; tile + 16 <= bytes; tile += kWorkWaves * kBytes) {
      const u32 length = u32(least<u64>(bytes - tile, kBytes)) / 16 * 16;
      Pack packs[kBatch][kRows] = {}, results[kRows];
      OXCCL_UNROLL for (u32 s = 0; s < kBatch; s++) {
        load_rows((sources[s] + (tile + at)) / 16 * 16, s < count ? length - at : 0, packs[s]);
      }
      // One lane for each source loads its overhang, so that they take the registers of one.
      Pack overhangs = {};
      if (misaligned >> lane & 1) overhangs = load_overhang(sources[lane] + tile + length);
      OXCCL_UNROLL for (u32 s = 0; s < kBatch; s++) {
        if (misaligned >> s & 1) realign_rows(packs[s], length, (sources[s] + begin) % 16, overhangs, s);
      }
      with_plain_format(args, [&](auto format) {
        OXCCL_UNROLL for (u32 row = 0; row < kRows; row++) {
          Accumulator<decltype(format)> low, high;
          low.start(packs[0][row].low), high.start(packs[0][row].high);
          OXCCL_UNROLL for (u32 s = 1; s < kBatch; s++) {
            if (s < count) low.add(packs[s][row].low), high.add(packs[s][row].high);
          }
          results[row] = {low.finish_times(factor), high.finish_times(factor)};
        }
      });
      OXCCL_ROLLED for (u32 d = 0; d < destination_count; d++) {
        store_any_rows(destinations[d] + tile, results, length, is_passing(passage, d));
      }
    }
  }
};

// For the whole block.
using ReduceCopy = BasicReduceCopy<kMaxRanks, kWaves>;

}  // namespace oxccl
