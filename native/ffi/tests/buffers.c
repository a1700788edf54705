// Buffers, handles and errors.

#include <pthread.h>

#include "check.h"

static const float three[] = {1.0f, 2.0f, 3.0f};

static void three_floats_go_in_and_come_out(void) {
  ex_cubecl_buffer_handle_t buffer = ex_cubecl_buffer_new((const uint8_t *)three, SHAPE(3), EX_CUBECL_DTYPE_F32);
  ex_cubecl_tensor_info_t info;
  CHECK(holds(buffer, three, sizeof three));
  OK(ex_cubecl_buffer_info(buffer, &info));
  CHECK(info.dtype == EX_CUBECL_DTYPE_F32 && info.device == EX_CUBECL_DEVICE_CPU);
  CHECK(info.size == 12 && info.ndim == 1 && info.shape[0] == 3);

  ex_cubecl_buffer_handle_t copy = ex_cubecl_buffer_copy(buffer, EX_CUBECL_DEVICE_CPU);
  const float others[] = {4.0f, 5.0f, 6.0f};
  OK(ex_cubecl_buffer_write(buffer, (const uint8_t *)others, sizeof others));
  CHECK(holds(buffer, others, sizeof others) && holds(copy, three, sizeof three));
  free_buffers(HANDLES(buffer, copy));
}

static void every_type_has_its_size(void) {
  const size_t sizes[] = {4, 8, 4, 8, 4, 1, 1, 2, 2, 8, 2, 2, 1, 1, 1, 1, 1, 1, 8, 16};
  const uint8_t zeros[16] = {0};
  for (ex_cubecl_dtype_t dtype = 0; dtype <= EX_CUBECL_DTYPE_C128; dtype++) {
    ex_cubecl_buffer_handle_t scalar = ex_cubecl_buffer_zeros(NULL, 0, dtype, EX_CUBECL_DEVICE_CPU);
    ex_cubecl_tensor_info_t info;
    OK(ex_cubecl_buffer_info(scalar, &info));
    CHECK(info.dtype == dtype && holds(scalar, zeros, sizes[dtype]));
    OK(ex_cubecl_buffer_free(scalar));
  }
  ex_cubecl_buffer_handle_t empty = ex_cubecl_buffer_new(NULL, SHAPE(0, 3), EX_CUBECL_DTYPE_F32);
  OK(ex_cubecl_buffer_read(empty, NULL, 0));
  OK(ex_cubecl_buffer_free(empty));
}

static void wrapped_rows_keep_their_gaps(void) {
  uint8_t rows[] = {1, 2, 99, 3, 4};
  int releases = 0;
  ex_cubecl_buffer_handle_t buffer =
      ex_cubecl_buffer_wrap(rows, SHAPE(2, 2), EX_CUBECL_DTYPE_U8, 3, count_release, &releases);
  rows[0] = 7;
  CHECK(holds(buffer, (uint8_t[]){7, 2, 3, 4}, 4));
  OK(ex_cubecl_buffer_write(buffer, (uint8_t[]){5, 6, 7, 8}, 4));
  CHECK(!memcmp(rows, (uint8_t[]){5, 6, 99, 7, 8}, 5) && releases == 0);
  OK(ex_cubecl_buffer_free(buffer));
  CHECK(releases == 1);

  uint32_t words[4];
  NO_HANDLE(ex_cubecl_buffer_wrap(rows, SHAPE(2, 2), EX_CUBECL_DTYPE_U8, 1, count_release, &releases), "stride");
  NO_HANDLE(ex_cubecl_buffer_wrap(rows, SHAPE(3, 1), EX_CUBECL_DTYPE_U8, SIZE_MAX, NULL, NULL), "too long");
  NO_HANDLE(ex_cubecl_buffer_wrap((char *)words + 1, SHAPE(2), EX_CUBECL_DTYPE_U32, 0, NULL, NULL), "aligned");
  NO_HANDLE(ex_cubecl_buffer_wrap(NULL, SHAPE(2), EX_CUBECL_DTYPE_U8, 0, count_release, &releases), "null");
  CHECK(releases == 1);
}

static void bad_arguments_are_refused(void) {
  const uint8_t *data = (const uint8_t *)three;
  NO_HANDLE(ex_cubecl_buffer_new(NULL, SHAPE(3), EX_CUBECL_DTYPE_F32), "`data` is null");
  NO_HANDLE(ex_cubecl_buffer_new(data, NULL, 1, EX_CUBECL_DTYPE_F32), "`shape` is null");
  NO_HANDLE(ex_cubecl_buffer_new(data, SHAPE(3), 20), "not an element type");
  NO_HANDLE(ex_cubecl_buffer_new(data, SHAPE(3), -1), "not an element type");
  NO_HANDLE(ex_cubecl_buffer_new(data, (size_t[]){3}, SIZE_MAX, EX_CUBECL_DTYPE_F32), "at most 32 axes");
  NO_HANDLE(ex_cubecl_buffer_new(data, SHAPE(SIZE_MAX, 2), EX_CUBECL_DTYPE_F32), "larger than any memory");
  NO_HANDLE(ex_cubecl_buffer_zeros(SHAPE(3), EX_CUBECL_DTYPE_F32, 7), "not a device");
  NO_HANDLE(ex_cubecl_buffer_zeros(SHAPE((size_t)1 << 58), EX_CUBECL_DTYPE_U8, EX_CUBECL_DEVICE_CPU), "out of memory");
  REFUSED(ex_cubecl_set_threads(0), "1 to 1024");

  ex_cubecl_buffer_handle_t buffer = ex_cubecl_buffer_new(data, SHAPE(3), EX_CUBECL_DTYPE_F32);
  uint8_t out[12] = {0};
  REFUSED(ex_cubecl_buffer_read(buffer, out, 11), "holds only 11");
  CHECK(!memcmp(out, (uint8_t[12]){0}, 12));
  REFUSED(ex_cubecl_buffer_read(buffer, NULL, 12), "`out` is null");
  REFUSED(ex_cubecl_buffer_write(buffer, data, 8), "12 bytes, not 8");
  REFUSED(ex_cubecl_buffer_info(buffer, NULL), "`out` is null");
  REFUSED(ex_cubecl_program_free(buffer), "not a program's handle");
  for (uint64_t made_up = 0; made_up < 100; made_up++) REFUSED(ex_cubecl_buffer_free(made_up), "not a buffer's handle");
  OK(ex_cubecl_buffer_free(buffer));
  REFUSED(ex_cubecl_buffer_read(buffer, out, 12), "it was freed");
  REFUSED(ex_cubecl_buffer_free(buffer), "it was freed");
}

static void *has_no_error(void *unused) {
  CHECK(ex_cubecl_last_error(NULL, 0) == 0);
  return unused;
}

static void the_last_error_is_the_threads_own_and_is_cut_to_fit(void) {
  char small[4] = "???";
  pthread_t thread;
  REFUSED(ex_cubecl_buffer_free(0), "0x0 is not");
  CHECK(ex_cubecl_last_error(small, 0) > 20 && !strcmp(small, "???"));
  CHECK(ex_cubecl_last_error(small, sizeof small) > 20 && !strcmp(small, "0x0"));
  CHECK(!pthread_create(&thread, NULL, has_no_error, NULL) && !pthread_join(thread, NULL));
}

int main(void) {
  size_t live, pooled;
  three_floats_go_in_and_come_out();
  every_type_has_its_size();
  wrapped_rows_keep_their_gaps();
  bad_arguments_are_refused();
  the_last_error_is_the_threads_own_and_is_cut_to_fit();
  OK(ex_cubecl_memory(EX_CUBECL_DEVICE_CPU, &live, &pooled));
  CHECK(live == 0);
}
