// The kernels for small collectives.
#include "packet_collective.h"

using namespace oxccl;

template <Shape kShape, u32 kBatch>
OXCCL_INLINE void run(const PacketArgs& args) {
  start_block(args.call.team);
  PacketCollective<kShape, kBatch>(args).run(!args.call.team.is_eager);
  count_finished_block(args.call.team);
}

OXCCL_KERNEL(oxccl_concatenate_2, PacketArgs) { run<kConcatenation, 2>(args); }
OXCCL_KERNEL(oxccl_concatenate_8, PacketArgs) { run<kConcatenation, 8>(args); }
OXCCL_KERNEL(oxccl_reduce_2, PacketArgs) { run<kReduction, 2>(args); }
OXCCL_KERNEL(oxccl_reduce_8, PacketArgs) { run<kReduction, 8>(args); }
OXCCL_KERNEL(oxccl_two_shot_8, PacketArgs) { run<kTwoShot, 8>(args); }
OXCCL_KERNEL(oxccl_any_packets, PacketArgs) { run<kAnyShape, 4>(args); }
