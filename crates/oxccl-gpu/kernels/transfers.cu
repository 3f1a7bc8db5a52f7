// The kernels that go from one rank to another.
#include "one_sided.h"
#include "transfers.h"

using namespace oxccl;

template <class Args>
OXCCL_INLINE void run(const Args& args) {
  start_block(args.group.team);
  run_transfers(args.group, args.starts, args.transfers);
  count_finished_block(args.group.team);
}

// A launch takes longer the larger its argument, hence two sizes.
OXCCL_KERNEL(oxccl_few_transfers, FewTransfers) { run(args); }
OXCCL_KERNEL(oxccl_many_transfers, ManyTransfers) { run(args); }

OXCCL_KERNEL(oxccl_put, PutArgs) {
  start_block(args.team);
  run_put(args);
  count_finished_block(args.team);
}

OXCCL_KERNEL(oxccl_wait, WaitArgs) {
  start_block(args.team);
  run_wait(args);
  count_finished_block(args.team);
}

// Leaves this rank's mark in every heap, for the check of each link at set-up.
OXCCL_KERNEL(oxccl_probe, Team) {
  if (threadIdx.x < args.ranks)
    store_release(heap_of(args, threadIdx.x) + kControlMarks + 8 * args.rank, args.rank + 1);
}
