// What a kernel may assume when it is compiled for the host. It includes nothing, as under NVRTC.
#pragma once

#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)
// A block has an operating-system thread to itself.
#define __shared__ thread_local

#pragma GCC visibility push(hidden)

struct OxcclHostIndex {
  unsigned x;
};
extern __thread OxcclHostIndex threadIdx, blockIdx, blockDim, gridDim;

void __syncthreads();
int __syncthreads_or(int predicate);
void __syncwarp();
// Lets the block's other threads run. Nothing else does, so every spin loop must call it.
void oxccl_host_yield();
unsigned long long oxccl_host_clock();
// The addresses of the copies that a multicast address stands for, and their number, which is at most 64.
unsigned oxccl_host_find_copies(unsigned long long address, unsigned long long* copies);
// Counts a plain access, which a kernel must do if the flag is set, and says whether it arrives.
extern __thread bool oxccl_host_is_metered;
bool oxccl_host_meter(unsigned long long address, unsigned bytes, bool is_write);

#pragma GCC visibility pop
