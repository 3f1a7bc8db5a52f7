// Large collectives: zero-copy if every rank's header offers it, and staged if not.
#pragma once

#include "staged.h"
#include "zero_copy.h"

namespace oxccl {

// Blocks that start together would all write and then all read, and PCIe would carry data one way at a time. So each
// starts when those before it may have written their first chunks. On a slower link, it starts early and queues.
OXCCL_INLINE void await_turn_on_link(const CollectiveArgs& args) {
  constexpr u32 kBytesInNanosecond = 30;
  const u32 bytes_before = u32(least(args.share_bytes, args.chunk_bytes)) * (blockIdx.x - u32(args.first_block));
  for (u64 start = clock_nanoseconds(); clock_nanoseconds() - start < bytes_before / kBytesInNanosecond;) relax();
}

// Without `may_admit`, the block has more to wait for, so the next kernel must not start early. `kIsAlone` is
// false for a part of a group; otherwise this starts the block. `kSummed` is that of a reduce-copy.
template <bool kIsAlone, u32 kSummed = 0>
OXCCL_INLINE void run_bulk_collective(const CollectiveArgs& args, bool may_admit) {
  __shared__ Step step;
  const KernelComm& comm = args.comm;
  u32 distance = index_from_last();
  bool describes = distance < comm.ranks;
  Offer own = {args.can_share != 0, args.input_views, args.input_offset, args.output_views, args.output_offset};
  if (args.can_share == kSharesOnceMapped) {
    u64 views = threadIdx.x == 0 ? own.input_views : threadIdx.x == 1 ? own.output_views : 0;
    own.can_share = !__syncthreads_or(views && !own_view(comm, views));
  }
  offer_buffers(comm, own);
  // Those trips to memory have overlapped the end of the previous kernel.
  if (kIsAlone) start_block(comm);
  Channel channel(comm, args.fingerprint);
  bool ok = channel.open();
  channel.send_headers<kHeaderFields>(ok, scale_of(args));

  // A rank that needs staging knows the outcome already, and sends its first chunk before it reads the headers.
  bool zero_copy = own.can_share;
  auto give_up = [&](bool has_sent_last) {
    if (own.can_share) channel.withdraw_buffers(zero_copy, has_sent_last);
    abandon(args);
  };
  if (zero_copy) {
    ok = ok && channel.receive_headers<kHeaderFields>();
    fence_acquire();
    ok = !__syncthreads_or(!ok);
    if (!ok) return give_up(false);
    zero_copy = !__syncthreads_or(describes && headers[distance][kInputAddress] == kNeedsStaging);
  }

  if (comm.is_in_host_memory && describes) await_turn_on_link(args);
  u32 last = zero_copy ? 0 : args.chunks - 1 + signals_on_way(args);
  for (u32 index = 0;; index++) {
    if (describes && zero_copy) describe_zero_copy(args, distance, step);
    if (describes && !zero_copy) StagedStep(args, channel, index, distance).describe(step);
    if (index == 1 && !own.can_share) ok = channel.receive_headers<kHeaderFields>();
    ok = ok && (index == 0 || channel.await_signals());
    if (__syncthreads_or(!ok)) return give_up(false);
    // Every counterpart is resident by now, so a kernel that starts early cannot keep one out. Its blocks spread evenly
    // only if it starts while all of these are running, or as all of them end.
    if (may_admit && zero_copy) admit_next_kernel();
    step.run<kSummed>(args);
    __syncthreads();
    if (index == last) break;
    channel.signal();
  }

  if (may_admit) admit_next_kernel();
  if (zero_copy && __syncthreads_or(!(channel.signal_unless_failed() && channel.await_signals()))) return give_up(true);
  channel.close();
}

}  // namespace oxccl
