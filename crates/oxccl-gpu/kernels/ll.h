// A packet is 16 bytes: one unit of data, each half beside a copy of the flag. Seeing both flags proves that the data
// is there, so no fence is needed.
#pragma once

#include "failure.h"

namespace oxccl {

// Never zero, which is what fresh and wiped memory holds.
OXCCL_INLINE u32 flag_of(u64 sequence) { return u32(sequence) | 1u << 31; }

// Flags repeat after 2^31 uses. Wiping both alternating slots twice as often keeps an old packet from matching.
OXCCL_INLINE bool is_time_to_wipe(u64 sequence) { return (sequence + 2) % (1u << 30) < 2; }

OXCCL_INLINE void send_packet(u64 address, u64 unit, u32 flag) {
  store_halves_relaxed(address, {u64(flag) << 32 | u32(unit), u64(flag) << 32 | unit >> 32});
}

// To every rank at once.
OXCCL_INLINE void multicast_packet(u64 address, u64 unit, u32 flag) {
  u32 words[4] = {u32(unit), flag, u32(unit >> 32), flag};
  multicast_store<4>(address, words);
}

OXCCL_INLINE bool has_arrived(Pack packet, u32 flag) { return packet.low >> 32 == flag && packet.high >> 32 == flag; }

OXCCL_INLINE u64 unit_of(Pack packet) { return packet.high << 32 | u32(packet.low); }

// Polls until `packet`, a first reading of `address`, holds the flag. False if the wait failed.
OXCCL_INLINE bool await_packet(const KernelComm& comm, u64 call, u32 peer, Awaited awaited, u64 address, u32 flag,
                               Pack& packet) {
  for (Spin spin = {}; !has_arrived(packet, flag); packet = load_halves_relaxed(address)) {
    if (!spin.again(comm, call, peer, awaited)) return false;
  }
  return true;
}

}  // namespace oxccl
