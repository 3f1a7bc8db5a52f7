// The library's own kernels around the proxy thread. `device_api/kernels.rs` has their arguments.
#include "device/queue.h"
#include "failure.h"

namespace oxccl {

// Tells the proxy of a long wait: for `addend` at `signal`, from `peer`.
constexpr u32 kAwaits = 5;

struct RemoteArgs {
  KernelComm comm;
  u64 counts, ring, depth, count;
  device::Descriptor descriptors[32];
};

struct StampArgs {
  u64 stamp, count;
  u64 targets[kMaxRanks];
};

// `on_delay` runs once, if the wait is long.
template <class Ready, class Delayed>
OXCCL_INLINE bool await_or_fail(const KernelComm& comm, Ready is_ready, Delayed on_delay) {
  for (u64 misses = 1; !is_ready(); ++misses) {
    relax();
    if (misses % kSpinsPerCheck) continue;
    if (has_failed(comm) || load_relaxed(comm.device_status + kStatusAbort)) return false;
    if (misses == kSpinsPerCheck) on_delay();
  }
  return true;
}

OXCCL_INLINE device::Queue queue_of(const RemoteArgs& args) { return {args.counts, args.ring, u32(args.depth)}; }

OXCCL_INLINE bool post(const RemoteArgs& args, const device::Descriptor& descriptor) {
  device::Queue queue = queue_of(args);
  u64 ticket = queue.take_ticket();
  bool has_room = await_or_fail(args.comm, [&] { return queue.has_room_for(ticket); }, [] {});
  if (has_room) queue.write(ticket, descriptor);
  return has_room;
}

// The stream goes on once the proxy has read the puts' sources.
OXCCL_INLINE bool put(const RemoteArgs& args) {
  for (u32 index = 0; index < args.count; ++index) {
    if (!post(args, args.descriptors[index])) return false;
  }
  u64 end = queue_of(args).tickets();
  return await_or_fail(args.comm, [&] { return queue_of(args).has_done(end); }, [] {});
}

// Here `local` is where a signal arrives, and `remote` where this rank counts those that it has awaited.
OXCCL_INLINE bool wait(const RemoteArgs& args) {
  for (u32 index = 0; index < args.count; ++index) {
    const device::Descriptor& wanted = args.descriptors[index];
    u64 least = load_relaxed(wanted.remote) + wanted.addend;
    store_relaxed(wanted.remote, least);
    auto tell_proxy = [&] { post(args, {kAwaits, wanted.peer, 0, 0, 0, wanted.signal, least, 0}); };
    if (!await_or_fail(args.comm, [&] { return load_acquire(wanted.local) >= least; }, tell_proxy)) return false;
  }
  return true;
}

}  // namespace oxccl

using namespace oxccl;

OXCCL_KERNEL(oxccl_remote, RemoteArgs) {
  start_block(args.comm);
  bool ok =
      threadIdx.x != 0 || (!has_failed(args.comm) && (args.descriptors[0].flags == kAwaits ? wait(args) : put(args)));
  if (__syncthreads_or(!ok)) announce_failure(args.comm);
  count_finished_block(args.comm);
}

// Raises a word on each peer in the way of a signal.
OXCCL_KERNEL(oxccl_stamp, StampArgs) {
  if (threadIdx.x < args.count) add_relaxed(args.targets[threadIdx.x], args.stamp);
}
