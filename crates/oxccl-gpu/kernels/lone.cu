// A group on one host that has a single collective beside its transfers. Other ranks may make that collective alone, so
// it runs by the same hand-written code as there.
constexpr bool kMaySpanHosts = false;
#include "backlog.h"
#include "bulk_collective.h"
#include "packet_collective.h"

using namespace oxccl;

OXCCL_COLD void run_packets(const PacketArgs& args) { PacketCollective<kAnyShape, 4>(args).run(); }
OXCCL_COLD void run_bulk(const CollectiveArgs& args) { run_bulk_collective<false>(args); }

// The hand-written code is entered once all ranks are known to be there, and poisons its own output if the communicator
// has failed.
OXCCL_INLINE bool run_lone_collective() {
  const PacketArgs& args = *group_at<PacketArgs>(group().lone);
  Channel channel(group_team, args.call.fingerprint);
  bool ok = channel.open();
  channel.send_headers<kFingerprint + 1>({args.call.fingerprint}, ok);
  if (__syncthreads_or(!ok) || !serve_until_come(channel, kArrival)) return abandon(args.call), false;
  group().lone_is_packets ? run_packets(args) : run_bulk(args.call);
  return !__syncthreads_or(has_failed(group_team));
}

OXCCL_KERNEL(oxccl_lone, GroupArgs) {
  run_group(args, [] { return run_lone_collective(); });
}
