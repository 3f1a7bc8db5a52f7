// Reductions of any type under any operator, at any alignment.
//
// The operator is a branch that a lane takes once for 16 wide words: a pack of 8-bit elements, two of 16-bit ones, or
// else four.
#pragma once

#include "accumulator.h"
#include "copy.h"

namespace oxccl {

constexpr u32 kFoldedRows = 4;

struct FoldedRows {
  Pack of[kFoldedRows];
};

// By one wave.
OXCCL_COLD FoldedRows load_ragged_rows(u64 from, u32 bytes) {
  Straddle<4> straddles[kFoldedRows] = {};
  FoldedRows rows;
  const u32 at = 16 * lane_index();
  OXCCL_UNROLL for (u32 i = 0; i < kFoldedRows; i++) straddles[i].load_at(from + at, bytes - at - i * kPackRowBytes,
                                                                          i * kPackRowBytes);
  OXCCL_UNROLL for (u32 i = 0; i < kFoldedRows; i++) rows.of[i] = straddles[i].pack(from);
  return rows;
}

OXCCL_INLINE FoldedRows load_any_rows(u64 from, u32 bytes) {
  if ((from | bytes) % 16) return load_ragged_rows(from, bytes);
  FoldedRows rows = {};
  load_rows(from + 16 * lane_index(), bytes - 16 * lane_index(), rows.of);
  return rows;
}

// One lane's part of a tile, from its first source to its result.
template <class Format>
class WideRows {
  static constexpr u32 kUnits = 2 * kFoldedRows / Accumulator<Format>::kWords;
  Accumulator<Format> units_[kUnits];

 public:
  OXCCL_INLINE WideRows(Arithmetic args, const FoldedRows& rows, u32 source) {
    OXCCL_UNROLL for (u32 i = 0; i < kUnits; i++) units_[i].start(i % 2 ? rows.of[i / 2].high : rows.of[i / 2].low);
    if (args.op != kOpScaledSum) return;
    Accumulator<Format> factor;
    factor.start(headers[source][kScale]);
    OXCCL_UNROLL for (u32 i = 0; i < kUnits; i++) units_[i].scale_by(factor);
  }

  OXCCL_INLINE void combine(Arithmetic args, const WideRows& next) {
    auto under = [&](u8 op) {
      OXCCL_UNROLL for (u32 i = 0; i < kUnits; i++) units_[i].combine({args.data_type, op}, next.units_[i]);
    };
    if (args.op == kOpProd) return under(kOpProd);
    if (args.op == kOpMin || args.op == kOpMax) return under(args.op == kOpMin ? kOpMin : kOpMax);
    under(kOpSum);
  }

  OXCCL_INLINE FoldedRows finish(Arithmetic args) {
    // Divisions are long, so the units take turns at one copy.
    OXCCL_ROLLED for (u32 turn = 0; args.op == kOpAvg && turn < kUnits; turn++) {
      Accumulator<Format> first = units_[0];
      first.divide(args);
      OXCCL_UNROLL for (u32 i = 1; i < kUnits; i++) units_[i - 1] = units_[i];
      units_[kUnits - 1] = first;
    }
    FoldedRows rows = {};
    OXCCL_UNROLL for (u32 i = 0; i < kUnits; i += 2) rows.of[i / 2] = {units_[i].narrow(), units_[i + 1].narrow()};
    return rows;
  }
};

// By wave `wave` of `kWorkWaves`. `work` is a reduce-copy, most of whose sources are aligned after `head` bytes.
template <u32 kWorkWaves, class Work>
OXCCL_COLD void fold_rows(const Work& work, Arithmetic args, Passage passage, u32 head, u32 wave) {
  const u32 size_shift = kTypeSizeShifts >> 2 * args.data_type & 3, tile_bytes = kPackRowBytes << least(size_shift, 2u);
  // The first tile is only the head, so that the others have the sources aligned.
  const u32 lead = head && head % (1 << size_shift) == 0 ? tile_bytes - head : 0;
  OXCCL_ROLLED for (u64 start = wave * tile_bytes; start < work.bytes + lead; start += kWorkWaves * tile_bytes) {
    const u64 tile = start ? start - lead : 0;
    const u32 length = u32(least(work.bytes, start + tile_bytes - lead) - tile), whole = length / 16 * 16;
    auto rows_of = [&](u32 source) { return load_any_rows(work.sources[source] + tile, length); };
    FoldedRows rows = rows_of(0), next = rows_of(work.source_count > 1);
    with_format(args.data_type, [&](auto format) {
      WideRows<decltype(format)> total(args, rows, 0);
      OXCCL_ROLLED for (u32 source = 1; source < work.source_count; source++) {
        total.combine(args, {args, next, source});
        if (source + 1 < work.source_count) next = rows_of(source + 1);
      }
      rows = total.finish(args);
    });
    OXCCL_ROLLED for (u32 d = 0; d < work.destination_count; d++) {
      const u64 to = work.destinations[d] + tile;
      if (whole) store_any_rows(to, rows.of, whole, is_passing(passage, d));
      if (whole < length && lane_index() == whole / 16 % kWave)
        store_pack(to + whole, length - whole, row_at(rows.of, whole));
    }
  }
}

}  // namespace oxccl
