// The kernels for small collectives with any count, at any address, and under any operator but a scaled sum.
#include "ll_collective.h"

using namespace oxccl;

OXCCL_KERNEL(oxccl_ragged_concatenate_2, LlArgs) { run_ll_call<kConcatenation, 2, kAnyUnits>(args); }
OXCCL_KERNEL(oxccl_ragged_concatenate_8, LlArgs) { run_ll_call<kConcatenation, 8, kAnyUnits>(args); }
OXCCL_KERNEL(oxccl_ragged_reduce_2, LlArgs) { run_ll_call<kReduction, 2, kAnyUnits>(args); }
OXCCL_KERNEL(oxccl_ragged_reduce_8, LlArgs) { run_ll_call<kReduction, 8, kAnyUnits>(args); }
OXCCL_KERNEL(oxccl_ragged_two_shot_8, LlArgs) { run_ll_call<kTwoShot, 8, kAnyUnits>(args); }
