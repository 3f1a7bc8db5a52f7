// Buffers that one rank registers by itself, and the configs of single calls.
#include <sys/mman.h>

#include "harness.h"

enum { kLarge = 1 << 18 };

// The test driver's memory is a mapping, so its owner can put zeros in its place. Only a peer that reads its own
// mapping of the buffer, and not what the owner stages, then finds the old values.
RANK_CASE(a_registered_buffer_is_read_in_place, 2) {
  float* data = floats(kLarge, self->rank ? -kLarge : 1);
  void *handle = NULL, *empty;
  OK(ncclCommRegister(self->comm, NULL, 0, &empty));
  FAILS(ncclCommRegister(self->comm, data, SIZE_MAX, &handle), ncclInvalidArgument, "a registered buffer cannot be");
  if (self->rank == 0) {
    OK(ncclCommRegister(self->comm, data, kLarge * sizeof *data, &handle));
    int flags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS;
    CHECK(mmap(data, kLarge * sizeof *data, PROT_READ | PROT_WRITE, flags, -1, 0) == data);
  }
  for (int is_mapped = on_gpu(), round = 0; round < 2; round++, is_mapped = false) {
    OK(self->rank ? ncclRecv(data, kLarge, ncclFloat, 0, self->comm, 0)
                  : ncclSend(data, kLarge, ncclFloat, 1, self->comm, 0));
    OK(ncclCommDeregister(self->comm, round ? empty : handle));
    OK(finished(self->comm));
    for (int i = 0; self->rank && i < kLarge; i++) CHECK(data[i] == (is_mapped ? 1 + i : 0));
  }
  OK(ncclCommRegister(self->comm, floats(1, 0), 4, &handle));
}

RANK_CASE(a_call_can_cap_its_blocks, 2) {
  float *in = floats(kLarge, self->rank), *out = floats(kLarge, 0);
  ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
#define SUM() ncclAllReduceConfig(in, out, kLarge, ncclFloat, ncclSum, self->comm, 0, &config)
  config.maxCTAs = 0;
  FAILS(SUM(), ncclInvalidArgument, "maxCTAs is 0");
  config.maxCTAs = 1, config.CTAPolicy = 4;
  FAILS(SUM(), ncclInvalidArgument, "CTAPolicy is 4");
  config.CTAPolicy = NCCL_CTA_POLICY_ZERO;
  OK(ncclGroupStart());
  OK(SUM());
  OK(ncclGroupEnd());
  OK(finished(self->comm));
  for (int i = 0; i < kLarge; i++) CHECK(out[i] == 2 * i + 1);

  config.maxCTAs = self->rank ? NCCL_CONFIG_UNDEF_INT : 1;
  OK(SUM());
  CHECK(finished(self->comm) == (on_gpu() ? ncclInvalidUsage : ncclSuccess));
  CHECK(!on_gpu() || strstr(ncclGetLastError(NULL), "with maxCTAs 1"));
}

// The ranks are on two GPUs, and all memory is on the first.
CASE(allocations_serve_every_gpu_of_the_process) {
  ncclComm_t comms[2];
  OK(ncclCommInitAll(comms, 2, NULL));
  check_members(comms, 2);
  for (int rank = 0; rank < 2; rank++) OK(ncclCommDestroy(comms[rank]));
}
