// Low-latency all-to-all: every 4 bytes travel beside a flag, so they need no fence and no barrier.
//
// A block's buffer is a line with its count of epochs, and two sets of slots that epochs use in turn. A rank must
// receive from a peer in every epoch in which it sends to it, which is what keeps it from running two epochs ahead.
#pragma once

#include "pointers.h"
#include "wait.h"

template <class Coop>
class ncclLLA2ASession {
  using u32 = oxccl::u32;
  using u64 = oxccl::u64;
  static constexpr u64 kLine = sizeof(oxccl::Pack);
  // Flags run from 1 to this, so that none is the zero of an empty slot.
  static constexpr u32 kLastFlag = 0xfffffffe;

  // An element in whole lines of two words.
  template <class T>
  struct Lines {
    static constexpr int kCount = (sizeof(T) + 7) / 8;
    u32 words[2 * kCount];
  };

  Coop coop_;
  const ncclDevComm& comm_;
  ncclTeam team_;
  u64 offset_, multicast_;
  u32 slots_, pitch_, epoch_;

  OXCCL_INLINE u32* epoch_at() const {
    return static_cast<u32*>(oxccl::global_pointer(comm_.internal.resources + offset_));
  }
  OXCCL_INLINE u64 line_offset(int slot, int line) const {
    return offset_ + kLine * (1 + epoch_ % 2 * slots_ + line * pitch_ + slot);
  }

  template <class T>
  OXCCL_INLINE void store_at(u64 resources, int slot, const T& data) const {
    Lines<T> lines = {};
    oxccl::copy_bytes(lines.words, &data, sizeof(T));
    u64 flag = u64(epoch_ + 1) << 32;
    OXCCL_UNROLL
    for (int line = 0; line < lines.kCount; ++line) {
      oxccl::store_halves_relaxed(resources + line_offset(slot, line),
                                  {flag | lines.words[2 * line], flag | lines.words[2 * line + 1]});
    }
  }

  template <class T>
  OXCCL_INLINE bool try_load(int slot, T& data) const {
    Lines<T> lines;
    bool is_whole = true;
    OXCCL_UNROLL
    for (int line = 0; line < lines.kCount; ++line) {
      oxccl::Pack pack = oxccl::load_halves_relaxed(comm_.internal.resources + line_offset(slot, line));
      is_whole &= (pack.low >> 32 == epoch_ + 1) & (pack.high >> 32 == epoch_ + 1);
      lines.words[2 * line] = u32(pack.low), lines.words[2 * line + 1] = u32(pack.high);
    }
    oxccl::copy_bytes(&data, lines.words, sizeof(T));
    return is_whole;
  }

 public:
  OXCCL_INLINE ncclLLA2ASession(Coop coop, const ncclDevComm& comm, ncclTeam team, ncclLLA2AHandle handle,
                                uint32_t block, int maxElts, bool multimem = false, ncclMultimemHandle multicast = {})
      : coop_(coop),
        comm_(comm),
        team_(team),
        offset_(ncclGetResourceBufferOffset(handle.bufHandle) + kLine * block * (1 + 2 * u64(handle.nSlots))),
        multicast_(multimem ? oxccl::device::resources_in(comm, multicast) : 0),
        slots_(handle.nSlots),
        pitch_(maxElts),
        epoch_(*epoch_at()) {}
  ncclLLA2ASession(const ncclLLA2ASession&) = delete;

  OXCCL_INLINE ~ncclLLA2ASession() {
    if (coop_.thread_rank() == 0) *epoch_at() = epoch_;
    coop_.sync();
  }

  template <class T>
  OXCCL_INLINE void send(int peer, int slot, T data) {
    store_at(oxccl::device::lsa_part(comm_.resourceWindow, ncclTeamRankToLsa(comm_, team_, peer)).start, slot, data);
  }

  template <class T>
  OXCCL_INLINE void bcast(int slot, T data) {
    if (multicast_) return store_at(multicast_, slot, data);
    for (int peer = 0; peer < team_.nRanks; ++peer) send(peer, slot, data);
  }

  // Receives `count` elements, at least kLeast, with all their loads in flight together.
  template <int kLeast, int kMost, class T>
  OXCCL_INLINE void recvUnrolled(int first, int count, int stride, T (&elements)[kMost]) {
    oxccl::device::await(comm_, oxccl::device::kAnyPeer, oxccl::device::NoDeadline(), [&] {
      bool are_whole = true;
      OXCCL_UNROLL
      for (int index = 0; index < kMost; ++index) {
        if (index < kLeast || index < count) are_whole &= try_load(first + index * stride, elements[index]);
      }
      return are_whole;
    });
  }

  template <class T>
  OXCCL_INLINE T recv(int slot) {
    T element[1];
    recvUnrolled<1>(slot, 1, 0, element);
    return element[0];
  }

  // Folds `count` elements in the order of their slots.
  template <int kUnroll, class T, class Widen, class Reduce>
  OXCCL_INLINE auto recvReduce(int first, int count, int stride, Widen widen, Reduce reduce) {
    T batch[kUnroll] = {};
    decltype(widen(batch[0])) total = {};
    OXCCL_ROLLED
    for (int done = 0; done < count; done += kUnroll) {
      recvUnrolled<1>(first + done * stride, count - done, stride, batch);
      OXCCL_UNROLL
      for (int index = 0; index < kUnroll; ++index) {
        if (done + index < count) total = done + index == 0 ? widen(batch[0]) : reduce(total, widen(batch[index]));
      }
    }
    return total;
  }

  OXCCL_INLINE void endEpoch(Coop) {
    // Each set is emptied after its last use before the flags start over, or a slot that has rested since would pass.
    if (epoch_ >= kLastFlag - 2) {
      coop_.sync();
      for (u32 slot = coop_.thread_rank(); slot < slots_; slot += coop_.size()) {
        oxccl::store_halves_relaxed(comm_.internal.resources + line_offset(slot, 0), {0, 0});
      }
      oxccl::fence_release();
    }
    coop_.sync();
    epoch_ = epoch_ + 1 == kLastFlag ? 0 : epoch_ + 1;
  }
};
