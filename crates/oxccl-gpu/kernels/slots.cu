// The one kernel of an allreduce on the copy engines: it reduces what they have brought, and waits for nobody.
#include "reduce_copy.h"
#include "shares.h"

using namespace oxccl;

OXCCL_KERNEL(oxccl_reduce_slots, SlotArgs) {
  __shared__ ReduceCopy work;
  const CollectiveArgs& call = args.call;
  Piece share = share_of(call);
  u32 sender = threadIdx.x;
  if (sender < call.senders) {
    work.sources[sender] =
        (sender == call.comm.rank ? call.input : args.slots + sender * args.slot_bytes) + share.offset;
  }
  if (sender == 0) {
    work.destinations[0] = call.output + share.offset;
    work.bytes = share.bytes, work.source_count = call.senders, work.destination_count = 1;
  }
  __syncthreads();
  work.run(reduction_of(call));
}
