// Stands in for libcuda.so.1, with two GPUs. Their addresses are mapped without any rights, so
// following one crashes. Copies happen only when their stream is synchronised, and a call that breaks
// a documented rule aborts. With -DOLD it lacks what CUDA 11.4 lacks.
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { OK, INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, INVALID_DEVICE = 101, INVALID_CONTEXT = 201,
       MAP_FAILED_ = 205, NOT_FOUND = 500, NOT_READY = 600, LAUNCH_FAILED = 719, NOT_SUPPORTED = 801 };
enum { GPUS = 2, MOST = 4096, PAGE = 4096 };
#define CHECK(ok) if (!(ok)) fprintf(stderr, "simulated CUDA: %s: not %s\n", __func__, #ok), abort()
#define NEEDS_CONTEXT CHECK(depth > 0 && retained[contexts[depth - 1] - 1] > 0)

// The test reads and sets these by name.
_Atomic long spy_started, spy_probes, spy_allocations, spy_pinned, spy_streams, spy_contexts, spy_opens, spy_open;
_Atomic long spy_copies, spy_batches, spy_pageable_bytes, spy_waiting, spy_synchronous, spy_open_when_freed;
_Atomic long spy_holds, spy_is_broken, spy_refuses_ipc, spy_refuses_dma_buf;
// The program's kernels end in the order of their launch, on whichever stream.
_Atomic long spy_launched, spy_finished, spy_events, spy_recorded_stream;

enum kind { FREE, DEVICE, IMPORTED, PINNED };
static struct block { enum kind kind; uint64_t start; size_t len; char *real; int fd, gpu; } blocks[MOST];
struct copy { char *to, *from; size_t len; };
struct stream { long context; size_t count, room; struct copy *copies; };
typedef union { struct { long pid, fd, inode, len; }; char bytes[64]; } handle;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic int retained[GPUS], used;
static __thread long contexts[16], depth;
static __thread int capture_mode;
// Waiting for the device must not break a graph that another thread is capturing.
#define MAY_WAIT CHECK(capture_mode == 2)

static struct block find(uint64_t address) {
  struct block found = {FREE};
  pthread_mutex_lock(&lock);
  for (int i = 0; i < used && !found.kind; i++)
    if (blocks[i].kind && address - blocks[i].start < blocks[i].len) found = blocks[i];
  pthread_mutex_unlock(&lock);
  return found;
}

static uint64_t add(enum kind kind, int fd, size_t len) {
  char *real = mmap(0, len, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  // The page after it belongs to no allocation.
  char *shown = kind == PINNED ? real : mmap(0, len + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CHECK(real != MAP_FAILED && shown != MAP_FAILED);
  int at = 0;
  pthread_mutex_lock(&lock);
  while (blocks[at].kind) CHECK(++at < MOST);
  blocks[at] = (struct block){kind, (uint64_t)shown, len, real, fd, contexts[depth - 1] - 1};
  if (at >= used) used = at + 1;
  pthread_mutex_unlock(&lock);
  return (uint64_t)shown;
}

static uint64_t allocate(enum kind kind, size_t len) {
  int fd = memfd_create("simulated-gpu", MFD_CLOEXEC);
  CHECK(len > 0 && fd >= 0 && !ftruncate(fd, len));
  return add(kind, fd, len);
}

static int release(enum kind kind, uint64_t start) {
  NEEDS_CONTEXT;
  int at = 0;
  pthread_mutex_lock(&lock);
  while (blocks[at].kind != kind || blocks[at].start != start) CHECK(++at < MOST);
  munmap(blocks[at].real, blocks[at].len), close(blocks[at].fd), blocks[at].kind = FREE;
  if (kind != PINNED) munmap((void *)start, blocks[at].len + PAGE);
  pthread_mutex_unlock(&lock);
  return OK;
}

static char *real(uint64_t address, size_t len) {
  struct block block = find(address);
  if (!block.kind) return spy_pageable_bytes += len, (char *)address;
  CHECK(address + len <= block.start + block.len);
  return block.real + (address - block.start);
}

static void enqueue(struct stream *stream, struct copy copy) {
  NEEDS_CONTEXT;
  CHECK(stream && stream->context == contexts[depth - 1] && copy.len > 0);
  if (stream->count == stream->room) stream->copies = realloc(stream->copies, (stream->room = 2 * stream->room + 8) * sizeof copy);
  stream->copies[stream->count++] = copy;
}

int cuInit(unsigned flags) { CHECK(!flags); return spy_started = 1, OK; }
int cuGetErrorName(int code, const char **name) {
  *name = code == OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : code == LAUNCH_FAILED ? "CUDA_ERROR_LAUNCH_FAILED" : NULL;
  return *name ? OK : INVALID_VALUE;
}
int cuDeviceGetCount(int *count) { CHECK(spy_started); return *count = GPUS, OK; }
// A device's handle need not be its ordinal.
int cuDeviceGet(int *device, int index) { CHECK(spy_started); return *device = 100 + index, index < GPUS ? OK : INVALID_DEVICE; }
int cuDeviceGetName(char *name, int room, int device) { return snprintf(name, room, "Simulated GPU"), OK; }
int cuDeviceGetPCIBusId(char *id, int room, int device) { return snprintf(id, room, "FFFF:%02X:00.0", device), OK; }
int cuDevicePrimaryCtxRetain(long *context, int device) { return spy_contexts++, retained[device - 100]++, *context = device - 99, OK; }
int cuDevicePrimaryCtxRelease_v2(int device) { CHECK(retained[device - 100]-- > 0); return spy_contexts--, OK; }
int cuCtxPushCurrent_v2(long context) { CHECK(depth < 16); return contexts[depth++] = context, OK; }
int cuCtxPopCurrent_v2(long *context) { CHECK(depth > 0); return *context = contexts[--depth], OK; }
int cuThreadExchangeStreamCaptureMode(int *mode) { int was = capture_mode; return capture_mode = *mode, *mode = was, OK; }
int cuCtxGetDevice(int *device) { return !spy_started ? NOT_INITIALIZED : !depth ? INVALID_CONTEXT : (*device = contexts[depth - 1] + 99, OK); }

int cuPointerGetAttributes(unsigned count, int *attributes, void **answers, uint64_t address) {
  spy_probes++;
  if (!spy_started) return NOT_INITIALIZED;
  struct block block = find(address);
  for (unsigned i = 0; i < count; i++) switch (attributes[i]) {
    case 2: *(unsigned *)answers[i] = !block.kind ? 0 : block.kind == PINNED ? 1 : 2; break;
    case 9: *(int *)answers[i] = block.kind ? block.gpu : -2; break;
    default: CHECK(!"a known attribute");
  }
  return OK;
}

int cuPointerSetAttribute(const unsigned *value, int attribute, uint64_t address) {
  CHECK(attribute == 6 && find(address).kind == DEVICE);
  return spy_synchronous += *value, OK;
}

int cuMemGetAddressRange_v2(uint64_t *start, size_t *len, uint64_t address) {
  NEEDS_CONTEXT;
  struct block block = find(address);
  return *start = block.start, *len = block.len, block.kind ? OK : NOT_FOUND;
}

int cuMemAlloc_v2(uint64_t *start, size_t len) {
  NEEDS_CONTEXT;
  if (len > 1ul << 36) return OUT_OF_MEMORY;
  *start = allocate(DEVICE, len), *real(*start, 1) = 0x55;
  return spy_allocations++, OK;
}
int cuMemFree_v2(uint64_t start) {
  char name[16];
  MAY_WAIT;
  CHECK(!pthread_getname_np(pthread_self(), name, sizeof name) && strncmp(name, "towline-io", 10));
  spy_open_when_freed = spy_open;
  return spy_allocations--, release(DEVICE, start);
}
int cuMemHostAlloc(void **start, size_t len, unsigned flags) { NEEDS_CONTEXT; return *start = (void *)allocate(PINNED, len), spy_pinned++, OK; }
int cuMemFreeHost(void *start) { return spy_pinned--, release(PINNED, (uint64_t)start); }

int cuStreamCreate(struct stream **stream, unsigned flags) {
  NEEDS_CONTEXT;
  CHECK(flags == 1);
  return *stream = calloc(1, sizeof **stream), (*stream)->context = contexts[depth - 1], spy_streams++, OK;
}
int cuStreamDestroy_v2(struct stream *stream) { CHECK(!stream->count); return free(stream->copies), free(stream), spy_streams--, OK; }
int cuMemsetD8Async(uint64_t to, unsigned char byte, size_t len, struct stream *stream) {
  CHECK(!byte);
  return enqueue(stream, (struct copy){real(to, len), NULL, len}), OK;
}
int cuMemcpyAsync(uint64_t to, uint64_t from, size_t len, struct stream *stream) {
  return enqueue(stream, (struct copy){real(to, len), real(from, len), len}), spy_copies++, OK;
}

int cuStreamSynchronize(struct stream *stream) {
  NEEDS_CONTEXT;
  MAY_WAIT;
  // It holds that many calls, until the test sets the number to 0.
  if (++spy_waiting <= spy_holds) while (spy_holds) usleep(1000);
  int code = spy_is_broken ? LAUNCH_FAILED : OK;
  for (struct copy *copy; stream->count > 0;) {
    copy = &stream->copies[--stream->count];
    if (!code) copy->from ? memmove(copy->to, copy->from, copy->len) : memset(copy->to, 0, copy->len);
  }
  return spy_waiting--, code;
}

int cuEventCreate(long **event, unsigned flags) { NEEDS_CONTEXT; return *event = calloc(1, sizeof **event), spy_events++, OK; }
int cuEventRecord(long *event, long stream) { NEEDS_CONTEXT; return *event = spy_launched, spy_recorded_stream = stream, OK; }
int cuEventDestroy_v2(long *event) { return free(event), spy_events--, OK; }
int cuEventQuery(long *event) {
  MAY_WAIT;
  return spy_is_broken ? LAUNCH_FAILED : spy_finished < *event ? NOT_READY : OK;
}

int cuIpcGetMemHandle(handle *out, uint64_t start) {
  NEEDS_CONTEXT;
  struct block block = find(start);
  struct stat facts;
  CHECK(block.kind == DEVICE && block.start == start && !fstat(block.fd, &facts));
  memset(out, 0, sizeof *out);
  return out->pid = syscall(SYS_getpid), out->fd = block.fd, out->inode = facts.st_ino, out->len = block.len, OK;
}

int cuIpcOpenMemHandle_v2(uint64_t *start, handle in, unsigned flags) {
  NEEDS_CONTEXT;
  CHECK(flags == 1);
  char path[64];
  struct stat facts;
  snprintf(path, sizeof path, "/proc/%ld/fd/%ld", in.pid, in.fd);
  spy_opens++;
  int fd = spy_refuses_ipc ? -1 : open(path, O_RDWR | O_CLOEXEC);
  if (fd < 0 || fstat(fd, &facts) || facts.st_ino != (ino_t)in.inode) return close(fd), MAP_FAILED_;
  return *start = add(IMPORTED, fd, in.len), spy_open++, OK;
}
int cuIpcCloseMemHandle(uint64_t start) { return spy_open--, release(IMPORTED, start); }

#ifndef OLD
int cuMemcpyBatchAsync(uint64_t *to, uint64_t *from, size_t *len, size_t count, int *attributes, size_t *firsts,
                       size_t attribute_count, size_t *failed, struct stream *stream) {
  CHECK(attribute_count == 1 && firsts[0] == 0 && attributes[0] == 1 && count > 0 && failed);
  for (size_t i = 0; i < count; i++) enqueue(stream, (struct copy){real(to[i], len[i]), real(from[i], len[i]), len[i]});
  return spy_batches++, OK;
}

// The file's position says where the range begins in it.
int cuMemGetHandleForAddressRange(int *fd, uint64_t start, size_t len, int type, unsigned long long flags) {
  NEEDS_CONTEXT;
  struct block block = find(start);
  CHECK(type == 1 && !flags && (start | len) % PAGE == 0 && block.kind == DEVICE);
  if (spy_refuses_dma_buf) return NOT_SUPPORTED;
  return *fd = dup(block.fd), lseek(*fd, start - block.start, SEEK_SET), OK;
}
#endif
