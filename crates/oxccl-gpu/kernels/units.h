// Loads and stores of up to 8 or 16 bytes of a user's buffer, at any alignment.
//
// `left` is always the number of bytes from the address to the end of what may be touched.
#pragma once

#include "platform.h"

namespace oxccl {

// The word that starts `skip` bytes into `low`, and goes on in `high`.
OXCCL_INLINE u32 word_from(u32 low, u32 high, u32 skip) { return u32((u64(high) << 32 | low) >> 8 * (skip % 4)); }

// The aligned words in which `kWords` at any address lie. It starts as `{}`. Several are loaded before any is taken,
// so that they are in flight together.
template <u32 kWords>
struct Straddle {
  u32 words[kWords + 1];

  // `offset`, a multiple of 4, is added to the address. Nothing is loaded unless `left` is above zero.
  OXCCL_INLINE void load_at(u64 address, int left, u32 offset = 0) {
    const int skip = address % 4, end = left > 0 ? skip + left : 0;
    OXCCL_UNROLL for (int i = 0; i <= int(kWords); i++) {
      if (4 * i < end && (i < int(kWords) || skip)) words[i] = load<u32>(address - skip + offset + 4 * i);
    }
  }

  // Bytes past `left` may be anything.
  OXCCL_INLINE u64 unit(u32 address, u32 index = 0) const {
    const u32* from = words + 2 * index;
    return u64(word_from(from[1], from[2], address)) << 32 | word_from(from[0], from[1], address);
  }
  OXCCL_INLINE Pack pack(u32 address) const { return {unit(address), unit(address, 1)}; }
};

OXCCL_INLINE u64 gather_unit(u64 address, u32 left) {
  Straddle<2> straddle = {};
  straddle.load_at(address, least(left, 8u));
  return straddle.unit(address);
}

// A unit, or its first `left` bytes, as words that both the address and `left` are multiples of. It has no branch.
template <class Word>
OXCCL_INLINE void store_words(u64 address, int left, u64 unit) {
  OXCCL_UNROLL for (int at = 0; at < 8; at += sizeof(Word)) {
    if (at < left) store(address + at, Word(unit >> 8 * at));
  }
}

OXCCL_COLD void store_bytes(u64 address, u32 left, u64 unit) { store_words<u8>(address, least(left, 8u), unit); }

OXCCL_INLINE void scatter_unit(u64 address, u32 left, u64 unit) {
  if (left >= 8 && address % 8 == 0) {
    store(address, unit);
  } else if ((address | least(left, 8u)) % 4 == 0) {
    store_words<u32>(address, least(left, 8u), unit);
  } else if ((address | least(left, 8u)) % 2 == 0) {
    store_words<u16>(address, least(left, 8u), unit);
  } else {
    store_bytes(address, left, unit);
  }
}

OXCCL_COLD u64 call_gather_unit(u64 address, u32 left) { return gather_unit(address, left); }
OXCCL_COLD void call_scatter_unit(u64 address, u32 left, u64 unit) { scatter_unit(address, left, unit); }

// These two are for units that are mostly whole and aligned.
OXCCL_INLINE u64 load_unit(u64 address, u32 left) {
  return left >= 8 && address % 8 == 0 ? load<u64>(address) : call_gather_unit(address, left);
}
OXCCL_INLINE void store_unit(u64 address, u32 left, u64 unit) {
  left >= 8 && address % 8 == 0 ? store(address, unit) : call_scatter_unit(address, left, unit);
}

OXCCL_INLINE void store_pack(u64 address, u32 left, Pack pack) {
  if (left >= 16 && address % 16 == 0) return store(address, pack);
  call_scatter_unit(address, left, pack.low);
  if (left > 8) call_scatter_unit(address + 8, left - 8, pack.high);
}

}  // namespace oxccl
