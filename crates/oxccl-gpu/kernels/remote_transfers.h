// Sends and receives between hosts, by the protocol that `oxccl_plan::net` describes. Each of the first few blocks
// carries one stripe. A queue's state is in device memory, so a group may have any number of them.
#pragma once

#include "group.h"
#include "transfers.h"

namespace oxccl {

// How many queues a block serves at a time.
constexpr u32 kRemoteBatch = 32;

// One stripe of the transfers in one direction between this rank and one peer.
class RemoteQueue {
  RemoteState& state_;
  const Transfer* transfer_;
  const u32 number_, end_;

 public:
  // With `is_fresh`, the queue is at the start of the group.
  OXCCL_INLINE RemoteQueue(u32 number, bool is_fresh)
      : state_(state_of(number)), number_(number), end_(group_at<u32>(group().remote.starts)[number + 1]) {
    if (is_fresh) {
      state_.next = group_at<u32>(group().remote.starts)[number];
      state_.tickets[0] = state_.tickets[1] = 0;
      if (blockIdx.x == 0) show_started();
      open_transfer();
    }
    transfer_ = group_at<Transfer>(group().remote.transfers) + state_.next;
  }

  OXCCL_INLINE bool is_done() const { return state_.next == end_; }

  // Polls once, and fills in a copy, a put to follow it, or both. False if the queue has failed.
  OXCCL_INLINE bool prepare(Move& move, NetPut& put) {
    if (is_done()) return true;
    put.peer = kNoPeer;
    bool ok = true, has_moved = is_send(transfer_->call) ? prepare_send(move, put) : prepare_receive(move, put, ok);
    Spin spin = {state_.misses, state_.verdict};
    ok = ok && (has_moved || spin.again_for_remote(group_comm, transfer_->call, peer(), message_number()));
    state_.misses = has_moved ? 0 : spin.misses, state_.verdict = has_moved ? u32(kKeepWaiting) : spin.verdict;
    if (has_moved && state_.has_header && state_.moved == share().bytes) {
      state_.next++, state_.transfers++;
      open_transfer();
    }
    if (blockIdx.x == 0 && (is_send(transfer_->call) ? state_.misses == kSpinsPerCheck : is_done())) show_credit();
    return ok;
  }

  // Notes the put that reads the slot which was last filled.
  OXCCL_INLINE void note_ticket(u64 ticket) { state_.tickets[state_.turn ^ 1] = ticket + 1; }

  static constexpr u32 kNoPeer = ~0u;

  // This block's part of a message.
  static OXCCL_INLINE Piece share_of(u64 call) {
    const Port& port = group().port;
    u64 bytes = bytes_of(call), even = ((bytes + port.stripes - 1) / port.stripes + 127) / 128 * 128;
    return Piece{0, bytes}.part(blockIdx.x, even > kStripeBytes ? even : kStripeBytes);
  }

 private:
  static OXCCL_INLINE RemoteState& state_of(u32 number) {
    const Group& all = group();
    u64 call = group_at<Transfer>(all.remote.transfers)[group_at<u32>(all.remote.starts)[number]].call;
    u64 index = (u64(peer_of(call)) * 2 + is_send(call)) * all.port.stripes + blockIdx.x;
    return reinterpret_cast<RemoteState*>(all.port.state + kPortStateBytes * all.port.channels)[index];
  }

  // For the search for deadlocks, which must not take a message that is on its way for one that was never sent.
  OXCCL_INLINE void show_started() const {
    u64 call = group_at<Transfer>(group().remote.transfers)[state_.next].call;
    store_halves_relaxed(shown_of(call), {state_.transfers + (end_ - state_.next), is_send(call) ? 0 : ~0ull});
  }

  // Nor a credit. Finished receives show the last that they gave. A send that has waited long shows the least that lets
  // it end, or the most if it needs its receive.
  OXCCL_INLINE void show_credit() const {
    u64 cells_in_use = state_.is_open ? 0 : state_.cells + cells();
    u64 wanted = is_eager() ? cells_in_use - least<u64>(cells_in_use, kRingCells) : ~0ull;
    store_relaxed(shown_of(transfer_->call) + 8, is_send(transfer_->call) ? wanted : state_.credit);
  }

  static OXCCL_INLINE u64 shown_of(u64 call) {
    return group().port.done + kPortDoneBytes * group().port.channels + 16 * (2 * peer_of(call) + is_send(call));
  }

  OXCCL_INLINE u32 peer() const { return peer_of(transfer_->call); }
  // Only the first stripe is in every message.
  OXCCL_INLINE u64 message_number() const { return load_relaxed(u64(&(&state_ - blockIdx.x)->transfers)) + 1; }
  OXCCL_INLINE Piece share() const { return share_of(transfer_->call); }
  OXCCL_INLINE u64 own_address() const { return transfer_->address + share().offset + state_.moved; }
  OXCCL_INLINE bool is_eager() const { return bytes_of(transfer_->call) <= kEagerCells * group().port.cell_bytes; }
  OXCCL_INLINE u32 cells() const {
    u32 bytes = is_eager() ? u32(bytes_of(transfer_->call)) : 0;
    return bytes ? (bytes - 1) / group().port.cell_bytes + 1 : 1;
  }

  // Offsets in a net buffer: of the block that `writer` writes there, and of a stripe's words in that.
  static OXCCL_INLINE u64 block_of(u32 writer) { return group().port.peers + u64(writer) * group().port.peer_bytes; }
  static OXCCL_INLINE u64 grant_of(u32 writer, u64 chunk) {
    return block_of(writer) + kPeerStripes + 32 * blockIdx.x + 8 * (chunk % 2);
  }
  static OXCCL_INLINE u64 arrival_of(u32 writer, u64 chunk) { return grant_of(writer, chunk) + 16; }
  OXCCL_INLINE u64 header_of(u32 writer) const {
    return block_of(writer) + kPeerHeaders + 8 * (state_.transfers % kRingCells);
  }
  OXCCL_INLINE u64 cell_of(u32 writer) const {
    return block_of(writer) + kPeerRing + state_.cells % kRingCells * group().port.cell_bytes;
  }
  static OXCCL_INLINE u64 pool(bool is_send) { return group().port.pools + (2 * blockIdx.x + is_send) * kPoolBytes; }
  static OXCCL_INLINE u64 read(u64 offset) { return load_acquire(group().port.net + offset); }

  // Where this queue's slot starts in its pool. Sends come first among the queues.
  OXCCL_INLINE u32 slot(bool is_send, u64 turn) const {
    return (2 * (is_send ? number_ : number_ - group().remote_sends) + turn % 2) * group().slot_bytes[is_send];
  }

  // Skips transfers of which this block has no share. Block 0 has every header.
  OXCCL_INLINE void open_transfer() {
    const Transfer* transfers = group_at<Transfer>(group().remote.transfers);
    while (!is_done() && blockIdx.x > 0 && share_of(transfers[state_.next].call).bytes == 0) state_.next++;
    state_.moved = state_.granted = 0, state_.has_header = blockIdx.x > 0, state_.is_open = 0;
  }

  // A message has its header or a grant, and may take several puts of a slot each.
  OXCCL_INLINE bool open_message() {
    u32 rank = group().port.rank;
    if (!state_.has_header) {
      if (state_.cells + cells() - state_.credit > kRingCells) state_.credit = read(block_of(peer()) + kPeerCredit);
      if (state_.cells + cells() - state_.credit > kRingCells) return false;
      constexpr u32 kShift = kCountBits + kRootShift;
      state_.to = cell_of(rank), state_.signal = header_of(rank), state_.cells += cells();
      state_.value = transfer_->call % (1ull << kShift) | (state_.transfers + 1) << kShift;
      state_.granted = is_eager() ? share().bytes : 0;
    } else {
      u64 grant = read(grant_of(peer(), state_.chunks));
      if (grant >> 48 != u16(state_.chunks + 1)) return false;
      state_.to = pool(false) + (grant >> 24) % (1u << 24), state_.signal = arrival_of(rank, state_.chunks);
      state_.value = in_round(bytes_of(transfer_->call), ++state_.chunks);
      state_.granted = least(state_.moved + grant % (1u << 24), share().bytes);
    }
    state_.is_open = 1;
    return true;
  }

  OXCCL_INLINE bool prepare_send(Move& move, NetPut& put) {
    if (!state_.is_open && !open_message()) return false;
    if (!port_channel.has_done(state_.tickets[state_.turn])) return false;
    u64 from = pool(true) + slot(true, state_.turn),
        bytes = least<u64>(state_.granted - state_.moved, group().slot_bytes[1]);
    bool is_last = state_.moved + bytes == state_.granted;
    move.copy = {own_address(), group().port.net + from, bytes};
    move.motion = kPlainCopy, move.passage = kDirect;
    put = {from, state_.to, bytes, state_.signal, state_.value, peer(), is_last};
    state_.moved += bytes, state_.to += bytes, state_.turn ^= 1;
    if (is_last) state_.is_open = 0, state_.has_header = 1;
    return true;
  }

  OXCCL_INLINE bool prepare_receive(Move& move, NetPut& put, bool& ok) {
    u32 rank = group().port.rank, slot_bytes = group().slot_bytes[0];
    u64 call = transfer_->call, from, bytes = share().bytes;
    if (!is_eager() && state_.granted < bytes && state_.grants - state_.chunks < 2) {
      u64 length = least<u64>(bytes - state_.granted, slot_bytes);
      u64 grant = (state_.grants + 1) << 48 | u64(slot(false, state_.grants)) << 24 | length;
      put = {0, 0, 0, grant_of(rank, state_.grants++), grant, peer(), true};
      state_.granted += length;
      return true;
    }
    if (!state_.has_header) {
      u64 header = read(header_of(peer()));
      if (header == 0 || peer_of(header) != (state_.transfers + 1) % kMaxWorld) return false;
      if (!fits(header, call)) {
        report_transfer_mismatch(group_comm, kFaultRemoteTransferMismatch, call, header, state_.transfers + 1);
        return ok = false;
      }
      from = cell_of(peer()), bytes = is_eager() ? bytes : 0;
      u64 before = state_.cells;
      state_.cells += cells(), state_.has_header = 1;
      if (before / kEagerCells != state_.cells / kEagerCells) {
        put = {0, 0, 0, block_of(rank) + kPeerCredit, state_.credit = state_.cells, peer(), true};
      }
    } else {
      if (read(arrival_of(peer(), state_.chunks)) != in_round(bytes_of(call), state_.chunks + 1)) return false;
      from = pool(false) + slot(false, state_.chunks++), bytes = least<u64>(bytes - state_.moved, slot_bytes);
    }
    move.copy = {group().port.net + from, own_address(), bytes};
    move.motion = kPlainCopy, move.passage = kDirect;
    state_.moved += bytes;
    return true;
  }
};

// By the whole block: one step of every queue that is ready. False if the block has failed; otherwise `is_busy` says
// whether any has more to do.
OXCCL_INLINE bool step_remote_transfers(bool is_fresh, bool& is_busy) {
  __shared__ NetPut puts[kRemoteBatch];
  u32 own = queue_of_thread(), queues = group().remote.queues;
  is_busy = false;
  OXCCL_ROLLED for (u32 first = 0; first < queues; first += kRemoteBatch) {
    u32 count = least(queues - first, kRemoteBatch);
    bool ok = true, has_more = false;
    if (own < count) {
      RemoteQueue queue(first + own, is_fresh);
      moves[own].motion = kIdle, puts[own].peer = RemoteQueue::kNoPeer;
      ok = queue.prepare(moves[own], puts[own]);
      count_tiles(own);
      has_more = !queue.is_done();
    }
    if (__syncthreads_or(!ok)) return false;
    bool has_moved = false;
    carry_out<false>(group_comm, count, has_moved);
    is_busy |= __syncthreads_or(has_more);
    u32 before = 0, total = 0;
    if (own < count) {
      OXCCL_ROLLED for (u32 i = 0; i < count; i++) {
        bool posts = puts[i].peer != RemoteQueue::kNoPeer;
        before += posts && i < own, total += posts;
      }
      if (puts[own].peer != RemoteQueue::kNoPeer) {
        ok = port_channel.post(before, puts[own]);
        if (first + own < group().remote_sends)
          RemoteQueue(first + own, false).note_ticket(port_channel.tickets + before);
      }
    }
    if (__syncthreads_or(!ok)) return false;
    if (threadIdx.x == 0) port_channel.tickets += total;
  }
  return true;
}

}  // namespace oxccl
