// A block's part in returning the experts' rows to their tokens' ranks, and in adding up those that come back.
//
// The route is the caller's memory, so every number from it is checked before it is used.
#pragma once

#include "expert_block.h"
#include "formats.h"

namespace oxccl {

class Combine : ExpertBlock {
  // The number of the dispatch.
  u32 stamp_ = 0;

 public:
  explicit OXCCL_INLINE Combine(const ExpertArgs& args) : ExpertBlock(args) {}

  OXCCL_INLINE void run() {
    stamp_ = load<u32>(args_.route);
    const u32 tag = load<u32>(args_.route + 4), tokens = load<u32>(args_.route + 8);
    bool ok = open() && (threadIdx.x != 0 || check(tag == args_.route_tag && tokens == args_.tokens));
    ok = !__syncthreads_or(!ok) && run_rounds() && (!args_.receives || close());
    if (ok) return;
    announce_failure(comm_);
    if (args_.receives) poison(output_row(begin_), u64(end_ - begin_) * args_.row_bytes, args_.data_type);
  }

 private:
  OXCCL_INLINE bool check(bool is_sound) const { return is_sound || refuse(kFaultBadRoute, 0, 0); }
  OXCCL_INLINE u64 output_row(u32 token) const { return args_.output + u64(token) * args_.row_bytes; }
  OXCCL_INLINE u32 id_slots() const { return args_.block_tokens * args_.top_k; }

  // Rows for this rank are then read where they are. Between two halves, DeepEP's callers may reuse that memory.
  OXCCL_INLINE bool is_whole() const { return args_.sends && args_.receives; }

  // Offsets in a window.
  OXCCL_INLINE u64 return_slot(u32 slot) const {
    return args_.areas + area_shift() + u64(blockIdx.x * args_.return_slots + slot) * args_.row_bytes;
  }
  OXCCL_INLINE u64 relay_slot(u32 slot) const {
    return args_.relays + u64(blockIdx.x * id_slots() + slot) * args_.row_bytes;
  }

  // Round 0 is the sending half, and one more round after the plan's adds up this rank's tokens. They share one loop so
  // that the code for rows and for sums is compiled once.
  OXCCL_INLINE bool run_rounds() {
    const u32 last = args_.receives ? args_.rounds + 1 : 0;
    OXCCL_ROLLED for (u32 round = !args_.sends; round <= last; round++) {
      if (round == 1 && !await_headers()) return false;
      if (round <= args_.rounds && !((round < 2 || meet_host()) && send_rows(round))) return false;
      if (!(round ? add_up(round) : signal_ranks())) return false;
    }
    return true;
  }

  // A barrier of the counterparts on this host.
  OXCCL_INLINE bool meet_host() {
    __syncthreads();
    channel_.signal();
    return !__syncthreads_or(!channel_.await_signals());
  }

  // `rank_words` has the first return slot of each turn's rank.
  OXCCL_INLINE bool send_rows(u32 round) const {
    bool ok = true;
    OXCCL_ROLLED for (u32 turn = threadIdx.x; ok && turn < args_.ranks; turn += kThreads) {
      const u32 rank = rank_in_turn(turn);
      const u32 slot = rank_words[0][turn] = load<u32>(route_run(rank)), rows = load<u32>(route_run(rank) + 4);
      const bool is_due = (!args_.rounds || peer(rank).round == round) && !(rank == args_.rank && is_whole());
      run_starts[turn + 1] = is_due ? rows : 0;
      ok = check(rows <= args_.list_len && slot <= id_slots() - rows);
    }
    if (__syncthreads_or(!ok)) return false;
    add_up_runs();
    const bool has_puts = args_.ring && !args_.rounds;
    const u32 step = has_puts ? least(kStep, args_.outbox_rows) : kStep;
    OXCCL_ROLLED for (u32 first = 0; first < run_starts[args_.ranks]; first += step) {
      const u32 rows = least(step, run_starts[args_.ranks] - first);
      if ((has_puts && first > 0 && !flush()) || !place_rows(round, first, rows)) return false;
      copy_rows(rows, 1, false);
      __syncthreads();
      if (has_puts && !put_rows(first, rows)) return false;
    }
    return true;
  }

  // A held sender's signal follows its sums instead.
  OXCCL_INLINE bool signal_ranks() const {
    bool ok = true;
    OXCCL_ROLLED for (u32 turn = threadIdx.x; ok && turn < args_.ranks; turn += kThreads) {
      const u32 rank = rank_in_turn(turn);
      if (const ExpertPeer to = peer(rank); to.window) {
        store_release(to.window + signal_from(args_.rank), signal_value(stamp_));
      } else if (!is_held(to)) {
        ok = put(rank, 0, 0, 0, signal_value(stamp_));
      }
    }
    return !__syncthreads_or(!ok);
  }

  // A thread for each row.
  OXCCL_INLINE bool place_rows(u32 round, u32 first, u32 rows) const {
    bool ok = true;
    if (const u32 own = threadIdx.x; own < rows) {
      const u32 turn = run_of(first + own), rank = rank_in_turn(turn), index = first + own - run_starts[turn];
      const u32 row = load<u32>(route_row(rank, index)), slot = rank_words[0][turn] + index;
      const ExpertPeer to = peer(rank);
      step_from[own] = args_.input + u64(row) * args_.row_bytes;
      step_to[own] = round       ? to.holder + relay_slot(slot)
                     : to.window ? to.window + return_slot(slot)
                                 : args_.window + outbox() + own * args_.row_bytes;
      ok = check(row < args_.matrices * args_.room);
    }
    return !__syncthreads_or(!ok);
  }

  // One put for each rank on another host that has rows in the step.
  OXCCL_INLINE bool put_rows(u32 first, u32 rows) const {
    bool ok = true;
    OXCCL_ROLLED for (u32 turn = threadIdx.x; ok && turn < args_.ranks; turn += kThreads) {
      const u32 rank = rank_in_turn(turn), start = run_starts[turn];
      const u32 begin = start > first ? start : first, end = least(run_starts[turn + 1], first + rows);
      if (begin >= end || peer(rank).window) continue;
      ok = put(rank, return_slot(rank_words[0][turn] + begin - start), outbox() + (begin - first) * args_.row_bytes,
               (end - begin) * args_.row_bytes, 0);
    }
    return !__syncthreads_or(!ok);
  }

  // Adds up this rank's tokens, or those of the round's held sender. The outbox has room for all of those.
  OXCCL_INLINE bool add_up(u32 round) {
    const bool is_own = round > args_.rounds;
    const u32 sender = is_own ? kRouteNone : load_invariant(args_.held + 8 * (round - 1));
    const u32 all = is_own ? end_ - begin_ : sender == kRouteNone ? 0 : load<u32>(route_held(round));
    if (!is_own && __syncthreads_or(!check(all <= args_.block_tokens))) return false;
    const u32 step = kStep / padded_top_k();
    OXCCL_ROLLED for (u32 first = 0; first == 0 || first < all; first += step) {
      const u32 tokens = least(step, all - first);
      const u64 words = (is_own ? route_slot(begin_ * args_.top_k) : route_held(round) + 4) + 4 * first * args_.top_k;
      // The first terms are looked up while their rows are on the way.
      if (!place_terms(is_own, words, (begin_ + first) * args_.top_k, tokens)) return false;
      if (first == 0 && !(is_own ? await_senders(stamp_, false) : meet_host() && flush())) return false;
      const u64 draft = outbox() + u64(first) * args_.row_bytes;
      const u64 to = is_own ? output_row(begin_ + first) : args_.window + draft;
      args_.data_type == kTypeBf16 ? add_terms<Bf16>(to, tokens) : add_terms<F16>(to, tokens);
      __syncthreads();
      if (sender == kRouteNone) continue;
      const u64 signal = first + step < all ? 0 : signal_value(stamp_), bytes = tokens * args_.row_bytes;
      if (__syncthreads_or(threadIdx.x == 0 && !put(sender, return_slot(args_.sums + first), draft, bytes, signal))) {
        return false;
      }
    }
    return true;
  }

  OXCCL_INLINE u32 padded_top_k() const { return (args_.top_k + kLoadsInFlight - 1) / kLoadsInFlight * kLoadsInFlight; }

  // A thread for each id, padded to whole batches of loads, leaves the address of its term and its weight, or zeros.
  OXCCL_INLINE bool place_terms(bool is_own, u64 words, u32 first_weight, u32 tokens) const {
    bool ok = true;
    if (const u32 own = threadIdx.x, k = own % padded_top_k(); own < tokens * padded_top_k()) {
      const u32 entry = own / padded_top_k() * args_.top_k + k;
      u32 word = kRouteNone, weight = bit_cast<u32>(1.0f);
      if (k < args_.top_k) word = load<u32>(words + 4 * entry);
      if (k < args_.top_k && args_.weights) weight = load<u32>(args_.weights + 4 * (first_weight + entry));
      const u32 slot = word & ~kRouteRepeated, index = slot - load<u32>(route_run(args_.rank));
      const u32 kept = is_own && is_whole() ? least(load<u32>(route_run(args_.rank) + 4), args_.list_len) : 0;
      const bool counts = word != kRouteNone && (args_.weights || word == slot);
      u64 from = args_.window + (is_own ? return_slot(slot) : relay_slot(slot));
      bool is_sound = slot < (is_own ? args_.return_slots : id_slots());
      if (counts && index < kept) {
        const u32 row = load<u32>(route_row(args_.rank, index));
        from = args_.input + u64(row) * args_.row_bytes, is_sound = row < args_.matrices * args_.room;
      }
      step_from[own] = counts ? from : 0, step_words[0][own] = counts ? weight : 0;
      ok = check(!counts || is_sound);
    }
    return !__syncthreads_or(!ok);
  }

  // A lane has one pack of a token, and adds its terms in the order of their ids. An absent term is +0 times 0, which
  // changes no sum that has started from +0.
  template <class Format>
  OXCCL_INLINE void add_terms(u64 to, u32 tokens) const {
    const u32 packs = args_.row_bytes / sizeof(Pack);
    OXCCL_ROLLED for (u32 item = threadIdx.x; item < tokens * packs; item += kThreads) {
      const u32 start = item / packs * padded_top_k(), at = item % packs * sizeof(Pack);
      float sums[8] = {};
      OXCCL_ROLLED for (u32 entry = start; entry < start + args_.top_k; entry += kLoadsInFlight) {
        Pack terms[kLoadsInFlight] = {};
        OXCCL_UNROLL for (u32 i = 0; i < kLoadsInFlight; i++) {
          if (const u64 from = step_from[entry + i]) terms[i] = load<Pack>(from + at);
        }
        OXCCL_UNROLL for (u32 i = 0; i < kLoadsInFlight; i++) {
          float values[8];
          Format::widen(terms[i].low, values), Format::widen(terms[i].high, values + 4);
          const float weight = bit_cast<float>(step_words[0][entry + i]);
          OXCCL_UNROLL for (u32 e = 0; e < 8; e++) sums[e] += values[e] * weight;
        }
      }
      store(to + u64(item) * sizeof(Pack), Pack{Format::narrow(sums), Format::narrow(sums + 4)});
    }
  }
};

}  // namespace oxccl
