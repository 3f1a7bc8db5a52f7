// Preloaded for nccl_ep, which counts hosts by their names. If it finds one name and several LSA teams, its
// high-throughput kernels write through a null pointer. Other libraries get the real name.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int gethostname(char* name, size_t room) {
  const char* pretended = getenv("NCCL_HOSTID");
  Dl_info caller;
  if (pretended && dladdr(__builtin_return_address(0), &caller) && strstr(caller.dli_fname, "libnccl_ep")) {
    snprintf(name, room, "%s", pretended);
    return 0;
  }
  int (*real)(char*, size_t) = dlsym(RTLD_NEXT, "gethostname");
  return real(name, room);
}
