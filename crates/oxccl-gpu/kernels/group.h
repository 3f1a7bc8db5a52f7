// The description of a group, which each block of the executor reads once, and the block's end of its port channel.
#pragma once

#include "channel.h"
#include "device/queue.h"

namespace oxccl {

// Functions that are not inlined reach shared memory faster than a kernel's argument.
__shared__ KernelComm group_comm;
// It opens with the `Group`. A description that does not fit is read where the host left it.
__shared__ u64 group_words[kCachedGroupBytes / 8];
__shared__ const u8* group_data;

OXCCL_INLINE const Group& group() { return *reinterpret_cast<const Group*>(group_words); }

template <class T>
OXCCL_INLINE const T* group_at(u32 offset) {
  return reinterpret_cast<const T*>(group_data + offset);
}

// By the whole block. No kernel writes any of it, so this may go ahead of the wait for the previous one.
OXCCL_INLINE void read_group(const GroupArgs& args) {
  constexpr u32 kGivenWords = sizeof(args.words) / 8;
  u32 words = least<u32>(args.bytes, kCachedGroupBytes) / 8;
  const u64* given = as_plain_pointer(args.words);
  OXCCL_ROLLED for (u32 i = threadIdx.x; i < least(words, kGivenWords); i += kThreads) group_words[i] = given[i];
  // The host uses that memory again, so the cache may hold old lines. Plain loads are merged on their way there, and
  // ones that pass the cache by are not.
  if (args.spilled) fence_acquire();
  OXCCL_ROLLED for (u32 i = kGivenWords + 2 * threadIdx.x; i < words; i += 2 * kThreads) {
    Pack pair = load<Pack>(args.spilled + 8 * i);
    group_words[i] = pair.low, group_words[i + 1] = pair.high;
  }
  if (threadIdx.x == kThreads - 1) {
    group_comm = args.comm;
    group_data = reinterpret_cast<const u8*>(args.bytes > kCachedGroupBytes ? args.spilled : u64(group_words));
  }
  __syncthreads();
}

// A put from this rank's net buffer to a peer's, which may set a signal there.
struct NetPut {
  u64 from, to, bytes, signal, value;
  u32 peer;
  bool signals;
};

// The block's counts, which last from launch to launch.
struct PortChannel {
  // The chunks of collectives that it has run, and the descriptors that it has posted.
  u64 rounds, tickets;
  // How many of those are known to be done.
  u64 done;
  // The rest of `Rounds`, with the root plus one.
  struct Lead {
    u64 turn : 1, ahead : 7, root : 24, ahead_bytes : 32;
  } lead;
  // The present `Round`, and the number of its call in block 0.
  u64 signals, data, value, call;

  static OXCCL_INLINE u64 counts_address() { return group().port.state + kPortStateBytes * blockIdx.x; }

  // By one thread.
  OXCCL_INLINE void open() {
    Pack counts = load_halves_relaxed(counts_address()), more = load_halves_relaxed(counts_address() + 16);
    rounds = counts.low, tickets = counts.high, done = more.low, lead = bit_cast<Lead>(more.high), call = 0;
  }

  // By one thread, as `Rounds::open`. A barrier must follow.
  OXCCL_INLINE void open_round(const TaskArgs& task) {
    const Port& port = group().port;
    Lead now = lead;
    u64 round = ++rounds;
    if (task.lead_root && task.lead_root == now.root && now.ahead < port.most_ahead &&
        now.ahead_bytes + task.lead_bytes <= kAheadBytes) {
      u32 signals_bytes = port.most_ahead * port.signals_bytes;
      u64 area = port.backlogs + blockIdx.x * (signals_bytes + kAheadBytes);
      signals = area + now.ahead++ * port.signals_bytes, data = area + signals_bytes + now.ahead_bytes;
      now.ahead_bytes += task.lead_bytes, round ^= call << 32;
    } else {
      signals = (2 * blockIdx.x + now.turn) * u64(port.area_bytes), data = signals + port.signals_bytes;
      now.turn ^= 1, now.ahead = 0, now.ahead_bytes = 0;
      if (task.lead_root) now.root = task.lead_root;
    }
    lead = now, value = in_round(group().fingerprint, round);
  }

  OXCCL_INLINE bool runs_ahead() const { return lead.ahead != 0; }

  // By one thread, between two barriers. Reading the count beside other work spares the closing flush a trip.
  OXCCL_INLINE void refresh() { done = load_acquire(group().port.done + kPortDoneBytes * blockIdx.x); }

  // Whether the sources of the first `count` puts may be reused.
  OXCCL_INLINE bool has_done(u64 count) const {
    return count <= done || count <= load_acquire(group().port.done + kPortDoneBytes * blockIdx.x);
  }

  // The progress thread tells of a peer that takes nothing, so this wait has no report of its own.
  OXCCL_INLINE bool flush(u64 count) const {
    for (Spin spin = {}; !has_done(count);) {
      if (spin.is_due() && must_give_up(group_comm)) return false;
    }
    return true;
  }

  // Posts the `index`-th put since `tickets` was raised. It follows a barrier behind the writes of its source.
  OXCCL_INLINE bool post(u32 index, const NetPut& put) const {
    const Port& port = group().port;
    u64 ticket = tickets + index;
    if (ticket >= kPortDepth && !flush(ticket + 1 - kPortDepth)) return false;
    device::Queue queue = {0, port.rings + blockIdx.x * kPortDepth * device::Queue::kDescriptorBytes, kPortDepth};
    u32 flags = put.signals ? device::kPut | device::kSetsSignal : device::kPut;
    queue.write(ticket, {flags, put.peer, port.place + put.to, port.place + put.from, put.bytes,
                         port.place + put.signal, put.value, 0});
    return true;
  }

  // By one thread. A program that exits as soon as its stream is done must not take unsent data with it. The flush
  // would take as long as a broadcast that runs ahead, so after one of those the host does it, as the rank leaves.
  OXCCL_INLINE bool close() const {
    u64 flushed = runs_ahead() && !group().remote.queues ? done : tickets;
    store_halves_relaxed(counts_address(), {rounds, tickets});
    store_halves_relaxed(counts_address() + 16, {flushed, bit_cast<u64>(lead)});
    return flush(flushed);
  }
};

__shared__ PortChannel port_channel;

}  // namespace oxccl
