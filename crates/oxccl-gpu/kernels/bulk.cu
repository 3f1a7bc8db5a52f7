// The kernel for large collectives.
#include "bulk_collective.h"

using namespace oxccl;

OXCCL_KERNEL(oxccl_bulk, CollectiveArgs) {
  run_bulk_collective<true>(args, true);
  count_finished_block(args.comm);
}
