// The kernel for an allreduce with a bias. It follows an ordinary allreduce, and leaves the output of a failed one as
// it is.
#include "norm.h"
#include "units.h"

using namespace oxccl;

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
