// Stands in for libascendcl.so. With -DOLD it lacks the optional functions.
#include "gpu.h"

enum { OK, INVALID = 107000, STARTED_ALREADY = 100002, NO_CONTEXT = 107002, OUT_OF_MEMORY = 207001, FAILED = 507015 };
enum { HOST_TO_DEVICE = 1, DEVICE_TO_HOST, DEVICE_TO_DEVICE, KEY = 65 };
struct location { uint32_t id; int type; };

// A key names a file that holds this, so that other processes see whom the exporter has listed.
struct listing { handle allocation; int32_t importers[64]; };
// An entry with a file is an export, and any other an import.
static struct { char key[KEY]; uint64_t start; int file, is_closed_once; } keys[MOST];
static pthread_mutex_t keys_lock = PTHREAD_MUTEX_INITIALIZER;

static __thread long context;

static int current_gpu(void) {
  CHECK(context);
  return context - 1;
}

int aclInit(const char *path) { CHECK(!path); return spy_started ? STARTED_ALREADY : (spy_started = 1, OK); }
int aclrtGetDeviceCount(uint32_t *count) { CHECK(spy_started); return *count = GPUS, OK; }
const char *aclrtGetSocName(void) { return "Simulated NPU"; }
int aclrtGetDevice(int32_t *device) { return context ? *device = context - 1, OK : NO_CONTEXT; }
int aclrtSetDevice(int32_t device) { CHECK(spy_started && device < GPUS); return context = device + 1, OK; }
int aclrtGetCurrentContext(long *out) { return context ? *out = context, OK : NO_CONTEXT; }
int aclrtSetCurrentContext(long wanted) { CHECK(wanted); return context = wanted, OK; }
int aclmdlRICaptureThreadExchangeMode(int *mode) { return exchange_capture_mode(mode); }

int aclrtPointerGetAttributes(uint64_t address, struct { struct location at; uint32_t rest[5]; } *facts) {
  spy_probes++;
  if (!spy_started) return INVALID;
  struct block block = find(address);
  memset(facts, 0, sizeof *facts);
  return facts->at = (struct location){block.gpu, !block.kind ? 2 : block.kind != PINNED}, OK;
}

int aclrtMemGetAddressRange(uint64_t address, uint64_t *start, size_t *len) { return range_around(address, start, len) ? OK : INVALID; }
int aclrtMalloc(uint64_t *start, size_t len, int policy) { return (*start = allocate(DEVICE, len, current_gpu())) ? OK : OUT_OF_MEMORY; }
int aclrtFree(uint64_t start) {
  pthread_mutex_lock(&keys_lock);
  for (int at = 0; at < MOST; at++)
    if (keys[at].file && keys[at].start == start) {
      CHECK(keys[at].is_closed_once);
      keys[at].start = 1;
    }
  pthread_mutex_unlock(&keys_lock);
  return release(DEVICE, start);
}
int aclrtMallocHost(uint64_t *start, size_t len) { return *start = allocate(PINNED, len, current_gpu()), OK; }
int aclrtFreeHost(uint64_t start) { return release(PINNED, start); }

static void check_direction(uint64_t to, uint64_t from, int kind) {
  CHECK(is_on_device(from) == (kind != HOST_TO_DEVICE) && is_on_device(to) == (kind != DEVICE_TO_HOST));
  CHECK(kind == DEVICE_TO_DEVICE || find(from).kind != IMPORTED);
}

int aclrtCreateStream(struct stream **stream) { return *stream = create_stream(), OK; }
int aclrtDestroyStream(struct stream *stream) { return destroy_stream(stream); }
int aclrtSynchronizeStream(struct stream *stream) { return synchronise(stream) ? OK : FAILED; }
int aclrtMemsetAsync(uint64_t to, size_t room, int32_t byte, size_t len, struct stream *stream) {
  CHECK(len <= room);
  return enqueue_zeroing(stream, to, byte, len);
}
int aclrtMemcpyAsync(uint64_t to, size_t room, uint64_t from, size_t len, int kind, struct stream *stream) {
  CHECK(len <= room);
  return check_direction(to, from, kind), spy_copies++, enqueue_copy(stream, to, from, len);
}

int aclrtCreateEventExWithFlag(long **event, uint32_t flags) { CHECK(flags == 2); return *event = create_event(), OK; }
int aclrtRecordEvent(long *event, struct stream *stream) { return record_event(event, stream); }
int aclrtDestroyEvent(long *event) { return destroy_event(event); }
int aclrtQueryEventStatus(long *event, int *status) { return *status = is_reached(event), spy_is_broken ? FAILED : OK; }

// In a container it is not the process's own number.
int aclrtDeviceGetBareTgid(int32_t *id) { return *id = syscall(SYS_getpid) + (1 << 24), OK; }

static void remember(const char *key, uint64_t start, int file) {
  int at = 0;
  pthread_mutex_lock(&keys_lock);
  while (keys[at].start) CHECK(++at < MOST);
  strcpy(keys[at].key, key), keys[at].start = start, keys[at].file = file, keys[at].is_closed_once = 0;
  pthread_mutex_unlock(&keys_lock);
}

static int open_listing(const char *key, struct listing *listing) {
  handle named;
  int fd = sscanf(key, "%lx-%lx-%lx", &named.pid, &named.fd, &named.inode) == 3 ? open_file(named) : -1;
  CHECK(fd < 0 || pread(fd, listing, sizeof *listing, 0) == sizeof *listing);
  return fd;
}

int aclrtIpcMemGetExportKey(uint64_t start, size_t len, char *key, size_t room, uint64_t flags) {
  struct listing listing = {0};
  CHECK(room == KEY && !flags);
  if (!export(start, &listing.allocation)) return INVALID;
  for (int at = 0; at < MOST; at++) CHECK(!keys[at].file || keys[at].start != start);
  int fd = memfd_create("simulated-key", MFD_CLOEXEC);
  CHECK(len == (size_t)listing.allocation.len && write(fd, &listing, sizeof listing) == sizeof listing);
  handle named = handle_of_file(fd, 0);
  snprintf(key, KEY, "%020lx-%021lx-%021lx", named.pid, named.fd, named.inode);
  return remember(key, start, fd), spy_exports++, OK;
}

int aclrtIpcMemSetImportPid(const char *key, int32_t *importers, size_t count) {
  struct listing listing;
  int fd = open_listing(key, &listing);
  CHECK(fd >= 0 && count <= 64);
  memcpy(listing.importers, importers, count * sizeof *importers);
  CHECK(pwrite(fd, &listing, sizeof listing, 0) == sizeof listing);
  return close(fd), OK;
}

int aclrtIpcMemImportByKey(uint64_t *start, const char *key, uint64_t flags) {
  struct listing listing = {0};
  int32_t ours, is_listed = 0;
  CHECK(flags == 1);
  close(open_listing(key, &listing)), aclrtDeviceGetBareTgid(&ours);
  for (int at = 0; at < 64; at++) is_listed |= listing.importers[at] == ours;
  return is_listed && (*start = import(listing.allocation)) ? remember(key, *start, 0), OK : INVALID;
}

// A test's two engines may share this process. Then nothing tells which of them closes first.
int aclrtIpcMemClose(const char *key) {
  int found = -1;
  pthread_mutex_lock(&keys_lock);
  for (int at = 0; at < MOST; at++)
    if (keys[at].start && !strcmp(keys[at].key, key) && (found < 0 || keys[found].file)) found = at;
  CHECK(found >= 0);
  for (int at = 0; at < MOST; at++) keys[at].is_closed_once |= !strcmp(keys[at].key, key);
  keys[found].file ? close(keys[found].file), spy_exports-- : release(IMPORTED, keys[found].start);
  keys[found].start = keys[found].file = 0;
  pthread_mutex_unlock(&keys_lock);
  return OK;
}

#ifndef OLD
int aclrtDeviceGetPCIBusId(int32_t device, char *id, int32_t room) { return describe_bus(id, room, device); }

int aclrtMemcpyBatchAsync(uint64_t *to, size_t *rooms, uint64_t *from, size_t *len, size_t count, struct location *sides,
                          size_t *firsts, size_t attribute_count, size_t *failed, struct stream *stream) {
  CHECK(attribute_count == 1 && !firsts[0] && failed && sides[0].type + sides[1].type == 1);
  check_direction(to[0], from[0], sides[0].type ? HOST_TO_DEVICE : DEVICE_TO_HOST);
  for (size_t i = 0; i < count; i++) enqueue_copy(stream, to[i], from[i], len[i] <= rooms[i] ? len[i] : 0);
  return spy_batches++, OK;
}
#endif
