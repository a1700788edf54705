// entries FILE OUTPUTS [gpu]. Runs the kept version 2 file, whose steps its Rust test describes.

#include "check.h"

enum { WIDTH = 64 };

typedef ex_cubecl_named_buffer_t named_t;

// NAMED({"a", a}, {"b", b}) stands for an array and its count.
#define NAMED(...) (named_t[]){__VA_ARGS__}, sizeof((named_t[]){__VA_ARGS__}) / sizeof(named_t)

static ex_cubecl_program_handle_t model, prefill, decode;
static ex_cubecl_buffer_handle_t prompt, id, gain, sums;
static int32_t id_value;
static float sum_values[WIDTH], (*expected)[WIDTH];

static int is(const char *found, const char *name) { return found && !strcmp(found, name); }

static int is_after(int step) { return !memcmp(sum_values, expected[step], sizeof sum_values); }

static ex_cubecl_state_handle_t after_prefill(void) {
  ex_cubecl_state_handle_t state = ex_cubecl_state_new(prefill);
  OK(ex_cubecl_program_run_named(prefill, state, NAMED({"ids", prompt}, {"gain", gain}), NAMED({"sums", sums})));
  CHECK(state && is_after(0));
  return state;
}

static int step(ex_cubecl_state_handle_t state, int32_t value) {
  id_value = value;
  return ex_cubecl_program_run_named(decode, state, NAMED({"gain", gain}, {"ids", id}), NAMED({"sums", sums}));
}

static void it_gives_its_names(void) {
  size_t inputs, outputs;
  CHECK(is(ex_cubecl_program_entry_name(model, 1), "decode") && !ex_cubecl_program_entry_name(model, 2));
  CHECK(is(ex_cubecl_program_entry_name(decode, 0), "decode") && !ex_cubecl_program_entry_name(decode, 1));
  CHECK(is(ex_cubecl_program_state_name(model, 1), "cache.rows") && !ex_cubecl_program_state_name(model, 2));
  CHECK(is(ex_cubecl_program_input_name(decode, 3), "ids") && is(ex_cubecl_program_output_name(decode, 2), "sums"));
  NO_HANDLE(ex_cubecl_program_input_name(model, 0), "choose one of prefill, decode");
  REFUSED(ex_cubecl_program_counts(model, &inputs, &outputs), "choose one of prefill, decode");
  NO_HANDLE(ex_cubecl_program_entry(model, "encode"), "there is no entry \"encode\"");
  NO_HANDLE(ex_cubecl_program_entry(model, NULL), "`name` is null");
}

static void a_state_carries_the_cache(void) {
  ex_cubecl_state_handle_t state = after_prefill(), earlier = ex_cubecl_state_copy(state);
  ex_cubecl_buffer_handle_t offset = ex_cubecl_state_read(state, "cache.offset");
  CHECK(step(state, 5) == 0 && is_after(1));
  CHECK(step(state, 9) == 0 && is_after(2));
  CHECK(step(earlier, 5) == 0 && is_after(1));
  CHECK(holds(offset, &(int32_t){4}, 4));
  NO_HANDLE(ex_cubecl_state_read(state, "sums"), "there is no state \"sums\"");
  OK(ex_cubecl_state_free(state));
  REFUSED(step(state, 5), "not a state's handle");
  OK(ex_cubecl_state_free(earlier));
  OK(ex_cubecl_buffer_free(offset));
}

static void the_cache_can_be_passed_by_hand(void) {
  int32_t count = 0;
  ex_cubecl_state_handle_t state = after_prefill(), fresh = ex_cubecl_state_new(model);
  ex_cubecl_buffer_handle_t rows = ex_cubecl_state_read(state, "cache.rows");
  ex_cubecl_buffer_handle_t offset = ex_cubecl_state_read(state, "cache.offset");
  ex_cubecl_buffer_handle_t counter = ex_cubecl_buffer_wrap(&count, NULL, 0, EX_CUBECL_DTYPE_S32, 0, NULL, NULL);
  ex_cubecl_named_buffer_t inputs[] = {{"ids", id}, {"cache.rows", rows}, {"cache.offset", offset}, {"gain", gain}};
  ex_cubecl_named_buffer_t outputs[] = {{"sums", 0}, {"cache.offset", counter}};
  id_value = 5;
  OK(ex_cubecl_program_run_named(decode, 0, inputs, 4, outputs, 1));
  CHECK(holds(outputs[0].buffer, expected[1], sizeof sum_values));
  // What is given stands in for the state's own, and an output that is asked for is kept all the same.
  OK(ex_cubecl_program_run_named(decode, fresh, inputs, 4, outputs, 2));
  CHECK(count == 5 && step(fresh, 9) == 0 && is_after(2));
  free_buffers(HANDLES(rows, offset, counter, outputs[0].buffer));
  OK(ex_cubecl_state_free(state));
  OK(ex_cubecl_state_free(fresh));
}

static void wrong_inputs_are_named_and_leave_the_state(void) {
  ex_cubecl_state_handle_t state = after_prefill();
#define RUN(...) ex_cubecl_program_run_named(decode, state, NAMED(__VA_ARGS__), NULL, 0)
  REFUSED(RUN({"ids", id}), "the input gain is missing: expected a f32[]");
  REFUSED(RUN({"ids", id}, {"gian", gain}), "there is no input \"gian\": expected one of gain, ids, cache.offset");
  REFUSED(RUN({"ids", prompt}, {"gain", gain}), "expected input ids to be a s32[1], got a s32[4]");
  REFUSED(RUN({"ids", id}, {"gain", gain}, {"ids", id}), "the input ids is given twice");
  REFUSED(RUN({"ids", id}, {"gain", 0}), "input gain: 0x0 is not a buffer's handle");
  REFUSED(RUN({NULL, id}), "`name` is null");
  REFUSED(ex_cubecl_program_run_named(decode, state, NAMED({"ids", id}, {"gain", gain}), NAMED({"sum", 0})),
          "there is no output \"sum\"");
  REFUSED(step(0, 5), "the input cache.offset is missing");
  CHECK(step(state, 5) == 0 && is_after(1));
  OK(ex_cubecl_state_free(state));
}

int main(int argc, char **argv) {
  size_t size, live, pooled;
  CHECK(argc >= 3);
  ex_cubecl_device_t device = argc > 3 ? EX_CUBECL_DEVICE_GPU : EX_CUBECL_DEVICE_CPU;
  model = ex_cubecl_program_load(argv[1], device);
  if (!model && last_error_has("no GPU adapter")) return SKIPPED;
  expected = read_file(argv[2], &size);
  prefill = ex_cubecl_program_entry(model, "prefill");
  decode = ex_cubecl_program_entry(model, "decode");
  CHECK(prefill && decode && size == 3 * sizeof sum_values);
  prompt = ex_cubecl_buffer_new((uint8_t *)(int32_t[]){1, 4, 7, 2}, SHAPE(4), EX_CUBECL_DTYPE_S32);
  gain = ex_cubecl_buffer_new((uint8_t *)&(float){0.5f}, NULL, 0, EX_CUBECL_DTYPE_F32);
  id = ex_cubecl_buffer_wrap(&id_value, SHAPE(1), EX_CUBECL_DTYPE_S32, 0, NULL, NULL);
  sums = ex_cubecl_buffer_wrap(sum_values, SHAPE(WIDTH), EX_CUBECL_DTYPE_F32, 0, NULL, NULL);

  it_gives_its_names();
  the_cache_can_be_passed_by_hand();
  // The entries outlive the program that they came from.
  OK(ex_cubecl_program_free(model));
  a_state_carries_the_cache();
  wrong_inputs_are_named_and_leave_the_state();

  OK(ex_cubecl_program_free(prefill));
  OK(ex_cubecl_program_free(decode));
  free_buffers(HANDLES(prompt, gain, id, sums));
  free(expected);
  OK(ex_cubecl_memory(device, &live, &pooled));
  CHECK(live == 0);
}
