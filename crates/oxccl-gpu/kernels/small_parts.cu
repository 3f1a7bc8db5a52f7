// The kernels for groups of small parts in the common shapes, with no sends or receives. As a part of the kernel for
// any parts, this code would more than double the time that it takes to compile.
constexpr bool kMayTransfer = false, kMaySpanHosts = false;
#include "parts.h"

using namespace oxccl;

template <u32 kBatch>
OXCCL_INLINE void run_small_part(bool is_last) {
  if constexpr (kBatch > 2) {
    if (running_part.args.shape == kTwoShot) return run_ll<kTwoShot, kBatch>(is_last);
  }
  if (running_part.args.shape == kReduction) return run_ll<kReduction, kBatch>(is_last);
  run_ll<kConcatenation, kBatch>(is_last);
}

OXCCL_KERNEL(oxccl_small_parts_2, GroupArgs) { run_parts<run_small_part<2>>(args); }
OXCCL_KERNEL(oxccl_small_parts_8, GroupArgs) { run_parts<run_small_part<8>>(args); }
