// Sends and receives. Each block carries its share of every transfer in a group and never blocks on any one of them,
// so any number of peers is served by any number of blocks.
//
// A p2p channel runs from one rank to another with two slots. Each message in it has a header, and is answered by a
// credit. Small shares go as packets, large ones as staged chunks, and those in the sender's window are pulled by the
// receiver.
#pragma once

#include "copy.h"
#include "shares.h"

namespace oxccl {

enum Motion : u8 { kIdle, kPlainCopy, kSendPackets, kReceivePackets };

struct Move {
  Copy copy;
  Motion motion;
  Passage passage;
  u32 flag;
};

OXCCL_INLINE u32 kind_of(u64 call) { return u32(call >> kCountBits); }
OXCCL_INLINE u32 peer_of(u64 call) { return kind_of(call) >> kRootShift; }
OXCCL_INLINE bool is_send(u64 call) { return kind_of(call) % 16 == kKindSend; }
OXCCL_INLINE u32 data_type_of(u64 call) { return kind_of(call) >> kTypeShift & 15; }
OXCCL_INLINE u64 bytes_of(u64 call) {
  return call % (1ull << kCountBits) << (kTypeSizeShifts >> 2 * data_type_of(call) & 3);
}

// As `Call::fits`.
OXCCL_INLINE bool fits(u64 send, u64 receive) {
  u32 sent = data_type_of(send), expected = data_type_of(receive);
  return bytes_of(send) == bytes_of(receive) && (sent == expected || least(sent, expected) <= kTypeU8);
}

// The same on both sides, since it follows from the size alone. `Geometry::transfer_channels` mirrors it.
OXCCL_INLINE u64 share_size(const KernelComm& comm, u64 bytes) {
  u64 even = ((bytes + comm.channels - 1) / comm.channels + kShareAlignment - 1) / kShareAlignment * kShareAlignment;
  return even > comm.least_transfer_share ? even : comm.least_transfer_share;
}

OXCCL_INLINE Piece share_of(const KernelComm& comm, u64 call) {
  return Piece{0, bytes_of(call)}.part(blockIdx.x, share_size(comm, bytes_of(call)));
}

OXCCL_COLD void report_transfer_mismatch(const KernelComm& comm, u64 fault, u64 expected, u64 sent, u64 number) {
  report_once(comm, blockIdx.x == 0, [&] {
    store_relaxed(comm.device_status + kStatusCalls, sent);
    report(comm, fault, expected, peer_of(expected), number);
  });
}

// Queues in one wave would take turns at their polls and fences.
OXCCL_INLINE u32 queue_of_thread() { return lane_index() * kWaves + wave_index(); }

// What the block does next for each queue.
__shared__ Move moves[2 * kMaxRanks];
// How many tiles each of them has. Every wave goes through the whole list, so that is all it needs to skip a move.
__shared__ u32 move_tiles[2 * kMaxRanks];

// A tile of packets has this many rows, each of a unit for each lane.
constexpr int kPacketRows = 4, kUnitRowBytes = 8 * kWave;

// By the thread of queue `own`, once it has prepared its move.
OXCCL_INLINE void count_tiles(u32 own) {
  const Move& move = moves[own];
  const u64 last = move.copy.bytes - (move.copy.bytes > 0);
  move_tiles[own] = move.motion == kIdle        ? 0
                    : move.motion == kPlainCopy ? u32(last / kTileBytes) + 1
                                                : u32(last) / (kPacketRows * kUnitRowBytes) + 1;
}

// Where a queue stands. It is kept in shared memory, since copies need the registers.
struct QueueState {
  const Transfer* transfer_;
  // What is left of the block's share of the present transfer. Every acquire drops `transfer_` from the cache.
  u64 call_, address_, bytes_;
  // Messages that have passed in this p2p channel, and whole transfers.
  u64 messages_, transfers_;
  Spin spin_;
  // The present transfer and those after it.
  u32 unfinished_;
  // The low bits of the count of answered messages, as last read.
  u16 credit_;
  bool uses_ll_, awaits_pull_ : 1, is_pulling_ : 1;
};

__shared__ QueueState queue_states[2 * kMaxRanks];

// An all-to-all-v marks the messages that it sends before it has seen its peers' headers. A launch without a collective
// leaves those where they are, so that a receive which is out of order never takes one.
enum Matching : u32 { kWithoutCollective, kAheadOfHeaders, kWithCollective };
constexpr u64 kAheadMark = 1ull << 63;

// One thread's work: the transfers, in order, in one direction between this rank and one peer.
class Queue : QueueState {
  const KernelComm* comm_;
  Matching matching_;

 public:
  OXCCL_INLINE Queue(const KernelComm& comm, Matching matching)
      : QueueState(queue_states[queue_of_thread()]), comm_(&comm), matching_(matching) {}

  OXCCL_INLINE Queue(const KernelComm& comm, const Transfer* transfers, u32 count)
      : QueueState{transfers}, comm_(&comm), matching_() {
    unfinished_ = count;
    open_transfer();
    if (is_done()) return;
    Pack counters = load_halves_relaxed(counters_address());
    // This trip to memory overlaps the last.
    if (is_send(call_) && peer() != comm.rank) read_credit();
    messages_ = counters.low, transfers_ = counters.high;
  }

  OXCCL_INLINE void save() const { queue_states[queue_of_thread()] = *this; }

  // Polls once, and fills in `move` if there is something to do. False if the queue has failed.
  OXCCL_INLINE bool prepare(Move& move) {
    if (is_done()) return true;
    move.flag = flag_of(messages_);
    if (peer() == comm_->rank) {
      move.copy = {address_, transfer_->remote + offset(), bytes_};
      move.motion = kPlainCopy, move.passage = kDirect;
      return true;
    }
    return is_send(call_) ? prepare_send(move) : prepare_receive(move);
  }

  // After the block has carried out `move`. False if the queue has failed.
  OXCCL_INLINE bool complete(const Move& move) {
    if (peer() != comm_->rank && !is_send(call_)) {
      if (!return_credit()) return false;
    } else if (peer() != comm_->rank && !uses_ll_) {
      fence_release();
      send_header(0);
    }
    messages_++;
    advance(move.copy.bytes);
    return true;
  }

 private:
  OXCCL_INLINE bool is_done() const { return unfinished_ == 0; }
  OXCCL_INLINE u32 peer() const { return peer_of(call_); }
  OXCCL_INLINE u64 offset() const { return address_ - transfer_->address; }
  OXCCL_INLINE u64 counters_address() const { return p2p_counters(channel_state(*comm_), peer(), is_send(call_)); }

  // Holds what `from` sends to `at`, and the credits for what `at` sends to `from`.
  OXCCL_INLINE u64 p2p_area(u32 at, u32 from) const {
    u64 area = channel_area(*comm_, at) + link_offset(*comm_, at, at ^ from ^ comm_->rank);
    return area + comm_->p2p_offset + index_among_peers(from, at) * comm_->p2p_bytes;
  }
  OXCCL_INLINE u32 parity() const { return u32(messages_) % 2; }
  OXCCL_INLINE u64 header(u64 p2p_area) const { return p2p_area + 32 * parity(); }
  OXCCL_INLINE u64 ll_slot(u64 p2p_area) const {
    return p2p_area + kP2pControlBytes + 2 * parity() * comm_->p2p_ll_bytes;
  }
  OXCCL_INLINE u64 slot(u64 p2p_area) const {
    if (uses_ll_) return ll_slot(p2p_area);
    return p2p_area + kP2pControlBytes + 4 * comm_->p2p_ll_bytes + parity() * comm_->p2p_chunk_bytes;
  }
  OXCCL_INLINE u64 chunk_bytes() const { return uses_ll_ ? bytes_ : least<u64>(bytes_, comm_->p2p_chunk_bytes); }

  // Skips transfers of which this block has no share. Block 0 has a share of each, even an empty one.
  OXCCL_INLINE void open_transfer() {
    for (; !is_done(); transfer_++, unfinished_--) {
      call_ = transfer_->call;
      const Piece share = share_of(*comm_, call_);
      address_ = transfer_->address + share.offset, bytes_ = share.bytes;
      uses_ll_ = share_size(*comm_, bytes_of(call_)) <= comm_->p2p_ll_bytes;
      if (bytes_ > 0 || blockIdx.x == 0) return;
    }
  }

  OXCCL_INLINE void advance(u64 bytes) {
    address_ += bytes, bytes_ -= bytes;
    if (bytes_ > 0) return;
    store_halves_relaxed(counters_address(), {messages_, ++transfers_});
    transfer_++, unfinished_--;
    open_transfer();
  }

  OXCCL_INLINE void send_header(u64 address_to_pull) const {
    u64 at = header(p2p_area(peer(), comm_->rank));
    send_packet(at, call_, flag_of(messages_));
    send_packet(at + 16, address_to_pull | (matching_ == kAheadOfHeaders ? kAheadMark : 0), flag_of(messages_));
  }

  // Zero if the peer does not map the send's buffer, or not yet.
  OXCCL_INLINE u64 address_at_peer() const {
    if (!(transfer_->remote >> kRemoteIsRowShift)) return transfer_->remote;
    u64 views = transfer_->remote << 1 >> 1, own = own_view(*comm_, views);
    return own ? load_relaxed(views + 8 * peer()) + transfer_->address - own : 0;
  }

  OXCCL_INLINE void read_credit() { credit_ = u16(load_acquire(p2p_area(comm_->rank, peer()) + kP2pCredit)); }
  OXCCL_INLINE bool lacks_credit() const { return u16(messages_ - credit_) >= (awaits_pull_ ? 1 : 2); }

  OXCCL_INLINE bool prepare_send(Move& move) {
    if (lacks_credit()) read_credit();
    if (lacks_credit()) return spin_.again(*comm_, call_, peer(), kCredit);
    if (awaits_pull_) {
      awaits_pull_ = false;
      advance(bytes_);
    } else if (u64 remote = uses_ll_ ? 0 : address_at_peer()) {
      send_header(remote + offset());
      messages_++;
      awaits_pull_ = true;
    } else {
      // Packets vouch for themselves, so their header can go first.
      if (uses_ll_) send_header(0);
      move.copy = {address_, slot(p2p_area(peer(), comm_->rank)), chunk_bytes()};
      move.motion = uses_ll_ ? kSendPackets : kPlainCopy, move.passage = kIntoStaging;
    }
    return true;
  }

  OXCCL_INLINE bool prepare_receive(Move& move) {
    u64 own_area = p2p_area(comm_->rank, peer());
    Pack sent = load_halves_relaxed(header(own_area)), address = load_halves_relaxed(header(own_area) + 16);
    const bool is_for_collective = unit_of(address) & kAheadMark && matching_ == kWithoutCollective;
    if (!has_arrived(sent, move.flag) || !has_arrived(address, move.flag) || is_for_collective) {
      return spin_.again(*comm_, call_, peer(), kMessage);
    }
    if (!fits(unit_of(sent), call_)) {
      report_transfer_mismatch(*comm_, kFaultTransferMismatch, call_, unit_of(sent), transfers_ + 1);
      return false;
    }
    if (!uses_ll_) fence_acquire();
    const u64 pulled = unit_of(address) & ~kAheadMark;
    is_pulling_ = pulled != 0;
    move.copy = {is_pulling_ ? pulled : slot(own_area), address_, is_pulling_ ? bytes_ : chunk_bytes()};
    move.motion = uses_ll_ ? kReceivePackets : kPlainCopy;
    move.passage = is_pulling_ ? kDirect : kOutOfStaging;
    return true;
  }

  // Every value read from the slot has been stored by now, so the credit needs no fence to follow those reads.
  OXCCL_INLINE bool return_credit() const {
    // A sender that gave up may have let its buffer be overwritten while it was being pulled.
    if (is_pulling_ && has_failed(*comm_)) return false;
    if (is_time_to_wipe(messages_)) wipe(ll_slot(p2p_area(comm_->rank, peer())), 2 * comm_->p2p_ll_bytes);
    store_relaxed(p2p_area(peer(), comm_->rank) + kP2pCredit, messages_ + 1);
    return true;
  }

  static OXCCL_COLD void wipe(u64 address, u32 bytes) {
    for (u32 at = 0; at < bytes; at += 16) store(address + at, Pack{});
    fence_release();
  }
};

// By one wave: the tile of packets at `offset`.
OXCCL_INLINE bool move_packets(const KernelComm& comm, const Move& move, const u64& call, u32 offset) {
  const u32 first = offset + 8 * lane_index();
  const int left = u32(move.copy.bytes) - first;
  if (move.motion == kSendPackets) {
    const u64 from = move.copy.from + first, to = move.copy.to + 2 * first;
    Straddle<2> units[kPacketRows] = {};
    OXCCL_UNROLL for (int i = 0, at = 0; i < kPacketRows; i++, at += kUnitRowBytes) units[i].load_at(from, left - at,
                                                                                                     at);
    OXCCL_UNROLL for (int i = 0, at = 0; i < kPacketRows; i++, at += kUnitRowBytes) {
      if (at < left) send_packet(to + 2 * at, units[i].unit(from), move.flag);
    }
    return true;
  }
  const u64 from = move.copy.from + 2 * first;
  Pack packets[kPacketRows] = {};
  OXCCL_UNROLL for (int i = 0, at = 0; i < kPacketRows; i++, at += kUnitRowBytes) {
    if (at < left) packets[i] = load_halves_relaxed(from + 2 * at);
  }
  OXCCL_ROLLED for (int at = 0; at < least(left, kPacketRows * kUnitRowBytes); at += kUnitRowBytes) {
    if (!await_packet(comm, call, peer_of(call), kMessage, from + 2 * at, move.flag, packets[0])) return false;
    scatter_unit(move.copy.to + (first + at), left - at, unit_of(packets[0]));
    OXCCL_UNROLL for (int i = 1; i < kPacketRows; i++) packets[i - 1] = packets[i];
  }
  return true;
}

// By the whole block. Sends come first in the list, so no wave waits for packets while it still owes some.
template <bool kHasPackets>
OXCCL_INLINE bool carry_out(const KernelComm& comm, u32 count, bool& has_moved) {
  u32 tile = uniform(wave_index());
  bool ok = true;
  OXCCL_ROLLED for (u32 index = 0; index < count; index++) {
    const u32 tiles = move_tiles[index];
    has_moved |= tiles > 0;
    OXCCL_ROLLED for (; tile < tiles; tile += kWaves) {
      const Move& move = moves[index];
      const bool is_plain = !kHasPackets || move.motion == kPlainCopy;
      if (is_plain) move.copy.move_tile(u64(tile) * kTileBytes, move.passage);
      // A lane whose wait has failed stays with its wave, whose copies need all lanes.
      if (!is_plain) ok = ok && move_packets(comm, move, queue_states[index].call_, tile * kPacketRows * kUnitRowBytes);
      reconverge();
    }
    tile -= tiles;
  }
  return ok;
}

OXCCL_COLD void abandon(const KernelComm& comm, const Transfer* transfers, u32 count) {
  announce_failure(comm);
  for (const Transfer* transfer = transfers; transfer < transfers + count; transfer++) {
    Piece share = share_of(comm, transfer->call);
    u32 data_type = data_type_of(transfer->call);
    if (!is_send(transfer->call)) poison(transfer->address + share.offset, share.bytes, data_type);
    if (peer_of(transfer->call) == comm.rank) poison(transfer->remote + share.offset, share.bytes, data_type);
  }
}

// By the whole block. `starts` has the index of each queue's first transfer, and then the number of transfers.
template <class Start>
OXCCL_INLINE void open_queues(const KernelComm& comm, const Start* starts, u32 count, const Transfer* transfers) {
  const u32 own = queue_of_thread();
  if (own < count) Queue(comm, transfers + starts[own], starts[own + 1] - starts[own]).save();
}

// Whether this thread has a queue that is not done.
OXCCL_INLINE bool has_work(u32 count) {
  return queue_of_thread() < count && queue_states[queue_of_thread()].unfinished_;
}

// A wait is told of only while the whole block gets nowhere. So the host hears of all its queues, or of none.
OXCCL_INLINE void restart_waits(u32 count) {
  if (queue_of_thread() < count) queue_states[queue_of_thread()].spin_ = {};
}

// By the whole block: one move of every queue that is ready. False if the block has failed. `ok` turns false for a
// thread that fails last of all, and the caller must put a barrier before the next step.
OXCCL_INLINE bool step_transfers(const KernelComm& comm, u32 count, Matching matching, bool& ok) {
  const u32 own = queue_of_thread();
  if (own < count) {
    moves[own].motion = kIdle;
    Queue queue(comm, matching);
    ok = ok && queue.prepare(moves[own]);
    queue.save();
    count_tiles(own);
  }
  // A failed block leaves at once, even with packets promised: the peers' waits end on the failed flag.
  bool has_moved = false;
  if (__syncthreads_or(!ok) || __syncthreads_or(!carry_out<true>(comm, count, has_moved))) return false;
  if (has_moved) restart_waits(count);
  if (own < count && moves[own].motion != kIdle) {
    Queue queue(comm, matching);
    ok = queue.complete(moves[own]);
    queue.save();
  }
  return true;
}

OXCCL_INLINE void run_transfers(const TransferGroup& group, const u8* starts, const Transfer* transfers) {
  const KernelComm& comm = group.comm;
  bool ok = may_start(comm);
  // An all-to-all-v is a collective too, and is matched as one. Its headers travel beside its first messages.
  const bool has_headers = group.fingerprint && blockIdx.x == 0;
  Channel channel(comm, group.fingerprint);
  if (has_headers) ok &= channel.open();
  open_queues(comm, starts, group.queues, transfers);
  if (has_headers) channel.send_headers<kFingerprint + 1>(ok);

  for (bool is_first = true;; is_first = false) {
    const Matching matching = !group.fingerprint ? kWithoutCollective : is_first ? kAheadOfHeaders : kWithCollective;
    if (!step_transfers(comm, group.queues, matching, ok)) return abandon(comm, transfers, starts[group.queues]);
    if (has_headers && is_first) ok = ok && channel.receive_headers<kFingerprint + 1>();
    if (!__syncthreads_or(!ok || has_work(group.queues))) break;
  }
  if (has_headers) channel.close();
}

}  // namespace oxccl
