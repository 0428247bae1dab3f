/* Process lists, their utilization, and XID events. */
#define _GNU_SOURCE
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "standin.h"

enum { LIST_SIZE = 65536, OLD_ROW = 16, ROW = 24, WIDE_ROW = 32 };

typedef struct {
    uint32_t pid;
    uint64_t bytes;
    uint32_t gpu_instance, compute_instance;
    uint64_t protected_bytes;
} Row;

/* The words of `key` are `pid:MiB`, or `pid:MiB@slot`. */
static int list(const Device *device, const char *key, size_t row_size, uint32_t *count, char *out) {
    char words[LIST_SIZE], *rest = NULL;
    uint32_t found = 0;
    CHECK(text(device->gpu, key, "", words, sizeof words));
    if (device->slot == WHOLE_GPU) CHECK((int)setting(device->gpu, "parent_lists_fail", SUCCESS));
    for (char *word = strtok_r(words, " ", &rest); word; word = strtok_r(NULL, " ", &rest)) {
        Row row = {.bytes = UINT64_MAX, .gpu_instance = NO_INSTANCE, .compute_instance = NO_INSTANCE, .protected_bytes = 0};
        Instance mig;
        uint64_t mib;
        const char *at = strchr(word, '@');
        int slot = at ? atoi(at + 1) : WHOLE_GPU;
        if (sscanf(word, "%" SCNu32 ":%" SCNu64, &row.pid, &mib) == 2) row.bytes = mib * MIB;
        if (instance(device->gpu, slot, &mig)) row.gpu_instance = mig.gpu_instance, row.compute_instance = mig.compute_instance;
        if (device->slot != WHOLE_GPU && device->slot != slot) continue;
        if (found < *count) memcpy(out + found * row_size, &row, row_size);
        found++;
    }
    int status = found > *count ? INSUFFICIENT_SIZE : SUCCESS;
    *count = found;
    return status;
}

static size_t v3_row(void) { return driver_is_at_least(535, 43) && !driver_is_at_least(535, 87) ? WIDE_ROW : ROW; }

#define LIST(symbol, key, row_size)                                       \
    int symbol(const Device *device, uint32_t *count, char *out) {      \
        ENTER_ANY(device);                                                \
        return list(device, key, row_size, count, out);                   \
    }
#define LISTS(kind, key)                                           \
    LIST(nvmlDeviceGet##kind##RunningProcesses, key, OLD_ROW)      \
    LIST(nvmlDeviceGet##kind##RunningProcesses_v2, key, ROW)       \
    LIST(nvmlDeviceGet##kind##RunningProcesses_v3, key, v3_row())

LISTS(Compute, "compute")
LISTS(Graphics, "graphics")
LISTS(MPSCompute, "mps")

typedef struct {
    uint32_t pid;
    uint64_t timestamp;
    uint32_t sm, memory, encoder, decoder;
} Utilization;

typedef struct {
    uint64_t timestamp;
    uint32_t pid, sm, memory, encoder, decoder, jpeg, optical_flow;
} NewUtilization;

typedef struct {
    uint32_t version, count;
    uint64_t since_us;
    NewUtilization *rows;
} UtilizationRequest;

/* Fills `old` or `new`, whichever is not NULL. */
static int utilization(int gpu, uint64_t since_us, uint32_t *count, Utilization *old, NewUtilization *new) {
    char words[LIST_SIZE], *rest = NULL;
    uint32_t found = 0, pid, sm;
    uint64_t now = epoch_us();
    CHECK(text(gpu, "sm", "", words, sizeof words));
    for (char *word = strtok_r(words, " ", &rest); word; word = strtok_r(NULL, " ", &rest)) {
        if (sscanf(word, "%" SCNu32 ":%" SCNu32, &pid, &sm) != 2 || now <= since_us) continue;
        if (old && found < *count) old[found] = (Utilization){pid, now, sm, 0, 0, 0};
        if (new && found < *count) new[found] = (NewUtilization){now, pid, sm, 0, 0, 0, 0, 0};
        found++;
    }
    int status = found == 0 ? NOT_FOUND : ((!old && !new) || found > *count) ? INSUFFICIENT_SIZE : SUCCESS;
    *count = found;
    return status;
}

int nvmlDeviceGetProcessUtilization(const Device *device, Utilization *out, uint32_t *count, uint64_t since_us) {
    ENTER_WITHOUT_MIG(device);
    return utilization(device->gpu, since_us, count, out, NULL);
}

int nvmlDeviceGetProcessesUtilizationInfo(const Device *device, UtilizationRequest *request) {
    ENTER_WITHOUT_MIG(device);
    if (request->version != (sizeof *request | 1 << 24)) return VERSION_MISMATCH;
    return utilization(device->gpu, request->since_us, &request->count, NULL, request->rows);
}

/* A set holds one GPU, and how many words of its `xids` have been given out or came before it was registered. */
typedef struct {
    const Device *device;
    unsigned taken;
} EventSet;

typedef struct {
    const Device *device;
    uint64_t type, data;
    uint32_t gpu_instance, compute_instance;
} Event;

enum { XID_EVENT = 8 };

static bool xid(int gpu, unsigned position, uint64_t *code) {
    char words[LIST_SIZE], *rest = NULL;
    if (text(gpu, "xids", "", words, sizeof words) != SUCCESS) return false;
    const char *word = strtok_r(words, " ", &rest);
    for (; word && position > 0; position--) word = strtok_r(NULL, " ", &rest);
    if (word) *code = strtoull(word, NULL, 10);
    return word != NULL;
}

int nvmlEventSetCreate(EventSet **out) {
    ENTER_SYSTEM();
    *out = calloc(1, sizeof **out);
    return SUCCESS;
}

int nvmlEventSetFree(EventSet *set) {
    free(set);
    return enter(NULL, __func__);
}

int nvmlDeviceRegisterEvents(const Device *device, uint64_t types, EventSet *set) {
    uint64_t code;
    ENTER_GPU(device);
    if (types != XID_EVENT || set->device) return NOT_SUPPORTED;
    set->device = device;
    while (xid(device->gpu, set->taken, &code)) set->taken++;
    return SUCCESS;
}

/* It works while its GPU is lost or hung. */
int nvmlEventSetWait_v2(EventSet *set, Event *out, uint32_t timeout_ms) {
    uint64_t code;
    ENTER_SYSTEM();
    if (!set->device || !xid(set->device->gpu, set->taken, &code)) {
        if (timeout_ms > 0) usleep(timeout_ms * 1000);
        return TIMEOUT;
    }
    set->taken++;
    int gpu = set->device->gpu;
    *out = (Event){handle_of((int)setting(gpu, "xids_of", (uint64_t)gpu)), XID_EVENT, code, NO_INSTANCE, NO_INSTANCE};
    return SUCCESS;
}
