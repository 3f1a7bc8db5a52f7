// The part of a group that a block is running by the hand-written code, and the calls that it joins end to end.
#pragma once

#include "shares.h"

namespace oxccl {

struct RunningPart {
  PartArgs args;
  // Those that have bytes in this block's share.
  JoinedCall calls[kMostJoinedCalls];
  u32 call_count;
};

__shared__ RunningPart running_part;

// The call that has byte `offset` of the part's segment, or the padding before the next.
OXCCL_INLINE u32 joined_call_at(u32 offset) {
  u32 index = 0;
  OXCCL_ROLLED for (u32 count = running_part.call_count; count > 1; count -= count / 2) {
    if (running_part.calls[index + count / 2].start <= offset) index += count / 2;
  }
  return index;
}

// As `abandon`.
OXCCL_COLD void abandon_joined() {
  const CollectiveArgs& args = running_part.args.ll.call;
  announce_failure(args.comm);
  Piece share = share_of(args);
  u32 segments = !receives(args, args.comm.rank) ? 0 : args.output_stride ? args.comm.ranks : 1;
  for (u32 index = 0; index < running_part.call_count; index++) {
    const JoinedCall& call = running_part.calls[index];
    u64 from = share.offset > call.start ? share.offset - call.start : 0;
    u64 to = least<u64>(share.offset + share.bytes, call.start + call.bytes);
    for (u32 segment = 0; call.start + from < to && segment < segments; segment++) {
      poison(call.output + u64(segment) * call.bytes + from, to - call.start - from, args.data_type);
    }
  }
}

}  // namespace oxccl
