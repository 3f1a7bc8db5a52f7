// Memory orders, and waits that end on a timeout, an abort or a peer's failure.
#pragma once

#include "coop.h"

#if defined(__CUDACC__) && !defined(__HIP__) && __has_include(<cuda/atomic>)
#include <cuda/atomic>
#else
namespace cuda {
enum memory_order {
  memory_order_relaxed,
  memory_order_consume,
  memory_order_acquire,
  memory_order_release,
  memory_order_acq_rel,
  memory_order_seq_cst
};
enum thread_scope { thread_scope_system, thread_scope_device, thread_scope_block, thread_scope_thread = 10 };
}  // namespace cuda
#endif

namespace oxccl::device {

OXCCL_INLINE constexpr bool acquires(cuda::memory_order order) {
  return order != cuda::memory_order_relaxed && order != cuda::memory_order_release;
}
OXCCL_INLINE constexpr bool releases(cuda::memory_order order) {
  return order == cuda::memory_order_release || order == cuda::memory_order_acq_rel ||
         order == cuda::memory_order_seq_cst;
}
OXCCL_INLINE u64 load_ordered(u64 address, cuda::memory_order order) {
  return acquires(order) ? load_acquire(address) : load_relaxed(address);
}

struct NoDeadline {
  OXCCL_INLINE constexpr bool has_passed() const { return false; }
};

class Deadline {
  u64 start_ = cycles(), cycles_;

 public:
  OXCCL_INLINE explicit Deadline(u64 timeout) : cycles_(timeout) {}
  OXCCL_INLINE bool has_passed() const { return cycles() - start_ >= cycles_; }
};

// The first word of the resources says that one of this rank's waits has given up, so that the rest soon do.
OXCCL_INLINE bool has_given_up(const ncclDevComm& comm) { return load_relaxed(comm.internal.resources) != 0; }

constexpr int kAnyPeer = -1;

// Polls until `is_ready()`, and says whether it came to that. `peer` is the LSA rank that is awaited, if one is.
template <class Limit, class Ready>
OXCCL_INLINE bool await(const ncclDevComm& comm, int peer, Limit limit, Ready is_ready) {
  constexpr u32 kSpinsPerGlance = kSpinsPerCheck < 64 ? kSpinsPerCheck : 64;
  bool peer_has_left = false;
  OXCCL_ROLLED
  for (u32 misses = 1; !is_ready(); ++misses) {
    relax();
    if (limit.has_passed()) return false;
    if (misses % kSpinsPerGlance) continue;
    if (has_given_up(comm)) return false;
    // The rest is in host memory.
    if (misses % kSpinsPerCheck) continue;
    if (peer_has_left || load_relaxed(u64(comm.abortFlag))) {
      store_relaxed(comm.internal.gaveUp, 1);
      store_relaxed(comm.internal.resources, 1);
      return false;
    }
    // It counts from the next check on, since the peer's last store may have come after this poll.
    u32 bit = comm.internal.firstOnHost + peer;
    peer_has_left =
        u32(peer) < u32(comm.lsaSize) && load_acquire(comm.internal.leftRanks + bit / 64 * 8) >> bit % 64 & 1;
  }
  return true;
}

// Ends a group's wait, with one result for all of its threads.
template <class Coop>
OXCCL_INLINE ncclResult_t conclude(Coop coop, const ncclDevComm& comm, Deadline, bool is_ready) {
  if (!sync_or(coop, !is_ready)) return ncclSuccess;
  return sync_or(coop, has_given_up(comm)) ? ncclRemoteError : ncclTimeout;
}
template <class Coop>
OXCCL_INLINE ncclResult_t conclude(Coop coop, const ncclDevComm&, NoDeadline, bool) {
  coop.sync();
  return ncclSuccess;
}

// The group waits while its first thread polls.
template <class Coop, class Limit, class Ready>
OXCCL_INLINE ncclResult_t await_together(Coop coop, const ncclDevComm& comm, Limit limit, Ready is_ready) {
  coop.sync();
  return conclude(coop, comm, limit, coop.thread_rank() != 0 || await(comm, kAnyPeer, limit, is_ready));
}

}  // namespace oxccl::device
