// programs FILE OUTPUTS [gpu]. Runs the kept version 1 file, whose inputs and outputs its Rust test describes.

#include <math.h>
#include <pthread.h>

#include "check.h"

enum { TOKENS = 8, WIDTH = 16, WORDS = 10, THREADS = 4, RUNS = 5 };

typedef struct {
  float y[TOKENS * WIDTH];
  int32_t order[WORDS];
} outputs_t;

static const char *path;
static ex_cubecl_device_t device;
static ex_cubecl_program_handle_t program;
static ex_cubecl_buffer_handle_t ids, x;
static float x_values[TOKENS * WIDTH];
static outputs_t *expected;

static int is_expected(const float *y, size_t row_stride) {
  for (size_t at = 0; at < TOKENS * WIDTH; at++) {
    if (!(fabsf(y[at / WIDTH * row_stride + at % WIDTH] - expected->y[at]) <= 1e-5f)) return 0;
  }
  return 1;
}

static void run_and_check(ex_cubecl_program_handle_t which, ex_cubecl_buffer_handle_t outputs[2]) {
  float y[TOKENS * WIDTH];
  OK(ex_cubecl_program_run(which, HANDLES(ids, x), outputs, 2));
  OK(ex_cubecl_buffer_read(outputs[0], (uint8_t *)y, sizeof y));
  CHECK(is_expected(y, WIDTH) && holds(outputs[1], expected->order, sizeof expected->order));
}

static void it_describes_itself(void) {
  size_t inputs, outputs;
  ex_cubecl_tensor_info_t info;
  OK(ex_cubecl_program_counts(program, &inputs, &outputs));
  CHECK(inputs == 2 && outputs == 2);
  OK(ex_cubecl_program_input(program, 1, &info));
  CHECK(info.dtype == EX_CUBECL_DTYPE_F32 && info.ndim == 2 && info.shape[0] == TOKENS && info.shape[1] == WIDTH);
  OK(ex_cubecl_program_output(program, 1, &info));
  CHECK(info.dtype == EX_CUBECL_DTYPE_S32 && info.size == sizeof expected->order && info.device == device);
  REFUSED(ex_cubecl_program_output(program, 2, &info), "there is no output 2");
}

// The first run allocates the outputs, and the others fill them.
static void *run_again_and_again(void *unused) {
  ex_cubecl_buffer_handle_t outputs[2] = {0, 0};
  for (int run = 0; run < RUNS; run++) run_and_check(program, outputs);
  free_buffers(outputs, 2);
  return unused;
}

static void threads_share_it(void) {
  pthread_t threads[THREADS];
  for (int at = 0; at < THREADS; at++) CHECK(!pthread_create(&threads[at], NULL, run_again_and_again, NULL));
  for (int at = 0; at < THREADS; at++) CHECK(!pthread_join(threads[at], NULL));
}

static void it_works_on_the_callers_memory(void) {
  float in_place[TOKENS * WIDTH], spaced[TOKENS * (WIDTH + 1)] = {0};
  int32_t order[WORDS];
  memcpy(in_place, x_values, sizeof in_place);
  ex_cubecl_buffer_handle_t both = ex_cubecl_buffer_wrap(in_place, SHAPE(1, TOKENS, WIDTH), 0, 0, NULL, NULL);
  ex_cubecl_buffer_handle_t rows = ex_cubecl_buffer_wrap(spaced, SHAPE(TOKENS, WIDTH), 0, 4 * (WIDTH + 1), NULL, NULL);
  ex_cubecl_buffer_handle_t dense = ex_cubecl_buffer_wrap(order, SHAPE(WORDS), EX_CUBECL_DTYPE_S32, 0, NULL, NULL);

  OK(ex_cubecl_program_run(program, HANDLES(ids, both), HANDLES(rows, dense)));
  CHECK(is_expected(spaced, WIDTH + 1) && spaced[WIDTH] == 0 && !memcmp(order, expected->order, sizeof order));
  CHECK(!memcmp(in_place, x_values, sizeof in_place));
  OK(ex_cubecl_program_run(program, HANDLES(ids, both), HANDLES(both, dense)));
  CHECK(is_expected(in_place, WIDTH));
  // The input has changed, and nothing about it was remembered.
  OK(ex_cubecl_program_run(program, HANDLES(ids, both), HANDLES(rows, dense)));
  CHECK(!is_expected(spaced, WIDTH + 1));
  free_buffers(HANDLES(both, rows, dense));
}

static void it_loads_from_memory(void) {
  size_t size;
  int releases = 0;
  uint8_t *bytes = read_file(path, &size);
  ex_cubecl_buffer_handle_t outputs[2] = {0, 0};
  ex_cubecl_program_handle_t wrapped = ex_cubecl_program_wrap(bytes, size, device, count_release, &releases);
  ex_cubecl_program_handle_t copied = ex_cubecl_program_load_memory(bytes, size, device);
  run_and_check(wrapped, outputs);
  CHECK(releases == 0);
  OK(ex_cubecl_program_free(wrapped));
  CHECK(releases == 1);

  NO_HANDLE(ex_cubecl_program_wrap(bytes, size - 1, device, count_release, &releases), "truncated");
  bytes[size - 1] ^= 1;
  NO_HANDLE(ex_cubecl_program_load_memory(bytes, size, device), "checksum");
  CHECK(releases == 1);
  free(bytes);
  run_and_check(copied, outputs);
  OK(ex_cubecl_program_free(copied));
  free_buffers(outputs, 2);
}

static void bad_arguments_are_refused(void) {
  ex_cubecl_buffer_handle_t outputs[2] = {0, 0};
  ex_cubecl_buffer_handle_t too_short = ex_cubecl_buffer_zeros(SHAPE(WORDS - 1), EX_CUBECL_DTYPE_S32, device);
  NO_HANDLE(ex_cubecl_program_load(NULL, device), "`path` is null");
  NO_HANDLE(ex_cubecl_program_load("no such file", device), "cannot read no such file");
  NO_HANDLE(ex_cubecl_program_load(path, 2), "not a device");
  NO_HANDLE(ex_cubecl_program_load_memory(NULL, 100, device), "`data` is null");
  REFUSED(ex_cubecl_program_run(program, HANDLES(ids), outputs, 2), "expected 2 inputs and 2 outputs, got 1 and 2");
  REFUSED(ex_cubecl_program_run(program, HANDLES(ids, x), outputs, 1), "got 2 and 1");
  REFUSED(ex_cubecl_program_run(program, NULL, 2, outputs, 2), "`inputs` is null");
  REFUSED(ex_cubecl_program_run(program, HANDLES(ids, x), NULL, 2), "`outputs` is null");
  REFUSED(ex_cubecl_program_run(program, HANDLES(x, ids), outputs, 2), "expected input 0 to be a s32[8]");
  outputs[1] = too_short;
  REFUSED(ex_cubecl_program_run(program, HANDLES(ids, x), outputs, 2), "expected output 1 to be a s32[10]");
  OK(ex_cubecl_buffer_free(too_short));
  REFUSED(ex_cubecl_program_run(program, HANDLES(ids, x), outputs, 2), "it was freed");
  CHECK(outputs[0] == 0);
}

int main(int argc, char **argv) {
  size_t size, live, pooled;
  int32_t id_values[TOKENS];
  CHECK(argc >= 3);
  path = argv[1];
  expected = read_file(argv[2], &size);
  device = argc > 3 ? EX_CUBECL_DEVICE_GPU : EX_CUBECL_DEVICE_CPU;
  for (int at = 0; at < TOKENS; at++) id_values[at] = at * 3 % WORDS;
  for (int at = 0; at < TOKENS * WIDTH; at++) x_values[at] = (float)(at % 7 - 3) / 4;
  ids = ex_cubecl_buffer_new((uint8_t *)id_values, SHAPE(TOKENS), EX_CUBECL_DTYPE_S32);
  x = ex_cubecl_buffer_new((uint8_t *)x_values, SHAPE(TOKENS, WIDTH), EX_CUBECL_DTYPE_F32);
  program = ex_cubecl_program_load(path, device);
  if (!program && last_error_has("no GPU adapter")) return SKIPPED;
  CHECK(program && size == sizeof *expected);

  it_describes_itself();
  threads_share_it();
  it_works_on_the_callers_memory();
  it_loads_from_memory();
  bad_arguments_are_refused();

  OK(ex_cubecl_program_free(program));
  REFUSED(ex_cubecl_program_run(program, HANDLES(ids, x), HANDLES(0, 0)), "not a program's handle");
  free_buffers(HANDLES(ids, x));
  free(expected);
  OK(ex_cubecl_memory(device, &live, &pooled));
  CHECK(live == 0);
}
