// The kernel of calls across hosts. It tells the host thread that the stream has reached a job, and then does the
// reduce-copies that the thread posts, so that schedules and transports need no kernel of their own.
#include "reduce_copy.h"

using namespace oxccl;

// Each poll crosses PCIe, so a few of them take as long as a spin on device memory.
constexpr u32 kPollsPerCheck = 32;

__shared__ RelayCommand command;
__shared__ CollectiveArgs arithmetic;
__shared__ ReduceCopy work;

// By one thread. False if the communicator fails first.
OXCCL_INLINE bool await_command(const Team& team, u64 address, u64 sequence) {
  for (u32 misses = 1; load_acquire(address) != sequence; misses++) {
    if (misses % kPollsPerCheck == 0 && (has_failed(team) || load_relaxed(team.device_status + kStatusAbort)))
      return false;
    relax();
  }
  return true;
}

OXCCL_INLINE void prepare_work() {
  for (u32 i = threadIdx.x; i < command.source_count; i += kThreads) work.sources[i] = command.sources[i];
  if (threadIdx.x != 0) return;
  for (u32 i = 0; i < command.destination_count; i++) work.destinations[i] = command.destinations[i];
  work.bytes = command.bytes;
  work.source_count = arithmetic.senders = command.source_count;
  work.destination_count = command.destination_count;
  arithmetic.first_sender = 0;
  arithmetic.team.ranks = command.ranks;
  arithmetic.reduces = command.kind == kRelayReduce;
  arithmetic.op = command.op;
  arithmetic.data_type = command.data_type;
  arithmetic.plain_sum_factor = command.plain_sum_factor;
  headers[0][kScale] = command.scale_bytes ? load_unit(command.scale, command.scale_bytes) : command.scale;
}

// Between a small float, of which the command counts the bytes, and f32.
template <class Format>
OXCCL_INLINE void convert() {
  constexpr u32 kLanes = Format::kLanes, kGrowth = kLanes / 2;
  float scale[kLanes];
  Format::widen(headers[0][kScale], scale);
  float factor = command.op == kOpScaledSum ? scale[0] : 1, divisor = command.op == kOpAvg ? command.ranks : 1;
  for (u64 at = 8 * threadIdx.x; at < command.bytes; at += 8 * kThreads) {
    u32 left = u32(least<u64>(command.bytes - at, 8));
    float lanes[kLanes] = {};
    if (command.kind == kRelayWiden) {
      Format::widen(load_unit(command.sources[0] + at, left), lanes);
      OXCCL_UNROLL for (u32 i = 0; i < kLanes; i++) lanes[i] *= factor;
      OXCCL_UNROLL for (u32 i = 0; i < kLanes; i += 4) {
        Pack pack = {F32::narrow(lanes + i), F32::narrow(lanes + i + 2)};
        OXCCL_ROLLED for (u32 d = 0; d < command.destination_count && 4 * i < left * kGrowth; d++) {
          store_pack(command.destinations[d] + at * kGrowth + 4 * i, left * kGrowth - 4 * i, pack);
        }
      }
    } else {
      OXCCL_UNROLL for (u32 i = 0; i < kLanes; i += 4) {
        if (4 * i >= left * kGrowth) continue;
        Pack pack = load_pack(command.sources[0] + at * kGrowth + 4 * i, left * kGrowth - 4 * i);
        F32::widen(pack.low, lanes + i), F32::widen(pack.high, lanes + i + 2);
      }
      OXCCL_UNROLL for (u32 i = 0; i < kLanes; i++) lanes[i] /= divisor;
      store_unit(command.destinations[0] + at, left, Format::narrow(lanes));
    }
  }
}

OXCCL_INLINE void obey() {
  prepare_work();
  __syncthreads();
  if (command.kind == kRelayCopy || command.kind == kRelayReduce) return work.run(arithmetic);
  with_format(command.data_type, [](auto format) {
    using Format = decltype(format);
    if constexpr (Format::kIsFloat && Format::kLanes >= 4) convert<Format>();
  });
}

// False if the communicator fails before the job ends.
OXCCL_INLINE bool serve(const RelayArgs& args) {
  __shared__ u64 next;
  if (__syncthreads_or(has_failed(args.team))) return false;
  if (args.job == 0) return true;
  if (blockIdx.x == 0 && threadIdx.x == 0) store_release(args.page + kRelayRequest, args.job);
  u64 ring = args.page + kRelayRings + blockIdx.x * kRelayRingBytes;
  for (u64 done = threadIdx.x == 0 ? load_relaxed(ring + kRelayDone) : 0;;) {
    if (threadIdx.x == 0) next = ring + kRelayCommands + done % kRelayRingLength * kRelayCommandBytes;
    if (__syncthreads_or(threadIdx.x == 0 && !await_command(args.team, next, done + 1))) return false;
    for (u32 i = threadIdx.x; i < sizeof(RelayCommand) / 8; i += kThreads) {
      reinterpret_cast<u64*>(&command)[i] = load_relaxed(next + 8 * i);
    }
    __syncthreads();
    bool is_last = command.kind == kRelayFinish;
    if (!is_last) obey();
    __syncthreads();
    if (threadIdx.x == 0) store_release(ring + kRelayDone, ++done);
    if (is_last) return true;
  }
}

OXCCL_KERNEL(oxccl_relay, RelayArgs) {
  await_previous_kernel();
  if (!serve(args)) {
    announce_failure(args.team);
    for (u32 i = 0; i < args.outputs; i++) {
      u64 share = (args.output_bytes[i] + gridDim.x - 1) / gridDim.x,
          start = least(blockIdx.x * share, args.output_bytes[i]);
      poison(args.output[i] + start, least(share, args.output_bytes[i] - start));
    }
  }
  count_finished_block(args.team);
}
