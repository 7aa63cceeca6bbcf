// What the kernel allows, for the workloads of `towline bench`, with no engine in the way.
//
//   cc -O2 -pthread limit.c -o limit && ./limit [WORKLOAD [METHOD,...]]
//
// tcp     blocking writev and readv straight between the blocks, one ack per transfer
// staged  the same, gathered into and scattered from a 256 KiB buffer
// cma     process_vm_writev
// memcpy  both pools mapped in one process
// A figure after a slash uses two connections or threads. The last line is a 64-byte round trip.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define POOL (512ul << 20)
#define STAGE (256ul << 10)
#define CHECK(ok) do { if (!(ok)) { perror(#ok); exit(1); } } while (0)

enum method { TCP, STAGED, CMA, MEMCPY, METHODS };
static const char *method_names[] = {"tcp", "staged", "cma", "memcpy"};
static const struct { const char *name; size_t count, size; } workloads[] = {
    {"weights", 64, 4 << 20}, {"kv32k", 4096, 32 << 10}, {"kv4k", 16384, 4 << 10}, {"token", 65536, 256}};

struct lane { enum method method; struct iovec *from, *to; size_t count; int fd; pid_t peer; long done; };

static double now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec + t.tv_nsec / 1e9;
}

static char *pool(void) {
  char *p = mmap(0, POOL, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CHECK(p != MAP_FAILED);
  madvise(p, POOL, MADV_HUGEPAGE);
  return p;
}

static struct iovec *scatter(char *base, size_t count, size_t size) {
  size_t slots = POOL / size, *order = malloc(slots * sizeof *order);
  struct iovec *blocks = malloc(count * sizeof *blocks);
  for (size_t i = 0; i < slots; i++) order[i] = i;
  for (size_t i = 0; i < count; i++) {
    size_t pick = i + random() % (slots - i);
    blocks[i] = (struct iovec){base + order[pick] * size, size};
    order[pick] = order[i];
  }
  free(order);
  return blocks;
}

static void socket_pair(int fds[2]) {
  struct sockaddr_in at = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
  socklen_t length = sizeof at;
  int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
  CHECK(!bind(listener, (void *)&at, length) && !listen(listener, 1) && !getsockname(listener, (void *)&at, &length));
  fds[0] = socket(AF_INET, SOCK_STREAM, 0);
  CHECK(!connect(fds[0], (void *)&at, length));
  fds[1] = accept(listener, 0, 0);
  for (int i = 0; i < 2; i++) setsockopt(fds[i], IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  close(listener);
}

static void move_all(ssize_t (*io)(int, const struct iovec *, int), int fd, struct iovec *blocks, size_t count) {
  for (size_t at = 0, skip = 0; at < count;) {
    struct iovec whole = blocks[at];
    blocks[at] = (struct iovec){(char *)whole.iov_base + skip, whole.iov_len - skip};
    ssize_t moved = io(fd, blocks + at, count - at < 1024 ? count - at : 1024);
    CHECK(moved > 0);
    blocks[at] = whole;
    for (skip += moved; at < count && skip >= blocks[at].iov_len; at++) skip -= blocks[at].iov_len;
  }
}

static void move_staged(int sending, int fd, struct iovec *blocks, size_t count) {
  static __thread char stage[STAGE];
  size_t size = blocks->iov_len, fit = STAGE / size;
  for (size_t at = 0; at < count; at += fit) {
    struct iovec whole = {stage, fit * size};
    if (sending) for (size_t i = 0; i < fit; i++) memcpy(stage + i * size, blocks[at + i].iov_base, size);
    move_all(sending ? writev : readv, fd, &whole, 1);
    if (!sending) for (size_t i = 0; i < fit; i++) memcpy(blocks[at + i].iov_base, stage + i * size, size);
  }
}

static void *receive(void *argument) {
  struct lane *lane = argument;
  for (;;) {
    if (lane->method == STAGED) move_staged(0, lane->fd, lane->to, lane->count);
    else move_all(readv, lane->fd, lane->to, lane->count);
    CHECK(write(lane->fd, "", 1) == 1);
  }
}

static void *transmit(void *argument) {
  struct lane *lane = argument;
  char ack;
  for (double start = now(); now() - start < 0.7; lane->done++) {
    if (lane->method == MEMCPY)
      for (size_t i = 0; i < lane->count; i++) memcpy(lane->to[i].iov_base, lane->from[i].iov_base, lane->to[i].iov_len);
    else if (lane->method == CMA)
      for (size_t i = 0, n; i < lane->count; i += n) {
        n = lane->count - i < 1024 ? lane->count - i : 1024;
        CHECK(process_vm_writev(lane->peer, lane->from + i, n, lane->to + i, n, 0) > 0);
      }
    else {
      if (lane->method == STAGED) move_staged(1, lane->fd, lane->from, lane->count);
      else move_all(writev, lane->fd, lane->from, lane->count);
      CHECK(read(lane->fd, &ack, 1) == 1);
    }
  }
  return 0;
}

static double bandwidth(enum method method, size_t count, size_t size, int width) {
  char *here = pool(), *there = pool(), ready;
  struct iovec *from = scatter(here, count, size), *to = scatter(there, count, size);
  struct lane lanes[2];
  pthread_t threads[2];
  int fds[2][2];
  for (int i = 0; i < width; i++) {
    socket_pair(fds[i]);
    lanes[i] = (struct lane){method, from + i * count / width, to + i * count / width, count / width, fds[i][1], 0, 0};
  }
  pid_t peer = fork();
  if (!peer) {
    memset(there, 1, POOL);
    for (int i = 0; i < width; i++) pthread_create(threads + i, 0, receive, lanes + i);
    CHECK(write(fds[0][1], "", 1) == 1);
    pause();
  }
  memset(here, 2, POOL);
  if (method == MEMCPY) memset(there, 1, POOL);
  CHECK(read(fds[0][0], &ready, 1) == 1);
  double start = now(), bytes = 0;
  for (int i = 0; i < width; i++) {
    lanes[i].fd = fds[i][0], lanes[i].peer = peer;
    pthread_create(threads + i, 0, transmit, lanes + i);
  }
  for (int i = 0; i < width; i++) pthread_join(threads[i], 0), bytes += 1.0 * lanes[i].done * lanes[i].count * size;
  double rate = bytes / (now() - start) / 1e9;
  kill(peer, SIGKILL), waitpid(peer, 0, 0);
  for (int i = 0; i < width; i++) close(fds[i][0]), close(fds[i][1]);
  munmap(here, POOL), munmap(there, POOL), free(from), free(to);
  return rate;
}

static double round_trip(int flags) {
  int fds[2];
  char message[64] = {0};
  socket_pair(fds);
  pid_t peer = fork();
  if (!peer)
    for (;;) if (recv(fds[1], message, 64, flags) > 0) send(fds[1], message, 64, 0);
  long trips = 0;
  double start = now();
  for (; now() - start < 0.7; trips++)
    for (send(fds[0], message, 64, 0); recv(fds[0], message, 64, flags) <= 0;) {}
  kill(peer, SIGKILL), waitpid(peer, 0, 0);
  return 0.7e6 / trips;
}

int main(int argc, char **argv) {
  setbuf(stdout, 0);
  printf("GB/s    ");
  for (int m = 0; m < METHODS; m++) printf("%14s", method_names[m]);
  for (size_t w = 0; w < sizeof workloads / sizeof *workloads; w++) {
    size_t count = workloads[w].count, size = workloads[w].size;
    if (argc > 1 && strcmp(argv[1], workloads[w].name)) continue;
    printf("\n%-8s", workloads[w].name);
    for (int m = 0; m < METHODS; m++)
      if ((m == STAGED && size > STAGE) || (argc > 2 && !strstr(argv[2], method_names[m]))) printf("%14s", "-");
      else printf("   %5.2f/", bandwidth(m, count, size, 1)), printf("%5.2f", bandwidth(m, count, size, 2));
  }
  if (argc > 1 && strcmp(argv[1], "ping")) return puts("") < 0;
  printf("\nping     %.1f us blocking", round_trip(0));
  printf(", %.1f us polling\n", round_trip(MSG_DONTWAIT));
}
