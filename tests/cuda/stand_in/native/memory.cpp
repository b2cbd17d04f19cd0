// Device memory is address space with a capacity, and nothing behind it. So an 8B model costs no RAM, too much of it
// is a real out-of-memory error, and a read of it by the host is a segmentation fault. Copies from it give zeros.
#include <cuda.h>
#include <sys/mman.h>

#include <cstdint>
#include <cstring>
#include <map>
#include <string>

#include "stand_in.h"

namespace {
constexpr int PINNED = -1;
constexpr size_t PAGE = 2 << 20, LARGEST_REMEMBERED_UPLOAD = 65536;

struct Region {
    size_t size;
    int device;  // Or PINNED.
};
auto &regions = *new std::map<uintptr_t, Region>;
size_t used_bytes[64];

// DDP's ranks agree on their buckets through the device, and crash on zeros. So a small copy reads back intact.
thread_local struct {
    const void *address;
    std::string bytes;
} last_upload;

void *reserve(size_t size, int device) {
    int access = device == PINNED ? PROT_READ | PROT_WRITE : PROT_NONE;
    void *mapped = mmap(nullptr, size + PAGE, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    uintptr_t aligned = (reinterpret_cast<uintptr_t>(mapped) + PAGE - 1) / PAGE * PAGE;
    LOCKED;
    regions[aligned] = {size, device};
    return reinterpret_cast<void *>(aligned);
}

const Region *region_of(const void *pointer) {
    LOCKED;
    auto address = reinterpret_cast<uintptr_t>(pointer);
    auto after = regions.upper_bound(address);
    if (after == regions.begin()) return nullptr;
    auto &[start, region] = *--after;
    return address < start + region.size ? &region : nullptr;
}

bool is_on_device(const void *pointer) { return region_of(pointer) && region_of(pointer)->device != PINNED; }

bool take_room(size_t size) {
    make_context();
    LOCKED;
    if (used_bytes[current_device] + size > cards().usable_bytes) return false;
    used_bytes[current_device] += size;
    return true;
}
}  // namespace

bool is_known_memory(const void *pointer) { return region_of(pointer); }
void forget_last_upload() { last_upload.address = nullptr; }

extern "C" {
cudaError_t cudaMalloc(void **pointer, size_t size) {
    if (!take_room(size)) return last_error = cudaErrorMemoryAllocation;
    *pointer = reserve(size, current_device);
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned) {
    make_context();
    note("pin %zu", size);
    *pointer = reserve(size, PINNED);
    return cudaSuccess;
}

cudaError_t cudaFree(void *pointer) {
    make_context();
    LOCKED;
    if (const Region *region = region_of(pointer)) {
        if (region->device != PINNED) used_bytes[region->device] -= region->size;
        munmap(pointer, region->size);
        regions.erase(reinterpret_cast<uintptr_t>(pointer));
    }
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *pointer) { return cudaFree(pointer); }

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    make_context();
    *total = cards().usable_bytes;
    *free = *total - used_bytes[current_device];
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *pointer) {
    *attributes = {};
    if (const Region *region = region_of(pointer)) {
        attributes->type = region->device == PINNED ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
        attributes->device = region->device == PINNED ? 0 : region->device;
        attributes->devicePointer = const_cast<void *>(pointer);
    }
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t size, cudaMemcpyKind, cudaStream_t) {
    bool from_device = is_on_device(source), to_device = is_on_device(target);
    note("copy %s %s %zu", from_device ? "device" : "host", to_device ? "device" : "host", size);
    if (!to_device && !region_of(target)) note("wait for a copy into memory that is not pinned");
    if (to_device && !from_device && size <= LARGEST_REMEMBERED_UPLOAD) {
        last_upload = {target, std::string(static_cast<const char *>(source), size)};
    } else if (!to_device && source == last_upload.address && size == last_upload.bytes.size()) {
        memcpy(target, last_upload.bytes.data(), size);
    } else if (!to_device) {
        memset(target, 0, size);
    }
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void *target, const void *source, size_t size, cudaMemcpyKind kind) {
    note("wait for a copy");
    return cudaMemcpyAsync(target, source, size, kind, nullptr);
}

cudaError_t cudaMemsetAsync(void *, int, size_t, cudaStream_t) {
    note("launch memset");
    return cudaSuccess;
}

// Expandable segments reserve addresses first, and take pages as they grow.
CUresult cuMemAddressReserve(CUdeviceptr *pointer, size_t size, size_t, CUdeviceptr, unsigned long long) {
    *pointer = reinterpret_cast<CUdeviceptr>(reserve(size, current_device));
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t *size, const CUmemAllocationProp *, CUmemAllocationGranularity_flags) {
    *size = PAGE;
    return CUDA_SUCCESS;
}

// A handle is its size, which is whole pages, plus its device.
CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *, unsigned long long) {
    *handle = size + current_device;
    return take_room(size) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    LOCKED;
    used_bytes[handle % PAGE] -= handle / PAGE * PAGE;
    return CUDA_SUCCESS;
}
}
