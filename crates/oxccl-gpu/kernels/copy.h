// Bulk copies, a tile for each wave at a time.
#pragma once

#include "rows.h"

namespace oxccl {

// Loads that a thread has in flight. Memory bandwidth needs about this many.
constexpr u32 kLoadsInFlight = 8;
constexpr u32 kTileBytes = kLoadsInFlight * kPackRowBytes;

// By one wave, at any addresses. The lanes take the first and the last 32 bytes one by one, where packs leave them.
template <u32 kRows>
OXCCL_INLINE void copy_misaligned(u64 from, const u64* to, u32 destinations, u64 offset, u32 bytes, Passage passage) {
  const u32 lane = lane_index(), head = least<u32>(bytes, (0 - from) % 16), whole = (bytes - head) / 16 * 16;
  const u32 edges[2] = {lane, bytes - 1 - lane};
  const bool has_edges = lane < least(bytes, 32u);
  u8 first = 0, last = 0;
  if (has_edges) first = load<u8>(from + offset + edges[0]), last = load<u8>(from + offset + edges[1]);
  Pack rows[kRows] = {};
  load_rows(from + offset + head + 16 * lane, whole - 16 * lane, rows);
  OXCCL_ROLLED for (u32 d = 0; d < destinations; d++) {
    if (to[d] == from) continue;
    const u64 start = to[d] + offset;
    const u32 skip = (start + head) % 16;
    if (skip) store_between_edges(start + head, rows, whole, is_passing(passage, d));
    if (!skip) store_rows(start + head + 16 * lane, rows, whole - 16 * lane, is_passing(passage, d));
    if (has_edges && edges[0] < head + (0 - skip) % 16) store(start + edges[0], first);
    if (has_edges && edges[1] + skip >= head + whole) store(start + edges[1], last);
  }
}

// One copy of it for all collectives keeps their kernels quick to compile.
OXCCL_COLD void call_copy_misaligned(u64 from, const u64* to, u32 destinations, u64 offset, u32 bytes,
                                     Passage passage) {
  copy_misaligned<kLoadsInFlight>(from, to, destinations, offset, bytes, passage);
}

// For kernels with few registers to spare.
OXCCL_INLINE void copy_misaligned_halves(u64 from, const u64* to, u32 destinations, u64 offset, u32 bytes,
                                         Passage passage) {
  OXCCL_ROLLED for (u32 done = 0; done < bytes; done += kTileBytes / 2) {
    copy_misaligned<kLoadsInFlight / 2>(from, to, destinations, offset + done, least(bytes - done, kTileBytes / 2),
                                        passage);
  }
}

// By one wave: copies the tile at `offset` of a range of `bytes` to each destination. `address_bits` is the bitwise or
// of all the addresses.
template <auto misaligned = call_copy_misaligned>
OXCCL_INLINE void copy_tile(u64 from, const u64* to, u32 destinations, u64 offset, u64 bytes, u32 address_bits,
                            Passage passage = kDirect) {
  const u32 length = u32(least<u64>(kTileBytes, bytes - offset)), at = 16 * lane_index();
  if ((address_bits | length) % 16) return misaligned(from, to, destinations, offset, length, passage);
  Pack rows[kLoadsInFlight] = {};
  load_rows(from + offset + at, length - at, rows);
  OXCCL_ROLLED for (u32 d = 0; d < destinations; d++) {
    if (to[d] != from) store_rows(to[d] + offset + at, rows, length - at, is_passing(passage, d));
  }
}

// One range to one place.
struct Copy {
  u64 from, to, bytes;

  OXCCL_INLINE void move_tile(u64 offset, Passage passage = kDirect) const {
    // Even a call that is never made costs a small send 4%.
    if (offset < bytes && from != to)
      copy_tile<copy_misaligned_halves>(from, &to, 1, offset, bytes, u32(from | to), passage);
  }
};

}  // namespace oxccl
