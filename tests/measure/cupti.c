/* A stand-in for CUPTI's activity API. The records have the fields of cupti_activity.h. */
#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum { MEMCPY = 1, MEMSET = 2, CONCURRENT_KERNEL = 10, NO_MORE_RECORDS = 12, UNKNOWN = 999 };

typedef union {
  struct {
    uint32_t kind;
    uint8_t cacheConfig, sharedMemoryConfig;
    uint16_t registersPerThread;
    uint32_t cacheRequested, cacheExecuted;
    uint64_t start, end, completed;
    uint32_t deviceId, contextId, streamId;
    int32_t grid[3], block[3], staticSharedMemory, dynamicSharedMemory;
    uint32_t localMemoryPerThread, localMemoryTotal, correlationId;
    int64_t gridId;
    const char *name;
  } kernel;
  struct {
    uint32_t kind;
    uint8_t copyKind, srcKind, dstKind, flags;
    uint64_t bytes, start, end;
  } copy;
  struct {
    uint32_t kind, value;
    uint64_t bytes, start, end;
    uint32_t deviceId, contextId, streamId, correlationId;
    uint16_t flags, memoryKind;
  } fill;
} Record;

uint32_t version = 130001, refuses_enable, refuses_records;
uint64_t clock_offset, lent;

static void (*request)(uint8_t **, size_t *, size_t *);
static void (*complete)(void *, uint32_t, uint8_t *, size_t, size_t);
static uint64_t (*now)(void);
static uint8_t *buffer, enabled[64];
static size_t size, used;

int cuptiGetVersion(uint32_t *found) { return *found = version, 0; }
int cuptiActivityRegisterTimestampCallback(void *clock) { return now = clock, 0; }
int cuptiActivitySetAttribute(int name, size_t *bytes, void *value) { return 0; }
int cuptiActivityRegisterCallbacks(void *ask, void *give) { return request = ask, complete = give, 0; }
int cuptiActivityEnable(int kind) { return refuses_enable ? UNKNOWN : (enabled[kind] = 1, 0); }
int cuptiActivityDisable(int kind) { return enabled[kind] = 0; }

int cuptiActivityFlushAll(uint32_t flags) {
  if (buffer) complete(NULL, 0, buffer, size, used);
  buffer = NULL;
  return 0;
}

int cuptiActivityGetNextRecord(uint8_t *records, size_t bytes, Record **at) {
  if (refuses_records) return UNKNOWN;
  *at = *at ? *at + 1 : (Record *)records;
  return (uint8_t *)*at < records + bytes ? 0 : NO_MORE_RECORDS;
}

static void add(Record record) {
  size_t most;
  if (!enabled[record.kernel.kind]) return;
  if (used + sizeof record > size) cuptiActivityFlushAll(0);
  if (!buffer) request(&buffer, &size, &most), used = 0, lent++;
  memcpy(buffer + used, &record, sizeof record);
  used += sizeof record;
}

#define TIMES(ns) .start = start, .end = start + ns

void launch(const char *name, int ns) {
  uint64_t start = now() + clock_offset;
  add((Record){.kernel = {CONCURRENT_KERNEL, TIMES(ns), .name = name}});
}

void copy(int direction, int source, int target, int ns) {
  uint64_t start = now() + clock_offset;
  add((Record){.copy = {MEMCPY, direction, source, target, TIMES(ns)}});
}

void fill(int memory, int ns) {
  uint64_t start = now() + clock_offset;
  add((Record){.fill = {MEMSET, TIMES(ns), .memoryKind = memory}});
}
