// With all buffers in windows or registered, a collective is one step between the headers and a closing signal.
//
// Reductions read their peers' inputs, and everything else writes its peers' outputs.
#pragma once

#include "shares.h"
#include "step.h"

namespace oxccl {

// By the thread for `distance`, below the number of ranks.
OXCCL_INLINE void describe_zero_copy(const CollectiveArgs& args, u32 distance, Step& step) {
  u32 rank = args.comm.rank, peer = rank_after(args.comm, distance);
  bool is_self = distance == 0;
  u64 input = is_self ? args.input : headers[peer][kInputAddress];
  u64 output = is_self ? args.output : headers[peer][kOutputAddress];
  u32 receiver_index = args.receivers > 1 ? distance : 0;
  Piece piece = share_of(args);
  ReduceCopy& middle = step.reduce_copy;
  u32 sources = 1, destinations = args.receivers, copies = 0;

  if (args.slice_bytes) {
    piece = slice_of(args, piece, rank, args.slice_bytes);
    sources = args.senders;
    if (sends(args, peer)) middle.sources[peer - args.first_sender] = input + piece.offset;
    if (receives(args, peer)) middle.destinations[receiver_index] = output + piece.offset;
  } else if (args.reduces) {
    sources = args.senders, destinations = 1;
    middle.sources[peer] = input + rank * args.input_stride + piece.offset;
    if (is_self) middle.destinations[0] = output + piece.offset;
  } else {
    u64 from = args.input + peer * args.input_stride + piece.offset;
    u64 to = output + rank * args.output_stride + piece.offset;
    if (args.input_stride) {
      step.copies[distance] = {from, {to, from}, piece.bytes, kDirect};
      copies = sends(args, rank) ? args.receivers : 0;
      piece.bytes = 0;
    } else {
      if (is_self) middle.sources[0] = from;
      if (receives(args, peer)) middle.destinations[receiver_index] = to;
    }
  }
  if (is_self) {
    middle.bytes = piece.bytes, middle.source_count = sources, middle.destination_count = destinations;
    step.copy_count = copies, step.longest_copy = share_of(args).bytes, step.reduce_copy_passage = kDirect;
  }
}

}  // namespace oxccl
