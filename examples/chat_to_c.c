// chat FILE MOST_TOKENS PROMPT_ID... Streams a reply from the file that chat_to_c.exs writes.
//
// The text goes to standard output. The reply's ids, its speed and the process's memory go to standard error.

#include <ex_cubecl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>

// Longest first. The last takes one token.
static const char *const ENTRY_NAMES[] = {"prefill", "prefill_8", "decode"};
enum { ENTRIES = sizeof ENTRY_NAMES / sizeof *ENTRY_NAMES };

static struct {
  ex_cubecl_program_handle_t program;
  size_t length;
} entries[ENTRIES];

static void need(int succeeded) {
  char message[256];
  if (succeeded) return;
  ex_cubecl_last_error(message, sizeof message);
  fprintf(stderr, "%s\n", message);
  exit(1);
}

static ex_cubecl_program_handle_t entry(ex_cubecl_program_handle_t model, const char *name) {
  ex_cubecl_program_handle_t program = ex_cubecl_program_entry(model, name);
  need(program != 0);
  return program;
}

static void *allocate(size_t size) {
  void *memory = malloc(size);
  if (!memory) perror("chat"), exit(1);
  return memory;
}

// How many tokens an entry takes.
static size_t length_of(ex_cubecl_program_handle_t program) {
  for (size_t at = 0;; at++) {
    ex_cubecl_tensor_info_t info;
    need(!ex_cubecl_program_input(program, at, &info));
    if (!strcmp(ex_cubecl_program_input_name(program, at), "input_ids")) return info.shape[1];
  }
}

// A copy of one output of an entry that takes no inputs.
static void *table(ex_cubecl_program_handle_t tables, const char *name) {
  ex_cubecl_named_buffer_t output = {name, 0};
  ex_cubecl_tensor_info_t info;
  need(!ex_cubecl_program_run_named(tables, 0, NULL, 0, &output, 1) && !ex_cubecl_buffer_info(output.buffer, &info));
  void *bytes = allocate(info.size);
  need(!ex_cubecl_buffer_read(output.buffer, bytes, info.size));
  ex_cubecl_buffer_free(output.buffer);
  return bytes;
}

static ex_cubecl_buffer_handle_t wrap_ids(int32_t *ids, size_t count) {
  return ex_cubecl_buffer_wrap(ids, &count, 1, EX_CUBECL_DTYPE_S32, 0, NULL, NULL);
}

// Adds tokens to the cache, each time through the longest entry that they fill. Gives the likeliest next one,
// or -1 if the cache has no room for them.
static int32_t feed(ex_cubecl_state_handle_t cache, int32_t *ids, size_t count) {
  int32_t next;
  ex_cubecl_named_buffer_t output = {"next_id", wrap_ids(&next, 1)};
  for (size_t at = 0; at < ENTRIES; at++) {
    for (size_t length = entries[at].length; count >= length; ids += length, count -= length) {
      ex_cubecl_named_buffer_t input = {"input_ids", wrap_ids(ids, length)};
      need(!ex_cubecl_program_run_named(entries[at].program, cache, &input, 1, &output, 1));
      ex_cubecl_buffer_free(input.buffer);
    }
  }
  ex_cubecl_buffer_free(output.buffer);
  return next;
}

static double milliseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return 1e3 * (double)now.tv_sec + 1e-6 * (double)now.tv_nsec;
}

static long peak_bytes(void) {
  struct rusage usage;
  getrusage(RUSAGE_SELF, &usage);
#ifdef __APPLE__
  return usage.ru_maxrss;
#else
  return usage.ru_maxrss * 1024;
#endif
}

int main(int argc, char **argv) {
  if (argc < 4 || atoi(argv[2]) < 0) return fprintf(stderr, "Usage: %s FILE MOST_TOKENS PROMPT_ID...\n", argv[0]), 2;
  ex_cubecl_program_handle_t model = ex_cubecl_program_load(argv[1], EX_CUBECL_DEVICE_CPU);
  need(model != 0);
  for (size_t at = 0; at < ENTRIES; at++) {
    entries[at].program = entry(model, ENTRY_NAMES[at]);
    entries[at].length = length_of(entries[at].program);
  }
  ex_cubecl_program_handle_t tables = entry(model, "tables");
  char *text = table(tables, "text");
  int32_t *starts = table(tables, "starts"), *end_id = table(tables, "end_id");
  ex_cubecl_state_handle_t cache = ex_cubecl_state_new(model);
  need(cache != 0);

  int prompt = argc - 3, most = atoi(argv[2]), count = 0;
  int32_t *ids = allocate(((size_t)prompt + (size_t)most) * sizeof *ids), *reply = ids + prompt;
  for (int at = 0; at < prompt; at++) ids[at] = atoi(argv[3 + at]);

  double started = milliseconds();
  for (; count < most; count++) {
    int32_t id = reply[count] = count == 0 ? feed(cache, ids, (size_t)prompt) : feed(cache, &reply[count - 1], 1);
    if (id < 0) return fprintf(stderr, "\nThe cache is full, after %d tokens of the reply.\n", count), 1;
    if (id == *end_id) break;
    fwrite(text + starts[id], 1, (size_t)(starts[id + 1] - starts[id]), stdout);
    fflush(stdout);
  }
  double time = milliseconds() - started;

  printf("\n");
  fflush(stdout);
  fprintf(stderr, "ids:");
  for (int at = 0; at < count; at++) fprintf(stderr, " %d", reply[at]);
  fprintf(stderr, "\n%d tokens after %d in %.1f ms, with at most %ld bytes\n", count, prompt, time, peak_bytes());
}
