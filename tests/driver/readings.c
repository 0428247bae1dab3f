/* Gauges, counters, field values and GPM. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "standin.h"

#define GAUGE(name, key, otherwise)                                  \
    int nvmlDeviceGet##name(const Device *device, uint32_t *out) { \
        ENTER_GPU(device);                                           \
        return number32(device->gpu, key, otherwise, out);           \
    }

enum { IDLE_POWER_MW = 70000, NVLINKS = 12 };

GAUGE(PowerUsage, "power_mw", IDLE_POWER_MW)
GAUGE(EnforcedPowerLimit, "power_limit_mw", 500000)
GAUGE(PowerManagementLimit, "power_limit_mw", 500000)
GAUGE(PerformanceState, "pstate", 0)
GAUGE(NumFans, "fans", 0)
GAUGE(CurrPcieLinkGeneration, "pcie_gen", 5)
GAUGE(MaxPcieLinkGeneration, "pcie_gen_max", 5)
GAUGE(CurrPcieLinkWidth, "pcie_width", 16)
GAUGE(MaxPcieLinkWidth, "pcie_width_max", 16)
GAUGE(PcieReplayCounter, "pcie_replays", 0)

int nvmlDeviceGetUtilizationRates(const Device *device, uint32_t *gpu_and_memory) {
    ENTER_WITHOUT_MIG(device);
    CHECK(number32(device->gpu, "util", 0, &gpu_and_memory[0]));
    return number32(device->gpu, "mem_util", 0, &gpu_and_memory[1]);
}

int nvmlDeviceGetEncoderUtilization(const Device *device, uint32_t *percent, uint32_t *period_us) {
    ENTER_WITHOUT_MIG(device);
    *period_us = 200000;
    return number32(device->gpu, "encoder_util", 0, percent);
}

int nvmlDeviceGetDecoderUtilization(const Device *device, uint32_t *percent, uint32_t *period_us) {
    ENTER_WITHOUT_MIG(device);
    *period_us = 200000;
    return number32(device->gpu, "decoder_util", 0, percent);
}

typedef struct {
    uint32_t version;
    uint64_t total, reserved, free, used;
} Memory;

static int memory(const Device *device, Memory *out) {
    Instance mig;
    uint64_t total, reserved = 0, used;
    if (instance(device->gpu, device->slot, &mig)) {
        total = mig.total_mib, used = mig.used_mib;
    } else {
        CHECK(number(device->gpu, "mem_total_mib", 81920, &total));
        CHECK(number(device->gpu, "mem_reserved_mib", 512, &reserved));
        CHECK(number(device->gpu, "mem_used_mib", 0, &used));
    }
    *out = (Memory){out->version, total * MIB, reserved * MIB, (total - reserved - used) * MIB, used * MIB};
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(const Device *device, Memory *out) {
    ENTER_ANY(device);
    return out->version == (sizeof *out | 2 << 24) ? memory(device, out) : VERSION_MISMATCH;
}

int nvmlDeviceGetMemoryInfo(const Device *device, uint64_t *total_free_used) {
    Memory parts = {0};
    ENTER_ANY(device);
    CHECK(memory(device, &parts));
    total_free_used[0] = parts.total, total_free_used[1] = parts.free, total_free_used[2] = parts.used + parts.reserved;
    return SUCCESS;
}

int nvmlDeviceGetTemperature(const Device *device, uint32_t sensor, uint32_t *out) {
    ENTER_GPU(device);
    return sensor == 0 ? number32(device->gpu, "temp", 40, out) : INVALID_ARGUMENT;
}

int nvmlDeviceGetTemperatureV(const Device *device, uint32_t *version_sensor_value) {
    ENTER_GPU(device);
    if (version_sensor_value[0] != (12 | 1 << 24)) return VERSION_MISMATCH;
    return number32(device->gpu, "temp", 40, &version_sensor_value[2]);
}

int nvmlDeviceGetClockInfo(const Device *device, uint32_t domain, uint32_t *out) {
    ENTER_GPU(device);
    return domain == 2 ? number32(device->gpu, "mem_mhz", 2600, out) : number32(device->gpu, "sm_mhz", 1900, out);
}

int nvmlDeviceGetMaxClockInfo(const Device *device, uint32_t domain, uint32_t *out) {
    ENTER_GPU(device);
    return domain == 2 ? number32(device->gpu, "mem_mhz", 2600, out) : number32(device->gpu, "sm_max_mhz", 1900, out);
}

int nvmlDeviceGetFanSpeed_v2(const Device *device, uint32_t fan, uint32_t *out) {
    char key[24];
    ENTER_GPU(device);
    if (fan >= setting(device->gpu, "fans", 0)) return NOT_SUPPORTED;
    snprintf(key, sizeof key, "fan%u", fan);
    return number32(device->gpu, key, 30, out);
}

int nvmlDeviceGetCurrentClocksEventReasons(const Device *device, uint64_t *out) {
    ENTER_GPU(device);
    return number(device->gpu, "throttle", 0, out);
}

int nvmlDeviceGetCurrentClocksThrottleReasons(const Device *device, uint64_t *out) {
    ENTER_GPU(device);
    return number(device->gpu, "throttle", 0, out);
}

int nvmlDeviceGetTotalEnergyConsumption(const Device *device, uint64_t *out) {
    ENTER_GPU(device);
    return counter(device->gpu, "energy_mj", ENERGY, (double)setting(device->gpu, "power_mw", IDLE_POWER_MW), out);
}

int nvmlDeviceGetPcieThroughput(const Device *device, uint32_t is_receive, uint32_t *out) {
    ENTER_GPU(device);
    usleep(20000);
    return number32(device->gpu, is_receive ? "pcie_rx_kib_s" : "pcie_tx_kib_s", 0, out);
}

int nvmlDeviceGetNvLinkState(const Device *device, uint32_t link, uint32_t *is_up) {
    ENTER_GPU(device);
    if (link >= setting(device->gpu, "nvlinks", NVLINKS)) return INVALID_ARGUMENT;
    *is_up = link >= setting(device->gpu, "nvlinks_down", 0);
    return SUCCESS;
}

typedef struct {
    uint32_t id, scope;
    int64_t timestamp, latency_us;
    uint32_t type;
    int status;
    union {
        double real;
        uint64_t whole;
    } value;
} Field;

static int nvlink_kib(int gpu, int which, uint32_t scope, uint64_t *out) {
    uint64_t links = setting(gpu, "nvlinks", NVLINKS), mib_per_second;
    if (links == 0) return NOT_SUPPORTED;
    CHECK(number(gpu, which == NVLINK_TX ? "nvlink_tx_mib_s" : "nvlink_rx_mib_s", 0, &mib_per_second));
    CHECK(counter(gpu, "nvlink_kib", which, 1024.0 * (double)mib_per_second, out));
    if (scope != UINT32_MAX) *out /= links;
    return SUCCESS;
}

static int throttled_ns(int gpu, const char *key, int which, uint64_t bit, uint64_t *out) {
    return counter(gpu, key, which, (setting(gpu, "throttle", 0) & bit) ? 1e9 : 0, out);
}

static int field(int gpu, uint32_t id, uint32_t scope, uint64_t *out) {
    char key[24];
    snprintf(key, sizeof key, "field%u", id);
    if (scripted(gpu, key)) return number(gpu, key, 0, out);
    uint32_t first_slowdown = driver_is_at_least(580, 82) ? 269 : 251;
    if (id == first_slowdown) return throttled_ns(gpu, "sw_thermal_ns", SW_THERMAL_NS, 0x20, out);
    if (id == first_slowdown + 1) return throttled_ns(gpu, "hw_thermal_ns", HW_THERMAL_NS, 0x40, out);
    if (id == first_slowdown + 2) return throttled_ns(gpu, "power_brake_ns", POWER_BRAKE_NS, 0x80, out);
    if (id >= 142 && id <= 145 && mig_is_on(gpu)) return NOT_SUPPORTED;
    switch (id) {
    case 3: return number(gpu, "ecc_corrected", 0, out);
    case 4: return number(gpu, "ecc_uncorrected", 0, out);
    case 5: return number(gpu, "ecc_corrected_lifetime", 0, out);
    case 6: return number(gpu, "ecc_uncorrected_lifetime", 0, out);
    case 74: return throttled_ns(gpu, "power_cap_ns", POWER_CAP_NS, 0x4, out);
    case 82: return number(gpu, "mem_temp", 45, out);
    case 91: return number(gpu, "nvlinks", NVLINKS, out);
    case 138: return nvlink_kib(gpu, NVLINK_TX, scope, out);
    case 139: return nvlink_kib(gpu, NVLINK_RX, scope, out);
    case 142: return number(gpu, "remapped_correctable", 0, out);
    case 143: return number(gpu, "remapped_uncorrectable", 0, out);
    case 144: return number(gpu, "remap_pending", 0, out);
    case 145: return number(gpu, "remap_failed", 0, out);
    case 161: return number(gpu, "nvlink_errors_per_link", 0, out);
    case 186: return number(gpu, scripted(gpu, "power_instant_mw") ? "power_instant_mw" : "power_mw", IDLE_POWER_MW, out);
    case 230: return number(gpu, "recovery_action", 0, out);
    default: return NOT_SUPPORTED;
    }
}

int nvmlDeviceGetFieldValues(const Device *device, int count, Field *fields) {
    ENTER_GPU(device);
    for (Field *one = fields; one < fields + count; one++) {
        one->timestamp = (int64_t)epoch_us(), one->latency_us = 0, one->value.whole = 0;
        one->type = (uint32_t)setting(device->gpu, "field_type", 3);
        one->status = field(device->gpu, one->id, one->scope, &one->value.whole);
        if (one->type == 0 && !setting(device->gpu, "field_mistagged", 0)) one->value.real = (double)one->value.whole;
    }
    return SUCCESS;
}

typedef struct {
    Device of;
    uint64_t taken_us;
} GpmSample;

typedef struct {
    uint32_t id;
    int status;
    double value;
    const char *names[3];
} GpmMetric;

typedef struct {
    uint32_t version, count;
    const GpmSample *before, *after;
    GpmMetric metrics[];
} GpmRequest;

int nvmlGpmQueryDeviceSupport(const Device *device, uint32_t *version_and_answer) {
    ENTER_ANY(device);
    return version_and_answer[0] == 1 ? number32(device->gpu, "gpm", 0, &version_and_answer[1]) : VERSION_MISMATCH;
}

int nvmlGpmSampleAlloc(GpmSample **out) {
    ENTER_SYSTEM();
    *out = calloc(1, sizeof **out);
    return SUCCESS;
}

int nvmlGpmSampleFree(GpmSample *sample) {
    free(sample);
    return SUCCESS;
}

int nvmlGpmSampleGet(const Device *device, GpmSample *out) {
    ENTER_WITHOUT_MIG(device);
    *out = (GpmSample){*device, epoch_us()};
    return SUCCESS;
}

int nvmlGpmMigSampleGet(const Device *device, uint32_t gpu_instance, GpmSample *out) {
    Instance mig;
    ENTER_GPU(device);
    for (int slot = 0; slot < MIG_SLOTS; slot++) {
        if (instance(device->gpu, slot, &mig) && mig.gpu_instance == gpu_instance) {
            *out = (GpmSample){{device->gpu, slot}, epoch_us()};
            return SUCCESS;
        }
    }
    return INVALID_ARGUMENT;
}

int nvmlGpmMetricsGet(GpmRequest *request) {
    const Device *of = &request->after->of;
    CHECK(enter(of, __func__));
    if (request->version != 1) return VERSION_MISMATCH;
    for (GpmMetric *metric = request->metrics; metric < request->metrics + request->count; metric++) {
        char key[40], value[TEXT_SIZE] = "";
        if (of->slot == WHOLE_GPU)
            snprintf(key, sizeof key, "gpm%u", metric->id);
        else
            snprintf(key, sizeof key, "mig%d.gpm%u", of->slot, metric->id);
        bool too_close = request->after->taken_us - request->before->taken_us <= 100000;
        metric->status = too_close ? NO_DATA : text(of->gpu, key, "0", value, sizeof value);
        metric->value = atof(value);
        metric->names[0] = metric->names[1] = metric->names[2] = "";
    }
    return SUCCESS;
}
