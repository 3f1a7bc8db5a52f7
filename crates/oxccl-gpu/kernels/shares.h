// Which bytes of a collective a block handles.
#pragma once

#include "channel.h"
#include "units.h"

namespace oxccl {

// A range within a segment.
struct Piece {
  u64 offset, bytes;

  // Part `index` when this is cut into parts of `size` bytes; empty past the end.
  OXCCL_INLINE Piece part(u64 index, u64 size) const {
    u64 start = least(index * size, bytes);
    return {offset + start, least(size, bytes - start)};
  }
};

// This block's share of every segment. The block alone answers for those bytes of the output.
OXCCL_INLINE Piece share_of(const CollectiveArgs& args) {
  return Piece{0, args.segment_bytes}.part(blockIdx.x - u32(args.first_block), args.share_bytes);
}

OXCCL_INLINE bool sends(const CollectiveArgs& args, u32 rank) { return rank - args.first_sender < args.senders; }
OXCCL_INLINE bool receives(const CollectiveArgs& args, u32 rank) { return rank - args.first_receiver < args.receivers; }

// The slice of a chunk that `rank` owns in two-shot.
OXCCL_INLINE Piece slice_of(const CollectiveArgs& args, Piece chunk, u32 rank, u64 slice_bytes) {
  return rank == args.non_owner ? Piece{} : chunk.part(index_among_peers(rank, args.non_owner), slice_bytes);
}

// Whether the senders' pieces are combined into one, and not laid side by side in the output.
OXCCL_INLINE bool combines(const CollectiveArgs& args) { return args.reduces || args.two_shot; }

// The rank `distance` places after this one. Starting there keeps ranks from all writing to the same peer at once.
OXCCL_INLINE u32 rank_after(const KernelComm& comm, u32 distance) {
  u32 rank = comm.rank + distance;
  return rank < comm.ranks ? rank : rank - comm.ranks;
}

// This rank's scalar in a scaled sum.
template <class Args>
OXCCL_INLINE u64 scale_of(const Args& args) {
  return args.scale_bytes ? load_unit(args.scale, args.scale_bytes) : args.scale;
}

OXCCL_COLD void abandon(const CollectiveArgs& args) {
  announce_failure(args.comm);
  if (!receives(args, args.comm.rank)) return;
  Piece share = share_of(args);
  for (u32 segment = 0; segment < (args.output_stride ? args.comm.ranks : 1); segment++) {
    poison(args.output + segment * args.output_stride + share.offset, share.bytes, args.data_type);
  }
}

}  // namespace oxccl
