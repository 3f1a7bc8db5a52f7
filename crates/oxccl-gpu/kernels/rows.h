// Rows of packs, one for each lane of a wave, to and from any address.
//
// Memory is always reached in aligned packs. Where a buffer is misaligned, neighbouring lanes exchange the words that
// straddle two of those.
#pragma once

#include "units.h"

namespace oxccl {

constexpr u32 kPackRowBytes = sizeof(Pack) * kWave;

// Users' bytes that pass through staging would push the staging itself out of the cache, unless their stores say
// otherwise. Of the destinations of a copy into staging, only the first is a slot.
enum Passage : u8 { kDirect, kIntoStaging, kOutOfStaging };

OXCCL_INLINE bool is_passing(Passage passage, u32 destination) {
  return passage == kOutOfStaging || (passage == kIntoStaging && destination > 0);
}

// Loads a lane's packs a row apart, as far as `left` bytes go. `from` is aligned.
template <u32 kRows>
OXCCL_INLINE void load_rows(u64 from, int left, Pack (&rows)[kRows]) {
  OXCCL_UNROLL for (u32 i = 0; i < kRows; i++) {
    if (int(i * kPackRowBytes) < left) rows[i] = load<Pack>(from + i * kPackRowBytes);
  }
}

// Stores a lane's packs a row apart, as far as `left` bytes go. `to` is aligned.
template <u32 kRows>
OXCCL_INLINE void store_rows(u64 to, const Pack (&rows)[kRows], int left, bool passes) {
  if (passes) {
    OXCCL_UNROLL for (u32 i = 0; i < kRows; i++) {
      if (int(i * kPackRowBytes) < left) store_passing(to + i * kPackRowBytes, rows[i]);
    }
    return;
  }
  OXCCL_UNROLL for (u32 i = 0; i < kRows; i++) {
    if (int(i * kPackRowBytes) < left) store(to + i * kPackRowBytes, rows[i]);
  }
}

OXCCL_INLINE u32 word_of(Pack pack, u32 index) { return u32((index < 2 ? pack.low : pack.high) >> index % 2 * 32); }

// The row that has byte `offset`.
template <u32 kRows>
OXCCL_INLINE Pack row_at(const Pack (&rows)[kRows], u32 offset) {
  Pack row = rows[0];
  OXCCL_UNROLL for (u32 i = 1; i < kRows; i++) {
    if (i * kPackRowBytes <= offset) row = rows[i];
  }
  return row;
}

template <u32 kValue>
struct Constant {
  static constexpr u32 value = kValue;
};

// Calls `visit` with the number of words that `bytes`, from 1 to 16, reach into. Code for a known number has a third of
// the instructions.
template <class Visit>
OXCCL_INLINE void with_words(u32 bytes, Visit visit) {
  if (bytes <= 8) return bytes <= 4 ? visit(Constant<1>{}) : visit(Constant<2>{});
  bytes <= 12 ? visit(Constant<3>{}) : visit(Constant<4>{});
}

// What rows that end at `end` have in the aligned pack there. The words behind that may be no one's.
OXCCL_INLINE Pack load_overhang(u64 end) {
  Straddle<4> words = {};
  words.load_at(end / 16 * 16, end % 16);
  return words.pack(0);
}

// By one wave. Turns the aligned packs that were loaded for `bytes` into those that start `skip` bytes later. Lane
// `holder` has their overhang.
template <u32 kRows>
OXCCL_INLINE void realign_rows(Pack (&rows)[kRows], u32 bytes, u32 skip, Pack overhang, u32 holder) {
  const u32 lane = lane_index();
  with_words(skip + 1, [&](auto words) {
    constexpr u32 kBorrowed = decltype(words)::value;
    u32 wrapped[kBorrowed];
    OXCCL_UNROLL for (u32 w = 0; w < kBorrowed; w++) wrapped[w] = read_lane(kAllLanes, word_of(overhang, w), holder);
    OXCCL_UNROLL for (u32 i = kRows; i-- > 0;) {
      const bool is_at_end = lane == kWave - 1 || i * kPackRowBytes + 16 * (lane + 1) >= bytes;
      Straddle<4> straddle;
      OXCCL_UNROLL for (u32 w = 0; w < 5 - kBorrowed; w++) straddle.words[w] = word_of(rows[i], kBorrowed - 1 + w);
      OXCCL_UNROLL for (u32 w = 0; w < kBorrowed; w++) {
        // The last lane reads the first, and keeps that for the row before.
        const u32 next = read_lane(kAllLanes, word_of(rows[i], w), (lane + 1) % kWave);
        straddle.words[5 - kBorrowed + w] = is_at_end ? wrapped[w] : next;
        if (i * kPackRowBytes < bytes) wrapped[w] = next;
      }
      rows[i] = straddle.pack(skip);
    }
  });
}

// By one wave: of whole packs that have `bytes` and go to a misaligned address, stores what fills aligned packs.
template <u32 kRows>
OXCCL_INLINE void store_between_edges(u64 to, const Pack (&rows)[kRows], u32 bytes, bool passes) {
  const u32 lane = lane_index(), skip = to % 16;
  const u64 start = to - skip + 16 * lane;
  with_words(skip, [&](auto words) {
    constexpr u32 kBorrowed = decltype(words)::value;
    u32 wrapped[kBorrowed] = {};
    OXCCL_UNROLL for (u32 i = 0; i < kRows; i++) {
      Straddle<4> straddle;
      OXCCL_UNROLL for (u32 w = 0; w < kBorrowed; w++) {
        // The first lane reads the last, and keeps that for the next row.
        const u32 before = read_lane(kAllLanes, word_of(rows[i], 4 - kBorrowed + w), (lane - 1) % kWave);
        straddle.words[w] = lane ? before : wrapped[w], wrapped[w] = before;
      }
      OXCCL_UNROLL for (u32 w = kBorrowed; w < 5; w++) straddle.words[w] = word_of(rows[i], w - kBorrowed);
      const Pack shifted[1] = {straddle.pack(0 - skip)};
      const u32 at = i * kPackRowBytes + 16 * lane;
      store_rows(start + i * kPackRowBytes, shifted, i > 0 || lane ? bytes - at : 0, passes);
    }
  });
}

// Stores the first bytes of `pack`, from a misaligned address up to the next aligned one.
OXCCL_INLINE void store_head(u64 to, Pack pack) {
  const u32 bytes = 16 - to % 16;
  const u64 eight = bytes % 8 ? pack.low >> bytes % 8 * 8 | pack.high << (64 - bytes % 8 * 8) : pack.low;
  if (bytes & 1) store(to, u8(pack.low));
  if (bytes & 2) store(to + bytes % 2, u16(pack.low >> bytes % 2 * 8));
  if (bytes & 4) store(to + bytes % 4, u32(pack.low >> bytes % 4 * 8));
  if (bytes & 8) store(to + bytes % 8, eight);
}

// Stores the last bytes of `pack`, from the last aligned address up to a misaligned `end`.
OXCCL_INLINE void store_tail(u64 end, Pack pack) {
  const u32 bytes = end % 16;
  const u64 eight = bytes % 8 ? pack.high << bytes % 8 * 8 | pack.low >> (64 - bytes % 8 * 8) : pack.high;
  if (bytes & 1) store(end - 1, u8(pack.high >> 56));
  if (bytes & 2) store(end - bytes % 4, u16(pack.high >> (64 - bytes % 4 * 8)));
  if (bytes & 4) store(end - bytes % 8, u32(pack.high >> (64 - bytes % 8 * 8)));
  if (bytes & 8) store(end - bytes, eight);
}

// By one wave: stores `bytes`, which are one or more whole packs, at any address.
template <u32 kRows>
OXCCL_INLINE void store_any_rows(u64 to, const Pack (&rows)[kRows], u32 bytes, bool passes) {
  const u32 lane = lane_index();
  if (to % 16 == 0) return store_rows(to + 16 * lane, rows, bytes - 16 * lane, passes);
  store_between_edges(to, rows, bytes, passes);
  if (lane == 0) store_head(to, rows[0]);
  if (lane == (bytes / 16 - 1) % kWave) store_tail(to + bytes, row_at(rows, bytes - 16));
}

}  // namespace oxccl
