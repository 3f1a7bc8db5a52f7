// A barrier among ranks that reach each other by load and store.
//
// A barrier's words on each rank are: how often it has been passed by stores, and by multicast; the multicast count
// of arrivals; and each rank's latest arrival. They have 64 bits, so they never wrap.
#pragma once

#include "pointers.h"
#include "wait.h"

template <class Coop>
class ncclLsaBarrierSession {
  using u64 = oxccl::u64;
  enum : u64 { kPassedByMulticast = 8, kMulticastArrivals = 16, kArrivals = 24 };

  Coop coop_;
  const ncclDevComm& comm_;
  ncclTeam team_;
  u64 offset_, multicast_, passed_ = 0;
  // Where this thread arrives at its first peer. Every acquire empties the cache that holds the window's table.
  u64 first_arrival_ = 0;
  bool has_arrived_ = false;

  OXCCL_INLINE u64 own(u64 word) const { return comm_.internal.resources + offset_ + word; }
  OXCCL_INLINE u64 passed_at() const { return own(multicast_ ? u64(kPassedByMulticast) : 0); }

  OXCCL_INLINE int peer_at(int other) const { return other + (other >= team_.rank); }
  OXCCL_INLINE bool has_peer() const { return coop_.thread_rank() < team_.nRanks - 1; }

  // Deals the other ranks out to the group's threads, from each one's `turn` on.
  template <class Visit>
  OXCCL_INLINE void for_own_peers(int turn, Visit visit) const {
    OXCCL_ROLLED
    for (int other = coop_.thread_rank() + turn * coop_.size(); other < team_.nRanks - 1; other += coop_.size()) {
      visit(peer_at(other));
    }
  }

  OXCCL_INLINE u64 arrival_at(int peer) const {
    u64 start = oxccl::device::lsa_part(comm_.resourceWindow, ncclTeamRankToLsa(comm_, team_, peer)).start;
    return start + offset_ + kArrivals + 8 * team_.rank;
  }

 public:
  // One group on each rank of the team holds barrier `index` at a time.
  OXCCL_INLINE ncclLsaBarrierSession(Coop coop, const ncclDevComm& comm, ncclTeam team, ncclLsaBarrierHandle handle,
                                     uint32_t index, bool multimem = false, ncclMultimemHandle multicast = {})
      : coop_(coop),
        comm_(comm),
        team_(team),
        offset_(ncclGetResourceBufferOffset(handle.bufHandle) + u64(index) * (kArrivals + 8 * team.nRanks)),
        multicast_(multimem ? oxccl::device::resources_in(comm, multicast) : 0) {
    if (team.nRanks > 1) passed_ = *static_cast<u64*>(oxccl::global_pointer(passed_at()));
    if (has_peer()) first_arrival_ = arrival_at(peer_at(coop_.thread_rank()));
  }
  OXCCL_INLINE ncclLsaBarrierSession(Coop coop, const ncclDevComm& comm, ncclTeamTagLsa, uint32_t index,
                                     bool multimem = false)
      : ncclLsaBarrierSession(coop, comm, ncclTeamLsa(comm), comm.lsaBarrier, index, multimem, comm.lsaMultimem) {}
  ncclLsaBarrierSession(const ncclLsaBarrierSession&) = delete;

  OXCCL_INLINE ~ncclLsaBarrierSession() {
    if (team_.nRanks > 1 && coop_.thread_rank() == 0) *static_cast<u64*>(oxccl::global_pointer(passed_at())) = passed_;
    coop_.sync();
  }

  // After a timeout, the rank has arrived already, and a further call only waits again.
  OXCCL_INLINE void arrive(Coop, cuda::memory_order order) {
    coop_.sync();
    if (has_arrived_) return;
    has_arrived_ = true;
    if (!has_peer()) return;
    // The group's barrier has ordered its other threads' stores before these threads' fence.
    if (oxccl::device::releases(order)) oxccl::fence_release();
    if (multicast_) {
      if (coop_.thread_rank() == 0) oxccl::multicast_increment(multicast_ + offset_ + kMulticastArrivals);
      return;
    }
    oxccl::store_relaxed(first_arrival_, passed_ + 1);
    for_own_peers(1, [&](int peer) { oxccl::store_relaxed(arrival_at(peer), passed_ + 1); });
  }

  template <class Limit>
  OXCCL_INLINE ncclResult_t wait_until(cuda::memory_order order, Limit limit) {
    using namespace oxccl::device;
    bool is_ready = true;
    for_own_peers(0, [&](int peer) {
      u64 word = own(multicast_ ? u64(kMulticastArrivals) : kArrivals + 8 * peer);
      u64 least = (passed_ + 1) * (multicast_ ? team_.nRanks : 1);
      is_ready &= await(comm_, ncclTeamRankToLsa(comm_, team_, peer), limit,
                        [&] { return load_ordered(word, order) >= least; });
    });
    ncclResult_t result = conclude(coop_, comm_, limit, is_ready);
    if (result == ncclSuccess) ++passed_, has_arrived_ = false;
    return result;
  }

  OXCCL_INLINE void wait(Coop, cuda::memory_order order) { wait_until(order, oxccl::device::NoDeadline()); }
  OXCCL_INLINE ncclResult_t wait(Coop, cuda::memory_order order, uint64_t timeoutCycles) {
    return wait_until(order, oxccl::device::Deadline(timeoutCycles));
  }
  OXCCL_INLINE void sync(Coop coop, cuda::memory_order order) {
    arrive(coop, order);
    wait(coop, order);
  }
  OXCCL_INLINE ncclResult_t sync(Coop coop, cuda::memory_order order, uint64_t timeoutCycles) {
    arrive(coop, order);
    return wait(coop, order, timeoutCycles);
  }
};
