// The kernels for small collectives with any count, at any address.
#include "packet_collective.h"

using namespace oxccl;

OXCCL_KERNEL(oxccl_ragged_concatenate_2, PacketArgs) { run_packet_call<kConcatenation, 2, kAnyUnits>(args); }
OXCCL_KERNEL(oxccl_ragged_concatenate_8, PacketArgs) { run_packet_call<kConcatenation, 8, kAnyUnits>(args); }
OXCCL_KERNEL(oxccl_ragged_reduce_2, PacketArgs) { run_packet_call<kReduction, 2, kAnyUnits>(args); }
OXCCL_KERNEL(oxccl_ragged_reduce_8, PacketArgs) { run_packet_call<kReduction, 8, kAnyUnits>(args); }
OXCCL_KERNEL(oxccl_ragged_two_shot_8, PacketArgs) { run_packet_call<kTwoShot, 8, kAnyUnits>(args); }
