/* A stand-in for libnvidia-ml.so.1: the calls that nodeagent makes, with NVML's signatures and structs.
 *
 * Every answer comes from the file named by NVML_STAND_IN_STATE, which is read again for each one. Its lines are
 * "SLOT KEY VALUE". A slot is a GPU's place in the host, or -1 for the host itself. A key that is the name of a
 * function holds the error that the function returns. nvml.py writes the file, and knows what each kind of card does.
 * Xids are lines "SLOT CODE" that are appended to STATE.xids. Each event set reads that file for itself.
 */

#include <poll.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <unistd.h>

enum { SUCCESS = 0, UNINITIALIZED = 1, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7 };
enum { TIMEOUT = 10, VERSION_MISMATCH = 25 };
enum { HOST = -1, XID_EVENT = 8, RECOVERY_ACTION_FIELD = 230, UNSIGNED_INT = 1, LINKS = 18 };

typedef unsigned long long u64;
typedef struct { char legacy_id[16]; unsigned domain, bus, device, device_id, subsystem_id; char id[32]; } PciInfo;
typedef struct { u64 total, free, used; } Memory;
typedef struct { unsigned version; u64 total, reserved, free, used; } MemoryV2;
typedef struct { unsigned gpu, memory; } Utilization;
typedef struct { unsigned pid; u64 memory; unsigned gpu_instance, compute_instance; } Process;
typedef intptr_t Device; /* The slot plus one, so that no handle is null. */
typedef struct { unsigned id, scope; long long time, latency; int type, error; union { unsigned ui; u64 all; }; } Field;
typedef struct { Device device; u64 type, data; unsigned gpu_instance, compute_instance; } Event;
typedef struct { unsigned version; uint8_t cluster[16]; int status; unsigned clique; uint8_t state; unsigned health; } Fabric;
typedef struct { int slot, changes; FILE *xids; } EventSet; /* Of one GPU. */

static int initialized;

/* Copies a key's value, or "" where the file has none. */
static void text(int slot, const char *key, char *value, size_t size) {
    char line[256], prefix[128];
    int length = snprintf(prefix, sizeof prefix, "%d %s ", slot, key);
    FILE *state = fopen(getenv("NVML_STAND_IN_STATE"), "r");
    if (!state) _exit(70); /* The test is over, and its folder gone. */
    value[0] = '\0';
    while (fgets(line, sizeof line, state))
        if (strncmp(line, prefix, length) == 0)
            snprintf(value, size, "%.*s", (int)strcspn(line + length, "\n"), line + length);
    fclose(state);
}

static u64 number(int slot, const char *key) {
    char value[32];
    text(slot, key, value, sizeof value);
    return strtoull(value, NULL, 10);
}

static u64 item(int slot, const char *list, unsigned position) {
    char key[64];
    snprintf(key, sizeof key, "%s.%u", list, position);
    return number(slot, key);
}

/* Blocks for as long as the state says so, leaving a file by which a test can tell who is waiting. */
static void hang(int slot) {
    char path[4096];
    snprintf(path, sizeof path, "%s.hung.%d", getenv("NVML_STAND_IN_STATE"), (int)getpid());
    FILE *mark = fopen(path, "w");
    if (mark) fclose(mark);
    while (number(slot, "hang")) usleep(20000);
}

static int error_of(int slot, const char *function) {
    if (number(HOST, "noisy")) dprintf(STDOUT_FILENO, "WARNING: %s was called\n{", function);
    if (number(HOST, "hang")) hang(HOST);
    if (number(slot, "hang")) hang(slot);
    return number(slot, function);
}

#define SLOT ((int)device - 1)
#define ENTER(slot)                                                     \
    int error = initialized ? error_of(slot, __func__) : UNINITIALIZED; \
    if (error) return error

int nvmlInitWithFlags(unsigned flags) {
    int error = error_of(HOST, __func__);
    if (!error) initialized = 1;
    return error;
}

int nvmlSystemGetDriverVersion(char *version, unsigned size) {
    ENTER(HOST);
    text(HOST, "driver", version, size);
    return SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    ENTER(HOST);
    *count = number(HOST, "count");
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device *device) {
    if (index >= number(HOST, "count")) return INVALID_ARGUMENT;
    int slot = item(HOST, "slot", index);
    ENTER(slot);
    *device = slot + 1;
    return SUCCESS;
}

int nvmlDeviceGetUUID(Device device, char *uuid, unsigned size) {
    ENTER(SLOT);
    text(SLOT, "uuid", uuid, size);
    return SUCCESS;
}

int nvmlDeviceGetName(Device device, char *name, unsigned size) {
    ENTER(SLOT);
    text(SLOT, "name", name, size);
    return SUCCESS;
}

int nvmlDeviceGetPciInfo_v3(Device device, PciInfo *info) {
    ENTER(SLOT);
    text(SLOT, "bus_id", info->id, sizeof info->id);
    return SUCCESS;
}

int nvmlDeviceGetMigMode(Device device, unsigned *current, unsigned *pending) {
    ENTER(SLOT);
    *current = *pending = number(SLOT, "mig");
    return SUCCESS;
}

int nvmlDeviceGetPersistenceMode(Device device, unsigned *mode) {
    ENTER(SLOT);
    *mode = !number(SLOT, "not_persistent");
    return SUCCESS;
}

int nvmlDeviceGetCurrentClocksEventReasons(Device device, u64 *reasons) {
    ENTER(SLOT);
    *reasons = number(SLOT, "clock_reasons");
    return SUCCESS;
}

int nvmlDeviceGetCurrentClocksThrottleReasons(Device device, u64 *reasons) {
    ENTER(SLOT);
    *reasons = number(SLOT, "clock_reasons");
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(Device device, Memory *memory) {
    ENTER(SLOT);
    memory->total = number(SLOT, "total");
    memory->used = number(SLOT, "used") + number(SLOT, "reserved");
    memory->free = memory->total - memory->used;
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(Device device, MemoryV2 *memory) {
    ENTER(SLOT);
    if (memory->version != (2 << 24 | sizeof *memory)) return VERSION_MISMATCH;
    memory->total = number(SLOT, "total");
    memory->reserved = number(SLOT, "reserved");
    memory->used = number(SLOT, "used");
    memory->free = memory->total - memory->reserved - memory->used;
    return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(Device device, Utilization *percent) {
    ENTER(SLOT);
    *percent = (Utilization){.gpu = number(SLOT, "percent")};
    return SUCCESS;
}

int nvmlDeviceGetPowerUsage(Device device, unsigned *milliwatts) {
    ENTER(SLOT);
    *milliwatts = number(SLOT, "milliwatts");
    return SUCCESS;
}

int nvmlDeviceGetTemperature(Device device, unsigned sensor, unsigned *celsius) {
    ENTER(SLOT);
    *celsius = number(SLOT, "celsius");
    return sensor == 0 ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetTotalEccErrors(Device device, unsigned uncorrected, unsigned lifetime, u64 *count) {
    ENTER(SLOT);
    *count = uncorrected && !lifetime ? number(SLOT, "ecc_errors") : 1000; /* Asking for another counter shows. */
    return SUCCESS;
}

int nvmlDeviceGetNumaNodeId(Device device, unsigned *node) {
    ENTER(SLOT);
    *node = number(SLOT, "own_numa_node");
    return *node ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetRemappedRows(Device device, unsigned *corrected, unsigned *uncorrected, unsigned *pending,
                              unsigned *failed) {
    ENTER(SLOT);
    *corrected = *uncorrected = *pending = number(SLOT, "remap_pending");
    *failed = number(SLOT, "remap_failed");
    return SUCCESS;
}

int nvmlDeviceGetFieldValues(Device device, int count, Field *fields) {
    ENTER(SLOT);
    for (Field *field = fields; field < fields + count; field++) {
        field->error = field->id == RECOVERY_ACTION_FIELD ? number(SLOT, "field_error") : NOT_SUPPORTED;
        field->type = UNSIGNED_INT;
        field->all = UINT64_MAX; /* Reading a field that failed, or too many of its bytes, shows. */
        if (!field->error) field->ui = number(SLOT, "recovery_action");
    }
    return SUCCESS;
}

int nvmlDeviceGetNvLinkState(Device device, unsigned link, unsigned *active) {
    if (link >= LINKS) return INVALID_ARGUMENT;
    ENTER(SLOT);
    if (link >= number(SLOT, "links")) return NOT_SUPPORTED;
    *active = !item(SLOT, "link_down", link);
    return SUCCESS;
}

int nvmlDeviceGetNvLinkRemoteDeviceType(Device device, unsigned link, unsigned *type) {
    ENTER(SLOT);
    *type = item(SLOT, "link_type", link);
    return SUCCESS;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(Device device, unsigned link, PciInfo *info) {
    ENTER(SLOT);
    char key[64];
    snprintf(key, sizeof key, "link_end.%u", link);
    text(SLOT, key, info->id, sizeof info->id);
    return SUCCESS;
}

int nvmlDeviceGetTopologyCommonAncestor(Device device, Device other, unsigned *level) {
    ENTER(SLOT);
    if ((error = error_of(other - 1, __func__))) return error;
    *level = item(SLOT, "distance", other - 1);
    return *level ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetCpuAffinity(Device device, unsigned size, unsigned long *words) {
    ENTER(SLOT);
    unsigned known = number(SLOT, "cpu_words");
    for (unsigned i = 0; i < size; i++) words[i] = i < known ? item(SLOT, "cpu_words", i) : 0;
    return known ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetGpuFabricInfoV(Device device, Fabric *fabric) {
    ENTER(SLOT);
    if (fabric->version != (2 << 24 | sizeof *fabric)) return VERSION_MISMATCH;
    u64 cluster = number(SLOT, "cluster"); /* The second half of the UUID, so that it starts with a zero byte. */
    memset(fabric->cluster, 0, sizeof fabric->cluster);
    memcpy(fabric->cluster + sizeof cluster, &cluster, sizeof cluster);
    fabric->status = number(SLOT, "fabric_status");
    fabric->clique = number(SLOT, "clique");
    fabric->state = number(SLOT, "fabric_state");
    return SUCCESS;
}

/* The state has the list's length under its name, and each process's pid and memory in turn as its items. */
static int list_processes(int slot, const char *list, unsigned *count, Process *processes) {
    unsigned room = *count;
    *count = number(slot, list);
    if (*count > room) return INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < *count; i++)
        processes[i] = (Process){item(slot, list, 2 * i), item(slot, list, 2 * i + 1), UINT32_MAX, UINT32_MAX};
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v2(Device device, unsigned *count, Process *processes) {
    ENTER(SLOT);
    return list_processes(SLOT, "compute", count, processes);
}

int nvmlDeviceGetComputeRunningProcesses_v3(Device device, unsigned *count, Process *processes) {
    ENTER(SLOT);
    return list_processes(SLOT, "compute", count, processes);
}

int nvmlDeviceGetGraphicsRunningProcesses_v2(Device device, unsigned *count, Process *processes) {
    ENTER(SLOT);
    return list_processes(SLOT, "graphics", count, processes);
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(Device device, unsigned *count, Process *processes) {
    ENTER(SLOT);
    return list_processes(SLOT, "graphics", count, processes);
}

int nvmlEventSetCreate(EventSet **set) {
    ENTER(HOST);
    *set = malloc(sizeof **set);
    **set = (EventSet){.changes = -1};
    return SUCCESS;
}

int nvmlEventSetFree(EventSet *set) {
    if (set->xids) fclose(set->xids);
    if (set->changes >= 0) close(set->changes);
    free(set);
    return SUCCESS;
}

int nvmlDeviceRegisterEvents(Device device, u64 types, EventSet *set) {
    ENTER(SLOT);
    if (types != XID_EVENT || set->xids) return NOT_SUPPORTED;
    char path[4096];
    snprintf(path, sizeof path, "%s.xids", getenv("NVML_STAND_IN_STATE"));
    set->slot = SLOT;
    set->xids = fopen(path, "r");
    if (!set->xids) _exit(70);
    fseek(set->xids, 0, SEEK_END); /* Nothing from before the registration is replayed. */
    return SUCCESS;
}

static int next_xid(EventSet *set, Event *event) {
    int slot, code;
    clearerr(set->xids);
    while (fscanf(set->xids, "%d %d", &slot, &code) == 2)
        if (slot == set->slot) {
            *event = (Event){slot + 1, XID_EVENT, code, UINT32_MAX, UINT32_MAX};
            return 1;
        }
    return 0;
}

/* Sleeps until the state's folder changes. The first call only starts to watch it. */
static void await_change(EventSet *set, unsigned milliseconds) {
    char buffer[4096];
    if (set->changes < 0) {
        snprintf(buffer, sizeof buffer, "%s", getenv("NVML_STAND_IN_STATE"));
        *strrchr(buffer, '/') = '\0';
        set->changes = inotify_init1(IN_CLOEXEC);
        if (inotify_add_watch(set->changes, buffer, IN_MODIFY | IN_MOVED_TO) < 0) usleep(20000);
    } else if (poll(&(struct pollfd){set->changes, POLLIN}, 1, milliseconds) > 0) {
        if (read(set->changes, buffer, sizeof buffer) < 0) _exit(70);
    }
}

/* It goes on while the other calls hang. Like the real one, it may time out early. */
int nvmlEventSetWait_v2(EventSet *set, Event *event, unsigned milliseconds) {
    if (next_xid(set, event)) {
        while (milliseconds && number(HOST, "late_wakeups")) usleep(5000);
        return SUCCESS;
    }
    int error = number(set->slot, __func__);
    if (error) return error;
    if (milliseconds) await_change(set, milliseconds);
    return TIMEOUT;
}
