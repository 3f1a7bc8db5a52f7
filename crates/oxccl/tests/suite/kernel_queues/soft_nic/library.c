// The functions that make the NIC's queues.
#include "nic.h"
#undef ibv_query_port

pthread_mutex_t requesting = PTHREAD_MUTEX_INITIALIZER, state = PTHREAD_MUTEX_INITIALIZER;
struct pair* pairs;

struct context {
  struct ibv_context verbs;
  struct mlx5dv_ctx_allocators allocators;
  // As in the real library, queue pairs share pages of doorbells, and records share a page.
  char* doorbells;
  unsigned doorbells_used;
};

enum { PAGE = 4096, DOORBELL_STRIDE = 512, RECORD_OFFSET = 192 };
static struct ibv_device device = {.transport_type = IBV_TRANSPORT_IB};
static const char* _Atomic fault = "";

// The text must last.
void soft_nic_set_fault(const char* text) { fault = text; }
bool is(const char* text) { return !strcmp(fault, text); }

struct ibv_device** ibv_get_device_list(int* count) {
  struct ibv_device** list = calloc(2, sizeof *list);
  strcpy(device.name, is("broadcom") ? "bnxt_re0" : "mlx5_soft");
  return *count = 1, *list = &device, list;
}

bool mlx5dv_is_supported(struct ibv_device* asked) { return !strncmp(asked->name, "mlx5", 4); }

static void start(void) { start_responder(), start_requester(); }

struct ibv_context* ibv_open_device(struct ibv_device* wanted) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, start);
  struct context* context = calloc(1, sizeof *context);
  return context->verbs.device = wanted, &context->verbs;
}

int mlx5dv_set_context_attr(struct ibv_context* context, enum mlx5dv_set_ctx_attr_type type, void* attr) {
  assert(type == MLX5DV_CTX_ATTR_BUF_ALLOCATORS);
  return ((struct context*)context)->allocators = *(struct mlx5dv_ctx_allocators*)attr, 0;
}

static char* allocate(struct ibv_context* context, size_t bytes) {
  struct mlx5dv_ctx_allocators* allocators = &((struct context*)context)->allocators;
  bytes = (bytes + PAGE - 1) / PAGE * PAGE;
  char* start = allocators->alloc(bytes, allocators->data);
  assert(start && (uintptr_t)start % PAGE == 0);
  return memset(start, 0, bytes);
}

static void release(struct ibv_context* context, void* buffer, void* record) {
  struct mlx5dv_ctx_allocators* allocators = &((struct context*)context)->allocators;
  allocators->free(buffer, allocators->data), allocators->free((char*)record - RECORD_OFFSET, allocators->data);
}

static uint32_t power_of_two(uint32_t least) { return least > 1 ? 2u << (31 - __builtin_clz(least - 1)) : 1; }

int ibv_query_device(struct ibv_context*, struct ibv_device_attr* attr) { return attr->phys_port_cnt = 1, 0; }

int ibv_query_port(struct ibv_context*, uint8_t, struct _compat_ibv_port_attr* attr) {
  struct ibv_port_attr* port = (struct ibv_port_attr*)attr;
  port->state = IBV_PORT_ACTIVE, port->active_mtu = IBV_MTU_4096, port->link_layer = IBV_LINK_LAYER_INFINIBAND;
  // Four lanes of 100 gigabits, for the planner.
  port->active_width = 2, port->active_speed = 128;
  return 0;
}

// The process is the address.
int _ibv_query_gid_ex(struct ibv_context*, uint32_t, uint32_t, struct ibv_gid_entry* entry, uint32_t, size_t) {
  return *entry = (struct ibv_gid_entry){.gid.global.interface_id = getpid()}, 0;
}

struct ibv_pd* ibv_alloc_pd(struct ibv_context* context) {
  struct ibv_pd* pd = calloc(1, sizeof *pd);
  return pd->context = context, pd;
}

// The real rings are longer than asked for. These are so only on request, to leave a kernel no slack.
struct ibv_cq* ibv_create_cq(struct ibv_context* context, int depth, void*, struct ibv_comp_channel*, int) {
  struct completions* queue = calloc(1, sizeof *queue);
  const uint32_t entries = power_of_two(depth + is("roomy"));
  struct mlx5_cqe64* ring = (struct mlx5_cqe64*)allocate(context, entries * sizeof *ring);
  for (uint32_t index = 0; index < entries; index++) ring[index].op_own = MLX5_CQE_INVALID << 4;
  queue->parts = (struct mlx5dv_cq){ring, (__be32*)(allocate(context, PAGE) + RECORD_OFFSET), entries, sizeof *ring};
  return queue->cq.context = context, &queue->cq;
}

// Its `handle` counts its queue pairs.
int ibv_destroy_cq(struct ibv_cq* cq) {
  struct completions* queue = (struct completions*)cq;
  assert(cq->handle == 0);
  return release(cq->context, queue->parts.buf, queue->parts.dbrec), free(cq), 0;
}

struct ibv_qp* ibv_create_qp(struct ibv_pd* pd, struct ibv_qp_init_attr* init) {
  static uint32_t last_number = 0xabc000;
  // With `sq_sig_all`, a real NIC would put the data of short reads into their completions.
  assert(init->qp_type == IBV_QPT_RC && !init->sq_sig_all && init->cap.max_send_wr <= 8192 && !init->send_cq->handle++);
  struct context* context = (struct context*)pd->context;
  struct pair* pair = calloc(1, sizeof *pair);
  pair->parts.sq.wqe_cnt = power_of_two(init->cap.max_send_wr * (is("roomy") ? 4 : 1));
  pair->parts.sq.stride = MLX5_SEND_WQE_BB;
  pair->parts.sq.buf = allocate(pd->context, pair->parts.sq.wqe_cnt * MLX5_SEND_WQE_BB);
  pair->parts.dbrec = (__be32*)(allocate(pd->context, PAGE) + RECORD_OFFSET);
  HOLD(requesting);
  HOLD(state);
  const unsigned place = context->doorbells_used++ % (PAGE / DOORBELL_STRIDE);
  if (place == 0) context->doorbells = memset(aligned_alloc(PAGE, PAGE), 0, PAGE);
  pair->parts.bf.reg = context->doorbells + place * DOORBELL_STRIDE;
  pair->qp = (struct ibv_qp){pd->context, NULL, pd, init->send_cq, init->recv_cq, .qp_num = ++last_number};
  return pair->next = pairs, &(pairs = pair)->qp;
}

int ibv_modify_qp(struct ibv_qp* qp, struct ibv_qp_attr* attr, int) {
  HOLD(requesting);
  HOLD(state);
  struct pair* pair = (struct pair*)qp;
  assert(attr->qp_state == qp->state + 1 && attr->max_rd_atomic <= 16 && attr->max_dest_rd_atomic <= 16);
  *(attr->qp_state == IBV_QPS_INIT ? &pair->init : attr->qp_state == IBV_QPS_RTR ? &pair->path : &pair->start) = *attr;
  return qp->state = attr->qp_state, 0;
}

int ibv_destroy_qp(struct ibv_qp* qp) {
  HOLD(requesting);
  HOLD(state);
  struct pair *pair = (struct pair*)qp, **link = &pairs;
  while (*link != pair) link = &(*link)->next;
  *link = pair->next, qp->send_cq->handle--;
  return release(qp->context, pair->parts.sq.buf, pair->parts.dbrec), free(pair), 0;
}

int mlx5dv_init_obj(struct mlx5dv_obj* objects, uint64_t types) {
  assert(types == (MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ) && objects->qp.out->comp_mask == 0);
  *objects->qp.out = ((struct pair*)objects->qp.in)->parts;
  *objects->cq.out = ((struct completions*)objects->cq.in)->parts;
  return 0;
}

void ibv_free_device_list(struct ibv_device** list) { free(list); }
int ibv_close_device(struct ibv_context* context) { return free(context), 0; }
int ibv_dealloc_pd(struct ibv_pd* pd) { return free(pd), 0; }
enum ibv_fork_status ibv_is_fork_initialized(void) { return IBV_FORK_UNNEEDED; }

// It serves only kernels. The host's own transport is refused here, and so gets to none of the rest.
struct ibv_comp_channel* ibv_create_comp_channel(struct ibv_context*) { return errno = EOPNOTSUPP, NULL; }
int ibv_destroy_comp_channel(struct ibv_comp_channel*) { abort(); }
int ibv_get_cq_event(struct ibv_comp_channel*, struct ibv_cq**, void**) { abort(); }
void ibv_ack_cq_events(struct ibv_cq*, unsigned) { abort(); }
int ibv_fork_init(void) { abort(); }
const char* ibv_wc_status_str(enum ibv_wc_status) { abort(); }
