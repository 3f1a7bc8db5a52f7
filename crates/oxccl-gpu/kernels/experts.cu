// The kernels that take tokens to their experts and back. A launch has the sending half, the receiving half, or both.
#include "combine.h"
#include "dispatch.h"

using namespace oxccl;

OXCCL_KERNEL(oxccl_dispatch, ExpertArgs) {
  start_block(args.comm);
  Dispatch(args).run();
  count_finished_block(args.comm);
}

OXCCL_KERNEL(oxccl_combine, ExpertArgs) {
  start_block(args.comm);
  Combine(args).run();
  count_finished_block(args.comm);
}
