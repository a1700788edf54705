// Prints the machine's copy bandwidth (bytes read plus written a second), how fast it reads main
// memory, and its multiply-add peaks (operations a second) in f32, bf16 and int8, each the best of
// several runs on every core. The last two are measured with AVX-512 only, and are 0 elsewhere.
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif

// Enough independent chains to hide the latency of every multiply-add unit.
#ifdef __aarch64__
#define CHAINS 24
#else
#define CHAINS 12
#endif

// Runs are long, because a thread can start milliseconds late.
enum { COPY_BYTES = 16 << 20, COPIES = 400, STEPS = 80000000, RUNS = 3, MAX_THREADS = 1024 };
enum { READ_BYTES = 512 << 20, READS = 8, STREAMS = 4 };

typedef float vector __attribute__((vector_size(LANES * sizeof(float))));

static size_t threads;
static char *source, *target;
static vector *large;
static volatile float opaque = 0.5f;

// Linux can leave two new threads on one core for a whole run, which would halve the limit.
static void take_own_core(size_t thread) {
#ifdef __linux__
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof cores, &cores)) return;
    size_t index = 0;
    for (int core = 0; core < CPU_SETSIZE; core++)
        if (CPU_ISSET(core, &cores) && index++ != thread) CPU_CLR(core, &cores);
    sched_setaffinity(0, sizeof cores, &cores);
#else
    (void)thread;
#endif
}

static void *copy(void *thread) {
    take_own_core((size_t)thread);
    size_t share = COPY_BYTES / threads, start = (size_t)thread * share;
    for (int i = 0; i < COPIES; i++) {
        memcpy(target + start, source + start, share);
        __asm__ volatile("" ::: "memory");
    }
    return NULL;
}

// Several streams keep more requests in flight than one.
static void *read_memory(void *thread) {
    take_own_core((size_t)thread);
    size_t length = READ_BYTES / sizeof(vector) / threads / STREAMS;
    const vector *start = large + (size_t)thread * STREAMS * length;
    vector sum = {0};
    for (int i = 0; i < READS; i++)
        for (size_t at = 0; at < length; at++) {
            vector row = {0};
#pragma GCC unroll 4
            for (int s = 0; s < STREAMS; s++) row += start[s * length + at];
            sum += row;
        }
    volatile vector kept = sum;
    (void)kept;
    return NULL;
}

// Defines a thread's work of repeating `step`, a statement on `chain` and `factor`.
#define REPEATING(name, step)                                            \
    static void *name(void *thread) {                                    \
        take_own_core((size_t)thread);                                   \
        vector factor = (vector){0} + opaque, chains[CHAINS];            \
        for (int c = 0; c < CHAINS; c++) chains[c] = factor + (float)c;  \
        for (int i = 0; i < STEPS; i++) {                                \
            _Pragma("GCC unroll 24") for (int c = 0; c < CHAINS; c++) {  \
                vector chain = chains[c];                                \
                step;                                                    \
                chains[c] = chain;                                       \
            }                                                            \
        }                                                                \
        for (int c = 1; c < CHAINS; c++) chains[0] += chains[c];         \
        volatile vector kept = chains[0];                                \
        (void)kept;                                                      \
        return thread;                                                   \
    }

REPEATING(f32_products, chain = chain * factor + factor)
// Assembly lets the one vector type serve for these too.
#ifdef __AVX512BF16__
REPEATING(bf16_products, __asm__("vdpbf16ps %1, %1, %0" : "+v"(chain) : "v"(factor)))
#endif
#ifdef __AVX512VNNI__
REPEATING(int8_products, __asm__("vpdpbusd %1, %1, %0" : "+v"(chain) : "v"(factor)))
#endif

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static double best_seconds(void *(*work)(void *)) {
    double best = 1e9;
    for (int run = 0; run < RUNS; run++) {
        pthread_t ids[MAX_THREADS];
        double start = now();
        for (size_t t = 0; t < threads; t++)
            if (pthread_create(&ids[t], NULL, work, (void *)t)) abort();
        for (size_t t = 0; t < threads; t++) pthread_join(ids[t], NULL);
        double seconds = now() - start;
        if (seconds < best) best = seconds;
    }
    return best;
}

static double peak(void *(*work)(void *), int products_per_lane) {
    return 2.0 * products_per_lane * LANES * CHAINS * STEPS * threads / best_seconds(work);
}

int main(int argc, char **argv) {
    threads = argc == 2 ? strtoul(argv[1], NULL, 10) : 0;
    source = malloc(COPY_BYTES);
    target = malloc(COPY_BYTES);
    large = aligned_alloc(sizeof(vector), READ_BYTES);
    if (threads == 0 || threads > MAX_THREADS || !source || !target || !large) {
        fprintf(stderr, "usage: limits THREADS\n");
        return 1;
    }
    memset(source, 1, COPY_BYTES);
    double bandwidth = 2.0 * COPY_BYTES * COPIES / best_seconds(copy);
    double f32 = peak(f32_products, 1), bf16 = 0, int8 = 0;
#ifdef __AVX512BF16__
    bf16 = peak(bf16_products, 2);
#endif
#ifdef __AVX512VNNI__
    int8 = peak(int8_products, 4);
#endif
    memset(large, 0x3f, READ_BYTES);
    double reading = (double)READ_BYTES * READS / best_seconds(read_memory);
    printf("%.0f %.0f %.0f %.0f %.0f\n", bandwidth, reading, f32, bf16, int8);
}
