// As much of libcuda.so.1 as it takes to start, open a device and load a kernel. INIT and VERSION are its answers.
#include <stdlib.h>
#include <string.h>

static thread_local void* current;
static thread_local int capture_mode;

static int Put(int* out, int value) { return *out = value, 0; }
static int Put(void** out, void* value) { return *out = value, 0; }
static int Put(const char** out, const char* value) { return *out = value, 0; }

// A load must have the context current and the capture mode relaxed.
static int Loading() { return current && capture_mode == 2 ? 0 : 201; }

extern "C" {
int cuInit(unsigned) { return INIT; }
int cuDriverGetVersion(int* out) { return Put(out, VERSION); }
int cuGetErrorName(int, const char** out) { return Put(out, "FAKE_ERROR"); }
int cuGetErrorString(int, const char** out) { return Put(out, "a fake failure"); }
int cuDeviceGetCount(int* out) { return Put(out, 1); }
int cuDeviceGet(int* out, int ordinal) { return Put(out, ordinal); }
int cuDeviceGetAttribute(int* out, int which, int) {
  return which == 133 ? 1 : Put(out, which == 75 ? 9 : which != 76);
}
int cuDeviceGetName(char* out, int, int) { return strcpy(out, "Fake"), 0; }
int cuDeviceGetPCIBusId(char* out, int, int) { return strcpy(out, "0000:3B:00.0"), 0; }
int cuDeviceGetUuid_v2(char* out, int) { return memset(out, 7, 16), 0; }
int cuDevicePrimaryCtxRetain(void** out, int) { return Put(out, &capture_mode); }
int cuCtxCreate_v2(void**, unsigned, int) { return 801; }
int cuCtxGetCurrent(void** out) { return Put(out, current); }
int cuCtxPushCurrent_v2(void* context) { return Put(&current, context); }
int cuCtxPopCurrent_v2(void**) { return Put(&current, nullptr); }
int cuThreadExchangeStreamCaptureMode(int* mode) {
  if (!current) return 201;
  const int earlier = capture_mode;
  capture_mode = *mode;
  return Put(mode, earlier);
}
int cuMemGetAllocationGranularity(size_t* out, const void*, int) { return *out = 2 << 20, 0; }
int cuModuleLoadData(void**, const void* image) { return memcmp(image, "\177ELF", 4) ? 200 : Loading(); }
int cuFuncSetAttribute(void*, int, int) { return 0; }
int cuModuleGetFunction(void**, void*, const char*) { return Loading(); }
// NVRTC asks a loaded driver for this, without checking that it is there.
int cuGetExportTable() { return 801; }
int cuGraphAddDependencies() { abort(); }
int cuGraphRemoveDependencies() { abort(); }
int cuLaunchKernelEx() { abort(); }
int cuStreamGetCaptureInfo_v2() { abort(); }
int cuStreamWaitValue32_v2() { abort(); }
int cuStreamWriteValue32_v2() { abort(); }
int cuStreamWriteValue64_v2() { abort(); }
}

__attribute__((destructor)) static void CheckThreadIsAsItWas() {
  if (current || capture_mode) abort();
}
