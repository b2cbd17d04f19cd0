// cuBLAS, cuDNN and NCCL. Each function declares its arguments only as far as the last that it reads. 0 is success.
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstring>

#include "stand_in.h"

namespace {
template <typename Target, typename Value>
int answer(Target *target, Value value) {
    *target = value;
    return 0;
}

// The leading dimensions decide which kernels cuBLAS may use: its fast ones need multiples of 16 bytes.
int matmul(int m, int n, int k, int lda, int ldb, int ldc) {
    note("launch cublas %d %d %d %d %d %d", m, n, k, lda, ldb, ldc);
    return 0;
}

// From cudnn_graph.h.
constexpr int EXECUTION_PLAN_DESCRIPTOR = 5, HEURISTIC_RESULTS = 202;
constexpr int TYPE_INT64 = 3, TYPE_DESCRIPTOR = 15, TYPE_INT32 = 23;

struct UniqueId {
    char text[128];
};

// All ranks of a group have the same `name`.
struct Communicator {
    int rank, size;
    UniqueId name;
};

int collective(const char *kind, Communicator *group, size_t count, int type) {
    note("nccl %s %s %zu %d", group->name.text, kind, count, type);
    return 0;
}

int transfer(const char *kind, Communicator *group, size_t count, int type, int sender, int receiver) {
    note("nccl %s %s %zu %d %d %d", group->name.text, kind, count, type, sender, receiver);
    return 0;
}
}  // namespace

extern "C" {
int cublasCreate_v2(void **handle) { return answer(handle, new_handle()); }
int cublasLtCreate(void **handle) { return answer(handle, new_handle()); }
int cublasGetMathMode(void *, int *mode) { return answer(mode, 0); }
int cublasGetPointerMode_v2(void *, int *mode) { return answer(mode, 0); }

int cublasGemmEx(void *, int, int, int m, int n, int k, void *, void *, int, int lda, void *, int, int ldb, void *,
                 void *, int, int ldc) {
    return matmul(m, n, k, lda, ldb, ldc);
}

int cublasSgemmEx(void *, int, int, int m, int n, int k, void *, void *, int, int lda, void *, int, int ldb, void *,
                  void *, int, int ldc) {
    return matmul(m, n, k, lda, ldb, ldc);
}

int cublasSgemm_v2() { return note("launch cublas-fp32"), 0; }
int cublasSgemv_v2() { return note("launch cublas-fp32"), 0; }
int cublasSgemmStridedBatched() { return note("launch cublas-batched"), 0; }
int cublasGemmStridedBatchedEx() { return note("launch cublas-batched"), 0; }
int cublasLtMatmul() { return note("launch cublas-lt"), 0; }

int cublasLtMatmulAlgoGetHeuristic(void *, void *, void *, void *, void *, void *, void *, int, void *result, int *count) {
    memset(result, 0, 96);  // The size of cublasLtMatmulHeuristicResult_t.
    return answer(count, 1);
}

int cudnnCreate(void **handle) { return answer(handle, new_handle()); }
int cudnnGetStream(void *, void **stream) { return answer(stream, nullptr); }
int cudnnBackendExecute() { return note("launch cudnn"), 0; }

int cudnnBackendCreateDescriptor(int kind, void **descriptor) {
    if (kind == EXECUTION_PLAN_DESCRIPTOR) note("compile cudnn-plan");
    return answer(descriptor, new_handle());
}

// Every graph has one engine, which needs no workspace and no shared memory.
int cudnnBackendGetAttribute(void *, int name, int type, int64_t room, int64_t *count, void *values) {
    if (count) *count = name == HEURISTIC_RESULTS || type == TYPE_INT64 || type == TYPE_DESCRIPTOR;
    if (values && room && type == TYPE_INT64) *static_cast<int64_t *>(values) = 0;
    if (values && type == TYPE_INT32) *static_cast<int32_t *>(values) = 0;
    return 0;
}

int ncclGetUniqueId(UniqueId *id) {
    *id = {};
    snprintf(id->text, sizeof id->text, "%d-%p", getpid(), new_handle());
    return 0;
}

int ncclCommInitRank(Communicator **group, int size, UniqueId id, int rank) {
    note("nccl %s create %d", id.text, size);
    return answer(group, new Communicator{rank, size, id});
}

int ncclCommInitRankConfig(Communicator **group, int size, UniqueId id, int rank) {
    return ncclCommInitRank(group, size, id, rank);
}

int ncclCommDestroy(Communicator *group) { return note("nccl %s destroy", group->name.text), 0; }
int ncclCommGetAsyncError(Communicator *, int *error) { return answer(error, 0); }
int ncclCommCount(Communicator *group, int *size) { return answer(size, group->size); }
int ncclCommUserRank(Communicator *group, int *rank) { return answer(rank, group->rank); }

int ncclAllReduce(void *, void *, size_t count, int type, int, Communicator *group) {
    return collective("all_reduce", group, count, type);
}

int ncclReduce(void *, void *, size_t count, int type, int, int, Communicator *group) {
    return collective("reduce", group, count, type);
}

int ncclReduceScatter(void *, void *, size_t count, int type, int, Communicator *group) {
    return collective("reduce_scatter", group, count, type);
}

int ncclAllGather(void *, void *, size_t count, int type, Communicator *group) {
    return collective("all_gather", group, count, type);
}

int ncclAlltoAll(void *, void *, size_t count, int type, Communicator *group) {
    return collective("all_to_all", group, count, type);
}

int ncclBcast(void *, size_t count, int type, int, Communicator *group) {
    return collective("broadcast", group, count, type);
}

int ncclBroadcast(void *, void *, size_t count, int type, int, Communicator *group) {
    return collective("broadcast", group, count, type);
}

int ncclSend(void *, size_t count, int type, int peer, Communicator *group) {
    return transfer("send", group, count, type, group->rank, peer);
}

int ncclRecv(void *, size_t count, int type, int peer, Communicator *group) {
    return transfer("receive", group, count, type, peer, group->rank);
}
}
