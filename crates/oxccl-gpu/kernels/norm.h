// The residual add and RMSNorm of one token by one block, in the order that `oxccl_plan::Norm` lays down.
#pragma once

#include "accumulator.h"
#include "quantize.h"

#ifdef OXCCL_HOST
extern "C" float sqrtf(float) noexcept;
#endif

namespace oxccl {

// A thread works on this many packs of its lane at once, which are this far apart.
constexpr u32 kLanePacks = 2, kLaneStride = sizeof(Pack) * kNormLanes;

struct LanePacks {
  Pack of[kLanePacks];
};

__shared__ float lane_squares[kNormLanes];
alignas(16) __shared__ float group_squares[kNormGroups];

// A pack's elements in f32.
template <class Format>
struct Widened {
  static constexpr u32 kCount = 2 * Format::kLanes;
  float of[kCount];

  explicit OXCCL_INLINE Widened(Pack pack) {
    Format::widen(pack.low, of);
    Format::widen(pack.high, of + Format::kLanes);
  }

  OXCCL_INLINE Pack rounded() const { return {Format::narrow(of), Format::narrow(of + Format::kLanes)}; }
};

// Only the next three are compiled for each format, which keeps the kernels small.
OXCCL_INLINE void add_rounded(const NormArgs& args, LanePacks& sums, const LanePacks& terms) {
  with_plain_format(args, [&](auto format) {
    OXCCL_UNROLL for (u32 i = 0; i < kLanePacks; i++) {
      Widened<decltype(format)> sum(sums.of[i]), term(terms.of[i]);
      OXCCL_UNROLL for (u32 e = 0; e < sum.kCount; e++) sum.of[e] += term.of[e];
      sums.of[i] = sum.rounded();
    }
  });
}

OXCCL_INLINE void add_squares(const NormArgs& args, float& squares, const LanePacks& values) {
  with_plain_format(args, [&](auto format) {
    OXCCL_UNROLL for (u32 i = 0; i < kLanePacks; i++) {
      Widened<decltype(format)> value(values.of[i]);
      OXCCL_UNROLL for (u32 e = 0; e < value.kCount; e++) squares += value.of[e] * value.of[e];
    }
  });
}

OXCCL_INLINE void scale_rounded(const NormArgs& args, LanePacks& values, float factor, const LanePacks& weights) {
  with_plain_format(args, [&](auto format) {
    OXCCL_UNROLL for (u32 i = 0; i < kLanePacks; i++) {
      Widened<decltype(format)> value(values.of[i]), weight(weights.of[i]);
      OXCCL_UNROLL for (u32 e = 0; e < value.kCount; e++) value.of[e] = value.of[e] * factor * weight.of[e];
      values.of[i] = value.rounded();
    }
  });
}

// By the whole block, after a barrier behind the lanes' stores.
OXCCL_INLINE float inverse_rms(const NormArgs& args) {
  __shared__ float result;
  if (threadIdx.x < kWave) {
    float squares = 0;
    OXCCL_UNROLL for (u32 first = 0; first < kNormLanes; first += kNormGroups) {
      squares += lane_squares[first + threadIdx.x % kNormGroups];
    }
    if (threadIdx.x < kNormGroups) group_squares[threadIdx.x] = squares;
    sync_lanes(kAllLanes);
    squares = 0;
    OXCCL_UNROLL for (u32 group = 0; group < kNormGroups; group++) squares += group_squares[group];
    if (threadIdx.x == 0) result = 1.0f / sqrtf(squares / args.hidden + args.epsilon);
  }
  __syncthreads();
  return result;
}

// Up to `left` bytes at any even address, followed by zeros.
OXCCL_INLINE Pack read_by_two_bytes(u64 address, u32 left) {
  Pack pack = {};
  OXCCL_ROLLED for (u32 end = least(left, 16u); end > 0; end -= 2) {
    pack = {pack.low << 16 | load<u16>(address + end - 2), pack.high << 16 | pack.low >> 48};
  }
  return pack;
}

OXCCL_INLINE void write_by_two_bytes(u64 address, u32 left, Pack pack) {
  OXCCL_ROLLED for (u32 at = 0; at < least(left, 16u); at += 2) {
    store(address + at, u16(pack.low));
    pack = {pack.low >> 16 | pack.high << 48, pack.high >> 16};
  }
}

// Accesses to rows, which are aligned if all are whole packs on multiples of 16 bytes.
template <bool kIsAligned>
struct Rows {
  static constexpr bool kQuantizes = false;

  static OXCCL_INLINE Pack read(u64 address, u32 left, bool is_read_again = false) {
    return !kIsAligned ? read_by_two_bytes(address, left) : is_read_again ? load_lasting(address) : load<Pack>(address);
  }

  static OXCCL_INLINE void write(u64 address, u32 left, Pack pack) {
    kIsAligned ? store(address, pack) : write_by_two_bytes(address, left, pack);
  }

  // The packs from `at`, which is within the row; zeros past its end.
  static OXCCL_INLINE LanePacks read_lane(const NormArgs& args, u64 row, u32 at, bool is_read_again = false) {
    LanePacks packs = {};
    u32 left = args.row_bytes - at;
    OXCCL_UNROLL for (u32 i = 0; i < kLanePacks; i++) {
      if (i == 0 || i * kLaneStride < left)
        packs.of[i] = read(row + at + i * kLaneStride, left - i * kLaneStride, is_read_again);
    }
    return packs;
  }

  static OXCCL_INLINE void write_lane(const NormArgs& args, u64 row, u32 at, const LanePacks& packs) {
    u32 left = args.row_bytes - at;
    OXCCL_UNROLL for (u32 i = 0; i < kLanePacks; i++) {
      if (i == 0 || i * kLaneStride < left) write(row + at + i * kLaneStride, left - i * kLaneStride, packs.of[i]);
    }
  }
};

// Aligned rows of 16-bit floats and whole groups, whose output also goes to FP8.
struct QuantizedRows : Rows<true> {
  static constexpr bool kQuantizes = true;

  // Sixteen neighbouring lanes have a group, and come here together.
  static OXCCL_INLINE void write_fp8(const NormArgs& args, u64 row, u32 at, const LanePacks& packs) {
    constexpr u32 kGroupBytes = 2 * kScaleGroup;
    OXCCL_UNROLL for (u32 i = 0; i < kLanePacks; i++, at += kLaneStride) {
      if (at >= args.row_bytes) break;
      float values[8];
      widen_pack(args.data_type, packs.of[i], values);
      float scale = scale_to_fp8(values, false, Lanes(0xffff) << lane_index() / 16 * 16);
      store(args.fp8 + (row + at) / 2, Fp8::narrow(values));
      if (at % kGroupBytes) continue;
      u64 place = (row + at) / kGroupBytes;
      if (args.column_len) place = at / kGroupBytes * args.column_len + row / args.row_bytes;
      store(args.scales + 4 * place, bit_cast<u32>(scale));
    }
  }
};

// By the whole block, for the token that starts `row` bytes into the buffers. `sum_at(at, packs)` gives the reduced
// packs from `at` in the token, or false. If that fails in any thread, or `ok` is false in any, all return false.
template <class Access, class Source>
OXCCL_INLINE bool normalize_token(const NormArgs& args, u64 row, bool ok, Source sum_at) {
  // A block that is as wide as the lanes has no loop over them.
  constexpr u32 kTurns = (kNormLanes + kThreads - 1) / kThreads;
  // After a single round the registers still hold the packs. Otherwise each thread reads back what it wrote itself.
  bool is_held = args.row_bytes <= (kTurns == 1 ? kLanePacks * kLaneStride : sizeof(Pack) * kThreads);
  LanePacks values = {}, weights = {};
  OXCCL_ROLLED for (u32 turn = 0, lane = threadIdx.x; turn < kTurns && lane < kNormLanes; turn++, lane += kThreads) {
    float squares = 0;
    OXCCL_ROLLED for (u32 at = sizeof(Pack) * lane; ok && at < args.row_bytes; at += kLanePacks * kLaneStride) {
      LanePacks residuals = Access::read_lane(args, args.residual + row, at);
      ok = sum_at(at, values);
      weights = Access::read_lane(args, args.weight, at, true);
      add_rounded(args, values, residuals);
      Access::write_lane(args, args.new_residual + row, at, values);
      add_squares(args, squares, values);
    }
    lane_squares[lane] = squares;
  }
  if (__syncthreads_or(!ok)) return false;

  float factor = inverse_rms(args);
  OXCCL_ROLLED for (u32 turn = 0, lane = threadIdx.x; turn < kTurns && lane < kNormLanes; turn++, lane += kThreads) {
    OXCCL_ROLLED for (u32 at = sizeof(Pack) * lane; at < args.row_bytes; at += kLanePacks * kLaneStride) {
      if (!is_held) {
        values = Access::read_lane(args, args.new_residual + row, at);
        weights = Access::read_lane(args, args.weight, at, true);
      }
      scale_rounded(args, values, factor, weights);
      Access::write_lane(args, args.output + row, at, values);
      if constexpr (Access::kQuantizes) Access::write_fp8(args, row, at, values);
    }
  }
  return true;
}

}  // namespace oxccl
