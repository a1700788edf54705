// Runs the file that export_to_c.exs writes, on memory of its own.

#include <ex_cubecl.h>
#include <stdio.h>

static int fail(void) {
  char message[256];
  ex_cubecl_last_error(message, sizeof message);
  fprintf(stderr, "%s\n", message);
  return 1;
}

int main(int argc, char **argv) {
  ex_cubecl_program_handle_t program = ex_cubecl_program_load(argc > 1 ? argv[1] : NULL, EX_CUBECL_DEVICE_CPU);
  if (!program) return fail();

  float x[2] = {10, 4}, y;
  size_t shape[] = {2};
  ex_cubecl_buffer_handle_t input = ex_cubecl_buffer_wrap(x, shape, 1, EX_CUBECL_DTYPE_F32, 0, NULL, NULL);
  ex_cubecl_buffer_handle_t output = ex_cubecl_buffer_wrap(&y, NULL, 0, EX_CUBECL_DTYPE_F32, 0, NULL, NULL);
  if (!input || !output || ex_cubecl_program_run(program, &input, 1, &output, 1)) return fail();
  printf("C:      f(%g, %g) = %g\n", x[0], x[1], y);

  ex_cubecl_buffer_free(input);
  ex_cubecl_buffer_free(output);
  ex_cubecl_program_free(program);
}
