// The arithmetic of reductions: a fold in rank order, in the wide type, rounded once.
#pragma once

#include "channel.h"
#include "formats.h"

namespace oxccl {

// What a fold does with each source, and with the result. It fits in one register.
struct alignas(8) Arithmetic {
  u8 data_type, op;
  // The sources at which the fold starts, and ends with a result.
  u8 first, end;
  // What an average divides by.
  u32 ranks;
};

// In place of a source that is never reached.
constexpr u8 kNoSource = 0xff;

// What a reduce-copy computes.
struct Reduction {
  Arithmetic arithmetic;
  // Otherwise there is one source, and its bits are copied.
  bool reduces;
  // What the sum is multiplied by, if it is a sum of f32, f16 or bf16 and no more; otherwise zero.
  float plain_sum_factor;
};

OXCCL_INLINE Reduction reduction_of(const CollectiveArgs& args) {
  return {
      {u8(args.data_type), u8(args.op), u8(args.first_sender), u8(args.first_sender + args.senders), args.comm.ranks},
      args.reduces != 0,
      args.plain_sum_factor};
}

// One node in the tree of a reduction over `ranks`. Only the last divides an average.
OXCCL_INLINE Reduction reduction_of_node(u32 data_type, u32 op, u32 sources, u32 ranks, bool is_final) {
  if (op == kOpAvg && !is_final) op = kOpSum;
  // Dividing by a power of two and multiplying by its inverse give the same bits.
  float factor = op == kOpSum ? 1.0f : op == kOpAvg && (ranks & (ranks - 1)) == 0 ? 1.0f / float(ranks) : 0.0f;
  bool is_plain = data_type == kTypeF32 || data_type == kTypeF16 || data_type == kTypeBf16;
  return {{u8(data_type), u8(op), 0, u8(sources), ranks}, true, is_plain ? factor : 0.0f};
}

// One unit's running result.
template <class Format>
class Accumulator {
  using Wide = typename Format::Wide;
  static constexpr int kLanes = Format::kLanes;
  Wide lanes_[kLanes];

 public:
  static constexpr int kWords = kLanes * sizeof(Wide) / 8;
  struct Words {
    u64 of[kWords];
  };

  OXCCL_INLINE void start(u64 unit) { Format::widen(unit, lanes_); }

  OXCCL_INLINE void save(u64* words) const {
    OXCCL_UNROLL for (int i = 0; i < kWords; i++) words[i] = bit_cast<Words>(*this).of[i];
  }

  OXCCL_INLINE void restore(const u64* words) {
    Words saved;
    OXCCL_UNROLL for (int i = 0; i < kWords; i++) saved.of[i] = words[i];
    *this = bit_cast<Accumulator>(saved);
  }

  OXCCL_INLINE void add(u64 unit) {
    Wide next[kLanes];
    Format::widen(unit, next);
    OXCCL_UNROLL for (int i = 0; i < kLanes; i++) lanes_[i] += next[i];
  }

  OXCCL_INLINE u64 finish_times(Wide factor) {
    OXCCL_UNROLL for (int i = 0; i < kLanes; i++) lanes_[i] *= factor;
    return Format::narrow(lanes_);
  }

  // Takes in the next rank's unit, under any operator. `scale` is that rank's scalar.
  OXCCL_INLINE void fold(Arithmetic args, bool is_first, u64 unit, const u64& scale) {
    Accumulator next, factor;
    next.start(unit);
    if (args.op == kOpScaledSum) factor.start(scale), next.scale_by(factor);
    is_first ? void(*this = next) : combine(args, next);
  }

  OXCCL_INLINE u64 finish(Arithmetic args) {
    if (args.op == kOpAvg) divide(args);
    return narrow();
  }

  // The steps of `fold` and `finish`. A factor is in the first lane.
  OXCCL_INLINE void scale_by(const Accumulator& factor) {
    OXCCL_UNROLL for (int i = 0; i < kLanes; i++) lanes_[i] *= factor.lanes_[0];
  }

  OXCCL_INLINE void combine(Arithmetic args, const Accumulator& next) {
    if (args.op == kOpProd) {
      OXCCL_UNROLL for (int i = 0; i < kLanes; i++) lanes_[i] *= next.lanes_[i];
    } else if (args.op == kOpMin || args.op == kOpMax) {
      OXCCL_UNROLL for (int i = 0; i < kLanes; i++) lanes_[i] = extreme(args, lanes_[i], next.lanes_[i]);
    } else {
      OXCCL_UNROLL for (int i = 0; i < kLanes; i++) lanes_[i] += next.lanes_[i];
    }
  }

  OXCCL_INLINE void divide(Arithmetic args) {
    OXCCL_UNROLL for (int i = 0; i < kLanes; i++) lanes_[i] = mean(args, lanes_[i]);
  }

  OXCCL_INLINE u64 narrow() const { return Format::narrow(lanes_); }

 private:
  static OXCCL_INLINE bool is_signed(Arithmetic args) {
    return args.data_type == kTypeI8 || args.data_type == kTypeI32 || args.data_type == kTypeI64;
  }

  static OXCCL_INLINE Wide extreme(Arithmetic args, Wide a, Wide b) {
    bool wants_least = args.op == kOpMin;
    if constexpr (Format::kIsFloat) {
#ifdef OXCCL_NATIVE_EXTREMES
      if constexpr (sizeof(Wide) == 4) return wants_least ? least_or_nan(a, b) : greatest_or_nan(a, b);
#endif
      // Equal values differ at most in the sign of zero, and -0 counts as less than +0. None of this branches.
      const bool wins_ties = (bit_cast<typename Format::Bits>(b) >> (8 * sizeof(Wide) - 1) != 0) == wants_least;
      return (b != b) | (wants_least ? b < a : b > a) | ((a == b) & wins_ties) ? b : a;
    } else {
      // With these bits flipped, the wanted value is the lesser as an unsigned one.
      Wide flips = (is_signed(args) ? Format::kSign : 0) ^ (wants_least ? 0 : Format::kMask);
      return least(a ^ flips, b ^ flips) ^ flips;
    }
  }

  static OXCCL_INLINE Wide mean(Arithmetic args, Wide sum) {
    Wide ranks = Wide(args.ranks);
    if constexpr (Format::kIsFloat) {
      return sum / ranks;
    } else {
      bool negative = is_signed(args) && (sum & Format::kSign);
      Wide quotient = ((negative ? Wide(0) - sum : sum) & Format::kMask) / ranks;
      return negative ? Wide(0) - quotient : quotient;
    }
  }
};

// One unit from each of a run of ranks.
struct Units {
  u64 of[8];
};

// An accumulator of any format between batches; after the last, the result.
struct Fold {
  u64 words[4];

  OXCCL_INLINE u64 result() const { return words[0]; }
};

// Folds in the units of `count` ranks from `first`. All types and operators share this one copy, which keeps the
// kernels small and quick to compile.
OXCCL_COLD Fold fold_batch(Arithmetic args, Units units, u32 first, u32 count, Fold fold) {
  with_format(args.data_type, [&](auto format) {
    Accumulator<decltype(format)> accumulator;
    accumulator.restore(fold.words);
    OXCCL_ROLLED for (u32 rank = first; rank < first + count; rank++) {
      accumulator.fold(args, rank == args.first, units.of[0], headers[rank][kScale]);
      // Shifting keeps the array in registers without a copy of the fold for each index.
      OXCCL_UNROLL for (u32 i = 1; i < 8; i++) units.of[i - 1] = units.of[i];
    }
    accumulator.save(fold.words);
    if (first + count == args.end) fold.words[0] = accumulator.finish(args);
  });
  return fold;
}

constexpr bool kServesPlainTypes = is_served(kTypeF32) || is_served(kTypeF16);

// As `with_format`, for the plain sums that training lives on.
template <class Args, class Visit>
OXCCL_INLINE void with_plain_format(const Args& args, Visit visit) {
  if (args.data_type == kTypeF32) return visit_if_served<kTypeF32, F32>(visit);
  if (args.data_type == kTypeBf16) return visit_if_served<kTypeBf16, Bf16>(visit);
  visit_if_served<kTypeF16, F16>(visit);
}

// A plain sum over at most `kBatch` ranks.
template <u32 kBatch>
OXCCL_INLINE u64 plain_sum(const CollectiveArgs& args, const Units& units) {
  u64 result;
  with_plain_format(args, [&](auto format) {
    Accumulator<decltype(format)> sum;
    sum.start(units.of[0]);
    OXCCL_UNROLL for (u32 i = 1; i < kBatch; i++) {
      if (i < args.senders) sum.add(units.of[i]);
    }
    result = sum.finish_times(args.plain_sum_factor);
  });
  return result;
}

}  // namespace oxccl
