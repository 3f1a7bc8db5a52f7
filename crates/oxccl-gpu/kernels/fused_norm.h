// An allreduce in LL whose result goes from the packets into the norm, and never to memory.
//
// A block has whole tokens. Two ranks swap their shares. More ranks send each slice to its owner, which sends the sum
// to all; there a rank posts to itself as it does to its peers.
#pragma once

#include "norm.h"
#include "shares.h"

namespace oxccl {

template <bool kIsPair, class Access>
class FusedNorm {
  // The second hop comes first, since two ranks have no other.
  enum Hop : u32 { kResults, kSlices };

  const NormArgs& args_;
  const KernelComm& comm_;
  Channel channel_;

 public:
  explicit OXCCL_INLINE FusedNorm(const NormArgs& args)
      : args_(args), comm_(args.comm), channel_(comm_, args.fingerprint) {}

  OXCCL_INLINE void run() {
    // The barrier keeps an output in place from overtaking another thread's read of the input.
    if (__syncthreads_or(!send())) return abandon();
    bool ok = channel_.receive_headers<1 + kFingerprint>() && (kIsPair || reduce_slice());
    OXCCL_ROLLED for (u32 token = 0; token < bytes(); token += args_.row_bytes) {
      auto sum_at = [&](u32 at, LanePacks& sums) { return receive(token, at, sums); };
      if (!normalize_token<Access>(args_, begin() + token, ok, sum_at)) return abandon();
      // Every counterpart is resident by now, so a kernel that starts early cannot keep one out.
      admit_next_kernel();
    }
    channel_.close();
  }

 private:
  // The block's share.
  OXCCL_INLINE u32 begin() const { return blockIdx.x * args_.share_bytes; }
  OXCCL_INLINE u32 bytes() const { return least(args_.share_bytes, u32(args_.bytes) - begin()); }

  // Multiplying by the inverse is exact for the few cache lines of a share.
  OXCCL_INLINE u32 owner_of(u32 at) const {
    return kIsPair ? 1 - comm_.rank : u32(u64(at / kShareAlignment) * args_.inverse_slice >> 31);
  }

  // The packets for the low units of a hop lie side by side, and so do those for the high units.
  OXCCL_INLINE u64 place(u32 rank, Hop hop, u32 at, u32 half) const {
    return channel_.ll_area(rank) + (comm_.headers_bytes + (2 * hop + half) * args_.plane_bytes + at);
  }

  OXCCL_INLINE bool send() {
    constexpr u32 kPacks = 4, kStride = sizeof(Pack) * kThreads;
    u32 first = sizeof(Pack) * threadIdx.x;
    OXCCL_ROLLED do {
      Pack packs[kPacks] = {};
      OXCCL_UNROLL for (u32 i = 0, at = first; i < kPacks; i++, at += kStride) {
        if (at < bytes()) packs[i] = Access::read(args_.input + (begin() + at), sizeof(Pack));
      }
      // Opening the channel behind the loads lets the two overlap.
      if (first < kStride) {
        bool is_healthy = channel_.open();
        channel_.send_headers<1 + kFingerprint>(is_healthy);
        if (!is_healthy) return false;
      }
      OXCCL_UNROLL for (u32 i = 0, at = first; i < kPacks; i++, at += kStride) {
        if (at >= bytes()) break;
        u32 owner = owner_of(at);
        u64 to = kIsPair ? place(owner, kResults, at, 0)
                         : place(owner, kSlices, at + (comm_.rank - owner) * args_.slice_bytes, 0);
        send_packet(to, packs[i].low, channel_.flag());
        send_packet(to + args_.plane_bytes, packs[i].high, channel_.flag());
      }
    }
    while ((first += kPacks * kStride) < bytes());
    return true;
  }

  // Gives the units of `count` packets, which `address_of` finds and `sender_of` sends; the last fills the rest. Each
  // poll reads all, with no condition to keep the loads apart and nothing to keep through the slow part of a wait.
  template <u32 kMost, class Address, class Sender>
  OXCCL_INLINE bool await_units(u64 (&units)[kMost], u32 count, Address address_of, Sender sender_of) const {
    for (Spin spin = {};;) {
      Pack packets[kMost];
      OXCCL_UNROLL for (u32 i = 0; i < kMost; i++) packets[i] = load_halves_relaxed(address_of(least(i, count - 1)));
      u32 missing = kMost;
      OXCCL_UNROLL for (u32 i = 0; i < kMost; i++) {
        missing = has_arrived(packets[i], channel_.flag()) ? missing : i;
        units[i] = unit_of(packets[i]);
      }
      if (missing == kMost) return true;
      if (!spin.again(comm_, args_.fingerprint, sender_of(least(missing, count - 1)), kData)) break;
    }
    OXCCL_UNROLL for (u32 i = 0; i < kMost; i++) units[i] = 0;
    return false;
  }

  // A thread for each unit of this rank's slice.
  OXCCL_INLINE bool reduce_slice() const {
    u32 start = least(comm_.rank * args_.slice_bytes, bytes()), length = least(args_.slice_bytes, bytes() - start);
    OXCCL_ROLLED for (u32 index = sizeof(Pack) * threadIdx.x; index < 2 * length; index += sizeof(Pack) * kThreads) {
      u32 half = index >= length, at = index - half * length;
      u64 from = place(comm_.rank, kSlices, at, half), units[kFusedRanks], result;
      auto address_of = [&](u32 sender) { return from + sender * args_.slice_bytes; };
      if (!await_units(units, comm_.ranks, address_of, [](u32 sender) { return sender; })) return false;
      with_plain_format(args_, [&](auto format) {
        Accumulator<decltype(format)> sum;
        sum.start(units[0]);
        OXCCL_UNROLL for (u32 sender = 1; sender < kFusedRanks; sender++) {
          if (sender < comm_.ranks) sum.add(units[sender]);
        }
        result = sum.finish_times(1);
      });
      OXCCL_ROLLED for (u32 distance = 0; distance < comm_.ranks; distance++) {
        send_packet(place(rank_after(comm_, distance), kResults, start + at, half), result, channel_.flag());
      }
    }
    return true;
  }

  OXCCL_INLINE bool receive(u32 token, u32 at, LanePacks& sums) const {
    static_assert(kLanePacks == 2);
    LanePacks own = {};
    if (kIsPair) own = Access::read_lane(args_, args_.input + (begin() + token), at);
    u64 from = place(comm_.rank, kResults, token + at, 0), units[4];
    auto address_of = [&](u32 i) { return from + i % 2 * args_.plane_bytes + i / 2 * kLaneStride; };
    auto sender_of = [&](u32 i) { return owner_of(token + at + i / 2 * kLaneStride); };
    bool has_both = at + kLaneStride < args_.row_bytes,
         ok = await_units(units, has_both ? 4 : 2, address_of, sender_of);
    sums = {{{units[0], units[1]}, {has_both ? units[2] : 0, has_both ? units[3] : 0}}};
    // The sum of two is the same in either order.
    if (kIsPair) add_rounded(args_, sums, own);
    return ok;
  }

  OXCCL_INLINE void abandon() const {
    announce_failure(comm_);
    poison(args_.output + begin(), bytes(), args_.data_type);
    poison(args_.new_residual + begin(), bytes(), args_.data_type);
    if constexpr (Access::kQuantizes) poison(args_.fp8 + begin() / 2, bytes() / 2, kTypeF8E4M3);
  }
};

template <bool kIsPair, class Access>
OXCCL_INLINE void run_fused(const NormArgs& args) {
  start_block(args.comm);
  FusedNorm<kIsPair, Access>(args).run();
  count_finished_block(args.comm);
}

// Follows an ordinary allreduce, whose result is its input. It waits for nobody, so it may fill the GPU. The NaN of a
// failed allreduce carries over into both outputs.
template <class Access>
OXCCL_INLINE void run_local(const NormArgs& args) {
  start_block(args.comm);
  for (u64 row = u64(blockIdx.x) * args.row_bytes; row < args.bytes; row += u64(gridDim.x) * args.row_bytes) {
    normalize_token<Access>(args, row, true, [&](u32 at, LanePacks& sums) {
      sums = Access::read_lane(args, args.input + row, at);
      return true;
    });
  }
  count_finished_block(args.comm);
}

}  // namespace oxccl
