// A queue of descriptors from kernels to the proxy thread. `oxccl-proxy` reads them.
//
// The ring is in host memory. Its two counts, of tickets taken and of descriptors done, are in device memory. The top
// bit of every word tells the ring's lap, so that the words need no order among themselves.
#pragma once

#include "../platform.h"

namespace oxccl::device {

// A place in a window is the window's key above an offset.
constexpr u32 kOffsetBits = 47;
constexpr u64 kNowhere = (1ull << kOffsetBits) - 1;
OXCCL_INLINE u64 place_in(u64 key, u64 offset) { return key << kOffsetBits | least(offset, kNowhere); }

enum : u32 {
  kPut = 1,
  kGet = 2,
  // `local` is the data, or any address that the GPU can read.
  kPutValue = 3,
  kPutFromAddress = 4,
  kRaisesSignal = 1 << 3,
  // The signal is a word of the user's, and not one that the peer's proxy alone writes.
  kSignalsInPlace = 1 << 4,
  kRaisesCounter = 1 << 5,
  // The kernel may occupy every multiprocessor.
  kCrowded = 1 << 6,
  // The kernel has found it out of bounds, and the proxy is to say how.
  kRefused = 1 << 7,
  // The communicator has queues for kernels to drive, and this one was compiled without them.
  kLacksQueues = 1 << 8,
  // `addend` is stored at `signal`, after the data.
  kSetsSignal = 1 << 9,
};

struct Descriptor {
  u32 flags, peer;
  u64 remote, local, bytes, signal, addend, counter;
};

struct Queue {
  static constexpr u64 kCountsBytes = 256, kDescriptorBytes = 64;
  u64 counts, ring;
  u32 depth;

  OXCCL_INLINE u64 take_ticket() const { return fetch_add_device(counts, 1); }
  OXCCL_INLINE u64 tickets() const { return load_relaxed(counts); }
  OXCCL_INLINE bool has_done(u64 count) const { return load_acquire(counts + kCountsBytes / 2) >= count; }
  OXCCL_INLINE bool has_room_for(u64 ticket) const { return ticket < depth || has_done(ticket + 1 - depth); }

  OXCCL_INLINE void write(u64 ticket, const Descriptor& from) const {
    constexpr u64 kTop = 1ull << 63;
    u64 lap = ticket & depth ? 0 : kTop, at = ring + (ticket & (depth - 1)) * kDescriptorBytes;
    u64 top_bits = from.local >> 63 | from.addend >> 63 << 1;
    // What the proxy is to read must be there first.
    fence_release();
    store_halves_relaxed(at, {lap | u64(from.peer) << 16 | from.flags, lap | from.remote});
    store_halves_relaxed(at + 16, {lap | (from.local & ~kTop), lap | least(from.bytes, ~kTop)});
    store_halves_relaxed(at + 32, {lap | from.signal, lap | (from.addend & ~kTop)});
    store_halves_relaxed(at + 48, {lap | from.counter, lap | top_bits});
  }
};

}  // namespace oxccl::device
