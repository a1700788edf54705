// kernels FILE OUTPUTS. Named kernels, commands and pipelines, one of which runs the kept version 1 file.

#include "check.h"

static ex_cubecl_buffer_handle_t floats(float a, float b, float c, float d) {
  return ex_cubecl_buffer_new((uint8_t *)(float[]){a, b, c, d}, SHAPE(2, 2), EX_CUBECL_DTYPE_F32);
}

static int holds_floats(ex_cubecl_buffer_handle_t buffer, float a, float b, float c, float d) {
  return holds(buffer, (float[]){a, b, c, d}, 4 * sizeof(float));
}

static void kernels_are_listed_and_take_parameters(void) {
  size_t count = 0;
  while (ex_cubecl_kernel_name(count)) count++;
  CHECK(count >= 20 && !strcmp(ex_cubecl_kernel_name(0), "elementwise_add"));

  ex_cubecl_buffer_handle_t x = floats(1, 2, 3, 4);
  ex_cubecl_buffer_handle_t sums = ex_cubecl_buffer_zeros(SHAPE(2), EX_CUBECL_DTYPE_F32, EX_CUBECL_DEVICE_CPU);
  ex_cubecl_buffer_handle_t wide = ex_cubecl_buffer_zeros(SHAPE(2, 4), EX_CUBECL_DTYPE_F32, EX_CUBECL_DEVICE_CPU);
  ex_cubecl_param_t axes = {.name = "axes", .numbers = (double[]){0}, .count = 1};
  ex_cubecl_param_t method = {.name = "method", .word = "nearest"};
  OK(ex_cubecl_kernel_run("reduce_sum", &x, 1, sums, &axes, 1));
  OK(ex_cubecl_kernel_run("resize", &x, 1, wide, &method, 1));
  CHECK(holds(wide, (float[]){1, 1, 2, 2, 3, 3, 4, 4}, 8 * sizeof(float)));

  REFUSED(ex_cubecl_kernel_run("sharpen", &x, 1, sums, NULL, 0), "unknown kernel");
  REFUSED(ex_cubecl_kernel_run("relu", &x, 1, sums, NULL, 0), "expects an output of");
  REFUSED(ex_cubecl_kernel_run("reduce_sum", &x, 1, sums, &method, 1), "no parameter but axes");
  REFUSED(ex_cubecl_kernel_run(NULL, &x, 1, sums, NULL, 0), "`name` is null");
  REFUSED(ex_cubecl_kernel_run("relu", &x, 1, x, NULL, 1), "`params` is null");
  NO_HANDLE(ex_cubecl_kernel_submit("matmul", &x, 1, x, NULL, 0), "2 inputs");
  CHECK(holds(sums, (float[]){4, 6}, 2 * sizeof(float)));
  free_buffers(HANDLES(x, sums, wide));
}

static void commands_keep_their_order(void) {
  ex_cubecl_buffer_handle_t total = floats(0, 0, 0, 0), step = floats(1, 2, 3, 4);
  ex_cubecl_command_state_t state;
  for (int trip = 0; trip < 50; trip++) {
    OK(ex_cubecl_command_free(ex_cubecl_kernel_submit("elementwise_add", HANDLES(total, step), total, NULL, 0)));
  }
  ex_cubecl_command_handle_t last = ex_cubecl_kernel_submit("transpose", &total, 1, total, NULL, 0);
  ex_cubecl_command_handle_t fence = ex_cubecl_command_fence();
  OK(ex_cubecl_buffer_free(step));
  OK(ex_cubecl_command_wait(fence));
  OK(ex_cubecl_command_poll(last, &state));
  CHECK(state == EX_CUBECL_COMMAND_COMPLETED && holds_floats(total, 50, 150, 100, 200));
  OK(ex_cubecl_command_free(last));
  OK(ex_cubecl_command_free(fence));
  REFUSED(ex_cubecl_command_wait(last), "not a command's handle");
  OK(ex_cubecl_buffer_free(total));
}

static void a_pipeline_follows_the_callers_memory(void) {
  float frame[] = {1, -2, 99, 3, -4}, result[4];
  int releases = 0;
  ex_cubecl_buffer_handle_t input = ex_cubecl_buffer_wrap(frame, SHAPE(2, 2), 0, 12, count_release, &releases);
  ex_cubecl_buffer_handle_t output = ex_cubecl_buffer_wrap(result, SHAPE(2, 2), 0, 0, NULL, NULL);
  ex_cubecl_buffer_handle_t middle = floats(0, 0, 0, 0);
  ex_cubecl_pipeline_handle_t pipeline = ex_cubecl_pipeline_new();
  OK(ex_cubecl_pipeline_run(pipeline));
  OK(ex_cubecl_pipeline_add(pipeline, "relu", &input, 1, middle, NULL, 0));
  REFUSED(ex_cubecl_pipeline_add(pipeline, "relu", HANDLES(input, input), input, NULL, 0), "1 input");
  OK(ex_cubecl_pipeline_add(pipeline, "elementwise_add", HANDLES(middle, input), output, NULL, 0));
  OK(ex_cubecl_buffer_free(input));

  OK(ex_cubecl_pipeline_run(pipeline));
  CHECK(holds_floats(middle, 1, 0, 3, 0) && !memcmp(result, (float[]){2, -2, 6, -4}, sizeof result));
  frame[4] = 5;
  OK(ex_cubecl_command_free(ex_cubecl_pipeline_submit(pipeline)));
  CHECK(result[3] == 10 && releases == 0);
  OK(ex_cubecl_kernel_run("transpose", &output, 1, output, NULL, 0));
  CHECK(!memcmp(result, (float[]){2, 6, -2, 10}, sizeof result));

  OK(ex_cubecl_pipeline_free(pipeline));
  CHECK(releases == 1);
  REFUSED(ex_cubecl_pipeline_run(pipeline), "not a pipeline's handle");
  free_buffers(HANDLES(middle, output));
}

// The kept version 1 file takes ids and a matrix, and its first output is another matrix.
static void a_program_is_a_stage(const char *path, const char *outputs) {
  enum { ROWS = 8, COLUMNS = 16 };
  uint8_t bytes[ROWS * COLUMNS];
  float found[ROWS * COLUMNS] = {0};
  size_t size;
  for (int at = 0; at < ROWS * COLUMNS; at++) bytes[at] = at % 7;
  float *expected = read_file(outputs, &size);
  ex_cubecl_program_handle_t program = ex_cubecl_program_load(path, EX_CUBECL_DEVICE_CPU);
  ex_cubecl_buffer_handle_t
      ids = ex_cubecl_buffer_new((uint8_t *)(int32_t[]){0, 3, 6, 9, 2, 5, 8, 1}, SHAPE(ROWS), EX_CUBECL_DTYPE_S32),
      frame = ex_cubecl_buffer_wrap(bytes, SHAPE(ROWS, COLUMNS), EX_CUBECL_DTYPE_U8, 0, NULL, NULL),
      x = ex_cubecl_buffer_new((uint8_t *)found, SHAPE(ROWS, COLUMNS), EX_CUBECL_DTYPE_F32),
      y = ex_cubecl_buffer_wrap(found, SHAPE(ROWS, COLUMNS), EX_CUBECL_DTYPE_F32, 0, NULL, NULL);
  ex_cubecl_param_t statistics[] = {{"mean", NULL, &(double){3}, 1}, {"std", NULL, &(double){4}, 1}};

  ex_cubecl_pipeline_handle_t pipeline = ex_cubecl_pipeline_new();
  OK(ex_cubecl_pipeline_add(pipeline, "normalize", &frame, 1, x, statistics, 2));
  REFUSED(ex_cubecl_pipeline_add_program(pipeline, program, HANDLES(x, ids), HANDLES(y, 0)), "for the input");
  REFUSED(ex_cubecl_pipeline_add_program(pipeline, program, HANDLES(ids, x), HANDLES(y)), "for each output");
  REFUSED(ex_cubecl_pipeline_add_program(pipeline, x, HANDLES(ids, x), HANDLES(y, 0)), "not a program's handle");
  OK(ex_cubecl_pipeline_add_program(pipeline, program, HANDLES(ids, x), HANDLES(y, 0)));
  OK(ex_cubecl_program_free(program));
  OK(ex_cubecl_pipeline_run(pipeline));
  for (int at = 0; at < ROWS * COLUMNS; at++) CHECK(found[at] - expected[at] < 1e-5 && expected[at] - found[at] < 1e-5);

  OK(ex_cubecl_pipeline_free(pipeline));
  free_buffers(HANDLES(ids, frame, x, y));
  free(expected);
}

int main(int argc, char **argv) {
  CHECK(argc == 3);
  CHECK(ex_cubecl_features() & EX_CUBECL_FEATURE_JIT);
  kernels_are_listed_and_take_parameters();
  commands_keep_their_order();
  a_pipeline_follows_the_callers_memory();
  a_program_is_a_stage(argv[1], argv[2]);
}
