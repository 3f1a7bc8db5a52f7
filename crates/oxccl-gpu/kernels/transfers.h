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
  u16 peer;
  u32 flag;
  u64 call;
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

// One thread's work: the transfers, in order, in one direction between this rank and one peer.
class Queue {
  const KernelComm* comm_;
  const Transfer* transfer_;
  Piece left_;
  // Messages that have passed in this p2p channel, and whole transfers.
  u64 messages_, transfers_;
  // The present transfer and those after it.
  u32 unfinished_;
  bool uses_ll_, awaits_pull_, is_pulling_;
  Spin spin_;

 public:
  // It is no constructor, since the executor keeps its queues in shared memory.
  template <class Start>
  OXCCL_INLINE void open(const KernelComm& comm, const Start* starts, u32 queues, const Transfer* transfers) {
    u32 own = queue_of_thread();
    comm_ = &comm, awaits_pull_ = is_pulling_ = false, spin_ = {};
    transfer_ = transfers + (own < queues ? starts[own] : 0);
    unfinished_ = own < queues ? starts[own + 1] - starts[own] : 0;
    if (is_done()) return;
    Pack counters = load_halves_relaxed(counters_address());
    messages_ = counters.low, transfers_ = counters.high;
    open_transfer();
  }

  OXCCL_INLINE bool is_done() const { return unfinished_ == 0; }

  // Polls once, and fills in `move` if there is something to do. False if the queue has failed.
  OXCCL_INLINE bool prepare(Move& move) {
    if (is_done()) return true;
    move.flag = flag_of(messages_), move.peer = peer(), move.call = transfer_->call;
    if (peer() == comm_->rank) {
      move.copy = {own_address(), transfer_->remote + left_.offset, left_.bytes};
      move.motion = kPlainCopy, move.passage = kDirect;
      return true;
    }
    return is_send(transfer_->call) ? prepare_send(move) : prepare_receive(move);
  }

  // A wait is told of only while the whole block gets nowhere. So the host hears of all its queues, or of none.
  OXCCL_INLINE void restart_wait() { spin_ = {}; }

  // After the block has carried out `move`. False if the queue has failed.
  OXCCL_INLINE bool complete(const Move& move) {
    if (move.motion == kIdle) return true;
    if (peer() != comm_->rank && !is_send(transfer_->call)) {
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
  OXCCL_INLINE u32 peer() const { return peer_of(transfer_->call); }
  OXCCL_INLINE u64 own_address() const { return transfer_->address + left_.offset; }
  OXCCL_INLINE u64 counters_address() const {
    return p2p_counters(channel_state(*comm_), peer(), is_send(transfer_->call));
  }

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
  OXCCL_INLINE u64 chunk_bytes() const {
    return uses_ll_ ? left_.bytes : least<u64>(left_.bytes, comm_->p2p_chunk_bytes);
  }

  // Skips transfers of which this block has no share. Block 0 has a share of each, even an empty one.
  OXCCL_INLINE void open_transfer() {
    for (; !is_done(); transfer_++, unfinished_--) {
      left_ = share_of(*comm_, transfer_->call);
      uses_ll_ = share_size(*comm_, bytes_of(transfer_->call)) <= comm_->p2p_ll_bytes;
      if (left_.bytes > 0 || blockIdx.x == 0) return;
    }
  }

  OXCCL_INLINE void advance(u64 bytes) {
    left_ = {left_.offset + bytes, left_.bytes - bytes};
    if (left_.bytes > 0) return;
    store_halves_relaxed(counters_address(), {messages_, ++transfers_});
    transfer_++, unfinished_--;
    open_transfer();
  }

  OXCCL_INLINE void send_header(u64 address_to_pull) const {
    u64 at = header(p2p_area(peer(), comm_->rank));
    send_packet(at, transfer_->call, flag_of(messages_));
    send_packet(at + 16, address_to_pull, flag_of(messages_));
  }

  // Zero if the peer does not map the send's buffer, or not yet.
  OXCCL_INLINE u64 address_at_peer() const {
    if (!(transfer_->remote >> kRemoteIsRowShift)) return transfer_->remote;
    u64 views = transfer_->remote << 1 >> 1, own = own_view(*comm_, views);
    return own ? load_relaxed(views + 8 * peer()) + transfer_->address - own : 0;
  }

  OXCCL_INLINE bool prepare_send(Move& move) {
    u64 unanswered = messages_ - load_acquire(p2p_area(comm_->rank, peer()) + kP2pCredit);
    if (unanswered >= (awaits_pull_ ? 1 : 2)) return spin_.again(*comm_, transfer_->call, peer(), kCredit);
    if (awaits_pull_) {
      awaits_pull_ = false;
      advance(left_.bytes);
    } else if (u64 remote = uses_ll_ ? 0 : address_at_peer()) {
      send_header(remote + left_.offset);
      messages_++;
      awaits_pull_ = true;
    } else {
      // Packets vouch for themselves, so their header can go first.
      if (uses_ll_) send_header(0);
      move.copy = {own_address(), slot(p2p_area(peer(), comm_->rank)), chunk_bytes()};
      move.motion = uses_ll_ ? kSendPackets : kPlainCopy, move.passage = kIntoStaging;
    }
    return true;
  }

  OXCCL_INLINE bool prepare_receive(Move& move) {
    u64 own_area = p2p_area(comm_->rank, peer());
    Pack sent = load_halves_relaxed(header(own_area)), address = load_halves_relaxed(header(own_area) + 16);
    if (!has_arrived(sent, move.flag) || !has_arrived(address, move.flag)) {
      return spin_.again(*comm_, transfer_->call, peer(), kMessage);
    }
    if (!fits(unit_of(sent), transfer_->call)) {
      report_transfer_mismatch(*comm_, kFaultTransferMismatch, transfer_->call, unit_of(sent), transfers_ + 1);
      return false;
    }
    if (!uses_ll_) fence_acquire();
    is_pulling_ = unit_of(address) != 0;
    move.copy = {is_pulling_ ? unit_of(address) : slot(own_area), own_address(),
                 is_pulling_ ? left_.bytes : chunk_bytes()};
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

// By one wave: the row at `offset`, of one unit for each lane.
OXCCL_INLINE bool move_packets(const KernelComm& comm, const Move& move, u32 offset) {
  u32 at = offset + 8 * lane_index(), bytes = u32(move.copy.bytes);
  if (at >= bytes) return true;
  if (move.motion == kSendPackets) {
    send_packet(move.copy.to + 2 * at, load_unit(move.copy.from + at, bytes - at), move.flag);
    return true;
  }
  Pack packet = load_halves_relaxed(move.copy.from + 2 * at);
  if (!await_packet(comm, move.call, move.peer, kMessage, move.copy.from + 2 * at, move.flag, packet)) return false;
  store_unit(move.copy.to + at, bytes - at, unit_of(packet));
  return true;
}

// By the whole block. Sends come first in the list, so no wave waits for packets while it still owes some.
OXCCL_INLINE bool carry_out(const KernelComm& comm, u32 count, bool& has_moved) {
  u64 index = wave_index();
  bool ok = true;
  for (const Move* move = moves; move < moves + count; move++) {
    if (move->motion == kIdle) continue;
    has_moved = true;
    bool is_plain = move->motion == kPlainCopy;
    u64 bytes = move->copy.bytes;
    u64 items = is_plain ? (bytes + kTileBytes - 1) / kTileBytes : (bytes + 8 * kWave - 1) / (8 * kWave);
    for (; index < items; index += kWaves) {
      if (is_plain) move->copy.move_tile(index * kTileBytes, move->passage);
      // A lane whose wait has failed stays with its wave, whose copies need all lanes.
      if (!is_plain) ok = ok && move_packets(comm, *move, u32(index) * 8 * kWave);
    }
    index -= items;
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

// By the whole block: one move of every queue that is ready. False if the block has failed. `ok` turns false for a
// thread that fails last of all, and the caller must put a barrier before the next step.
OXCCL_INLINE bool step_transfers(const KernelComm& comm, Queue& queue, u32 queues, bool& ok) {
  u32 own = queue_of_thread();
  if (own < queues) moves[own].motion = kIdle;
  if (own < queues) ok = ok && queue.prepare(moves[own]);
  // A failed block leaves at once, even with packets promised: the peers' waits end on the failed flag.
  bool has_moved = false;
  if (__syncthreads_or(!ok) || __syncthreads_or(!carry_out(comm, queues, has_moved))) return false;
  if (has_moved) queue.restart_wait();
  if (own < queues) ok = queue.complete(moves[own]);
  return true;
}

// `starts` has the index of each queue's first transfer, and then the number of transfers.
OXCCL_INLINE void run_transfers(const TransferGroup& group, const u8* starts, const Transfer* transfers) {
  const KernelComm& comm = group.comm;
  bool ok = may_start(comm);
  Queue queue;
  queue.open(comm, starts, group.queues, transfers);

  // An all-to-all-v is a collective too, and is matched as one.
  if (group.fingerprint && blockIdx.x == 0) {
    Channel channel(comm, group.fingerprint);
    ok &= channel.open();
    channel.send_headers<kFingerprint + 1>({group.fingerprint}, ok);
    ok = !__syncthreads_or(!(ok && channel.receive_headers<kFingerprint + 1>()));
    if (ok) channel.close();
  }

  do {
    if (!step_transfers(comm, queue, group.queues, ok)) return abandon(comm, transfers, starts[group.queues]);
  } while (__syncthreads_or(!ok || !queue.is_done()));
}

}  // namespace oxccl
