// The native methods of org.excubecl.Native. Tensors are direct ByteBuffers, which the library uses in place.

#include <ex_cubecl.h>
#include <jni.h>
#include <stdlib.h>

#define NATIVE(type, name) JNIEXPORT type JNICALL Java_org_excubecl_Native_##name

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

// A direct buffer's memory, which must be `size` bytes unless that is negative.
static void *address(JNIEnv *env, jobject buffer, jlong size) {
  void *start = buffer ? (*env)->GetDirectBufferAddress(env, buffer) : NULL;
  if (start && (size < 0 || (*env)->GetDirectBufferCapacity(env, buffer) == size)) return start;
  throw(env, "java/lang/IllegalArgumentException",
        start ? "a ByteBuffer's capacity is not its tensor's size" : "expected a direct ByteBuffer");
  return NULL;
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
  jsize length = (*env)->GetArrayLength(env, path);
  char *text = calloc((size_t)length + 1, 1);
  if (text) (*env)->GetByteArrayRegion(env, path, 0, length, (jbyte *)text);
  ex_cubecl_program_handle_t program = ex_cubecl_program_load(text, device);
  free(text);
  check(env, program != 0);
  return (jlong)program;
}

NATIVE(jlong, wrap)(JNIEnv *env, jclass class, jobject file, jint device) {
  void *bytes = address(env, file, -1);
  jobject reference = bytes ? (*env)->NewGlobalRef(env, file) : NULL;
  if (!reference) return 0;
  size_t size = (size_t)(*env)->GetDirectBufferCapacity(env, file);
  ex_cubecl_program_handle_t program = ex_cubecl_program_wrap(bytes, size, device, drop_reference, reference);
  if (!check(env, program != 0)) (*env)->DeleteGlobalRef(env, reference);
  return (jlong)program;
}

NATIVE(jint, count)(JNIEnv *env, jclass class, jlong program, jboolean of_outputs) {
  size_t inputs = 0, outputs = 0;
  check(env, !ex_cubecl_program_counts(program, &inputs, &outputs));
  return (jint)(of_outputs ? outputs : inputs);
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

static int wrap_all(JNIEnv *env, jlong program, int are_outputs, jobjectArray buffers, uint64_t *handles) {
  for (jsize at = 0; at < (*env)->GetArrayLength(env, buffers); at++) {
    ex_cubecl_tensor_info_t info;
    if (!describe(env, program, are_outputs, (size_t)at, &info)) return 0;
    jobject buffer = (*env)->GetObjectArrayElement(env, buffers, at);
    void *data = address(env, buffer, (jlong)info.size);
    (*env)->DeleteLocalRef(env, buffer);
    if (!data) return 0;
    handles[at] = ex_cubecl_buffer_wrap(data, info.shape, info.ndim, info.dtype, 0, NULL, NULL);
    if (!check(env, handles[at] != 0)) return 0;
  }
  return 1;
}

NATIVE(void, run)(JNIEnv *env, jclass class, jlong program, jobjectArray inputs, jobjectArray outputs) {
  size_t n = (size_t)(*env)->GetArrayLength(env, inputs), m = (size_t)(*env)->GetArrayLength(env, outputs);
  uint64_t *handles = calloc(n + m + 1, sizeof *handles);
  if (!handles) {
    throw(env, "java/lang/OutOfMemoryError", "cannot allocate the buffers' handles");
    return;
  }
  if (wrap_all(env, program, 0, inputs, handles) && wrap_all(env, program, 1, outputs, handles + n)) {
    check(env, !ex_cubecl_program_run(program, handles, n, handles + n, m));
  }
  for (size_t at = 0; at < n + m && handles[at]; at++) ex_cubecl_buffer_free(handles[at]);
  free(handles);
}

NATIVE(void, free)(JNIEnv *env, jclass class, jlong program) { ex_cubecl_program_free(program); }
