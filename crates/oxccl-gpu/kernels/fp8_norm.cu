// The fused norm's kernels that also write FP8.
#include "fused_norm.h"

using namespace oxccl;

OXCCL_KERNEL(oxccl_fp8_norm_2, NormArgs) { run_fused<true, QuantizedRows>(args); }
OXCCL_KERNEL(oxccl_fp8_norm_8, NormArgs) { run_fused<false, QuantizedRows>(args); }
OXCCL_KERNEL(oxccl_fp8_local_norm, NormArgs) { run_local<QuantizedRows>(args); }
