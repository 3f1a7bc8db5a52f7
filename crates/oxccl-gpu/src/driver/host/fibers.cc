// Runs one block on the calling thread, each of its threads as a fiber. It is compiled with every program, and like it
// comes after prelude.h.
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

__thread OxcclHostIndex threadIdx, blockIdx, blockDim, gridDim;
__thread bool oxccl_host_is_metered;

// Mirrors `BlockJob` in kernel.rs.
struct OxcclHostBlockJob {
  void (*kernel)(const void* argument);
  const char* name;
  const void* argument;
  char* stacks;
  size_t stack_bytes;
  uint64_t seed;
  const void* grid;
  unsigned (*find_copies)(const void* grid, unsigned long long address, unsigned long long* copies);
  bool (*meter)(const void* grid, unsigned long long address, unsigned bytes, bool is_write);
  unsigned index, blocks, threads;
};

// Saves the callee-saved registers and the stack pointer, and resumes a context saved the same way.
extern "C" __attribute__((visibility("hidden"))) void oxccl_host_switch(void** save, void* resume);

#if defined(__x86_64__)
// Six registers, where to resume, and a null return address that also aligns the stack as after a call.
constexpr int kFrameWords = 8, kResumeWord = 6;
asm(R"(
  .pushsection .text
  .p2align 4
oxccl_host_switch:
  .irp name, rbp, rbx, r12, r13, r14, r15
  push %\name
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp name, r15, r14, r13, r12, rbx, rbp
  pop %\name
  .endr
  ret
  .popsection
)");
#elif defined(__aarch64__)
// x19 to x30, of which the last is where to resume, then d8 to d15.
constexpr int kFrameWords = 20, kResumeWord = 11;
asm(R"(
  .macro oxccl_host_frame op
  \op x19, x20, [sp, 0]
  \op x21, x22, [sp, 16]
  \op x23, x24, [sp, 32]
  \op x25, x26, [sp, 48]
  \op x27, x28, [sp, 64]
  \op x29, x30, [sp, 80]
  \op d8, d9, [sp, 96]
  \op d10, d11, [sp, 112]
  \op d12, d13, [sp, 128]
  \op d14, d15, [sp, 144]
  .endm
  .pushsection .text
  .p2align 4
oxccl_host_switch:
  sub sp, sp, 160
  oxccl_host_frame stp
  mov x9, sp
  str x9, [x0]
  mov sp, x1
  oxccl_host_frame ldp
  add sp, sp, 160
  ret
  .popsection
)");
#else
#error "the host driver runs on x86-64 and aarch64"
#endif

namespace {

constexpr unsigned kMaxThreads = 1024;
// Stacks end in this word and not in a guard page: thousands of those would pass the limit on mappings.
constexpr uint64_t kStackEnd = 0x6f7863636c656e64;

enum class State : uint8_t { kReady, kAtBlockBarrier, kAtWaveBarrier, kExited };

// Sleeps for longer and longer, since far more blocks may spin than there are cores.
void Rest(unsigned idle_rounds) {
  constexpr unsigned kYields = 64, kStepMicros = 4, kLongestMicros = 500;
  if (idle_rounds < kYields) {
    sched_yield();
  } else {
    const unsigned steps = idle_rounds - kYields + 1;
    usleep(steps < kLongestMicros / kStepMicros ? steps * kStepMicros : kLongestMicros);
  }
}

class Block {
 public:
  explicit Block(const OxcclHostBlockJob& job) : job_(job), random_(job.seed) {}

  void Run() {
    current = this;
    for (unsigned thread = 0; thread < job_.threads; ++thread) Prepare(thread);
    unsigned idle_rounds = 0;
    for (unsigned round = 1; exited_ < job_.threads; ++round) {
      yielded_ = advanced_ = false;
      RunRound();
      if (advanced_) {
        idle_rounds = 0;
        // A spin loop with a barrier in it always seems to advance.
        if (yielded_ && round % 8 < 2) sched_yield();
      } else if (yielded_) {
        Rest(idle_rounds++);
      } else {
        Fail(0, "and the others wait at barriers that can never complete (__syncthreads against __syncwarp)");
      }
    }
    for (unsigned thread = 0; thread < job_.threads; ++thread) {
      if (*StackEnd(thread) != kStackEnd) Fail(thread, "overflowed its stack");
    }
    current = nullptr;
  }

  void Yield() {
    yielded_ = true;
    Suspend();
  }

  bool SyncBlock(bool vote) {
    votes_ |= vote;
    if (Arrive(State::kAtBlockBarrier, block_barrier_, 0, job_.threads)) {
      outcome_ = votes_;
      votes_ = false;
    }
    Suspend();
    return outcome_;
  }

  void SyncWave() {
    const unsigned wave = threadIdx.x / OXCCL_WAVE, first = wave * OXCCL_WAVE, rest = job_.threads - first;
    Arrive(State::kAtWaveBarrier, wave_barriers_[wave], first, rest < OXCCL_WAVE ? rest : OXCCL_WAVE);
    Suspend();
  }

  const OxcclHostBlockJob& job() const { return job_; }

  static __thread Block* current;

 private:
  struct Barrier {
    unsigned waiting = 0;
    bool has_exited = false;
    unsigned exited_thread = 0;
  };

  // The word above a stack is the end of the next one, so that a shallow fiber touches a single page.
  uint64_t* StackEnd(unsigned thread) { return reinterpret_cast<uint64_t*>(job_.stacks + thread * job_.stack_bytes); }

  void Prepare(unsigned thread) {
    *StackEnd(thread) = kStackEnd;
    uint64_t* frame = StackEnd(thread + 1) - kFrameWords;
    for (int word = 0; word < kFrameWords; ++word) frame[word] = 0;
    frame[kResumeWord] = reinterpret_cast<uint64_t>(&FiberMain);
    contexts_[thread] = frame;
    states_[thread] = State::kReady;
    order_[thread] = thread;
  }

  // Resumes each ready fiber once, drawing them in a fresh order.
  void RunRound() {
    for (unsigned left = job_.threads; left > 0; --left) {
      random_ = random_ * 6364136223846793005u + 1442695040888963407u;
      const unsigned drawn = (random_ >> 32) * left >> 32, thread = order_[drawn];
      order_[drawn] = order_[left - 1];
      order_[left - 1] = thread;
      if (states_[thread] != State::kReady) continue;
      threadIdx.x = thread;
      oxccl_host_switch(&scheduler_, contexts_[thread]);
    }
  }

  void Suspend() { oxccl_host_switch(&contexts_[threadIdx.x], scheduler_); }

  // Says whether this thread was the last, and so has released the others.
  bool Arrive(State state, Barrier& barrier, unsigned first, unsigned count) {
    advanced_ = true;
    states_[threadIdx.x] = state;
    ++barrier.waiting;
    Check(barrier);
    if (barrier.waiting < count) return false;
    barrier.waiting = 0;
    for (unsigned thread = first; thread < first + count; ++thread) states_[thread] = State::kReady;
    return true;
  }

  void Leave(Barrier& barrier) {
    barrier.has_exited = true;
    barrier.exited_thread = threadIdx.x;
    Check(barrier);
  }

  void Check(const Barrier& barrier) {
    if (barrier.has_exited && barrier.waiting > 0) Fail(barrier.exited_thread, "exited while others wait at a barrier");
  }

  static void FiberMain() {
    Block& block = *current;
    block.job_.kernel(block.job_.argument);
    block.advanced_ = true;
    block.states_[threadIdx.x] = State::kExited;
    ++block.exited_;
    block.Leave(block.block_barrier_);
    block.Leave(block.wave_barriers_[threadIdx.x / OXCCL_WAVE]);
    block.Suspend();
  }

  [[noreturn]] void Fail(unsigned thread, const char* what) {
    fprintf(stderr, "host driver: kernel %s, block %u: thread %u %s\n", job_.name, job_.index, thread, what);
    abort();
  }

  const OxcclHostBlockJob& job_;
  uint64_t random_;
  void* scheduler_ = nullptr;
  unsigned exited_ = 0;
  bool yielded_ = false, advanced_ = false, votes_ = false, outcome_ = false;
  Barrier block_barrier_, wave_barriers_[kMaxThreads / OXCCL_WAVE];
  void* contexts_[kMaxThreads];
  State states_[kMaxThreads];
  uint16_t order_[kMaxThreads];
};

__thread Block* Block::current;

}  // namespace

void __syncthreads() { Block::current->SyncBlock(false); }
int __syncthreads_or(int predicate) { return Block::current->SyncBlock(predicate != 0); }
void __syncwarp() { Block::current->SyncWave(); }
void oxccl_host_yield() { Block::current->Yield(); }

// Like a GPU's, it is not the clock by which the host times its calls.
unsigned long long oxccl_host_clock() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (now.tv_sec + 1000ull) * 1000000000 + now.tv_nsec;
}
unsigned oxccl_host_find_copies(unsigned long long address, unsigned long long* copies) {
  return Block::current->job().find_copies(Block::current->job().grid, address, copies);
}
bool oxccl_host_meter(unsigned long long address, unsigned bytes, bool is_write) {
  return Block::current->job().meter(Block::current->job().grid, address, bytes, is_write);
}

extern "C" void oxccl_host_run_block(const OxcclHostBlockJob* job) {
  oxccl_host_is_metered = job->meter != nullptr;
  blockIdx.x = job->index;
  gridDim.x = job->blocks;
  blockDim.x = job->threads;
  Block(*job).Run();
}
