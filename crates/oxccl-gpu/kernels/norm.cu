// The kernels of the fused allreduce, residual add and RMSNorm. Each has a twin for rows at any alignment, which
// speaks the same protocol, and one that also writes FP8. The last kernel is for an allreduce with a bias.
#include "fused_norm.h"

using namespace oxccl;

template <bool kIsPair, class Access>
OXCCL_INLINE void run_fused(const NormArgs& args) {
  start_block(args.comm);
  FusedNorm<kIsPair, Access>(args).run();
  count_finished_block(args.comm);
}

// Follows an ordinary allreduce, whose result is its input. It waits for nobody, so it may fill the GPU. The NaN of a
// failed allreduce carries over into both outputs.
template <class Access>
OXCCL_INLINE void run_local(const NormArgs& args) {
  start_block(args.comm);
  for (u64 row = u64(blockIdx.x) * args.row_bytes; row < args.bytes; row += u64(gridDim.x) * args.row_bytes) {
    normalize_token<Access>(args, row, true, [&](u32 at, LanePacks& sums) {
      sums = Access::read_lane(args, args.input + row, at);
      return true;
    });
  }
  count_finished_block(args.comm);
}

OXCCL_KERNEL(oxccl_norm_2, NormArgs) { run_fused<true, Rows<true>>(args); }
OXCCL_KERNEL(oxccl_norm_8, NormArgs) { run_fused<false, Rows<true>>(args); }
OXCCL_KERNEL(oxccl_local_norm, NormArgs) { run_local<Rows<true>>(args); }
OXCCL_KERNEL(oxccl_any_norm_2, NormArgs) { run_fused<true, Rows<false>>(args); }
OXCCL_KERNEL(oxccl_any_norm_8, NormArgs) { run_fused<false, Rows<false>>(args); }
OXCCL_KERNEL(oxccl_any_local_norm, NormArgs) { run_local<Rows<false>>(args); }
OXCCL_KERNEL(oxccl_fp8_norm_2, NormArgs) { run_fused<true, QuantizedRows>(args); }
OXCCL_KERNEL(oxccl_fp8_norm_8, NormArgs) { run_fused<false, QuantizedRows>(args); }
OXCCL_KERNEL(oxccl_fp8_local_norm, NormArgs) { run_local<QuantizedRows>(args); }

// Follows an ordinary allreduce, and leaves the output of a failed one as it is.
OXCCL_KERNEL(oxccl_fold_bias, BiasArgs) {
  start_block(args.comm);
  const u64 end = load_relaxed(args.comm.state + kStateGaveUp) ? 0 : args.bytes, stride = u64(gridDim.x) * kThreads;
  const u64 first = u64(blockIdx.x) * kThreads + threadIdx.x;
  const Reduction reduction = reduction_of_node(args.data_type, args.op, 2, 1, true);
  const u64 packs = reduction.plain_sum_factor != 0 && (args.output | args.bias) % 16 == 0 ? end / 16 : 0;
  OXCCL_ROLLED for (u64 at = 16 * first; at < 16 * packs; at += 16 * stride) {
    const Pack result = load<Pack>(args.output + at), bias = load<Pack>(args.bias + at);
    with_plain_format(args, [&](auto format) {
      Widened<decltype(format)> sum(result), term(bias);
      OXCCL_UNROLL for (u32 e = 0; e < sum.kCount; e++) sum.of[e] += term.of[e];
      store(args.output + at, sum.rounded());
    });
  }
  OXCCL_ROLLED for (u64 at = 16 * packs + 8 * first; at < end; at += 8 * stride) {
    const u32 left = least<u64>(end - at, 8);
    const Units units = {{load_unit(args.output + at, left), load_unit(args.bias + at, left)}};
    store_unit(args.output + at, left, fold_batch(reduction.arithmetic, units, 0, 2, Fold{}).result());
  }
  count_finished_block(args.comm);
}
