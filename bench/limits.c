// Prints the machine's copy bandwidth (bytes read plus written a second), its f32 multiply-add peak
// (operations a second) and how fast it reads main memory, each the best of several runs on every core.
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

static void *multiply_add(void *thread) {
    take_own_core((size_t)thread);
    vector factor = (vector){0} + opaque, chains[CHAINS];
    for (int c = 0; c < CHAINS; c++) chains[c] = factor + (float)c;
    for (int i = 0; i < STEPS; i++) {
#pragma GCC unroll 24
        for (int c = 0; c < CHAINS; c++) chains[c] = chains[c] * factor + factor;
    }
    for (int c = 1; c < CHAINS; c++) chains[0] += chains[c];
    volatile vector kept = chains[0];
    (void)kept;
    return thread;
}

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
    double peak = 2.0 * LANES * CHAINS * STEPS * threads / best_seconds(multiply_add);
    memset(large, 0x3f, READ_BYTES);
    double reading = (double)READ_BYTES * READS / best_seconds(read_memory);
    printf("%.0f %.0f %.0f\n", bandwidth, peak, reading);
}
