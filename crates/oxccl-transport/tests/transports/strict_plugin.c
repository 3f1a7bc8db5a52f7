// A net plugin over loopback sockets, for the version that VERSION names. It aborts on what the interface forbids, and
// is as awkward as the interface allows, in the ways that real plugins are.
//
// STRICT_DEVICES   how many it has
// STRICT_POINTERS  the kinds of memory that it takes; it reaches a GPU's as if it were the host's
// STRICT_TRAPS     0 puts nothing off
// STRICT_RAILS     1 connects only devices with the same number
// STRICT_FAILS     1 fails init, 2 needs kernels, and any more is the number of bytes after which a connection fails
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <assert.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#if VERSION >= 8
#define FROM_8(...) __VA_ARGS__
typedef size_t Extent;
#else
#define FROM_8(...)
typedef int Extent;
#endif
#if VERSION >= 9
#define FROM_9(...) __VA_ARGS__
typedef size_t Size;
#else
#define FROM_9(...)
typedef int Size;
#endif
#if VERSION >= 10
#define FROM_10(...) __VA_ARGS__
#else
#define FROM_10(...)
#endif
#if VERSION == 10
#define IN_10(...) __VA_ARGS__
#else
#define IN_10(...)
#endif
#if VERSION >= 11
#define FROM_11(...) __VA_ARGS__
#else
#define FROM_11(...)
#endif

enum { SUCCESS, SYSTEM_ERROR = 2, REMOTE_ERROR = 6 };
enum { WARN = 2, INFO = 3 };
enum { HOST = 1, GPU = 2, DMA_BUF = 4 };
enum { REQUESTS = 32, HANDLE_BYTES = 128, MAGIC = 0x57121c7 };

struct properties {
  const char *name, *pci_path;
  uint64_t guid;
  int pointers;
  FROM_8(int is_global;)
  FROM_9(int forces_flush;)
  int speed, port;
  float latency;
  int most_connections, most_receives, kind, kind_version;
  FROM_9(int parts[VERSION >= 12 ? 9 : 5]; size_t most_bytes[2];)
  FROM_11(int most_grouped;)
#if VERSION >= 12
  int16_t rail, plane;
#endif
};
struct context {
  int magic;
  _Atomic int objects;
};
struct handle {
  int magic, device, calls, socket;
  struct sockaddr_in address;
  struct handle* place;
};
struct region {
  struct connection* connection;
  char *start, *reached;
  size_t bytes;
  int kind;
};
struct request {
  struct connection* connection;
  char* data;
  uint32_t bytes, room;
  size_t moved;  // with the four bytes of the size
  bool is_open, is_done;
  char* gpu;  // where the data belongs, which it reaches only by a flush
  int tests;
};
enum role { LISTENER = 1, SENDER, RECEIVER };
struct connection {
  enum role role;
  struct context* context;
  int socket, regions;
  unsigned calls, posted, finished;
  size_t total;
  struct request requests[REQUESTS], flushes[REQUESTS];
  struct request unflushed[REQUESTS];
};

static void (*logger)(int, unsigned long, const char*, int, const char*, ...);
static struct context only = {MAGIC};
static int devices, pointers, traps, rails, fails;
_Atomic int strict_unclean_closes, strict_contexts;
#define LOG(level, ...) logger(level, 0x10, __FILE__, __LINE__, __VA_ARGS__)

static int option(const char* name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }
static bool puts_off(struct connection* connection) { return traps && connection->calls++ % 5 < 2; }

static int init(FROM_11(void** context, uint64_t, int* traffic_class, ) void* log FROM_10(, void* profile)) {
  assert(log && (VERSION >= 11 || !logger) FROM_10(&&profile) FROM_11(&&*traffic_class >= -1));
  logger = log;
  devices = option("STRICT_DEVICES", 2), traps = option("STRICT_TRAPS", 1), rails = option("STRICT_RAILS", 0);
  pointers = option("STRICT_POINTERS", HOST | (VERSION < 9 ? GPU : VERSION < 11 ? DMA_BUF : GPU | DMA_BUF));
  if ((fails = option("STRICT_FAILS", 0)) == 1) return LOG(WARN, "no fabric on %s", "this host"), SYSTEM_ERROR;
  LOG(INFO, "%s version %d has %d devices of %.1f Gb/s, %s %s %ld", "Strict", VERSION, devices, 12.5, "and", "a", 64L);
  FROM_11(*context = memcpy(malloc(sizeof only), &only, sizeof only); strict_contexts++;)
  return SUCCESS;
}

static int count_devices(int* count) { return assert(logger), *count = devices, SUCCESS; }

static int get_properties(int device, struct properties* properties) {
  static const char* const NAMES[] = {"strict0", "strict1", "strict2", "strict3"};
  assert(device >= 0 && device < devices && device < 4);
  *properties = (struct properties){
      NAMES[device],     NULL, device, pointers, .speed = 100000, .most_connections = 65536, .most_receives = 1,
      .kind = fails == 2};
  FROM_9(properties->parts[0] = 1, properties->parts[1] = device;)
  FROM_9(properties->most_bytes[0] = properties->most_bytes[1] = 1 << 30;)
  FROM_11(properties->most_grouped = 1;)
  return SUCCESS;
}

static struct connection* make(enum role role, struct context* context, int socket) {
  assert(context->magic == MAGIC);
  struct connection* made = calloc(1, sizeof *made);
  setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
  made->role = role, made->context = context, made->socket = socket, context->objects++;
  return made;
}

#if VERSION < 11
static struct context* const context = &only;
#endif

static int start_listening(FROM_11(struct context* context, ) int device, struct handle* handle, void** listener) {
  assert(device >= 0 && device < devices);
  memset(handle, 0x55, HANDLE_BYTES);
  *handle = (struct handle){MAGIC, device, .address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}}};
  int made = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  socklen_t bytes = sizeof handle->address;
  if (bind(made, (void*)&handle->address, bytes) || listen(made, 1)) return SYSTEM_ERROR;
  getsockname(made, (void*)&handle->address, &bytes);
  return *listener = make(LISTENER, context, made), SUCCESS;
}

// It keeps its progress in the handle, and is ready only once the other end has accepted.
static int connect_to(FROM_11(struct context* context, ) int device, IN_10(int* traffic_class, ) struct handle* handle,
                      void** sender, void** offload) {
  assert(offload && handle->magic == MAGIC && ((char*)handle)[HANDLE_BYTES - 1] == 0x55 IN_10(&&*traffic_class >= -1));
  assert(device >= 0 && device < devices);
  if (rails && device != handle->device) return LOG(WARN, "rail %d is not joined to another", device), SYSTEM_ERROR;
  *sender = NULL;
  if (handle->calls++ == 0) {
    handle->socket = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), handle->place = handle;
    return connect(handle->socket, (void*)&handle->address, sizeof handle->address) ? REMOTE_ERROR : SUCCESS;
  }
  assert(handle->place == handle);
  ssize_t count = recv(handle->socket, &(char){0}, 1, MSG_DONTWAIT);
  if (count == 1) *sender = make(SENDER, context, handle->socket), handle->magic = 0;
  return count == 1 || (count < 0 && errno == EAGAIN) ? SUCCESS : REMOTE_ERROR;
}

static int accept_from(struct connection* listener, void** receiver, void** offload) {
  assert(offload && listener->role == LISTENER && !listener->posted);
  int accepted = puts_off(listener) ? -1 : accept4(listener->socket, NULL, NULL, SOCK_CLOEXEC);
  *receiver = accepted < 0 ? NULL : make(RECEIVER, listener->context, accepted);
  if (accepted >= 0) send(accepted, "", 1, MSG_NOSIGNAL), listener->posted = listener->finished = 1;
  return SUCCESS;
}

static int add_region(struct connection* connection, char* start, char* reached, size_t bytes, int kind,
                      void** handle) {
  assert(connection->role != LISTENER && bytes > 0 && reached != MAP_FAILED);
  struct region* region = *handle = malloc(sizeof *region);
  *region = (struct region){connection, start, reached, bytes, kind};
  return connection->regions++, SUCCESS;
}

static int register_memory(struct connection* connection, char* start, Extent bytes, int kind, void** handle) {
  assert((kind == HOST || kind == GPU) && kind & pointers);
  return add_region(connection, start, start, bytes, kind, handle);
}

static int register_dma_buf(struct connection* connection, char* start, size_t bytes, int kind, uint64_t offset,
                            int file, void** handle) {
  assert(kind == GPU && pointers & DMA_BUF);
  char* reached = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, offset);
  return add_region(connection, start, reached, bytes, kind, handle);
}

static int deregister(struct connection* connection, struct region* region) {
  assert(region->connection == connection);
  if (region->reached != region->start) munmap(region->reached, region->bytes);
  return connection->regions--, free(region), SUCCESS;
}

static char* reach(struct connection* connection, char* data, size_t bytes, struct region* region) {
  if (bytes == 0) return data;
  assert(region->connection == connection && data >= region->start && data + bytes <= region->start + region->bytes);
  return region->reached + (data - region->start);
}

// Moves the oldest requests along. Nothing moves between calls.
static int advance(struct connection* connection, const struct request* wanted) {
  while (!wanted->is_done) {
    struct request* request = &connection->requests[connection->finished % REQUESTS];
    size_t head = request->moved < 4 ? 4 - request->moved : 0, done = request->moved + head - 4;
    struct iovec parts[] = {{(char*)&request->bytes + 4 - head, head}, {request->data + done, request->bytes - done}};
    if (connection->role == RECEIVER && head > 0) parts[1].iov_len = 0;
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2};
    ssize_t count = connection->role == SENDER ? sendmsg(connection->socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL)
                                               : recvmsg(connection->socket, &message, MSG_DONTWAIT);
    if (count < 0 && errno == EAGAIN) break;
    if (count <= 0) return LOG(WARN, "the other end has closed"), REMOTE_ERROR;
    if (fails > 2 && (connection->total += count) > (size_t)fails) return LOG(WARN, "the cable is out"), SYSTEM_ERROR;
    request->moved += count;
    assert(request->moved < 4 || request->bytes <= request->room);
    if (request->moved == 4 + (size_t)request->bytes) request->is_done = true, connection->finished++;
  }
  return SUCCESS;
}

static struct request* post(struct connection* connection, char* data, size_t bytes, size_t room) {
  struct request* request = &connection->requests[connection->posted++ % REQUESTS];
  assert(!request->is_open && room < 1u << 31);
  *request = (struct request){connection, data, bytes, room, .is_open = true};
  return request;
}

static int isend(struct connection* sender, char* data, Size bytes, int, struct region* region FROM_10(, void*),
                 struct request** request) {
  assert(sender->role == SENDER);
  *request = puts_off(sender) ? NULL : post(sender, reach(sender, data, bytes, region), bytes, bytes);
  return traps ? SUCCESS : advance(sender, *request);
}

static int irecv(struct connection* receiver, int count, char** data, Size* bytes, int* tags,
                 struct region** regions FROM_10(, void** events), struct request** request) {
  assert(receiver->role == RECEIVER && count == 1 && tags FROM_10(&&events));
  *request = puts_off(receiver) ? NULL : post(receiver, reach(receiver, *data, *bytes, *regions), 0, *bytes);
  if (*request && *bytes > 0 && (*regions)->kind == GPU)
    (*request)->gpu = (*request)->data, (*request)->data = malloc(*bytes);
  return SUCCESS;
}

static void flush(struct connection* receiver) {
  for (struct request* it = receiver->unflushed; it < receiver->unflushed + REQUESTS && it->gpu; it++)
    memcpy(it->gpu, it->data, it->bytes), free(it->data), it->gpu = NULL;
}

// The odd versions never set the request.
static int iflush(struct connection* receiver, int count, char** data, int* bytes, struct region** regions,
                  struct request** request) {
  assert(receiver->role == RECEIVER && count == 1 && *bytes > 0 && reach(receiver, *data, *bytes, *regions));
  if (VERSION % 2) return flush(receiver), SUCCESS;
  for (*request = receiver->flushes; (*request)->is_open;) assert(++*request < receiver->flushes + REQUESTS);
  **request = (struct request){receiver, .is_open = true, .is_done = true};
  return SUCCESS;
}

static int test(struct request* request, int* is_done, int* bytes) {
  struct connection* connection = request->connection;
  assert(request->is_open);
  int result = advance(connection, request);
  bool is_flush = request >= connection->flushes;
  if (!(*is_done = request->is_done && !(is_flush && request->tests++ < 2))) return result;
  if (is_flush) flush(connection);
  if (request->gpu) {
    struct request* free_place = connection->unflushed;
    while (free_place->gpu) assert(++free_place < connection->unflushed + REQUESTS);
    *free_place = *request;
  }
  if (bytes) *bytes = request->bytes;
  return request->is_open = false, SUCCESS;
}

static int finish(struct connection* connection, enum role role) {
  assert(connection->role == role && connection->regions == 0);
  if (connection->finished < connection->posted) {
    strict_unclean_closes++;
    LOG(WARN, "closed with open requests");
  }
  connection->context->objects--;
  return close(connection->socket), free(connection), SUCCESS;
}

static int close_sender(void* connection) { return finish(connection, SENDER); }
static int close_receiver(void* connection) { return finish(connection, RECEIVER); }
static int close_listener(void* connection) { return finish(connection, LISTENER); }

#if VERSION >= 11
static int finalize(struct context* context) {
  assert(context->magic == MAGIC && context->objects == 0);
  strict_contexts--;
  return context->magic = 0, free(context), SUCCESS;
}
#endif

#define JOIN(name, version) name##version
#define SYMBOL(version) JOIN(ncclNetPlugin_v, version)
// clang-format off
void* const SYMBOL(VERSION)[] = {
    "Strict", init, count_devices, get_properties, start_listening, connect_to, accept_from, register_memory,
    register_dma_buf, deregister, isend, irecv, iflush, test, close_sender, close_receiver, close_listener, NULL, NULL,
    FROM_9(NULL,) FROM_11(finalize, NULL)};
// clang-format on

// The newest version is the one to take.
#if VERSION > 7
void* const ncclNetPlugin_v7[19] = {"Too old"};
#endif
