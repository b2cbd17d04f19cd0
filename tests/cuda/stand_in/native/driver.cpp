// The CUDA driver, through which Triton and torch's jiterator load and launch what they have compiled.
#include <cuda.h>

#include <cstdint>
#include <cstring>

#include "stand_in.h"

namespace {
const auto THE_CONTEXT = reinterpret_cast<CUcontext>(0x10);

template <typename Target, typename Value>
CUresult answer(Target *target, Value value) {
    *target = (Target)value;
    return CUDA_SUCCESS;
}
}  // namespace

extern "C" {
// NVRTC asks for this table of private functions, and would call them.
CUresult cuGetExportTable(const void **, const CUuuid *) { return CUDA_ERROR_NOT_FOUND; }
CUresult cuGetErrorString(CUresult, const char **text) { return answer(text, "refused by the stand-in CUDA"); }
CUresult cuDriverGetVersion(int *version) { return answer(version, CUDART_VERSION); }
CUresult cuDeviceGet(CUdevice *device, int index) { return answer(device, index); }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice) { return answer(value, device_attribute(which)); }
CUresult cuCtxGetDevice(CUdevice *device) { return answer(device, current_device); }
CUresult cuCtxGetCurrent(CUcontext *context) { return answer(context, THE_CONTEXT); }
CUresult cuCtxGetLimit(size_t *value, CUlimit) { return answer(value, 1 << 30); }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice) { return answer(context, THE_CONTEXT); }
CUresult cuModuleLoad(CUmodule *module, const char *) { return answer(module, new_handle()); }
CUresult cuModuleLoadData(CUmodule *module, const void *) { return answer(module, new_handle()); }

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
    *flags = 0;
    return answer(is_active, has_context(device));
}

// Every kernel that is compiled while the program runs comes through here once, from a cache on the disk or not.
CUresult cuModuleGetFunction(CUfunction *function, CUmodule, const char *name) {
    note("compile %.100s", name);
    answer(function, new_handle());
    name_kernel(*function, strdup(name));
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction) {
    if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) return answer(value, 1024);
    return answer(value, which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0);
}

// Triton checks by this that no argument is in the host's memory.
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute, CUdeviceptr pointer) {
    answer(static_cast<CUdeviceptr *>(value), pointer);
    return is_known_memory(reinterpret_cast<void *>(pointer)) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream, void **, void **) {
    bool failed = launch(function, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes);
    return failed ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **, void **) {
    return cuLaunchKernel(function, config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX,
                          config->blockDimY, config->blockDimZ, config->sharedMemBytes, nullptr, nullptr, nullptr);
}

// Hopper's tensor memory accelerator needs addresses and strides at multiples of 16 bytes.
CUresult cuTensorMapEncodeTiled(CUtensorMap *, CUtensorMapDataType, cuuint32_t rank, void *address,
                                const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *,
                                const cuuint32_t *, CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion,
                                CUtensorMapFloatOOBfill) {
    bool is_valid = reinterpret_cast<uintptr_t>(address) % 16 == 0;
    for (unsigned axis = 0; axis < rank; axis++) is_valid &= sizes[axis] && (!axis || strides[axis - 1] % 16 == 0);
    return is_valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
}
