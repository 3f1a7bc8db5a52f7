// Reductions of any type under any operator, at any alignment.
//
// The operator is a branch that a lane takes once for 16 wide words: a pack of 8-bit elements, two of 16-bit ones, or
// else four. A tile has that many rows, and a wave loads four rows at once, from as many sources as that takes.
#pragma once

#include "accumulator.h"
#include "copy.h"

namespace oxccl {

constexpr u32 kFoldedRows = 4, kMostTileRows = kServedBytes == 1 || kServedBytes == 2 ? kServedBytes : kFoldedRows;

// One lane's part of four rows, or of the wide words of a tile.
struct FoldedRows {
  u64 units[2 * kFoldedRows];
};

// By one wave: `bytes` at `offset` of each of `count` sources, which have `1 << row_shift` rows. It waits for its loads
// only where an address is no multiple of 4.
OXCCL_INLINE FoldedRows load_any_rows(const u64* sources, u32 count, u32 row_shift, u64 offset, u32 bytes) {
  const u32 lane = lane_index();
  auto start_of = [&](u32 row) { return row % (1 << row_shift) * kPackRowBytes; };
  u32 words[kFoldedRows][4] = {}, skips = 0;
  OXCCL_UNROLL for (u32 row = 0; row < kFoldedRows; row++) {
    if (row >> row_shift >= count) break;
    const u64 from = sources[row >> row_shift] + offset;
    const u32 skip = kServedBytes >= 4 ? 0 : from % 4, at = start_of(row) + 16 * lane;
    skips |= skip << 2 * row;
    if ((from | bytes) % 16 == 0) {
      if (at >= bytes) continue;
      const Pack pack = load<Pack>(from + at);
      OXCCL_UNROLL for (u32 w = 0; w < 4; w++) words[row][w] = word_of(pack, w);
    } else if constexpr (kServedBytes == 8) {
      // Each load of a wave takes as long as it touches lines, so wider ones are quicker.
      OXCCL_UNROLL for (u32 w = 0; w < 4; w += 2) {
        const u64 unit = at + 4 * w < bytes ? load<u64>(from + at + 4 * w) : 0;
        words[row][w] = u32(unit), words[row][w + 1] = u32(unit >> 32);
      }
    } else {
      OXCCL_UNROLL for (u32 w = 0; w < 4; w++) {
        if (at + 4 * w < bytes + skip) words[row][w] = load<u32>(from - skip + at + 4 * w);
      }
    }
  }
  if (skips) {
    // A row's last lane needs one word more. A lane for each row loads those, so that they take one register.
    const u32 end = start_of(lane) + kPackRowBytes, skip = lane < kFoldedRows ? skips >> 2 * lane & 3 : 0;
    const u32 overhangs = skip && end < bytes + skip ? load<u32>(sources[lane >> row_shift] + offset - skip + end) : 0;
    OXCCL_UNROLL for (u32 row = 0; row < kFoldedRows; row++) {
      if (row >> row_shift >= count) break;
      u32* own = words[row];
      const u32 next = read_lane(kAllLanes, own[0], (lane + 1) % kWave), last = read_lane(kAllLanes, overhangs, row);
      OXCCL_UNROLL for (u32 w = 0; w < 4; w++) {
        own[w] = word_from(own[w], w < 3 ? own[w + 1] : lane == kWave - 1 ? last : next, skips >> 2 * row);
      }
    }
  }
  FoldedRows rows;
  OXCCL_UNROLL for (u32 i = 0; i < 2 * kFoldedRows; i++) {
    rows.units[i] = u64(words[i / 2][i % 2 * 2 + 1]) << 32 | words[i / 2][i % 2 * 2];
  }
  return rows;
}

// As `load_any_rows`, for a whole tile at aligned addresses. The general forms take more instructions than a fold does.
OXCCL_INLINE FoldedRows load_whole_rows(const u64* sources, u32 count, u32 row_shift, u64 offset) {
  FoldedRows rows = {};
  OXCCL_UNROLL for (u32 row = 0; row < kFoldedRows; row++) {
    if (row >> row_shift >= count) break;
    const Pack pack = load<Pack>(sources[row >> row_shift] + offset + row % (1 << row_shift) * kPackRowBytes);
    rows.units[2 * row] = pack.low, rows.units[2 * row + 1] = pack.high;
  }
  return rows;
}

// Folds the `count` sources from `first`, of `end` in all, into the wide words in `folded`. After the last, that holds
// the rows of the result.
template <class Format>
OXCCL_INLINE void fold_sources(Arithmetic args, FoldedRows rows, u32 first, u32 count, u32 end, FoldedRows& folded) {
  constexpr u32 kWords = Accumulator<Format>::kWords, kUnits = 2 * kFoldedRows / kWords;
  // Among integers, a minimum and a maximum differ only in a constant.
  constexpr bool kHasOwnMin = Format::kIsFloat && !kOperatorsShareCode;
  Accumulator<Format> totals[kUnits];
  auto scale = [&](Accumulator<Format>* units, u32 source) {
    Accumulator<Format> factor;
    factor.start(headers[source][kScale]);
    OXCCL_UNROLL for (u32 i = 0; i < kUnits; i++) units[i].scale_by(factor);
  };
  auto take = [&](Accumulator<Format>* units) {
    OXCCL_UNROLL for (u32 i = 0; i < kUnits; i++) units[i].start(rows.units[i]);
    OXCCL_UNROLL for (u32 i = kUnits; i < 2 * kFoldedRows; i++) rows.units[i - kUnits] = rows.units[i];
  };
  u32 source = first;
  if (kWords > 1 && first == 0) {
    take(totals), source++;
  } else {
    OXCCL_UNROLL for (u32 i = 0; i < kUnits; i++) totals[i].restore(folded.units + i * kWords);
  }
  if (source == 1 && args.op == kOpScaledSum) scale(totals, 0);
  OXCCL_ROLLED for (; source < first + (kWords == 1 ? count > 0 : count); source++) {
    Accumulator<Format> next[kUnits];
    take(next);
    if (kOperatorsShareCode && args.op == kOpScaledSum) scale(next, source);
    auto under = [&](u8 op) {
      OXCCL_UNROLL for (u32 i = 0; i < kUnits; i++) totals[i].combine({args.data_type, op}, next[i]);
    };
    if (args.op == kOpProd) {
      under(kOpProd);
    } else if (kHasOwnMin && args.op == kOpMin) {
      under(kOpMin);
    } else if (args.op == kOpMin || args.op == kOpMax) {
      under(!kHasOwnMin && args.op == kOpMin ? kOpMin : kOpMax);
    } else {
      if (!kOperatorsShareCode && args.op == kOpScaledSum) scale(next, source);
      under(kOpSum);
    }
  }
  if (first + count < end) {
    OXCCL_UNROLL for (u32 i = 0; i < kUnits; i++) totals[i].save(folded.units + i * kWords);
    return;
  }
  // Divisions are long, so the units take turns at one copy.
  OXCCL_ROLLED for (u32 turn = 0; args.op == kOpAvg && turn < kUnits; turn++) {
    Accumulator<Format> divided = totals[0];
    divided.divide(args);
    OXCCL_UNROLL for (u32 i = 1; i < kUnits; i++) totals[i - 1] = totals[i];
    totals[kUnits - 1] = divided;
  }
  // Both ways out end with the same word. AMD's compiler merges their last stores, and different words would then
  // have to be in scratch memory.
  OXCCL_UNROLL for (u32 i = 0; i < 2 * kFoldedRows; i++) folded.units[i] = i < kUnits ? totals[i].narrow() : 0;
}

// Whether all sources lie alike within their packs, and whether the destinations do so too.
struct Alike {
  bool sources, destinations;
};

// By wave `wave` of `kWorkWaves`. `work` is a reduce-copy, most of whose sources are aligned after `head` bytes.
template <u32 kWorkWaves, class Work>
OXCCL_COLD void fold_rows(const Work& work, Arithmetic args, Passage passage, u32 head, Alike alike, u32 wave) {
  const u32 size_shift = size_shift_of(args.data_type), row_shift = least(size_shift, 2u);
  const u32 tile_bytes = kPackRowBytes << row_shift, batch = kFoldedRows >> row_shift, end = work.source_count;
  // The first tile is only the head, so that the others have the sources aligned.
  const bool has_lead = head && head % (1 << size_shift) == 0, is_aligned = has_lead || !head;
  const u32 lead = has_lead ? tile_bytes - head : 0;
  OXCCL_ROLLED for (u64 start = wave * tile_bytes; start < work.bytes + lead; start += kWorkWaves * tile_bytes) {
    const u64 tile = start ? start - lead : 0;
    const u32 length = u32(least(work.bytes, start + tile_bytes - lead) - tile), whole = length / 16 * 16;
    const bool is_whole = is_aligned && length == tile_bytes, stores_whole = is_whole && alike.destinations;
    auto rows_of = [&](u32 first, u32 count, u32 shift) {
      return is_whole && alike.sources ? load_whole_rows(work.sources + first, count, shift, tile + 16 * lane_index())
                                       : load_any_rows(work.sources + first, count, shift, tile, length);
    };
    // Where elements are as wide as their sums, the first source is in flight beside the second.
    u32 first = batch == 1;
    FoldedRows folded = {};
    if (first) folded = rows_of(0, 1, 2);
    OXCCL_ROLLED do {
      const u32 count = least(end - first, batch);
      const FoldedRows rows = rows_of(first, count, row_shift);
      with_format(args.data_type,
                  [&](auto format) { fold_sources<decltype(format)>(args, rows, first, count, end, folded); });
    }
    while ((first += batch) < end);
    Pack rows[kMostTileRows];
    OXCCL_UNROLL for (u32 i = 0; i < kMostTileRows; i++) rows[i] = {folded.units[2 * i], folded.units[2 * i + 1]};
    OXCCL_ROLLED for (u32 d = 0; stores_whole && d < work.destination_count; d++) {
      store_rows(work.destinations[d] + tile + 16 * lane_index(), rows, length, is_passing(passage, d));
    }
    OXCCL_ROLLED for (u32 d = 0; !stores_whole && d < work.destination_count; d++) {
      const u64 to = work.destinations[d] + tile;
      if (whole) store_any_rows(to, rows, whole, is_passing(passage, d));
      if (whole < length && lane_index() == whole / 16 % kWave)
        store_pack(to + whole, length - whole, row_at(rows, whole));
      reconverge();
    }
  }
}

}  // namespace oxccl
