// A stand-in for libamdhip64.so: eight cards whose memory is the host's, and whose work is done
// by the time a call returns. It runs no device code. A launch whose name gives the sizes of an
// f32 matmul computes A times B transposed; any other launch computes nothing.
//
// STAND_IN_FOLDER   gets `log`, with a line "PID CARD EVENT DETAIL" for what tests ask about
// STAND_IN_IDLE     launches compute nothing if their name or their program's path holds this
// STAND_IN_FATAL    a launch whose name holds this text takes its card down, for every process
// STAND_IN_UNPLUG   if set, a card that is down is no longer counted, so later ordinals shift

#define _GNU_SOURCE
#include <errno.h>
#include <malloc.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { CARDS = 8, KEPT_LAUNCHES = 4096 };
enum { SUCCESS = 0, NO_DEVICE = 100, INVALID_DEVICE = 101, LAUNCH_FAILURE = 719 };

// The physical card behind each ordinal.
static int visible[CARDS], visible_count = -1;
static _Thread_local int current;
static atomic_long live_bytes, launch_count;
static const char *launches[KEPT_LAUNCHES];

static FILE *open_in_folder(const char *name, const char *mode) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s", getenv("STAND_IN_FOLDER"), name);
  return fopen(path, mode);
}

static int is_down(int card) {
  char name[] = {'d', 'o', 'w', 'n', '0' + card, 0};
  FILE *marker = open_in_folder(name, "r");
  return marker && !fclose(marker);
}

static int matches(const char *variable, const char *name) {
  return getenv(variable) && strstr(name, getenv(variable));
}

void stand_in_log(const char *event, const char *detail) {
  FILE *log = open_in_folder("log", "a");
  fprintf(log, "%d %d %s %s\n", getpid(), visible[current], event, detail);
  fclose(log);
}

// Set by `rocprofiler.c`, and called for each kernel that is loaded or launched.
void (*stand_in_trace)(const char *name, int launched);

// Also called for torch's kernels, so that one list has all of a process's launches in order.
void stand_in_launch(const char *name) {
  if (strstr(name, "matmul")) stand_in_log("launch", name);
  if (matches("STAND_IN_FATAL", name) && !open_in_folder("fatal", "r")) {
    char marker[] = {'d', 'o', 'w', 'n', '0' + visible[current], 0};
    open_in_folder(marker, "w");
    open_in_folder("fatal", "w");
    abort();
  }
  if (stand_in_trace) stand_in_trace(name, 1);
  launches[launch_count++ % KEPT_LAUNCHES] = name;
}

// Whether torch has launched anything since it last waited. IREE has a stream of its own, so on
// a real card its work would then run beside torch's.
int stand_in_torch_is_busy;

static void launch_for_iree(const char *name) {
  if (stand_in_torch_is_busy) stand_in_log("race", name);
  stand_in_launch(name);
}

long stand_in_launch_count(void) { return launch_count; }
const char *stand_in_launch_name(long number) { return launches[number % KEPT_LAUNCHES]; }
long stand_in_live_bytes(void) { return live_bytes; }

// Devices

// As on ROCm, the 16 bytes of a UUID are the hex digits that follow "GPU-" in a mask.
static void uuid_of(int card, char text[17]) { snprintf(text, 17, "57a2d1200000000%d", card); }

// An entry is an ordinal or a UUID. The first that is neither ends the list; repeats are skipped.
static void apply_mask(const char *mask) {
  int kept[CARDS], count = 0, seen = 0;
  char *rest = strdupa(mask), *entry, uuid[17], ordinal[12];
  while ((entry = strsep(&rest, ","))) {
    int found = 0;
    for (; found < visible_count; found++) {
      uuid_of(visible[found], uuid);
      snprintf(ordinal, sizeof ordinal, "%d", found);
      if (!strcmp(entry, ordinal)) break;
      if (!strncmp(entry, "GPU-", 4) && !strcmp(entry + 4, uuid)) break;
    }
    if (found == visible_count) break;
    if (!(seen & 1 << found)) kept[count++] = visible[found];
    seen |= 1 << found;
  }
  memcpy(visible, kept, count * sizeof *kept);
  visible_count = count;
}

// The masks are read once. One that is set but empty hides every card.
int hipInit(unsigned flags) {
  if (visible_count < 0) {
    visible_count = 0;
    for (int card = 0; card < CARDS; card++)
      if (!(getenv("STAND_IN_UNPLUG") && is_down(card))) visible[visible_count++] = card;
    if (getenv("ROCR_VISIBLE_DEVICES")) apply_mask(getenv("ROCR_VISIBLE_DEVICES"));
    const char *mask = getenv("HIP_VISIBLE_DEVICES");
    if (mask || (mask = getenv("CUDA_VISIBLE_DEVICES"))) apply_mask(mask);
  }
  return visible_count ? SUCCESS : NO_DEVICE;
}

int hipGetDeviceCount(int *count) {
  int status = hipInit(0);
  *count = visible_count;
  return status;
}

int hipDeviceGet(int *device, int ordinal) {
  *device = ordinal;
  return hipInit(0) || ordinal < 0 || ordinal >= visible_count ? INVALID_DEVICE : SUCCESS;
}

int hipSetDevice(int ordinal) {
  int device, status = hipDeviceGet(&device, ordinal);
  if (status) return status;
  current = device;
  return is_down(visible[device]) ? LAUNCH_FAILURE : SUCCESS;
}

int hipDeviceGetName(char *name, int size, int device) {
  snprintf(name, size, "Stand-in");
  return SUCCESS;
}

int hipDeviceGetUuid(char *uuid, int device) {
  char text[17];
  uuid_of(visible[device], text);
  memcpy(uuid, text, 16);
  return SUCCESS;
}

// Every feature is there, and every limit is high enough.
int hipDeviceGetAttribute(int *value, int attribute, int device) { return *value = 65536, SUCCESS; }
int hipFuncGetAttribute(int *value, int attribute, void *kernel) { return *value = 1024, SUCCESS; }
int hipDeviceCanAccessPeer(int *can, int device, int peer) { return *can = 1, SUCCESS; }

int hipDeviceEnablePeerAccess(int peer, unsigned flags) {
  stand_in_log("peer", (char[]){'0' + visible[peer], 0});
  return SUCCESS;
}

const char *hipGetErrorName(int error) {
  return error == NO_DEVICE        ? "hipErrorNoDevice"
         : error == INVALID_DEVICE ? "hipErrorInvalidDevice"
                                   : "hipErrorLaunchFailure";
}
const char *hipGetErrorString(int error) { return hipGetErrorName(error); }

// A context or a stream is its device's ordinal plus one.

static _Thread_local int pushed[64], depth;

int hipDevicePrimaryCtxRetain(intptr_t *context, int device) {
  return *context = device + 1, SUCCESS;
}
int hipCtxGetCurrent(intptr_t *context) { return *context = current + 1, SUCCESS; }
int hipCtxSetCurrent(intptr_t context) { return current = context ? context - 1 : 0, SUCCESS; }
int hipCtxPushCurrent(intptr_t context) {
  pushed[depth++] = current;
  return hipCtxSetCurrent(context);
}
int hipCtxPopCurrent(intptr_t *context) { return current = pushed[--depth], SUCCESS; }
int hipStreamCreateWithFlags(intptr_t *stream, unsigned flags) { return hipCtxGetCurrent(stream); }
int hipLaunchHostFunc(intptr_t stream, void (*call)(void *), void *data) {
  call(data);
  return SUCCESS;
}

// Memory

int hipMalloc(void **pointer, size_t size) {
  live_bytes += malloc_usable_size(*pointer = calloc(1, size));
  return SUCCESS;
}

int hipFree(void *pointer) {
  live_bytes -= malloc_usable_size(pointer);
  free(pointer);
  return SUCCESS;
}

int hipMemcpy(void *target, const void *source, size_t size) {
  memcpy(target, source, size);
  return SUCCESS;
}

int hipMemcpyAsync(void *target, const void *source, size_t size) {
  launch_for_iree("__amd_rocclr_copyBuffer");
  return hipMemcpy(target, source, size);
}

int hipHostGetDevicePointer(void **device, void *host) { return *device = host, SUCCESS; }

#define FILL(name, type)                                       \
  int name(type *target, int value, size_t count) {            \
    launch_for_iree("__amd_rocclr_fillBufferAligned");         \
    while (count--) *target++ = value;                         \
    return SUCCESS;                                            \
  }
FILL(hipMemset, int8_t) FILL(hipMemsetAsync, int8_t) FILL(hipMemsetD8Async, int8_t)
FILL(hipMemsetD16Async, int16_t) FILL(hipMemsetD32Async, int32_t)

// Kernels. A function is its name.

int hipModuleGetFunction(char **function, void *module, const char *name) {
  if (stand_in_trace) stand_in_trace(name, 0);
  return *function = strdup(name), SUCCESS;
}

int hipModuleLaunchKernel(const char *name, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                          unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                          intptr_t stream, float ***arguments, void **extra) {
  hipCtxPushCurrent(stream);
  launch_for_iree(name);
  hipCtxPopCurrent(NULL);
  int m, n, k, end = 0;
  sscanf(name, "main_dispatch_0_matmul%*[_a-z]%dx%dx%d_f32%n", &m, &n, &k, &end);
  if (!end || matches("STAND_IN_IDLE", name) || matches("STAND_IN_IDLE", program_invocation_name))
    return SUCCESS;
  float *a = *arguments[0], *b = *arguments[1], *c = *arguments[2];
  for (int row = 0; row < m; row++)
    for (int column = 0; column < n; column++) {
      float sum = 0;
      for (int i = 0; i < k; i++) sum += a[row * k + i] * b[column * k + i];
      c[row * n + column] = sum;
    }
  return SUCCESS;
}

// IREE's driver needs all of these to exist, and nothing of their own from them.

static int succeed(void) { return SUCCESS; }
static int give_handle(intptr_t *handle) { return *handle = 1, SUCCESS; }
static int refuse(void) { return LAUNCH_FAILURE; }
#define AS(function, name) extern __typeof(function) name __attribute__((alias(#function)));

AS(hipMalloc, hipMallocAsync) AS(hipMalloc, hipMallocFromPoolAsync) AS(hipMalloc, hipMallocManaged)
AS(hipMalloc, hipHostMalloc) AS(hipFree, hipFreeAsync) AS(hipFree, hipHostFree)
AS(hipMemcpyAsync, hipMemcpyHtoDAsync)

AS(give_handle, hipEventCreate) AS(give_handle, hipEventCreateWithFlags)
AS(give_handle, hipMemPoolCreate) AS(give_handle, hipModuleLoadData)
AS(give_handle, hipModuleLoadDataEx)

AS(succeed, hipDevicePrimaryCtxRelease) AS(succeed, hipEventDestroy) AS(succeed, hipEventQuery)
AS(succeed, hipEventRecord) AS(succeed, hipEventSynchronize) AS(succeed, hipFuncSetAttribute)
AS(succeed, hipGetLastError) AS(succeed, hipHostRegister) AS(succeed, hipHostUnregister)
AS(succeed, hipMemPoolDestroy) AS(succeed, hipMemPoolGetAttribute)
AS(succeed, hipMemPoolSetAttribute) AS(succeed, hipMemPoolTrimTo) AS(succeed, hipMemPrefetchAsync)
AS(succeed, hipModuleUnload) AS(succeed, hipStreamDestroy) AS(succeed, hipStreamSynchronize)
AS(succeed, hipStreamWaitEvent)

AS(refuse, hipEventElapsedTime) AS(refuse, hipGraphAddEmptyNode)
AS(refuse, hipGraphAddEventRecordNode) AS(refuse, hipGraphAddKernelNode)
AS(refuse, hipGraphAddMemsetNode) AS(refuse, hipGraphCreate) AS(refuse, hipGraphDestroy)
AS(refuse, hipGraphExecDestroy) AS(refuse, hipGraphInstantiate) AS(refuse, hipGraphLaunch)
AS(refuse, hipLaunchKernel) AS(refuse, hipModuleGetGlobal)
