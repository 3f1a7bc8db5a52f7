// The kernel of `Bursts` in mod.rs.
#define OXCCL_THREADS 64
#include <nccl_device.h>

struct Args {
  ncclDevComm comm;
  ncclWindow_t window;
  uint64_t bytes, rounds;
};

// The window has the source, and then a place for each context and sender. In each round, every context puts to every
// rank with a signal.
OXCCL_KERNEL(bursts, Args) {
  const ncclDevComm& comm = args.comm;
  const ncclTeam world = ncclTeamWorld(comm);
  const ncclCoopCta block;
  for (uint32_t context = 0; context < comm.ginContextCount; ++context) {
    const ncclGin gin(comm, context);
    const uint64_t place = (1 + context * comm.nRanks + comm.rank) * args.bytes, puts = args.rounds * comm.nRanks;
    for (uint64_t put = threadIdx.x; put < puts; put += blockDim.x) {
      gin.put(world, put % comm.nRanks, args.window, place, args.window, 0, args.bytes, ncclGin_WeakSignalInc{0});
    }
    for (int peer = 0; peer < comm.nRanks; ++peer) {
      ncclGinRequest_t request;
      gin.flushAsync(world, peer, &request, block);
      gin.wait(request, block);
    }
    // The source is free now, so nobody may see this.
    if (context + 1 == comm.ginContextCount) *static_cast<char*>(ncclGetLocalPointer(args.window, args.bytes - 1)) = 0;
  }
  for (uint32_t context = 0; context < comm.ginContextCount; ++context) {
    ncclGin(comm, context).waitSignal(block, 0, args.rounds * comm.nRanks);
  }
}
