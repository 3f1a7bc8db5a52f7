// Waits that can end, and what a kernel does when one fails.
//
// Whoever meets a fault describes it in the device status and raises its rank's failed flag. A block that gives up
// raises every rank's flag, and then fills its share of the output with bytes that are NaN in its format.
#pragma once

#include "layout.h"

namespace oxccl {

// What a wait is for, so that a slow rank is blamed ahead of those that it holds up.
enum Awaited : u32 { kArrival, kMessage, kCredit, kData };
static_assert(kData + 1 == kWaitKinds);

// Without a stride, `comm.heap` is a table, which goes on for a batch past the last rank.
OXCCL_INLINE u64 heap_of(const KernelComm& comm, u32 rank) {
  if (kPeersMayBeScattered && comm.heap_stride == 0) return load_constant(comm.heap + 8 * rank);
  return comm.heap + rank * comm.heap_stride;
}
OXCCL_INLINE u64 heap_gap_after(const KernelComm& comm, u32 rank) {
  return kPeersMayBeScattered ? heap_of(comm, rank + 1) - heap_of(comm, rank) : comm.heap_stride;
}
// How much further than in its heap the rank `at` keeps the large messages between this rank and `peer`.
OXCCL_INLINE u64 link_offset(const KernelComm& comm, u32 at, u32 peer) {
  return comm.links ? load_constant(comm.links + 16 * peer + (at == comm.rank ? 0 : 8)) : 0;
}
OXCCL_INLINE u64 failed_flag(const KernelComm& comm, u32 rank) { return heap_of(comm, rank) + kControlFailed; }
OXCCL_INLINE bool has_failed(const KernelComm& comm) { return load_relaxed(failed_flag(comm, comm.rank)) != 0; }

// For the start of a call. Waves that read one word of host memory cross PCIe in turn, so there a rank goes by whether
// it has given up itself. No peer then reaches a caller's buffers, and a peer's failure ends this rank's first wait for
// it.
OXCCL_INLINE bool may_start(const KernelComm& comm) {
  return !load_relaxed(comm.is_in_host_memory ? comm.state + kStateGaveUp : failed_flag(comm, comm.rank));
}

// A channel's counters for the transfers to or from one peer: messages, then whole transfers.
OXCCL_INLINE u64 p2p_counters(u64 channel_state, u32 peer, bool is_send) {
  return channel_state + 16 * (1 + 2 * peer + is_send);
}

// The number that users know a collective by, from channel 0's count. The two differ once a group has joined calls.
OXCCL_INLINE u64 call_number(const KernelComm& comm, u64 counted) {
  return counted + load_relaxed(comm.state + kStateUncountedCalls);
}

// True for the one thread that may describe this rank's fault.
OXCCL_INLINE bool claim_report(const KernelComm& comm) { return fetch_increment(comm.state + kStateReports) == 0; }

OXCCL_COLD void report(const KernelComm& comm, u64 fault, u64 call, u32 peer, u64 number) {
  store_relaxed(comm.device_status + kStatusCall, call);
  store_relaxed(comm.device_status + kStatusPeer, peer);
  store_relaxed(comm.device_status + kStatusNumber, number);
  store_release(comm.device_status + kStatusFault, fault);
  store_release(failed_flag(comm, comm.rank), 1);
}

// A verdict on a wait. Zero is where one starts.
enum Verdict : u32 { kKeepWaiting, kGiveUp, kFirstPeerHasLeft };

// Whether waits must end. It crosses PCIe.
OXCCL_INLINE bool must_give_up(const KernelComm& comm) {
  if (has_failed(comm)) return true;
  bool is_aborted = load_relaxed(comm.device_status + kStatusAbort);
  if (is_aborted) store_relaxed(failed_flag(comm, comm.rank), 1);
  return is_aborted;
}

// That `peer` has left only becomes a fault when the `earlier` verdict says so too, since what the peer sent may have
// arrived after the last poll. Gives `kKeepWaiting` if the wait must still be shown to the host.
OXCCL_INLINE u32 judge_wait(const KernelComm& comm, u64 fault, u64 call, u32 peer, u32 earlier) {
  if (must_give_up(comm)) return kGiveUp;
  if (earlier != kFirstPeerHasLeft + peer) return kKeepWaiting;
  if (!claim_report(comm)) return earlier;
  report(comm, fault, call, peer, 0);
  return kGiveUp;
}

// Whether the host has put `rank` in the set at this offset of the device status.
OXCCL_INLINE bool is_listed(const KernelComm& comm, u32 set, u32 rank) {
  return load_acquire(comm.device_status + set + rank / 64 * 8) >> rank % 64 & 1;
}

OXCCL_INLINE u64 wait_tables(const KernelComm& comm) {
  return comm.device_status + (blockIdx.x ? kWaitTablesBytes : 0);
}

// The slow part of a wait.
OXCCL_COLD u32 review_wait(const KernelComm& comm, u64 call, u32 peer, Awaited awaited, u32 earlier) {
  if (u32 verdict = judge_wait(comm, kFaultPeerLeft, call, peer, earlier)) return verdict;
  u64 number = awaited == kMessage || awaited == kCredit
                   ? load_relaxed(p2p_counters(comm.state + kStateChannels, peer, awaited == kCredit) + 8) + 1
                   : call_number(comm, load_relaxed(comm.state + kStateCurrentCall));
  store_halves_relaxed(wait_tables(comm) + kStatusWaits + 16 * (awaited * kMaxRanks + peer), {number, call});
  return is_listed(comm, kStatusLeft, peer) ? kFirstPeerHasLeft + peer : kKeepWaiting;
}

// As `review_wait`, for a peer on another host, which is numbered among all ranks.
OXCCL_COLD u32 review_remote_wait(const KernelComm& comm, u64 call, u32 peer, u64 number, u32 earlier) {
  if (u32 verdict = judge_wait(comm, kFaultRemotePeerLeft, call, peer, earlier)) return verdict;
  u64 entry = wait_tables(comm) + kStatusRemoteWaits + 16 * (peer % kRemoteWaits);
  store_halves_relaxed(entry, {number << 16 | peer, call});
  return is_listed(comm, kStatusEnded, peer) ? kFirstPeerHasLeft + peer : kKeepWaiting;
}

// Paces one wait: start it as `{}`, poll, and call `again` after each miss.
struct Spin {
  u32 misses, verdict;

  OXCCL_INLINE bool again(const KernelComm& comm, u64 call, u32 peer, Awaited awaited) {
    if (!is_due()) return true;
    verdict = review_wait(comm, call, peer, awaited, verdict);
    return verdict != kGiveUp;
  }

  // `number` counts collectives, or the messages of one pair.
  OXCCL_INLINE bool again_for_remote(const KernelComm& comm, u64 call, u32 peer, u64 number) {
    if (!is_due()) return true;
    verdict = review_remote_wait(comm, call, peer, number, verdict);
    return verdict != kGiveUp;
  }

  OXCCL_INLINE bool is_due() {
    relax();
    return ++misses % kSpinsPerCheck == 0;
  }
};

// For a thread that has met a fault which another one describes: giving up sooner could cut that report short.
OXCCL_COLD void await_failure(const KernelComm& comm) {
  while (!has_failed(comm) && !load_relaxed(comm.device_status + kStatusAbort)) relax();
}

// Has one thread describe this rank's fault, and the others wait for that.
template <class Describe>
OXCCL_INLINE void report_once(const KernelComm& comm, bool may_claim, Describe describe) {
  if constexpr (kWavesAreInLockstep) {
    // The wait is on no side of the branch, since the one that describes may share a wave with those that wait.
    if (may_claim && claim_report(comm)) describe();
    await_failure(comm);
  } else {
    if (!may_claim || !claim_report(comm)) return await_failure(comm);
    describe();
  }
}

// By the whole block, before it poisons a buffer that peers may be reading.
OXCCL_COLD void announce_failure(const KernelComm& comm) {
  if (threadIdx.x < comm.ranks) {
    store_relaxed(failed_flag(comm, threadIdx.x), 1);
    store_relaxed(comm.device_status + kStatusGaveUp, 1);
    store_relaxed(comm.state + kStateGaveUp, 1);
    fence_release();
  }
  __syncthreads();
}

// By the whole block.
OXCCL_COLD void fill_bytes(u64 address, u64 bytes, u8 value) {
  u64 head = least(bytes, (0 - address) % 16), body_end = head + (bytes - head) / 16 * 16;
  u64 word = value * 0x0101010101010101ull;
  if (threadIdx.x < head) store(address + threadIdx.x, value);
  for (u64 at = head + 16 * threadIdx.x; at < body_end; at += 16 * blockDim.x) store(address + at, Pack{word, word});
  if (body_end + threadIdx.x < bytes) store(address + body_end + threadIdx.x, value);
}

OXCCL_INLINE void poison(u64 address, u64 bytes, u32 data_type) {
  bool is_fnuz = kFp8IsFnuz && (data_type == kTypeF8E4M3 || data_type == kTypeF8E5M2);
  fill_bytes(address, bytes, is_fnuz ? 0x80 : 0xff);
}

// Of a timed replay: how many have ended before it, and when this block started. Its end then needs no load, which the
// next kernel would wait for.
__shared__ Pack earlier_replays;
__shared__ u64 replay_start;

OXCCL_INLINE u64 launch_times(const KernelComm& comm) {
  return comm.device_status + kStatusTimes + 16 * (comm.timing - 1);
}

OXCCL_INLINE void note_end_time(const KernelComm& comm) {
  u64 now = clock_nanoseconds();
  if (comm.is_eager) return store_relaxed(launch_times(comm) + 8, now);
  await_fetches();
  u64 count = earlier_replays.low, length = least(now - replay_start, ~0ull >> (16 + kLapBits)),
      lap = (count / kTimedReplays + 1) % (1 << kLapBits);
  store_relaxed(comm.state + kStateReplay, count + 1);
  store_halves_relaxed(comm.device_status + kStatusReplays + 16 * (count % kTimedReplays),
                       {replay_start, (length << 16 | comm.timing) << kLapBits | lap});
}

// The first act of every block.
OXCCL_INLINE void start_block(const KernelComm& comm) {
  await_previous_kernel();
  if (__builtin_expect(comm.timing, false) && threadIdx.x == 0) {
    if (!comm.is_eager) {
      fetch_to_shared(earlier_replays, comm.state + kStateReplay);
      replay_start = clock_nanoseconds();
    } else if (blockIdx.x == 0) {
      store_relaxed(launch_times(comm), clock_nanoseconds());
    }
  }
}

// The last act of every block, by all its threads. The host orders streams, and frees memory, by this count.
// A replay that `is_short` is timed by its first block, since finding the last takes a tenth as long again.
OXCCL_INLINE void count_finished_block(const KernelComm& comm, bool is_short = false) {
  if (__builtin_expect(comm.timing, false)) {
    __syncthreads();
    u64 finished = comm.state + kStateTimedBlocks;
    if (threadIdx.x == 0) {
      bool by_first = gridDim.x == 1 || (is_short && !comm.is_eager);
      if (by_first ? blockIdx.x == 0 : fetch_increment(finished) == gridDim.x - 1) {
        if (!by_first) store_relaxed(finished, 0);
        note_end_time(comm);
      }
    }
  }
  if (!comm.is_eager) return;
  __syncthreads();
  if (threadIdx.x == 0) increment_release_device(comm.state + kStateFinishedBlocks);
}

}  // namespace oxccl
