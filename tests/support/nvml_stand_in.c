/* A libnvidia-ml.so.1 for machines without cards, so that tests go through the real Python binding.
   Each call rereads the file that STAND_IN_GPUS names, which has a line per card or MIG slice:
   uuid|name|major|minor|total MiB|used MiB|load|display|the number of its NVLink fabric, or 0|the line of its card, or -1
   A total of 0 stands for unified memory. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, DRIVER_NOT_LOADED = 9 };
struct gpu { char uuid[64], name[64]; int major, minor, total, used, load, display, nvlink, card; };
static struct gpu gpus[32];
static int count;

static int load(void) {
    const char *path = getenv("STAND_IN_GPUS");
    FILE *file = path ? fopen(path, "r") : NULL;
    if (!file) return DRIVER_NOT_LOADED;
    struct gpu *g = gpus;
    for (count = 0; fscanf(file, " %63[^|]|%63[^|]|%d|%d|%d|%d|%d|%d|%d|%d", g->uuid, g->name, &g->major, &g->minor,
                           &g->total, &g->used, &g->load, &g->display, &g->nvlink, &g->card) == 10; g++) count++;
    fclose(file);
    return OK;
}

static int nth(int card, unsigned index, struct gpu **found) {
    for (int at = 0; at < count; at++)
        if (gpus[at].card == card && index-- == 0) return *found = &gpus[at], OK;
    return NOT_FOUND;
}

int nvmlInitWithFlags(unsigned flags) { return load(); }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "stand-in error"; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { return strcpy(text, "580.65"), OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct gpu **g) { return nth(-1, index, g); }
int nvmlDeviceGetMigDeviceHandleByIndex(struct gpu *g, unsigned index, struct gpu **out) { return nth(g - gpus, index, out); }
int nvmlDeviceGetMaxMigDeviceCount(struct gpu *g, unsigned *most) { return *most = 7, OK; }
int nvmlDeviceGetUUID(struct gpu *g, char *text, unsigned size) { return strcpy(text, g->uuid), OK; }
int nvmlDeviceGetName(struct gpu *g, char *text, unsigned size) { return strcpy(text, g->name), OK; }
int nvmlDeviceGetDisplayActive(struct gpu *g, int *active) { return *active = g->display, OK; }
int nvmlDeviceGetNvLinkState(struct gpu *g, unsigned link, unsigned *on) { return *on = 1, g->nvlink ? OK : NOT_SUPPORTED; }

int nvmlDeviceGetP2PStatus(struct gpu *g, struct gpu *other, int kind, int *status) {
    return *status = g->nvlink && g->nvlink == other->nvlink ? 0 : 5, OK;
}

int nvmlDeviceGetCudaComputeCapability(struct gpu *g, int *major, int *minor) {
    return *major = g->major, *minor = g->minor, OK;
}

int nvmlDeviceGetCount_v2(unsigned *cards) {
    struct gpu *g;
    for (*cards = 0; nth(-1, *cards, &g) == OK;) ++*cards;
    return OK;
}

int nvmlDeviceGetMigMode(struct gpu *g, unsigned *current, unsigned *pending) {
    struct gpu *slice;
    return *current = *pending = 1, nth(g - gpus, 0, &slice) == OK ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, struct gpu **g) {
    if (load() != OK) return DRIVER_NOT_LOADED;
    for (*g = gpus; *g < gpus + count; ++*g)
        if (!strcmp((*g)->uuid, uuid)) return OK;
    return NOT_FOUND;
}

struct memory { unsigned version; unsigned long long total, reserved, free, used; };
int nvmlDeviceGetMemoryInfo_v2(struct gpu *g, struct memory *memory) {
    unsigned long long total = (unsigned long long)g->total << 20, used = (unsigned long long)g->used << 20;
    *memory = (struct memory){memory->version, total + (300 << 20), 300 << 20, total - used, used};
    return total ? OK : NOT_SUPPORTED;
}
int nvmlDeviceGetMemoryInfo(struct gpu *g, void *memory) { return NOT_SUPPORTED; }

int nvmlDeviceGetUtilizationRates(struct gpu *g, unsigned *rates) {
    return rates[0] = rates[1] = g->load, g->card < 0 ? OK : NOT_SUPPORTED;
}

/* What torch's CUDA build asks for, beside the Python binding. */
int nvmlInit(void) { return load(); }
int nvmlInit_v2(void) { return load(); }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { return *version = 13020, OK; }
int nvmlDeviceGetComputeRunningProcesses(struct gpu *g, unsigned *processes) { return *processes = 0, OK; }
int nvmlDeviceGetHandleByPciBusId_v2(void) { return OK; }
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetGpuFabricInfoV(void) { return NOT_SUPPORTED; }
