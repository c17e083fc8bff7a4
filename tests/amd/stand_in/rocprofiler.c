// A stand-in for librocprofiler-sdk.so, which records the launches of `hip.c`. With -DCLIENT it is
// what libtorch_cpu.so has of torch's profiler: a client that the SDK has to find by its symbol.
//
// As in the real one, clients are taken once, records come late and in another thread, and unloads
// are reported at exit. A launch named "copy N" is a memory copy with the operation N.
//
// STAND_IN_SDK_MAJOR     the release, if not 1
// STAND_IN_SDK_REFUSES   the function that fails, without its prefix
// STAND_IN_SDK_FATAL     `crash` when a client is forced on it, `hang` on tracing an IREE kernel,
//                        or `hang untraced` too

#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct { uint64_t handle; } Id;
typedef struct { size_t size; int (*initialize)(void *, void *); void *finalize, *data; } Result;
typedef Result *Configure(uint32_t version, const char *text, uint32_t priority, void *client);

#ifdef CLIENT

int stand_in_torch_is_client;
static int initialize(void *finalize, void *data) { return stand_in_torch_is_client = 1, 0; }

Result *rocprofiler_configure(uint32_t version, const char *text, uint32_t priority, void *client) {
  static Result result = {sizeof result, initialize};
  return &result;
}

#else

enum { SUCCESS, ERROR, CONTEXT_NOT_FOUND, BUFFER_NOT_FOUND, NOT_ZERO = 13, LOCKED = 16 };
enum { CODE_OBJECT = 10, DISPATCH_CALLBACK = 12, MEMORY_COPY = 10, KERNEL_DISPATCH = 11 };
enum { ENQUEUE = 1, COMPLETE = 2, KERNEL_SYMBOL = 2, HOST_SYMBOL = 3, ENTER = 1, EXIT = 2 };
enum { TRACING = 1, LOSSLESS = 2, LAUNCH_NS = 7000, MOST = 8192 };

typedef struct {
  Id context;
  uint64_t thread;
  struct { uint64_t internal, external, ancestor; } correlation;
  int kind, operation, phase;
  void *payload;
} CallbackRecord;

typedef struct {
  uint64_t size, kernel_id, code_object_id;
  const char *name;
  uint64_t rest[7];
} KernelSymbol;

typedef struct {
  uint64_t size, host_function_id, kernel_id, code_object_id, rest[11];
} HostSymbol;

typedef struct {
  uint64_t size;
  int kind, operation;
  struct { uint64_t internal, external; } correlation;
  uint64_t thread, start, end;
  union {
    struct { uint64_t size, agent, queue, kernel_id, dispatch_id, rest[11]; } dispatch;
    struct { uint64_t target_agent, source_agent, bytes, target, source; } copy;
  };
} Record;

typedef struct { uint32_t category, kind; void *payload; } Header;
typedef void Callback(CallbackRecord record, void *user_data, void *data);
typedef void Take(Id context, Id buffer, Header **headers, size_t count, void *data, uint64_t lost);

static struct Context {
  int active, kind, operation, buffered[16];
  Callback *callback;
  void *data;
} contexts[8];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int init_status, context_count, kernel_count, record_count, ready_count;
static const char *kernels[MOST];
static Record records[MOST];
static size_t watermark;
static Take *take;
uint64_t stand_in_dropped;
static long (*launch_count)(void);

// A test sets this to spoil the next launch's record.
char stand_in_spoil[16];

static int spoils(const char *how) {
  if (strcmp(stand_in_spoil, how)) return 0;
  return stand_in_spoil[0] = 0, 1;
}

static int is_fatal(const char *how) { return !strcmp(getenv("STAND_IN_SDK_FATAL") ?: "", how); }

#define UNLESS_REFUSED                                                \
  const char *refused = getenv("STAND_IN_SDK_REFUSES");               \
  if (refused && !strcmp(refused, __func__ + strlen("rocprofiler_"))) \
  return ERROR
#define WHILE_CONFIGURING \
  UNLESS_REFUSED;         \
  if (init_status != -1) return LOCKED

static void notify(int kind, int asked, int operation, int phase, void *payload) {
  for (struct Context *context = contexts; context < contexts + 8; context++)
    if (context->active && context->kind == kind && context->operation == asked) {
      CallbackRecord record = {{context - contexts}, 1, {1, 1, 1}, kind, operation, phase, payload};
      context->callback(record, &(uint64_t){0}, context->data);
    }
}

static void notify_symbol(int id, int phase) {
  char name[4096];
  snprintf(name, sizeof name, "%s.kd", kernels[id]);
  KernelSymbol symbol = {sizeof symbol, id, 1, name};
  notify(CODE_OBJECT, KERNEL_SYMBOL, KERNEL_SYMBOL, phase, &symbol);
  HostSymbol host = {sizeof host, id, id, 1};
  if (phase == ENTER) notify(CODE_OBJECT, KERNEL_SYMBOL, HOST_SYMBOL, phase, &host);
}

static int load(const char *name) {
  for (int id = 1; id <= kernel_count; id++)
    if (!strcmp(kernels[id], name)) return id;
  kernels[++kernel_count] = strdup(name);
  notify_symbol(kernel_count, ENTER);
  return kernel_count;
}

static void *unload_all(void *unused) {
  for (int id = 1; id <= kernel_count; id++) notify_symbol(id, EXIT);
  return NULL;
}

static void in_another_thread(void *(*work)(void *)) {
  pthread_t thread;
  pthread_create(&thread, NULL, work, NULL);
  pthread_join(thread, NULL);
}

void stand_in_unload(void) { in_another_thread(unload_all); }

static void *hand_over(void *unused) {
  static Header headers[MOST], *pointers[MOST];
  for (int i = 0; i < ready_count; i++)
    *(pointers[i] = headers + i) = (Header){TRACING, records[i].kind, records + i};
  if (ready_count) take((Id){2}, (Id){300}, pointers, ready_count, NULL, stand_in_dropped);
  memmove(records, records + ready_count, (record_count -= ready_count) * sizeof *records);
  ready_count = record_count;
  return NULL;
}

int rocprofiler_get_timestamp(uint64_t *now) {
  return *now = (launch_count() + 1) * LAUNCH_NS - 1, SUCCESS;
}

static void record_launch(const char *name) {
  Record record = {sizeof record, KERNEL_DISPATCH, COMPLETE, {1, 1}, 1};
  if (sscanf(name, "copy %d", &record.operation)) {
    record.size = 96, record.kind = MEMORY_COPY;
  } else {
    record.dispatch.kernel_id = spoils("name") ? 0 : load(name);
    for (int phase = ENTER; phase <= EXIT; phase++)
      notify(DISPATCH_CALLBACK, ENQUEUE, ENQUEUE, phase, &record.dispatch);
  }
  int wanted = 0;
  for (int i = 0; i < 8; i++) wanted |= contexts[i].active && contexts[i].buffered[record.kind];
  int hangs = is_fatal("hang untraced") || (wanted && is_fatal("hang"));
  while (hangs && strstr(name, "main_dispatch")) pause();
  if (!wanted || spoils("lose")) return;
  rocprofiler_get_timestamp(&record.start);
  if (spoils("future")) record.start += 1000000000;
  record.end = record.start + LAUNCH_NS + 1;
  if (spoils("untimed")) record.start = 0;
  if (spoils("backwards")) record.end = 0;
  if (spoils("size")) record.size = 64;
  stand_in_dropped += spoils("drop");
  // The newest record is not ready until the next launch, or until after the next flush.
  ready_count = record_count;
  records[record_count++] = record;
  if (ready_count * sizeof record >= watermark) in_another_thread(hand_over);
}

static void trace(const char *name, int launched) {
  pthread_mutex_lock(&lock);
  launched ? record_launch(name) : (void)load(name);
  pthread_mutex_unlock(&lock);
}

int rocprofiler_flush_buffer(Id buffer) {
  UNLESS_REFUSED;
  if (buffer.handle != 300) return BUFFER_NOT_FOUND;
  pthread_mutex_lock(&lock);
  in_another_thread(hand_over);
  pthread_mutex_unlock(&lock);
  return SUCCESS;
}

// Registration

// With no forced client, this is what loading torch's kernels does.
int stand_in_initialize(Configure *forced) {
  if (init_status) return LOCKED;
  init_status = -1;
  void *hip = dlopen(getenv("STAND_IN_LIBRARY"), RTLD_NOW);
  launch_count = dlsym(hip, "stand_in_launch_count");
  *(void **)dlsym(hip, "stand_in_trace") = trace;
  Configure *clients[] = {forced, dlsym(RTLD_DEFAULT, "rocprofiler_configure")};
  for (int i = 0; i < 2; i++) {
    Result *result = clients[i] ? clients[i](10100, "1.1.0", i, (uint64_t[3]){24}) : NULL;
    if (result && result->size == sizeof *result) result->initialize(NULL, result->data);
  }
  atexit(stand_in_unload);
  return init_status = 1, SUCCESS;
}

int rocprofiler_force_configure(Configure *configure) {
  UNLESS_REFUSED;
  if (is_fatal("crash")) abort();
  return stand_in_initialize(configure);
}

int rocprofiler_is_initialized(int *status) { return *status = init_status, SUCCESS; }

int rocprofiler_get_version(uint32_t *major, uint32_t *minor, uint32_t *patch) {
  return *major = atoi(getenv("STAND_IN_SDK_MAJOR") ?: "1"), SUCCESS;
}

int rocprofiler_create_context(Id *context) {
  WHILE_CONFIGURING;
  if (context->handle) return NOT_ZERO;
  return context->handle = ++context_count, SUCCESS;
}

int rocprofiler_configure_callback_tracing_service(Id id, int kind, const int *operations,
                                                   size_t count, Callback *callback, void *data) {
  WHILE_CONFIGURING;
  if (count != 1) return ERROR;
  struct Context *context = contexts + id.handle;
  context->kind = kind, context->operation = *operations;
  return context->callback = callback, context->data = data, SUCCESS;
}

int rocprofiler_create_buffer(Id context, size_t size, size_t mark, int policy, Take *callback,
                              void *data, Id *buffer) {
  WHILE_CONFIGURING;
  if (policy != LOSSLESS || mark > size || size > sizeof records) return ERROR;
  return watermark = mark, take = callback, buffer->handle = 300, SUCCESS;
}

int rocprofiler_configure_buffer_tracing_service(Id context, int kind, const int *operations,
                                                 size_t count, Id buffer) {
  WHILE_CONFIGURING;
  if (buffer.handle != 300) return BUFFER_NOT_FOUND;
  return contexts[context.handle].buffered[kind] = !count, SUCCESS;
}

int rocprofiler_start_context(Id context) {
  UNLESS_REFUSED;
  return contexts[context.handle].active = 1, SUCCESS;
}

int rocprofiler_stop_context(Id context) {
  if (!contexts[context.handle].active) return CONTEXT_NOT_FOUND;
  return contexts[context.handle].active = 0, SUCCESS;
}

#endif
