/* What oxccl adds to NCCL's interface. */
#ifndef OXCCL_H_
#define OXCCL_H_

#include "nccl.h"

#ifdef __cplusplus
extern "C" {
#endif

/* oxccl's own version, as 10000 * major + 100 * minor + patch. Finding this symbol proves which library is loaded. */
ncclResult_t oxcclGetVersion(int* version);

/* A collective without data: no rank, or on a GPU no rank's stream, passes it until all have reached it. */
ncclResult_t oxcclBarrier(ncclComm_t comm, cudaStream_t stream);

/* Sums all ranks' inputs, adds residual to give newResidual, and writes the RMSNorm of that, times weight, to output.
 * weight has hidden elements, at most 32768, and the other buffers have tokens rows of as many. The type is
 * ncclFloat32, ncclFloat16 or ncclBfloat16. Either output may be exactly input or residual. */
ncclResult_t oxcclAllReduceRmsNorm(const void* input, const void* residual, const void* weight, void* output,
                                   void* newResidual, size_t tokens, size_t hidden, float epsilon,
                                   ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream);

/* The same for ncclFloat16 or ncclBfloat16 and a hidden size that is a multiple of 128. The output also goes to fp8, as
 * e4m3 with a scale for each 128 channels. The scales have a row for each token if columnLength is 0, and are otherwise
 * column-major with that many in a column. On a GPU, all buffers but the scales are aligned to 16 bytes. */
ncclResult_t oxcclAllReduceRmsNormFp8(const void* input, const void* residual, const void* weight, void* output,
                                      void* newResidual, void* fp8, float* scales, size_t columnLength, size_t tokens,
                                      size_t hidden, float epsilon, ncclDataType_t datatype, ncclComm_t comm,
                                      cudaStream_t stream);

/* Mixture of experts: docs/reference/experts.md explains these calls. None of them can join a group. */

typedef struct oxcclExpertBuffer* oxcclExpertBuffer_t;

/* The output has a matrix for each of the rank's experts, one for each sender, or one in all. */
typedef enum { oxcclExpertMajor = 0, oxcclRankMajor = 1, oxcclFlat = 2 } oxcclExpertLayout_t;

/* Tokens travel as they are, as FP8 that the dispatch makes, or as the caller's FP8. */
typedef enum {
  oxcclTokensPlain = 0,
  oxcclTokensQuantize = 1,
  oxcclTokensQuantizeToPowersOfTwo = 2,
  oxcclTokensFp8 = 3
} oxcclTokenFormat_t;

/* Only the half of the call that waits for no peer; oxcclExpertReceive must be the buffer's next call, and may
 * still read the call's arrays. */
#define OXCCL_SEND_ONLY 1
/* Each matrix of a dispatch's output scales is column-major. */
#define OXCCL_SCALES_BY_COLUMN 2

typedef struct {
  oxcclExpertLayout_t layout;
  oxcclTokenFormat_t format;
  size_t tokens;
  size_t room;          /* the rows in each matrix of the output */
  const void* input;    /* [tokens, hidden] */
  const float* scales;  /* [tokens, hidden / 128], for oxcclTokensFp8 */
  const int64_t* ids;   /* [tokens, topK], with -1 for none */
  const float* weights; /* [tokens, topK], for outputWeights */
  void* output;         /* [matrices, room, hidden] */
  float* outputScales;  /* [matrices, room, hidden / 128], unless the format is plain */
  int64_t* outputIds;   /* null or [matrices, room, topK], and not for oxcclExpertMajor: ids on this rank, or -1 */
  float* outputWeights; /* likewise: their weights, or 0 */
  int32_t* sources;     /* null or [matrices, room]: each row's sender * maxTokens + its token */
  int32_t* counts;      /* the rows of each of the rank's experts for oxcclExpertMajor, and else those from each rank */
  int32_t* route;       /* oxcclExpertRouteLength elements, which the combine reads */
} oxcclDispatch_t;

/* With all ranks, which give the same. The type is ncclBfloat16 or ncclFloat16. It waits for all, even on a
 * non-blocking communicator. */
ncclResult_t oxcclExpertBufferCreate(size_t experts, size_t topK, size_t hidden, size_t maxTokens,
                                     ncclDataType_t datatype, ncclComm_t comm, oxcclExpertBuffer_t* buffer);
/* On this rank alone. It waits for the communicator's calls. */
ncclResult_t oxcclExpertBufferDestroy(oxcclExpertBuffer_t buffer, ncclComm_t comm);
ncclResult_t oxcclExpertRouteLength(oxcclExpertLayout_t layout, oxcclExpertBuffer_t buffer, ncclComm_t comm,
                                    size_t* length);

/* Sends each token to the ranks of its experts. */
ncclResult_t oxcclDispatch(const oxcclDispatch_t* call, int flags, oxcclExpertBuffer_t buffer, ncclComm_t comm,
                           cudaStream_t stream);
/* Returns the rows of input, which is laid out as that dispatch's output, and writes each token's sum to output.
 * weights is null, or for oxcclExpertMajor [tokens, topK]. */
ncclResult_t oxcclCombine(const oxcclDispatch_t* dispatch, const void* input, const float* weights, void* output,
                          int flags, oxcclExpertBuffer_t buffer, ncclComm_t comm, cudaStream_t stream);
/* Completes the call that was made with OXCCL_SEND_ONLY. */
ncclResult_t oxcclExpertReceive(oxcclExpertBuffer_t buffer, ncclComm_t comm, cudaStream_t stream);

#ifdef __cplusplus
}
#endif

#endif
