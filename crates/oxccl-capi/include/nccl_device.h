/* NCCL's device API, for kernels that communicate. The source interface and the layouts are those of NCCL 2.32, with
 * oxccl's additions behind them. Device code needs C++17, and links to nothing. */
#ifndef NCCL_DEVICE_H_
#define NCCL_DEVICE_H_

#if !defined(__CUDACC_RTC__) && !defined(__HIPCC_RTC__)

#include <stdbool.h>

#include "nccl.h"
#include "oxccl/device/types.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  NCCL_GIN_TYPE_NONE = 0,
  NCCL_GIN_TYPE_PROXY = 2,
  NCCL_GIN_TYPE_GDAKI = 3,
  NCCL_GIN_TYPE_GPI = 4,
  NCCL_GIN_TYPE_EFA_GDA = 5,
  NCCL_GIN_MAX_TYPES = 6,
  NCCL_GIN_TYPE_ANVIL_SDMA = 7 /* the copy engine, by RCCL's name */
} ncclGinType_t;

typedef enum {
  NCCL_GIN_CONNECTION_NONE = 0,
  NCCL_GIN_CONNECTION_FULL = 1,
  NCCL_GIN_CONNECTION_RAIL = 2,
  NCCL_GIN_CONNECTION_CUSTOM_STRIDE = 3,
  NCCL_GIN_CONNECTION_CUSTOM_ARRAY = 4
} ncclGinConnectionType_t;

/* They tell the library that the caller's kernels are built with these headers, and so have all of its back ends. */
#define OXCCL_DEVICE_MAGIC 0x6f786463
#define OXCCL_DEVICE_LAYOUT 2

typedef struct ncclCommProperties {
  size_t size;
  unsigned int magic, version;
  int rank, nRanks;
  int cudaDev; /* -1 on the CPU */
  int nvmlDev; /* always -1 */
  bool deviceApiSupport, multimemSupport;
  ncclGinType_t ginType;
  int nLsaTeams;
  bool hostRmaSupport;
  ncclGinType_t railedGinType;
  uint64_t commHash; /* the same on all ranks */
  int ginMinStride;
  ncclGinConnectionType_t ginConnectionType;
  bool ginSupport[64];
  size_t devCommRuntimeVersionSize;
  bool cftSupport, cftMulticastSupport, cftCountedSupport;
} ncclCommProperties_t;
#define NCCL_COMM_PROPERTIES_INITIALIZER {sizeof(ncclCommProperties_t), OXCCL_DEVICE_MAGIC, NCCL_VERSION_CODE}

typedef enum { NCCL_CFT_NONE = 0, NCCL_CFT = 1, NCCL_CFT_MULTIMEM = 2 } ncclCftCap_t;

/* Zeroed memory and GIN signals and counters, at the same place on every rank. Any of the outputs may be null. */
typedef struct ncclDevResourceRequirements {
  struct ncclDevResourceRequirements* next;
  size_t bufferSize, bufferAlign;
  ncclDevResourceHandle_t* outBufferHandle;
  int ginSignalCount, ginCounterCount;
  ncclGinSignal_t* outGinSignalStart;
  ncclGinCounter_t* outGinCounterStart;
} ncclDevResourceRequirements_t;

/* Only the LSA team can have multimem. */
typedef struct ncclTeamRequirements {
  struct ncclTeamRequirements* next;
  ncclTeam_t team;
  bool multimem;
  ncclMultimemHandle_t* outMultimemHandle;
} ncclTeamRequirements_t;

typedef struct ncclDevCommRequirements {
  size_t size;
  unsigned int magic, version;
  ncclDevResourceRequirements_t* resourceRequirementsList;
  ncclTeamRequirements_t* teamRequirementsList;
  bool lsaMultimem;
  int barrierCount, lsaBarrierCount, railGinBarrierCount;
  int lsaLLA2ABlockCount, lsaLLA2ASlotCount; /* no effect: see ncclLLA2ACreateRequirement */
  bool ginForceEnable;
  int ginContextCount, ginSignalCount, ginCounterCount;
  ncclGinConnectionType_t ginConnectionType; /* any but NONE reaches all ranks */
  bool ginExclusiveContexts;                 /* they always are */
  int ginQueueDepth;
  int ginTrafficClass; /* no effect */
  int worldGinBarrierCount;
  bool ginStrongSignalsRequired, ginVaSignalsRequired; /* both are always there */
  int ginCustomStride;                                 /* no effect */
  ncclGinType_t ginType;
  bool useRuntimeVersion;       /* no effect */
  int cftCaps, cftBarrierCount; /* must be 0 */
  int* ginCustomArray;          /* no effect */
  int ginCustomArrayCount;
} ncclDevCommRequirements_t;

#define NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER \
  {sizeof(ncclDevCommRequirements_t),          \
   OXCCL_DEVICE_MAGIC,                         \
   OXCCL_DEVICE_LAYOUT,                        \
   NULL,                                       \
   NULL,                                       \
   false,                                      \
   0,                                          \
   0,                                          \
   0,                                          \
   0,                                          \
   0,                                          \
   false,                                      \
   4,                                          \
   0,                                          \
   0,                                          \
   NCCL_GIN_CONNECTION_NONE,                   \
   false,                                      \
   0,                                          \
   NCCL_CONFIG_UNDEF_INT,                      \
   0,                                          \
   true,                                       \
   true,                                       \
   1,                                          \
   NCCL_GIN_TYPE_NONE,                         \
   false,                                      \
   NCCL_CFT_NONE,                              \
   0,                                          \
   NULL,                                       \
   0}

/* clang-format off */
OXCCL_API(ncclCommQueryProperties, (ncclComm_t comm, ncclCommProperties_t* props));

/* With all ranks, which must ask for the same. The outputs are written when the call, or its group, is complete. */
OXCCL_API(ncclDevCommCreate, (ncclComm_t comm, const ncclDevCommRequirements_t* reqs, ncclDevComm_t* outDevComm));
/* On this rank alone, once its kernels that use devComm have ended. */
OXCCL_API(ncclDevCommDestroy, (ncclComm_t comm, const ncclDevComm_t* devComm));

/* Addresses for this rank's kernels. A peer outside the LSA team gives null. */
OXCCL_API(ncclGetLsaDevicePointer, (ncclWindow_t window, size_t offset, int lsaRank, void** outPtr));
OXCCL_API(ncclGetPeerDevicePointer, (ncclWindow_t window, size_t offset, int peer, void** outPtr));
OXCCL_API(ncclGetLsaMultimemDevicePointer, (ncclWindow_t window, size_t offset, void** outPtr));
OXCCL_API(ncclGetMultimemDevicePointer,
          (ncclWindow_t window, size_t offset, ncclMultimemHandle_t multimem, void** outPtr));

/* All ranks. After an error, each of these three gives an empty team. */
OXCCL_DECLARE(ncclTeam_t, ncclTeamWorld, (ncclComm_t comm));
/* The ranks whose memory the caller's own kernels can reach by load and store. */
OXCCL_DECLARE(ncclTeam_t, ncclTeamLsa, (ncclComm_t comm));
/* The rank that has the caller's place in each such team. */
OXCCL_DECLARE(ncclTeam_t, ncclTeamRail, (ncclComm_t comm));
/* The number that a rank of team has in one of the teams above, or -1. */
OXCCL_DECLARE(int, ncclTeamRankToWorld, (ncclComm_t comm, ncclTeam_t team, int rank));
OXCCL_DECLARE(int, ncclTeamRankToLsa, (ncclComm_t comm, ncclTeam_t team, int rank));

/* Each fills in an entry for resourceRequirementsList, through which ncclDevCommCreate completes the handle. */
OXCCL_API(ncclLsaBarrierCreateRequirement,
          (ncclTeam_t team, int nBarriers, ncclLsaBarrierHandle_t* outHandle, ncclDevResourceRequirements_t* outReq));
OXCCL_API(ncclGinBarrierCreateRequirement, (ncclComm_t comm, ncclTeam_t team, int nBarriers,
                                            ncclGinBarrierHandle_t* outHandle, ncclDevResourceRequirements_t* outReq));
OXCCL_API(ncclLLA2ACreateRequirement,
          (int nBlocks, int nSlots, ncclLLA2AHandle_t* outHandle, ncclDevResourceRequirements_t* outReq));
/* The nSlots for maxElts elements of up to maxEltSize bytes. */
OXCCL_DECLARE(int, ncclLLA2ACalcSlots, (int maxElts, int maxEltSize));
/* clang-format on */

#ifdef __cplusplus
}
#endif

#endif

#if defined(__CUDACC__) || defined(__HIP__)
#include "oxccl/device/api.h"
#endif

#endif
