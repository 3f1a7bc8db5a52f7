// A caller that is built with the headers of one release of NVIDIA's NCCL. On the test driver, device memory is
// addressable, so this does on the host what NVIDIA's kernels do, through the fields that those headers declare.
#include <nccl.h>
#include <nccl_device.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#define SINCE(minor, patch) (NCCL_VERSION_CODE >= NCCL_VERSION(2, minor, patch))
#if SINCE(30, 0)
#include <nccl_device/gin/proxy/gin_proxy_device_host_common.h>
#endif

#define CHECK(condition) \
  ((condition) ? void() : (fprintf(stderr, "%d: %s: %s\n", __LINE__, #condition, ncclGetLastError(0)), _exit(1)))
#define OK(call) CHECK((call) == ncclSuccess)

constexpr int kRanks = 3;
constexpr size_t kWords = 1 << 17;

template <class Ready>
void await(Ready is_ready) {
  while (std::atomic_thread_fence(std::memory_order_seq_cst), !is_ready()) usleep(100);
}

template <class Window>
char* part_of(const Window& window, int lsa_rank) {
  return window.lsaFlatBase + (uint64_t(lsa_rank * window.stride4G) << 32);
}

ncclDevCommRequirements nothing() {
#if SINCE(29, 0)
  return NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
#else
  return {};
#endif
}

struct Guarded {
  ncclDevComm comm;
  uint64_t guard = 0x5555;
};

// The LSA barrier's words, as its last one uses them.
void meet(const ncclDevComm& comm, ncclLsaBarrierHandle barrier, uint32_t epoch) {
  auto inboxes = [&](int owner) {
    auto words = (uint32_t*)(part_of(comm.resourceWindow_inlined, owner) + 128 * size_t(barrier.bufHandle));
    return words + 3 * barrier.nBarriers + (barrier.nBarriers - 1) * comm.lsaSize;
  };
  for (int peer = 0; peer < comm.lsaSize; ++peer)
    __atomic_store_n(inboxes(peer) + comm.lsaRank, epoch, __ATOMIC_RELEASE);
  for (int peer = 0; peer < comm.lsaSize; ++peer) await([&] { return inboxes(comm.lsaRank)[peer] >= epoch; });
}

void check_lsa(ncclComm_t comm, int rank, ncclWindow_t window, uint64_t* own) {
  ncclDevCommRequirements wanted = nothing();
  wanted.lsaBarrierCount = 5;
#if !SINCE(30, 0)
  // PyTorch asks for them, and never uses them.
  wanted.railGinBarrierCount = 5;
#endif
  Guarded out;
  const ncclDevComm& device = out.comm;
  OK(ncclDevCommCreate(comm, &wanted, &out.comm));
  CHECK(out.guard == 0x5555 && device.rank == rank && device.nRanks == kRanks && device.lsaBarrier.nBarriers == 5);
  const ncclTeam lsa = ncclTeamLsa(comm);
  CHECK(device.lsaRank == lsa.rank && device.lsaSize == lsa.nRanks && !device.lsaMultimem.mcBasePtr);
  CHECK(device.nRanks_rcp32 == nccl::utility::idivRcp32(kRanks));
  CHECK(device.lsaSize_rcp32 == nccl::utility::idivRcp32(lsa.nRanks));
  CHECK(part_of(*device.resourceWindow, lsa.rank) == part_of(device.resourceWindow_inlined, lsa.rank));
  CHECK(window->lsaRank == lsa.rank && window->worldRank == rank && window->mcOffset4K == 0);
  const auto& listed = device.windowTable->entries[0];
  CHECK(listed.base == uintptr_t(own) && listed.size == 8 * kWords && listed.window == window);
#if SINCE(29, 5)
  CHECK(*device.abortFlag == 0);
#endif
  for (int peer = 0; peer < lsa.nRanks; ++peer) ((uint64_t*)part_of(*window, peer))[lsa.rank] = 100 * peer + rank;
  meet(device, device.lsaBarrier, 1);
  for (int peer = 0; peer < lsa.nRanks; ++peer) CHECK(own[peer] == uint64_t(100 * lsa.rank + rank - lsa.rank + peer));
#if SINCE(32, 6)
  for (int peer = 0; peer < kRanks; ++peer) {
    const int delta = lsa.nRanks > 1 ? peer * window->stride4G : peer == rank ? 0 : NCCL_LSA_PEER_DELTA4G_INVALID;
    CHECK(window->lsaPeerDelta4G[peer] == delta);
  }
#endif
  meet(device, device.lsaBarrier, 2);
  OK(ncclDevCommDestroy(comm, &device));
  CHECK(ncclDevCommDestroy(comm, &device) == ncclInvalidArgument);
}

#if SINCE(30, 0)
struct Context {
  const ncclGinProxyGpuCtx_t& queue;
  ncclWindow_t window;

  struct Request {
    int op;
    size_t to, from, bytes;
    uint32_t signal, counter;
    uint64_t addend, value;
  };

  void post(int peer, Request request) const {
#if SINCE(31, 0)
    const auto handle = uint64_t(window->ginWinsDefaultBackend[0]);
#else
    const auto handle = uint64_t(window->ginWins[0]);
#endif
    // NVIDIA's kernels leave what they do not set as they find it.
    ncclGinProxyGfd_t descriptor;
    memset(&descriptor, 0xff, sizeof descriptor);
    ncclGinProxyQword_t* words = descriptor.qword;
    words[ncclGinProxyGfdHeader].header.version = NCCL_GIN_PROXY_GFD_VERSION;
    words[ncclGinProxyGfdHeader].header.size = request.bytes;
    words[ncclGinProxyGfdHeaderExt].headerExt.op = request.op;
    if (request.op & ncclGinProxyOpWithInline) {
      words[ncclGinProxyGfdInlineLow].inlineLow.inlineValLow = request.value;
      words[ncclGinProxyGfdInlineLow].inlineLow.inlineValLow2 = request.value >> 32;
      words[ncclGinProxyGfdInlineHigh].inlineHigh.inlineValHigh = request.value >> 48;
    } else {
      words[ncclGinProxyGfdSrcOff].srcOff.srcOff = 4096 * window->ginOffset4K + request.from;
      words[ncclGinProxyGfdSrcHandle].srcHandle.srcHandle = handle;
    }
    words[ncclGinProxyGfdDstOff].dstOff.dstOff = 4096 * window->ginOffset4K + request.to;
    words[ncclGinProxyGfdDstHandle].dstHandle.dstHandle = handle;
    words[ncclGinProxyGfdCompletion].completion.counterId = request.counter;
    words[ncclGinProxyGfdCompletion].completion.signalId = request.signal;
    words[ncclGinProxyGfdCompletion].completion.signalValLow = request.addend;
    words[ncclGinProxyGfdSignalVal].signalVal.signalValLow2 = request.addend >> 16;
    words[ncclGinProxyGfdSignalVal].signalVal.signalValHigh = request.addend >> 32;

    const uint32_t index = queue.pis[peer]++;
    await([&] { return index - queue.cis[peer] < queue.queueSize; });
    auto slot = (uint64_t*)&queue.queues[peer * queue.queueSize + index % queue.queueSize];
    for (int word = 7; word >= 0; --word) __atomic_store_n(slot + word, words[word].raw, __ATOMIC_RELEASE);
  }

  void flush(int peer) const {
    await([&] { return queue.cis[peer] == queue.pis[peer]; });
  }
};

void check_gin(ncclComm_t comm, int rank, ncclWindow_t window, uint64_t* own) {
  ncclCommProperties_t has = NCCL_COMM_PROPERTIES_INITIALIZER;
  OK(ncclCommQueryProperties(comm, &has));
  CHECK(has.ginType == NCCL_GIN_TYPE_PROXY && has.railedGinType == NCCL_GIN_TYPE_PROXY);
  ncclDevCommRequirements wanted = nothing();
  wanted.ginConnectionType = NCCL_GIN_CONNECTION_FULL, wanted.ginContextCount = 3, wanted.ginQueueDepth = 4;
  wanted.ginSignalCount = 2, wanted.ginCounterCount = 2;
  wanted.railGinBarrierCount = 1, wanted.worldGinBarrierCount = 1, wanted.barrierCount = 2;
  // Room for a get of each rank's value, a signal by address, a value from each rank, and what is put and got.
  constexpr size_t kSignal = 8, kValues = 16, kLength = 9000, kSource = 32, kPut = kSource + kLength,
                   kGot = kPut + kLength;
  for (size_t index = 0; index < kLength; ++index) own[kSource + index] = index << 8 | rank;
  own[kSignal] = 5;
  Guarded out;
  const ncclDevComm& device = out.comm;
  // The second one has the pinned memory of the first, whose request nobody has waited for.
  OK(ncclDevCommCreate(comm, &wanted, &out.comm));
  Context{((ncclGinProxyGpuCtx_t*)device.ginHandles[0])[2], window}.post(
      rank, {ncclGinProxyOpPut | ncclGinProxyOpWithCounter, 0, 0, 0, 0, 0, 0, 0});
  OK(ncclDevCommDestroy(comm, &device));
  OK(ncclDevCommCreate(comm, &wanted, &out.comm));
  const uint32_t rail = ncclTeamRail(comm).nRanks;
  CHECK(out.guard == 0x5555 && device.ginConnectionCount == 1 && device.ginNetDeviceTypes[0] == NCCL_GIN_TYPE_PROXY);
  CHECK(device.ginContextCount == 3 && device.ginCounterCount == 2 && device.hybridLsaBarrier.nBarriers == 2);
  CHECK(device.railGinBarrier.signal0 == 2 && device.worldGinBarrier.signal0 == 2 + rail);
  CHECK(device.hybridRailGinBarrier.signal0 == 2 + rail + kRanks && *device.abortFlag == 0);
  const uint32_t dense = 2 + 3 * rail + kRanks;
  CHECK(device.ginSignalCount == int(dense) + 2 * kRanks && !device.ginSignalShadows[3 * device.ginSignalCount - 1]);
#if SINCE(31, 0)
  CHECK(device.hybridDenseGinBarrier.signal0 == dense && device.backendIndex == 0 && device.ginStrongLegacySignals);
  CHECK(device.ginConnectionStride == 1 && device.ginContextStride == 1 && device.cftSize == 1);
  CHECK(has.devCommRuntimeVersionSize == sizeof device && has.ginSupport[NCCL_GIN_TYPE_PROXY] && !has.ginSupport[7]);
#elif SINCE(30, 7)
  CHECK(device.hybridWorldGinBarrier.signal0 == dense && device.ginStrongLegacySignals);
  CHECK(!device.ginConnectionsRailed && !device.ginContextsRailed);
#else
  CHECK(!device.ginIsRailed);
#endif
#if SINCE(30, 4)
  CHECK(window->numSegments == 1);
#endif

  const Context gin{((ncclGinProxyGpuCtx_t*)device.ginHandles[0])[2], window};
  const int next = (rank + 1) % kRanks, previous = (rank + kRanks - 1) % kRanks, put = ncclGinProxyOpPut;
  constexpr uint64_t kBig = 0xfedcba9876543210;
  CHECK(gin.queue.nranks == kRanks && gin.queue.queueSize == 4);
  for (int round = 0; round < 10; ++round) {
    for (int peer = 0; peer < kRanks; ++peer) {
      const int op = put | ncclGinProxyOpWithInline | ncclGinProxyOpWithSignalAdd;
      gin.post(peer, {op, 8 * (kValues + rank), 0, 8, 1, 0, kBig, kBig + round + rank});
    }
  }
  const int with_both = put | ncclGinProxyOpWithSignalInc | ncclGinProxyOpWithCounter;
  gin.post(next, {with_both, 8 * kPut, 8 * kSource, 8 * kLength, 0, 1, 1, 0});
  gin.post(next, {ncclGinProxyOpVASignal | ncclGinProxyOpWithSignalAdd, 0, 8 * kSignal, 0, 0, 0, 7, 0});
  gin.post(next, {ncclGinProxyOpGet, 8 * kGot, 8 * kSource, 8 * kLength, 0, 0, 0, 0});
  gin.post(rank, {ncclGinProxyOpFlush, 0, 0, 0, 0, 0, 0, 0});
  gin.flush(next), gin.flush(rank);
  CHECK(gin.queue.counters[0] == 0 && gin.queue.counters[1] == 1);
  for (size_t index = 0; index < kLength; ++index) CHECK(own[kGot + index] == (index << 8 | next));
  await([&] { return gin.queue.signals[0] == 1 && gin.queue.signals[1] == 10 * kRanks * kBig && own[kSignal] == 12; });
  for (size_t index = 0; index < kLength; ++index) CHECK(own[kPut + index] == (index << 8 | previous));
  for (int peer = 0; peer < kRanks; ++peer) CHECK(own[kValues + peer] == kBig + 9 + peer);

  // A reset, as the release's kernels make it.
#if SINCE(30, 7)
  CHECK(!gin.queue.lastIssuedGet[kRanks - 1] && !gin.queue.lastVisibleGet[kRanks - 1] && !gin.queue.signalOffsets[0]);
  const uint64_t origin = gin.queue.signalOffsets[0] = gin.queue.signals[0];
#else
  const uint64_t origin = gin.queue.signals[0] = 0;
#endif
  gin.queue.counters[1] = 0;
  gin.post(rank, {with_both, 0, 0, 0, 0, 1, 1, 0});
  await([&] { return gin.queue.signals[0] == origin + 1 && gin.queue.counters[1] == 1; });

  // Once all ranks are here, a signal that is out of range fails them. A kernel must still find room to end.
  const Context last{((ncclGinProxyGpuCtx_t*)device.ginHandles[0])[0], window};
  last.post(0, {put | ncclGinProxyOpWithSignalInc, 0, 0, 0, 0, 0, 1, 0});
  if (rank == 0) {
    await([&] { return last.queue.signals[0] == kRanks; });
    last.post(0, {put | ncclGinProxyOpWithSignalInc, 0, 0, 0, 1000, 0, 1, 0});
  }
  await([&] { return *device.abortFlag != 0; });
  ncclResult_t state;
  OK(ncclCommGetAsyncError(comm, &state));
  CHECK(state == ncclInvalidArgument && strstr(ncclGetLastError(comm), "a signal of rank 0 is refused"));
  for (int round = 0; round < 10; ++round) gin.post(next, {put, 0, 0, 8, 0, 0, 0, 0});
  gin.flush(next);
}
#else
void check_gin(ncclComm_t comm, int, ncclWindow_t, uint64_t*) {
#if SINCE(29, 0)
  ncclCommProperties_t has = NCCL_COMM_PROPERTIES_INITIALIZER;
  memset(&has.ginType, 0xff, sizeof has.ginType);
  OK(ncclCommQueryProperties(comm, &has));
  CHECK(has.deviceApiSupport && has.ginType == NCCL_GIN_TYPE_NONE);
#endif
  ncclDevCommRequirements wanted = nothing();
  wanted.lsaBarrierCount = wanted.ginSignalCount = 1;
  CHECK(ncclDevCommCreate(comm, &wanted, (ncclDevComm*)8) == ncclInvalidUsage && strstr(ncclGetLastError(0), "2.30"));
}
#endif

// With an argument, each rank is on a host of its own.
int main(int arguments, char**) {
  setenv("NCCL_SOCKET_IFNAME", "=lo", 1);
  int ends[2], rank = kRanks - 1, status;
  CHECK(pipe(ends) == 0);
  while (rank > 0 && fork() != 0) --rank;
  alarm(120);
  const char host[] = {char('a' + rank), 0};
  if (arguments > 1) setenv("NCCL_HOSTID", host, 1);
  ncclUniqueId id;
  if (rank == 0) OK(ncclGetUniqueId(&id));
  for (int other = 1; other < kRanks && rank == 0; ++other) CHECK(write(ends[1], &id, sizeof id) == sizeof id);
  CHECK(rank == 0 || read(ends[0], &id, sizeof id) == sizeof id);

  ncclComm_t comm;
  ncclWindow_t window;
  uint64_t* memory;
  OK(ncclCommInitRank(&comm, kRanks, id, rank));
  OK(ncclMemAlloc((void**)&memory, 4096 + 8 * kWords));
  uint64_t* own = memory + 512;
  OK(ncclCommWindowRegister(comm, own, 8 * kWords, &window, NCCL_WIN_COLL_SYMMETRIC));
  check_lsa(comm, rank, window, own);
  check_gin(comm, rank, window, own);
  OK(ncclCommAbort(comm));
  while (rank == 0 && wait(&status) > 0) CHECK(status == 0);
}
