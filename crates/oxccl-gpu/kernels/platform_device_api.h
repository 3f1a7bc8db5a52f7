// The part of platform.h that the device API needs most: atomic adds, groups of lanes and waves, and multicast.
#pragma once

#if defined(__CUDACC__) && !defined(__HIP__)
struct __half;
struct __nv_bfloat16;
#endif

namespace oxccl {

OXCCL_INLINE void compiler_barrier() { asm volatile("" ::: "memory"); }

OXCCL_INLINE void copy_bytes(void* to, const void* from, u64 bytes) {
#ifdef __CUDACC_RTC__
  memcpy(to, from, bytes);
#else
  __builtin_memcpy(to, from, bytes);
#endif
}

// The same value, of which the compiler works out nothing ahead of this point. So a path that is seldom taken holds no
// registers elsewhere.
OXCCL_INLINE u64 only_here(u64 value) {
#if defined(OXCCL_AMD) && defined(__HIP_DEVICE_COMPILE__)
  asm volatile("" : "+v"(value));
#elif defined(__CUDA_ARCH__)
  asm volatile("" : "+l"(value));
#endif
  return value;
}

// As load_constant, in a form that the compiler may merge with others and take out of loops.
OXCCL_INLINE u64 load_invariant(u64 address) {
#if defined(OXCCL_HOST) || defined(OXCCL_AMD)
  return load_constant(address);
#else
  return __ldg(reinterpret_cast<const u64*>(address));
#endif
}

#ifdef OXCCL_HOST

using Lanes = u64;

inline void* global_pointer(u64 address) { return reinterpret_cast<void*>(address); }
inline u64 fetch_add_device(u64 address, u64 value) {
  return __atomic_fetch_add(aligned<u64>(address), value, __ATOMIC_RELAXED);
}
inline void add_relaxed(u64 address, u64 value) { fetch_add_device(address, value); }
inline void raise_to_device(u64 address, u64 value) {
  u64 old = load_relaxed(address);
  while (old < value) old = __sync_val_compare_and_swap(aligned<u64>(address), old, value);
}
inline u64 reverse_bytes(u64 value) { return __builtin_bswap64(value); }
inline bool in_any_lane_in_step(bool vote) { return vote; }
inline u32 count_bits(u64 bits) { return __builtin_popcountll(bits); }
inline u32 grid_blocks() { return gridDim.x; }
inline u64 cycles() {
  static __shared__ u64 readings;
  return ++readings;
}

// Fibers of one block meet at the place of their first thread, or of their span.
inline bool meet_or(u32 place, u32 threads, bool vote) {
  static __shared__ struct {
    u32 waiting, round;
    bool votes, outcome;
  } places[1024 + 16];
  auto& meeting = places[place];
  u32 round = meeting.round;
  meeting.votes |= vote;
  if (++meeting.waiting == threads) meeting = {0, round + 1, false, meeting.votes};
  while (meeting.round == round) relax();
  return meeting.outcome;
}
inline Lanes active_lanes() { return 1ull << lane_index(); }
inline bool sync_lanes_or(Lanes lanes, bool vote) {
  return meet_or(wave_index() * kWave + __builtin_ctzll(lanes), count_bits(lanes), vote);
}
inline void sync_lanes(Lanes lanes) { sync_lanes_or(lanes, false); }
inline bool sync_waves_or(u32 id, u32 waves, bool vote) { return meet_or(1024 + id, waves * kWave, vote); }
inline u32 read_lane(Lanes lanes, u32 value, u32 lane) {
  static __shared__ u32 values[1024];
  values[threadIdx.x] = value;
  sync_lanes(lanes);
  value = values[wave_index() * kWave + lane];
  sync_lanes(lanes);
  return value;
}

#elif defined(OXCCL_AMD)

using Lanes = u64;

OXCCL_INLINE Lanes ballot(bool vote) {
#if defined(__GFX11__) || defined(__GFX12__)
  return __builtin_amdgcn_ballot_w32(vote);
#else
  return __builtin_amdgcn_ballot_w64(vote);
#endif
}
OXCCL_INLINE void* global_pointer(u64 address) { return (void*)OXCCL_GLOBAL(void, address); }
OXCCL_INLINE u64 fetch_add_device(u64 address, u64 value) {
  return __scoped_atomic_fetch_add(OXCCL_GLOBAL(u64, address), value, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
}
OXCCL_INLINE void add_relaxed(u64 address, u64 value) {
  __scoped_atomic_fetch_add(OXCCL_GLOBAL(u64, address), value, __ATOMIC_RELAXED, __MEMORY_SCOPE_SYSTEM);
}
OXCCL_INLINE void raise_to_device(u64 address, u64 value) {
  __scoped_atomic_fetch_max(OXCCL_GLOBAL(u64, address), value, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
}
OXCCL_INLINE u64 reverse_bytes(u64 value) { return __builtin_bswap64(value); }
// Over the lanes that cannot go on without the caller. Where lanes run freely, that is the caller alone.
OXCCL_INLINE bool in_any_lane_in_step(bool vote) { return ballot(vote) != 0; }
OXCCL_INLINE u32 count_bits(u64 bits) { return __builtin_popcountll(bits); }
OXCCL_INLINE u32 grid_blocks() { return gridDim.x * gridDim.y * gridDim.z; }
OXCCL_INLINE u64 cycles() { return __builtin_readcyclecounter(); }

OXCCL_INLINE Lanes active_lanes() { return ballot(true); }
OXCCL_INLINE void sync_lanes(Lanes) {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
OXCCL_INLINE bool sync_lanes_or(Lanes lanes, bool vote) {
  sync_lanes(lanes);
  return (ballot(vote) & lanes) != 0;
}
// These GPUs have one barrier for a block, so a span is one wave or all of them.
OXCCL_INLINE bool sync_waves_or(u32, u32 waves, bool vote) {
  if (waves == 1) return sync_lanes_or(~0ull, vote);
  if (waves * kWave != blockDim.x) __builtin_trap();
  await_own_accesses();
  return __syncthreads_or(vote);
}
OXCCL_INLINE u32 read_lane(Lanes, u32 value, u32 lane) { return __builtin_amdgcn_ds_bpermute(4 * lane, value); }

#else

using Lanes = u32;

OXCCL_INLINE void* global_pointer(u64 address) { return __cvta_global_to_generic(address); }
OXCCL_INLINE u64 fetch_add_device(u64 address, u64 value) {
  u64 old;
  asm volatile("atom.relaxed.gpu.global.add.u64 %0, [%1], %2;" : "=l"(old) : "l"(address), "l"(value) : "memory");
  return old;
}
OXCCL_INLINE void add_relaxed(u64 address, u64 value) {
  asm volatile("red.relaxed.sys.global.add.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}
OXCCL_INLINE void raise_to_device(u64 address, u64 value) {
  asm volatile("red.relaxed.gpu.global.max.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}
OXCCL_INLINE u64 reverse_bytes(u64 value) {
  return u64(__byte_perm(u32(value), 0, 0x0123)) << 32 | __byte_perm(u32(value >> 32), 0, 0x0123);
}
OXCCL_INLINE bool in_any_lane_in_step(bool vote) { return vote; }
OXCCL_INLINE u32 count_bits(u64 bits) { return __popcll(bits); }
OXCCL_INLINE u32 grid_blocks() { return gridDim.x * gridDim.y * gridDim.z; }
OXCCL_INLINE u64 cycles() { return clock64(); }

OXCCL_INLINE Lanes active_lanes() { return __activemask(); }
OXCCL_INLINE void sync_lanes(Lanes lanes) { __syncwarp(lanes); }
OXCCL_INLINE bool sync_lanes_or(Lanes lanes, bool vote) {
  __syncwarp(lanes);
  return __any_sync(lanes, vote);
}
// Barrier 0 is the block's.
OXCCL_INLINE bool sync_waves_or(u32 id, u32 waves, bool vote) {
  u32 any;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; barrier.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p;}"
               : "=r"(any)
               : "r"(id + 1), "r"(waves * kWave), "r"(u32(vote))
               : "memory");
  return any;
}
OXCCL_INLINE u32 read_lane(Lanes lanes, u32 value, u32 lane) { return __shfl_sync(lanes, value, lane); }

#endif

#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1202

constexpr bool kHasMulticast = true;

// Orders accesses to the same memory through its multicast address and through its own.
OXCCL_INLINE void fence_aliases() { asm volatile("fence.proxy.alias;" ::: "memory"); }

OXCCL_INLINE void multicast_increment(u64 address) {
  asm volatile("multimem.red.relaxed.sys.global.add.u64 [%0], 1;" ::"l"(address) : "memory");
}

template <int kWords>
OXCCL_INLINE void multicast_store(u64 address, const u32* words) {
  if constexpr (kWords == 4) {
    asm volatile("multimem.st.relaxed.sys.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(words[0]),
                 "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  } else {
    for (int word = 0; word < kWords; ++word) {
      asm volatile("multimem.st.relaxed.sys.global.b32 [%0], %1;" ::"l"(address + 4 * word), "r"(words[word])
                   : "memory");
    }
  }
}

// The sums over all ranks of `kWords` words of elements, whose type is that of the first argument.
#define OXCCL_LOAD_SUM(form, ...) \
  asm volatile("multimem.ld_reduce.relaxed.sys.global.add." form : __VA_ARGS__ : "l"(address) : "memory")
#define OXCCL_PACKED_SUM(T, before, type)                                                                          \
  template <int kWords>                                                                                            \
  OXCCL_INLINE void multicast_sum(const T*, u64 address, u32* words) {                                             \
    if constexpr (kWords == 4) {                                                                                   \
      OXCCL_LOAD_SUM(before "v4." type " {%0, %1, %2, %3}, [%4];", "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), \
                     "=r"(words[3]));                                                                              \
    } else {                                                                                                       \
      OXCCL_LOAD_SUM(before type " %0, [%1];", "=r"(words[0]));                                                    \
    }                                                                                                              \
  }
OXCCL_PACKED_SUM(float, "", "f32")
OXCCL_PACKED_SUM(__half, "acc::f32.", "f16x2")
OXCCL_PACKED_SUM(__nv_bfloat16, "acc::f32.", "bf16x2")
template <int kWords, class T>
OXCCL_INLINE void multicast_sum(const T*, u64 address, u32* words) {
  static_assert(!__is_class(T) && sizeof(T) >= 4, "multimem sums f16, bf16, and numbers of 32 and 64 bits");
  for (int word = 0; word < kWords; word += sizeof(T) / 4, address += sizeof(T)) {
    if constexpr (sizeof(T) == 4) {
      OXCCL_LOAD_SUM("u32 %0, [%1];", "=r"(words[word]));
    } else {
      u64 sum;
      if constexpr (T(1) / 2 > 0) {
        OXCCL_LOAD_SUM("f64 %0, [%1];", "=l"(sum));
      } else {
        OXCCL_LOAD_SUM("u64 %0, [%1];", "=l"(sum));
      }
      words[word] = u32(sum), words[word + 1] = u32(sum >> 32);
    }
  }
}
#undef OXCCL_PACKED_SUM
#undef OXCCL_LOAD_SUM

#else

OXCCL_INLINE void fence_aliases() {}

// No multicast address exists for this target, so an access through one is a fault.
OXCCL_INLINE void multicast_increment(u64) { store_relaxed(0, 0); }
#ifdef OXCCL_HOST
// The test driver has stores, and what the built-in kernels make their sums of.
constexpr bool kHasMulticast = true;
template <int kWords>
OXCCL_INLINE void multicast_store(u64 address, const u32* words) {
  u64 copies[64];
  for (u32 copy = oxccl_host_find_copies(address, copies); copy-- > 0;) {
    for (int word = 0; word < kWords; word += 2) {
      kWords == 1 ? store(copies[copy], words[0])
                  : store_relaxed(copies[copy] + 4 * word, u64(words[word + 1]) << 32 | words[word]);
    }
  }
}
#else
constexpr bool kHasMulticast = false;
template <int kWords>
OXCCL_INLINE void multicast_store(u64, const u32*) {
  multicast_increment(0);
}
#endif
template <int kWords>
OXCCL_INLINE void multicast_sum(const void*, u64, u32* words) {
  for (int word = 0; word < kWords; ++word) words[word] = u32(load_relaxed(0));
}

#endif

}  // namespace oxccl
