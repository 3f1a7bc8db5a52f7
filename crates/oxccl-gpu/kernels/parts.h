// A group on one host, as parts that run by the hand-written code for single calls. So other ranks may make a group's
// only collective alone.
#pragma once

#include "backlog.h"
#include "ll_collective.h"

namespace oxccl {

template <Shape kShape, u32 kBatch>
OXCCL_INLINE void run_ll(bool may_admit) {
  LlCollective<kShape, kBatch, kJoinedCalls>(running_part.args.ll).run(may_admit && !group_comm.is_eager);
}

constexpr u32 kArgsWords = sizeof(PartArgs) / 8, kFetchedParts = 4;

// A long description leaves the parts in host memory. A block fetches only its own, and several in one trip.
__shared__ u64 fetched_args[kFetchedParts * kArgsWords];

// By the whole block.
OXCCL_INLINE void read_part(const GroupArgs& args, u32 index) {
  auto read = [&](u32 offset) {
    if (!args.spilled) return *group_at<u64>(offset);
    return offset < sizeof(args.words) ? as_plain_pointer(args.words)[offset / 8] : load<u64>(args.spilled + offset);
  };
  const u32* starts = group_at<u32>(group().task_starts) + blockIdx.x;
  const PartEntry *entries = group_at<PartEntry>(group().tasks) + index, entry = entries[0];
  u64* words = reinterpret_cast<u64*>(&running_part);
  if (u32 turn = (index - starts[0]) % kFetchedParts) {
    if (threadIdx.x < kArgsWords) words[threadIdx.x] = fetched_args[turn * kArgsWords + threadIdx.x];
  } else {
    OXCCL_ROLLED for (u32 i = threadIdx.x; i < least(starts[1] - index, kFetchedParts) * kArgsWords; i += kThreads) {
      (i < kArgsWords ? words : fetched_args)[i] = read(entries[i / kArgsWords].args + 8 * (i % kArgsWords));
    }
  }
  OXCCL_ROLLED for (u32 i = index_from_last(); i < entry.call_count * sizeof(JoinedCall) / 8; i += kThreads) {
    words[kArgsWords + i] = read(entry.calls + 8 * i);
  }
  if (threadIdx.x == kThreads - 1) running_part.call_count = entry.call_count;
  __syncthreads();
}

OXCCL_INLINE bool is_own_part(u32 index) { return uniform(index < group_at<u32>(group().task_starts)[blockIdx.x + 1]); }

// A whole kernel. `run_part` is told whether its part is the block's last.
template <void run_part(bool)>
OXCCL_INLINE void run_parts(const GroupArgs& args) {
  open_group(args);
  u32 index = group_at<u32>(group().task_starts)[least<u32>(blockIdx.x, group().collective_blocks)];
  bool has_part = has_collectives() && is_own_part(index);
  has_part ? read_part(args, index) : __syncthreads();
  start_group(args.comm);
  while (has_part) {
    has_part = is_own_part(++index);
    reconverge();
    run_part(!has_part);
    count_calls(!has_part);
    if (!has_part) break;
    __syncthreads();
    read_part(args, index);
  }
  finish_group(args, !has_collectives() || !has_backlog() || !__syncthreads_or(!may_start(group_comm)));
}

}  // namespace oxccl
