// The kernels for small collectives whose buffers are whole and aligned units, and the one for all other shapes.
#include "ll_collective.h"

using namespace oxccl;

OXCCL_KERNEL(oxccl_concatenate_2, LlArgs) { run_ll_call<kConcatenation, 2, kWholeUnits>(args); }
OXCCL_KERNEL(oxccl_concatenate_8, LlArgs) { run_ll_call<kConcatenation, 8, kWholeUnits>(args); }
OXCCL_KERNEL(oxccl_reduce_2, LlArgs) { run_ll_call<kReduction, 2, kWholeUnits>(args); }
OXCCL_KERNEL(oxccl_reduce_8, LlArgs) { run_ll_call<kReduction, 8, kWholeUnits>(args); }
OXCCL_KERNEL(oxccl_two_shot_8, LlArgs) { run_ll_call<kTwoShot, 8, kWholeUnits>(args); }
OXCCL_KERNEL(oxccl_any_ll, LlArgs) { run_ll_call<kAnyShape, 4, kAnyUnits>(args); }
