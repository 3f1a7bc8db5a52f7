// What a block does in both a dispatch and a combine. `oxccl_plan::experts` describes the protocol.
//
// A block works in steps. First a thread for each id or row finds its addresses, and then waves move the step's rows.
#pragma once

#include "channel.h"
#include "copy.h"
#include "device/queue.h"

namespace oxccl {

constexpr u32 kStep = kThreads < 256 ? kThreads : 256;

// Ranks that share a GPU add 32 KiB to these, and a launch may ask for 48.
__shared__ u64 step_from[kStep], step_to[kStep];
__shared__ u32 step_words[2][kStep];
// Where each of several runs starts, and then their end.
__shared__ u32 run_starts[kMaxExpertRanks + 1];
__shared__ u32 rank_words[2][kMaxExpertRanks];

OXCCL_COLD void report_bad_data(const ExpertArgs& args, u32 fault, u32 first, u64 second) {
  report_once(args.comm, true, [&] { report(args.comm, fault, args.fingerprint, first, second); });
}

OXCCL_INLINE device::Queue queue_of(const ExpertArgs& args) {
  return {args.queue_counts, args.ring, kExpertQueueDepth};
}

// By one thread. The progress thread tells of a peer that takes nothing, so this wait has no report of its own.
OXCCL_COLD bool await_puts(const ExpertArgs& args, u64 count) {
  for (Spin spin = {}; !queue_of(args).has_done(count);) {
    if (spin.is_due() && must_give_up(args.comm)) return false;
  }
  return true;
}

OXCCL_COLD bool post_put(const ExpertArgs& args, u32 rank, u64 to, u64 from, u64 bytes, u64 signal, u64 value) {
  u64 ticket = queue_of(args).take_ticket(), place = args.place;
  if (ticket >= kExpertQueueDepth && !await_puts(args, ticket + 1 - kExpertQueueDepth)) return false;
  u32 flags = value ? device::kPut | device::kSetsSignal : device::kPut;
  queue_of(args).write(ticket, {flags, rank, place + to, place + from, bytes, place + signal, value, 0});
  return true;
}

// Each thread holds a copy. Unless it says otherwise, a method that gives a bool is for the whole block, and gives all
// threads false if the call has failed.
class ExpertBlock {
 protected:
  const ExpertArgs& args_;
  const KernelComm& comm_;
  Channel channel_;
  // Counts the buffer's calls.
  u32 number_ = 0;
  // The block's tokens.
  u32 begin_, end_;
  u32 first_rank_;

  explicit OXCCL_INLINE ExpertBlock(const ExpertArgs& args)
      : args_(args), comm_(args.comm), channel_(comm_, args.fingerprint) {
    begin_ = least(blockIdx.x * args.share, args.tokens), end_ = least(begin_ + args.share, args.tokens);
    first_rank_ = (blockIdx.x + args.first_rank) % args.ranks;
  }

  // The receiving half is what counts as the collective, so other calls can come between the halves. False for a thread
  // that finds the communicator failed.
  OXCCL_INLINE bool open() {
    number_ = load<u32>(args_.numbers + 4 * blockIdx.x) + 1;
    bool is_healthy = channel_.open();
    if (!args_.receives) return is_healthy;
    channel_.send_headers<1 + kFingerprint>(is_healthy);
    if (args_.ring && blockIdx.x == 0 && threadIdx.x == 0) {
      announce_start(comm_, args_.fingerprint, call_number(comm_, channel_.number()));
    }
    return is_healthy;
  }

  OXCCL_INLINE bool close() const {
    if (!flush()) return false;
    if (threadIdx.x == 0) store(args_.numbers + 4 * blockIdx.x, number_);
    channel_.close();
    return true;
  }

  OXCCL_INLINE ExpertPeer peer(u32 rank) const {
    u64 at = args_.peers + rank * sizeof(ExpertPeer);
    auto word = [&](u32 index) { return load_invariant(at + 8 * index); };
    return {word(0), word(1), word(2), word(3), word(4), word(5), word(6), word(7), word(8)};
  }

  // Whether this rank adds up its host's rows for that one.
  OXCCL_INLINE bool is_held(const ExpertPeer& peer) const {
    return args_.rounds && peer.round && peer.signaller == comm_.rank;
  }

  // Blocks start with different peers, so that no link has them all at once.
  OXCCL_INLINE u32 rank_in_turn(u32 turn) const { return least(first_rank_ + turn, first_rank_ + turn - args_.ranks); }

  // Offsets in a window.
  OXCCL_INLINE u64 area_shift() const { return number_ % 2 * args_.area_bytes; }
  OXCCL_INLINE u64 outbox() const { return args_.outboxes + blockIdx.x * args_.outbox_bytes; }
  OXCCL_INLINE u64 signal_from(u32 sender) const {
    return ((number_ % 2 * gridDim.x + blockIdx.x) * args_.ranks + sender) * kExpertSignalBytes;
  }

  // Addresses in the route.
  OXCCL_INLINE u64 route_run(u32 sender) const {
    return args_.route + 4 * (kRouteRuns + 2 * (blockIdx.x * args_.ranks + sender));
  }
  OXCCL_INLINE u64 route_slot(u32 entry) const { return args_.route + 4 * (args_.route_slots + entry); }
  OXCCL_INLINE u64 route_row(u32 sender, u32 index) const {
    return args_.route + 4 * (args_.route_lists + u64(blockIdx.x * args_.ranks + sender) * args_.list_len + index);
  }
  OXCCL_INLINE u64 route_held(u32 round) const {
    const u64 table = blockIdx.x * args_.rounds + round - 1;
    return args_.route + 4 * (args_.route_held + table * (1 + args_.block_tokens * args_.top_k));
  }

  // A signal has the kind of call, the end of its number, and a stamp that must be the same on all ranks.
  static constexpr u32 kStampBits = 24;
  OXCCL_INLINE u64 signal_value(u32 stamp) const {
    return args_.fingerprint | u64(number_ % 4096) << kStampBits | stamp % (1u << kStampBits);
  }

  // For threads that have met bad data. Always false.
  OXCCL_INLINE bool refuse(u32 fault, u32 first, u64 second) const {
    report_bad_data(args_, fault, first, second);
    return false;
  }

  // By one thread, after a barrier behind the writes of the source. A signal of zero is none.
  OXCCL_INLINE bool put(u32 rank, u64 to, u64 from, u64 bytes, u64 signal) const {
    return post_put(args_, rank, to, from, bytes, signal_from(args_.rank), signal);
  }

  // Until the outbox is free. It follows a barrier behind the block's puts.
  OXCCL_INLINE bool flush() const {
    return !args_.ring || !__syncthreads_or(threadIdx.x == 0 && !await_puts(args_, queue_of(args_).tickets()));
  }

  // Compares the calls on this host. All its ranks have then finished the call before.
  OXCCL_INLINE bool await_headers() const { return !__syncthreads_or(!channel_.receive_headers<1 + kFingerprint>()); }

  // Waits for every rank's counterpart. With `has_gateways`, a signal from another host comes to one rank of this host,
  // which passes it on.
  OXCCL_INLINE bool await_senders(u32 stamp, bool has_gateways) const {
    // Signals that are passed on are awaited last, since a gateway's lanes may be in lockstep.
    OXCCL_ROLLED for (u32 pass = 0; pass <= u32(has_gateways); pass++) {
      bool ok = true;
      OXCCL_ROLLED for (u32 sender = threadIdx.x; ok && sender < args_.ranks; sender += kThreads) {
        const ExpertPeer from = peer(sender);
        bool is_passed_on = has_gateways && !from.window && from.signaller != comm_.rank;
        if (is_passed_on != (pass == 1)) continue;
        bool is_remote = !from.window && !is_passed_on;
        ok = await_signal(sender, is_remote, from.signaller, signal_value(stamp));
        if (ok && is_remote && has_gateways) pass_on(sender, signal_value(stamp));
      }
      if (__syncthreads_or(!ok)) return false;
    }
    // Every counterpart is resident by now, so a kernel that starts early cannot keep one out.
    admit_next_kernel();
    return true;
  }

  // Turns the lengths that follow `run_starts[0]` into starts, between two barriers.
  OXCCL_INLINE void add_up_runs() const {
    __syncthreads();
    if (threadIdx.x == 0) {
      u32 end = run_starts[0] = 0;
      OXCCL_ROLLED for (u32 run = 1; run <= args_.ranks; run++) run_starts[run] = end += run_starts[run];
    }
    __syncthreads();
  }

  OXCCL_INLINE u32 run_of(u32 index) const {
    u32 low = 0;
    for (u32 high = args_.ranks; high - low > 1;) {
      u32 middle = (low + high) / 2;
      run_starts[middle] <= index ? low = middle : high = middle;
    }
    return low;
  }

  // Reads each of the step's rows once, and writes it to those of its `fan` destinations that are not zero. With
  // `passes`, those are the caller's, and the cache should rather keep the buffer's rows.
  OXCCL_INLINE void copy_rows(u32 rows, u32 fan, bool passes) const {
    const u32 bytes = args_.row_bytes, tiles = (bytes + kTileBytes - 1) / kTileBytes;
    OXCCL_ROLLED for (u32 item = wave_index(); item < rows * tiles; item += kWaves) {
      u32 row = item / tiles, at = item % tiles * kTileBytes + sizeof(Pack) * lane_index(), first = row * fan;
      while (first < (row + 1) * fan && !step_to[first]) first++;
      if (first == (row + 1) * fan || at >= bytes) continue;
      Pack packs[kLoadsInFlight] = {};
      const u64 from = step_from[row] + at;
      OXCCL_UNROLL for (u32 i = 0, ahead = 0; i < kLoadsInFlight; i++, ahead += kPackRowBytes) {
        if (ahead < bytes - at) packs[i] = passes ? load_lasting(from + ahead) : load<Pack>(from + ahead);
      }
      OXCCL_ROLLED for (u32 entry = first; entry < (row + 1) * fan; entry++) {
        if (u64 to = step_to[entry]) store_rows(to + at, packs, bytes - at, passes);
      }
    }
  }

 private:
  OXCCL_INLINE bool await_signal(u32 sender, bool is_remote, u32 signaller, u64 wanted) const {
    u64 found;
    for (Spin spin = {}; ((found = load_acquire(args_.window + signal_from(sender))) ^ wanted) >> kStampBits;) {
      // The host knows the call's number.
      bool goes_on = is_remote ? spin.again_for_remote(comm_, args_.fingerprint, sender, 1)
                               : spin.again(comm_, args_.fingerprint, signaller, kData);
      if (!goes_on) return false;
    }
    return found == wanted || refuse(kFaultOtherRoute, sender, 0);
  }

  OXCCL_INLINE void pass_on(u32 sender, u64 value) const {
    fence_release();
    OXCCL_ROLLED for (u32 rank = 0; rank < args_.ranks; rank++) {
      u64 window = peer(rank).window;
      if (window && rank != args_.rank) store_relaxed(window + signal_from(sender), value);
    }
  }
};

}  // namespace oxccl
