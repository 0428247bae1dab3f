/* A stand-in for libnvidia-ml.so.1 that answers from a script. README.md lists the keys. */
#ifndef STANDIN_H
#define STANDIN_H

#include <stdbool.h>
#include <stdint.h>

enum {
    SUCCESS = 0,
    UNINITIALIZED = 1,
    INVALID_ARGUMENT = 2,
    NOT_SUPPORTED = 3,
    NOT_FOUND = 6,
    INSUFFICIENT_SIZE = 7,
    DRIVER_NOT_LOADED = 9,
    TIMEOUT = 10,
    GPU_IS_LOST = 15,
    NO_DATA = 21,
    VERSION_MISMATCH = 25,
};

enum { MAX_GPUS = 64, MIG_SLOTS = 7, SYSTEM = -1, WHOLE_GPU = -1, TEXT_SIZE = 96 };

#define MIB ((uint64_t)1 << 20)
#define NO_INSTANCE UINT32_MAX

/* What a handle points to. */
typedef struct {
    int gpu;
    int slot;
} Device;

typedef struct {
    uint32_t gpu_instance, compute_instance;
    uint64_t total_mib, used_mib;
    char profile[16];
} Instance;

#pragma GCC visibility push(hidden)

/* Each lookup takes a GPU's index, or SYSTEM. Those that return an int give the script's `error:N`, or SUCCESS. */
bool scripted(int gpu, const char *key);
int text(int gpu, const char *key, const char *otherwise, char *out, unsigned size);
int number(int gpu, const char *key, uint64_t otherwise, uint64_t *out);
int number32(int gpu, const char *key, uint32_t otherwise, uint32_t *out);
uint64_t setting(int gpu, const char *key, uint64_t otherwise);
/* The scripted value of `key`, or else a count that grows by `per_second`. */
int counter(int gpu, const char *key, int which, double per_second, uint64_t *out);
enum { ENERGY, NVLINK_TX, NVLINK_RX, POWER_CAP_NS, SW_THERMAL_NS, HW_THERMAL_NS, POWER_BRAKE_NS, COUNTERS };

/* Traces a call, and plays the delay or failure that is scripted for it. */
int arrive(int gpu, const char *symbol);
/* As `arrive`, for a call that needs nvmlInit first. `device` may be NULL. */
int enter(const Device *device, const char *symbol);
uint64_t epoch_us(void);
bool instance(int gpu, int slot, Instance *out);
const Device *handle_of(int gpu);
bool mig_is_on(int gpu);
bool driver_is_at_least(unsigned major, unsigned minor);

#pragma GCC visibility pop

#define CHECK(call)                         \
    do {                                    \
        int status = (call);                \
        if (status != SUCCESS) return status; \
    } while (0)
#define ENTER_SYSTEM() CHECK(enter(NULL, __func__))
/* For a call that takes a MIG handle too. */
#define ENTER_ANY(device) CHECK(enter(device, __func__))
#define ENTER_GPU(device) \
    ENTER_ANY(device);    \
    if ((device)->slot != WHOLE_GPU) return INVALID_ARGUMENT
#define ENTER_WITHOUT_MIG(device) \
    ENTER_GPU(device);            \
    if (mig_is_on((device)->gpu)) return NOT_SUPPORTED

#endif
