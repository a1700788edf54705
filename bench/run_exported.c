// run_exported FILE cpu|gpu SECONDS INPUT... Runs an exported file as an app would, on memory of its own.
//
// Inputs are files of raw elements, and the first output goes to FILE.out. It prints nanoseconds to load and run
// once, the median nanoseconds of later runs, the largest allocation in bytes that those made, and their count.
// It needs the linker's --wrap for each function below.

#define _POSIX_C_SOURCE 200809L

#include <ex_cubecl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MAX_TENSORS = 16, MAX_RUNS = 100000 };

static atomic_size_t largest;

static void note(size_t size) {
  size_t known = largest;
  while (size > known && !atomic_compare_exchange_weak(&largest, &known, size)) {}
}

#define WATCH(type, name, parameters, arguments, size) \
  type __real_##name parameters;                       \
  type __wrap_##name parameters { return note(size), __real_##name arguments; }

WATCH(void *, malloc, (size_t size), (size), size)
WATCH(void *, calloc, (size_t count, size_t size), (count, size), count * size)
WATCH(void *, realloc, (void *old, size_t size), (old, size), size)
WATCH(int, posix_memalign, (void **out, size_t alignment, size_t size), (out, alignment, size), size)
WATCH(void *, mmap64, (void *at, size_t size, int access, int flags, int file, long offset),
      (at, size, access, flags, file, offset), size)

static void require(int holds) {
  char error[1024];
  if (holds) return;
  ex_cubecl_last_error(error, sizeof error);
  fprintf(stderr, "run_exported failed. %s\n", error);
  exit(1);
}

static long long now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static int ascending(const void *a, const void *b) {
  return (*(long long *)a > *(long long *)b) - (*(long long *)a < *(long long *)b);
}

static ex_cubecl_buffer_handle_t wrap(const ex_cubecl_tensor_info_t *info, void **memory) {
  require(!posix_memalign(memory, 64, info->size));
  return ex_cubecl_buffer_wrap(*memory, info->shape, info->ndim, info->dtype, 0, NULL, NULL);
}

int main(int argc, char **argv) {
  static long long times[MAX_RUNS];
  ex_cubecl_buffer_handle_t inputs[MAX_TENSORS], outputs[MAX_TENSORS];
  ex_cubecl_tensor_info_t info;
  size_t count = (size_t)argc - 4, runs = 0;
  char path[4096];
  void *memory;
  require(argc >= 4 && count <= MAX_TENSORS);

  long long started = now();
  ex_cubecl_device_t device = strcmp(argv[2], "gpu") ? EX_CUBECL_DEVICE_CPU : EX_CUBECL_DEVICE_GPU;
  ex_cubecl_program_handle_t program = ex_cubecl_program_load(argv[1], device);
  require(program != 0);
  for (size_t at = 0; at < count; at++) {
    FILE *file = fopen(argv[4 + at], "rb");
    require(file && !ex_cubecl_program_input(program, at, &info));
    inputs[at] = wrap(&info, &memory);
    require(fread(memory, 1, info.size, file) == info.size && !fclose(file));
  }
  // The first output is wrapped last, and so is the one that is written to the file.
  size_t results = 0;
  while (results < MAX_TENSORS && !ex_cubecl_program_output(program, results, &info)) results++;
  for (size_t at = results; at-- > 0;) {
    require(!ex_cubecl_program_output(program, at, &info));
    outputs[at] = wrap(&info, &memory);
  }
  require(!ex_cubecl_program_run(program, inputs, count, outputs, results));
  long long first = now() - started, deadline = now() + (long long)(atof(argv[3]) * 1e9);

  largest = 0;
  while (runs < MAX_RUNS && now() < deadline) {
    started = now();
    require(!ex_cubecl_program_run(program, inputs, count, outputs, results));
    times[runs++] = now() - started;
  }
  size_t allocated = largest;
  qsort(times, runs, sizeof *times, ascending);
  printf("%lld %lld %zu %zu\n", first, times[runs / 2], allocated, runs);

  snprintf(path, sizeof path, "%s.out", argv[1]);
  FILE *file = fopen(path, "wb");
  require(file && fwrite(memory, 1, info.size, file) == info.size && !fclose(file));
}
