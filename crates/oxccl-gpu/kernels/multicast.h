// Accesses to a multicast address, which stands for the same place in every rank's heap. Only NVSwitch has them.
#pragma once

#include "formats.h"

namespace oxccl {

OXCCL_INLINE void store_to_copies(u64 address, Pack pack) {
  u32 words[4] = {u32(pack.low), u32(pack.low >> 32), u32(pack.high), u32(pack.high >> 32)};
  multicast_store<4>(address, words);
}

// Of f32, f16 or bf16, in an order that the switch chooses.
OXCCL_INLINE Pack sum_of_copies(u32 data_type, u64 address) {
#if defined(OXCCL_HOST)
  u64 copies[kMaxRanks], halves[2] = {};
  u32 count = oxccl_host_find_copies(address, copies);
  auto sum = [&](auto format) {
    using Format = decltype(format);
    for (u32 half = 0; half < 2; half++) {
      float total[Format::kLanes] = {}, term[Format::kLanes];
      // Against rank order, so that no test can rely on that.
      for (u32 copy = count; copy-- > 0;) {
        Format::widen(load<u64>(copies[copy] + 8 * half), term);
        for (int lane = 0; lane < Format::kLanes; lane++) total[lane] += term[lane];
      }
      halves[half] = Format::narrow(total);
    }
  };
  data_type == kTypeF32 ? sum(F32{}) : data_type == kTypeF16 ? sum(F16{}) : sum(Bf16{});
  return {halves[0], halves[1]};
#else
  u32 words[4] = {};
#ifndef OXCCL_AMD
  if (data_type == kTypeF32) multicast_sum<4>(static_cast<const float*>(nullptr), address, words);
  if (data_type == kTypeF16) multicast_sum<4>(static_cast<const __half*>(nullptr), address, words);
  if (data_type == kTypeBf16) multicast_sum<4>(static_cast<const __nv_bfloat16*>(nullptr), address, words);
#endif
  return {u64(words[1]) << 32 | words[0], u64(words[3]) << 32 | words[2]};
#endif
}

}  // namespace oxccl
