/* Starting and stopping, handles, identities and MIG. */
#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "standin.h"

enum { NO_GPUS = 1 };

static atomic_int users;
static Device handles[MAX_GPUS][1 + MIG_SLOTS];

__attribute__((constructor)) static void make_handles(void) {
    for (int gpu = 0; gpu < MAX_GPUS; gpu++)
        for (int slot = WHOLE_GPU; slot < MIG_SLOTS; slot++) handles[gpu][slot + 1] = (Device){gpu, slot};
}

const Device *handle_of(int gpu) { return handles[gpu % MAX_GPUS]; }

static uint32_t gpu_count(void) {
    uint64_t count = setting(SYSTEM, "gpus", 1);
    return count < MAX_GPUS ? (uint32_t)count : MAX_GPUS;
}

bool instance(int gpu, int slot, Instance *out) {
    char key[16], value[TEXT_SIZE];
    snprintf(key, sizeof key, "mig%d", slot);
    return text(gpu, key, "", value, sizeof value) == SUCCESS &&
           sscanf(value, "%15s %" SCNu32 " %" SCNu32 " %" SCNu64 " %" SCNu64, out->profile, &out->gpu_instance,
                  &out->compute_instance, &out->total_mib, &out->used_mib) == 5;
}

bool mig_is_on(int gpu) { return setting(gpu, "mig", 0) != 0; }

int enter(const Device *device, const char *symbol) {
    Instance unused;
    CHECK(arrive(device ? device->gpu : SYSTEM, symbol));
    if (users == 0) return UNINITIALIZED;
    if (!device) return SUCCESS;
    if ((uint32_t)device->gpu >= gpu_count()) return GPU_IS_LOST;
    if (device->slot == WHOLE_GPU) return SUCCESS;
    return mig_is_on(device->gpu) && instance(device->gpu, device->slot, &unused) ? SUCCESS : INVALID_ARGUMENT;
}

/* Both ways of starting are traced and scripted under one name. Only with NO_GPUS does it start without a GPU. */
int nvmlInitWithFlags(uint32_t flags) {
    CHECK(arrive(SYSTEM, "nvmlInit_v2"));
    if (setting(SYSTEM, "stub", 0)) {
        printf("WARNING: this is a stub library, for linking only\n");
        fflush(stdout);
        return DRIVER_NOT_LOADED;
    }
    if (gpu_count() == 0 && !(flags & NO_GPUS)) return DRIVER_NOT_LOADED;
    users++;
    return SUCCESS;
}

int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }

int nvmlShutdown(void) {
    /* It lets go even where the script makes it fail. */
    int status = enter(NULL, __func__);
    if (users > 0) users--;
    return status;
}

const char *nvmlErrorString(int status) { return status == SUCCESS ? "Success" : "Scripted error"; }

static int driver_version(char *out, unsigned size) { return text(SYSTEM, "driver", "570.124.06", out, size); }

bool driver_is_at_least(unsigned major, unsigned minor) {
    char version[TEXT_SIZE];
    unsigned own_major, own_minor;
    return driver_version(version, sizeof version) == SUCCESS && sscanf(version, "%u.%u", &own_major, &own_minor) == 2 &&
           (own_major > major || (own_major == major && own_minor >= minor));
}

int nvmlSystemGetDriverVersion(char *out, unsigned size) {
    ENTER_SYSTEM();
    return driver_version(out, size);
}

int nvmlSystemGetCudaDriverVersion_v2(uint32_t *out) {
    ENTER_SYSTEM();
    return number32(SYSTEM, "cuda", 12080, out);
}

int nvmlDeviceGetCount_v2(uint32_t *out) {
    ENTER_SYSTEM();
    *out = gpu_count();
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(uint32_t index, Device **out) {
    if (index >= gpu_count()) return INVALID_ARGUMENT;
    ENTER_ANY(handles[index]);
    *out = handles[index];
    return SUCCESS;
}

/* The physical board at an index, which gives it its UUID, serial and address. */
static unsigned board(const Device *device) { return (unsigned)setting(device->gpu, "board", (uint64_t)device->gpu); }

int nvmlDeviceGetUUID(const Device *device, char *out, unsigned size) {
    Instance mig;
    ENTER_ANY(device);
    if (device->slot != WHOLE_GPU && instance(device->gpu, device->slot, &mig))
        snprintf(out, size, "MIG-57a9d000-%04x-4000-8000-%06x%06x", board(device), mig.gpu_instance, mig.compute_instance);
    else
        snprintf(out, size, "GPU-57a9d000-0000-4000-8000-%012x", board(device));
    return SUCCESS;
}

int nvmlDeviceGetName(const Device *device, char *out, unsigned size) {
    Instance mig;
    ENTER_ANY(device);
    CHECK(text(device->gpu, "name", "Stand-in SXM 80GB", out, size));
    if (device->slot != WHOLE_GPU && instance(device->gpu, device->slot, &mig))
        snprintf(out + strlen(out), size - strlen(out), " MIG %s", mig.profile);
    return SUCCESS;
}

int nvmlDeviceGetSerial(const Device *device, char *out, unsigned size) {
    ENTER_GPU(device);
    snprintf(out, size, "5700%04u", board(device));
    return SUCCESS;
}

typedef struct {
    char legacy_bus_id[16];
    uint32_t domain, bus, device, device_id, subsystem_id;
    char bus_id[32];
} PciInfo;

int nvmlDeviceGetPciInfo_v3(const Device *device, PciInfo *out) {
    ENTER_GPU(device);
    *out = (PciInfo){.domain = 0, .bus = (0xa0 + board(device)) & 0xff, .device = 0, .device_id = 0x10de, .subsystem_id = 0};
    snprintf(out->legacy_bus_id, sizeof out->legacy_bus_id, "0000:%02X:00.0", out->bus);
    snprintf(out->bus_id, sizeof out->bus_id, "00000000:%02X:00.0", out->bus);
    return SUCCESS;
}

int nvmlDeviceGetMigMode(const Device *device, uint32_t *now, uint32_t *pending) {
    ENTER_GPU(device);
    *now = *pending = mig_is_on(device->gpu);
    return SUCCESS;
}

int nvmlDeviceIsMigDeviceHandle(const Device *device, uint32_t *out) {
    ENTER_ANY(device);
    *out = device->slot != WHOLE_GPU;
    return SUCCESS;
}

int nvmlDeviceGetMaxMigDeviceCount(const Device *device, uint32_t *out) {
    ENTER_GPU(device);
    *out = MIG_SLOTS;
    return SUCCESS;
}

int nvmlDeviceGetMigDeviceHandleByIndex(const Device *device, uint32_t slot, Device **out) {
    Instance unused;
    ENTER_GPU(device);
    if (slot >= MIG_SLOTS) return INVALID_ARGUMENT;
    if (!mig_is_on(device->gpu) || !instance(device->gpu, (int)slot, &unused)) return NOT_FOUND;
    *out = &handles[device->gpu][slot + 1];
    return SUCCESS;
}

int nvmlDeviceGetGpuInstanceId(const Device *device, uint32_t *out) {
    Instance mig;
    ENTER_ANY(device);
    if (!instance(device->gpu, device->slot, &mig)) return NOT_SUPPORTED;
    *out = mig.gpu_instance;
    return SUCCESS;
}

int nvmlDeviceGetComputeInstanceId(const Device *device, uint32_t *out) {
    Instance mig;
    ENTER_ANY(device);
    if (!instance(device->gpu, device->slot, &mig)) return NOT_SUPPORTED;
    *out = mig.compute_instance;
    return SUCCESS;
}
