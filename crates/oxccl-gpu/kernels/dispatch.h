// A block's part in sending tokens to their experts' ranks, and in laying out those that come.
#pragma once

#include "expert_block.h"
#include "quantize.h"

namespace oxccl {

// A sender has for each bin its total, and in the upper half the tokens ahead of the present step. A receiver has for
// each sender and own bin the first row.
__shared__ u32 tallies[kMaxExperts];

class Dispatch : ExpertBlock {
  // An id's key has its bin, its rank and its carrier, and whether it is the token's first for the bin and the carrier.
  static constexpr u32 kBinBits = 0xfff, kRankShift = 12, kRankBits = 0xff << kRankShift, kCarrierShift = 20;
  static constexpr u32 kCarrierBits = 0xff << kCarrierShift, kLeads = 1 << 28, kOpens = 1 << 29, kNoKey = 1 << 30;
  static constexpr u32 kAhead = 1 << 16, kNoId = 0xffff;
  static_assert(kMaxExperts <= kBinBits && kMaxExpertRanks <= 256);

 public:
  explicit OXCCL_INLINE Dispatch(const ExpertArgs& args) : ExpertBlock(args) {}

  OXCCL_INLINE void run() {
    bool ok = open();
    if (args_.sends) clear_tallies();
    ok = !__syncthreads_or(!ok) && (!args_.sends || send()) && (!args_.receives || (receive() && close()));
    if (!ok) abandon();
  }

 private:
  OXCCL_INLINE u32 bins() const { return args_.ranks * args_.rank_bins; }
  OXCCL_INLINE u32 groups() const { return args_.hidden / kScaleGroup; }
  OXCCL_INLINE u32 step_tokens() const { return kStep / args_.top_k; }
  OXCCL_INLINE u64 id_at(u32 entry) const { return load<u64>(args_.ids + 8 * entry); }

  // Offsets in a header, and in a slot.
  OXCCL_INLINE u32 run_in_header(u32 rank) const { return 4 * (kExpertHeaderRuns + 2 * rank); }
  OXCCL_INLINE u32 total_in_header(u32 bin) const { return run_in_header(args_.ranks) + 4 * bin; }
  OXCCL_INLINE u32 record_in_slot(u32 k) const { return args_.row_bytes + sizeof(Pack) * k; }
  OXCCL_INLINE u32 scale_in_slot(u32 group) const { return record_in_slot(args_.top_k) + 4 * group; }

  OXCCL_INLINE u64 message_shift() const { return area_shift() + blockIdx.x * args_.message_bytes; }
  OXCCL_INLINE u64 message_from(u32 sender) const { return peer(sender).inbox + message_shift(); }
  OXCCL_INLINE u64 message_to(u32 rank) const {
    const ExpertPeer to = peer(rank);
    return to.window ? to.landing + message_shift() : args_.window + outbox() + to.draft;
  }

  OXCCL_INLINE void clear_tallies() const {
    OXCCL_ROLLED for (u32 bin = threadIdx.x; bin < bins(); bin += kThreads) tallies[bin] = 0;
    OXCCL_ROLLED for (u32 rank = threadIdx.x; rank < args_.ranks; rank += kThreads) {
      run_starts[rank + 1] = rank_words[0][rank] = rank_words[1][rank] = 0;
    }
  }

  // Every block reads all of the rank's ids, which spares the grid a barrier.
  OXCCL_INLINE bool tally() const {
    bool ok = true;
    OXCCL_ROLLED for (u32 entry = threadIdx.x; ok && entry < args_.tokens * args_.top_k; entry += kThreads) {
      const u64 id = id_at(entry);
      const u32 token = entry / args_.top_k, bin = u32(id) / args_.bin_experts;
      if (id >= args_.ranks * args_.rank_experts) {
        ok = id == ~0ull || refuse(kFaultBadId, token, id);
        continue;
      }
      bool is_repeated = false;
      OXCCL_ROLLED for (u32 earlier = token * args_.top_k; earlier < entry; earlier++) {
        is_repeated |= id_at(earlier) - bin * args_.bin_experts < args_.bin_experts;
      }
      if (is_repeated) continue;
      add_in_block(tallies[bin], token < begin_ ? 1 + kAhead : 1);
      if (token >= begin_ && token < end_) add_in_block(run_starts[bin / args_.rank_bins + 1], 1);
    }
    return !__syncthreads_or(!ok);
  }

  // `rank_words` counts for each rank the return slots that are taken, and for each carrier the slots of its message.
  OXCCL_INLINE bool send() const {
    if (!tally()) return false;
    add_up_runs();
    OXCCL_ROLLED for (u32 first = begin_; first < end_; first += step_tokens()) {
      const u32 tokens = least(step_tokens(), end_ - first);
      place_tokens(first, tokens);
      if (args_.format == kFormatPlain || args_.format == kFormatFp8) {
        copy_rows(tokens, args_.top_k, false);
        if (args_.format == kFormatFp8) send_scales(first, tokens);
      } else {
        quantize_rows(tokens);
      }
      __syncthreads();
    }
    write_headers();
    __syncthreads();
    bool ok = true;
    OXCCL_ROLLED for (u32 turn = threadIdx.x; ok && turn < args_.ranks; turn += kThreads) {
      const u32 rank = rank_in_turn(turn);
      const ExpertPeer to = peer(rank);
      if (to.window) {
        store_release(to.window + signal_from(args_.rank), signal_value(0));
      } else if (to.carrier == rank) {
        u64 bytes = args_.header_bytes + u64(rank_words[1][rank]) * args_.slot_bytes;
        ok = put(rank, to.landing + message_shift(), outbox() + to.draft, bytes, signal_value(0));
      }
    }
    return !__syncthreads_or(!ok);
  }

  // A thread for each id gives it a position in its bin and a return slot, and the token a slot with each carrier.
  OXCCL_INLINE void place_tokens(u32 first, u32 tokens) const {
    const u32 own = threadIdx.x, token = own / args_.top_k, token_start = token * args_.top_k;
    const u32 entry = first * args_.top_k + own;
    const bool has_id = token < tokens;
    u32 id = kNoId, key = kNoKey, weight = 0, rank = 0, carrier = 0;
    if (has_id) {
      const u64 given = id_at(entry);
      if (args_.weights) weight = load<u32>(args_.weights + 4 * entry);
      if (given < args_.ranks * args_.rank_experts) {
        id = given, rank = id / args_.rank_experts, carrier = peer(rank).carrier;
        key = id / args_.bin_experts | rank << kRankShift | carrier << kCarrierShift;
      }
      step_words[0][own] = key;
      if (own == token_start) step_from[token] = args_.input + u64(first + token) * input_row_bytes();
    }
    __syncthreads();
    u32 leader = own;
    if (id != kNoId) {
      bool opens = true;
      OXCCL_ROLLED for (u32 other = own; other-- > token_start;) {
        const u32 difference = step_words[0][other] ^ key;
        if (!difference) leader = other;
        opens &= (difference & (kCarrierBits | kNoKey)) != 0;
      }
      key |= (leader == own ? kLeads : 0) | (opens ? kOpens : 0);
    }
    if (has_id) step_words[1][own] = key;
    __syncthreads();
    u32 position = 0, slot = kRouteNone, term = kRouteNone;
    if (id != kNoId) {
      u32 place = rank_words[1][carrier];
      position = tallies[key & kBinBits] / kAhead, slot = run_starts[rank] + rank_words[0][rank];
      OXCCL_ROLLED for (u32 other = 0; other < leader; other++) {
        const u32 theirs = step_words[1][other], difference = theirs ^ key;
        position += (theirs & kLeads) && !(difference & kBinBits);
        slot += (theirs & kLeads) && !(difference & kRankBits);
        place += (theirs & kOpens) && !(difference & kCarrierBits);
      }
      term = key & kLeads ? slot : slot | kRouteRepeated;
      if (const u32 sums = args_.layout == kFlatLayout ? peer(rank).sums : 0)
        term = key & kOpens ? sums + place : kRouteNone;
      step_to[own] = key & kOpens ? message_to(rank) + args_.header_bytes + u64(place) * args_.slot_bytes : 0;
    } else if (has_id) {
      step_to[own] = 0;
    }
    __syncthreads();
    if (!has_id) return;
    if (key & kLeads) add_in_block(tallies[key & kBinBits], kAhead), add_in_block(rank_words[0][rank], 1);
    if (key & kOpens) add_in_block(rank_words[1][carrier], 1);
    store(route_slot(entry), term);
    const Pack record = {u64(weight) << 32 | (first + token) << 16 | id,
                         u64(slot) << 32 | (key & kLeads ? position : kRouteNone)};
    store_in_slots(token, record_in_slot(own - token_start), record);
  }

  OXCCL_INLINE u32 input_row_bytes() const { return args_.format == kFormatFp8 ? args_.hidden : 2 * args_.hidden; }

  template <class T>
  OXCCL_INLINE void store_in_slots(u32 token, u32 offset, T value) const {
    OXCCL_ROLLED for (u32 entry = token * args_.top_k; entry < (token + 1) * args_.top_k; entry++) {
      if (u64 to = step_to[entry]) store(to + offset, value);
    }
  }

  OXCCL_INLINE void send_scales(u32 first, u32 tokens) const {
    OXCCL_ROLLED for (u32 index = threadIdx.x; index < tokens * groups(); index += kThreads) {
      u32 scale = load<u32>(args_.scales + 4 * (u64(first) * groups() + index));
      store_in_slots(index / groups(), scale_in_slot(index % groups()), scale);
    }
  }

  // A lane turns two packs into one, twice over. The cache serves the second load from the lines of the first.
  OXCCL_INLINE void quantize_rows(u32 tokens) const {
    constexpr u32 kCount = sizeof(Pack), kLine = kCount * kWave, kLines = 2;
    const u32 tiles = (args_.hidden + kLines * kLine - 1) / (kLines * kLine);
    OXCCL_ROLLED for (u32 item = wave_index(); item < tokens * tiles; item += kWaves) {
      const u32 token = item / tiles, start = item % tiles * kLines * kLine + kCount * lane_index();
      Pack packs[kLines][2] = {};
      OXCCL_UNROLL for (u32 line = 0, at = start; line < kLines; line++, at += kLine) {
        u64 from = step_from[token] + 2 * at;
        if (at < args_.hidden) packs[line][0] = load_lasting(from), packs[line][1] = load_lasting(from + sizeof(Pack));
      }
      OXCCL_ROLLED for (u32 at = start; at < start + kLines * kLine; at += kLine) {
        float values[kCount];
        widen_pack(args_.data_type, packs[0][0], values), widen_pack(args_.data_type, packs[0][1], values + 8);
        packs[0][0] = packs[1][0], packs[0][1] = packs[1][1];
        float scale = scale_to_fp8(values, args_.format == kFormatPowersOfTwo, kAllLanes);
        if (at >= args_.hidden) continue;
        store_in_slots(token, at, Pack{Fp8::narrow(values), Fp8::narrow(values + 8)});
        if (at % kScaleGroup == 0) store_in_slots(token, scale_in_slot(at / kScaleGroup), bit_cast<u32>(scale));
      }
    }
  }

  OXCCL_INLINE void write_headers() const {
    OXCCL_ROLLED for (u32 bin = threadIdx.x; bin < bins(); bin += kThreads) {
      store(message_to(bin / args_.rank_bins) + total_in_header(bin), tallies[bin] % kAhead);
    }
    OXCCL_ROLLED for (u32 rank = index_from_last(); rank < args_.ranks; rank += kThreads) {
      store(message_to(rank) + run_in_header(rank), u64(rank_words[0][rank]) << 32 | run_starts[rank]);
      if (peer(rank).carrier == rank) store(message_to(rank), rank_words[1][rank]);
    }
    if (blockIdx.x == 0 && threadIdx.x == 0) {
      store(args_.route, number_), store(args_.route + 4, args_.route_tag), store(args_.route + 8, args_.tokens);
    }
  }

  // `rank_words` has for each sender its first return slot, and the rows that are used in its matrix.
  OXCCL_INLINE bool receive() const {
    if (!await_headers() || !await_senders(0, args_.ring != 0)) return false;
    OXCCL_ROLLED for (u32 index = threadIdx.x; index < bins(); index += kThreads) {
      u32 bin = args_.rank * args_.rank_bins + index % args_.rank_bins;
      tallies[index] = load<u32>(message_from(index / args_.rank_bins) + total_in_header(bin));
    }
    OXCCL_ROLLED for (u32 turn = index_from_last(); turn < args_.ranks; turn += kThreads) {
      const u32 sender = rank_in_turn(turn);
      const ExpertPeer from = peer(sender);
      const u64 run = load<u64>(message_from(sender) + run_in_header(args_.rank));
      const u32 slots = load<u32>(message_from(sender));
      run_starts[turn + 1] = run >> 32 || is_held(from) ? slots : 0, rank_words[0][sender] = u32(run);
      if (is_held(from)) store(route_held(from.round), slots);
      store(route_run(sender), u32(run)), store(route_run(sender) + 4, u32(run >> 32));
    }
    add_up_runs();
    if (!place_senders()) return false;
    OXCCL_ROLLED for (u32 first = 0; first < run_starts[args_.ranks]; first += step_tokens()) {
      const u32 slots = least(step_tokens(), run_starts[args_.ranks] - first);
      place_rows(first, slots);
      copy_rows(slots, args_.top_k, true);
      if (args_.format != kFormatPlain) receive_scales(slots);
      __syncthreads();
    }
    if (args_.layout != kExpertMajor) pad_ids();
    return true;
  }

  // A thread for each of this rank's bins.
  OXCCL_INLINE bool place_senders() const {
    bool ok = true;
    OXCCL_ROLLED for (u32 bin = threadIdx.x; ok && bin < args_.rank_bins; bin += kThreads) {
      u32 end = 0, most = 0;
      OXCCL_ROLLED for (u32 sender = 0; sender < args_.ranks; sender++) {
        const u32 index = sender * args_.rank_bins + bin, total = tallies[index];
        const u32 matrix = args_.layout == kRankMajor ? sender : bin;
        if (args_.layout == kRankMajor) end = 0;
        tallies[index] = matrix * args_.room + end;
        end += total, most = end > most ? end : most;
        if (args_.layout == kExpertMajor) continue;
        rank_words[1][matrix] = end;
        if (blockIdx.x == 0) store(args_.counts + 4 * sender, total);
      }
      if (blockIdx.x == 0 && args_.layout == kExpertMajor) store(args_.counts + 4 * bin, end);
      ok = most <= args_.room || refuse(kFaultTooManyRows, args_.room, most);
    }
    return !__syncthreads_or(!ok);
  }

  // A thread for each record leaves its row of the output, if it has one, in `step_words`.
  OXCCL_INLINE void place_rows(u32 first, u32 slots) const {
    const u32 own = threadIdx.x, index = own / args_.top_k, k = own % args_.top_k;
    u32 expert = 0, weight = 0;
    if (index < slots) {
      const u32 turn = run_of(first + index), sender = rank_in_turn(turn), place = first + index - run_starts[turn];
      const u64 slot = message_from(sender) + args_.header_bytes + u64(place) * args_.slot_bytes;
      const Pack record = load<Pack>(slot + record_in_slot(k));
      u32 row = kRouteNone;
      expert = u16(record.low) - args_.rank * args_.rank_experts, weight = record.low >> 32;
      if (expert < args_.rank_experts && u32(record.high) != kRouteNone) {
        row = tallies[sender * args_.rank_bins + expert / args_.bin_experts] + u32(record.high);
        store(route_row(sender, u32(record.high >> 32) - rank_words[0][sender]), row);
        if (args_.sources) store(args_.sources + 4 * u64(row), sender * args_.max_tokens + (u32(record.low) >> 16));
      }
      if (const ExpertPeer from = peer(sender); is_held(from)) {
        const bool is_term = u32(record.high) != kRouteNone && peer(u16(record.low) / args_.rank_experts).window;
        store(route_held(from.round) + 4 * (1 + place * args_.top_k + k),
              is_term ? u32(record.high >> 32) : kRouteNone);
      }
      step_words[0][own] = row;
      step_to[own] = row == kRouteNone ? 0 : args_.output + u64(row) * args_.row_bytes;
      if (k == 0) step_from[index] = slot;
    }
    __syncthreads();
    if (index >= slots || !(args_.output_ids | args_.output_weights)) return;
    u32 row = kRouteNone;
    OXCCL_ROLLED for (u32 other = own - k; other < own - k + args_.top_k; other++) row =
        least(row, step_words[0][other]);
    if (row == kRouteNone) return;
    const bool is_own = expert < args_.rank_experts;
    write_id(u64(row) * args_.top_k + k, is_own ? expert : ~0ull, is_own ? weight : 0);
  }

  OXCCL_INLINE void write_id(u64 entry, u64 id, u32 weight) const {
    if (args_.output_ids) store(args_.output_ids + 8 * entry, id);
    if (args_.output_weights) store(args_.output_weights + 4 * entry, weight);
  }

  OXCCL_INLINE void receive_scales(u32 slots) const {
    OXCCL_ROLLED for (u32 item = threadIdx.x; item < slots * groups(); item += kThreads) {
      const u32 index = item / groups(), group = item % groups();
      const u32 scale = load<u32>(step_from[index] + scale_in_slot(group));
      OXCCL_ROLLED for (u32 entry = index * args_.top_k; entry < (index + 1) * args_.top_k; entry++) {
        const u32 row = step_words[0][entry];
        if (row == kRouteNone) continue;
        u64 at = u64(row) * groups() + group;
        if (args_.scales_by_column) at = (u64(row / args_.room) * groups() + group) * args_.room + row % args_.room;
        store(args_.output_scales + 4 * at, scale);
      }
    }
  }

  // Rows that no token has are for no expert, so their users need no count.
  OXCCL_INLINE void pad_ids() const {
    if (!(args_.output_ids | args_.output_weights)) return;
    const u64 entries = u64(args_.room) * args_.top_k;
    OXCCL_ROLLED for (u32 matrix = 0; matrix < args_.matrices; matrix++) {
      u64 entry = u64(rank_words[1][matrix]) * args_.top_k + blockIdx.x * kThreads + threadIdx.x;
      OXCCL_ROLLED for (; entry < entries; entry += gridDim.x * kThreads) write_id(matrix * entries + entry, ~0ull, 0);
    }
  }

  // The block cannot know which rows would have been its own, so it poisons all.
  OXCCL_INLINE void abandon() const {
    announce_failure(comm_);
    if (!args_.receives) return;
    const u64 rows = u64(args_.matrices) * args_.room;
    poison(args_.output, rows * args_.row_bytes, args_.format == kFormatPlain ? args_.data_type : kTypeF8E4M3);
    if (args_.output_ids) fill_bytes(args_.output_ids, 8 * rows * args_.top_k, 0xff);
    if (blockIdx.x == 0)
      fill_bytes(args_.counts, 4 * (args_.layout == kExpertMajor ? args_.rank_bins : args_.ranks), 0);
  }
};

}  // namespace oxccl
