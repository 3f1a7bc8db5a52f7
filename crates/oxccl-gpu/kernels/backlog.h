// A group's sends and receives beside its collectives. Whenever a collective must wait for a rank that may not have
// reached it, the block serves the transfers, since that rank may be waiting for one of them.
//
// The file that includes this one defines `kMayTransfer` and `kMaySpanHosts`.
#pragma once

#include "remote_transfers.h"

namespace oxccl {

// Which of the block's transfers are unfinished: those within the host, and those between hosts.
enum Backlog : u32 { kLocal = 1, kRemote = 2, kUnopened = 4 };
__shared__ u32 backlog;

OXCCL_INLINE bool has_backlog() { return kMayTransfer && backlog; }

// By the whole block: one step of all transfers. False if the block has failed. `is_new_wait` says that the block has
// got further with a collective since the last step.
OXCCL_COLD bool serve_transfers(bool is_new_wait) {
  const TransferList& local = group().local;
  u32 before = backlog;
  bool ok = true, has_local = false, has_remote = false;
  if (before & kLocal) {
    if (before & kUnopened) {
      open_queues(group_comm, group_at<u32>(local.starts), local.queues, group_at<Transfer>(local.transfers));
    } else if (is_new_wait) {
      restart_waits(local.queues);
    }
    const Matching matching = group().collective_blocks ? kWithCollective : kWithoutCollective;
    if (!step_transfers(group_comm, local.queues, matching, ok) || __syncthreads_or(!ok)) return false;
    has_local = __syncthreads_or(has_work(local.queues));
  }
  if constexpr (kMaySpanHosts) {
    if (before & kRemote && !step_remote_transfers(before & kUnopened, has_remote)) return false;
  }
  if (threadIdx.x == 0) backlog = (has_local ? kLocal : 0) | (has_remote ? kRemote : 0);
  __syncthreads();
  return true;
}

// By the whole block: serves transfers until none are left, or `look` says of every thread that it need not wait.
// `look` also paces its thread's wait, and clears its second argument if that fails.
template <class Look>
OXCCL_INLINE bool serve_until(Look look) {
  bool is_new_wait = true;
  for (Spin spin = {}; backlog; is_new_wait = false) {
    bool ok = true, must_wait = !look(spin, ok);
    if (__syncthreads_or(!ok)) return false;
    if (!__syncthreads_or(must_wait)) break;
    if (!uniform(serve_transfers(is_new_wait))) return false;
  }
  return true;
}

// For the host's headers, or for its last signals.
OXCCL_INLINE bool serve_until_come(const Channel& channel, Awaited awaited) {
  return serve_until([&](Spin& spin, bool& ok) {
    u32 peer;
    if (awaited == kArrival ? channel.has_header_come(peer) : channel.has_signal_come(peer)) return true;
    ok = spin.again(group_comm, group().fingerprint, peer, awaited);
    return false;
  });
}

OXCCL_COLD void poison_transfers() {
  const TransferList &local = group().local, &remote = group().remote;
  u32 local_count = local.queues ? group_at<u32>(local.starts)[local.queues] : 0;
  abandon(group_comm, group_at<Transfer>(local.transfers), local_count);
  for (u32 index = 0; remote.queues && index < group_at<u32>(remote.starts)[remote.queues]; index++) {
    const Transfer& transfer = group_at<Transfer>(remote.transfers)[index];
    Piece share = RemoteQueue::share_of(transfer.call);
    if (!is_send(transfer.call)) poison(transfer.address + share.offset, share.bytes, data_type_of(transfer.call));
  }
}

// By the whole block, ahead of the wait for the previous kernel. A barrier must follow before `backlog` is read.
OXCCL_INLINE void open_group(const GroupArgs& args) {
  read_group(args);
  if (!kMayTransfer || threadIdx.x != 0) return;
  const Group& all = group();
  backlog = (all.local.queues ? kLocal : 0) | (all.remote.queues && blockIdx.x < all.port.stripes ? kRemote : 0);
  if (backlog) backlog |= kUnopened;
}

// After each of the block's collectives. Throughout the group, a call has the number of its first.
OXCCL_INLINE void count_calls(bool is_last) {
  u64 change = (is_last ? group().calls : 0) - 1ull;
  if (blockIdx.x == 0 && threadIdx.x == 0 && change) add_relaxed(group_comm.state + kStateUncountedCalls, change);
}

OXCCL_INLINE bool uses_port() { return kMaySpanHosts && blockIdx.x < group().port.channels; }

// By the whole block. A barrier must follow before the port channel is used.
OXCCL_INLINE void start_group(const KernelComm& comm) {
  start_block(comm);
  if (threadIdx.x == kWave && uses_port()) port_channel.open();
}

OXCCL_INLINE bool has_collectives() { return blockIdx.x < group().collective_blocks; }

// The rest of a kernel. `ok` is false if the block's collectives have failed, or have found an earlier failure.
OXCCL_INLINE void finish_group(const GroupArgs& args, bool ok) {
  if constexpr (kMayTransfer) {
    if (!has_collectives()) ok = !__syncthreads_or(!ok || !may_start(group_comm));
    while (ok && backlog) ok = uniform(serve_transfers(false));
    if (ok && uses_port()) ok = !__syncthreads_or(threadIdx.x == 0 && !port_channel.close());
    if (!ok) poison_transfers();
  }

  // The last block tells the host that it may stop watching the queues, and use the description's memory again.
  if (args.number) {
    __syncthreads();
    u64 finished = args.comm.state + kStateGroupBlocks;
    if (threadIdx.x == 0 && (gridDim.x == 1 || fetch_increment(finished) == gridDim.x - 1)) {
      store_relaxed(finished, 0);
      store_relaxed(args.comm.device_status + kStatusFinishedGroup, args.number);
    }
  }
  count_finished_block(args.comm);
}

}  // namespace oxccl
