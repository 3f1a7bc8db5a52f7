// The kernels of the fused allreduce, residual add and RMSNorm. Each has a twin for rows at any alignment, which
// speaks the same protocol.
#include "fused_norm.h"

using namespace oxccl;

template <bool kIsPair, bool kIsAligned>
OXCCL_INLINE void run_fused(const NormArgs& args) {
  start_block(args.team);
  FusedNorm<kIsPair, Rows<kIsAligned>>(args).run();
  count_finished_block(args.team);
}

// Follows an ordinary allreduce, whose result is its input. It waits for nobody, so it may fill the GPU. The NaN of a
// failed allreduce carries over into both outputs.
template <bool kIsAligned>
OXCCL_INLINE void run_local(const NormArgs& args) {
  start_block(args.team);
  for (u64 row = u64(blockIdx.x) * args.row_bytes; row < args.bytes; row += u64(gridDim.x) * args.row_bytes) {
    normalize_token<Rows<kIsAligned>>(args, row, true, [&](u32 at, LanePacks& sums) {
      sums = Rows<kIsAligned>::read_lane(args, args.input + row, at);
      return true;
    });
  }
  count_finished_block(args.team);
}

OXCCL_KERNEL(oxccl_norm_2, NormArgs) { run_fused<true, true>(args); }
OXCCL_KERNEL(oxccl_norm_8, NormArgs) { run_fused<false, true>(args); }
OXCCL_KERNEL(oxccl_local_norm, NormArgs) { run_local<true>(args); }
OXCCL_KERNEL(oxccl_any_norm_2, NormArgs) { run_fused<true, false>(args); }
OXCCL_KERNEL(oxccl_any_norm_8, NormArgs) { run_fused<false, false>(args); }
OXCCL_KERNEL(oxccl_any_local_norm, NormArgs) { run_local<false>(args); }
