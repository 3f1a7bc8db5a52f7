// The fused norm's kernels for rows at any alignment. They speak the same protocol as the others.
#include "fused_norm.h"

using namespace oxccl;

OXCCL_KERNEL(oxccl_any_norm_2, NormArgs) { run_fused<true, Rows<false>>(args); }
OXCCL_KERNEL(oxccl_any_norm_8, NormArgs) { run_fused<false, Rows<false>>(args); }
OXCCL_KERNEL(oxccl_any_local_norm, NormArgs) { run_local<Rows<false>>(args); }
