// Binds what RCCL exports beside its header, by the declarations that its clients have.
#include <rccl/rccl.h>

#include <cstdio>
#include <string>
#include <unordered_map>

ncclResult_t ncclCommDump(ncclComm_t, std::unordered_map<std::string, std::string>&);
extern "C" {
ncclResult_t rcclGetAlgoInfo(ncclComm_t, int, uint64_t, ncclDataType_t, int, int, int, int*, int*, int*);
ncclResult_t rcclGetCollImplInfo(ncclComm_t, int, uint64_t, ncclDataType_t, ncclRedOp_t, const void*, void*, int, int*,
                                 int*, int*);
ncclResult_t rcclGetAlgoName(int, const char**);
ncclResult_t rcclGetProtocolName(int, const char**);
}

int main() {
  constexpr int kAllReduce = 4;
  ncclComm_t comms[4];
  std::unordered_map<std::string, std::string> state;
  if (ncclCommInitAll(comms, 4, nullptr) || ncclCommDump(comms[1], state)) return 1;
  int algorithms[2], protocols[2], channels[2];
  if (rcclGetAlgoInfo(comms[0], kAllReduce, 1, ncclFloat, 0, 0, 1, algorithms, protocols, channels) ||
      rcclGetCollImplInfo(comms[0], kAllReduce, 1 << 26, ncclFloat, ncclSum, nullptr, nullptr, 0, algorithms + 1,
                          protocols + 1, channels + 1)) {
    return 2;
  }
  for (int call = 0; call < 2; ++call) {
    const char *algorithm, *protocol;
    if (rcclGetAlgoName(algorithms[call], &algorithm) || rcclGetProtocolName(protocols[call], &protocol)) return 3;
    printf("%s %s %d\n", algorithm, protocol, channels[call]);
  }
  for (ncclComm_t comm : comms) ncclCommDestroy(comm);
}
