// What the parts of the stand-in CUDA share. Any function that they do not define only returns success.
#pragma once
#include <cuda_runtime_api.h>

#include <cstddef>
#include <mutex>

// All cards of a machine are alike. They are read from the file that STAND_IN_GPUS names, as NVML's stand-in does.
struct Cards {
    int count, major, minor;
    char name[64];
    size_t usable_bytes;
    int shared_memory_per_block, multiprocessors, threads_per_multiprocessor;
};
const Cards &cards();

extern thread_local int current_device;
extern thread_local cudaError_t last_error;

// One lock for all state. Autograd and NCCL's watchdog call from threads of their own.
std::recursive_mutex &state_lock();
#define LOCKED std::lock_guard<std::recursive_mutex> guard(state_lock())

// Add a line to this process's log, in the folder that STAND_IN_LOGS names. Its first word is its kind.
void note(const char *format, ...) __attribute__((format(printf, 1, 2)));

// Log the first use of the current card, at which real CUDA would take some hundreds of MiB of it.
void make_context();
bool has_context(int device);

// A pointer that is unlike all others, for a stream, an event or a library's handle.
void *new_handle();

void name_kernel(const void *function, const char *name);
// Check a launch against the card's limits, and log it.
cudaError_t launch(const void *function, dim3 grid, dim3 block, size_t shared_bytes);
int device_attribute(int attribute);

bool is_known_memory(const void *pointer);
// A kernel may have written anywhere, so no copy to the device reads back any longer.
void forget_last_upload();
