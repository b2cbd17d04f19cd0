// The cards, their contexts, and the log.
#include <unistd.h>

#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "stand_in.h"

thread_local int current_device = 0;
thread_local cudaError_t last_error = cudaSuccess;

namespace {
constexpr size_t CONTEXT_MIB = 1200;  // With NCCL's buffers and the kernels' code.
bool contexts[64];

Cards read_cards() {
    Cards found{};
    const char *path = getenv("STAND_IN_GPUS");
    FILE *file = path ? fopen(path, "r") : nullptr;
    if (!file) return found;
    size_t mebibytes = 0;
    while (fscanf(file, " %*[^|]|%63[^|]|%d|%d|%zu|%*[^\n]", found.name, &found.major, &found.minor, &mebibytes) == 4)
        found.count++;
    fclose(file);
    found.usable_bytes = (mebibytes - CONTEXT_MIB) << 20;
    auto limits = [&](int shared_memory, int multiprocessors, int threads) {
        found.shared_memory_per_block = shared_memory;
        found.multiprocessors = multiprocessors;
        found.threads_per_multiprocessor = threads;
    };
    switch (10 * found.major + found.minor) {
        case 75: limits(65536, 40, 1024); break;
        case 80: limits(166912, 108, 2048); break;
        case 90: limits(232448, 132, 2048); break;
        case 100: limits(232448, 148, 2048); break;
        default: limits(101376, 128, 1536);
    }
    return found;
}
}  // namespace

const Cards &cards() {
    static Cards known;
    static pid_t reader;  // A forked process may be given other cards.
    LOCKED;
    if (reader != getpid()) known = read_cards();
    reader = getpid();
    return known;
}

std::recursive_mutex &state_lock() {
    static auto *lock = new std::recursive_mutex;  // Never destroyed: torch still calls while the process exits.
    return *lock;
}

void note(const char *format, ...) {
    static FILE *log;
    static pid_t writer;
    const char *folder = getenv("STAND_IN_LOGS"), *rank = getenv("RANK");
    if (!folder) return;
    LOCKED;
    if (writer != getpid()) {
        char path[4096];
        snprintf(path, sizeof path, "%s/%s.log", folder, rank ? rank : "launcher");
        log = fopen(path, "ae");
        writer = getpid();
    }
    va_list values;
    va_start(values, format);
    vfprintf(log, format, values);
    va_end(values);
    fputc('\n', log);
    // A rank may end without flushing. Writing every launch at once would add to the host's measured time.
    if (strncmp(format, "launch", 6) && strncmp(format, "copy", 4)) fflush(log);
}

void make_context() {
    if (!contexts[current_device]) note("context %d", current_device);
    contexts[current_device] = true;
}

bool has_context(int device) { return contexts[device]; }

void *new_handle() {
    static uintptr_t last = 0x1000;
    LOCKED;
    return reinterpret_cast<void *>(last += 64);
}

// For Python, to mark where steps begin and end.
extern "C" void stand_in_note(const char *line) { note("%s", line); }
