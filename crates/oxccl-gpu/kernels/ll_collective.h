// Small collectives, one-shot or two-shot, in LL. A block's whole share fits in its slots, and one thread takes a
// unit through every hop, so calls in place need no barrier.
//
// These calls last a few round trips to memory, and a few hundred instructions cost as much as one. Hence 32-bit
// offsets, a slot for every rank, routes worked out by the host, and a kernel for each common shape.
#pragma once

#include "accumulator.h"
#include "joined.h"

namespace oxccl {

// All but kAnyShape promise at most one batch of ranks, and no scaled sum.
enum Shape { kConcatenation, kReduction, kTwoShot, kAnyShape };

// The buffers are one call's, in whole and aligned units or not, or else those of the running part's calls.
// kWholeUnits also promises a copy or a plain sum.
enum Buffers { kWholeUnits, kAnyUnits, kJoinedCalls };

// A thread deals with `kBatch` ranks at once.
template <Shape kShape, u32 kBatch, Buffers kBuffers>
class LlCollective {
  static constexpr bool kIsJoined = kBuffers == kJoinedCalls;
  static constexpr bool kIsGeneral = kShape == kAnyShape;
  // A batch of one peer would leave a thread waiting for each unit in turn, so a pair's threads take several at once.
  static constexpr bool kIsPair = kBatch == 2;
  static constexpr u32 kPairUnits = kIsJoined ? 4 : 2;

  const LlArgs& route_;
  const CollectiveArgs& args_;
  const KernelComm& comm_;
  Channel channel_;
  // The block's share.
  u32 begin_, bytes_;
  bool ok_ = true;
  // The joined call that this thread was in last.
  mutable u32 call_ = 0;

 public:
  explicit OXCCL_INLINE LlCollective(const LlArgs& args)
      : route_(args),
        args_(args.call),
        comm_(args.call.comm),
        channel_(comm_, args_.fingerprint),
        begin_((blockIdx.x - (kIsJoined ? u32(args_.first_block) : 0)) * u32(args_.share_bytes)),
        bytes_(least(u32(args_.share_bytes), u32(args_.segment_bytes) - begin_)) {}

  // Data is taken before the headers are checked, to save a round trip. A mismatch still poisons the output.
  OXCCL_INLINE void run(bool may_admit) {
    constexpr u32 kFields = 1 + (kIsGeneral ? kScale : kFingerprint);
    bool has_headers = index_from_last() < comm_.ranks * kFields;
    if (has_headers) {
      ok_ = channel_.open();
      channel_.send_headers<kFields>(ok_, kIsGeneral ? scale_of(args_) : 0);
    }
    if (8 * threadIdx.x < piece_bytes()) {
      kIsPair ? send_to_peer() : send();
    } else if (!has_headers) {
      ok_ = channel_.open();
    }
    if (kIsGeneral && args_.op == kOpScaledSum) {
      ok_ = !__syncthreads_or(!(ok_ && channel_.receive_headers<kFields>()));
    } else if (has_headers) {
      // A peer may run a kernel for one shape, which sends no scalar.
      ok_ = ok_ && channel_.receive_headers<1 + kFingerprint>();
    }
    // Across PCIe only the threads with headers wait for a peer. Its packets follow its header closely.
    if (comm_.is_in_host_memory) ok_ = !__syncthreads_or(!ok_);
    // The last wave has heard from every counterpart, so a kernel that starts early cannot keep one out. That
    // saves half a microsecond in a graph, but costs more between eager launches, which count their blocks.
    if (!kIsGeneral && may_admit && index_from_last() < kWave) {
      sync_lanes(kAllLanes);
      admit_next_kernel();
    }
    if constexpr (kIsPair) {
      ok_ = ok_ && receive_from_peer();
    } else {
      if (reduces_or_relays()) ok_ = ok_ && combine();
      if (kShape != kReduction) ok_ = ok_ && deliver();
    }
    if (__syncthreads_or(!ok_)) return kIsJoined ? abandon_joined() : abandon(args_);
    channel_.close();
  }

 private:
  OXCCL_INLINE bool is_two_shot() const { return kIsGeneral ? args_.two_shot : kShape == kTwoShot; }
  OXCCL_INLINE bool reduces_or_relays() const { return kIsGeneral ? combines(args_) : kShape != kConcatenation; }
  OXCCL_INLINE bool multicasts(u32 hop) const {
    return kHasMulticast && !kIsJoined && (hop || kShape != kTwoShot) && route_.multicast[hop];
  }
  OXCCL_INLINE u32 batched_ranks() const { return kIsGeneral ? comm_.ranks : 1; }
  OXCCL_INLINE u32 piece_bytes() const { return is_two_shot() ? least(bytes_, args_.slot_bytes) : bytes_; }

  // The bytes from `at` to the end of the share. In two-shot, `at` is within the slice that `rank` owns.
  OXCCL_INLINE int left(u32 rank, u32 at) const { return bytes_ - at - (is_two_shot() ? rank * args_.slot_bytes : 0); }

  // A bit for each rank in the batch from `first` that is in a set of the route, which has this place among the four.
  OXCCL_INLINE u32 batch_in(u64 set, u32 place, u32 first) const {
    return (kIsGeneral && first >= 64 ? route_.upper_ranks[place] >> (first - 64) : u32(set >> first)) % (1u << kBatch);
  }

  // Those of the batch from `first` whose piece has a unit at `at`.
  OXCCL_INLINE u32 with_units(u32 batch, u32 first, u32 at) const {
    if (is_two_shot()) {
      OXCCL_ROLLED for (u32 i = kBatch; i > 0 && left(first + i - 1, at) <= 0; i--) batch &= ~(1u << (i - 1));
    }
    return batch;
  }

  // The unit at `at` of `rank`'s piece is at `address` in a single call, with `left` bytes from there on.
  OXCCL_INLINE u64 read(u32 rank, u32 at, u64 address, u32 left) const {
    if (kIsJoined) address = locate<false>(rank, at, left);
    return kIsJoined               ? load_unit(address, left)
           : kBuffers == kAnyUnits ? gather_unit(address, left)
                                   : load<u64>(address);
  }
  OXCCL_INLINE void write(u32 rank, u32 at, u64 address, u32 left, u64 unit) const {
    if (kIsJoined) address = locate<true>(rank, at, left);
    kIsJoined               ? store_unit(address, left, unit)
    : kBuffers == kAnyUnits ? scatter_unit(address, left, unit)
                            : store(address, unit);
  }

  OXCCL_INLINE u64 read_own(u32 at) const {
    return read(comm_.rank, at, args_.input + (begin_ + at + route_.own_input), left(comm_.rank, at));
  }
  OXCCL_INLINE void write_own(u32 at, u64 unit) const {
    write(comm_.rank, at, args_.output + (begin_ + at + route_.own_output), left(comm_.rank, at), unit);
  }

  template <bool kIsOutput>
  OXCCL_INLINE u64 locate(u32 rank, u32 at, u32& left) const {
    u32 offset = begin_ + at + (is_two_shot() ? rank * args_.slot_bytes : 0);
    if (offset - running_part.calls[call_].start >= running_part.calls[call_].bytes) call_ = joined_call_at(offset);
    const JoinedCall& call = running_part.calls[call_];
    bool is_split = !is_two_shot() && (kIsOutput ? route_.output_step : route_.input_step);
    offset -= call.start;
    left = call.bytes - least(offset, call.bytes);
    return (kIsOutput ? call.output : call.input) + (offset + (is_split ? rank * call.bytes : 0));
  }

  // The packet for unit `at` from `sender`, in a rank's LL area.
  OXCCL_INLINE u32 place(u32 hop, u32 sender, u32 at) const {
    return comm_.headers_bytes + 2 * ((hop * comm_.ranks + sender) * args_.slot_bytes + at);
  }

  OXCCL_INLINE void send() {
    u32 rank = comm_.rank, at = 8 * threadIdx.x;
    OXCCL_ROLLED do {
      u64 from = args_.input + (begin_ + at), own = 0;
      bool keeps_own = !reduces_or_relays() && route_.keeps_own;
      if (keeps_own) own = read_own(at);
      OXCCL_ROLLED for (u32 first = 0; first < batched_ranks(); first += kBatch) {
        u32 batch = with_units(batch_in(route_.first_targets, 0, first), first, at);
        u64 units[kBatch] = {};
        if (kBuffers == kAnyUnits && (is_two_shot() || route_.input_step)) {
          Straddle<2> straddles[kBatch] = {};
          OXCCL_UNROLL for (u32 i = 0; i < kBatch; i++) {
            straddles[i].load_at(from + (first + i) * route_.input_step, batch >> i & 1 ? left(first + i, at) : 0);
          }
          OXCCL_UNROLL for (u32 i = 0; i < kBatch; i++) units[i] =
              straddles[i].unit(from + (first + i) * route_.input_step);
        } else if (is_two_shot() || route_.input_step) {
          OXCCL_UNROLL for (u32 i = 0; i < kBatch; i++) {
            if (batch >> i & 1)
              units[i] = read(first + i, at, from + (first + i) * route_.input_step, left(first + i, at));
          }
        } else if (batch) {
          u64 unit = read(0, at, from, bytes_ - at);
          OXCCL_UNROLL for (u32 i = 0; i < kBatch; i++) units[i] = unit;
        }
        // Opening the channel behind the loads lets the two overlap.
        if (!kIsJoined || at == 8 * threadIdx.x) ok_ &= channel_.open();
        if (!ok_) return;
        if (multicasts(0)) {
          multicast_packet(channel_.ll_area(rank) + route_.multicast[0] + place(0, rank, at), units[0],
                           channel_.flag());
          break;
        }
        u64 to = channel_.ll_area(first) + place(0, rank, at);
        OXCCL_UNROLL for (u32 i = 0; i < kBatch; to += heap_gap_after(comm_, first + i), i++) {
          if (batch >> i & 1) send_packet(to, units[i], channel_.flag());
        }
      }
      if (keeps_own) write_own(at, own);
    }
    while ((at += 8 * blockDim.x) < piece_bytes());
  }

  OXCCL_INLINE void send_to_peer() {
    u32 rank = comm_.rank, peer = rank ^ 1, row = 8 * blockDim.x, first = 8 * threadIdx.x;
    bool keeps_own = kShape == kConcatenation && route_.keeps_own, sends = route_.first_targets != 0;
    OXCCL_ROLLED do {
      u64 units[kPairUnits] = {}, own[kPairUnits] = {};
      OXCCL_UNROLL for (u32 i = 0, at = first; i < kPairUnits && at < bytes_; i++, at += row) {
        if (sends) units[i] = read(peer, at, args_.input + (begin_ + at + peer * route_.input_step), bytes_ - at);
        if (keeps_own && route_.input_step) own[i] = read_own(at);
      }
      if (first < row) ok_ &= channel_.open();
      if (!ok_) return;
      OXCCL_UNROLL for (u32 i = 0, at = first; i < kPairUnits && at < bytes_; i++, at += row) {
        if (sends) send_packet(channel_.ll_area(peer) + place(0, rank, at), units[i], channel_.flag());
        if (keeps_own) write_own(at, route_.input_step ? own[i] : sends ? units[i] : read_own(at));
      }
    }
    while ((first += kPairUnits * row) < bytes_);
  }

  OXCCL_INLINE bool receive_from_peer() const {
    u32 peer = comm_.rank ^ 1, row = 8 * blockDim.x;
    if (!(kShape == kReduction ? route_.keeps_own : route_.delivered)) return true;
    OXCCL_ROLLED for (u32 first = 8 * threadIdx.x; first < bytes_; first += kPairUnits * row) {
      u64 from = channel_.ll_area(comm_.rank) + place(0, peer, 0), own[kPairUnits] = {};
      Pack packets[kPairUnits] = {};
      OXCCL_UNROLL for (u32 i = 0, at = first; i < kPairUnits && at < bytes_; i++, at += row) {
        if (kShape == kReduction) own[i] = read_own(at);
        packets[i] = load_halves_relaxed(from + 2 * at);
      }
      OXCCL_UNROLL for (u32 i = 0, at = first; i < kPairUnits && at < bytes_; i++, at += row) {
        if (!await_packet(comm_, args_.fingerprint, peer, kData, from + 2 * at, channel_.flag(), packets[i]))
          return false;
        // The reduction of two does not depend on their order.
        if (kShape == kReduction) write_own(at, reduce({{own[i], unit_of(packets[i])}}));
        u64 to = args_.output + (begin_ + at + peer * route_.output_step);
        if (kShape != kReduction) write(peer, at, to, bytes_ - at, unit_of(packets[i]));
      }
    }
    return true;
  }

  // For ranks that are all in one batch.
  OXCCL_INLINE u64 reduce(const Units& units) const {
    if (kBuffers == kWholeUnits || args_.plain_sum_factor != 0) return plain_sum<kBatch>(args_, units);
    return fold_batch(reduction_of(args_).arithmetic, units, 0, args_.senders, {}).result();
  }

  // Gives the units of the ranks in `batch`.
  OXCCL_INLINE bool receive(u32 hop, u32 first, u32 batch, u32 at, Units& units) const {
    u32 flag = channel_.flag();
    Pack packets[kBatch] = {};
    for (Spin spin = {};;) {
      u64 from = channel_.ll_area(comm_.rank) + place(hop, first, at);
      OXCCL_UNROLL for (u32 i = 0; i < kBatch; i++, from += 2 * args_.slot_bytes) {
        if (batch >> i & 1) packets[i] = load_halves_relaxed(from);
      }
      OXCCL_UNROLL for (u32 i = 0; i < kBatch; i++) {
        if (has_arrived(packets[i], flag)) batch &= ~(1u << i);
      }
      if (batch == 0) break;
      if (!spin.again(comm_, args_.fingerprint, first + lowest_bit(batch), kData)) return false;
    }
    OXCCL_UNROLL for (u32 i = 0; i < kBatch; i++) units.of[i] = unit_of(packets[i]);
    return true;
  }

  // Reduces this rank's piece, and passes the result on if it is a slice.
  OXCCL_INLINE bool combine() const {
    u32 rank = comm_.rank;
    if (!is_two_shot() && !route_.keeps_own) return true;
    OXCCL_ROLLED for (u32 at = 8 * threadIdx.x; at < piece_bytes() && left(rank, at) > 0; at += 8 * blockDim.x) {
      u64 own = sends(args_, rank) ? read_own(at) : 0;
      Fold fold = {};
      // A relay has one sender, and a reduction has all.
      u32 first = args_.first_sender, end = first + args_.senders;
      if (kShape == kReduction) first = 0;
      OXCCL_ROLLED do {
        Units units = {};
        if (!receive(0, first, batch_in(route_.first_sources, 1, first), at, units)) return false;
        OXCCL_UNROLL for (u32 i = 0; i < kBatch; i++) units.of[i] = first + i == rank ? own : units.of[i];
        if (kShape != kReduction && !args_.reduces) {
          fold.words[0] = units.of[0];
        } else if (kIsGeneral) {
          fold = fold_batch(reduction_of(args_).arithmetic, units, first, least(end - first, kBatch), fold);
        } else {
          fold.words[0] = reduce(units);
        }
      }
      while (kIsGeneral && (first += kBatch) < end);
      if (is_two_shot()) pass_on(at, fold.result());
      if (route_.keeps_own) write_own(at, fold.result());
    }
    return true;
  }

  OXCCL_INLINE void pass_on(u32 at, u64 unit) const {
    if (multicasts(1)) {
      u64 to = channel_.ll_area(comm_.rank) + route_.multicast[1] + place(1, comm_.rank, at);
      return multicast_packet(to, unit, channel_.flag());
    }
    OXCCL_ROLLED for (u32 first = 0; first < batched_ranks(); first += kBatch) {
      u64 to = channel_.ll_area(first) + place(1, comm_.rank, at);
      OXCCL_UNROLL for (u32 i = 0; i < kBatch; to += heap_gap_after(comm_, first + i), i++) {
        if (batch_in(route_.second_targets, 2, first) >> i & 1) send_packet(to, unit, channel_.flag());
      }
    }
  }

  // Lays the peers' segments, or slices, side by side in the output.
  OXCCL_INLINE bool deliver() const {
    OXCCL_ROLLED for (u32 at = 8 * threadIdx.x; at < piece_bytes(); at += 8 * blockDim.x) {
      OXCCL_ROLLED for (u32 first = 0; first < batched_ranks(); first += kBatch) {
        u32 batch = with_units(batch_in(route_.delivered, 3, first), first, at);
        Units units = {};
        if (!receive(is_two_shot(), first, batch, at, units)) return false;
        auto write_batch = [&](auto write_one) {
          u64 to = args_.output + (begin_ + at + first * route_.output_step);
          OXCCL_UNROLL for (u32 i = 0; i < kBatch; i++, to += route_.output_step) write_one(i, to);
        };
        if constexpr (kBuffers == kAnyUnits) {
          // One choice for the batch leaves straight code, of which a launch must fetch much less.
          const u32 bits = u32(args_.output | args_.segment_bytes);
          auto bytes_of = [&](u32 i) { return batch >> i & 1 ? left(first + i, at) : 0; };
          if (bits % 4 == 0) {
            write_batch([&](u32 i, u64 to) { store_words<u32>(to, bytes_of(i), units.of[i]); });
          } else if (bits % 2 == 0) {
            write_batch([&](u32 i, u64 to) { store_words<u16>(to, bytes_of(i), units.of[i]); });
          } else {
            write_batch([&](u32 i, u64 to) { store_words<u8>(to, bytes_of(i), units.of[i]); });
          }
        } else {
          write_batch([&](u32 i, u64 to) {
            if (batch >> i & 1) write(first + i, at, to, left(first + i, at), units.of[i]);
          });
        }
      }
    }
    return true;
  }
};

// A whole kernel.
template <Shape kShape, u32 kBatch, Buffers kBuffers>
OXCCL_INLINE void run_ll_call(const LlArgs& args) {
  start_block(args.call.comm);
  LlCollective<kShape, kBatch, kBuffers>(args).run(!args.call.comm.is_eager);
  count_finished_block(args.call.comm, true);
}

}  // namespace oxccl
