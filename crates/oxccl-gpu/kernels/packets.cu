// The kernels for small collectives whose buffers are whole and aligned units, and the one for all other shapes.
#include "packet_collective.h"

using namespace oxccl;

OXCCL_KERNEL(oxccl_concatenate_2, PacketArgs) { run_packet_call<kConcatenation, 2, kWholeUnits>(args); }
OXCCL_KERNEL(oxccl_concatenate_8, PacketArgs) { run_packet_call<kConcatenation, 8, kWholeUnits>(args); }
OXCCL_KERNEL(oxccl_reduce_2, PacketArgs) { run_packet_call<kReduction, 2, kWholeUnits>(args); }
OXCCL_KERNEL(oxccl_reduce_8, PacketArgs) { run_packet_call<kReduction, 8, kWholeUnits>(args); }
OXCCL_KERNEL(oxccl_two_shot_8, PacketArgs) { run_packet_call<kTwoShot, 8, kWholeUnits>(args); }
OXCCL_KERNEL(oxccl_any_packets, PacketArgs) { run_packet_call<kAnyShape, 4, kAnyUnits>(args); }
