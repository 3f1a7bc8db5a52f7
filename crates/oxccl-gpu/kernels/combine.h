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
    ok = !__syncthreads_or(!ok) && (!args_.sends || send()) && (!args_.receives || (receive() && close()));
    if (ok) return;
    announce_failure(comm_);
    if (args_.receives) poison(output_row(begin_), u64(end_ - begin_) * args_.row_bytes, args_.data_type);
  }

 private:
  OXCCL_INLINE bool check(bool is_sound) const { return is_sound || refuse(kFaultBadRoute, 0, 0); }
  OXCCL_INLINE u64 output_row(u32 token) const { return args_.output + u64(token) * args_.row_bytes; }
  OXCCL_INLINE u32 return_slots() const { return args_.block_tokens * args_.top_k; }

  // Its offset in a window.
  OXCCL_INLINE u64 return_slot(u32 slot) const {
    return args_.areas + area_shift() + u64(blockIdx.x * return_slots() + slot) * args_.row_bytes;
  }

  // `rank_words` has the first return slot of each turn's rank.
  OXCCL_INLINE bool send() const {
    bool ok = true;
    OXCCL_ROLLED for (u32 turn = threadIdx.x; ok && turn < args_.ranks; turn += kThreads) {
      const u64 run = route_run(rank_in_turn(turn));
      const u32 slot = rank_words[0][turn] = load<u32>(run), rows = run_starts[turn + 1] = load<u32>(run + 4);
      ok = check(rows <= args_.list_len && slot <= return_slots() - rows);
    }
    if (__syncthreads_or(!ok)) return false;
    add_up_runs();
    const u32 step = args_.ring ? least<u64>(kStep, args_.outbox_bytes / args_.row_bytes) : kStep;
    OXCCL_ROLLED for (u32 first = 0; first < run_starts[args_.ranks]; first += step) {
      const u32 rows = least(step, run_starts[args_.ranks] - first);
      if ((first > 0 && !flush()) || !place_rows(first, rows)) return false;
      copy_rows(rows, 1, false);
      __syncthreads();
      if (args_.ring && !put_rows(first, rows)) return false;
    }
    OXCCL_ROLLED for (u32 turn = threadIdx.x; ok && turn < args_.ranks; turn += kThreads) {
      const u32 rank = rank_in_turn(turn);
      if (const u64 window = peer(rank).window) {
        store_release(window + signal_from(args_.rank), signal_value(stamp_));
      } else {
        ok = put(rank, 0, 0, 0, signal_value(stamp_));
      }
    }
    return !__syncthreads_or(!ok);
  }

  // A thread for each row.
  OXCCL_INLINE bool place_rows(u32 first, u32 rows) const {
    bool ok = true;
    if (const u32 own = threadIdx.x; own < rows) {
      const u32 turn = run_of(first + own), rank = rank_in_turn(turn), index = first + own - run_starts[turn];
      const u32 row = load<u32>(route_row(rank, index));
      const u64 window = peer(rank).window;
      step_from[own] = args_.input + u64(row) * args_.row_bytes;
      step_to[own] =
          window ? window + return_slot(rank_words[0][turn] + index) : args_.window + outbox() + own * args_.row_bytes;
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

  OXCCL_INLINE bool receive() const {
    if (!await_senders(stamp_, false)) return false;
    const u32 step = kStep / padded_top_k();
    OXCCL_ROLLED for (u32 first = begin_; first < end_; first += step) {
      const u32 tokens = least(step, end_ - first);
      if (!place_terms(first, tokens)) return false;
      args_.data_type == kTypeBf16 ? add_terms<Bf16>(first, tokens) : add_terms<F16>(first, tokens);
      __syncthreads();
    }
    return true;
  }

  OXCCL_INLINE u32 padded_top_k() const { return (args_.top_k + kLoadsInFlight - 1) / kLoadsInFlight * kLoadsInFlight; }

  // A thread for each id, padded to whole batches of loads, leaves the address of its term and its weight, or zeros.
  OXCCL_INLINE bool place_terms(u32 first, u32 tokens) const {
    bool ok = true;
    if (const u32 own = threadIdx.x, k = own % padded_top_k(); own < tokens * padded_top_k()) {
      const u32 entry = (first + own / padded_top_k()) * args_.top_k + k;
      u32 word = kRouteNone, weight = bit_cast<u32>(1.0f);
      if (k < args_.top_k) word = load<u32>(route_slot(entry));
      if (k < args_.top_k && args_.weights) weight = load<u32>(args_.weights + 4 * entry);
      const u32 slot = word & ~kRouteRepeated;
      const bool counts = word != kRouteNone && (args_.weights || word == slot);
      step_from[own] = counts ? args_.window + return_slot(slot) : 0, step_words[0][own] = counts ? weight : 0;
      ok = check(!counts || slot < return_slots());
    }
    return !__syncthreads_or(!ok);
  }

  // A lane has one pack of a token, and adds its terms in the order of their ids. An absent term is +0 times 0, which
  // changes no sum that has started from +0.
  template <class Format>
  OXCCL_INLINE void add_terms(u32 first, u32 tokens) const {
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
      store(output_row(first) + u64(item) * sizeof(Pack), Pack{Format::narrow(sums), Format::narrow(sums + 4)});
    }
  }
};

}  // namespace oxccl
