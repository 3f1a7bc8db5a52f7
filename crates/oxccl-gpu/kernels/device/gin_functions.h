// ncclGin's methods as plain functions, with every choice as an argument.
#pragma once

#include "gin.h"

enum ncclGinSignalOp_t { ncclGinSignalInc, ncclGinSignalAdd };
enum ncclGinSignalType { NCCL_GIN_SIGNAL_TYPE_NONE, NCCL_GIN_SIGNAL_TYPE_VA, NCCL_GIN_SIGNAL_TYPE_INDEXED };
typedef enum ncclGinSegmentType {
  ncclGinSegmentTypeDevice,
  ncclGinSegmentTypeMixed,
  ncclGinSegmentTypeHostNuma
} ncclGinSegmentType_t;

struct ncclGin_C : ncclGin {
  OXCCL_INLINE ncclGin_C(const ncclDevComm& comm, unsigned, int context,
                         ncclGinResourceSharingMode mode = NCCL_GIN_RESOURCE_SHARING_GPU)
      : ncclGin(comm, context, mode) {}
};

OXCCL_INLINE void ncclGin_C_initWithResourceSharingMode(ncclGin_C* gin, unsigned mask, const ncclDevComm& comm,
                                                        int context, ncclGinResourceSharingMode mode) {
  const ncclGin_C made(comm, mask, context, mode);
  oxccl::copy_bytes(gin, &made, sizeof made);
}
OXCCL_INLINE void ncclGin_C_init(ncclGin_C* gin, unsigned mask, const ncclDevComm& comm, int context) {
  ncclGin_C_initWithResourceSharingMode(gin, mask, comm, context, NCCL_GIN_RESOURCE_SHARING_GPU);
}

namespace oxccl::device {

OXCCL_INLINE Signal chosen_signal(const ncclGin& gin, ncclGinSignalType type, WindowByte place, u32 index,
                                  bool is_strong, ncclGinSignalOp_t op, u64 value) {
  const u64 addend = op == ncclGinSignalInc ? 1 : value;
  if (type == NCCL_GIN_SIGNAL_TYPE_INDEXED) return indexed_signal(gin.context(), is_strong, index, addend);
  return type == NCCL_GIN_SIGNAL_TYPE_VA ? Signal{Signal::kByAddress, is_strong, place, addend} : Signal{};
}

}  // namespace oxccl::device

// clang-format off
// Runs of parameters. The early forms have only strong signals by index.
#define OXCCL_PEER ncclGin_C* gin, ncclTeam team, int peer
#define OXCCL_SCRATCH bool, ncclGinDescriptorSmem*
#define OXCCL_TAIL ncclCoopAny coop, OXCCL_SCRATCH, cuda::thread_scope, cuda::thread_scope
#define OXCCL_EARLY_SIGNAL bool raises, ncclGinSignal_t index, ncclGinSignalOp_t op, uint64_t addend
#define OXCCL_EARLY_CHOICE raises ? NCCL_GIN_SIGNAL_TYPE_INDEXED : NCCL_GIN_SIGNAL_TYPE_NONE, {}, index, true
#define OXCCL_SIGNAL                                                                                      \
  ncclGinSignalType type, ncclWindow_t signalWindow, size_t signalOffset, ncclGinSignal_t index, bool is_strong, \
  ncclGinSignalOp_t op, uint64_t addend
#define OXCCL_CHOICE type, {signalWindow, signalOffset}, index, is_strong
#define OXCCL_START(kind, to, toOffset, from, fromOffset, value, bytes, counts, counter, ...)                     \
  oxccl::device::start(gin->context(), coop,                                                                      \
      {oxccl::device::kind, ncclTeamRankToWorld(gin->comm, team, peer), {to, toOffset}, {from, fromOffset}, value, \
       bytes, oxccl::device::chosen_signal(*gin, __VA_ARGS__, op, addend), counts,                                 \
       counts ? gin->context().counter_offset(counter) : 0})
// Defines one version of the three calls that can raise a signal.
#define OXCCL_VERSION(suffix, SIGNAL, CHOICE)                                                                        \
  OXCCL_INLINE void ncclGinPut##suffix(OXCCL_PEER, ncclWindow_t to, size_t toOffset, ncclWindow_t from,              \
      size_t fromOffset, size_t bytes, SIGNAL, bool counts, ncclGinCounter_t counter, OXCCL_TAIL, uint32_t = 0,      \
      ncclGinSegmentType_t = ncclGinSegmentTypeDevice) {                                                             \
    OXCCL_START(kPut, to, toOffset, from, fromOffset, 0, bytes, counts, counter, CHOICE);                            \
  }                                                                                                                  \
  OXCCL_INLINE void ncclGinPutValue##suffix(OXCCL_PEER, ncclWindow_t to, size_t offset, uint64_t value, size_t bytes, \
      SIGNAL, OXCCL_TAIL, uint32_t = 0) {                                                                            \
    OXCCL_START(kPutValue, to, offset, nullptr, 0, value, oxccl::least<size_t>(bytes, 8), false, 0, CHOICE);         \
  }                                                                                                                  \
  OXCCL_INLINE void ncclGinSignal##suffix(OXCCL_PEER, SIGNAL, OXCCL_TAIL, uint32_t = 0) {                            \
    OXCCL_START(kPut, nullptr, 0, nullptr, 0, 0, 0, false, 0, CHOICE);                                               \
  }
OXCCL_VERSION(, OXCCL_EARLY_SIGNAL, OXCCL_EARLY_CHOICE)
OXCCL_VERSION(_v2, OXCCL_EARLY_SIGNAL, OXCCL_EARLY_CHOICE)
OXCCL_VERSION(_v3, OXCCL_SIGNAL, OXCCL_CHOICE)

#define OXCCL_LIST(...) __VA_ARGS__
// Defines `name(gin, parameters...)` as `gin->call`.
#define OXCCL_METHOD(name, parameters, call) \
  OXCCL_INLINE auto name(ncclGin_C* gin, OXCCL_LIST parameters) { return gin->call; }
#define OXCCL_GET(name)                                                                                              \
  OXCCL_METHOD(name, (ncclTeam team, int peer, ncclWindow_t from, size_t fromOffset, ncclWindow_t to, size_t toOffset, \
                      size_t bytes, ncclCoopAny coop, OXCCL_SCRATCH, uint32_t,                                       \
                      ncclGinSegmentType_t = ncclGinSegmentTypeDevice),                                              \
               get(team, peer, from, fromOffset, to, toOffset, bytes, coop))
OXCCL_GET(ncclGinGet)
OXCCL_GET(ncclGinGet_v2)
OXCCL_METHOD(ncclGinFlush, (ncclCoopAny coop, cuda::memory_order order), flush(coop, order))
OXCCL_METHOD(ncclGinFlush_v2, (ncclCoopAny coop, cuda::memory_order order, OXCCL_SCRATCH), flush(coop, order))
OXCCL_METHOD(ncclGinFlushTimeout, (ncclCoopAny coop, cuda::memory_order order, OXCCL_SCRATCH, uint64_t cycles),
             flush(coop, order, ncclGin_None(), cycles))
OXCCL_METHOD(ncclGinFlushAsync,
             (ncclTeam team, uint32_t peer, ncclGinRequest_t* request, ncclCoopAny coop, uint32_t, OXCCL_SCRATCH),
             flushAsync(team, peer, request, coop))
OXCCL_METHOD(ncclGinWait, (ncclGinRequest_t* request, ncclCoopAny coop, OXCCL_SCRATCH, cuda::memory_order),
             wait(*request, coop))
OXCCL_METHOD(ncclGinWaitTimeout,
             (ncclGinRequest_t* request, ncclCoopAny coop, OXCCL_SCRATCH, cuda::memory_order order, uint64_t cycles),
             wait(*request, coop, ncclGin_None(), order, cycles))

// Defines the read, the two waits and the reset of one kind of count.
#define OXCCL_COUNT(Kind, suffix, parameters, ...)                                                                  \
  OXCCL_METHOD(ncclGinRead##Kind##suffix, (OXCCL_LIST parameters, int bits, cuda::memory_order order),              \
               read##Kind(__VA_ARGS__, bits, order))                                                                \
  OXCCL_METHOD(ncclGinWait##Kind##suffix,                                                                           \
               (ncclCoopAny coop, OXCCL_LIST parameters, uint64_t least, int bits, cuda::memory_order order),       \
               wait##Kind(coop, __VA_ARGS__, least, bits, order))                                                   \
  OXCCL_METHOD(ncclGinWait##Kind##Timeout##suffix,                                                                  \
               (ncclCoopAny coop, OXCCL_LIST parameters, uint64_t least, int bits, cuda::memory_order order,        \
                uint64_t cycles),                                                                                   \
               wait##Kind(coop, __VA_ARGS__, least, bits, order, cycles))                                           \
  OXCCL_METHOD(ncclGinReset##Kind##suffix, parameters, reset##Kind(__VA_ARGS__))
OXCCL_COUNT(Counter, , (ncclGinCounter_t counter), counter)
OXCCL_COUNT(Signal, , (ncclGinSignal_t signal), signal)
OXCCL_COUNT(Signal, VA, (ncclWindow_t window, size_t offset), window, offset)

OXCCL_METHOD(ncclGinGetSignalShadowPtr, (ncclGinSignal_t signal), getSignalShadowPtr(signal))
OXCCL_METHOD(ncclGinIncreaseSignalShadow, (ncclGinSignal_t signal, uint64_t delta), increaseSignalShadow(signal, delta))
OXCCL_METHOD(ncclGinWaitSignalMeetShadow,
             (ncclCoopAny coop, ncclGinSignal_t signal, int bits, cuda::memory_order order),
             waitSignalMeetShadow(coop, signal, bits, order))
OXCCL_METHOD(ncclGinWaitSignalFollowShadow,
             (ncclCoopAny coop, ncclGinSignal_t signal, uint64_t leastDelta, uint64_t* before, uint64_t* delta,
              int bits, cuda::memory_order order),
             waitSignalFollowShadow(coop, signal, leastDelta, before, delta, bits, order))
// clang-format on

#undef OXCCL_PEER
#undef OXCCL_SCRATCH
#undef OXCCL_TAIL
#undef OXCCL_EARLY_SIGNAL
#undef OXCCL_EARLY_CHOICE
#undef OXCCL_SIGNAL
#undef OXCCL_CHOICE
#undef OXCCL_START
#undef OXCCL_VERSION
#undef OXCCL_LIST
#undef OXCCL_METHOD
#undef OXCCL_GET
#undef OXCCL_COUNT
