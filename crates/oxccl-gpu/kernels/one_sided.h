// Puts into a peer's window, and the signals that announce them.
//
// For each peer and signal, a heap's control block counts the signals that have arrived, been sent, and been awaited.
#pragma once

#include "copy.h"
#include "route.h"

namespace oxccl {

enum SignalCount : u32 { kArrived, kSent, kAwaited };

OXCCL_INLINE u64 signal_count(const Team& team, u32 at_rank, SignalCount count, u32 peer, u32 signal) {
  return heap_of(team, at_rank) + kControlSignals + 8 * ((count * kMaxRanks + peer) * kSignals + signal);
}

OXCCL_INLINE void run_put(const PutArgs& args) {
  const Team& team = args.team;
  if (__syncthreads_or(has_failed(team))) return announce_failure(team);
  for (u64 tile = blockIdx.x * kWaves + wave_index(); tile * kTileBytes < args.bytes; tile += gridDim.x * kWaves) {
    copy_tile(args.from, &args.to, 1, tile * kTileBytes, args.bytes, u32(args.from | args.to));
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  // The last block signals for all. Counting them here spares an atomic on the peer, which PCIe may not carry.
  fence_release();
  if (fetch_increment(team.state + kStatePutBlocks) != gridDim.x - 1) return;
  fence_acquire();
  store_relaxed(team.state + kStatePutBlocks, 0);
  u64 sent_at = signal_count(team, team.rank, kSent, args.peer, args.signal), sent = load_relaxed(sent_at) + 1;
  store_relaxed(sent_at, sent);
  store_release(signal_count(team, args.peer, kArrived, team.rank, args.signal), sent);
}

// One block, with a thread for each peer.
OXCCL_INLINE void run_wait(const WaitArgs& args) {
  const Team& team = args.team;
  u32 peer = threadIdx.x;
  bool ok = true;
  if (peer < team.ranks && args.counts[peer]) {
    u64 awaited_at = signal_count(team, team.rank, kAwaited, peer, args.signal);
    u64 awaited = load_relaxed(awaited_at) + args.counts[peer];
    u64 call = args.call | u64(peer) << (kCountBits + kRootShift) | awaited % (1ull << kCountBits);
    for (Spin spin = {}; ok && load_acquire(signal_count(team, team.rank, kArrived, peer, args.signal)) < awaited;) {
      ok = spin.again(team, call, peer, kMessage);
    }
    store_relaxed(awaited_at, awaited);
  }
  if (__syncthreads_or(!ok)) announce_failure(team);
}

}  // namespace oxccl
