// How communicators are made, changed and ended.
#include <dirent.h>

#include "harness.h"

static ncclConfig_t non_blocking(void) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  return config;
}

RANK_CASE(split_by_color_and_key, 4) {
  ncclComm_t child = self->comm;
  OK(ncclCommSplit(self->comm, self->rank == 3 ? NCCL_SPLIT_NOCOLOR : self->rank % 2, -self->rank, &child, NULL));
  if (self->rank == 3) {
    CHECK(child == NULL);
  } else {
    check_member(child, self->rank == 0, self->rank == 1 ? 1 : 2);
  }
  OK(ncclCommDestroy(child));
  check_member(self->comm, self->rank, 4);
}

CPU_CASE(grow_takes_a_newcomer) {
  ncclUniqueId ids[2] = {new_id(), new_id()}, id;
  ncclComm_t old[2], grown[3];
  OK(ncclGroupStart());
  for (int rank = 0; rank < 2; rank++) OK(ncclCommInitRankScalable(&old[rank], 2, rank, 2, ids, NULL));
  OK(ncclGroupEnd());
  OK(ncclCommGetUniqueId(old[0], &id));
  OK(ncclGroupStart());
  OK(ncclCommGrow(old[0], 3, &id, -1, &grown[0], NULL));
  OK(ncclCommGrow(old[1], 3, NULL, -1, &grown[1], NULL));
  OK(ncclCommGrow(NULL, 3, &id, 2, &grown[2], NULL));
  OK(ncclGroupEnd());
  check_members(grown, 3);
  FAILS(ncclCommGrow(old[0], 3, &id, -1, &grown[0], NULL), ncclInvalidArgument, "used up");
}

CPU_CASE(non_blocking_calls_go_on_in_the_background) {
  ncclConfig_t config = non_blocking();
  ncclUniqueId id = new_id();
  ncclComm_t comms[2], children[2];
  ncclWindow_t windows[2];
  ncclResult_t state;
  CHECK(ncclCommInitRankConfig(&comms[0], 2, id, 0, &config) == ncclInProgress);
  CHECK(ncclCommGetAsyncError(comms[0], &state) == ncclSuccess && state == ncclInProgress);
  FAILS(oxcclBarrier(comms[0], 0), ncclInvalidUsage, "in progress");
  OK(ncclGroupStart());
  OK(ncclCommInitRankConfig(&comms[1], 2, id, 1, &config));
  CHECK(ncclGroupEnd() == ncclInProgress);
  for (int rank = 0; rank < 2; rank++) OK(settled(comms[rank]));

  for (int rank = 0; rank < 2; rank++) CHECK(ncclCommSplit(comms[rank], 0, 0, &children[rank], NULL) == ncclInProgress);
  for (int rank = 0; rank < 2; rank++) OK(settled(comms[rank]));
  for (int rank = 0; rank < 2; rank++) {
    CHECK(ncclCommWindowRegister(children[rank], floats(1024, 0), 4096, &windows[rank], 0) == ncclInProgress);
  }
  for (int rank = 0; rank < 2; rank++) OK(settled(children[rank]));
  check_members(children, 2);
  for (int rank = 0; rank < 2; rank++) {
    OK(ncclCommWindowDeregister(children[rank], windows[rank]));
    OK(ncclCommDestroy(children[rank]));
  }
}

CPU_CASE(the_variable_for_blocking_goes_over_the_config) {
  setenv("NCCL_COMM_BLOCKING", "1", 1);
  ncclConfig_t config = non_blocking();
  ncclComm_t comm;
  OK(ncclCommInitRankConfig(&comm, 1, new_id(), 0, &config));
}

RANK_CASE(a_child_inherits_non_blocking, 2) {
  ncclConfig_t config = non_blocking();
  ncclComm_t child, grandchild;
  OK(ncclCommSplit(self->comm, 0, 0, &child, &config));
  CHECK(ncclCommSplit(child, 0, -self->rank, &grandchild, NULL) == ncclInProgress);
  OK(settled(child));
  check_member(grandchild, !self->rank, 2);
  CHECK(ncclCommFinalize(grandchild) == ncclInProgress);
  OK(ncclCommDestroy(grandchild));
  OK(ncclCommDestroy(child));
}

CPU_CASE(a_failed_set_up_shows_on_every_rank) {
  ncclConfig_t config = non_blocking();
  ncclUniqueId id = new_id();
  ncclComm_t waiting, refused;
  CHECK(ncclCommInitRankConfig(&waiting, 2, id, 0, &config) == ncclInProgress);
  CHECK(ncclCommInitRank(&refused, 3, id, 1) == ncclInvalidUsage && refused == NULL);
  CHECK(settled(waiting) == ncclInvalidUsage);
  OK(ncclCommAbort(waiting));
}

CPU_CASE(a_refused_config_shows_on_every_rank) {
  for (int refused = 0; refused < 2; refused++) {
    ncclConfig_t good = non_blocking(), bad = non_blocking();
    ncclUniqueId id = new_id();
    ncclComm_t early, late, none;
    bad.maxCTAs = -3;
    CHECK(ncclCommInitRankConfig(&early, 3, id, !refused, &good) == ncclInProgress);
    FAILS(ncclCommInitRankConfig(&none, 3, id, refused, &bad), ncclInvalidArgument, "maxCTAs is -3");
    const char* cause = refused ? "at least 1, on rank 1" : "at least 1, on rank 0";
    FAILS(ncclCommInitRank(&late, 3, id, 2), ncclInvalidArgument, cause);
    FAILS(settled(early), ncclInvalidArgument, cause);
    OK(ncclCommAbort(early));
  }
}

RANK_CASE(a_refused_shrink_leaves_the_parent_working, 3) {
  int lists[3] = {self->rank, 3, -1};
  for (int i = 0; i < 3; i++) {
    ncclComm_t child;
    FAILS(ncclCommShrink(self->comm, &lists[i], 1, &child, NULL, NCCL_SHRINK_ABORT), ncclInvalidArgument,
          "excludeRanksList[0] is");
  }
  check_member(self->comm, self->rank, 3);
}

static void make_non_blocking_pair(ncclComm_t comms[2]) {
  ncclConfig_t config = non_blocking();
  ncclUniqueId id = new_id();
  for (int rank = 0; rank < 2; rank++)
    CHECK(ncclCommInitRankConfig(&comms[rank], 2, id, rank, &config) == ncclInProgress);
  for (int rank = 0; rank < 2; rank++) OK(settled(comms[rank]));
}

CPU_CASE(destroy_cancels_a_split_that_waits) {
  for (int color = NCCL_SPLIT_NOCOLOR; color <= 0; color++) {
    ncclComm_t comms[2], child;
    make_non_blocking_pair(comms);
    CHECK(ncclCommSplit(comms[0], color, 0, &child, NULL) == ncclInProgress);
    usleep(50000);
    OK(ncclCommDestroy(comms[0]));
    CHECK(!child || settled(child) == ncclInvalidUsage);
    OK(ncclCommDestroy(child));
    OK(ncclCommDestroy(comms[1]));
  }
}

CPU_CASE(revoke_cancels_a_split_without_a_color) {
  ncclComm_t comms[2], none;
  make_non_blocking_pair(comms);
  OK(ncclCommRevoke(comms[0], NCCL_REVOKE_DEFAULT));
  CHECK(ncclCommSplit(comms[0], NCCL_SPLIT_NOCOLOR, 0, &none, NULL) == ncclInProgress);
  OK(ncclCommRevoke(comms[0], NCCL_REVOKE_DEFAULT));
  FAILS(settled(comms[0]), ncclInvalidUsage, "set-up was aborted");
}

static int entries_in(const char* path) {
  DIR* folder = opendir(path);
  int count = 0;
  while (readdir(folder)) count++;
  closedir(folder);
  return count;
}

static int threads_and_descriptors(void) { return entries_in("/proc/self/task") + entries_in("/proc/self/fd"); }

CPU_CASE(nothing_outlasts_a_communicator) {
  OK(ncclCommDestroy(lone_rank()));
  // Ids that no job has used, as below, keep the process's few ports open.
  new_id();
  int before = threads_and_descriptors();
  ncclConfig_t config = non_blocking();
  for (int round = 0; round < 20; round++) {
    ncclComm_t comms[2], pending;
    OK(ncclCommInitAll(comms, 2, NULL));
    check_members(comms, 2);
    OK(ncclCommDestroy(comms[0]));
    OK(ncclCommAbort(comms[1]));
    CHECK(ncclCommInitRankConfig(&pending, 2, new_id(), round % 2, &config) == ncclInProgress);
    OK(round % 4 < 2 ? ncclCommAbort(pending) : ncclCommDestroy(pending));
  }
  // Cancelled set-ups end in the background, and a leak ends with the case's alarm.
  while (threads_and_descriptors() > before) usleep(1000);
}

RANK_CASE(properties_and_teams, 2) {
  ncclCommProperties_t properties;
  memset(&properties, 0xff, sizeof properties);
  properties.size = sizeof properties, properties.magic = OXCCL_DEVICE_MAGIC, properties.version = NCCL_VERSION_CODE;
  OK(ncclCommQueryProperties(self->comm, &properties));
  CHECK(properties.rank == self->rank && properties.nRanks == 2 && properties.cudaDev == (on_gpu() ? 0 : -1));
  CHECK(properties.deviceApiSupport == on_gpu() && properties.hostRmaSupport && !properties.cftCountedSupport);
  CHECK(properties.ginType == (on_gpu() ? NCCL_GIN_TYPE_ANVIL_SDMA : NCCL_GIN_TYPE_NONE) &&
        !properties.multimemSupport);
  CHECK(properties.ginSupport[NCCL_GIN_TYPE_PROXY] == on_gpu() && !properties.ginSupport[NCCL_GIN_TYPE_GDAKI]);
  CHECK(properties.nLsaTeams == 2 - on_gpu() && properties.commHash != 0);
  CHECK(properties.devCommRuntimeVersionSize == sizeof(ncclDevComm_t));
  uint64_t* hashes = (uint64_t*)floats(4, 0);
  hashes[self->rank] = properties.commHash;
  OK(ncclAllGather(hashes + self->rank, hashes, 1, ncclUint64, self->comm, 0));
  OK(finished(self->comm));
  CHECK(hashes[0] == hashes[1]);

  ncclTeam_t world = ncclTeamWorld(self->comm), reachable = ncclTeamLsa(self->comm);
  CHECK(world.nRanks == 2 && world.rank == self->rank && reachable.nRanks == 1 + on_gpu());
  CHECK(ncclTeamRail(self->comm).nRanks == 2 - on_gpu());
  CHECK(ncclTeamRankToWorld(self->comm, reachable, reachable.rank) == self->rank);
  CHECK(ncclTeamRankToLsa(self->comm, world, self->rank) == reachable.rank &&
        ncclTeamRankToLsa(self->comm, world, !self->rank) == (on_gpu() ? !self->rank : -1));
}

static uint64_t statistic(ncclComm_t comm, ncclCommMemStat_t which) {
  uint64_t value;
  OK(ncclCommMemStats(comm, which, &value));
  return value;
}

RANK_CASE(suspend_and_resume, 2) {
  ncclComm_t comm = self->comm;
  uint64_t suspendable = statistic(comm, ncclStatGpuMemSuspend);
  CHECK((suspendable > 0) == on_gpu() && !statistic(comm, ncclStatGpuMemSuspended));
  CHECK(statistic(comm, ncclStatGpuMemTotal) == suspendable + statistic(comm, ncclStatGpuMemPersist));
  FAILS(ncclCommSuspend(comm, 2), ncclInvalidArgument, "flags is 2");
  OK(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
  CHECK(statistic(comm, ncclStatGpuMemSuspended) == 1);
  FAILS(oxcclBarrier(comm, 0), ncclInvalidUsage, "suspended");
  OK(ncclCommResume(comm));
  check_member(comm, self->rank, 2);
}
