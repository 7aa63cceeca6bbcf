// A libibverbs whose one device completes every chain as it is posted, and moves no bytes.
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>
#undef ibv_query_port
#undef ibv_reg_mr

struct queue { struct ibv_cq cq; pthread_mutex_t lock; int armed; unsigned head, tail; uint64_t ids[]; };
struct channel { struct ibv_comp_channel channel; struct ibv_cq *queue; };
#define NEW(type, ...) memcpy(malloc(sizeof(type)), &(type){__VA_ARGS__}, sizeof(type))

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **bad) {
  struct queue *queue = (struct queue *)qp->send_cq;
  while (!(request->send_flags & IBV_SEND_SIGNALED)) request = request->next;
  pthread_mutex_lock(&queue->lock);
  queue->ids[queue->tail++ % queue->cq.cqe] = request->wr_id;
  int rings = queue->armed;
  queue->armed = 0;
  pthread_mutex_unlock(&queue->lock);
  return rings ? eventfd_write(queue->cq.channel->fd, 1) : 0;
}

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *completions) {
  struct queue *queue = (struct queue *)cq;
  int count = 0;
  pthread_mutex_lock(&queue->lock);
  while (count < room && queue->head != queue->tail)
    completions[count++] = (struct ibv_wc){.wr_id = queue->ids[queue->head++ % cq->cqe]};
  pthread_mutex_unlock(&queue->lock);
  return count;
}

static int arm(struct ibv_cq *cq, int solicited) {
  struct queue *queue = (struct queue *)cq;
  pthread_mutex_lock(&queue->lock);
  queue->armed = 1;
  return pthread_mutex_unlock(&queue->lock);
}

struct ibv_device **ibv_get_device_list(int *count) {
  static struct ibv_device device = {.name = "instant", .transport_type = IBV_TRANSPORT_IB}, *list[] = {&device, 0};
  return *count = 1, list;
}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
  return NEW(struct ibv_context, .async_fd = eventfd(0, 0), .ops = {.post_send = post_send, .poll_cq = poll_cq, .req_notify_cq = arm});
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device) {
  *device = (struct ibv_device_attr){.phys_port_cnt = 1, .max_mr_size = -1, .max_qp_wr = 32768, .max_sge = 30,
                                     .max_sge_rd = 30, .max_cqe = 1 << 22, .max_qp_rd_atom = 16, .max_qp_init_rd_atom = 16};
  return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t number, struct _compat_ibv_port_attr *port) {
  *(struct ibv_port_attr *)port = (struct ibv_port_attr){.state = IBV_PORT_ACTIVE, .active_mtu = IBV_MTU_4096, .gid_tbl_len = 1, .max_msg_sz = 1 << 30};
  return 0;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid) { return memset(gid, 1, sizeof *gid), 0; }

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) { return NEW(struct channel, .channel.fd = eventfd(0, 0)); }

// A channel has one queue here, which is enough for a few connections.
struct ibv_cq *ibv_create_cq(struct ibv_context *context, int depth, void *tag, struct ibv_comp_channel *channel, int vector) {
  struct queue *queue = calloc(1, sizeof *queue + depth * sizeof(uint64_t));
  queue->cq = (struct ibv_cq){.cqe = depth, .cq_context = tag, .channel = channel};
  if (channel) ((struct channel *)channel)->queue = &queue->cq;
  return &queue->cq;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **tag) {
  eventfd_t rings;
  if (eventfd_read(channel->fd, &rings)) return -1;
  return *cq = ((struct channel *)channel)->queue, *tag = (*cq)->cq_context, 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) { return NEW(struct ibv_pd, .context = context); }
struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *start, size_t len, int access) { return NEW(struct ibv_mr, .pd = pd); }
struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *wanted) { return NEW(struct ibv_qp, .send_cq = wanted->send_cq); }
int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *to, int mask) { return 0; }
int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) { return errno = EAGAIN, -1; }
void ibv_ack_async_event(struct ibv_async_event *event) {}
void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count) {}
void ibv_free_device_list(struct ibv_device **list) {}
const char *ibv_wc_status_str(enum ibv_wc_status status) { return ""; }
int ibv_close_device(struct ibv_context *context) { return close(context->async_fd), free(context), 0; }
int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) { return close(channel->fd), free(channel), 0; }
int ibv_destroy_cq(struct ibv_cq *cq) { return free(cq), 0; }
int ibv_destroy_qp(struct ibv_qp *qp) { return free(qp), 0; }
int ibv_dereg_mr(struct ibv_mr *mr) { return free(mr), 0; }
int ibv_dealloc_pd(struct ibv_pd *pd) { return free(pd), 0; }
