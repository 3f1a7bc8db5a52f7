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

// By one wave: the tile at `offset` of a range, to each destination. Everything is a multiple of 16 bytes.
OXCCL_INLINE void copy_aligned(u64 from, const u64* to, u32 destinations, u64 offset, u32 bytes, Passage passage) {
  const u32 at = 16 * lane_index();
  Pack rows[kLoadsInFlight] = {};
  load_rows(from + offset + at, bytes - at, rows);
  OXCCL_ROLLED for (u32 d = 0; d < destinations; d++) {
    if (to[d] != from) store_rows(to[d] + offset + at, rows, bytes - at, is_passing(passage, d));
  }
}

OXCCL_INLINE u32 tile_bytes_at(u64 offset, u64 bytes) { return u32(least<u64>(kTileBytes, bytes - offset)); }

// A call spills as many bytes as a tile has, so it does all the tiles that are left.
OXCCL_COLD void copy_misaligned_tiles(u64 from, const u64* to, u32 destinations, u64 offset, u32 stride, u64 bytes,
                                      Passage passage) {
  OXCCL_ROLLED for (; offset < bytes; offset += stride) {
    copy_misaligned<kLoadsInFlight>(from, to, destinations, offset, tile_bytes_at(offset, bytes), passage);
  }
}

// By one wave: copies the tile at `offset` of a range of `bytes` to each destination, and those `stride` apart from
// there on. `address_bits` is the bitwise or of all the addresses.
OXCCL_INLINE void copy_tiles(u64 from, const u64* to, u32 destinations, u64 offset, u32 stride, u64 bytes,
                             u32 address_bits, Passage passage) {
  for (; offset < bytes; offset += stride) {
    const u32 length = tile_bytes_at(offset, bytes);
    if ((address_bits | length) % 16)
      return copy_misaligned_tiles(from, to, destinations, offset, stride, bytes, passage);
    copy_aligned(from, to, destinations, offset, length, passage);
  }
}

// One range to one place.
struct Copy {
  u64 from, to, bytes;

  // Even a call that is never made costs a small send 10%, and so would the registers for a whole misaligned tile.
  OXCCL_INLINE void move_tile(u64 offset, Passage passage = kDirect) const {
    if (offset >= bytes || from == to) return;
    const u32 length = tile_bytes_at(offset, bytes);
    if ((from | to | length) % 16 == 0) return copy_aligned(from, &to, 1, offset, length, passage);
    OXCCL_ROLLED for (u32 done = 0; done < length; done += kTileBytes / 2) {
      copy_misaligned<kLoadsInFlight / 2>(from, &to, 1, offset + done, least(length - done, kTileBytes / 2), passage);
    }
  }
};

}  // namespace oxccl
