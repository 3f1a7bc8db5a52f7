// Ordinary buffers pass in chunks through staging slots that stay in cache.
//
// Bytes for one rank go to a slot of that rank's. Bytes for all are written once, to a shared slot that each of them
// reads.
//
// Step k sends chunk k, reduces chunk k - 1 and delivers what the step before has left, so one signal serves all hops.
// The same signal tells a peer that the slots which it will fill next have been read.
#pragma once

#include "shares.h"
#include "step.h"

namespace oxccl {

// How many steps after it is sent a chunk is delivered.
OXCCL_INLINE u32 signals_on_way(const CollectiveArgs& args) { return 1 + (args.two_shot && args.reduces); }

// One step's dealings between this rank and one peer, which may be itself.
class StagedStep {
  const CollectiveArgs& args_;
  const Channel& channel_;
  u32 index_, distance_, rank_, peer_;

 public:
  // By the thread for `distance`, below the number of ranks.
  OXCCL_INLINE StagedStep(const CollectiveArgs& args, const Channel& channel, u32 index, u32 distance)
      : args_(args),
        channel_(channel),
        index_(index),
        distance_(distance),
        rank_(args.comm.rank),
        peer_(rank_after(args.comm, distance)) {}

  // The list of copies has no gaps, which keeps the waves evenly loaded.
  OXCCL_INLINE void describe(Step& step) const {
    u32 delivered = receives(args_, rank_) && index_ >= signals_on_way(args_) ? list_deliveries(step.copies) : 0;
    u32 sent = sends(args_, rank_) && index_ < args_.chunks ? list_sends(step.copies + delivered) : 0;
    if (is_self()) {
      step.copy_count = sent + delivered, step.longest_copy = args_.slot_bytes;
      step.reduce_copy.bytes = 0, step.reduce_copy_passage = args_.two_shot ? kIntoStaging : kOutOfStaging;
    }
    if (args_.reduces) describe_reduction(step.reduce_copy);
  }

 private:
  OXCCL_INLINE bool is_self() const { return distance_ == 0; }
  OXCCL_INLINE u32 peers() const { return args_.comm.ranks - 1; }

  // Whether all receivers want a sender's whole chunk.
  OXCCL_INLINE bool posts_input() const { return !args_.two_shot && args_.input_stride == 0 && args_.receivers > 1; }

  OXCCL_INLINE Piece chunk(u32 age) const {
    return index_ < age ? Piece{} : share_of(args_).part(index_ - age, args_.chunk_bytes);
  }

  // What `rank` takes of a chunk in the first hop.
  OXCCL_INLINE Piece piece_for(u32 rank, Piece chunk) const {
    if (args_.two_shot) return slice_of(args_, chunk, rank, args_.slot_bytes);
    return receives(args_, rank) ? chunk : Piece{};
  }

  OXCCL_INLINE u64 slot(u32 from, u32 to, bool arrived) const {
    return channel_.staging_area(to, arrived) +
           (args_.senders == 1 ? 0 : index_among_peers(from, to) * args_.slot_bytes);
  }

  // It follows the slots. With a single peer it lies at that peer, since a link carries writes better than reads.
  OXCCL_INLINE u64 shared_slot(u32 owner, bool arrived) const {
    return channel_.staging_area(peers() == 1 ? 1 - owner : owner, arrived) +
           (args_.two_shot && args_.reduces ? peers() * args_.slot_bytes : 0);
  }

  // The peer's place among the ranks other than `absent`, counted from this rank. `kMaxRanks` leaves none out.
  OXCCL_INLINE u32 position_without(u32 absent) const {
    if (absent == kMaxRanks) return distance_;
    return index_among_peers(distance_, absent + (absent < rank_ ? args_.comm.ranks : 0) - rank_);
  }

  OXCCL_INLINE u32 list_sends(Fork* copies) const {
    Piece piece = piece_for(peer_, chunk(0));
    u64 from = args_.input + peer_ * args_.input_stride + piece.offset;
    u64 kept = args_.reduces ? from : args_.output + rank_ * args_.output_stride + piece.offset;
    if (posts_input()) {
      if (is_self()) copies[0] = {from, {shared_slot(rank_, false), kept}, piece.bytes, kIntoStaging};
      return 1;
    }
    // A broadcast's slices need no reduction, so the root posts them for their owners.
    bool posts_slices = args_.two_shot && !args_.reduces;
    u32 absent = posts_slices ? args_.non_owner : args_.reduces ? rank_ : kMaxRanks;
    u64 to = posts_slices ? shared_slot(peer_, false) : is_self() ? kept : slot(rank_, peer_, false);
    Fork copy = {from, {to, posts_slices ? kept : from}, piece.bytes, to == kept ? kOutOfStaging : kIntoStaging};
    if (!args_.two_shot && args_.receivers == 1) {
      if (peer_ != absent && receives(args_, peer_)) copies[0] = copy;
      return absent != args_.first_receiver;
    }
    if (peer_ != absent) copies[position_without(absent)] = copy;
    return peers() + (absent == kMaxRanks);
  }

  OXCCL_INLINE u32 list_deliveries(Fork* copies) const {
    auto deliver = [&](u32 position, u64 from, Piece piece) {
      copies[position] = {from, {args_.output + piece.offset, from}, piece.bytes, kOutOfStaging};
    };
    if (args_.two_shot) {
      if (!args_.reduces && sends(args_, rank_)) return 0;
      u32 absent = args_.reduces ? rank_ : args_.non_owner;
      Piece slice = slice_of(args_, chunk(signals_on_way(args_)), peer_, args_.slot_bytes);
      if (peer_ != absent) deliver(position_without(absent), shared_slot(peer_, true), slice);
      return peers() + (absent == kMaxRanks);
    }
    if (args_.reduces) return 0;
    if (!is_self() && sends(args_, peer_)) {
      Piece piece = chunk(1);
      deliver(args_.senders == 1 ? 0 : distance_ - 1, arrival(),
              {piece.offset + peer_ * args_.output_stride, piece.bytes});
    }
    return args_.senders - sends(args_, rank_);
  }

  // Where the peer's last first hop lies.
  OXCCL_INLINE u64 arrival() const { return posts_input() ? shared_slot(peer_, true) : slot(peer_, rank_, true); }

  OXCCL_INLINE void describe_reduction(ReduceCopy& reduction) const {
    Piece own = piece_for(rank_, chunk(1));
    reduction.sources[peer_] = is_self() ? args_.input + rank_ * args_.input_stride + own.offset : arrival();
    if (!is_self()) return;
    u32 destinations = 0;
    if (args_.two_shot) reduction.destinations[destinations++] = shared_slot(rank_, false);
    if (receives(args_, rank_)) reduction.destinations[destinations++] = args_.output + own.offset;
    reduction.bytes = own.bytes, reduction.source_count = args_.senders, reduction.destination_count = destinations;
  }
};

}  // namespace oxccl
