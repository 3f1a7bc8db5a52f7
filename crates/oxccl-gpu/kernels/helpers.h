// Helpers are blocks without a channel, which take shares of the channels' moves.
//
// Across many hosts, a chunk must be large for its messages to be long. So there are few channels, and one block is too
// slow for each. A channel offers a phase's moves as tickets, and takes those that no helper does. It waits only for
// shares that have been taken, so it never needs a helper to be resident.
#pragma once

#include "backlog.h"
#include "moves.h"

namespace oxccl {

// What the block is working on: whose phase, which one, and in how many shares.
__shared__ u32 offer_channel, offer_phase, offer_shares;

OXCCL_INLINE u64 offer_of(u32 channel) { return group().port.offers + kOfferBytes * (1 + channel); }

// The count of the channels that have ended, and of the blocks that have stopped reading it.
OXCCL_INLINE u64 ended_channels() { return group().port.offers; }
OXCCL_INLINE u64 departed_blocks() { return group().port.offers + 128; }

OXCCL_INLINE bool is_helper() { return blockIdx.x - group().collective_blocks < group().helpers; }

// A share has enough to read that it repays its tickets.
OXCCL_INLINE u32 shares_of(const PhaseArgs& phase) {
  if (!group().helpers || chunk.flag) return 1;
  u64 worthwhile = u64(phase.read_pieces) * chunk.piece_bytes / kHelperShareBytes;
  return worthwhile > 1 ? u32(least<u64>(worthwhile, 1 + group().helpers)) : 1;
}

// By the whole block of a channel. The tickets count up to zero, so that a word at rest has none.
OXCCL_COLD void offer_moves(u32 phase, u32 shares) {
  u64 offer = offer_of(blockIdx.x);
  OXCCL_ROLLED for (u32 i = threadIdx.x; i < group_comm.ranks * kHeaderFields; i += kThreads) {
    store_relaxed(offer + kOfferHeaders + 8 * i, headers[i / kHeaderFields][i % kHeaderFields]);
  }
  if (threadIdx.x == 0) {
    offer_channel = blockIdx.x, offer_phase = phase, offer_shares = shares;
    u64 bucket = reinterpret_cast<const u8*>(chunk.bucket) - group_data;
    store_halves_relaxed(offer + kOfferChunk, {chunk.begin, chunk.end});
    store_halves_relaxed(offer + kOfferChunk + 16, {chunk.inbox, chunk.net});
    store_halves_relaxed(offer + kOfferChunk + 32, {chunk.outbox, bucket << 32 | chunk.piece_bytes});
    store_relaxed(offer + kOfferChunk + 48, u64(phase) << 32 | shares);
    store_relaxed(offer + kOfferDone, 0);
  }
  __syncthreads();
  if (threadIdx.x == 0) store_release(offer + kOfferTickets, 0u - shares);
}

// By the whole block of a helper that has a ticket. The offer stays as it is until that share is done.
OXCCL_INLINE void read_offer() {
  u64 offer = offer_of(offer_channel);
  OXCCL_ROLLED for (u32 i = threadIdx.x; i < group_comm.ranks * kHeaderFields; i += kThreads) {
    headers[i / kHeaderFields][i % kHeaderFields] = load_relaxed(offer + kOfferHeaders + 8 * i);
  }
  if (threadIdx.x != 0) return;
  Pack range = load_halves_relaxed(offer + kOfferChunk), areas = load_halves_relaxed(offer + kOfferChunk + 16);
  Pack rest = load_halves_relaxed(offer + kOfferChunk + 32);
  u64 phase = load_relaxed(offer + kOfferChunk + 48);
  chunk.bucket = group_at<BucketArgs>(u32(rest.high >> 32));
  chunk.begin = range.low, chunk.end = range.high, chunk.inbox = areas.low, chunk.net = areas.high;
  chunk.outbox = rest.low, chunk.piece_bytes = u32(rest.high), chunk.number = chunk.flag = 0;
  offer_phase = u32(phase >> 32), offer_shares = u32(phase);
}

// By the whole block: tries for a ticket of `offer_channel`, and readies `chunk` for its share.
OXCCL_INLINE bool take_ticket() {
  int ticket = 0;
  if (threadIdx.x == 0) {
    ticket = int(fetch_increment(offer_of(offer_channel) + kOfferTickets));
    fence_acquire();
  }
  if (!__syncthreads_or(ticket < 0)) return false;
  if (is_helper()) read_offer();
  if (threadIdx.x == 0) chunk.first_wave = ~ticket * kWaves, chunk.waves = offer_shares * kWaves;
  __syncthreads();
  return true;
}

enum Taken : u32 { kShare, kNoMore, kTransfersFailed };

// By the whole block. A channel gets a share of its own offer, if one is left. A helper waits for any channel's until
// all have ended, and serves its transfers meanwhile.
OXCCL_COLD Taken take_share() {
  for (bool helps = is_helper();; relax()) {
    bool is_offered = !helps;
    if (helps && threadIdx.x < group().collective_blocks) {
      is_offered = int(load_relaxed(offer_of(threadIdx.x) + kOfferTickets)) < 0;
      if (is_offered) offer_channel = threadIdx.x;
    }
    if (__syncthreads_or(is_offered) && take_ticket()) return kShare;
    if (!helps) return kNoMore;
    if (__syncthreads_or(threadIdx.x == 0 && u32(load_relaxed(ended_channels())) == group().collective_blocks))
      return kNoMore;
    if (backlog && (__syncthreads_or(!may_start(group_comm)) || !serve_transfers(false))) return kTransfersFailed;
  }
}

// By the whole block, after its share's moves.
OXCCL_INLINE void finish_share() {
  u64 done = offer_of(offer_channel) + kOfferDone;
  __syncthreads();
  if (threadIdx.x != 0) return;
  fence_release();
  fetch_increment(done);
}

// By the whole block of a channel, once its tickets are gone. A barrier must follow.
OXCCL_INLINE void await_helpers(u32 shares) {
  while (threadIdx.x == 0 && u32(load_acquire(offer_of(blockIdx.x) + kOfferDone)) < shares) relax();
}

// By every block of a launch that has helpers, after its collectives.
OXCCL_INLINE void leave_helpers() {
  if (!group().helpers || threadIdx.x != 0) return;
  if (has_collectives()) fetch_increment(ended_channels());
  fence_release();
  if (fetch_increment(departed_blocks()) != gridDim.x - 1) return;
  fence_acquire();
  store_relaxed(ended_channels(), 0);
  store_relaxed(departed_blocks(), 0);
}

// By the whole block: the moves of `phase` or, for a helper, those of all channels. Both go through this one loop, so
// that the moves are compiled once. False for a thread whose wait has failed.
OXCCL_INLINE bool run_shares(const PhaseArgs* phase) {
  u32 shares = is_helper() ? 0 : shares_of(*phase);
  if (shares > 1) offer_moves(u32(reinterpret_cast<const u8*>(phase) - group_data), shares);
  Taken taken = kShare;
  while (shares == 1 || (taken = take_share()) == kShare) {
    bool has_moved = run_moves(shares == 1 ? *phase : *group_at<PhaseArgs>(offer_phase));
    if (shares == 1) return has_moved;
    finish_share();
  }
  if (shares > 1) await_helpers(shares);
  return taken != kTransfersFailed;
}

}  // namespace oxccl
