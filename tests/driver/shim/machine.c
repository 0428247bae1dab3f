/* Preloaded into a program, this moves its clocks and its system folders. README.md has the settings. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define SECOND_NS INT64_C(1000000000)

/* Mapped from a file, so that a test can move them while the program runs. */
typedef struct {
    int64_t stepped_ms, suspended_ms;
} Offsets;

static const volatile Offsets *offsets;
static int64_t speed = 1, began_ns, frozen_ms;
static int (*real_clock_gettime)(clockid_t, struct timespec *);
static long (*real_syscall)(long, ...);
static int (*real_clock_nanosleep)(clockid_t, int, const struct timespec *, struct timespec *);

static int64_t nanoseconds(struct timespec time) { return time.tv_sec * SECOND_NS + time.tv_nsec; }

static struct timespec timespec_of(int64_t ns) { return (struct timespec){ns / SECOND_NS, ns % SECOND_NS}; }

static int64_t real_ns(clockid_t clock) {
    struct timespec now;
    real_clock_gettime(clock, &now);
    return nanoseconds(now);
}

__attribute__((constructor)) static void set_up(void) {
    real_clock_gettime = dlsym(RTLD_NEXT, "clock_gettime");
    real_clock_nanosleep = dlsym(RTLD_NEXT, "clock_nanosleep");
    real_syscall = dlsym(RTLD_NEXT, "syscall");
    began_ns = real_ns(CLOCK_MONOTONIC);
    const char *factor = getenv("SHIM_SPEED"), *path = getenv("SHIM_CLOCKS"), *now = getenv("SHIM_NOW");
    if (factor) speed = atoi(factor);
    if (now) frozen_ms = atoll(now);
    int file = path ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    if (file < 0) return;
    offsets = mmap(NULL, sizeof *offsets, PROT_READ, MAP_SHARED, file, 0);
    close(file);
}

static int64_t shifted_ns(clockid_t clock) {
    if (frozen_ms && clock == CLOCK_REALTIME) return frozen_ms * 1000000;
    int64_t now = real_ns(clock);
    if (clock != CLOCK_REALTIME && clock != CLOCK_MONOTONIC && clock != CLOCK_BOOTTIME) return now;
    now += (real_ns(CLOCK_MONOTONIC) - began_ns) * (speed - 1);
    if (offsets && clock != CLOCK_MONOTONIC) now += offsets->suspended_ms * 1000000;
    if (offsets && clock == CLOCK_REALTIME) now += offsets->stepped_ms * 1000000;
    return now;
}

int clock_gettime(clockid_t clock, struct timespec *out) {
    if (!real_clock_gettime) set_up();
    *out = timespec_of(shifted_ns(clock));
    return 0;
}

/* A timeout by the program's clock, as one by the machine's. */
static struct timespec unshifted(clockid_t clock, int is_deadline, const struct timespec *timeout) {
    /* A wait of years is one without end, and would overflow. */
    if (speed == 1 || timeout->tv_sec > INT32_MAX) return *timeout;
    int64_t left = nanoseconds(*timeout) - (is_deadline ? shifted_ns(clock) : 0);
    return timespec_of((left > 0 ? left / speed : 0) + (is_deadline ? real_ns(clock) : 0));
}

int clock_nanosleep(clockid_t clock, int flags, const struct timespec *timeout, struct timespec *left) {
    struct timespec real = unshifted(clock, flags & TIMER_ABSTIME, timeout);
    return real_clock_nanosleep(clock, flags, &real, left);
}

int nanosleep(const struct timespec *timeout, struct timespec *left) {
    return clock_nanosleep(CLOCK_MONOTONIC, 0, timeout, left) == 0 ? 0 : -1;
}

int usleep(useconds_t us) {
    struct timespec timeout = timespec_of((int64_t)us * 1000);
    return nanosleep(&timeout, NULL);
}

/* Rust's timed waits are futex calls that go through this. */
long syscall(long call, ...) {
    long arguments[6];
    struct timespec real;
    va_list given;
    va_start(given, call);
    for (int position = 0; position < 6; position++) arguments[position] = va_arg(given, long);
    va_end(given);
    if (!real_syscall) set_up();
    int operation = (int)arguments[1] & FUTEX_CMD_MASK;
    if (call == SYS_futex && (operation == FUTEX_WAIT || operation == FUTEX_WAIT_BITSET) && arguments[3] != 0) {
        real = unshifted(CLOCK_MONOTONIC, operation == FUTEX_WAIT_BITSET, (const struct timespec *)arguments[3]);
        arguments[3] = (long)&real;
    }
    return real_syscall(call, arguments[0], arguments[1], arguments[2], arguments[3], arguments[4], arguments[5]);
}

void *dlopen(const char *path, int flags) {
    void *(*real_dlopen)(const char *, int) = dlsym(RTLD_NEXT, "dlopen");
    const char *root = getenv("SHIM_ROOT");
    char moved[PATH_MAX];
    if (!root || !path) return real_dlopen(path, flags);
    snprintf(moved, sizeof moved, "%s/%s", root, path);
    return real_dlopen(moved, flags);
}

/* So that tests with real processes run alike in a container, where the stand-in's PIDs are the container's own. */
ssize_t readlink(const char *path, char *target, size_t size) {
    ssize_t (*real_readlink)(const char *, char *, size_t) = dlsym(RTLD_NEXT, "readlink");
    if (!getenv("SHIM_HOST_PIDS") || strcmp(path, "/proc/self/ns/pid") != 0) return real_readlink(path, target, size);
    return snprintf(target, size, "pid:[4026531836]");
}
