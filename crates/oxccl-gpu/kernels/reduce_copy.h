// Reads several buffers, reduces them in rank order, and writes the result to several more.
#pragma once

#include "accumulator.h"
#include "channel.h"
#include "copy.h"
#include "units.h"

namespace oxccl {

// Many streams of this length come from memory 2 to 3% faster if the cache does not drop their lines early.
constexpr u32 kLongStreamBytes = 512 << 10;

// With room for `kMost` buffers on each side, and shared out among `kTeamWaves` consecutive waves.
template <u32 kMost, u32 kTeamWaves>
struct BasicReduceCopy {
  u64 sources[kMost], destinations[kMost];
  u64 bytes;
  u32 source_count, destination_count;

  // By all threads of its waves.
  OXCCL_INLINE void run(const Reduction& args, Passage passage = kDirect) const {
    if (bytes == 0) return;
    u32 address_bits = 0;
    for (u32 i = 0; i < source_count; i++) address_bits |= u32(sources[i]);
    for (u32 i = 0; i < destination_count; i++) address_bits |= u32(destinations[i]);
    if (!args.reduces) {
      for (u64 offset = own_wave() * kTileBytes; offset < bytes; offset += kTeamWaves * kTileBytes) {
        copy_tile(sources[0], destinations, destination_count, offset, bytes, address_bits, passage);
      }
      return;
    }
    u64 done = 0;
    if (args.plain_sum_factor != 0 && address_bits % 16 == 0) {
      with_plain_format(args.arithmetic,
                        [&](auto format) { done = sum<decltype(format)>(args.plain_sum_factor, passage); });
    }
    reduce(args.arithmetic, done);
  }

 private:
  static OXCCL_INLINE u32 own_wave() { return kTeamWaves == 1 ? 0 : wave_index(); }

  // Keeps all loads in flight whatever the number of sources.
  template <class Format>
  OXCCL_INLINE u64 sum(float factor, Passage passage) const {
    u64 end = bytes / 16 * 16;
    if (source_count <= 2) {
      sum_packs<Format, kLoadsInFlight / 2>(end, factor, passage);
    } else if (source_count <= 4) {
      sum_packs<Format, kLoadsInFlight / 4>(end, factor, passage);
    } else {
      sum_packs<Format, 1>(end, factor, passage);
    }
    return end;
  }

  // With more than one pack to a thread, all the sources fit in one batch.
  template <class Format, u32 kPacks>
  OXCCL_INLINE void sum_packs(u64 end, float factor, Passage passage) const {
    constexpr u32 kBatch = kLoadsInFlight / kPacks, kRow = 16 * kWave;
    u32 count = source_count;
    for (u64 at = own_wave() * kPacks * kRow + 16 * lane_index(); at < end; at += kTeamWaves * kPacks * kRow) {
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
        store_rows(destinations[d] + at, results, left, passage, d);
      }
    }
  }

  // Any type, operator, alignment and length.
  OXCCL_INLINE void reduce(Arithmetic args, u64 begin) const {
    constexpr u32 kBatch = 4;
    for (u64 at = begin + 16 * (own_wave() * kWave + lane_index()); at < bytes; at += 16 * kTeamWaves * kWave) {
      u32 left = u32(least<u64>(bytes - at, 16));
      Fold low = {}, high = {};
      OXCCL_ROLLED for (u32 first = 0; first < source_count; first += kBatch) {
        u32 count = least(source_count - first, kBatch);
        Units lows = {}, highs = {};
        OXCCL_UNROLL for (u32 s = 0; s < kBatch; s++) {
          Pack pack = s < count ? load_pack(sources[first + s] + at, left) : Pack{};
          lows.of[s] = pack.low, highs.of[s] = pack.high;
        }
        low = fold_batch(args, lows, first, count, low);
        high = fold_batch(args, highs, first, count, high);
      }
      Pack result = {low.result(), high.result()};
      OXCCL_ROLLED for (u32 d = 0; d < destination_count; d++) store_pack(destinations[d] + at, left, result);
    }
  }
};

// For the whole block.
using ReduceCopy = BasicReduceCopy<kMaxRanks, kWaves>;

}  // namespace oxccl
