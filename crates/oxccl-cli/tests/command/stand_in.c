// The least of NCCL's C interface. Its allreduce copies bytes and talks to nobody, so it is right for one rank alone.
#include <stddef.h>
#include <string.h>

#ifndef BYTES_LEFT_OUT
#define BYTES_LEFT_OUT 0
#endif

typedef struct {
  char bytes[128];
} UniqueId;

#ifdef POSES_AS_OXCCL
int oxcclGetVersion(int* version) { return *version = 0; }
#endif

const char* ncclGetErrorString(int status) { return "the stand-in refuses"; }
int ncclGetUniqueId(UniqueId* id) { return 0; }
int ncclCommInitRank(void** comm, int ranks, UniqueId id, int rank) { return ranks > 2 ? 5 : 0; }
int ncclCommDestroy(void* comm) { return 0; }
int ncclGroupStart(void) { return 0; }
int ncclGroupEnd(void) { return 0; }

int ncclAllReduce(const void* input, void* output, size_t count, int type, int op, void* comm, void* stream) {
  static const size_t sizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  memmove(output, input, count * sizes[type] - BYTES_LEFT_OUT);
  return 0;
}
