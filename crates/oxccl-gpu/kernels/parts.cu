// A group on one host, as parts that run by the hand-written code for single calls. So other ranks may make a group's
// only collective alone.
constexpr bool kMaySpanHosts = false;
#include "backlog.h"
#include "bulk_collective.h"
#include "packet_collective.h"

using namespace oxccl;

template <Shape kShape, u32 kBatch>
OXCCL_INLINE void run_packets(bool may_admit) {
  PacketCollective<kShape, kBatch, true>(running_part.args.packets).run(may_admit);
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

// The hand-written code serves no transfers, so it is entered only once all ranks are known to be there. If that wait
// fails, so does the code, which then poisons its output.
OXCCL_COLD void serve_until_all_have_come() {
  Channel channel(group_team, group().fingerprint);
  bool ok = channel.open();
  channel.send_headers<kFingerprint + 1>({group().fingerprint}, ok);
  if (!__syncthreads_or(!ok)) serve_until_come(channel, kArrival);
}

OXCCL_INLINE void run_part(bool is_last) {
  if (backlog) serve_until_all_have_come();
  bool may_admit = is_last && !backlog && !group_team.counts_blocks;
  bool is_pair = group_team.ranks == 2;
  switch (running_part.args.shape) {
    case kConcatenation:
      return is_pair ? run_packets<kConcatenation, 2>(may_admit) : run_packets<kConcatenation, 8>(may_admit);
    case kReduction:
      return is_pair ? run_packets<kReduction, 2>(may_admit) : run_packets<kReduction, 8>(may_admit);
    case kTwoShot:
      return run_packets<kTwoShot, 8>(may_admit);
    case kAnyShape:
      return run_packets<kAnyShape, 4>(false);
    default:
      run_bulk_collective(running_part.args.packets.call, is_last && !backlog);
  }
}

OXCCL_INLINE bool is_own_part(u32 index) { return index < group_at<u32>(group().task_starts)[blockIdx.x + 1]; }

// The first has been read already. False if the block has transfers left and the communicator has failed.
OXCCL_INLINE bool run_parts(const GroupArgs& args, u32 index) {
  while (is_own_part(index)) {
    index++;
    run_part(!is_own_part(index));
    count_calls(!is_own_part(index));
    if (!is_own_part(index)) break;
    __syncthreads();
    read_part(args, index);
  }
  return !backlog || !__syncthreads_or(has_failed(group_team));
}

OXCCL_KERNEL(oxccl_parts, GroupArgs) {
  open_group(args);
  u32 first = group_at<u32>(group().task_starts)[least<u32>(blockIdx.x, group().collective_blocks)];
  if (has_collectives() && is_own_part(first)) {
    read_part(args, first);
  } else {
    __syncthreads();
  }
  start_group();
  finish_group(args, !has_collectives() || run_parts(args, first));
}
