// A stand-in for NVML with GPUs on buses 0x10 and 0x20. One macro picks the machine:
// BRIDGED (4 NVLinks between them, and a library too old to tell what a link leads to),
// POD (18 NVLinks each to switches in other trays, and C2C), NO_DRIVER or MISMATCH.
// With ONLY, the GPUs are the test driver's, and it shows the one of that number, as in a container.

#include <stdint.h>
#include <stdio.h>

enum { SUCCESS, INVALID_ARGUMENT = 2, NOT_SUPPORTED, NO_PERMISSION };
enum { NOT_FOUND = 6, DRIVER_NOT_LOADED = 9, VERSION_MISMATCH = 18 };

#ifdef ONLY
enum { DOMAIN = 0xffff, FIRST = ONLY, SECOND = ONLY, PARTNER_BITS = 1, HIDDEN = NO_PERMISSION };
#else
enum { DOMAIN = 0, FIRST = 0x10, SECOND = 0x20, PARTNER_BITS = 0x30, HIDDEN = NOT_FOUND };
#endif

typedef uintptr_t Bus;

typedef struct {
  char legacy[16];
  unsigned numbers[5];
  char bus_id[32];
} PciInfo;

const char* nvmlErrorString(int code) { return code == VERSION_MISMATCH ? "version mismatch" : "other"; }

int nvmlInit_v2(void) {
#if defined NO_DRIVER
  return DRIVER_NOT_LOADED;
#elif defined MISMATCH
  return VERSION_MISMATCH;
#else
  return SUCCESS;
#endif
}

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = 2;
  return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Bus* gpu) {
  *gpu = 0x10 * (index + 1);
  return SUCCESS;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char* bus_id, Bus* gpu) {
  unsigned bus = 0;
  sscanf(bus_id, "%*x:%x", &bus);
  *gpu = bus;
  return bus == FIRST || bus == SECOND ? SUCCESS : HIDDEN;
}

int nvmlDeviceGetPciInfo_v3(Bus gpu, PciInfo* info) {
  snprintf(info->bus_id, sizeof info->bus_id, "%08X:%02X:00.0", DOMAIN, (unsigned)gpu);
  return SUCCESS;
}

#ifdef POD
enum { MAJOR = 10, LINKS = 18 };

typedef struct {
  unsigned char cluster[16];
  unsigned status, clique;
  unsigned char state;
} FabricInfo;

typedef struct {
  unsigned id, scope;
  int64_t times[2];
  unsigned type, status;
  uint64_t value;
} Field;

int nvmlDeviceGetNvLinkRemotePciInfo_v2(Bus gpu, unsigned link, PciInfo* info) { return NOT_SUPPORTED; }

int nvmlDeviceGetNvLinkRemoteDeviceType(Bus gpu, unsigned link, unsigned* type) {
  *type = 2;
  return SUCCESS;
}

int nvmlDeviceGetGpuFabricInfo(Bus gpu, FabricInfo* info) {
  *info = (FabricInfo){.cluster = {[15] = 0xab}, .clique = 7, .state = 3};
  return SUCCESS;
}

int nvmlDeviceGetFieldValues(Bus gpu, int count, Field* field) {
  field->value = field->id == 170 ? 5 : 45000;
  return SUCCESS;
}
#else
enum { MAJOR = 8, LINKS = 4 };

int nvmlDeviceGetNvLinkRemotePciInfo_v2(Bus gpu, unsigned link, PciInfo* info) {
  return nvmlDeviceGetPciInfo_v3(gpu ^ PARTNER_BITS, info);
}

#ifdef ONLY
int nvmlDeviceGetNvLinkRemoteDeviceType(Bus gpu, unsigned link, unsigned* type) {
  *type = 0;
  return SUCCESS;
}
#endif
#endif

int nvmlDeviceGetCudaComputeCapability(Bus gpu, int* major, int* minor) {
  *major = MAJOR;
  *minor = 0;
  return SUCCESS;
}

int nvmlDeviceGetNvLinkState(Bus gpu, unsigned link, unsigned* active) {
  if (link >= 18) return INVALID_ARGUMENT;
  *active = link < LINKS;
  return SUCCESS;
}
