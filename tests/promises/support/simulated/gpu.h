// What the stand-ins for GPU drivers share. There are two GPUs. Their addresses are mapped without any
// rights, so following one crashes. Copies happen only when their stream is synchronised, and a call that
// breaks a documented rule aborts.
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

enum { GPUS = 2, MOST = 4096, PAGE = 4096, MAPPING = 2 << 20 };
#define CHECK(ok) if (!(ok)) fprintf(stderr, "simulated GPU: %s: not %s\n", __func__, #ok), abort()

// The test reads and sets these by name.
_Atomic long spy_started, spy_probes, spy_allocations, spy_pinned, spy_streams, spy_contexts, spy_opens, spy_open;
_Atomic long spy_copies, spy_batches, spy_pageable_bytes, spy_waiting, spy_open_when_freed, spy_exports;
_Atomic long spy_holds, spy_is_broken, spy_refuses_ipc, spy_refuses_dma_buf, spy_errors_left;
// While this is set, allocations are as from the virtual memory API: many mappings, and no IPC handle.
_Atomic long spy_maps_memory;
// The program's kernels end in the order of their launch, on whichever stream.
_Atomic long spy_launched, spy_finished, spy_events, spy_recorded_stream;

enum kind { FREE, DEVICE, IMPORTED, PINNED };
static struct block { enum kind kind; uint64_t start; size_t len; char *real; int fd, gpu, is_mapped; } blocks[MOST];
// It is a call if it has `run`, and otherwise a copy, or zeroing if `from` is null.
struct task { char *to, *from; size_t len; void (*run)(void *); };
static struct stream { int gpu, is_live; size_t count, room; struct task *tasks; } streams[MOST];
typedef union { struct { long pid, fd, inode, len; }; char bytes[64]; } handle;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic int used;
static __thread int capture_mode;
// The calling thread's GPU. It aborts if there is none.
static int current_gpu(void);
// Waiting for the device must not break a graph that another thread is capturing.
#define MAY_WAIT CHECK(capture_mode == 2)

static int exchange_capture_mode(int *mode) {
  int was = capture_mode;
  return capture_mode = *mode, *mode = was, 0;
}

static int describe_bus(char *id, int room, int gpu) { return snprintf(id, room, "FFFF:%02X:00.0", 0xA0 + gpu), 0; }

static struct block find(uint64_t address) {
  struct block found = {FREE};
  pthread_mutex_lock(&lock);
  for (int i = 0; i < used && !found.kind; i++)
    if (blocks[i].kind && address - blocks[i].start < blocks[i].len) found = blocks[i];
  pthread_mutex_unlock(&lock);
  return found;
}

static int is_on_device(uint64_t address) { return find(address).kind == DEVICE || find(address).kind == IMPORTED; }

static uint64_t add(enum kind kind, int fd, size_t len, int gpu) {
  char *real = mmap(0, len, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  // The page after it belongs to no allocation.
  char *shown = kind == PINNED ? real : mmap(0, len + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CHECK(real != MAP_FAILED && shown != MAP_FAILED);
  int at = 0;
  pthread_mutex_lock(&lock);
  while (blocks[at].kind) CHECK(++at < MOST);
  blocks[at] = (struct block){kind, (uint64_t)shown, len, real, fd, gpu, kind == DEVICE && spy_maps_memory};
  if (at >= used) used = at + 1;
  pthread_mutex_unlock(&lock);
  return (uint64_t)shown;
}

static char *real(uint64_t address, size_t len) {
  struct block block = find(address);
  if (!block.kind) return spy_pageable_bytes += len, (char *)address;
  CHECK(address + len <= block.start + block.len);
  return block.real + (address - block.start);
}

// Gives 0 if there is no room.
static uint64_t allocate(enum kind kind, size_t len, int gpu) {
  if (len > 1ul << 36) return 0;
  int fd = memfd_create("simulated-gpu", MFD_CLOEXEC);
  CHECK(len > 0 && fd >= 0 && !ftruncate(fd, len));
  uint64_t start = add(kind, fd, len, gpu);
  *real(start, 1) = 0x55;
  return ++*(kind == PINNED ? &spy_pinned : &spy_allocations), start;
}

// For tests that stand for the program, with any vendor.
uint64_t spy_allocate(size_t len, int gpu) { return spy_started = 1, allocate(DEVICE, len, gpu); }
char *spy_bytes_at(uint64_t address, size_t len) { return real(address, len); }

static int release(enum kind kind, uint64_t start) {
  char name[16];
  int at = 0;
  current_gpu();
  if (kind == DEVICE) {
    MAY_WAIT;
    CHECK(!pthread_getname_np(pthread_self(), name, sizeof name) && strncmp(name, "towline-io", 10));
    spy_open_when_freed = spy_open;
  }
  pthread_mutex_lock(&lock);
  while (blocks[at].kind != kind || blocks[at].start != start) CHECK(++at < MOST);
  munmap(blocks[at].real, blocks[at].len), close(blocks[at].fd), blocks[at].kind = FREE;
  if (kind != PINNED) munmap((void *)start, blocks[at].len + PAGE);
  pthread_mutex_unlock(&lock);
  return --*(kind == DEVICE ? &spy_allocations : kind == PINNED ? &spy_pinned : &spy_open), 0;
}

// False for an unknown address.
static int range_around(uint64_t address, uint64_t *start, size_t *len) {
  current_gpu();
  struct block block = find(address);
  size_t before = block.is_mapped ? (address - block.start) / MAPPING * MAPPING : 0, rest = block.len - before;
  *start = block.start + before, *len = block.is_mapped && rest > MAPPING ? MAPPING : rest;
  return block.kind != FREE;
}

static struct stream *create_stream(void) {
  int at = 0, gpu = current_gpu();
  pthread_mutex_lock(&lock);
  while (streams[at].is_live) CHECK(++at < MOST);
  streams[at] = (struct stream){gpu, 1};
  pthread_mutex_unlock(&lock);
  return spy_streams++, &streams[at];
}

static int destroy_stream(struct stream *stream) {
  CHECK(stream->is_live && !stream->count && stream->gpu == current_gpu());
  return free(stream->tasks), stream->is_live = 0, spy_streams--, 0;
}

static int enqueue(struct stream *stream, struct task task) {
  CHECK(stream && stream->is_live && stream->gpu == current_gpu() && task.len > 0);
  if (stream->count == stream->room) stream->tasks = realloc(stream->tasks, (stream->room = 2 * stream->room + 8) * sizeof task);
  return stream->tasks[stream->count++] = task, 0;
}

static int enqueue_copy(struct stream *stream, uint64_t to, uint64_t from, size_t len) {
  return enqueue(stream, (struct task){real(to, len), real(from, len), len});
}

static int enqueue_zeroing(struct stream *stream, uint64_t to, int byte, size_t len) {
  CHECK(!byte);
  return enqueue(stream, (struct task){real(to, len), NULL, len});
}

// Runs the tasks last first, since a batch has no order. False if the device is broken.
static int synchronise(struct stream *stream) {
  CHECK(stream->gpu == current_gpu());
  MAY_WAIT;
  if (!stream->count) return !spy_is_broken;
  // It holds that many calls, until the test sets the number to 0.
  if (++spy_waiting <= spy_holds) while (spy_holds) usleep(1000);
  int works = !spy_is_broken;
  while (stream->count > 0) {
    struct task *task = &stream->tasks[--stream->count];
    if (!works) continue;
    if (task->run) task->run(task->to);
    else task->from ? memmove(task->to, task->from, task->len) : memset(task->to, 0, task->len);
  }
  return spy_waiting--, works;
}

static long *create_event(void) { return current_gpu(), spy_events++, calloc(1, sizeof(long)); }
static int destroy_event(long *event) { return free(event), spy_events--, 0; }

// A stream is one of ours, or any small number.
static int record_event(long *event, struct stream *stream) {
  current_gpu();
  if (stream >= streams && stream < streams + MOST) synchronise(stream);
  return *event = spy_launched, spy_recorded_stream = (long)stream, 0;
}

static int is_reached(long *event) {
  MAY_WAIT;
  return spy_finished >= *event;
}

static handle handle_of_file(int fd, size_t len) {
  struct stat facts;
  CHECK(!fstat(fd, &facts));
  handle made = {.bytes = {0}};
  return made.pid = syscall(SYS_getpid), made.fd = fd, made.inode = facts.st_ino, made.len = len, made;
}

// False for memory that has no handle.
static int export(uint64_t start, handle *out) {
  current_gpu();
  struct block block = find(start);
  if (block.is_mapped) return 0;
  CHECK(block.kind == DEVICE && block.start == start);
  return *out = handle_of_file(block.fd, block.len), 1;
}

static int open_file(handle in) {
  char path[64];
  struct stat facts;
  snprintf(path, sizeof path, "/proc/%ld/fd/%ld", in.pid, in.fd);
  int fd = open(path, O_RDWR | O_CLOEXEC);
  return fd >= 0 && !fstat(fd, &facts) && facts.st_ino == (ino_t)in.inode ? fd : (close(fd), -1);
}

// Gives 0 if it fails.
static uint64_t import(handle in) {
  int fd = spy_refuses_ipc ? -1 : open_file(in);
  spy_opens++;
  return fd < 0 ? 0 : (spy_open++, add(IMPORTED, fd, in.len, current_gpu()));
}

// A dma-buf is the allocation's file. Its position says where the dma-buf begins in it.
static int dma_buf_from(struct block block, uint64_t start) {
  char path[64];
  snprintf(path, sizeof path, "/proc/self/fd/%d", block.fd);
  int fd = open(path, O_RDWR | O_CLOEXEC);
  return lseek(fd, start - block.start, SEEK_SET), fd;
}
