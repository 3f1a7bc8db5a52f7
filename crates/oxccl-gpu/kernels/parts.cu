// The kernel for any parts, beside sends and receives.
constexpr bool kMayTransfer = true, kMaySpanHosts = false;
#include "bulk_collective.h"
#include "parts.h"

using namespace oxccl;

// The hand-written code serves no transfers, so it is entered only once all ranks are known to be there. If that wait
// fails, so does the code, which then poisons its output.
OXCCL_COLD void serve_until_all_have_come() {
  Channel channel(group_comm, group().fingerprint);
  bool ok = channel.open();
  channel.send_headers<kFingerprint + 1>(ok);
  if (!__syncthreads_or(!ok)) serve_until_come(channel, kArrival);
}

OXCCL_INLINE void run_any_part(bool is_last) {
  if (backlog) serve_until_all_have_come();
  if (running_part.args.shape <= kAnyShape) return run_ll<kAnyShape, 4>(false);
  run_bulk_collective<false>(running_part.args.ll.call, is_last && !backlog);
}

OXCCL_KERNEL(oxccl_parts, GroupArgs) { run_parts<run_any_part>(args); }
