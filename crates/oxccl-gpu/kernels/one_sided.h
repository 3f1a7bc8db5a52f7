// Puts into a peer's window, and the signals that announce them.
//
// For each peer and signal, a heap's control block counts the signals that have arrived, been sent, and been awaited.
#pragma once

#include "copy.h"
#include "shares.h"

namespace oxccl {

enum SignalCount : u32 { kArrived, kSent, kAwaited };

OXCCL_INLINE u64 signal_count(const KernelComm& comm, u32 at_rank, SignalCount count, u32 peer, u32 signal) {
  return heap_of(comm, at_rank) + kControlSignals + 8 * ((count * kMaxRanks + peer) * kSignals + signal);
}

// By one thread of each block. It says where it will write, and then looks whether it still should. The peer says that
// nobody should, and then looks for those that may. So at least one of the two sees the other.
OXCCL_INLINE bool may_write(const PutArgs& args) {
  const KernelComm& comm = args.comm;
  if (has_failed(comm) || !args.bytes) return false;
  u64 heap = heap_of(comm, comm.rank), refusals = heap + kControlRefusals + kRefusalBytes * args.peer;
  store_relaxed(heap + kControlPutTarget, (args.peer + 1) << 16 | args.slot);
  fence_in_order();
  u64 has_left = load_relaxed(refusals), slots = load_relaxed(refusals + 8 + args.slot / 64 * 8);
  if (has_left) return false;
  if (!(slots >> args.slot % 64 & 1)) return true;
  report_once(comm, true, [&] { report(comm, kFaultLatePut, 0, args.peer, 0); });
  return false;
}

OXCCL_INLINE void run_put(const PutArgs& args) {
  const KernelComm& comm = args.comm;
  if (__syncthreads_or(threadIdx.x == 0 && may_write(args))) {
    const u64 first = u64(blockIdx.x * kWaves + uniform(wave_index())) * kTileBytes;
    copy_tiles(args.from, &args.to, 1, first, gridDim.x * kWaves * kTileBytes, args.bytes, u32(args.from | args.to),
               kDirect);
  } else if (__syncthreads_or(has_failed(comm))) {
    announce_failure(comm);
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  // The last block signals for all. Counting them here spares an atomic on the peer, which PCIe may not carry.
  fence_release();
  if (fetch_increment(comm.state + kStatePutBlocks) != gridDim.x - 1) return;
  fence_acquire();
  store_relaxed(comm.state + kStatePutBlocks, 0);
  u64 sent_at = signal_count(comm, comm.rank, kSent, args.peer, args.signal), sent = load_relaxed(sent_at) + 1;
  bool is_whole = !has_failed(comm);
  store_relaxed(sent_at, sent);
  fence_release();
  if (is_whole) store_relaxed(signal_count(comm, args.peer, kArrived, comm.rank, args.signal), sent);
  store_relaxed(heap_of(comm, comm.rank) + kControlPutTarget, 0);
}

// One block, with a thread for each peer.
OXCCL_INLINE void run_wait(const WaitArgs& args) {
  const KernelComm& comm = args.comm;
  u32 peer = threadIdx.x;
  bool ok = true;
  if (peer < comm.ranks && args.counts[peer]) {
    u64 awaited_at = signal_count(comm, comm.rank, kAwaited, peer, args.signal);
    u64 awaited = load_relaxed(awaited_at) + args.counts[peer];
    u64 call = args.call | u64(peer) << (kCountBits + kRootShift) | awaited % (1ull << kCountBits);
    for (Spin spin = {}; ok && load_acquire(signal_count(comm, comm.rank, kArrived, peer, args.signal)) < awaited;) {
      ok = spin.again(comm, call, peer, kMessage);
    }
    store_relaxed(awaited_at, awaited);
  }
  if (__syncthreads_or(!ok)) announce_failure(comm);
}

}  // namespace oxccl
