/* Stands in for libnvidia-ml.so.1, so that the real Python binding runs without a GPU.
   It has three GPUs, of which the first is hidden, and only the older names of renamed queries. */
#include <stdio.h>
#include <string.h>

enum { OK = 0, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, TOO_SMALL = 7, TIMEOUT = 10, LOST = 15 };
typedef unsigned long long u64;
typedef struct { unsigned index; } gpu;
typedef struct { unsigned pid; u64 memory; unsigned gpu_instance, compute_instance; } process;
typedef struct { gpu *device; u64 type, data; unsigned gpu_instance, compute_instance; } event;

static gpu gpus[] = {{0}, {1}, {2}};
static u64 event_types;
/* Tests set these. They apply to GPU 1. */
u64 pid, xid, uncorrected = 2, throttles, lost;

#define ANSWER(assignments) { if (lost && device->index == 1) return LOST; assignments; return OK; }

int nvmlInitWithFlags(unsigned flags) { return OK; }
int nvmlShutdown(void) { return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 3; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, gpu **device) {
    *device = &gpus[index];
    return index ? OK : NO_PERMISSION;
}
int nvmlDeviceGetUUID(gpu *device, char *text, unsigned size) ANSWER(snprintf(text, size, "GPU-%u", device->index))
int nvmlDeviceGetName(gpu *device, char *text, unsigned size) ANSWER(snprintf(text, size, "H100"))
int nvmlDeviceGetUtilizationRates(gpu *device, unsigned *rates) ANSWER(rates[0] = 87; rates[1] = 40)
int nvmlDeviceGetMemoryInfo(gpu *device, u64 *bytes) ANSWER(bytes[0] = 80; bytes[1] = 30; bytes[2] = 50)
int nvmlDeviceGetPowerUsage(gpu *device, unsigned *milliwatts) ANSWER(*milliwatts = 612500)
int nvmlDeviceGetTemperature(gpu *device, unsigned sensor, unsigned *celsius) ANSWER(*celsius = 71)
int nvmlDeviceGetCurrentClocksThrottleReasons(gpu *device, u64 *reasons)
    ANSWER(*reasons = device->index == 1 ? throttles : 0)
int nvmlDeviceGetRemappedRows(gpu *device, unsigned *a, unsigned *b, unsigned *pending, unsigned *failed)
    ANSWER(*a = 1; *b = *pending = *failed = 0)
int nvmlDeviceGetTotalEccErrors(gpu *device, unsigned type, unsigned counter, u64 *count) {
    if (device->index == 2) return NOT_SUPPORTED;
    ANSWER(*count = type ? uncorrected : 9)
}
int nvmlDeviceGetComputeRunningProcesses_v3(gpu *device, unsigned *count, process *found) {
    *count = device->index == 1 && pid;
    if (!*count) return OK;
    if (!found) return TOO_SMALL;
    found->pid = pid;
    return OK;
}
int nvmlEventSetCreate(void **set) { *set = &event_types; return OK; }
int nvmlEventSetFree(void *set) { return OK; }
int nvmlDeviceRegisterEvents(gpu *device, u64 types, u64 *set) ANSWER(*set |= types)
int nvmlEventSetWait_v2(u64 *set, event *next, unsigned timeout_ms) {
    if (!xid || !(*set & 8)) return TIMEOUT;
    *next = (event){&gpus[1], 8, xid};
    xid = 0;
    return OK;
}
/* GPU 2 has a MIG device. */
int nvmlDeviceGetHandleByUUID(const char *uuid, gpu **part) {
    *part = &gpus[2];
    return strcmp(uuid, "MIG-part") ? NOT_FOUND : OK;
}
int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(gpu *part, gpu **device) { *device = part; return OK; }
