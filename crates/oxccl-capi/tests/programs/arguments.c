// What is refused, what the refusal says, and the calls that need no communicator.
#include "harness.h"

#define BAD(call, words) FAILS(call, ncclInvalidArgument, words)

CASE(bad_arguments_are_named) {
  ncclComm_t comm = lone_rank(), child;
  float* value = floats(1, 0);
  ncclWindow_t window;
  ncclUniqueId blank = {{0}};
  int self = 0;
  BAD(ncclAllReduce(NULL, value, 1, ncclFloat, ncclSum, comm, 0), "sendbuff is null");
  BAD(ncclAllReduce(value, value, 1, ncclNumTypes, ncclSum, comm, 0), "datatype is 12");
  BAD(ncclAllReduce(value, value, 1, ncclFloat, ncclNumOps, comm, 0), "op (0x5)");
  BAD(ncclAllReduce(value, value, SIZE_MAX, ncclFloat, ncclSum, comm, 0), "count is");
  BAD(ncclBcast(value, 1, ncclFloat, -1, comm, 0), "root is -1");
  BAD(ncclAlltoAllv(value, NULL, NULL, value, NULL, NULL, ncclFloat, comm, 0), "sendcounts is null");
  BAD(ncclCommCount(comm, NULL), "count is null");
  BAD(ncclCommInitRank(&child, 32769, new_id(), 0), "nranks is 32769");
  BAD(ncclCommInitRank(&child, 2, new_id(), -1), "rank is -1");
  BAD(ncclCommInitRank(&child, 1, blank, 0), "unique id");
  BAD(ncclCommInitAll(&child, -1, NULL), "ndev is -1");
  BAD(ncclCommShrink(comm, &self, 1, &child, NULL, NCCL_SHRINK_ABORT), "excludeRanksCount is 1");
  BAD(ncclCommShrink(comm, NULL, 0, &child, NULL, 2), "shrinkFlags is 2");
  BAD(ncclCommRevoke(comm, 1), "revokeFlags is 1");
  BAD(ncclCommMemStats(comm, 4, &(uint64_t){0}), "stat is 4");
  BAD(ncclCommWindowRegister(comm, value, 4, &window, 16), "winFlags is 16");
  BAD(ncclCommWindowRegister(comm, value, SIZE_MAX, &window, 0), "a window cannot be");
  CHECK(child == NULL && window == NULL);
  BAD(ncclMemFree(&self), "not a live allocation");
  if (on_gpu()) BAD(ncclBcast(&self, 1, ncclInt, 0, comm, 0), "can reach");
  check_member(comm, 0, 1);
}

CPU_CASE(stale_and_wild_handles_are_refused) {
  ncclComm_t old = lone_rank();
  OK(oxcclBarrier(old, 0));
  OK(ncclCommDestroy(old));
  ncclComm_t comm = lone_rank(), other = lone_rank();
  BAD(oxcclBarrier(old, 0), "was destroyed");
  BAD(ncclCommDestroy(old), "was destroyed");
  BAD(oxcclBarrier(NULL, 0), "comm is null");
  BAD(oxcclBarrier((ncclComm_t)&comm, 0), "is not a communicator");
  for (int bit = 4; bit < 64; bit++) BAD(oxcclBarrier((ncclComm_t)((uintptr_t)comm ^ (uintptr_t)1 << bit), 0), "comm");

  float* value = floats(1, 1);
  ncclRedOp_t op;
  ncclWindow_t window;
  void* handle;
  OK(ncclRedOpCreatePreMulSum(&op, value, ncclFloat, ncclScalarHostImmediate, comm));
  OK(ncclCommWindowRegister(comm, value, 4, &window, 0));
  OK(ncclCommRegister(comm, value, 4, &handle));
  BAD(ncclAllReduce(value, value, 1, ncclInt, op, comm, 0), "made for f32");
  BAD(ncclAllReduce(value, value, 1, ncclFloat, op, other, 0), "not an operator of this communicator");
  BAD(ncclCommWindowDeregister(other, window), "not a window of this communicator");
  BAD(ncclRedOpDestroy(ncclSum, comm), "built-in");
  for (ncclResult_t expected = ncclSuccess; expected <= ncclInvalidArgument; expected += ncclInvalidArgument) {
    CHECK(ncclRedOpDestroy(op, comm) == expected);
    CHECK(ncclCommWindowDeregister(comm, window) == expected);
    CHECK(ncclCommDeregister(comm, handle) == expected);
  }
}

CPU_CASE(versioned_structs_go_by_their_own_size) {
  ncclComm_t comm;
  struct {
    ncclConfig_t known;
    char future[64];
  } newer = {NCCL_CONFIG_INITIALIZER, "unknown"};
  newer.known.size = sizeof newer, newer.known.version = 29900;
  OK(ncclCommInitRankConfig(&comm, 1, new_id(), 0, &newer.known));

  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.CTAPolicy = 4;
  BAD(ncclCommInitRankConfig(&comm, 1, new_id(), 0, &config), "CTAPolicy is 4");
  config.maxCTAs = 0;
  BAD(ncclCommInitRankConfig(&comm, 1, new_id(), 0, &config), "maxCTAs is 0");
  config.blocking = 2;
  BAD(ncclCommInitRankConfig(&comm, 1, new_id(), 0, &config), "blocking is 2");
  config.blocking = 1, config.commName = (const char*)1, config.size = offsetof(ncclConfig_t, minCTAs);
  OK(ncclCommInitRankConfig(&comm, 1, new_id(), 0, &config));

  ncclCommProperties_t older = {.size = offsetof(ncclCommProperties_t, nLsaTeams), NCCL_API_MAGIC, 22902};
  older.nLsaTeams = 77;
  CHECK(ncclCommQueryProperties(comm, &older) == ncclSuccess && older.nRanks == 1 && older.nLsaTeams == 77);

  ncclCollConfig_t call = NCCL_COLLCONFIG_INITIALIZER;
  call.algSelection = "ring";
  FAILS(ncclAllGatherConfig(NULL, NULL, 0, ncclFloat, comm, 0, &call), ncclInvalidUsage, "\"ring\"");
  call.forceAlgSelection = 0;
  OK(ncclAllGatherConfig(NULL, NULL, 0, ncclFloat, comm, 0, &call));
  OK(ncclAllGatherConfig(NULL, NULL, 0, ncclFloat, comm, 0, NULL));
  BAD(ncclCommInitRankConfig(&comm, 1, new_id(), 0, &(ncclConfig_t){0}), "NCCL_CONFIG_INITIALIZER");
}

CPU_CASE(asking_for_encryption_never_yields_plain_text) {
  ncclEncryptionConfig_t config = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
  ncclComm_t comm;
  config.mode = NCCL_ENCRYPTION_MODE_PSK, config.psk = NULL;
  FAILS(ncclSetEncryption(&config), ncclInvalidArgument, "key is empty");
  FAILS(ncclCommInitAll(&comm, 1, NULL), ncclInvalidUsage, "encryption key was refused");
  config.psk = "secret";
  OK(ncclSetEncryption(&config));
  OK(ncclCommInitAll(&comm, 1, NULL));
  config.mode = 2;
  FAILS(ncclSetEncryption(&config), ncclInvalidArgument, "config.mode");
  FAILS(ncclCommInitAll(&comm, 1, NULL), ncclInvalidUsage, "encryption key was refused");
  config.mode = NCCL_ENCRYPTION_MODE_NONE;
  OK(ncclSetEncryption(&config));
  OK(ncclCommInitAll(&comm, 1, NULL));
}

CPU_CASE(parameters_are_the_settings) {
  setenv("NCCL_MAX_CTAS", " 300", 1);
  ncclParamHandle_t handle;
  int16_t blocks;
  int64_t raw;
  const char *text, **keys;
  int len;
  OK(ncclParamBind(&handle, "NCCL_MAX_CTAS"));
  CHECK(ncclParamGetI16(handle, &blocks) == ncclSuccess && blocks == 300);
  BAD(ncclParamGetU8(handle, &(uint8_t){0}), "no u8");
  CHECK(ncclParamGetStr(handle, &text) == ncclSuccess && strcmp(text, "300") == 0);
  CHECK(ncclParamGet(handle, &raw, sizeof raw, &len) == ncclSuccess && raw == 300 && len == sizeof raw);
  BAD(ncclParamGet(handle, &raw, 4, &len), "maxLen is 4");
  CHECK(ncclParamGetParameter("NCCL_DEBUG", &text, &len) == ncclSuccess && strcmp(text, "WARN") == 0 && len == 4);
  CHECK(ncclParamGetAllParameterKeys(&keys, &len) == ncclSuccess && len > 10);
  for (int i = 0; i < len; i++) OK(ncclParamBind(&handle, keys[i]));
  BAD(ncclParamBind(&handle, "NCCL_NONSENSE"), "not a setting");
}

CPU_CASE(an_error_is_logged_once_and_kept) {
  FILE* log = tmpfile();
  char path[64], text[1024] = "";
  snprintf(path, sizeof path, "/proc/self/fd/%d", fileno(log));
  setenv("NCCL_DEBUG_FILE", path, 1);
  CHECK(*ncclGetLastError(NULL) == 0);
  for (int i = 0; i < 3; i++) BAD(ncclGetVersion(NULL), "version is null");
  const char* first = ncclGetLastError(NULL);
  BAD(ncclGetUniqueId(NULL), "uniqueId is null");
  CHECK(strcmp(first, "version is null") == 0 && fread(text, 1, sizeof text - 1, log) > 0);
  const char* line = strstr(text, "WARN ncclGetVersion: version is null\n");
  CHECK(line && !strstr(strchr(line, '\n'), "ncclGetVersion") && strstr(line, "ncclGetUniqueId"));
}

static void* fail_otherwise(void* unused) {
  CHECK(strstr(ncclGetLastError(NULL), "version is null"));
  BAD(ncclGetUniqueId(NULL), "uniqueId is null");
  return unused;
}

CPU_CASE(a_thread_reads_its_own_error_first) {
  pthread_t other;
  CHECK(ncclGetVersion(NULL) == ncclInvalidArgument);
  CHECK(pthread_create(&other, NULL, fail_otherwise, NULL) == 0 && pthread_join(other, NULL) == 0);
  CHECK(strstr(ncclGetLastError(NULL), "version is null"));
}

CPU_CASE(versions_and_descriptions) {
  int version;
  CHECK(ncclGetVersion(&version) == ncclSuccess && version == NCCL_VERSION_CODE);
  CHECK(oxcclGetVersion(&version) == ncclSuccess && version > 0 && version != NCCL_VERSION_CODE);
  CHECK(strstr(ncclGetErrorString(ncclTimeout), "timeout") && strstr(ncclGetErrorString(ncclNumResults), "unknown"));
}
