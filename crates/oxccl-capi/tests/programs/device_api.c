// The host's side of the device API. On the test driver, device memory is addressable.
#include <sys/mman.h>

#include "harness.h"

RANK_CASE(device_communicators, 2) {
  ncclDevCommRequirements_t wanted = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
  ncclDevComm_t device;
  if (!on_gpu()) {
    FAILS(ncclDevCommCreate(self->comm, &wanted, &device), ncclInvalidUsage, "the communicator is on the CPU");
    return;
  }
  ncclLsaBarrierHandle_t lsa;
  ncclGinBarrierHandle_t gin;
  ncclLLA2AHandle_t ll;
  ncclDevResourceHandle_t buffer;
  ncclGinCounter_t counter;
  ncclDevResourceRequirements_t entries[4] = {{.bufferSize = 1,
                                               .bufferAlign = 4096,
                                               .outBufferHandle = &buffer,
                                               .ginCounterCount = 2,
                                               .outGinCounterStart = &counter}};
  OK(ncclLsaBarrierCreateRequirement(ncclTeamLsa(self->comm), 5, &lsa, &entries[1]));
  OK(ncclGinBarrierCreateRequirement(self->comm, ncclTeamWorld(self->comm), 3, &gin, &entries[2]));
  OK(ncclLLA2ACreateRequirement(2, ncclLLA2ACalcSlots(10, 12), &ll, &entries[3]));
  for (int i = 0; i < 3; i++) entries[i].next = &entries[i + 1];
  wanted.resourceRequirementsList = entries;
  wanted.lsaBarrierCount = 9, wanted.ginSignalCount = 7, wanted.ginCounterCount = 1, wanted.worldGinBarrierCount = 1;
  wanted.ginContextCount = 3, wanted.ginQueueDepth = 100, wanted.ginType = NCCL_GIN_TYPE_PROXY;
  OK(ncclGroupStart());
  OK(ncclDevCommCreate(self->comm, &wanted, &device));
  OK(ncclGroupEnd());
  CHECK(device.rank == self->rank && device.nRanks == 2 && device.lsaSize == 2 && device.lsaBarrier.nBarriers == 9);
  CHECK(device.ginSignalCount == 7 + 6 + 2 && device.ginCounterCount == 3 && device.ginContextCount == 3);
  CHECK(device.internal.queueDepth == 128 && device.internal.lsaBackEnd == 2 && *device.abortFlag == 0);
  CHECK(ncclGetResourceBufferOffset(buffer) == 4096 && counter == 1 && gin.signal0 == 7);
  CHECK(lsa.nBarriers == 5 && lsa.bufHandle > buffer && ll.nSlots == 20 && ll.bufHandle > lsa.bufHandle + 1);
  OK(ncclDevCommDestroy(self->comm, &device));
  FAILS(ncclDevCommDestroy(self->comm, &device), ncclInvalidArgument, "not a live one");

  entries[3].next = entries;
  FAILS(ncclDevCommCreate(self->comm, &wanted, &device), ncclInvalidArgument, "has a loop");
  wanted.resourceRequirementsList = NULL, wanted.ginType = NCCL_GIN_TYPE_GDAKI;
  FAILS(ncclDevCommCreate(self->comm, &wanted, &device), ncclInvalidUsage, "ginType is 3");
  wanted.ginType = NCCL_GIN_TYPE_NONE, wanted.cftBarrierCount = 1;
  FAILS(ncclDevCommCreate(self->comm, &wanted, &device), ncclInvalidUsage, "CFT");
}

// The struct ends at a page that faults, and the output is in that page.
CASE(requirements_from_unknown_headers_are_refused) {
  size_t page = sysconf(_SC_PAGESIZE);
  char* pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CHECK(mprotect(pages + page, page, PROT_NONE) == 0);
  ncclComm_t comm = lone_rank();
  const struct {
    uint64_t start[2];
    const char* advice;
  } marked[] = {{{136, NCCL_API_MAGIC | 23300ull << 32}, "NCCL 2.33.0;"},
                {{136, NCCL_API_MAGIC | 23208ull << 32}, "NCCL 2.32.8;"},
                {{120, OXCCL_DEVICE_MAGIC | 1ull << 32}, "compile it again"}};
  for (int i = 0; i < 3; i++) {
    void* theirs = memcpy(pages + page - 16, marked[i].start, 16);
    FAILS(ncclDevCommCreate(comm, theirs, (void*)(pages + page)), ncclInvalidUsage, marked[i].advice);
    FAILS(ncclDevCommDestroy(comm, (void*)(pages + page - 8)), ncclInvalidUsage, marked[i].advice);
  }
  // One of 2.28.3 with its LSA barriers, and a later one that is zeroed in place of its initializer.
  const ncclDevCommRequirements_t zeroed = {.lsaBarrierCount = 4};
  const int early[14] = {[5] = 4};
  FAILS(ncclDevCommCreate(comm, (void*)memcpy(pages, early, sizeof early), (void*)(pages + page)), ncclInvalidUsage,
        "NCCL 2.28.3");
  FAILS(ncclDevCommCreate(comm, &zeroed, (void*)(pages + page)), ncclInvalidUsage, "reqs lacks");
  OK(ncclCommDestroy(comm));
}

RANK_CASE(pointers_into_windows, 2) {
  float* own = floats(100, 1000 * self->rank);
  ncclWindow_t window;
  void* pointer;
  OK(ncclCommWindowRegister(self->comm, own + self->rank, 400 - 4 * self->rank, &window, 0));
  OK(ncclGetPeerDevicePointer(window, 8, self->rank, &pointer));
  CHECK(pointer == own + self->rank + 2);
  OK(ncclGetPeerDevicePointer(window, 8, !self->rank, &pointer));
  CHECK(on_gpu() ? *(float*)pointer == (self->rank ? 2 : 1003) : pointer == NULL);
  if (on_gpu()) {
    // At different offsets, NVIDIA's kernels find their own part, and for a peer's an address that faults.
    uint64_t base = (uintptr_t)window->lsaFlatBase, stride = (uint64_t)window->stride4G << 32;
    CHECK(base + self->rank * stride == (uintptr_t)(own + self->rank) && (base + !self->rank * stride) >> 48);
  }
  FAILS(ncclGetLsaDevicePointer(window, 400, 0, &pointer), ncclInvalidArgument, "offset is 400");
  FAILS(ncclGetLsaDevicePointer(window, 0, 2, &pointer), ncclInvalidArgument, "lsaRank is 2");
  CHECK(ncclGetLsaMultimemDevicePointer(window, 0, &pointer) == ncclSuccess && pointer == NULL);
  OK(ncclCommWindowDeregister(self->comm, window));
  FAILS(ncclGetLsaDevicePointer(window, 0, 0, &pointer), ncclInvalidArgument, "not a registered window");
}

// Against the teams' members, for every row and column of 12 ranks.
CPU_CASE(teams_are_factored) {
  for (int rank = 0; rank < 12; rank++) {
    ncclTeam_t world = {12, rank, 1};
    for (int cut = 0; cut < 8; cut++) {
      int width = 1 + cut / 2, outside = 0;
      ncclTeam_t part = cut % 2 ? ncclTeamOuterFactor(world, width) : ncclTeamInnerFactor(world, width);
      for (int other = 0; other < 12; other++) {
        bool is_member = cut % 2 ? other % width == rank % width : other / width == rank / width;
        CHECK(ncclTeamRankIsMember(part, world, other) == is_member);
        if (is_member) CHECK(ncclTeamRankToTeam(part, world, other) == (cut % 2 ? other / width : other % width));
        if (!is_member) CHECK(ncclTeamRankInDifference(world, part, outside++) == other);
      }
    }
  }
}
