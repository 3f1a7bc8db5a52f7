// Times oxccl's collectives on host memory beside an MPI's, in the same processes, and compares their results. Batches
// of the two alternate, since the distance between a virtual machine's cores changes within seconds.
//
//   mpicc -O2 -I PREFIX/include beside_mpi.c -L PREFIX/lib -Wl,-rpath,PREFIX/lib -lnccl -lm -o beside_mpi
//   OXCCL_DEVICE=cpu mpirun -n 2 ./beside_mpi [plain|windows|hosts]
//
// With `hosts` each rank pretends to have a host of its own; tell the MPI to use TCP too. A time is the median, over
// batches, of the slowest rank's microseconds for one call on f32.
#include <math.h>
#include <mpi.h>
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kAllReduce, kAllGather, kReduceScatter, kAllToAll, kBroadcast, kSendRecv, kCalls };
enum { kSizes = 6, kBatches = 7, kMostBytes = 128 << 20 };
static const char* const kNames[kCalls] = {"allreduce", "allgather", "reduce-scatter",
                                           "alltoall",  "broadcast", "send/recv"};
static const int kBytes[kSizes] = {32, 1 << 10, 64 << 10, 1 << 20, 16 << 20, kMostBytes};

static int rank, ranks;
static ncclComm_t comm;

static void require(int holds, const char* what) {
  if (holds) return;
  fprintf(stderr, "rank %d: %s: %s\n", rank, what, ncclGetLastError(NULL));
  MPI_Abort(MPI_COMM_WORLD, 1);
}
#define CHECK(call) require((call) == ncclSuccess, #call)

// `count` is the elements in the larger buffer. A broadcast is in place, in the output.
typedef void Library(int call, float* in, float* out, int count);

static void on_oxccl(int call, float* in, float* out, int count) {
  if (call == kAllReduce) CHECK(ncclAllReduce(in, out, count, ncclFloat, ncclSum, comm, NULL));
  if (call == kAllGather) CHECK(ncclAllGather(in, out, count / ranks, ncclFloat, comm, NULL));
  if (call == kReduceScatter) CHECK(ncclReduceScatter(in, out, count / ranks, ncclFloat, ncclSum, comm, NULL));
  if (call == kAllToAll) CHECK(ncclAlltoAll(in, out, count / ranks, ncclFloat, comm, NULL));
  if (call == kBroadcast) CHECK(ncclBcast(out, count, ncclFloat, 0, comm, NULL));
  if (call != kSendRecv) return;
  CHECK(ncclGroupStart());
  CHECK(ncclSend(in, count, ncclFloat, (rank + 1) % ranks, comm, NULL));
  CHECK(ncclRecv(out, count, ncclFloat, (rank + ranks - 1) % ranks, comm, NULL));
  CHECK(ncclGroupEnd());
}

static void on_mpi(int call, float* in, float* out, int count) {
  const int part = count / ranks, next = (rank + 1) % ranks, last = (rank + ranks - 1) % ranks;
  if (call == kAllReduce) MPI_Allreduce(in, out, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  if (call == kAllGather) MPI_Allgather(in, part, MPI_FLOAT, out, part, MPI_FLOAT, MPI_COMM_WORLD);
  if (call == kReduceScatter) MPI_Reduce_scatter_block(in, out, part, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  if (call == kAllToAll) MPI_Alltoall(in, part, MPI_FLOAT, out, part, MPI_FLOAT, MPI_COMM_WORLD);
  if (call == kBroadcast) MPI_Bcast(out, count, MPI_FLOAT, 0, MPI_COMM_WORLD);
  if (call == kSendRecv)
    MPI_Sendrecv(in, count, MPI_FLOAT, next, 0, out, count, MPI_FLOAT, last, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static double microseconds(Library* library, int call, float* in, float* out, int count, int repeats) {
  MPI_Barrier(MPI_COMM_WORLD);
  const double start = MPI_Wtime();
  for (int repeat = 0; repeat < repeats; repeat++) library(call, in, out, count);
  double each = 1e6 * (MPI_Wtime() - start) / repeats;
  MPI_Allreduce(MPI_IN_PLACE, &each, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return each;
}

static int in_order(const void* a, const void* b) { return (*(double*)a > *(double*)b) - (*(double*)a < *(double*)b); }

// MPI's time over oxccl's. Each library has an input and an output in `buffers`.
static double speed_up(int call, float* buffers[2][2], int count) {
  Library* const libraries[2] = {on_oxccl, on_mpi};
  double times[2][kBatches];
  int repeats[2];
  for (int side = 0; side < 2; side++) {
    float *in = buffers[side][0], *out = buffers[side][1];
    // Sums of small whole numbers are the same in any order.
    for (int i = 0; i < count; i++) in[i] = (i + 7 * rank + call) % 251, out[i] = -in[i];
    libraries[side](call, in, out, count);
    repeats[side] = 1 + 10000 / (0.5 + microseconds(libraries[side], call, in, out, count, 2));
  }
  for (int batch = 0; batch < 2 * kBatches; batch++) {
    const int side = batch % 2;
    times[side][batch / 2] =
        microseconds(libraries[side], call, buffers[side][0], buffers[side][1], count, repeats[side]);
  }
  require(memcmp(buffers[0][1], buffers[1][1], count * sizeof(float)) == 0, "the results differ");
  for (int side = 0; side < 2; side++) qsort(times[side], kBatches, sizeof(double), in_order);
  return times[1][kBatches / 2] / times[0][kBatches / 2];
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank), MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  const char* mode = argc > 1 ? argv[1] : "plain";
  const int has_windows = !strcmp(mode, "windows"), has_hosts = !strcmp(mode, "hosts");
  require(has_windows || has_hosts || !strcmp(mode, "plain"), "the argument must be plain, windows or hosts");
  char host[32];
  snprintf(host, sizeof host, "host-%d", rank);
  if (has_hosts) setenv("NCCL_HOSTID", host, 1);
  ncclUniqueId id;
  if (rank == 0) CHECK(ncclGetUniqueId(&id));
  MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
  CHECK(ncclCommInitRank(&comm, ranks, id, rank));

  float* buffers[2][2];
  for (int i = 0; i < 4; i++) {
    float** buffer = &buffers[i / 2][i % 2];
    ncclWindow_t window;
    if (has_windows && i < 2) {
      CHECK(ncclMemAlloc((void**)buffer, kMostBytes));
      CHECK(ncclCommWindowRegister(comm, *buffer, kMostBytes, &window, NCCL_WIN_COLL_SYMMETRIC));
    } else {
      require((*buffer = aligned_alloc(4096, kMostBytes)) != NULL, "no memory");
    }
  }

  const int sizes = kSizes - has_hosts;
  double all = 0, worst = INFINITY;
  if (rank == 0) printf("The speed-up at 32 B, 1 KiB, 64 KiB, 1 MiB, 16 MiB and, on one host, 128 MiB\n");
  for (int call = 0; call < kCalls; call++) {
    double logs = 0;
    if (rank == 0) printf("%-15s", kNames[call]);
    for (int size = 0; size < sizes; size++) {
      const double ratio = speed_up(call, buffers, kBytes[size] / sizeof(float));
      logs += log(ratio) / sizes, worst = fmin(worst, ratio);
      if (rank == 0) printf(" %6.2f", ratio);
    }
    all += logs / kCalls;
    if (rank == 0) printf("   geometric mean %.2f\n", exp(logs));
  }
  if (rank == 0) printf("Geometric mean %.2f, worst %.2f\n", exp(all), worst);
  CHECK(ncclCommDestroy(comm));
  return MPI_Finalize();
}
