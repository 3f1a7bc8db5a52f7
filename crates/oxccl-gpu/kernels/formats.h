// Element formats. Each turns a unit (8 bytes) into wide lanes and back.
#pragma once

#include "layout.h"

namespace oxccl {

// Signed and unsigned share one format: they differ only in comparing and dividing.
template <int kElementBits, class WideType>
struct Integer {
  using Wide = WideType;
  static constexpr bool kIsFloat = false;
  static constexpr int kLanes = 64 / kElementBits;
  static constexpr Wide kMask = Wide(~0ull >> (64 - kElementBits));
  static constexpr Wide kSign = kMask / 2 + 1;

  static OXCCL_INLINE void widen(u64 unit, Wide* lanes) {
    OXCCL_UNROLL for (int i = 0; i < kLanes; i++) lanes[i] = Wide(unit >> i * kElementBits) & kMask;
  }
  static OXCCL_INLINE u64 narrow(const Wide* lanes) {
    u64 unit = 0;
    OXCCL_UNROLL for (int i = 0; i < kLanes; i++) unit |= u64(lanes[i] & kMask) << i * kElementBits;
    return unit;
  }
};

template <class WideType, class BitsType>
struct FullFloat {
  using Wide = WideType;
  using Bits = BitsType;
  static constexpr bool kIsFloat = true;
  static constexpr int kLanes = 8 / sizeof(Wide);
  static constexpr int kElementBits = 8 * sizeof(Wide);

  static OXCCL_INLINE void widen(u64 unit, Wide* lanes) {
    OXCCL_UNROLL for (int i = 0; i < kLanes; i++) lanes[i] = bit_cast<Wide>(Bits(unit >> i * kElementBits));
  }
  static OXCCL_INLINE u64 narrow(const Wide* lanes) {
    u64 unit = 0;
    OXCCL_UNROLL for (int i = 0; i < kLanes; i++) {
      unit |= u64(lanes[i] == lanes[i] ? bit_cast<Bits>(lanes[i]) : ~Bits(0) >> 1) << i * kElementBits;
    }
    return unit;
  }
};

// f16, bf16 and the fp8 forms, all of which accumulate in f32. In FNUZ the bits of -0 are the one NaN.
template <int kExponentBits, int kFractionBits, bool kIsFnuz = false>
struct SmallFloat {
  using Wide = float;
  using Bits = u32;
  static constexpr bool kIsFloat = true;
  static constexpr int kElementBits = 1 + kExponentBits + kFractionBits;
  static constexpr int kLanes = 64 / kElementBits;

  static OXCCL_INLINE void widen(u64 unit, float* lanes) {
    OXCCL_UNROLL for (int i = 0; i < kLanes; i += 2) widen_pair(u32(unit >> i * kElementBits), lanes[i], lanes[i + 1]);
  }
  static OXCCL_INLINE u64 narrow(const float* lanes) {
    u64 unit = 0;
    OXCCL_UNROLL for (int i = 0; i < kLanes; i += 2) unit |= u64(narrow_pair(lanes[i], lanes[i + 1]))
                                                             << i * kElementBits;
    return unit;
  }

 private:
  static constexpr u32 kMagnitude = (1u << (kElementBits - 1)) - 1;
  static constexpr u32 kNan = kMagnitude + kIsFnuz;
  static constexpr u32 kDropped = 23 - kFractionBits;
  static constexpr u32 kRebias = 127 - ((1u << (kExponentBits - 1)) - !kIsFnuz);
  // OCP's e4m3 has no infinity, and one NaN for each sign.
  static constexpr bool kHasInfinity = kExponentBits != 4 && !kIsFnuz;
  static constexpr u32 kLargest = (kHasInfinity ? kNan >> kFractionBits << kFractionBits : kNan) - 1;
  static constexpr u32 kOverflow = kElementBits == 8 ? kLargest : kLargest + 1;

  static OXCCL_INLINE float widen_one(u32 bits) {
    u32 magnitude = bits & kMagnitude, sign = (bits >> (kElementBits - 1) & 1) << 31;
    if (kIsFnuz && sign && !magnitude) return bit_cast<float>(0x7fc00000);
    if (magnitude > kLargest)
      return bit_cast<float>(sign | 0x7f800000 | (magnitude > kLargest + 1 || !kHasInfinity) << 22);
    // Scaling by a power of two is exact, and normalises a subnormal.
    return bit_cast<float>(sign | magnitude << kDropped) * bit_cast<float>((127 + kRebias) << 23);
  }

  static OXCCL_INLINE u32 narrow_one(float value) {
    if (value != value) return kNan;
    u32 bits = bit_cast<u32>(value), magnitude = bits & 0x7fffffff, result;
    if (magnitude < (kRebias + 1) << 23) {
      // Adding a number whose last place is the smallest subnormal makes the adder do the rounding.
      u32 rounder = (kRebias + 1 + kDropped) << 23;
      result = bit_cast<u32>(bit_cast<float>(magnitude) + bit_cast<float>(rounder)) - rounder;
    } else {
      u32 odd = magnitude >> kDropped & 1;
      result = (magnitude - (kRebias << 23) + (1u << (kDropped - 1)) - 1 + odd) >> kDropped;
    }
    if (kIsFnuz && result == 0) return 0;
    return least(result, kOverflow) | bits >> 31 << (kElementBits - 1);
  }

  static OXCCL_INLINE void widen_pair(u32 pair, float& a, float& b) {
    if constexpr (kExponentBits == 8) {
      a = bit_cast<float>(pair << 16), b = bit_cast<float>(pair & 0xffff0000);
      return;
    }
#ifdef OXCCL_NATIVE_16_BIT_FLOATS
    if constexpr (kElementBits == 16) return widen_f16_pair(pair, a, b);
#endif
#ifdef OXCCL_NATIVE_8_BIT_FLOATS
    if constexpr (kElementBits == 8) return widen_f8_pair<kExponentBits>(pair, a, b);
#endif
    a = widen_one(pair), b = widen_one(pair >> kElementBits);
  }

  static OXCCL_INLINE u32 narrow_pair(float a, float b) {
#ifdef OXCCL_NATIVE_16_BIT_FLOATS
    if constexpr (kElementBits == 16) return kExponentBits == 8 ? narrow_bf16_pair(a, b) : narrow_f16_pair(a, b);
#endif
#ifdef OXCCL_NATIVE_8_BIT_FLOATS
    if constexpr (kElementBits == 8) return narrow_f8_pair<kExponentBits>(a, b);
#endif
    return narrow_one(a) | narrow_one(b) << kElementBits;
  }
};

using F16 = SmallFloat<5, 10>;
using Bf16 = SmallFloat<8, 7>;
using F32 = FullFloat<float, u32>;

// A program may be compiled for only the data types of one size. Zero stands for all.
#ifndef OXCCL_ELEMENT_BYTES
#define OXCCL_ELEMENT_BYTES 0
#endif
constexpr u32 kServedBytes = OXCCL_ELEMENT_BYTES;

constexpr bool is_served(u32 data_type) {
  return !kServedBytes || 1u << (kTypeSizeShifts >> 2 * data_type & 3) == kServedBytes;
}

OXCCL_INLINE u32 size_shift_of(u32 data_type) {
  return kServedBytes ? lowest_bit(kServedBytes) : kTypeSizeShifts >> 2 * data_type & 3;
}

// The host never gives a program a type that it does not serve.
template <u32 kType, class Format, class Visit>
OXCCL_INLINE void visit_if_served(Visit& visit) {
  if constexpr (is_served(kType)) {
    visit(Format{});
  } else {
    __builtin_unreachable();
  }
}

// Calls `visit` with a value of the format of a data type.
template <class Visit>
OXCCL_INLINE void with_format(u32 data_type, Visit visit) {
  switch (data_type) {
    case kTypeF32:
      return visit_if_served<kTypeF32, F32>(visit);
    case kTypeBf16:
      return visit_if_served<kTypeBf16, Bf16>(visit);
    case kTypeF16:
      return visit_if_served<kTypeF16, F16>(visit);
    case kTypeF64:
      return visit_if_served<kTypeF64, FullFloat<double, u64>>(visit);
    case kTypeF8E4M3:
      return visit_if_served<kTypeF8E4M3, SmallFloat<4, 3, kFp8IsFnuz>>(visit);
    case kTypeF8E5M2:
      return visit_if_served<kTypeF8E5M2, SmallFloat<5, 2, kFp8IsFnuz>>(visit);
    case kTypeI8:
    case kTypeU8:
      return visit_if_served<kTypeI8, Integer<8, u32>>(visit);
    case kTypeI32:
    case kTypeU32:
      return visit_if_served<kTypeI32, Integer<32, u32>>(visit);
    default:
      return visit_if_served<kTypeI64, Integer<64, u64>>(visit);
  }
}

}  // namespace oxccl
