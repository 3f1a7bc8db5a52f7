// The kernels of the fused allreduce, residual add and RMSNorm, for rows of whole and aligned packs.
#include "fused_norm.h"

using namespace oxccl;

OXCCL_KERNEL(oxccl_norm_2, NormArgs) { run_fused<true, Rows<true>>(args); }
OXCCL_KERNEL(oxccl_norm_8, NormArgs) { run_fused<false, Rows<true>>(args); }
OXCCL_KERNEL(oxccl_local_norm, NormArgs) { run_local<Rows<true>>(args); }
