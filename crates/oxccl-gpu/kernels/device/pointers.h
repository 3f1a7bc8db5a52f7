// Teams, and pointers into the windows of the ranks that a kernel reaches by load and store.
#pragma once

#include "coop.h"

struct ncclTeamTagWorld {};
struct ncclTeamTagLsa {};
struct ncclTeamTagRail {};

OXCCL_INLINE ncclTeam ncclTeamWorld(const ncclDevComm& comm) { return {comm.nRanks, comm.rank, 1}; }
OXCCL_INLINE ncclTeam ncclTeamLsa(const ncclDevComm& comm) { return {comm.lsaSize, comm.lsaRank, 1}; }
OXCCL_INLINE ncclTeam ncclTeamRail(const ncclDevComm& comm) {
  return ncclTeamOuterFactor(ncclTeamWorld(comm), comm.lsaSize);
}
OXCCL_INLINE int ncclTeamRankToWorld(const ncclDevComm& comm, ncclTeam team, int rank) {
  return ncclTeamRankToTeam(ncclTeamWorld(comm), team, rank);
}
OXCCL_INLINE int ncclTeamRankToLsa(const ncclDevComm& comm, ncclTeam team, int rank) {
  return ncclTeamRankToTeam(ncclTeamLsa(comm), team, rank);
}

namespace oxccl::device {

// One rank's part of a window. Ranks may register different lengths, at different places in their allocations.
struct Part {
  u64 start, bytes;
  OXCCL_INLINE bool holds(u64 offset, u64 length) const { return offset <= bytes && length <= bytes - offset; }
};

OXCCL_INLINE Part part_at(u64 address) { return {load_invariant(address), load_invariant(address + 8)}; }
OXCCL_INLINE Part own_part(ncclWindow_t window) { return part_at(u64(&window->internal.start)); }
OXCCL_INLINE Part lsa_part(ncclWindow_t window, int peer) {
  return part_at(u64(window + 1) + sizeof(Part) * u32(peer));
}
OXCCL_INLINE int own_lsa_rank(ncclWindow_t window) { return int(load_invariant(u64(&window->lsaRank))); }
OXCCL_INLINE int own_world_rank(ncclWindow_t window) { return int(load_invariant(u64(&window->lsaRank)) >> 32); }

OXCCL_INLINE u64 resources_in(const ncclDevComm& comm, ncclMultimemHandle multimem) {
  return u64(multimem.mcBasePtr) + (u64(comm.resourceWindow_inlined.mcOffset4K) << 12);
}

}  // namespace oxccl::device

OXCCL_INLINE void* ncclGetLocalPointer(ncclWindow_t window, size_t offset) {
  return oxccl::global_pointer(oxccl::device::own_part(window).start + offset);
}
OXCCL_INLINE void* ncclGetLsaPointer(ncclWindow_t window, size_t offset, int lsaPeer) {
  return oxccl::global_pointer(oxccl::device::lsa_part(window, lsaPeer).start + offset);
}
OXCCL_INLINE void* ncclGetPeerPointer(ncclWindow_t window, size_t offset, ncclTeam team, int peer) {
  return ncclGetLsaPointer(window, offset, oxccl::device::own_lsa_rank(window) + (peer - team.rank) * team.stride);
}
OXCCL_INLINE void* ncclGetPeerPointer(ncclWindow_t window, size_t offset, int worldPeer) {
  return ncclGetPeerPointer(window, offset, {0, oxccl::device::own_world_rank(window), 1}, worldPeer);
}
// Only the LSA team has multicast mappings, so the window alone gives the address.
OXCCL_INLINE void* ncclGetMultimemPointer(ncclWindow_t window, size_t offset, ncclMultimemHandle) {
  return oxccl::global_pointer(oxccl::load_invariant(oxccl::u64(&window->internal.multimem)) + offset);
}
OXCCL_INLINE void* ncclGetLsaMultimemPointer(ncclWindow_t window, size_t offset, const ncclDevComm& comm) {
  return ncclGetMultimemPointer(window, offset, comm.lsaMultimem);
}

// The window that holds one of this rank's addresses, or null.
template <class Coop>
OXCCL_INLINE ncclWindow_t ncclFindWindow(Coop, const ncclDevComm& comm, const void* pointer) {
  using oxccl::u64;
  constexpr u64 kEntryBytes = sizeof(comm.windowTable->entries[0]), kBytes = sizeof(comm.windowTable->entries);
  for (u64 table = u64(comm.windowTable); table; table = oxccl::load_invariant(table + kBytes)) {
    OXCCL_ROLLED
    for (u64 entry = table; entry < table + kBytes; entry += kEntryBytes) {
      oxccl::device::Part own = oxccl::device::part_at(entry);
      if (u64(pointer) - own.start < own.bytes) return ncclWindow_t(oxccl::load_invariant(entry + sizeof(own)));
    }
  }
  return nullptr;
}

OXCCL_INLINE void* ncclGetResourceBufferLocalPointer(const ncclDevComm& comm, ncclDevResourceHandle buffer) {
  return oxccl::global_pointer(comm.internal.resources + ncclGetResourceBufferOffset(buffer));
}
OXCCL_INLINE void* ncclGetResourceBufferLsaPointer(const ncclDevComm& comm, ncclDevResourceHandle buffer, int peer) {
  return ncclGetLsaPointer(comm.resourceWindow, ncclGetResourceBufferOffset(buffer), peer);
}
OXCCL_INLINE void* ncclGetResourceBufferPeerPointer(const ncclDevComm& comm, ncclDevResourceHandle buffer,
                                                    ncclTeam team, int peer) {
  return ncclGetResourceBufferLsaPointer(comm, buffer, ncclTeamRankToLsa(comm, team, peer));
}
OXCCL_INLINE void* ncclGetResourceBufferMultimemPointer(const ncclDevComm& comm, ncclDevResourceHandle buffer,
                                                        ncclMultimemHandle multimem) {
  return oxccl::global_pointer(oxccl::device::resources_in(comm, multimem) + ncclGetResourceBufferOffset(buffer));
}
OXCCL_INLINE void* ncclGetResourceBufferLsaMultimemPointer(const ncclDevComm& comm, ncclDevResourceHandle buffer) {
  return ncclGetResourceBufferMultimemPointer(comm, buffer, comm.lsaMultimem);
}

// The same place in every rank's part of a window.
template <class T>
struct ncclSymPtr {
  using ElementType = T;
  ncclWindow_t window;
  size_t offset;

  NCCL_HOST_DEVICE_INLINE constexpr ncclSymPtr(ncclWindow_t window = nullptr, size_t offset = 0)
      : window(window), offset(offset) {}
  template <class U>
  NCCL_HOST_DEVICE_INLINE operator ncclSymPtr<U>() const {
    return {window, offset};
  }

  NCCL_HOST_DEVICE_INLINE ncclSymPtr& operator+=(ptrdiff_t count) { return offset += count * sizeof(T), *this; }
  NCCL_HOST_DEVICE_INLINE ncclSymPtr& operator-=(ptrdiff_t count) { return *this += -count; }
  NCCL_HOST_DEVICE_INLINE ncclSymPtr operator+(ptrdiff_t count) const { return ncclSymPtr(*this) += count; }
  NCCL_HOST_DEVICE_INLINE ncclSymPtr operator-(ptrdiff_t count) const { return *this + -count; }
  template <class U>
  NCCL_HOST_DEVICE_INLINE ptrdiff_t operator-(ncclSymPtr<U> other) const {
    return ptrdiff_t(offset - other.offset) / ptrdiff_t(sizeof(T));
  }
  NCCL_HOST_DEVICE_INLINE bool operator==(ncclSymPtr other) const {
    return window == other.window && offset == other.offset;
  }
  NCCL_HOST_DEVICE_INLINE bool operator!=(ncclSymPtr other) const { return !(*this == other); }

  OXCCL_INLINE T* localPtr() const { return static_cast<T*>(ncclGetLocalPointer(window, offset)); }
  OXCCL_INLINE T* lsaPtr(int peer) const { return static_cast<T*>(ncclGetLsaPointer(window, offset, peer)); }
  OXCCL_INLINE T* peerPtr(int peer) const { return static_cast<T*>(ncclGetPeerPointer(window, offset, peer)); }
  OXCCL_INLINE T* peerPtr(ncclTeam team, int peer) const {
    return static_cast<T*>(ncclGetPeerPointer(window, offset, team, peer));
  }
  OXCCL_INLINE T* multimemPtr(ncclMultimemHandle multimem) const {
    return static_cast<T*>(ncclGetMultimemPointer(window, offset, multimem));
  }
  OXCCL_INLINE T* lsaMultimemPtr(const ncclDevComm& comm) const { return multimemPtr(comm.lsaMultimem); }
};

OXCCL_INLINE ncclSymPtr<char> ncclGetResourceBuffer(const ncclDevComm& comm, ncclDevResourceHandle buffer) {
  return {comm.resourceWindow, ncclGetResourceBufferOffset(buffer)};
}
