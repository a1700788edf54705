// The native methods of org.excubecl.Native. Tensors are direct ByteBuffers, which the library uses in place.

#include <ex_cubecl.h>
#include <jni.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define NATIVE(type, name) JNIEXPORT type JNICALL Java_org_excubecl_Native_##name

// The values of the constants in Native.java.
enum { INPUTS, OUTPUTS, ENTRIES, STATE };

static JavaVM *vm;

JNIEXPORT jint JNI_OnLoad(JavaVM *loader, void *reserved) {
  vm = loader;
  return JNI_VERSION_1_6;
}

static void throw(JNIEnv *env, const char *class_name, const char *message) {
  jclass class = (*env)->FindClass(env, class_name);
  if (class) (*env)->ThrowNew(env, class, message);
}

// Throws the library's last error unless `succeeded`, which it gives back.
static int check(JNIEnv *env, int succeeded) {
  char message[1024];
  if (!succeeded) {
    ex_cubecl_last_error(message, sizeof message);
    // Java's own form of UTF-8 lacks sequences of four bytes, and Android aborts on them.
    for (char *at = message; *at; at++) {
      if ((unsigned char)*at >= 0xf0) at[0] = at[1] = at[2] = at[3] = '?';
    }
    throw(env, "java/lang/IllegalStateException", message);
  }
  return succeeded;
}

// A direct buffer's memory, which must be `size` bytes unless that is negative. Errors call it `name`.
static void *address(JNIEnv *env, jobject buffer, jlong size, const char *name) {
  void *start = buffer ? (*env)->GetDirectBufferAddress(env, buffer) : NULL;
  jlong capacity = start ? (*env)->GetDirectBufferCapacity(env, buffer) : 0;
  if (start && (size < 0 || capacity == size)) return start;
  char message[256];
  if (start) {
    snprintf(message, sizeof message, "expected a capacity of %lld bytes for %s, got %lld", (long long)size, name,
             (long long)capacity);
  } else {
    snprintf(message, sizeof message, "expected a direct ByteBuffer for %s", name);
  }
  // The name may have been cut within a character.
  for (char *at = message; *at; at++) {
    if (*at & 0x80) *at = '?';
  }
  throw(env, "java/lang/IllegalArgumentException", message);
  return NULL;
}

// A C string for the caller to free. The library refuses the null that a failure gives.
static char *to_text(JNIEnv *env, jbyteArray bytes) {
  jsize length = bytes ? (*env)->GetArrayLength(env, bytes) : 0;
  char *text = bytes ? calloc((size_t)length + 1, 1) : NULL;
  if (text) (*env)->GetByteArrayRegion(env, bytes, 0, length, (jbyte *)text);
  return text;
}

static jlong checked(JNIEnv *env, uint64_t handle) {
  check(env, handle != 0);
  return (jlong)handle;
}

static const char *name_at(jlong program, int list, size_t index) {
  switch (list) {
    case INPUTS: return ex_cubecl_program_input_name(program, index);
    case OUTPUTS: return ex_cubecl_program_output_name(program, index);
    case ENTRIES: return ex_cubecl_program_entry_name(program, index);
    default: return ex_cubecl_program_state_name(program, index);
  }
}

// Only a call from Java ever frees a program, so the thread is attached.
static void drop_reference(void *reference) {
  JNIEnv *env;
  if ((*vm)->GetEnv(vm, (void **)&env, JNI_VERSION_1_6) == JNI_OK) (*env)->DeleteGlobalRef(env, reference);
}

static int describe(JNIEnv *env, jlong program, int is_output, size_t index, ex_cubecl_tensor_info_t *info) {
  return check(env, !(is_output ? ex_cubecl_program_output : ex_cubecl_program_input)(program, index, info));
}

NATIVE(jlong, load)(JNIEnv *env, jclass class, jbyteArray path, jint device) {
  char *text = to_text(env, path);
  ex_cubecl_program_handle_t program = ex_cubecl_program_load(text, device);
  free(text);
  return checked(env, program);
}

NATIVE(jlong, wrap)(JNIEnv *env, jclass class, jobject file, jint device) {
  void *bytes = address(env, file, -1, "the file");
  jobject reference = bytes ? (*env)->NewGlobalRef(env, file) : NULL;
  if (!reference) return 0;
  size_t size = (size_t)(*env)->GetDirectBufferCapacity(env, file);
  ex_cubecl_program_handle_t program = ex_cubecl_program_wrap(bytes, size, device, drop_reference, reference);
  if (!check(env, program != 0)) (*env)->DeleteGlobalRef(env, reference);
  return (jlong)program;
}

NATIVE(jlong, entry)(JNIEnv *env, jclass class, jlong program, jbyteArray name) {
  char *text = to_text(env, name);
  ex_cubecl_program_handle_t entry = ex_cubecl_program_entry(program, text);
  free(text);
  return checked(env, entry);
}

NATIVE(jbyteArray, name)(JNIEnv *env, jclass class, jlong program, jint list, jint index) {
  const char *name = name_at(program, list, (size_t)index);
  jbyteArray bytes = name ? (*env)->NewByteArray(env, (jsize)strlen(name)) : NULL;
  if (bytes) (*env)->SetByteArrayRegion(env, bytes, 0, (jsize)strlen(name), (const jbyte *)name);
  return bytes;
}

NATIVE(jlongArray, describe)(JNIEnv *env, jclass class, jlong program, jboolean is_output, jint index) {
  ex_cubecl_tensor_info_t info;
  if (!describe(env, program, is_output, (size_t)index, &info)) return NULL;
  jlong numbers[2 + EX_CUBECL_MAX_NDIM] = {info.dtype, (jlong)info.size};
  for (size_t axis = 0; axis < info.ndim; axis++) numbers[2 + axis] = (jlong)info.shape[axis];
  jlongArray array = (*env)->NewLongArray(env, 2 + (jsize)info.ndim);
  if (array) (*env)->SetLongArrayRegion(env, array, 0, 2 + (jsize)info.ndim, numbers);
  return array;
}

// One of `buffers`, as the input or output at `index`. Gives 0 if it throws.
static uint64_t wrap_buffer(JNIEnv *env, jlong program, int list, size_t index, jobjectArray buffers, jsize at) {
  ex_cubecl_tensor_info_t info;
  if (!describe(env, program, list == OUTPUTS, index, &info)) return 0;
  jobject buffer = (*env)->GetObjectArrayElement(env, buffers, at);
  void *data = address(env, buffer, (jlong)info.size, name_at(program, list, index));
  (*env)->DeleteLocalRef(env, buffer);
  if (!data) return 0;
  return (uint64_t)checked(env, ex_cubecl_buffer_wrap(data, info.shape, info.ndim, info.dtype, 0, NULL, NULL));
}

static int wrap_all(JNIEnv *env, jlong program, int list, jobjectArray buffers, uint64_t *handles) {
  for (jsize at = 0; at < (*env)->GetArrayLength(env, buffers); at++) {
    if (!(handles[at] = wrap_buffer(env, program, list, (size_t)at, buffers, at))) return 0;
  }
  return 1;
}

// A name that the program lacks gets no buffer, and the run then says what is wrong with it.
static int wrap_named(JNIEnv *env, jlong program, int list, jobjectArray names, jobjectArray buffers,
                      ex_cubecl_named_buffer_t *named) {
  for (jsize at = 0; at < (*env)->GetArrayLength(env, buffers); at++) {
    jobject bytes = (*env)->GetObjectArrayElement(env, names, at);
    if ((*env)->ExceptionCheck(env)) return 0;
    const char *name = named[at].name = to_text(env, bytes), *known = NULL;
    (*env)->DeleteLocalRef(env, bytes);
    size_t index = 0;
    while (name && (known = name_at(program, list, index)) && strcmp(known, name)) index++;
    if (known && !(named[at].buffer = wrap_buffer(env, program, list, index, buffers, at))) return 0;
  }
  return 1;
}

static void *allocate(JNIEnv *env, size_t count, size_t size) {
  void *memory = calloc(count + 1, size);
  if (!memory) throw(env, "java/lang/OutOfMemoryError", "cannot allocate the buffers' handles");
  return memory;
}

NATIVE(void, run)(JNIEnv *env, jclass class, jlong program, jobjectArray inputs, jobjectArray outputs) {
  size_t n = (size_t)(*env)->GetArrayLength(env, inputs), m = (size_t)(*env)->GetArrayLength(env, outputs);
  uint64_t *handles = allocate(env, n + m, sizeof *handles);
  if (!handles) return;
  if (wrap_all(env, program, INPUTS, inputs, handles) && wrap_all(env, program, OUTPUTS, outputs, handles + n)) {
    check(env, !ex_cubecl_program_run(program, handles, n, handles + n, m));
  }
  for (size_t at = 0; at < n + m && handles[at]; at++) ex_cubecl_buffer_free(handles[at]);
  free(handles);
}

NATIVE(void, runNamed)(JNIEnv *env, jclass class, jlong program, jlong state, jobjectArray input_names,
                       jobjectArray inputs, jobjectArray output_names, jobjectArray outputs) {
  size_t n = (size_t)(*env)->GetArrayLength(env, inputs), m = (size_t)(*env)->GetArrayLength(env, outputs);
  ex_cubecl_named_buffer_t *named = allocate(env, n + m, sizeof *named);
  if (!named) return;
  if (wrap_named(env, program, INPUTS, input_names, inputs, named) &&
      wrap_named(env, program, OUTPUTS, output_names, outputs, named + n)) {
    check(env, !ex_cubecl_program_run_named(program, state, named, n, named + n, m));
  }
  for (size_t at = 0; at < n + m; at++) {
    if (named[at].buffer) ex_cubecl_buffer_free(named[at].buffer);
    free((char *)named[at].name);
  }
  free(named);
}

NATIVE(void, free)(JNIEnv *env, jclass class, jlong program) { ex_cubecl_program_free(program); }

NATIVE(jlong, newState)(JNIEnv *env, jclass class, jlong program) { return checked(env, ex_cubecl_state_new(program)); }

NATIVE(jlong, copyState)(JNIEnv *env, jclass class, jlong state) { return checked(env, ex_cubecl_state_copy(state)); }

NATIVE(jbyteArray, readState)(JNIEnv *env, jclass class, jlong state, jbyteArray name) {
  char *text = to_text(env, name);
  ex_cubecl_buffer_handle_t buffer = ex_cubecl_state_read(state, text);
  free(text);
  ex_cubecl_tensor_info_t info;
  if (!check(env, buffer && !ex_cubecl_buffer_info(buffer, &info))) return NULL;
  // No array is that long, so Java throws.
  jbyteArray array = (*env)->NewByteArray(env, info.size > INT32_MAX ? INT32_MAX : (jsize)info.size);
  jbyte *bytes = array ? (*env)->GetByteArrayElements(env, array, NULL) : NULL;
  if (bytes) {
    int status = ex_cubecl_buffer_read(buffer, (uint8_t *)bytes, (size_t)(*env)->GetArrayLength(env, array));
    (*env)->ReleaseByteArrayElements(env, array, bytes, 0);
    check(env, !status);
  }
  ex_cubecl_buffer_free(buffer);
  return array;
}

NATIVE(void, freeState)(JNIEnv *env, jclass class, jlong state) { ex_cubecl_state_free(state); }
