// The CUDA runtime: devices, streams, and the launches of kernels that were compiled into torch.
#include <dlfcn.h>

#include <cstdio>
#include <cstring>
#include <string>
#include <unordered_map>

#include "stand_in.h"

namespace {
constexpr int MOST_THREADS = 1024, MOST_BLOCKS_X = 2147483647, MOST_BLOCKS_YZ = 65535, DEFAULT_SHARED_MEMORY = 49152;

auto &kernel_names() {
    static auto *names = new std::unordered_map<const void *, const char *>;
    return *names;
}

// What `<<<grid, block, shared_bytes, stream>>>` leaves for the kernel's stub.
thread_local struct {
    dim3 grid, block;
    size_t shared_bytes;
    void *stream;
} pending;

int succeed() { return 0; }

template <typename Target, typename Value>
cudaError_t answer(Target *target, Value value) {
    *target = (Target)value;
    return cudaSuccess;
}

cudaError_t wait_for(const char *what) {
    note("wait for %s", what);
    return cudaSuccess;
}
}  // namespace

void name_kernel(const void *function, const char *name) {
    LOCKED;
    kernel_names()[function] = name;
}

cudaError_t launch(const void *function, dim3 grid, dim3 block, size_t shared_bytes) {
    LOCKED;
    const char *name = kernel_names().count(function) ? kernel_names()[function] : "unnamed";
    note("launch %.100s", name);
    forget_last_upload();
    unsigned threads = block.x * block.y * block.z;
    bool is_empty = !grid.x || !grid.y || !grid.z || !threads;
    bool is_too_large = grid.x > MOST_BLOCKS_X || grid.y > MOST_BLOCKS_YZ || grid.z > MOST_BLOCKS_YZ ||
                        threads > MOST_THREADS || shared_bytes > size_t(cards().shared_memory_per_block);
    if (!is_empty && !is_too_large) return cudaSuccess;
    fprintf(stderr, "No card could launch %s on %u x %u x %u blocks of %u threads, with %zu bytes of shared memory.\n",
            name, grid.x, grid.y, grid.z, threads, shared_bytes);
    return last_error = cudaErrorInvalidConfiguration;
}

// The runtime and the driver number these alike.
int device_attribute(int attribute) {
    switch (attribute) {
        case cudaDevAttrMaxThreadsPerBlock:
        case cudaDevAttrMaxBlockDimX:
        case cudaDevAttrMaxBlockDimY: return MOST_THREADS;
        case cudaDevAttrMaxBlockDimZ: return 64;
        case cudaDevAttrMaxGridDimX: return MOST_BLOCKS_X;
        case cudaDevAttrMaxGridDimY:
        case cudaDevAttrMaxGridDimZ: return MOST_BLOCKS_YZ;
        case cudaDevAttrMaxSharedMemoryPerBlock: return DEFAULT_SHARED_MEMORY;
        case cudaDevAttrMaxSharedMemoryPerBlockOptin: return cards().shared_memory_per_block;
        case cudaDevAttrReservedSharedMemoryPerBlock: return cards().major < 8 ? 0 : 1024;
        case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
            return cards().shared_memory_per_block + device_attribute(cudaDevAttrReservedSharedMemoryPerBlock);
        case cudaDevAttrWarpSize:
        case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
        case cudaDevAttrMaxRegistersPerBlock:
        case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
        case cudaDevAttrMultiProcessorCount: return cards().multiprocessors;
        case cudaDevAttrMaxThreadsPerMultiProcessor: return cards().threads_per_multiprocessor;
        case cudaDevAttrComputeCapabilityMajor: return cards().major;
        case cudaDevAttrComputeCapabilityMinor: return cards().minor;
        case cudaDevAttrClockRate: return 1700000;
        case cudaDevAttrMemoryClockRate: return 2619000;
        case cudaDevAttrGlobalMemoryBusWidth: return 5120;
        case cudaDevAttrL2CacheSize: return 50 << 20;
        case cudaDevAttrIntegrated:
        case 110:  // GPUDirect RDMA on expandable segments.
        case 128:  // Handles for a fabric of several nodes.
            return 0;
        default: return 1;
    }
}

extern "C" {
cudaError_t cudaGetLastError() {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaDriverGetVersion(int *version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int *version) { return answer(version, CUDART_VERSION); }

// Devices.
cudaError_t cudaGetDeviceCount(int *count) { return answer(count, cards().count); }
cudaError_t cudaGetDevice(int *device) { return answer(device, current_device); }
cudaError_t cudaDeviceCanAccessPeer(int *can, int, int) { return answer(can, 1); }
cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr which, int) { return answer(value, device_attribute(which)); }

cudaError_t cudaSetDevice(int device) {
    current_device = device;
    make_context();
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *card, int device) {
    *card = {};
    strcpy(card->name, cards().name);
    card->uuid.bytes[15] = device + 1;
    card->pciBusID = device;
    card->unifiedAddressing = 1;
    card->totalGlobalMem = cards().usable_bytes;
    card->major = cards().major;
    card->minor = cards().minor;
    card->sharedMemPerBlock = DEFAULT_SHARED_MEMORY;
    card->sharedMemPerBlockOptin = cards().shared_memory_per_block;
    card->sharedMemPerMultiprocessor = device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
    card->regsPerBlock = card->regsPerMultiprocessor = device_attribute(cudaDevAttrMaxRegistersPerBlock);
    card->warpSize = card->maxBlocksPerMultiProcessor = 32;
    card->maxThreadsPerBlock = MOST_THREADS;
    for (int axis = 0; axis < 3; axis++) {
        card->maxThreadsDim[axis] = device_attribute(cudaDevAttrMaxBlockDimX + axis);
        card->maxGridSize[axis] = device_attribute(cudaDevAttrMaxGridDimX + axis);
    }
    card->multiProcessorCount = cards().multiprocessors;
    card->maxThreadsPerMultiProcessor = cards().threads_per_multiprocessor;
    card->l2CacheSize = device_attribute(cudaDevAttrL2CacheSize);
    card->memoryBusWidth = device_attribute(cudaDevAttrGlobalMemoryBusWidth);
    return cudaSuccess;
}

// Streams and events. All work is done as soon as it is queued.
cudaError_t cudaStreamSynchronize(cudaStream_t) { return wait_for("a stream"); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return wait_for("an event"); }
cudaError_t cudaDeviceSynchronize() { return wait_for("the device"); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned, int) { return answer(stream, new_handle()); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) { return answer(stream, new_handle()); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) { return answer(event, new_handle()); }
cudaError_t cudaEventCreate(cudaEvent_t *event) { return answer(event, new_handle()); }
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t, cudaEvent_t) { return answer(milliseconds, 0.01); }

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    return answer(greatest, -5);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus *status) {
    return answer(status, cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t, cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *, const cudaGraphNode_t **, const cudaGraphEdgeData **, size_t *) {
    if (id) *id = 0;
    return answer(status, cudaStreamCaptureStatusNone);
}

// Kernels. nvcc's generated code calls the functions that begin with two underscores.
void **__cudaRegisterFatBinary(void *) {
    static void *handle;
    return &handle;
}

void __cudaRegisterFunction(void **, const char *function, char *, const char *name) { name_kernel(function, name); }
cudaError_t __cudaGetKernel(const void **kernel, const void *function) { return answer(kernel, function); }

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void *stream) {
    pending = {grid, block, shared_bytes, stream};
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes, void **stream) {
    *grid = pending.grid;
    *block = pending.block;
    *shared_bytes = pending.shared_bytes;
    return answer(stream, pending.stream);
}

cudaError_t __cudaLaunchKernel(void *function, dim3 grid, dim3 block, void **, size_t shared_bytes, void *) {
    return launch(function, grid, block, shared_bytes);
}

cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **, size_t shared_bytes, cudaStream_t) {
    return launch(function, grid, block, shared_bytes);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *function, void **) {
    return launch(function, config->gridDim, config->blockDim, config->dynamicSmemBytes);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *attributes, const void *) {
    *attributes = {};
    attributes->maxThreadsPerBlock = MOST_THREADS;
    attributes->numRegs = 32;
    int capability = 10 * cards().major + cards().minor;
    attributes->ptxVersion = attributes->binaryVersion = capability == 89 ? 86 : capability;  // torch has none for 8.9.
    attributes->maxDynamicSharedSizeBytes = cards().shared_memory_per_block;
    return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void *, cudaFuncAttribute which, int value) {
    bool is_too_much = which == cudaFuncAttributeMaxDynamicSharedMemorySize && value > cards().shared_memory_per_block;
    return is_too_much ? last_error = cudaErrorInvalidValue : cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *, int, size_t) {
    return answer(blocks, 2);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *, int, size_t, unsigned) {
    return answer(blocks, 2);
}

// torch asks the runtime for the driver's functions, which are in this library too.
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult *result) {
    Dl_info self;
    dladdr(reinterpret_cast<void *>(succeed), &self);
    void *found = dlsym(dlopen(self.dli_fname, RTLD_NOW), name);
    if (result) *result = cudaDriverEntryPointSuccess;
    return answer(function, found ? found : reinterpret_cast<void *>(succeed));
}

cudaError_t cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags,
                                    cudaDriverEntryPointQueryResult *result) {
    return cudaGetDriverEntryPointByVersion(name, function, CUDART_VERSION, flags, result);
}
}
