// What the C tests share. A failed check ends the program.

#include <ex_cubecl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static inline void check(int holds, const char *what, const char *file, int line) {
  char error[512];
  if (holds) return;
  ex_cubecl_last_error(error, sizeof error);
  fprintf(stderr, "%s:%d: failed: %s\nlast error: %s\n", file, line, what, error);
  exit(1);
}

static inline int last_error_has(const char *words) {
  char error[512];
  ex_cubecl_last_error(error, sizeof error);
  return strstr(error, words) != NULL;
}

// The exit status of a test that found no GPU.
enum { SKIPPED = 77 };

#define CHECK(condition) check(!!(condition), #condition, __FILE__, __LINE__)
#define OK(call) CHECK((call) == EX_CUBECL_OK)
#define REFUSED(call, words) CHECK((call) == EX_CUBECL_ERROR_INVALID && last_error_has(words))
#define NO_HANDLE(call, words) CHECK((call) == 0 && last_error_has(words))

// SHAPE(2, 3) stands for the two arguments `shape` and `ndim`.
#define SHAPE(...) (const size_t[]){__VA_ARGS__}, sizeof((const size_t[]){__VA_ARGS__}) / sizeof(size_t)
// HANDLES(a, b) stands for an array and its count.
#define HANDLES(...) (uint64_t[]){__VA_ARGS__}, sizeof((uint64_t[]){__VA_ARGS__}) / sizeof(uint64_t)

// Whether a buffer holds exactly these bytes.
static inline int holds(ex_cubecl_buffer_handle_t buffer, const void *expected, size_t size) {
  ex_cubecl_tensor_info_t info;
  uint8_t *found = malloc(size);
  OK(ex_cubecl_buffer_info(buffer, &info));
  int is_equal = info.size == size && ex_cubecl_buffer_read(buffer, found, size) == 0 && !memcmp(found, expected, size);
  free(found);
  return is_equal;
}

static inline void free_buffers(const uint64_t *buffers, size_t count) {
  for (size_t at = 0; at < count; at++) OK(ex_cubecl_buffer_free(buffers[at]));
}

static inline void count_release(void *count) { ++*(int *)count; }

static inline void *read_file(const char *name, size_t *size) {
  FILE *file = fopen(name, "rb");
  CHECK(file && !fseek(file, 0, SEEK_END));
  *size = (size_t)ftell(file);
  void *bytes = malloc(*size);
  CHECK(!fseek(file, 0, SEEK_SET) && fread(bytes, 1, *size, file) == *size && !fclose(file));
  return bytes;
}
