// Stands between an engine and the real libibverbs. It counts what passes, fails calls on demand,
// and enforces smaller limits than the device has. With -DOLD it lacks the optional functions.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#undef ibv_query_port
#undef ibv_reg_mr

// The test reads and sets these by name.
_Atomic long spy_fail_in, spy_events_are_fatal, spy_region_limit, spy_message_limit, spy_live, spy_queues, spy_pairs;
_Atomic long spy_posts, spy_completions, spy_requests, spy_inlined, spy_overruns, spy_relaxed;
_Atomic long spy_most_per_post, spy_most_entries, spy_most_bytes, spy_most_polled, spy_most_outstanding;
_Atomic long spy_cq_depth, spy_mtu, spy_traffic_class, spy_ack_timeout, spy_retries, spy_gid_index;
_Atomic long spy_service_level, spy_dma_bufs, spy_reads, spy_keeps_pairs, spy_keeps_registrations;

#define REAL(name) ((__typeof__(&name))dlsym(dlopen("libibverbs.so.1", RTLD_NOW), #name))
#define MAY_FAIL(result) if (spy_fail_in > 0 && --spy_fail_in == 0) return errno = EIO, result
#define MOST(counter, value) if ((long)(value) > counter) counter = (value)
#define CHECK(ok) if (!(ok)) fprintf(stderr, "spy: not %s\n", #ok), abort()

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct ibv_context_ops provider;
static struct ibv_context *_Atomic dead;
static struct { struct ibv_qp *qp; long depth, outstanding; int head, tail, chains[1024]; } pairs[512];
static struct { struct ibv_cq *cq; long depth; } queues[512];

#define FIND(table, field, value) ({ int at = 0; while (table[at].field != (value)) at++; &table[at]; })
static void *made(void *object) { return spy_live += !!object, object; }

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *first, struct ibv_send_wr **bad) {
  long count = 0, on_queue = 0;
  pthread_mutex_lock(&lock);
  for (struct ibv_send_wr *request = first; request; request = request->next, count++) {
    long bytes = 0;
    for (int i = 0; i < request->num_sge; i++) bytes += request->sg_list[i].length;
    CHECK(!spy_message_limit || bytes <= spy_message_limit);
    MOST(spy_most_bytes, bytes);
    MOST(spy_most_entries, request->num_sge);
    spy_reads += request->opcode == IBV_WR_RDMA_READ;
    spy_inlined += !!(request->send_flags & IBV_SEND_INLINE);
  }
  __auto_type pair = FIND(pairs, qp, qp);
  pair->outstanding += pair->chains[pair->tail++ % 1024] = count;
  // Were every queue pair to fail now, each outstanding request would complete.
  for (int i = 0; i < 512; i++) if (pairs[i].qp && pairs[i].qp->send_cq == qp->send_cq) on_queue += pairs[i].outstanding;
  spy_overruns += pair->outstanding > pair->depth || on_queue > FIND(queues, cq, qp->send_cq)->depth;
  spy_posts++, spy_requests += count;
  MOST(spy_most_per_post, count);
  MOST(spy_most_outstanding, pair->outstanding);
  pthread_mutex_unlock(&lock);
  return provider.post_send(qp, first, bad);
}

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *completions) {
  int count = provider.poll_cq(cq, room, completions);
  MOST(spy_most_polled, room);
  for (int at = 0; at < count; at++) {
    pthread_mutex_lock(&lock);
    spy_completions++;
    for (int i = 0; i < 512 && !completions[at].status; i++)
      if (pairs[i].qp && pairs[i].qp->send_cq == cq && pairs[i].qp->qp_num == completions[at].qp_num)
        pairs[i].outstanding -= pairs[i].chains[pairs[i].head++ % 1024];
    pthread_mutex_unlock(&lock);
  }
  return count;
}

// Moves every queue pair that has requests outstanding to the error state, and counts them.
long spy_break_busy_pairs(void) {
  long broken = 0;
  pthread_mutex_lock(&lock);
  for (int i = 0; i < 512; i++)
    if (pairs[i].qp && pairs[i].outstanding)
      broken += !REAL(ibv_modify_qp)(pairs[i].qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
  pthread_mutex_unlock(&lock);
  return broken;
}

// Makes a device's sysfs folder appear to be `folder`.
void spy_move_sysfs(const char *name, const char *folder) {
  for (struct ibv_device **device = REAL(ibv_get_device_list)(0); *device; device++)
    if (!strcmp((*device)->name, name)) snprintf((*device)->ibdev_path, IBV_SYSFS_PATH_MAX, "%s", folder);
}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
  MAY_FAIL(NULL);
  struct ibv_context *context = made(REAL(ibv_open_device)(device));
  if (context) provider = context->ops, context->ops.post_send = post_send, context->ops.poll_cq = poll_cq;
  return context;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device) {
  MAY_FAIL(EIO);
  int code = REAL(ibv_query_device)(context, device);
  if (spy_region_limit) device->max_mr_size = spy_region_limit;
  return code;
}

int ibv_query_port(struct ibv_context *context, uint8_t number, struct _compat_ibv_port_attr *port) {
  MAY_FAIL(EIO);
  int code = REAL(ibv_query_port)(context, number, port);
  if (spy_message_limit) ((struct ibv_port_attr *)port)->max_msg_sz = spy_message_limit;
  return code;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *start, size_t len, int access) {
  MAY_FAIL(NULL);
  if (pd->context == dead) return errno = EIO, NULL;
  CHECK(!spy_region_limit || len <= (size_t)spy_region_limit);
  spy_relaxed += !!(access & IBV_ACCESS_RELAXED_ORDERING);
  return made(REAL(ibv_reg_mr_iova2)(pd, start, len, (uintptr_t)start, access));
}

#ifndef OLD
struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *start, size_t len, uint64_t iova, unsigned access) {
  CHECK(iova == (uintptr_t)start);
  return ibv_reg_mr(pd, start, len, access);
}

// Takes the dma-bufs of the simulated drivers, which Soft-RoCE would refuse, and never unmaps them.
struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t len, uint64_t iova, int fd, int access) {
  CHECK(offset % 4096 == iova % 4096);
  char *start = mmap(0, offset + len, PROT_READ | PROT_WRITE, MAP_SHARED, fd, lseek(fd, 0, SEEK_CUR));
  return spy_dma_bufs++, made(REAL(ibv_reg_mr_iova2)(pd, start + offset, len, iova, access));
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *table, size_t room, uint32_t flags, size_t size) {
  MAY_FAIL(-EIO);
  return REAL(_ibv_query_gid_table)(context, table, room, flags, size);
}
#endif

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int depth, void *tag, struct ibv_comp_channel *channel, int vector) {
  MAY_FAIL(NULL);
  struct ibv_cq *cq = made(REAL(ibv_create_cq)(context, depth, tag, channel, vector));
  pthread_mutex_lock(&lock);
  if (cq && channel) *FIND(queues, cq, NULL) = (__typeof__(*queues)){cq, depth}, spy_queues++, spy_cq_depth = depth;
  pthread_mutex_unlock(&lock);
  return cq;
}

int ibv_destroy_cq(struct ibv_cq *cq) {
  pthread_mutex_lock(&lock);
  if (cq->channel) FIND(queues, cq, cq)->cq = NULL, spy_queues--;
  pthread_mutex_unlock(&lock);
  int code = REAL(ibv_destroy_cq)(cq);
  return spy_live -= !code, code;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *wanted) {
  MAY_FAIL(NULL);
  long depth = wanted->cap.max_send_wr;
  struct ibv_qp *qp = made(REAL(ibv_create_qp)(pd, wanted));
  pthread_mutex_lock(&lock);
  if (qp) *FIND(pairs, qp, NULL) = (__typeof__(*pairs)){qp, depth}, spy_pairs++;
  pthread_mutex_unlock(&lock);
  return qp;
}

int ibv_dereg_mr(struct ibv_mr *mr) {
  int code = spy_keeps_registrations ? EBUSY : REAL(ibv_dereg_mr)(mr);
  return spy_live -= !code, code;
}

int ibv_destroy_qp(struct ibv_qp *qp) {
  if (spy_keeps_pairs) return EBUSY;
  pthread_mutex_lock(&lock);
  FIND(pairs, qp, qp)->qp = NULL;
  pthread_mutex_unlock(&lock);
  int code = REAL(ibv_destroy_qp)(qp);
  return spy_pairs--, spy_live -= !code, code;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *to, int mask) {
  MAY_FAIL(EIO);
  if (mask & IBV_QP_AV)
    spy_mtu = 128 << to->path_mtu, spy_traffic_class = to->ah_attr.grh.traffic_class, spy_gid_index = to->ah_attr.grh.sgid_index;
  if (mask & IBV_QP_AV) spy_service_level = to->ah_attr.sl;
  if (mask & IBV_QP_TIMEOUT) spy_ack_timeout = to->timeout, spy_retries = to->retry_cnt;
  return REAL(ibv_modify_qp)(qp, to, mask);
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) {
  int code = REAL(ibv_get_async_event)(context, event);
  if (!code && spy_events_are_fatal && event->event_type == IBV_EVENT_PORT_ERR)
    dead = context, event->event_type = IBV_EVENT_DEVICE_FATAL;
  return code;
}

#define MAKES(type, name) type *name(struct ibv_context *context) { MAY_FAIL(NULL); return made(REAL(name)(context)); }
#define DESTROYS(name, type) int name(type *object) { int code = REAL(name)(object); return spy_live -= !code, code; }
#define PASSES(result, name, parameters, arguments) result name parameters { return REAL(name) arguments; }
MAKES(struct ibv_pd, ibv_alloc_pd)
MAKES(struct ibv_comp_channel, ibv_create_comp_channel)
DESTROYS(ibv_close_device, struct ibv_context)
DESTROYS(ibv_dealloc_pd, struct ibv_pd)
DESTROYS(ibv_destroy_comp_channel, struct ibv_comp_channel)
struct ibv_device **ibv_get_device_list(int *count) { MAY_FAIL(NULL); return REAL(ibv_get_device_list)(count); }
PASSES(void, ibv_free_device_list, (struct ibv_device **list), (list))
PASSES(int, ibv_query_gid, (struct ibv_context *context, uint8_t port, int at, union ibv_gid *gid), (context, port, at, gid))
PASSES(void, ibv_ack_async_event, (struct ibv_async_event *event), (event))
PASSES(int, ibv_get_cq_event, (struct ibv_comp_channel *channel, struct ibv_cq **cq, void **tag), (channel, cq, tag))
PASSES(void, ibv_ack_cq_events, (struct ibv_cq *cq, unsigned count), (cq, count))
PASSES(const char *, ibv_wc_status_str, (enum ibv_wc_status status), (status))
