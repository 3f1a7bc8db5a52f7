// How a GIN request reaches its peer. Each back end has a `start`, and a queue whose end says that it has finished.
#pragma once

#include "mlx5.h"
#include "queue.h"
#include "reduce_copy.h"
#include "sdma.h"
#include "wait.h"

namespace oxccl::device {

// The numbers of NCCL_GIN_TYPE. SDMA is the copy engine with queues that kernels drive.
enum BackEnd : u32 { kProxy = 2, kGda = 6, kCopyEngine = 7 };

// A signal or counter is the sum of a word that kernels add to and one that the rank's own proxy writes, since a host
// thread has no atomics on a GPU's memory. A barrier counts its announcements in the last word.
enum Cell : u64 { kCellProxied = 8, kCellShadow = 16, kCellAnnounced = 24, kCellBytes = 32 };

struct WindowByte {
  ncclWindow_t window;
  u64 offset;
  OXCCL_INLINE u64 encoded() const { return window ? place_in(load_invariant(u64(&window->internal.key)), offset) : 0; }
};

struct Signal {
  enum { kNone, kIndexed, kByAddress } kind;
  // Whether it vouches for earlier puts too.
  bool is_strong;
  WindowByte place;
  u64 addend;
};

struct Request {
  u32 kind;
  int peer;
  WindowByte remote, local;
  u64 value, bytes;
  Signal signal;
  bool has_counter;
  u64 counter_offset;

  // One piece of the data, given where the two windows start.
  OXCCL_INLINE Work piece(u64 index, Endpoint there, Endpoint here) const {
    const u64 skipped = index * kPieceBytes;
    there.address += remote.offset + skipped, here.address += local.offset + skipped;
    const Work::Kind work = kind == kGet ? Work::kRead : kind == kPutValue ? Work::kWriteValue : Work::kWrite;
    return {work, u32(least(bytes - skipped, kPieceBytes)), there, here, value};
  }
};

// One of a device communicator's GIN contexts.
struct Context {
  const ncclDevComm& comm;
  u32 index;

  OXCCL_INLINE u64 cell_offset(u32 cell) const {
    return comm.internal.cells + kCellBytes * (u64(index) * (comm.ginSignalCount + comm.ginCounterCount) + cell);
  }
  OXCCL_INLINE u64 signal_offset(u32 signal) const {
    return signal < u32(comm.ginSignalCount) ? cell_offset(signal) : kNowhere;
  }
  OXCCL_INLINE u64 counter_offset(u32 counter) const {
    return counter < u32(comm.ginCounterCount) ? cell_offset(comm.ginSignalCount + counter) : kNowhere;
  }

  OXCCL_INLINE int lsa_rank_of(int peer) const { return peer - comm.rank + comm.lsaRank; }
  OXCCL_INLINE u32 back_end_of(int peer) const {
    return u32(lsa_rank_of(peer)) < u32(comm.lsaSize) ? comm.internal.lsaBackEnd : comm.internal.otherBackEnd;
  }

  OXCCL_INLINE Queue queue(u32 back_end) const {
    u64 number = 2 * index + (back_end == kProxy), depth = comm.internal.queueDepth;
    return {comm.internal.resources + comm.internal.queues + number * Queue::kCountsBytes,
            comm.internal.rings + number * depth * Queue::kDescriptorBytes, u32(depth)};
  }

  // Kernels drive a queue to each rank with GDA, and to each rank of the LSA team with SDMA.
  OXCCL_INLINE u32 kernel_queues() const { return kDrivesQueues ? comm.internal.kernelQueueCount : 0; }
  OXCCL_INLINE bool uses_gda() const { return kDrivesQueues && comm.internal.lsaBackEnd == kGda; }
  OXCCL_INLINE bool uses_sdma() const { return kHasSdma && kernel_queues() && !uses_gda(); }
  // The records follow the counts of the proxy's queues.
  OXCCL_INLINE QueueRecord record(u32 queue) const {
    const u64 first = comm.internal.queues + 2 * comm.ginContextCount * Queue::kCountsBytes;
    return {only_here(comm.internal.resources) + first + (index * kernel_queues() + queue) * QueueRecord::kBytes};
  }
  OXCCL_INLINE bool has_done(QueueRecord record, u64 count) const {
    return uses_sdma() ? Sdma::has_done(record, count) : Mlx5::has_done(record, count);
  }

  // Gives the count at which the descriptor is done.
  OXCCL_INLINE u64 post(u32 back_end, const Descriptor& descriptor) const {
    Queue to = queue(back_end);
    u64 ticket = to.take_ticket();
    // Where a wave's lanes run in step, one with room must write without waiting for one that has none. So all stay in
    // the loop together, or the compiler could move the write behind it.
    bool is_written = false;
    await(comm, kAnyPeer, NoDeadline(), [&] {
      if (!is_written && to.has_room_for(ticket)) {
        to.write(ticket, descriptor);
        is_written = true;
      }
      return !in_any_lane_in_step(!is_written);
    });
    return ticket + 1;
  }
};

// The rank's proxy thread sends the request to the peer's, which writes the data and then the signal. Both check it.
struct ProxyBackEnd {
  static OXCCL_INLINE Descriptor describe(const Context& context, const Request& request) {
    const Signal& signal = request.signal;
    u32 flags = request.kind | (signal.kind != Signal::kNone ? kRaisesSignal : 0u) |
                (signal.kind == Signal::kByAddress ? kSignalsInPlace : 0u) |
                (request.has_counter ? kRaisesCounter : 0u);
    u64 resources = context.comm.internal.resourceKey;
    return {flags,
            u32(request.peer),
            request.remote.encoded(),
            request.kind == kPutValue ? request.value : request.local.encoded(),
            request.bytes,
            signal.kind == Signal::kIndexed ? place_in(resources, signal.place.offset + kCellProxied)
                                            : signal.place.encoded(),
            signal.addend,
            place_in(resources, request.counter_offset + kCellProxied)};
  }

  static OXCCL_INLINE void start(const Context& context, Request request) {
    // Reading a few bytes here spares the proxy a copy.
    if (request.kind == kPut && request.bytes - 1 < 8 &&
        own_part(request.local.window).holds(request.local.offset, request.bytes)) {
      auto from = static_cast<const u8*>(ncclGetLocalPointer(request.local.window, request.local.offset));
      request.kind = kPutValue;
      OXCCL_UNROLL
      for (u32 byte = 0; byte < 8; ++byte) request.value |= byte < request.bytes ? u64(from[byte]) << 8 * byte : 0;
    }
    context.post(kProxy, describe(context, request));
  }
};

// The kernel posts RDMA requests to the NIC, for every peer. A signal is an atomic add behind its put. The kernel
// raises the counter, so a put with one returns once it is complete.
struct GdaBackEnd {
  // A rank's part of a window is its start, its length, and its remote key below its local one.
  static OXCCL_INLINE u64 registration(ncclWindow_t window, int rank) {
    return load_constant(only_here(u64(&window->internal.registrations))) + 32 * only_here(u32(rank));
  }
  static OXCCL_INLINE bool holds(WindowByte place, int rank, u64 bytes) {
    return part_at(registration(place.window, rank)).holds(place.offset, bytes);
  }
  static OXCCL_INLINE Endpoint start_of(ncclWindow_t window, int rank, bool is_local) {
    const u64 at = registration(window, rank);
    return {load_constant(at), u32(load_constant(at + 16) >> (is_local ? 32 : 0))};
  }

  // False, with nothing done, if the request is out of bounds.
  static OXCCL_INLINE bool start(const Context& context, const Request& request) {
    const ncclDevComm& comm = context.comm;
    const Signal& signal = request.signal;
    const int peer = request.peer;
    const bool has_signal = signal.kind != Signal::kNone, copies = request.bytes && request.kind != kPutValue;
    if (u32(peer) >= u32(comm.nRanks) || (request.bytes && !holds(request.remote, peer, request.bytes)) ||
        (copies && !holds(request.local, comm.rank, request.bytes)) || request.counter_offset == kNowhere ||
        (has_signal && (!holds(signal.place, peer, 8) ||
                        (start_of(signal.place.window, peer, false).address + signal.place.offset) % 8))) {
      return false;
    }

    const KernelQueue<Mlx5> queue{context.record(peer)};
    const u64 pieces = pieces_in(request.bytes), sink = queue.record.address + QueueRecord::kSink;
    // A completion says only that a get's data has left the NIC. It has arrived once the NIC has read the GPU after it.
    const bool settles = request.kind == kGet && copies;
    const u64 end = queue.post(comm, pieces + (has_signal || settles), [&](u64 index) -> Work {
      if (index < pieces) {
        return request.piece(index, start_of(request.remote.window, peer, false),
                             copies ? start_of(request.local.window, comm.rank, true) : Endpoint{});
      }
      WindowByte place = signal.place;
      if (settles) place = {comm.resourceWindow, sink - comm.internal.resources};
      const Endpoint there = start_of(place.window, peer, false);
      return {settles ? Work::kSettlingWrite : Work::kAdd,
              8,
              {there.address + place.offset, there.key},
              {sink, start_of(comm.resourceWindow, comm.rank, true).key},
              signal.addend};
    });
    if (request.has_counter && await(comm, kAnyPeer, NoDeadline(), [&] { return queue.has_done(end); })) {
      add_relaxed(comm.internal.resources + request.counter_offset, 1);
    }
    return true;
  }
};

// For peers in the LSA team: the group stores a small put itself, and the proxy thread hands a larger one to a copy
// engine. The kernel raises the signal, so a large put with a signal or a counter returns once it is complete. With
// SDMA the kernel hands over all three itself, and returns at once.
struct CopyEngineBackEnd {
  template <class Coop>
  static OXCCL_INLINE void copy(Coop coop, u64 to, u64 from, u64 bytes) {
    u64 skew = to | from | bytes;
    if (skew % 16 == 0) return copy_units<Pack>(coop, to, from, bytes);
    if (skew % 4 == 0) return copy_units<u32>(coop, to, from, bytes);
    copy_units<u8>(coop, to, from, bytes);
  }

  template <class T, class Coop>
  static OXCCL_INLINE void copy_units(Coop coop, u64 to, u64 from, u64 bytes) {
    auto source = buffers<Unicast>([=](int) { return static_cast<T*>(global_pointer(from)); }, 1);
    auto destination = buffers<Unicast>([=](int) { return static_cast<T*>(global_pointer(to)); }, 1);
    fold_runs<T, 1, 4>(coop, source, destination, NoFold(), 0, bytes / sizeof(T));
  }

  // A value that is aligned arrives whole.
  static OXCCL_INLINE void store_value(u64 to, u64 value, u64 bytes) {
    if (bytes == 8 && to % 8 == 0) return store_relaxed(to, value);
    if (bytes == 4 && to % 4 == 0) return store(to, u32(value));
    if (bytes == 2 && to % 2 == 0) return store(to, u16(value));
    for (u32 byte = 0; byte < bytes; ++byte) store(to + byte, u8(value >> 8 * byte));
  }

  // The peer's proxy adds to such a word for other hosts by reading and writing it, so it must do so for all.
  static OXCCL_INLINE bool is_proxied(const Context& context, const Signal& signal) {
    return signal.kind == Signal::kByAddress && context.comm.internal.proxiesAddressSignals;
  }

  // The signal and the counter, once all that they vouch for is complete.
  static OXCCL_INLINE void raise(const Context& context, const Request& request, u64 signal_at) {
    fence_release();
    if (is_proxied(context, request.signal)) {
      ProxyBackEnd::start(context, {kPut, request.peer, {}, {}, 0, 0, request.signal, false, 0});
    } else if (request.signal.kind != Signal::kNone) {
      add_relaxed(signal_at, request.signal.addend);
    }
    if (request.has_counter) add_relaxed(context.comm.internal.resources + request.counter_offset, 1);
  }

  // A large put goes into the queue with its signal and counter. So do those of a small one that vouches for any there.
  static OXCCL_INLINE void finish_by_sdma(const Context& context, const Request& request, bool is_large,
                                          u64 remote_start, u64 local_start, u64 signal_at) {
    const KernelQueue<Sdma> queue{context.record(context.lsa_rank_of(request.peer))};
    const bool has_signal = request.signal.kind != Signal::kNone, waits = is_proxied(context, request.signal);
    if (is_large || (has_signal && request.signal.is_strong && !queue.has_done(queue.record.reserved()))) {
      const u64 pieces = is_large ? pieces_in(request.bytes) : 0, adds = waits ? 0 : has_signal + request.has_counter;
      const u64 end = queue.post(context.comm, pieces + adds, [&](u64 index) -> Work {
        if (index < pieces) return request.piece(index, {remote_start, 0}, {local_start, 0});
        if (has_signal && index == pieces) return {Work::kAdd, 8, {signal_at, 0}, {}, request.signal.addend};
        return {Work::kAdd, 8, {context.comm.internal.resources + request.counter_offset, 0}, {}, 1};
      });
      if (!waits || !await(context.comm, kAnyPeer, NoDeadline(), [&] { return queue.has_done(end); })) return;
    }
    if (has_signal || request.has_counter) raise(context, request, signal_at);
  }

  // False, with nothing done, if the request is out of bounds.
  template <class Coop>
  static OXCCL_INLINE bool start(const Context& context, Coop coop, const Request& request) {
    const ncclDevComm& comm = context.comm;
    const Signal& signal = request.signal;
    const int peer = context.lsa_rank_of(request.peer);
    const bool has_signal = signal.kind != Signal::kNone, copies = request.bytes && request.kind != kPutValue;
    Part remote = request.bytes ? lsa_part(request.remote.window, peer) : Part{0, ~0ull};
    Part local = copies ? own_part(request.local.window) : Part{0, ~0ull};
    Part signals = has_signal ? lsa_part(signal.place.window, peer) : Part{0, ~0ull};
    if (!remote.holds(request.remote.offset, request.bytes) || !local.holds(request.local.offset, request.bytes) ||
        !signals.holds(signal.place.offset, 8) || (signals.start + signal.place.offset) % 8 ||
        request.counter_offset == kNowhere) {
      return false;
    }

    u64 there = remote.start + request.remote.offset, here = local.start + request.local.offset;
    const bool is_large = copies && request.bytes > comm.internal.storeBytes;
    if (copies && !is_large) {
      compiler_barrier();
      copy(coop, request.kind == kGet ? here : there, request.kind == kGet ? there : here, request.bytes);
      compiler_barrier();
      coop.sync();
    }
    if (coop.thread_rank() != 0) return true;

    if (request.kind == kPutValue) store_value(there, request.value, request.bytes);
    if constexpr (kDrivesQueues) {
      if (context.uses_sdma()) {
        const u64 signal_at = signals.start + signal.place.offset;
        return finish_by_sdma(context, request, is_large, remote.start, local.start, signal_at), true;
      }
    }
    Queue queue = context.queue(kCopyEngine);
    u64 awaited = 0;
    if (is_large) {
      u32 flags = request.kind | (grid_blocks() >= comm.internal.roomyBlocks ? kCrowded : 0u);
      awaited = context.post(kCopyEngine, {flags, u32(request.peer), request.remote.encoded(), request.local.encoded(),
                                           request.bytes, 0, 0, 0});
    } else if (has_signal && signal.is_strong) {
      awaited = queue.tickets();
    }
    if (!has_signal && !request.has_counter) return true;
    if (awaited && !await(comm, kAnyPeer, NoDeadline(), [&] { return queue.has_done(awaited); })) return true;

    raise(context, request, signals.start + signal.place.offset);
    return true;
  }
};

// By the whole group.
template <class Coop>
OXCCL_INLINE void start(const Context& context, Coop coop, Request request) {
  coop.sync();
  bool is_started = false;
  if (kHasSdma && !kDrivesQueues && context.comm.internal.kernelQueueCount) {
    // The proxy could do the copy, but in no order with what other kernels have given to SDMA.
    request.kind |= kLacksQueues;
  } else if (context.back_end_of(request.peer) == kCopyEngine) {
    is_started = CopyEngineBackEnd::start(context, coop, request);
    request.kind |= kRefused;
  }
  if constexpr (kDrivesQueues) {
    if (context.uses_gda() && coop.thread_rank() == 0) {
      is_started = GdaBackEnd::start(context, request);
      request.kind |= kRefused;
    }
  }
  if (!is_started && coop.thread_rank() == 0) ProxyBackEnd::start(context, request);
  coop.sync();
}

}  // namespace oxccl::device
