// Stands in for libfabric.so.1 on an EFA device, with the rules of the fabric `efa-direct`. A call that
// breaks one aborts. With -DINSTANT every request completes at once and moves nothing, for a benchmark.
#define _GNU_SOURCE
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define CHECK(ok) if (!(ok)) fprintf(stderr, "simulated EFA: %s: not %s\n", __func__, #ok), abort()
#define MR_MODE (FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_HMEM)

// The test reads and sets these by name. The second and third have a bit for each NIC.
_Atomic long spy_nics = 1, spy_dead_nics, spy_refusing_nics, spy_requests, spy_doorbells, spy_keeps_endpoints;

struct domain { struct fid_domain fid; int nic; _Atomic int children; };
struct table { struct fid_av fid; struct endpoint *endpoint; int has_peer; };

#include "gate.h"
#include "efa_nic.h"

// A description, with all that it points to.
struct description {
  struct fi_info info;
  struct fi_tx_attr tx;
  struct fi_ep_attr endpoint;
  struct fi_domain_attr domain;
  struct fi_fabric_attr fabric;
  struct fid_nic nic;
  struct fi_device_attr device;
  struct fi_bus_attr bus;
  char name[8];
};

long spy_is_old;

uint32_t fi_version(void) { return FI_VERSION(2, 6); }
const char *fi_strerror(int code) { return strerror(code); }

struct fi_info *fi_dupinfo(const struct fi_info *original) {
  struct description *it = calloc(1, sizeof *it);
  if (original) *it = *(const struct description *)original, it->fabric.prov_name = strdup(it->fabric.prov_name);
  it->info.next = NULL, it->info.tx_attr = &it->tx, it->info.ep_attr = &it->endpoint, it->info.nic = &it->nic;
  it->info.domain_attr = &it->domain, it->info.fabric_attr = &it->fabric;
  return it->nic.device_attr = &it->device, it->nic.bus_attr = &it->bus, it->device.name = it->name, &it->info;
}

void fi_freeinfo(struct fi_info *info) {
  for (struct fi_info *next; info; info = next) next = info->next, free(info->fabric_attr->prov_name), free(info);
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints, struct fi_info **found) {
  CHECK(version >= FI_VERSION(1, 20) && hints->mode & FI_CONTEXT2 && hints->ep_attr->type == FI_EP_RDM);
  CHECK((hints->domain_attr->mr_mode & MR_MODE) == MR_MODE && hints->domain_attr->threading == FI_THREAD_SAFE);
  CHECK((hints->caps & (FI_LOCAL_COMM | FI_REMOTE_COMM)) == FI_REMOTE_COMM && !strcmp(hints->fabric_attr->prov_name, "efa"));
  *found = NULL;
  for (int nic = spy_nics; nic--;) {
    struct description *it = (struct description *)fi_dupinfo(hints);
    snprintf(it->name, sizeof it->name, "efa%d", nic & 31);
    it->fabric.name = spy_is_old ? "efa" : "efa-direct", it->tx.size = DEPTH, it->endpoint.max_msg_size = 1 << 30, it->domain.mr_key_size = 4;
    it->bus = (struct fi_bus_attr){FI_BUS_PCI, {.pci = {0xffff, nic}}};
    it->info.next = *found, *found = &it->info;
  }
  return 0;
}

static int close_region(struct fid *fid) {
  struct region *region = (struct region *)fid, **at = &regions;
  pthread_mutex_lock(&regions_lock);
  while (*at != region) at = &(*at)->next;
  *at = region->next, region->domain->children--;
  pthread_mutex_unlock(&regions_lock);
  if (region->gpu >= 0) munmap(region->real - region->start % 4096, region->len + region->start % 4096);
  return free(region), 0;
}

// A GPU's memory is taken only as a dma-buf of a simulated driver.
static int open_region(struct fid *fid, const struct fi_mr_attr *wanted, uint64_t flags, struct fid_mr **out) {
  static struct fi_ops own = {sizeof own, close_region};
  static _Atomic uint64_t last_key;
  struct domain *domain = (struct domain *)fid;
  const struct { int fd; uint64_t offset, len, base; } *dma_buf = flags == 1ull << 40 ? (const void *)wanted->mr_iov : NULL;
  if (spy_refusing_nics >> domain->nic & 1 || (wanted->iface != FI_HMEM_SYSTEM) != !!dma_buf) return -FI_EFAULT;
  struct region *it = calloc(1, sizeof *it);
  *it = (struct region){{{.ops = &own}, it, ++last_key}, NULL, domain, .access = wanted->access, .gpu = dma_buf ? wanted->device.cuda : -1};
  if (dma_buf) {
    uint64_t offset = lseek(dma_buf->fd, 0, SEEK_CUR) + dma_buf->offset, within = offset % 4096;
    it->start = dma_buf->base + dma_buf->offset, it->len = dma_buf->len;
    it->real = (char *)mmap(0, it->len + within, PROT_READ | PROT_WRITE, MAP_SHARED, dma_buf->fd, offset - within) + within;
    CHECK(it->start % 4096 == within);
  } else {
    it->real = wanted->mr_iov->iov_base, it->start = (uint64_t)it->real, it->len = wanted->mr_iov->iov_len;
  }
  pthread_mutex_lock(&regions_lock);
  it->next = regions, regions = it, domain->children++;
  pthread_mutex_unlock(&regions_lock);
  return *out = &it->fid, 0;
}

static ssize_t read_queue(struct fid_cq *fid, void *to, size_t room) {
  struct queue *queue = (struct queue *)fid;
  pthread_mutex_lock(&queue->lock);
  ssize_t count = (size_t)queue->count < room ? (size_t)queue->count : room;
  memcpy(to, queue->done + (queue->count -= count), count * sizeof *queue->done);
  if (!count) count = queue->error ? -FI_EAVAIL : -FI_EAGAIN;
  pthread_mutex_unlock(&queue->lock);
  return count;
}

static ssize_t read_error(struct fid_cq *fid, struct fi_cq_err_entry *entry, uint64_t flags) {
  return entry->err = ((struct queue *)fid)->error, ((struct queue *)fid)->error = 0, 1;
}

static int try_wait(struct fid_fabric *fabric, struct fid **fids, int count) {
  struct queue *queue = (struct queue *)fids[0];
  eventfd_t events;
  pthread_mutex_lock(&queue->lock);
  eventfd_read(queue->fd, &events);
  int is_armed = queue->is_armed = !queue->count && !queue->error;
  pthread_mutex_unlock(&queue->lock);
  return is_armed ? 0 : -FI_EAGAIN;
}

static int control_queue(struct fid *fid, int command, void *fd) { CHECK(command == FI_GETWAIT); return *(int *)fd = ((struct queue *)fid)->fd, 0; }
static int close_queue(struct fid *fid) { CHECK(!((struct queue *)fid)->endpoints); return close(((struct queue *)fid)->fd), free(fid), 0; }

static int open_queue(struct fid_domain *domain, struct fi_cq_attr *wanted, struct fid_cq **out, void *context) {
  static struct fi_ops own = {sizeof own, close_queue, .control = control_queue};
  static struct fi_ops_cq calls = {sizeof calls, .read = read_queue, .readerr = read_error};
  CHECK(wanted->format == FI_CQ_FORMAT_CONTEXT);
  int fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
  if (fd < 0) return -errno;
  struct queue *it = malloc(sizeof *it);
  return *it = (struct queue){{{.ops = &own}, &calls}, PTHREAD_MUTEX_INITIALIZER, .fd = fd}, *out = &it->fid, 0;
}

// A socket that is connected takes packets from that peer alone.
static int insert(struct fid_av *fid, const void *address, size_t count, fi_addr_t *out, uint64_t flags, void *context) {
  struct table *table = (struct table *)fid;
  struct sockaddr_un peer = {AF_UNIX};
  memcpy(peer.sun_path + 1, address, 5);
  return *out = 7, table->has_peer = !connect(table->endpoint->socket, &peer, sizeof peer.sun_family + 6);
}

static int close_table(struct fid *fid) { CHECK(!((struct table *)fid)->endpoint); return free(fid), 0; }

static int open_table(struct fid_domain *domain, struct fi_av_attr *wanted, struct fid_av **out, void *context) {
  static struct fi_ops own = {sizeof own, close_table};
  static struct fi_ops_av calls = {sizeof calls, insert};
  struct table *it = malloc(sizeof *it);
  return *it = (struct table){{{.ops = &own}, &calls}}, *out = &it->fid, 0;
}

static ssize_t post(struct fid_ep *fid, const struct fi_msg_rma *message, uint64_t flags, int writes) {
  struct endpoint *endpoint = (struct endpoint *)fid;
#ifdef INSTANT
  // The engine's own lock guards the queue.
  return endpoint->queue->done[endpoint->queue->count++] = message->context, 0;
#endif
  static __thread unsigned calls;
  struct region *region = message->desc[0];
  uint64_t offset = (uint64_t)message->msg_iov->iov_base - region->start, len = message->msg_iov->iov_len;
  CHECK(flags & FI_DELIVERY_COMPLETE && message->iov_count == 1 && message->addr == 7 && endpoint->table->has_peer);
  CHECK(region->domain == endpoint->domain && offset < region->len && len - 1 < region->len - offset);
  CHECK(region->access & (writes ? FI_WRITE : FI_READ) && message->rma_iov->len == len);
  pthread_mutex_lock(&endpoint->lock);
  struct request *it = endpoint->requests;
  while (it->context) CHECK(++it < endpoint->requests + DEPTH);
  // Now and then it has no room.
  int is_taken = ++calls % 97 != 0;
  if (is_taken) {
    *it = (struct request){message->context, writes, 0, region->real + offset, message->rma_iov->key, message->rma_iov->addr, len, len};
    it->context[7] = (uint64_t)it, spy_requests++;
  }
  if (!is_taken || !(flags & FI_MORE)) {
    for (int slot = 0; slot < DEPTH; slot++) endpoint->requests[slot].is_rung = 1;
    spy_doorbells++, eventfd_write(endpoint->wake, 1);
  }
  pthread_mutex_unlock(&endpoint->lock);
  return is_taken ? 0 : -FI_EAGAIN;
}
static ssize_t post_read(struct fid_ep *fid, const struct fi_msg_rma *message, uint64_t flags) { return post(fid, message, flags, 0); }
static ssize_t post_write(struct fid_ep *fid, const struct fi_msg_rma *message, uint64_t flags) { return post(fid, message, flags, 1); }

// The kernel's own names for sockets are five characters long.
static int get_name(fid_t fid, void *to, size_t *room) {
  struct sockaddr_un ours;
  socklen_t len = sizeof ours;
  CHECK(*room >= 5 && !getsockname(((struct endpoint *)fid)->socket, &ours, &len));
  return memcpy(to, ours.sun_path + 1, *room = 5), 0;
}

static int bind_endpoint(struct fid *fid, struct fid *other, uint64_t flags) {
  struct endpoint *it = (struct endpoint *)fid;
  if (flags) it->queue = (struct queue *)other, it->queue->endpoints++;
  else it->table = (struct table *)other, it->table->endpoint = it;
  return 0;
}

static int enable(struct fid *fid, int command, void *argument) {
  struct endpoint *it = (struct endpoint *)fid;
  CHECK(command == FI_ENABLE && it->queue && it->table);
  int error = pthread_create(&it->thread, NULL, run_nic, it);
  return it->is_closing = error, -error;
}

static int close_endpoint(struct fid *fid) {
  struct endpoint *it = (struct endpoint *)fid;
  if (spy_keeps_endpoints) return -FI_EBUSY;
  if (!it->is_closing) it->is_closing = 1, eventfd_write(it->wake, 1), pthread_join(it->thread, NULL);
  it->queue->endpoints--, it->table->endpoint = NULL, it->domain->children--;
  return close(it->socket), close(it->wake), free(it), 0;
}

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **out, void *context) {
  static struct fi_ops own = {sizeof own, close_endpoint, bind_endpoint, enable};
  static struct fi_ops_cm naming = {sizeof naming, .getname = get_name};
  static struct fi_ops_rma rma = {sizeof rma, .readmsg = post_read, .writemsg = post_write};
  int packets = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0), wake = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
  if (packets < 0 || wake < 0) return close(packets), close(wake), -FI_EMFILE;
  CHECK(!bind(packets, &(struct sockaddr_un){AF_UNIX}, sizeof(sa_family_t)));
  struct endpoint *it = malloc(sizeof *it);
  *it = (struct endpoint){{{.ops = &own}, .cm = &naming, .rma = &rma}, (struct domain *)domain, .lock = PTHREAD_MUTEX_INITIALIZER,
                          .gate = {++spy_endpoints}, .socket = packets, .wake = wake};
  return it->seed = it->gate.number, it->domain->children++, *out = &it->fid, 0;
}

static int close_domain(struct fid *fid) { CHECK(!((struct domain *)fid)->children); return free(fid), 0; }

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **out, void *context) {
  static struct fi_ops own = {sizeof own, close_domain};
  static struct fi_ops_domain calls = {sizeof calls, open_table, open_queue, open_endpoint};
  static struct fi_ops_mr memory = {sizeof memory, .regattr = open_region};
  struct domain *it = malloc(sizeof *it);
  return *it = (struct domain){{{.ops = &own}, &calls, &memory}, info->nic->bus_attr->attr.pci.bus_id}, *out = &it->fid, 0;
}

static int close_fabric(struct fid *fid) { return free(fid), 0; }

int fi_fabric(struct fi_fabric_attr *wanted, struct fid_fabric **out, void *context) {
  static struct fi_ops own = {sizeof own, close_fabric};
  static struct fi_ops_fabric calls = {sizeof calls, open_domain, .trywait = try_wait};
  return *out = malloc(sizeof **out), **out = (struct fid_fabric){{.ops = &own}, &calls}, 0;
}
