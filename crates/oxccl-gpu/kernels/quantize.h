// FP8 with a scale for each group of channels. `oxccl-cpu`'s `kernel/tokens.rs` has the same arithmetic.
#pragma once

#include "formats.h"

namespace oxccl {

using Fp8 = SmallFloat<4, 3, kFp8IsFnuz>;
constexpr float kLargestFp8 = kFp8IsFnuz ? 240 : 448;

// The elements of two 16-bit floats' units. The branch is the same for the whole grid.
OXCCL_INLINE void widen_pack(u32 data_type, Pack pack, float* values) {
  if (data_type == kTypeBf16) {
    Bf16::widen(pack.low, values), Bf16::widen(pack.high, values + 4);
  } else {
    F16::widen(pack.low, values), F16::widen(pack.high, values + 4);
  }
}

// By the neighbouring lanes that have a group between them, which must be among `lanes`. Divides each lane's values by
// the group's scale, and gives that.
template <u32 kCount>
OXCCL_INLINE float scale_to_fp8(float (&values)[kCount], bool is_power_of_two, Lanes lanes) {
  constexpr u32 kInfinity = 0x7f800000;
  // Magnitudes are in the order of their bits, with NaN above infinity.
  u32 largest = kLeastMagnitudeBits;
  auto raise = [&](u32 bits) { largest = bits > largest ? bits : largest; };
  OXCCL_UNROLL for (u32 i = 0; i < kCount; i++) raise(bit_cast<u32>(values[i]) & 0x7fffffff);
  OXCCL_UNROLL for (u32 step = 1; step < kScaleGroup / kCount; step *= 2) {
    raise(read_lane(lanes, largest, lane_index() ^ step));
  }
  float magnitude = bit_cast<float>(least(largest, kInfinity)), scale = magnitude / kLargestFp8;
  if (is_power_of_two) scale = bit_cast<float>((bit_cast<u32>(scale) + 0x7fffff) & kInfinity);
  float factor = (is_power_of_two ? 1.0f : kLargestFp8) / (is_power_of_two ? scale : magnitude);
  OXCCL_UNROLL for (u32 i = 0; i < kCount; i++) values[i] *= factor;
  return scale;
}

}  // namespace oxccl
