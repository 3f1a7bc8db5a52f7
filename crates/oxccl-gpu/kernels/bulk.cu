// The kernels for large collectives: for plain sums over a few ranks, and for all else on elements of one size. Each is
// a program of its own, since the time to compile one grows with the square of its length.
#include "bulk_collective.h"

#ifndef OXCCL_SUMMED
#define OXCCL_SUMMED 0
#endif

using namespace oxccl;

OXCCL_KERNEL(OXCCL_NAME, CollectiveArgs) {
  run_bulk_collective<true, OXCCL_SUMMED>(args, true);
  count_finished_block(args.comm);
}
