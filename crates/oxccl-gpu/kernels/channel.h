// A channel is one block and its counterparts on the other ranks. It waits for no other block.
//
// Every collective opens with an exchange of headers among all ranks, whatever its algorithm. That finds a mismatch,
// and it shows that every peer has finished the call before, so two alternating sets of slots are enough.
#pragma once

#include "packets.h"

namespace oxccl {

enum HeaderField : u32 { kFingerprint, kScale, kInputAddress, kOutputAddress, kHeaderFields };

// In place of an address: this rank needs staging, or, this buffer is not shared.
constexpr u64 kNeedsStaging = 0, kNotShared = 1;

// Every rank's header in the current call, this rank's included.
__shared__ u64 headers[kMaxRanks][kHeaderFields];

// The place of `peer` among the ranks other than `owner`.
OXCCL_INLINE u32 index_among_peers(u32 peer, u32 owner) { return peer - (peer > owner); }

OXCCL_INLINE u64 channel_area(const Team& team, u32 rank) {
  return heap_of(team, rank) + kControlBytes + blockIdx.x * team.channel_bytes;
}

OXCCL_INLINE u64 channel_state(const Team& team) { return team.state + kStateChannels + blockIdx.x * team.state_bytes; }

// The last threads take the bookkeeping, since the first are the likeliest to have data or signals.
OXCCL_INLINE u32 index_from_last() { return blockDim.x - 1 - threadIdx.x; }

// As `Fingerprint::in_round`.
OXCCL_INLINE u64 in_round(u64 word, u64 round) { return word ^ round * kRoundFactor; }

// By one thread of block 0. The host compares this with the calls of other hosts.
OXCCL_INLINE void announce_start(const Team& team, u64 call, u64 number) {
  store_halves_relaxed(team.device_status + kStatusRecent + 16 * (number % kRecentCalls),
                       {call, in_round(call, number)});
  send_packet(team.device_status + kStatusStarted, call, flag_of(number));
}

// What a rank says of itself.
struct Introduction {
  u64 fingerprint;
  u64 scale;
  bool can_share;
  // For each buffer: a table of where every rank sees this rank's window, or zero; and the offset in that window.
  u64 input_views, input_offset, output_views, output_offset;
};

// Where this rank has the buffer of a row of views; zero while its peers do not map it. The host writes this word last.
OXCCL_INLINE u64 own_view(const Team& team, u64 views) {
  u64 own = load_acquire(views + 8 * team.rank);
  if (!(own & kViewNeedsCheck)) return own;
  if (load_acquire(team.device_status + kStatusReplay) != kReplayChecked) return 0;
  // The check may have emptied the row.
  return load_acquire(views + 8 * team.rank) & ~u64(kViewNeedsCheck);
}

// Each thread holds a copy. Where a method returns false its thread has failed, and the block must agree on that.
class Channel {
  const Team& team_;
  u64 call_, number_, step_;

 public:
  OXCCL_INLINE Channel(const Team& team, u64 call) : team_(team), call_(call) {}

  // Reads the channel's counters. False if the communicator has failed already.
  OXCCL_INLINE bool open() {
    Pack counters = load_halves_relaxed(channel_state(team_));
    bool is_healthy = may_start(team_);
    number_ = counters.low + 1;
    step_ = counters.high;
    return is_healthy;
  }

  OXCCL_INLINE u64 number() const { return number_; }
  OXCCL_INLINE u32 flag() const { return flag_of(number_); }

  // It opens with every rank's header.
  OXCCL_INLINE u64 packet_area(u32 rank) const {
    return channel_area(team_, rank) + team_.packets_offset + u32(number_) % 2 * team_.packet_area_bytes;
  }

  // The staging area that the next signal will cover; with `arrived`, the one that the last signal covered.
  OXCCL_INLINE u64 staging_area(u32 rank, bool arrived) const {
    return channel_area(team_, rank) + team_.staging_offset + (u32(step_) + arrived) % 2 * team_.staging_area_bytes;
  }

  // As `staging_area` for this rank, where the channel is one of a few with large areas. Those follow all channels.
  OXCCL_INLINE u64 wide_area(bool arrived) const {
    u64 areas = heap_of(team_, team_.rank) + kControlBytes + team_.channels * team_.channel_bytes;
    return areas + (2 * blockIdx.x + (u32(step_) + arrived) % 2) * team_.wide_area_bytes;
  }

  // The kernels before this one are complete, so their writes need no fence ahead of the addresses.
  template <u32 kFields>
  OXCCL_INLINE void send_headers(const Introduction& own, bool is_healthy) const {
    OXCCL_ROLLED for (u32 i = index_from_last(); i < team_.ranks * kFields; i += blockDim.x) {
      u32 peer = i / kFields, field = i % kFields;
      u64 value = field == kFingerprint ? own.fingerprint : field == kScale ? own.scale : kNeedsStaging;
      if (field >= kInputAddress && own.can_share) {
        u64 views = field == kInputAddress ? own.input_views : own.output_views;
        u64 offset = field == kInputAddress ? own.input_offset : own.output_offset;
        value = views && peer != team_.rank ? load<u64>(views + 8 * peer) + offset : kNotShared;
      }
      if (peer == team_.rank) {
        headers[peer][field] = value;
        if (blockIdx.x == 0 && field == kFingerprint) store_relaxed(team_.state + kStateCurrentCall, number_);
      } else if (is_healthy) {
        send_packet(header(peer, team_.rank, field), value, flag());
      }
    }
  }

  template <u32 kFields>
  OXCCL_INLINE bool receive_headers() const {
    OXCCL_ROLLED for (u32 i = index_from_last(); i < team_.ranks * kFields; i += blockDim.x) {
      u32 peer = i / kFields, field = i % kFields;
      if (peer == team_.rank) continue;
      u64 address = header(team_.rank, peer, field);
      Pack packet = load_halves_relaxed(address);
      if (!await_packet(team_, call_, peer, kArrival, address, flag(), packet)) return false;
      headers[peer][field] = unit_of(packet);
      if (field == kFingerprint && unit_of(packet) != call_) {
        report_mismatch(team_, call_, number_, header(team_.rank, 0, kFingerprint));
        return false;
      }
    }
    return true;
  }

  // Looks once. False for a thread whose peer's header has not come, which then has the peer in `absent`.
  OXCCL_INLINE bool has_header_come(u32& absent) const {
    absent = threadIdx.x;
    return !is_signaller() || has_arrived(load_halves_relaxed(header(team_.rank, absent, kFingerprint)), flag());
  }

  // As `has_header_come`, for the last signal.
  OXCCL_INLINE bool has_signal_come(u32& absent) const {
    absent = threadIdx.x;
    return !is_signaller() || load_relaxed(channel_area(team_, team_.rank) + kSignalBytes * absent) >= step_;
  }

  // As `signal`, where packets vouch for the data, so that it needs no fence.
  OXCCL_INLINE void signal_unordered() {
    step_++;
    if (is_signaller()) store_relaxed(channel_area(team_, threadIdx.x) + kSignalBytes * team_.rank, step_);
  }

  // Tells every peer that this block's accesses so far are done. It follows a barrier of the block.
  OXCCL_INLINE void signal() {
    step_++;
    if (is_signaller()) store_release(channel_area(team_, threadIdx.x) + kSignalBytes * team_.rank, step_);
  }

  // Waits for every peer's matching signal. A barrier of the block follows it.
  OXCCL_INLINE bool await_signals() const {
    if (!is_signaller()) return true;
    for (Spin spin = {}; load_acquire(channel_area(team_, team_.rank) + kSignalBytes * threadIdx.x) < step_;) {
      if (!spin.again(team_, call_, threadIdx.x, kData)) return false;
    }
    return true;
  }

  // After a barrier of the block, once the call has succeeded.
  OXCCL_INLINE void close() const {
    if (threadIdx.x == 0) store_halves_relaxed(channel_state(team_), {number_, step_});
    if (is_time_to_wipe(number_)) {
      fill_bytes(packet_area(team_.rank), team_.packet_area_bytes, 0);
      fence_release();
    }
  }

  // By the whole block, once a call has failed whose headers offered this rank's buffers. Returns when no peer's block
  // can touch them any more. `has_sent_last` says that the last signal was the call's last.
  OXCCL_INLINE void withdraw_buffers(bool may_be_zero_copy, bool has_sent_last) const {
    withdraw(team_, call_, number_, may_be_zero_copy ? step_ + !has_sent_last : 0);
  }

 private:
  // A peer that has sent signal `safe_step` has finished, or waits for a signal of this rank's that will never come.
  static OXCCL_COLD void withdraw(const Team& team, u64 call, u64 number, u64 safe_step) {
    announce_failure(team);
    u32 peer = threadIdx.x, headers_at = team.packets_offset + u32(number) % 2 * team.packet_area_bytes;
    if (peer < team.ranks && peer != team.rank) {
      u64 own = channel_area(team, team.rank), theirs = channel_area(team, peer);
      store_release(theirs + kSignalBytes * team.rank + kSignalGaveUp, 1);
      // A peer sends its header before it reads this rank's. So if none is here a moment after this rank has taken its
      // own back, the peer will never know where to write.
      store_halves_relaxed(theirs + headers_at + kHeaderBytes * team.rank + 16 * kOutputAddress, {});
      fence_release();
      u64 header = own + headers_at + kHeaderBytes * peer, signal = own + kSignalBytes * peer;
      for (Spin spin = {}; load_acquire(signal) < safe_step && !load_acquire(signal + kSignalGaveUp);) {
        if (!spin.is_due()) continue;
        Pack sent = load_halves_relaxed(header + 16 * kFingerprint);
        Pack input = load_halves_relaxed(header + 16 * kInputAddress);
        bool has_come = has_arrived(sent, flag_of(number)) && has_arrived(input, flag_of(number));
        bool shares = has_come && unit_of(sent) == call && unit_of(input) != kNeedsStaging;
        if (!shares || is_listed(team, kStatusExcused, peer)) break;
      }
    }
    __syncthreads();
  }

  OXCCL_INLINE bool is_signaller() const { return threadIdx.x < team_.ranks && threadIdx.x != team_.rank; }

  OXCCL_INLINE u64 header(u32 at_rank, u32 from_rank, u32 field) const {
    return packet_area(at_rank) + (kHeaderBytes * from_rank + 16 * field);
  }

  // Channel 0 is in every call, so it alone knows the call's number and hears from every rank.
  static OXCCL_COLD void report_mismatch(const Team& team, u64 call, u64 number, u64 first_header) {
    if (blockIdx.x != 0) return await_failure(team);
    for (u32 peer = 0; peer < team.ranks; peer++) {
      u64 address = first_header + kHeaderBytes * peer;
      Pack packet = {};
      // Whatever ends this wait has a report of its own, and a list with gaps could blame the wrong side.
      if (peer != team.rank && !await_packet(team, call, peer, kArrival, address, flag_of(number), packet)) return;
      store_relaxed(team.device_status + kStatusCalls + 8 * peer, peer == team.rank ? call : unit_of(packet));
    }
    // Claiming only now leaves those waits free to report a rank that has left.
    report_once(team, true, [&] { report(team, kFaultMismatch, call, 0, call_number(team, number)); });
  }
};

}  // namespace oxccl
