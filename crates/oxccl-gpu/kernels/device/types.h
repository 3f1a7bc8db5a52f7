/* The device API's types that the host and kernels share. It is C, and needs no other header under a run-time
 * compiler. `device_api/abi.rs` has the same layouts. */
#pragma once

#ifndef NCCL_H_
typedef decltype(sizeof(0)) size_t;
typedef decltype((char*)0 - (char*)0) ptrdiff_t;
typedef unsigned char uint8_t;
typedef unsigned int uint32_t;
/* ROCm 6's hiprtc has it already, as another type. */
#if !defined(__HIPCC_RTC__) || HIP_VERSION_MAJOR >= 7
typedef size_t uint64_t;
#endif
typedef enum { ncclSuccess = 0, ncclRemoteError = 6, ncclTimeout = 8 } ncclResult_t;
typedef struct ncclWindow_vidmem* ncclWindow_t;
#endif

#if defined(__CUDACC__) || defined(__HIP__)
#define NCCL_DEVICE_INLINE __device__ __forceinline__
#define NCCL_HOST_DEVICE_INLINE __host__ __device__ __forceinline__
#else
#define NCCL_DEVICE_INLINE inline
#ifdef __cplusplus
#define NCCL_HOST_DEVICE_INLINE inline
#else
#define NCCL_HOST_DEVICE_INLINE static inline
#endif
#endif

/* nRanks ranks that lie stride apart in the communicator, of which the caller is number rank. */
typedef struct ncclTeam {
  int nRanks, rank, stride;
} ncclTeam_t;

/* A buffer that ncclDevCommCreate has reserved on every rank. */
typedef uint32_t ncclDevResourceHandle;
typedef ncclDevResourceHandle ncclDevResourceHandle_t;
typedef uint32_t ncclGinSignal_t;
typedef uint32_t ncclGinCounter_t;

typedef struct {
  uint64_t opaque[2];
} ncclGinRequest_t;

typedef struct ncclMultimemHandle {
  void* mcBasePtr;
} ncclMultimemHandle_t;

typedef struct ncclLsaBarrierHandle {
  ncclDevResourceHandle_t bufHandle;
  int nBarriers;
} ncclLsaBarrierHandle_t;

typedef struct ncclGinBarrierHandle {
  ncclGinSignal_t signal0;
  ncclDevResourceHandle_t unused;
} ncclGinBarrierHandle_t;

typedef struct ncclLLA2AHandle {
  ncclDevResourceHandle_t bufHandle;
  uint32_t nSlots;
} ncclLLA2AHandle_t;

/* What an ncclWindow_t points to, in device memory. It starts as NVIDIA's does, so kernels that were built with either
 * set of headers can use it. The start and length of each LSA rank's part follow it. */
typedef struct ncclWindow_vidmem {
  void* winHost;
  char* lsaFlatBase;
  int lsaRank, worldRank;
  uint32_t stride4G, mcOffset4K, ginOffset4K, winFlags;
  void* ginWinsDefaultBackend[4];
  void* ginMultiSegmentWins;
  int numSegments, cftFlatRank;
  uint32_t ucLeIdBase;
  const int* lsaPeerDelta4G;

  struct {
    uint64_t key; /* names the window to the proxy and to other hosts */
    uint64_t start, bytes;
    uint64_t multimem;
    uint64_t registrations; /* each rank's part as its NIC knows it, if kernels drive the NIC */
  } internal;
} ncclWindow_vidmem_t;

/* A list of the windows by address. An entry without a size is free. */
typedef struct ncclDevCommWindowTable {
  struct {
    uint64_t base, size;
    ncclWindow_t window;
  } entries[32];
  struct ncclDevCommWindowTable* next;
}* ncclDevCommWindowTable_t;

/* A rank's communicator for its kernels, which take it by value. Up to `internal`, it has NVIDIA's layout. */
typedef struct ncclDevComm {
  unsigned int magic, version;
  int rank, nRanks;
  uint32_t nRanks_rcp32;
  int lsaRank, lsaSize;
  uint32_t lsaSize_rcp32;
  ncclDevCommWindowTable_t windowTable;
  ncclWindow_t resourceWindow;
  struct {
    char* lsaFlatBase;
    uint32_t stride4G, mcOffset4K;
  } resourceWindow_inlined;
  ncclGinBarrierHandle_t hybridDenseGinBarrier;
  ncclMultimemHandle_t lsaMultimem;
  ncclLsaBarrierHandle_t lsaBarrier;
  ncclGinBarrierHandle_t railGinBarrier;
  uint8_t ginConnectionCount, backendIndex, ginNetDeviceTypes[4];
  void* ginHandles[4];
  int ginSignalCount, ginCounterCount;
  uint64_t* ginSignalShadows;
  uint32_t ginContextCount;
  int ginConnectionStride, ginContextStride;
  bool ginStrongLegacySignals;
  uint32_t* abortFlag;
  ncclLsaBarrierHandle_t hybridLsaBarrier;
  ncclGinBarrierHandle_t hybridRailGinBarrier, worldGinBarrier;
  uint32_t ginConnectionStride_rcp32;
  int cftRank, cftSize, cftMultimemRank, cftMultimemSize;
  uint32_t cftMultimemSize_rcp32, ucLeId, mcLeId;
  uint32_t cftBarrier[2], cftMultimemBarrier[2];

  struct {
    uint64_t resources, resourceKey;
    uint64_t windows; /* from windowBytes on, a window for each slot */
    uint64_t gaveUp, leftRanks;
    uint64_t cells, queues; /* offsets among the resources */
    uint64_t rings;
    uint32_t windowBytes;
    uint32_t firstOnHost; /* LSA rank 0's bit in leftRanks */
    uint32_t queueDepth;
    uint32_t storeBytes;   /* the largest put that a kernel stores itself */
    uint32_t roomyBlocks;  /* a grid with fewer blocks leaves a multiprocessor free */
    uint32_t lsaBackEnd;   /* the NCCL_GIN_TYPE for peers in the LSA team */
    uint32_t otherBackEnd; /* and for the rest */
    uint32_t proxiesAddressSignals;
    uint32_t kernelQueueCount; /* in each context: the queues that kernels drive themselves */
  } internal;
} ncclDevComm_t;

NCCL_HOST_DEVICE_INLINE size_t ncclGetResourceBufferOffset(ncclDevResourceHandle_t handle) {
  return (size_t)handle * 128;
}

/* The number in team `to` of a rank of team `from`, which must be a member of both. */
NCCL_HOST_DEVICE_INLINE int ncclTeamRankToTeam(ncclTeam_t to, ncclTeam_t from, int rank) {
  return to.rank + (rank - from.rank) * from.stride / to.stride;
}

NCCL_HOST_DEVICE_INLINE bool ncclTeamRankIsMember(ncclTeam_t to, ncclTeam_t from, int rank) {
  int number = ncclTeamRankToTeam(to, from, rank);
  return (rank - from.rank) * from.stride % to.stride == 0 && number >= 0 && number < to.nRanks;
}

/* With the parent cut into rows of innerSize ranks: the caller's row, and its column. */
NCCL_HOST_DEVICE_INLINE ncclTeam_t ncclTeamInnerFactor(ncclTeam_t parent, int innerSize) {
  ncclTeam_t row = {innerSize, parent.rank % innerSize, parent.stride};
  return row;
}

NCCL_HOST_DEVICE_INLINE ncclTeam_t ncclTeamOuterFactor(ncclTeam_t parent, int innerSize) {
  ncclTeam_t column = {parent.nRanks / innerSize, parent.rank / innerSize, parent.stride * innerSize};
  return column;
}

/* The parent's number for the index-th of its ranks that are not in the subset. */
NCCL_HOST_DEVICE_INLINE int ncclTeamRankInDifference(ncclTeam_t parent, ncclTeam_t subset, int index) {
  int step = subset.stride / parent.stride, gap = (step < 0 ? -step : step) - 1;
  int lowest = parent.rank - step * (step < 0 ? subset.rank + 1 - subset.nRanks : subset.rank);
  int passed = index < lowest ? 0 : gap == 0 ? subset.nRanks : 1 + (index - lowest) / gap;
  return index + (passed < subset.nRanks ? passed : subset.nRanks);
}
