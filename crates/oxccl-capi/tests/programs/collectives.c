// That each entry point hands its arguments on. The engines' own tests cover types and sizes.
#include "harness.h"

enum { kCount = 5, kRanks = 3, kRoot = 1, kAll = kCount * kRanks };

// Rank r's input holds 100 r, 100 r + 1 and so on.
static float input_of(int rank, int i) { return 100 * rank + i; }
static float sum_of(int i) { return 300 + kRanks * i; }

// Makes a call in its plain form and then with a config, and checks `count` elements i of the output each time.
#define BOTH_FORMS(name, count, expected, ...)                                          \
  for (int form = 0; form < 2; form++) {                                                \
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;                              \
    memset(out, 0, kAll * sizeof *out);                                                 \
    OK(form ? name##Config(in, out, kCount, ncclFloat, ##__VA_ARGS__, comm, 0, &config) \
            : name(in, out, kCount, ncclFloat, ##__VA_ARGS__, comm, 0));                \
    OK(finished(comm));                                                                 \
    for (int i = 0; i < kAll; i++) CHECK(out[i] == (i < (count) ? (expected) : 0));     \
  }

RANK_CASE(every_collective, kRanks) {
  ncclComm_t comm = self->comm;
  int rank = self->rank, is_root = rank == kRoot;
  float *in = floats(kAll, input_of(rank, 0)), *out = floats(kAll, 0);
  BOTH_FORMS(ncclAllReduce, kCount, sum_of(i), ncclSum);
  BOTH_FORMS(ncclAllReduce, kCount, input_of(0, i), ncclMin);
  BOTH_FORMS(ncclAllReduce, kCount, input_of(1, i), ncclAvg);
  BOTH_FORMS(ncclAllReduce, kCount, i * input_of(1, i) * input_of(2, i), ncclProd);
  BOTH_FORMS(ncclReduce, is_root * kCount, input_of(2, i), ncclMax, kRoot);
  BOTH_FORMS(ncclReduceScatter, kCount, sum_of(rank * kCount + i), ncclSum);
  BOTH_FORMS(ncclBroadcast, kCount, input_of(kRoot, i), kRoot);
  BOTH_FORMS(ncclAllGather, kAll, input_of(i / kCount, i % kCount));
  BOTH_FORMS(ncclGather, is_root * kAll, input_of(i / kCount, i % kCount), kRoot);
  BOTH_FORMS(ncclScatter, kCount, input_of(kRoot, rank * kCount + i), kRoot);
  BOTH_FORMS(ncclAlltoAll, kAll, input_of(i / kCount, rank * kCount + i % kCount));

  OK(pncclAllToAll(in, out, 1, ncclFloat, comm, 0));
  OK(ncclBcast(in, kCount, ncclFloat, kRoot, comm, 0));
  OK(ncclAllReduce(NULL, NULL, 0, ncclFloat, ncclSum, comm, 0));
  OK(oxcclBarrier(comm, 0));
  OK(finished(comm));
  for (int peer = 0; peer < kRanks; peer++) CHECK(out[peer] == input_of(peer, rank));
  CHECK(in[kCount - 1] == input_of(kRoot, kCount - 1) && in[kCount] == input_of(rank, kCount));
}

RANK_CASE(all_to_all_with_counts, kRanks) {
  float *in = floats(kAll, input_of(self->rank, 0)), *out = floats(kAll, -kAll);
  size_t send_counts[kRanks], send_offsets[kRanks], counts[kRanks], offsets[kRanks];
  for (int peer = 0; peer < kRanks; peer++) {
    send_counts[peer] = peer, send_offsets[peer] = 2 * peer;
    counts[peer] = self->rank, offsets[peer] = kCount * peer;
  }
  OK(ncclAlltoAllv(in, send_counts, send_offsets, out, counts, offsets, ncclFloat, self->comm, 0));
  OK(ncclGroupStart());
  OK(ncclAllToAllv(in, send_counts, send_offsets, out + 2, counts, offsets, ncclFloat, self->comm, 0));
  OK(ncclGroupEnd());
  OK(finished(self->comm));
  for (int i = 0; i < kAll; i++) {
    bool is_written = i % kCount < 4 && i % kCount % 2 < self->rank;
    CHECK(out[i] == (is_written ? input_of(i / kCount, 2 * self->rank + i % kCount % 2) : i - kAll));
  }
}

RANK_CASE(sends_and_receives, 2) {
  int peer = 1 - self->rank;
  float *in = floats(kCount, input_of(self->rank, 0)), *out = floats(2 * kCount, 0);
  OK(ncclGroupStart());
  OK(ncclRecv(out, kCount, ncclFloat, peer, self->comm, 0));
  OK(ncclSend(in, kCount, ncclFloat, peer, self->comm, 0));
  OK(ncclGroupEnd());
  OK(self->rank ? ncclRecv(out + kCount, 1, ncclFloat, 0, self->comm, 0)
                : ncclSend(in + 2, 1, ncclFloat, 1, self->comm, 0));
  OK(finished(self->comm));
  for (int i = 0; i < kCount; i++) CHECK(out[i] == input_of(peer, i));
  CHECK(out[kCount] == (self->rank ? input_of(0, 2) : kCount));
}

RANK_CASE(pre_multiplied_sums, 2) {
  float *ones = floats(1, 1), *out = floats(2, 0), *on_device = floats(1, 0), on_host = self->rank + 2;
  ncclRedOp_t by_value, by_address;
  OK(ncclRedOpCreatePreMulSum(&by_value, &on_host, ncclFloat, ncclScalarHostImmediate, self->comm));
  OK(ncclRedOpCreatePreMulSum(&by_address, on_device, ncclFloat, ncclScalarDevice, self->comm));
  CHECK(by_value >= ncclNumOps && by_value != by_address);
  on_host = 0;
  *on_device = 10 * (self->rank + 1);
  OK(ncclGroupStart());
  OK(ncclAllReduce(ones, out, 1, ncclFloat, by_value, self->comm, 0));
  OK(ncclAllReduce(ones, out + 1, 1, ncclFloat, by_address, self->comm, 0));
  OK(ncclRedOpDestroy(by_value, self->comm));
  OK(ncclGroupEnd());
  OK(finished(self->comm));
  CHECK(out[0] == 5 && out[1] == 30);
}

RANK_CASE(windows_and_registered_buffers, 2) {
  enum { kLarge = 1 << 16 };
  float *in = floats(kLarge, self->rank), *out = floats(kLarge, 0);
  ncclWindow_t windows[2];
  void *handle, *pointer;
  OK(ncclCommWindowRegister(self->comm, in, kLarge * sizeof *in, &windows[0], NCCL_WIN_COLL_SYMMETRIC));
  OK(ncclCommWindowRegister(self->comm, out, kLarge * sizeof *in, &windows[1], NCCL_WIN_DEFAULT));
  OK(ncclCommRegister(self->comm, in, sizeof *in, &handle));
  OK(ncclAllReduce(in, out, kLarge, ncclFloat, ncclSum, self->comm, 0));
  OK(finished(self->comm));
  for (int i = 0; i < kLarge; i++) CHECK(out[i] == 2 * i + 1);
  CHECK(ncclWinGetUserPtr(self->comm, windows[1], &pointer) == ncclSuccess && pointer == out);
  OK(ncclCommDeregister(self->comm, handle));
  for (int i = 0; i < 2; i++) OK(ncclCommWindowDeregister(self->comm, windows[i]));
  OK(ncclMemFree(in));
  OK(ncclMemFree(out));
}

RANK_CASE(puts_and_signals, 2) {
  int peer = 1 - self->rank;
  float *in = floats(kCount, input_of(self->rank, 1)), *out = floats(kAll, 0);
  ncclWindow_t window;
  ncclWaitSignalDesc_t expected = {.opCnt = 2, .peer = peer};
  OK(ncclCommWindowRegister(self->comm, out, kAll * sizeof *out, &window, NCCL_WIN_COLL_SYMMETRIC));
  FAILS(ncclSignal(peer, -1, 0, 0, self->comm, 0), ncclInvalidArgument, "sigIdx is -1");
  FAILS(ncclSignal(peer, 0, 1, 0, self->comm, 0), ncclInvalidArgument, "ctx is 1");
  FAILS(ncclPutSignal(in, 2, ncclFloat, peer, window, 4 * (kAll - 1), 0, 0, 0, self->comm, 0), ncclInvalidArgument,
        "overrun");
  // A list that is refused halfway must not wait for its first half.
  ncclWaitSignalDesc_t half_bad[2] = {expected, {.opCnt = -1}};
  FAILS(ncclWaitSignal(2, half_bad, self->comm, 0), ncclInvalidArgument, "opCnt is -1");
  OK(ncclSignal(peer, 0, 0, 0, self->comm, 0));
  OK(ncclGroupStart());
  OK(ncclWaitSignal(1, &expected, self->comm, 0));
  OK(ncclPutSignal(in, 2, ncclFloat, peer, window, sizeof *out, 0, 0, 0, self->comm, 0));
  OK(ncclGroupEnd());
  OK(finished(self->comm));
  for (int i = 0; i < 4; i++) CHECK(out[i] == (i == 1 || i == 2 ? input_of(peer, i) : i));
}

// Each token's new residual is one power of two throughout, so that its norm is exactly the weight.
RANK_CASE(fused_norm, 2) {
  float *in = floats(4, 1), *residual = floats(4, 0), *weight = floats(2, 5), *out = floats(4, 0), *sums = floats(4, 0);
  for (int i = 0; i < 4; i++) residual[i] = (i < 2 ? 16 : -4) - 2 * in[i];
  FAILS(oxcclAllReduceRmsNorm(in, residual, weight, out, sums, 2, 2, 0, ncclInt, self->comm, 0), ncclInvalidArgument,
        "f32, f16 or bf16");
  OK(oxcclAllReduceRmsNorm(in, residual, weight, out, sums, 2, 2, 0, ncclFloat, self->comm, 0));
  OK(ncclGroupStart());
  OK(oxcclAllReduceRmsNorm(in, residual, weight, in, residual, 1, 2, 768, ncclFloat, self->comm, 0));
  OK(ncclGroupEnd());
  OK(finished(self->comm));
  for (int i = 0; i < 4; i++) CHECK(sums[i] == (i < 2 ? 16 : -4) && out[i] == (i < 2 ? 1 : -1) * weight[i % 2]);
  CHECK(in[0] == 2.5 && in[1] == 3 && in[2] == 3 && residual[1] == 16);
}

RANK_CASE(all_reduce_with_bias, 2) {
  float *in = floats(5, 1), *bias = floats(5, 100 * self->rank), *out = floats(5, 0);
  OK(ncclAllReduceWithBias(in, out, 5, ncclFloat, ncclSum, self->comm, 0, bias));
  OK(finished(self->comm));
  for (int i = 0; i < 5; i++) CHECK(out[i] == 2 * in[i] + bias[i]);
}

// bf16's 1, 3 and 5.
enum { kOne = 0x3f80, kThree = 0x4040, kFive = 0x40a0 };

static uint16_t* rows_of(size_t rows, uint16_t value) {
  uint16_t* data = (uint16_t*)floats(64 * rows, 0);
  for (size_t i = 0; i < 128 * rows; i++) data[i] = value;
  return data;
}

RANK_CASE(fused_norm_to_fp8, 2) {
  uint16_t *data = rows_of(1, kOne), *residual = rows_of(1, kOne), *weight = rows_of(1, kFive);
  float* scale = floats(1, 0);
  uint8_t* fp8 = (uint8_t*)floats(32, 0);
  OK(oxcclAllReduceRmsNormFp8(data, residual, weight, data, residual, fp8, scale, 0, 1, 128, 0, ncclBfloat16,
                              self->comm, 0));
  OK(finished(self->comm));
  CHECK(residual[127] == kThree && data[127] == kFive && fp8[127] == 0x7e && *scale == 5.0f / 448);
}

// Each rank has one expert and one token, which goes to the other rank.
RANK_CASE(dispatch_and_combine, 2) {
  ncclComm_t comm = self->comm;
  oxcclExpertBuffer_t buffer;
  size_t length;
  FAILS(oxcclExpertBufferCreate(2, 2, 100, 4, ncclBfloat16, comm, &buffer), ncclInvalidArgument, "hidden is 100");
  OK(oxcclExpertBufferCreate(2, 2, 128, 4, ncclBfloat16, comm, &buffer));
  OK(oxcclExpertRouteLength(oxcclFlat, buffer, comm, &length));
  int64_t* ids = (int64_t*)floats(4, 0);
  ids[0] = -1, ids[1] = 1 - self->rank;
  uint16_t *token = rows_of(1, self->rank ? kThree : kOne), *rows = rows_of(1, 0), *sums = rows_of(1, 0);
  oxcclDispatch_t call = {.layout = oxcclFlat,
                          .tokens = 1,
                          .room = 1,
                          .input = token,
                          .ids = ids,
                          .weights = floats(2, 4),
                          .output = rows,
                          .outputIds = (int64_t*)floats(4, 0),
                          .outputWeights = floats(2, 0),
                          .sources = (int32_t*)floats(1, 0),
                          .counts = (int32_t*)floats(2, 0),
                          .route = (int32_t*)floats(length, 0)};
  FAILS(oxcclDispatch(&call, 4, buffer, comm, 0), ncclInvalidArgument, "flags is 0x4");
  OK(oxcclDispatch(&call, OXCCL_SEND_ONLY, buffer, comm, 0));
  OK(oxcclExpertReceive(buffer, comm, 0));
  OK(oxcclCombine(&call, rows, NULL, sums, 0, buffer, comm, 0));
  OK(finished(comm));
  CHECK(rows[127] == (self->rank ? kOne : kThree) && sums[127] == token[0] && *call.sources == 4 * ids[1]);
  CHECK(call.counts[ids[1]] == 1 && call.outputIds[0] == -1 && call.outputIds[1] == 0 && call.outputWeights[1] == 5);
  OK(ncclGroupStart());
  FAILS(oxcclDispatch(&call, 0, buffer, comm, 0), ncclInvalidUsage, "cannot join a group");
  FAILS(ncclGroupEnd(), ncclInvalidUsage, "cannot join a group");
  // The other rank's ends with its communicator.
  if (self->rank == 0) return;
  OK(oxcclExpertBufferDestroy(buffer, comm));
  FAILS(oxcclExpertReceive(buffer, comm, 0), ncclInvalidArgument, "is not an expert buffer");
}

// Only the copy engines need the ranks' buffers at one offset.
RANK_CASE(the_config_picks_the_copy_engines, 2) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.CTAPolicy = NCCL_CTA_POLICY_ZERO;
  ncclComm_t comm;
  ncclWindow_t window;
  float *in = floats(1, 7 + self->rank), *out = floats(3, 0);
  OK(ncclCommSplit(self->comm, 0, 0, &comm, &config));
  OK(ncclCommWindowRegister(comm, out, 3 * sizeof *out, &window, NCCL_WIN_COLL_SYMMETRIC));
  OK(ncclAllGather(in, out, 1, ncclFloat, comm, 0));
  OK(finished(comm));
  CHECK(out[0] == 7 && out[1] == 8);
  OK(oxcclBarrier(self->comm, 0));
  OK(finished(self->comm));
  OK(ncclAllGather(in, out + self->rank, 1, ncclFloat, comm, 0));
  CHECK(finished(comm) == (on_gpu() ? ncclInvalidUsage : ncclSuccess));
  OK(ncclCommAbort(comm));
}
