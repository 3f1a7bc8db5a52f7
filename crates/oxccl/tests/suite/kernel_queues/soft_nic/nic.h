// An mlx5 NIC in software, behind the functions of libibverbs and libmlx5 and built against their real headers. Each
// process has one, and they reach each other over Unix sockets. It aborts on whatever a real NIC leaves undefined.
#pragma once
#define _GNU_SOURCE
#include <assert.h>
#include <infiniband/mlx5dv.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <unistd.h>

#pragma GCC visibility push(hidden)

struct region {
  struct ibv_mr mr;
  unsigned access;
  char* mapping;         // where the CPU finds its first byte,
  struct cuda_gpu* gpu;  // unless it is on a real GPU
  struct region* next;
};

struct completions {
  struct ibv_cq cq;
  struct mlx5dv_cq parts;
  uint32_t produced;
};

struct pair {
  struct ibv_qp qp;
  struct mlx5dv_qp parts;
  struct ibv_qp_attr init, path, start;
  uint64_t last_doorbell;
  uint16_t consumed, rung;
  struct pair* next;
};

// What one NIC asks of another. The data of a write follows it, and that of a read follows the answer.
struct message {
  uint32_t opcode, from_pair, to_pair, first_packet, key, bytes;
  uint64_t address, addend;
};

// `requesting` is held while requests are carried out, and `state` briefly. Changing a queue pair takes both.
extern pthread_mutex_t requesting, state;
extern struct pair* pairs;
extern struct region* regions;

static inline void unlock(pthread_mutex_t** mutex) { pthread_mutex_unlock(*mutex); }
#define HOLD(mutex) \
  __attribute__((cleanup(unlock))) pthread_mutex_t* holding_##mutex = (pthread_mutex_lock(&mutex), &mutex)

// Whether `soft_nic_set_fault` has made it differ from a healthy one in this way.
bool is(const char* fault);

// memory.c: all of these need `state`.
struct region* find_region(struct ibv_pd* pd, uint32_t key, uint64_t address, size_t bytes, unsigned access);
void read_region(struct region* region, uint64_t address, void* to, size_t bytes);
void write_region(struct region* region, uint64_t address, const void* from, size_t bytes);
uint64_t add_to_region(struct region* region, uint64_t address, uint64_t addend);
// Takes `data`, and writes it at the next `land_writes`.
void write_region_later(struct region* region, uint64_t address, void* data, size_t bytes);
void land_writes(void);

// fabric.c
void start_responder(void);
// Gives the syndrome, or zero. `data` has the message's bytes, in either direction.
uint8_t ask(pid_t process, const struct message* message, void* data);

// requester.c
void start_requester(void);

#pragma GCC visibility pop
