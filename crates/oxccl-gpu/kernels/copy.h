// Bulk copies, a tile for each wave at a time.
#pragma once

#include "platform.h"

namespace oxccl {

// Loads that a thread has in flight. Memory bandwidth needs about this many.
constexpr u32 kLoadsInFlight = 8;
constexpr u32 kTileBytes = kLoadsInFlight * sizeof(Pack) * kWave;

// Users' bytes that pass through staging would push the staging itself out of the cache, unless their stores say
// otherwise. Of the destinations of a copy into staging, only the first is a slot.
enum Passage : u32 { kDirect, kIntoStaging, kOutOfStaging };

// Stores `words` a row apart, as far as `left` bytes go, to destination `index` of a copy.
template <class Word, u32 kCount>
OXCCL_INLINE void store_rows(u64 to, const Word (&words)[kCount], u32 left, Passage passage, u32 index) {
  constexpr u32 kRow = sizeof(Word) * kWave;
  if constexpr (sizeof(Word) == sizeof(Pack)) {
    if (passage == kOutOfStaging || (passage == kIntoStaging && index > 0)) {
      OXCCL_UNROLL for (u32 i = 0; i < kCount; i++) {
        if (i * kRow < left) store_passing(to + i * kRow, words[i]);
      }
      return;
    }
  }
  OXCCL_UNROLL for (u32 i = 0; i < kCount; i++) {
    if (i * kRow < left) store(to + i * kRow, words[i]);
  }
}

// Copies bytes [begin, end) after `offset`; both are multiples of the word.
template <class Word>
OXCCL_INLINE void copy_words(u64 from, const u64* to, u32 destinations, u64 offset, u32 begin, u32 end,
                             Passage passage = kDirect) {
  constexpr u32 kRow = sizeof(Word) * kWave;
  OXCCL_ROLLED for (u32 at = begin + sizeof(Word) * lane_index(); at < end; at += kLoadsInFlight * kRow) {
    Word words[kLoadsInFlight] = {};
    OXCCL_UNROLL for (u32 i = 0; i < kLoadsInFlight; i++) {
      if (at + i * kRow < end) words[i] = load<Word>(from + offset + at + i * kRow);
    }
    OXCCL_ROLLED for (u32 d = 0; d < destinations; d++) {
      if (to[d] != from) store_rows(to[d] + offset + at, words, end - at, passage, d);
    }
  }
}

// Bytes [begin, end) of a tile that packs cannot move.
OXCCL_INLINE void copy_narrow(u64 from, const u64* to, u32 destinations, u64 offset, u32 begin, u32 end,
                              u32 address_bits) {
  u32 done = begin;
  if (address_bits % 4 == 0) {
    copy_words<u32>(from, to, destinations, offset, begin, done = end / 4 * 4);
  } else if (address_bits % 2 == 0) {
    copy_words<u16>(from, to, destinations, offset, begin, done = end / 2 * 2);
  }
  if (done < end) copy_words<u8>(from, to, destinations, offset, done, end);
}

// One copy of it for all collectives keeps their kernels quick to compile.
OXCCL_COLD void call_copy_narrow(u64 from, const u64* to, u32 destinations, u64 offset, u32 begin, u32 end,
                                 u32 address_bits) {
  copy_narrow(from, to, destinations, offset, begin, end, address_bits);
}

// By one wave: copies the tile at `offset` of a range of `bytes` to each destination, in the widest words that
// `address_bits`, the bitwise or of all the addresses, allows.
template <auto narrow = call_copy_narrow>
OXCCL_INLINE void copy_tile(u64 from, const u64* to, u32 destinations, u64 offset, u64 bytes, u32 address_bits,
                            Passage passage = kDirect) {
  u32 end = u32(least<u64>(kTileBytes, bytes - offset)), done = 0;
  if (address_bits % 16 == 0) copy_words<Pack>(from, to, destinations, offset, 0, done = end / 16 * 16, passage);
  if (done < end) narrow(from, to, destinations, offset, done, end, address_bits);
}

// One range to one place.
struct Copy {
  u64 from, to, bytes;

  OXCCL_INLINE void move_tile(u64 offset, Passage passage = kDirect) const {
    // Even a call that is never made costs a small send 4%.
    if (offset < bytes && from != to) copy_tile<copy_narrow>(from, &to, 1, offset, bytes, u32(from | to), passage);
  }
};

}  // namespace oxccl
