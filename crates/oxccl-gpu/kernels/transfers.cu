// The kernels that go from one rank to another.
#include "multicast.h"
#include "one_sided.h"
#include "transfers.h"

using namespace oxccl;

template <class Args>
OXCCL_INLINE void run(const Args& args) {
  start_block(args.group.comm);
  run_transfers(args.group, args.starts, args.transfers);
  count_finished_block(args.group.comm);
}

// A launch takes longer the larger its argument, hence two sizes.
OXCCL_KERNEL(oxccl_few_transfers, FewTransfers) { run(args); }
OXCCL_KERNEL(oxccl_many_transfers, ManyTransfers) { run(args); }

OXCCL_KERNEL(oxccl_put, PutArgs) {
  start_block(args.comm);
  run_put(args);
  count_finished_block(args.comm);
}

OXCCL_KERNEL(oxccl_wait, WaitArgs) {
  start_block(args.comm);
  run_wait(args);
  count_finished_block(args.comm);
}

// Leaves this rank's mark in its peers' heaps, for the check of each link at set-up. A multicast mark is a pack in the
// first staging area, and the sum of all copies of it goes behind those of all ranks.
OXCCL_KERNEL(oxccl_probe, ProbeArgs) {
  const KernelComm& comm = args.comm;
  if (!args.multicast && threadIdx.x < comm.ranks && args.peers[threadIdx.x / 64] >> threadIdx.x % 64 & 1)
    store_release(heap_of(comm, threadIdx.x) + kControlMarks + 8 * comm.rank, comm.rank + 1);
  if (!kHasMulticast || !args.multicast || threadIdx.x != 0) return;
  u64 mark = kControlBytes + comm.staging_offset + 16 * comm.rank;
  if (args.sums) {
    store(heap_of(comm, comm.rank) + mark + 16 * comm.ranks, sum_of_copies(kTypeF32, args.multicast + mark));
  } else {
    u64 pair = bit_cast<u32>(float(comm.rank + 1)) * 0x100000001ull;
    store_to_copies(args.multicast + mark, {pair, pair});
  }
}
