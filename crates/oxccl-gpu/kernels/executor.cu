// The executor: one launch for all of a group's collectives, sends and receives, on one host or many.
// Each block runs its tasks in order, and a task is a program looped over chunks. A schedule is one phase, whose moves
// lag behind one another by whole chunks.
constexpr bool kMayTransfer = true, kMaySpanHosts = true;
#include "helpers.h"

using namespace oxccl;

// One block's run through one task. Every method is for the whole block, and gives false if that has failed.
class TaskRun {
  const TaskArgs& task_;
  const BucketArgs& bucket_;
  Channel channel_;
  bool has_headers_ = false, is_zero_copy_ = false, knows_outcome_ = false, has_sent_last_ = false;

 public:
  explicit OXCCL_INLINE TaskRun(const TaskArgs& task)
      : task_(task), bucket_(*group_at<BucketArgs>(task.bucket)), channel_(group_comm, group().fingerprint) {}

  // A helper only passes through, on its way to the moves.
  OXCCL_INLINE bool run(bool is_first, bool is_last) {
    if (!is_helper() && !open(is_first)) return false;
    u32 number = 0;
    do {
      if (!run_chunk(number++, is_last)) return false;
      if (is_helper()) return true;
    } while (number <= bucket_.lag || begin_of(number - bucket_.lag) < task_.end);
    if (!receive_headers()) return false;
    // A peer that gave up after its signal may have poisoned a buffer while it was being read.
    if (is_zero_copy_ && __syncthreads_or(threadIdx.x == 0 && has_failed(group_comm))) return false;
    channel_.close();
    return true;
  }

  // After `run` has failed.
  OXCCL_INLINE void withdraw_buffers() const {
    if (bucket_.can_share) channel_.withdraw_buffers(is_zero_copy_ || !knows_outcome_, has_sent_last_);
  }

 private:
  OXCCL_INLINE bool open(bool is_first) {
    bool ok = channel_.open();
    if (index_from_last() < group_comm.ranks * kHeaderFields) {
      offer_buffers(group_comm, {bucket_.can_share != 0, bucket_.views[0], bucket_.offsets[0], bucket_.views[1],
                                 bucket_.offsets[1]});
      channel_.send_headers<kHeaderFields>(ok, scale_of(bucket_));
    }
    if (is_first && spans_hosts() && blockIdx.x == 0 && threadIdx.x == 0)
      announce_start(group_comm, group().fingerprint, call_number(group_comm, channel_.number()));
    // This is the thread that has opened the port channel.
    if (spans_hosts() && threadIdx.x == kWave) {
      if (task_.lead_root && blockIdx.x == 0) port_channel.call = call_number(group_comm, channel_.number());
      port_channel.open_round(task_);
    }
    if (__syncthreads_or(!ok)) return false;
    // Once the headers have come, no later wait for them has to serve transfers.
    if (!serve_until_come(channel_, kArrival)) return false;
    // A rank that needs staging knows the outcome already, and sends its first chunk before it reads the headers.
    if (bucket_.can_share) {
      if (!receive_headers()) return false;
      fence_acquire();
      is_zero_copy_ =
          !__syncthreads_or(threadIdx.x < group_comm.ranks && headers[threadIdx.x][kInputAddress] == kNeedsStaging);
      knows_outcome_ = true;
    }
    return true;
  }

  static OXCCL_INLINE bool spans_hosts() { return group().port.net != 0; }

  OXCCL_INLINE u64 begin_of(u32 chunk_number) const {
    return task_.begin + u64(chunk_number) * bucket_.chunk_pieces * task_.piece_bytes[is_zero_copy_];
  }

  OXCCL_INLINE bool receive_headers() {
    if (has_headers_) return true;
    has_headers_ = true;
    return !__syncthreads_or(!channel_.receive_headers<kHeaderFields>());
  }

  OXCCL_INLINE bool run_chunk(u32 number, bool is_last) {
    u32 variant = is_zero_copy_ + 2 * (task_.lead_root && port_channel.runs_ahead()), exchanges = 0;
    const PhaseArgs* phase = group_at<PhaseArgs>(bucket_.phases[variant]);
    for (const PhaseArgs* end = phase + bucket_.phase_counts[variant]; phase < end || is_helper();
         exchanges += phase++->exchanges != 0) {
      if (!is_helper()) {
        if (threadIdx.x == kThreads - 1) place_chunk(number, exchanges);
        if (!await_signals(*phase)) return false;
        // Every counterpart is resident by now, so a kernel that starts early cannot keep one out.
        bool waits_no_more = is_last && phase + 1 == end && !phase->exchanges && chunk.end == task_.end && !backlog;
        if (waits_no_more && has_headers_ && !group_comm.is_eager) admit_next_kernel();
        if (phase->move_count && phase->wait_count && variant < 2 && threadIdx.x == kThreads - 1)
          port_channel.refresh();
      }
      if ((phase->move_count || is_helper()) && __syncthreads_or(!run_shares(phase))) return false;
      if (is_helper()) return true;
      if (phase->put_count && !post_puts(*phase)) return false;
      if (phase->exchanges && !exchange(phase->exchanges == kClosingExchange)) return false;
    }
    if (spans_hosts()) {
      if (threadIdx.x == 0 && chunk.end < task_.end) port_channel.open_round(task_);
      __syncthreads();
    }
    return true;
  }

  OXCCL_INLINE void place_chunk(u32 number, u32 exchanges) const {
    const KernelComm& comm = group_comm;
    u32 piece = task_.piece_bytes[is_zero_copy_];
    u64 inbox = channel_.staging_area(comm.rank, true), outbox = channel_.staging_area(comm.rank, false);
    if (comm.wide_channels) inbox = channel_.wide_area(true), outbox = channel_.wide_area(false);
    if (task_.uses_ll) {
      u32 exchange_bytes = 2 * bucket_.staging_pieces * piece;
      outbox = channel_.ll_area(comm.rank) + comm.headers_bytes + exchanges * exchange_bytes;
      inbox = outbox - exchange_bytes;
    }
    u64 begin = begin_of(number), end = least(task_.end, begin + u64(bucket_.chunk_pieces) * piece);
    u64 net = group().port.net + port_channel.data;
    chunk = {&bucket_,
             begin,
             end,
             number,
             inbox,
             net,
             outbox - heap_of(comm, comm.rank),
             piece,
             task_.uses_ll ? channel_.flag() : 0,
             0,
             kWaves};
  }

  // Looks at this thread's waits from `index` on, and leaves that at the first whose signal has not come.
  static OXCCL_INLINE bool have_come(const PhaseArgs& phase, u32& index, Spin& spin, bool& ok) {
    for (; index < phase.wait_count; index += kThreads) {
      const WaitStep& wait = group_at<WaitStep>(phase.waits)[index];
      if (load_acquire(group().port.net + port_channel.signals + 8 * wait.signal) == port_channel.value) continue;
      // The host knows the call's number.
      ok = spin.again_for_remote(group_comm, group().fingerprint, wait.peer, 1);
      return false;
    }
    return true;
  }

  OXCCL_INLINE bool await_signals(const PhaseArgs& phase) {
    bool ok = true;
    if (phase.wait_count) {
      u32 index = threadIdx.x;
      // The host's own ranks are compared first, since one that differs could hold up the others for ever.
      if (!receive_headers() || !serve_until([&](Spin& spin, bool& ok) { return have_come(phase, index, spin, ok); }))
        return false;
      for (Spin spin = {}; ok && !have_come(phase, index, spin, ok);) {
      }
    }
    return !__syncthreads_or(!ok);
  }

  OXCCL_INLINE bool post_puts(const PhaseArgs& phase) {
    if (!receive_headers()) return false;
    // Other hosts must not be sent what a peer has poisoned.
    bool ok = !(is_zero_copy_ && threadIdx.x < phase.put_count && has_failed(group_comm));
    u64 data = port_channel.data, piece = chunk.piece_bytes;
    OXCCL_ROLLED for (u32 index = threadIdx.x; ok && index < phase.put_count; index += kThreads) {
      const PutStep& put = group_at<PutStep>(phase.puts)[index];
      ok = port_channel.post(
          index, {data + put.from * piece, data + put.to * piece, put.pieces * piece,
                  port_channel.signals + 8 * (put.signal - 1), port_channel.value, put.peer, put.signal != 0});
    }
    if (__syncthreads_or(!ok)) return false;
    if (threadIdx.x == 0) port_channel.tickets += phase.put_count;
    return true;
  }

  // Packets need no signal, except to say that other hosts have been heard from.
  OXCCL_INLINE bool exchange(bool is_closing) {
    if (task_.uses_ll && !(is_closing && spans_hosts())) return receive_headers();
    has_sent_last_ = is_closing && chunk.end == task_.end;
    task_.uses_ll ? channel_.signal_unordered() : channel_.signal();
    return receive_headers() && serve_until_come(channel_, kData) && !__syncthreads_or(!channel_.await_signals());
  }
};

OXCCL_COLD void poison_task(const TaskArgs& task) {
  const BucketArgs& bucket = *group_at<BucketArgs>(task.bucket);
  const CallArgs* call = group_at<CallArgs>(bucket.calls);
  for (const CallArgs* end = call + bucket.call_count; call < end; call++) {
    u64 bytes = bytes_of(call->call);
    u64 from = task.begin > call->start ? task.begin - call->start : 0;
    u64 to = task.end > call->start ? least(task.end - call->start, bytes) : 0;
    for (u32 segment = 0; from < to && segment < bucket.output_segments; segment++) {
      poison(call->output + segment * bytes + from, to - from, data_type_of(call->call));
    }
  }
}

OXCCL_INLINE bool run_tasks() {
  const u32* starts = group_at<u32>(group().task_starts) + (is_helper() ? 0 : blockIdx.x);
  const TaskArgs* tasks = group_at<TaskArgs>(group().tasks);
  for (u32 index = starts[0]; index < starts[1]; index++) {
    bool is_last = index + 1 == starts[1];
    TaskRun task(tasks[index]);
    bool ok = task.run(index == starts[0], is_last);
    if (is_helper()) return ok;
    if (!ok) {
      task.withdraw_buffers();
      announce_failure(group_comm);
      for (; index < starts[1]; index++) poison_task(tasks[index]);
      return false;
    }
    count_calls(is_last);
    if (!is_last) __syncthreads();
  }
  return true;
}

OXCCL_KERNEL(oxccl_group, GroupArgs) {
  open_group(args);
  start_group(args.comm);
  bool ok = !(has_collectives() || is_helper()) || run_tasks();
  leave_helpers();
  finish_group(args, ok);
}
