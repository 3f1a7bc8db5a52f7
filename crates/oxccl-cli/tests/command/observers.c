// A profiler plugin and an NVTX tool in one library. Each prints what it is told to standard error.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { kCollective = 1 << 1, kTransfer = 1 << 2, kChannel = 1 << 6, kChannelStop = 22 };

typedef struct {
  uint64_t type;
  void* parent;
  int rank;
  union {
    struct {
      uint64_t sequence;
      const char* function;
      void *input, *output;
      size_t count;
      int root;
      const char* type;
      uint8_t channels, warps;
      const char *algorithm, *protocol;
    } collective;
    struct {
      const char* function;
      void* buffer;
      const char* type;
      size_t count;
      int peer;
    } transfer;
    struct {
      uint8_t id;
      uint64_t time;
    } channel;
  };
} Descriptor;

typedef struct {
  int open, untimed;
} Context;

// Never freed, so the library's pointers to texts are read long after the call.
typedef struct {
  Context* context;
  Descriptor descriptor;
} Event;

static int init(void** context, uint64_t id, int* mask, const char* name, int hosts, int ranks, int rank, void* log) {
  *context = calloc(1, sizeof(Context));
  *mask = kCollective | kTransfer | kChannel;
  fprintf(stderr, "init %s: rank %d of %d on %d\n", name, rank, ranks, hosts);
  return 0;
}

static int start(void* context, void** handle, Descriptor* descriptor) {
  Event* event = *handle = malloc(sizeof(Event));
  *event = (Event){context, *descriptor};
  event->context->open++;
  if (descriptor->type & (kCollective | kTransfer)) {
    Event* api = descriptor->parent;
    if (!api || !api->descriptor.parent) abort();
    event->context->untimed++;
  }
  return 0;
}

static int stop(void* handle) {
  ((Event*)handle)->context->open--;
  return 0;
}

static int record(void* handle, int state, uint64_t* end) {
  Event* event = handle;
  const Descriptor* call = &((Event*)event->descriptor.parent)->descriptor;
  if (state != kChannelStop || *end <= event->descriptor.channel.time) return 0;
  event->context->untimed--;
  if (call->type == kTransfer) {
    fprintf(stderr, "rank %d timed %s of %zu %s with %d\n", call->rank, call->transfer.function, call->transfer.count,
            call->transfer.type, call->transfer.peer);
  } else {
    fprintf(stderr, "rank %d timed %s %" PRIu64 " of %zu %s by %s\n", call->rank, call->collective.function,
            call->collective.sequence, call->collective.count, call->collective.type, call->collective.algorithm);
  }
  return 0;
}

static int finalize(Context* context) {
  fprintf(stderr, "finalize with %d open and %d untimed\n", context->open, context->untimed);
  return 0;
}

void* ncclProfiler_v5[] = {"printer", init, start, stop, record, finalize};

static __thread const char* range;

static int push(const char* text) {
  if (range) abort();
  fprintf(stderr, "push %s\n", range = text);
  return 0;
}

static int pop(void) {
  if (!range) abort();
  range = NULL;
  return 0;
}

int InitializeInjectionNvtx2(const void* (*export_table)(uint32_t)) {
  const struct {
    size_t size;
    int (*module_table)(int, void****, unsigned*);
  }* callbacks = export_table(1);
  void*** table;
  unsigned size;
  if (!callbacks->module_table(1, &table, &size) || size <= 11) return 0;
  *table[9] = push;
  *table[11] = pop;
  return 1;
}
