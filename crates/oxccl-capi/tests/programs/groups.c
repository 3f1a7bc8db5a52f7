// Groups, and one thread that acts for several ranks.
#include "harness.h"

CASE(only_the_outermost_end_runs_a_group) {
  ncclComm_t comm = lone_rank();
  float *in = floats(1, 7), *out = floats(1, 0);
  OK(ncclGroupStart());
  OK(ncclGroupStart());
  OK(ncclAllGather(in, out, 1, ncclFloat, comm, 0));
  OK(ncclGroupEnd());
  CHECK(*out == 0);
  OK(ncclGroupEnd());
  OK(finished(comm));
  CHECK(*out == 7);
  FAILS(ncclGroupEnd(), ncclInvalidUsage, "no group is open");
}

CASE(an_error_discards_the_group) {
  ncclComm_t comm = lone_rank(), unborn;
  float *in = floats(1, 7), *out = floats(1, 0);
  OK(ncclGroupStart());
  OK(ncclAllGather(in, out, 1, ncclFloat, comm, 0));
  OK(ncclCommInitRank(&unborn, 2, new_id(), 0));
  FAILS(ncclSend(in, 1, ncclFloat, 9, comm, 0), ncclInvalidArgument, "peer is 9");
  FAILS(ncclAllReduceWithBias(in, out, 1, ncclFloat, ncclSum, comm, 0, out), ncclInvalidArgument, "bias");
  FAILS(ncclGroupEnd(), ncclInvalidArgument, "peer is 9");
  FAILS(settled(unborn), ncclInvalidUsage, "group was discarded");
  OK(ncclCommDestroy(unborn));

  OK(ncclGroupStart());
  FAILS(ncclAllReduceWithBias(in, out, 1, ncclFloat, ncclSum, comm, 0, out), ncclInvalidArgument, "bias");
  FAILS(ncclGroupEnd(), ncclInvalidArgument, "bias");
  check_members(&comm, 1);
  CHECK(*out == 0);
}

// The order of calls in nccl-tests: two windows for each rank, with allocations among them.
CPU_CASE(one_thread_makes_registers_and_ends_ranks) {
  enum { kRanks = 3, kCount = 1 << 15 };
  ncclUniqueId id = new_id();
  ncclComm_t comms[kRanks], reversed[kRanks];
  float* buffers[kRanks][2];
  ncclWindow_t windows[kRanks][2];
  OK(ncclGroupStart());
  for (int rank = 0; rank < kRanks; rank++) OK(ncclCommInitRank(&comms[rank], kRanks, id, rank));
  OK(ncclGroupEnd());

  OK(ncclGroupStart());
  for (int rank = 0; rank < kRanks; rank++) {
    for (int i = 0; i < 2; i++) {
      buffers[rank][i] = floats(kCount, rank);
      OK(ncclCommWindowRegister(comms[rank], buffers[rank][i], kCount * sizeof(float), &windows[rank][i], 0));
    }
    OK(ncclCommSplit(comms[rank], 0, -rank, &reversed[kRanks - 1 - rank], NULL));
  }
  OK(ncclGroupEnd());
  check_members(reversed, kRanks);

  OK(ncclGroupStart());
  for (int rank = 0; rank < kRanks; rank++) {
    OK(ncclAllReduce(buffers[rank][0], buffers[rank][1], kCount, ncclFloat, ncclSum, comms[rank], 0));
    OK(ncclCommFinalize(comms[rank]));
    for (int i = 0; i < 2; i++) OK(ncclCommWindowDeregister(comms[rank], windows[rank][i]));
    OK(ncclCommDestroy(comms[rank]));
  }
  OK(ncclGroupEnd());
  for (int rank = 0; rank < kRanks; rank++) {
    for (int i = 0; i < kCount; i++) CHECK(buffers[rank][1][i] == 3 * i + 3);
    FAILS(oxcclBarrier(comms[rank], 0), ncclInvalidArgument, "was destroyed");
  }
}

CASE(init_all_deals_out_devices) {
  ncclComm_t comms[3];
  int devices[3] = {2, 0, 5}, device;
  for (int is_listed = 0; is_listed < 2; is_listed++) {
    OK(ncclCommInitAll(comms, 3, is_listed ? devices : NULL));
    for (int rank = 0; rank < 3; rank++) {
      OK(ncclCommCuDevice(comms[rank], &device));
      CHECK(device == (!on_gpu() ? -1 : is_listed ? devices[rank] : rank));
    }
    meet(comms, 3);
    for (int rank = 0; rank < 3; rank++) OK(ncclCommDestroy(comms[rank]));
  }
  if (on_gpu()) {
    devices[1] = 99;
    FAILS(ncclCommInitAll(comms, 3, devices), ncclInvalidArgument, "no GPU 99");
    CHECK(!comms[0] && !comms[1] && !comms[2]);
  }
}

RANK_CASE(a_simulated_group_is_timed_and_not_run, 2) {
  enum { kLarge = 1 << 18 };
  float *values = floats(kLarge, 1), times[2];
  for (int is_large = 0; is_large < 2; is_large++) {
    ncclSimInfo_t simulation = NCCL_SIM_INFO_INITIALIZER;
    OK(ncclGroupStart());
    OK(ncclAllReduce(values, values, is_large ? kLarge : 1, ncclFloat, ncclSum, self->comm, 0));
    OK(ncclGroupSimulateEnd(&simulation));
    times[is_large] = simulation.estimatedTime;
  }
  CHECK(0.01 < times[0] && times[0] < times[1] && times[1] < 1e4);
  check_member(self->comm, self->rank, 2);
  CHECK(*values == 1);
}

static ncclComm_t late_comm;

static void use_and_destroy(void) {
  check_members(&late_comm, 1);
  OK(ncclCommDestroy(late_comm));
}

CPU_CASE(groups_work_while_the_process_exits) {
  late_comm = lone_rank();
  check_members(&late_comm, 1);
  atexit(use_and_destroy);
}
