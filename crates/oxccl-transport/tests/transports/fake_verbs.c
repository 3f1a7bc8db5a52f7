// A strict stand-in for libibverbs, built against the real header. A thread plays every NIC. It aborts where a real
// device would only be slow or undefined, and each device's name says how it differs from a healthy one.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <assert.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>
#undef ibv_query_port

enum { MOST = 1024 };

struct region {
  struct ibv_mr mr;
  unsigned access;
  char* gpu;  // the dma-buf, if it is one
  struct region* next;
};
struct queue {
  struct ibv_cq cq;
  struct ibv_wc entries[MOST];
  unsigned head, tail;
  bool armed;
};
struct request {
  struct ibv_send_wr wr;
  struct ibv_sge sge;
  char inlined[128];
};
struct pair {
  struct ibv_qp qp;
  struct ibv_qp_cap cap;
  struct ibv_qp_attr init, path, start;
  struct request requests[MOST];
  unsigned head, tail, receives, seed, lookups;
  uint64_t receive_id;
  struct pair* next;
};

static const char* const NAMES[] = {"roce10", "roce9",  "ib0",   "iwarp0", "paging0", "tight0", "noisy0",
                                    "cut0",   "picky0", "slow0", "rail0",  "rail1",   "flaky0", "flaky1"};
enum { DEVICES = sizeof NAMES / sizeof *NAMES };
static struct ibv_device devices[DEVICES];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t work = PTHREAD_COND_INITIALIZER;
static struct region* regions;
static struct pair* pairs;
static unsigned serial;
_Atomic unsigned fake_cuts;

static void unlock(int*) { pthread_mutex_unlock(&lock); }
#define LOCKED __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&lock)
#define UNLINK(list, item)                                   \
  for (__typeof__(list)* at = &list; *at; at = &(*at)->next) \
    if (*at == item) {                                       \
      *at = item->next;                                      \
      break;                                                 \
    }

static bool is(struct ibv_context* context, const char* name) { return !strcmp(context->device->name, name); }
static void* refuse(int error) { return errno = error, NULL; }

static void complete(struct ibv_cq* cq, struct ibv_wc entry) {
  struct queue* queue = (struct queue*)cq;
  assert(queue->tail - queue->head < (unsigned)cq->cqe);
  queue->entries[queue->tail++ % MOST] = entry;
  if (queue->armed) eventfd_write(cq->channel->fd, 1);
  queue->armed = false;
}

static struct region* find(struct ibv_pd* pd, uint32_t key, uint64_t address, size_t bytes, unsigned access) {
  for (struct region* region = regions; region; region = region->next) {
    uint64_t offset = address - (uintptr_t)region->mr.addr;
    if (region->mr.pd == pd && key == (access > IBV_ACCESS_LOCAL_WRITE ? region->mr.rkey : region->mr.lkey) &&
        offset <= region->mr.length && bytes <= region->mr.length - offset && (region->access & access) == access)
      return region;
  }
  return NULL;
}

static char* reach(struct region* region, uint64_t address) {
  return region->gpu ? region->gpu + (address - (uintptr_t)region->mr.addr) : (char*)address;
}

static struct pair* peer_of(struct pair* pair) {
  struct pair* peer = pairs;
  while (peer && peer->qp.qp_num != pair->path.dest_qp_num) peer = peer->next;
  return peer && peer->qp.state != IBV_QPS_ERR ? peer : NULL;
}

// A write with immediate data waits until the peer has posted a receive.
static bool can_start(struct pair* pair) {
  if (pair->head == pair->tail) return false;
  struct pair* peer = peer_of(pair);
  bool needs_receive = pair->requests[pair->head % MOST].wr.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
  return !needs_receive || !peer || peer->receives > 0 || pair->qp.state != IBV_QPS_RTS;
}

// A flaky device goes down now and then, for up to a second. That may be between a write and its acknowledgement.
static bool is_down(struct ibv_context* context) {
  static long long back_at[DEVICES];
  static unsigned seed = 1;
  struct timespec time;
  if (strncmp(context->device->name, "flaky", 5)) return false;
  clock_gettime(CLOCK_MONOTONIC, &time);
  long long now = time.tv_sec * 1000LL + time.tv_nsec / 1000000, *until = &back_at[context->device - devices];
  if (now >= *until && rand_r(&seed) % 500 == 0) *until = now + 1 + rand_r(&seed) % 1000, fake_cuts++;
  return now < *until;
}

static bool has_path(struct pair* pair, struct pair* peer) {
  struct ibv_context* own = pair->qp.context;
  if (is(own, "picky0")) return pair->init.pkey_index == 3 && pair->start.timeout == 22 && pair->start.retry_cnt == 5;
  if (!strncmp(own->device->name, "rail", 4)) return own->device == peer->qp.context->device;
  return !is(own, "cut0") && !is_down(own);
}

static enum ibv_wc_status execute(struct pair* pair, struct request* request) {
  struct ibv_send_wr* wr = &request->wr;
  size_t bytes = wr->num_sge ? request->sge.length : 0;
  struct region* local = find(pair->qp.pd, request->sge.lkey, request->sge.addr, bytes, 0);
  if (pair->qp.state != IBV_QPS_RTS) return IBV_WC_WR_FLUSH_ERR;
  if (!local) return IBV_WC_LOC_PROT_ERR;
  struct pair* peer = peer_of(pair);
  if (!peer || !has_path(pair, peer)) return IBV_WC_RETRY_EXC_ERR;
  assert(peer->path.rq_psn == pair->start.sq_psn && peer->path.path_mtu == pair->path.path_mtu);

  unsigned access = IBV_ACCESS_REMOTE_WRITE;
  struct region* remote = find(peer->qp.pd, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr, bytes, access);
  if (!remote || !(peer->init.qp_access_flags & access)) return IBV_WC_REM_ACCESS_ERR;
  bool is_relaxed = remote->access & IBV_ACCESS_RELAXED_ORDERING;
  // A signal or a ring's bytes must not pass earlier data. The tests' signals are a region of 16 bytes.
  assert(!is_relaxed || wr->imm_data == 0);
  assert(!is_relaxed || remote->mr.length != 16);
  if (is(pair->qp.context, "picky0") && is_relaxed) return IBV_WC_REM_ACCESS_ERR;
  char* here = wr->send_flags & IBV_SEND_INLINE ? request->inlined : reach(local, request->sge.addr);
  char* there = reach(remote, wr->wr.rdma.remote_addr);
  memcpy(there, here, bytes);
  if (is(pair->qp.context, "noisy0") && rand_r(&pair->seed) % 6 == 0) {
    unsigned at = rand_r(&pair->seed) % 80, junk = 1 << rand_r(&pair->seed) % 8;
    if (at < 64 && at < bytes) there[at] ^= junk;
    if (at >= 64) wr->imm_data ^= junk << at % 4 * 8;
  }
  if (wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM) {
    peer->receives--;
    complete(peer->qp.recv_cq, (struct ibv_wc){.wr_id = peer->receive_id, .imm_data = wr->imm_data});
  }
  return is_down(pair->qp.context) ? IBV_WC_RETRY_EXC_ERR : IBV_WC_SUCCESS;
}

__attribute__((noreturn)) static void* serve(void*) {
  LOCKED;
  for (;;) {
    struct pair* pair = pairs;
    while (pair && !can_start(pair)) pair = pair->next;
    if (!pair) {
      pthread_cond_wait(&work, &lock);
      continue;
    }
    struct request* request = &pair->requests[pair->head++ % MOST];
    enum ibv_wc_status status = execute(pair, request);
    if (status != IBV_WC_SUCCESS) pair->qp.state = IBV_QPS_ERR;
    complete(pair->qp.send_cq, (struct ibv_wc){.wr_id = request->wr.wr_id, .status = status});
  }
}

static int post_send(struct ibv_qp* qp, struct ibv_send_wr* wr, struct ibv_send_wr**) {
  LOCKED;
  struct pair* pair = (struct pair*)qp;
  assert(pair->tail - pair->head < pair->cap.max_send_wr && wr->send_flags & IBV_SEND_SIGNALED && !wr->next);
  struct request* request = &pair->requests[pair->tail++ % MOST];
  *request = (struct request){.wr = *wr, .sge = *wr->sg_list};
  if (wr->send_flags & IBV_SEND_INLINE) {
    assert(request->sge.length <= pair->cap.max_inline_data);
    memcpy(request->inlined, (void*)request->sge.addr, request->sge.length);
  }
  return pthread_cond_signal(&work);
}

static int post_recv(struct ibv_qp* qp, struct ibv_recv_wr* wr, struct ibv_recv_wr**) {
  LOCKED;
  struct pair* pair = (struct pair*)qp;
  assert(pair->receives++ < pair->cap.max_recv_wr);
  return pair->receive_id = wr->wr_id, pthread_cond_signal(&work);
}

static int poll_cq(struct ibv_cq* cq, int most, struct ibv_wc* entries) {
  LOCKED;
  struct queue* queue = (struct queue*)cq;
  int count = 0;
  while (count < most && queue->head != queue->tail) entries[count++] = queue->entries[queue->head++ % MOST];
  return count;
}

static int req_notify_cq(struct ibv_cq* cq, int) {
  LOCKED;
  return ((struct queue*)cq)->armed = true, 0;
}

__attribute__((constructor)) static void start(void) {
  for (int index = 0; index < DEVICES; index++) {
    strcpy(devices[index].name, NAMES[index]);
    devices[index].transport_type = strcmp(NAMES[index], "iwarp0") ? IBV_TRANSPORT_IB : IBV_TRANSPORT_IWARP;
  }
  pthread_create(&(pthread_t){0}, NULL, serve, NULL);
}

struct ibv_device** ibv_get_device_list(int* count) {
  struct ibv_device** list = calloc(DEVICES + 1, sizeof *list);
  for (*count = 0; *count < DEVICES; ++*count) list[*count] = &devices[*count];
  return list;
}

struct ibv_context* ibv_open_device(struct ibv_device* device) {
  struct ibv_context* context = malloc(sizeof *context);
  *context = (struct ibv_context){
      device, {.poll_cq = poll_cq, .req_notify_cq = req_notify_cq, .post_send = post_send, .post_recv = post_recv}};
  return context;
}

int ibv_query_device(struct ibv_context* context, struct ibv_device_attr* attr) {
  return attr->phys_port_cnt = is(context, "roce9") ? 2 : 1, 0;
}

int ibv_query_port(struct ibv_context* context, uint8_t port, struct _compat_ibv_port_attr* attr) {
  struct ibv_port_attr* to = (struct ibv_port_attr*)attr;
  to->state = port == 1 ? IBV_PORT_ACTIVE : IBV_PORT_DOWN;
  to->active_mtu = is(context, "roce10") ? IBV_MTU_1024 : IBV_MTU_4096;
  to->link_layer = is(context, "ib0") ? IBV_LINK_LAYER_INFINIBAND : IBV_LINK_LAYER_ETHERNET;
  to->gid_tbl_len = 16, to->lid = is(context, "ib0") ? 7 : 0, to->active_width = 2, to->active_speed = 64;
  return 0;
}

// As Linux fills the table: each address for RoCE v1 and then v2, and gaps where addresses were removed.
int _ibv_query_gid_ex(struct ibv_context*, uint32_t, uint32_t index, struct ibv_gid_entry* entry, uint32_t, size_t) {
  static const char* const ADDRESSES[8] = {"fe80::1", "::ffff:169.254.0.1", "2001:db8::1", NULL, "::ffff:192.0.2.1"};
  if (index >= 16 || !ADDRESSES[index / 2]) return ENODATA;
  *entry = (struct ibv_gid_entry){.gid_index = index, .gid_type = IBV_GID_TYPE_ROCE_V1 + index % 2};
  return !inet_pton(AF_INET6, ADDRESSES[index / 2], entry->gid.raw);
}

struct ibv_pd* ibv_alloc_pd(struct ibv_context* context) {
  struct ibv_pd* pd = calloc(1, sizeof *pd);
  return pd->context = context, pd;
}

// Its `handle` counts what was made from it.
int ibv_dealloc_pd(struct ibv_pd* pd) { return assert(pd->handle == 0), free(pd), 0; }

static struct ibv_mr* add_region(struct ibv_pd* pd, uint64_t address, size_t bytes, unsigned access, char* gpu) {
  LOCKED;
  struct region* region = malloc(sizeof *region);
  uint32_t key = ++serial * 2654435761u;
  *region = (struct region){{pd->context, pd, (void*)address, bytes, 0, key, ~key}, access, gpu, regions};
  return pd->handle++, &(regions = region)->mr;
}

struct ibv_mr* ibv_reg_mr_iova2(struct ibv_pd* pd, void*, size_t bytes, uint64_t address, unsigned access) {
  if (access & IBV_ACCESS_ON_DEMAND) {
    assert(!(access & IBV_ACCESS_REMOTE_WRITE));
    if (!is(pd->context, "paging0")) return refuse(EOPNOTSUPP);
  }
  // There sources need no pinning, unless they are the windows that peers write.
  bool is_window;
  {
    LOCKED;
    struct region* region = regions;
    while (region && region->mr.addr != (void*)address) region = region->next;
    is_window = region;
  }
  assert(!is(pd->context, "paging0") || access & (IBV_ACCESS_ON_DEMAND | IBV_ACCESS_LOCAL_WRITE) || is_window);
  if (is(pd->context, "tight0") && bytes > 512 << 10) return refuse(ENOMEM);
  return add_region(pd, address, bytes, access, NULL);
}

struct ibv_mr* ibv_reg_dmabuf_mr(struct ibv_pd* pd, uint64_t offset, size_t bytes, uint64_t address, int fd,
                                 int access) {
  if (is(pd->context, "tight0")) return refuse(EOPNOTSUPP);
  size_t skew = offset % 4096;
  assert(address % 4096 == skew);
  char* pages = mmap(NULL, skew + bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset - skew);
  return add_region(pd, address, bytes, access, pages + skew);
}

int ibv_dereg_mr(struct ibv_mr* mr) {
  LOCKED;
  struct region* region = (struct region*)mr;
  UNLINK(regions, region);
  if (region->gpu) munmap(region->gpu - (uintptr_t)mr->addr % 4096, (uintptr_t)mr->addr % 4096 + mr->length);
  return mr->pd->handle--, free(region), 0;
}

struct ibv_comp_channel* ibv_create_comp_channel(struct ibv_context* context) {
  struct ibv_comp_channel* channel = malloc(sizeof *channel);
  return *channel = (struct ibv_comp_channel){context, eventfd(0, EFD_SEMAPHORE | EFD_CLOEXEC)}, channel;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel* channel) {
  return assert(channel->refcnt == 0), close(channel->fd), free(channel), 0;
}

struct ibv_cq* ibv_create_cq(struct ibv_context* context, int depth, void*, struct ibv_comp_channel* channel, int) {
  struct queue* queue = calloc(1, sizeof *queue);
  assert(depth <= MOST);
  return channel->refcnt++, queue->cq = (struct ibv_cq){context, channel, .cqe = depth}, &queue->cq;
}

// Its `handle` counts its queue pairs.
int ibv_destroy_cq(struct ibv_cq* cq) { return assert(cq->handle == 0), cq->channel->refcnt--, free(cq), 0; }

struct ibv_qp* ibv_create_qp(struct ibv_pd* pd, struct ibv_qp_init_attr* init) {
  if (init->cap.max_inline_data > (is(pd->context, "tight0") ? 0 : 128)) return refuse(EINVAL);
  LOCKED;
  struct pair* pair = calloc(1, sizeof *pair);
  assert(init->qp_type == IBV_QPT_RC && init->cap.max_send_wr <= MOST);
  pair->qp = (struct ibv_qp){pd->context, NULL, pd, init->send_cq, init->recv_cq, .qp_num = ++serial};
  pair->cap = init->cap, pair->next = pairs;
  return pd->handle++, init->send_cq->handle++, &(pairs = pair)->qp;
}

int ibv_modify_qp(struct ibv_qp* qp, struct ibv_qp_attr* attr, int) {
  LOCKED;
  struct pair* pair = (struct pair*)qp;
  assert(attr->qp_state == qp->state + 1 || attr->qp_state == IBV_QPS_ERR);
  if (is(qp->context, "slow0") && attr->qp_state == IBV_QPS_RTR && pair->lookups++ < 2) return ETIMEDOUT;
  if (attr->qp_state == IBV_QPS_ERR) pthread_cond_signal(&work);
  if (attr->qp_state == IBV_QPS_INIT) pair->init = *attr;
  if (attr->qp_state == IBV_QPS_RTS) pair->start = *attr;
  if (attr->qp_state == IBV_QPS_RTR) {
    assert(is(qp->context, "ib0") ? attr->ah_attr.dlid == 7 && !attr->ah_attr.is_global : attr->ah_attr.is_global);
    assert(!is(qp->context, "roce10") || attr->path_mtu == IBV_MTU_1024);
    pair->path = *attr, pair->seed = attr->ah_attr.grh.traffic_class;
  }
  return qp->state = attr->qp_state, 0;
}

int ibv_destroy_qp(struct ibv_qp* qp) {
  LOCKED;
  struct pair* pair = (struct pair*)qp;
  UNLINK(pairs, pair);
  pthread_cond_signal(&work);
  return qp->pd->handle--, qp->send_cq->handle--, free(pair), 0;
}

int ibv_get_cq_event(struct ibv_comp_channel* channel, struct ibv_cq**, void**) {
  return eventfd_read(channel->fd, &(eventfd_t){0});
}
void ibv_ack_cq_events(struct ibv_cq*, unsigned) {}
void ibv_free_device_list(struct ibv_device** list) { free(list); }
int ibv_close_device(struct ibv_context* context) { return free(context), 0; }
enum ibv_fork_status ibv_is_fork_initialized(void) { return IBV_FORK_UNNEEDED; }
int ibv_fork_init(void) { return 0; }
const char* ibv_wc_status_str(enum ibv_wc_status status) {
  return status == IBV_WC_RETRY_EXC_ERR ? "retries" : "other";
}
