// Stands between an engine and the real libfabric, so that a test can hold requests back.
#include <dlfcn.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "gate.h"

static void *library;
static struct fi_ops_fabric *fabric_calls;
static struct fi_ops_domain *domain_calls;
#define REAL(name) ((__typeof__(&name))dlsym(library, #name))

// A later library has longer tables.
#define TABLE(type) union { struct type calls; char room[512]; }
#define REPLACE(copy, table) (memcpy(&(copy), table, (table)->size), table = &(copy).calls)

struct watched { TABLE(fi_ops_rma) rma; TABLE(fi_ops) own; struct fi_ops_rma *real_rma; struct fi_ops *real; struct gate gate; };

__attribute__((constructor)) static void load(void) { library = dlopen("libfabric.so.1", RTLD_NOW); }

static ssize_t post(struct fid_ep *endpoint, const struct fi_msg_rma *message, uint64_t flags, int writes) {
  struct watched *it = (struct watched *)endpoint->rma;
  note_holding(&it->gate, !may_pass(&it->gate, message->msg_iov->iov_len));
  if (it->gate.is_holding) return -FI_EAGAIN;
  return (writes ? it->real_rma->writemsg : it->real_rma->readmsg)(endpoint, message, flags);
}
static ssize_t post_read(struct fid_ep *endpoint, const struct fi_msg_rma *message, uint64_t flags) { return post(endpoint, message, flags, 0); }
static ssize_t post_write(struct fid_ep *endpoint, const struct fi_msg_rma *message, uint64_t flags) { return post(endpoint, message, flags, 1); }

static int close_endpoint(struct fid *fid) {
  struct watched *it = (struct watched *)((struct fid_ep *)fid)->rma;
  int code = it->real->close(fid);
  return note_holding(&it->gate, 0), free(it), code;
}

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **out, void *context) {
  int code = domain_calls->endpoint(domain, info, out, context);
  if (code) return code;
  struct watched *it = calloc(1, sizeof *it);
  it->real_rma = (*out)->rma, it->real = (*out)->fid.ops, it->gate.number = ++spy_endpoints;
  // The engine would know its own process by the usual name, and refuse it. `kept_mappings.c` makes that safe here.
  char name[64];
  int len = snprintf(name, sizeof name, "fi_ns://towline-%d-%ld", getpid(), it->gate.number);
  if (!strcmp(info->fabric_attr->prov_name, "shm") && fi_setname(&(*out)->fid, name, len + 1)) abort();
  REPLACE(it->rma, (*out)->rma), REPLACE(it->own, (*out)->fid.ops);
  return it->rma.calls.readmsg = post_read, it->rma.calls.writemsg = post_write, it->own.calls.close = close_endpoint, 0;
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **out, void *context) {
  int code = fabric_calls->domain(fabric, info, out, context);
  if (code) return code;
  TABLE(fi_ops_domain) *copy = malloc(sizeof *copy);
  return domain_calls = (*out)->ops, REPLACE(*copy, (*out)->ops), copy->calls.endpoint = open_endpoint, 0;
}

int fi_fabric(struct fi_fabric_attr *attributes, struct fid_fabric **out, void *context) {
  int code = REAL(fi_fabric)(attributes, out, context);
  if (code) return code;
  TABLE(fi_ops_fabric) *copy = malloc(sizeof *copy);
  return fabric_calls = (*out)->ops, REPLACE(*copy, (*out)->ops), copy->calls.domain = open_domain, 0;
}

// Requests are short, so that a part of a transfer can pass.
int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints, struct fi_info **found) {
  int code = REAL(fi_getinfo)(version, node, service, flags, hints, found);
  for (struct fi_info *info = code ? NULL : *found; info; info = info->next) info->ep_attr->max_msg_size = 128 << 10;
  return code;
}

uint32_t fi_version(void) { return REAL(fi_version)(); }
const char *fi_strerror(int code) { return REAL(fi_strerror)(code); }
struct fi_info *fi_dupinfo(const struct fi_info *info) { return REAL(fi_dupinfo)(info); }
void fi_freeinfo(struct fi_info *info) { REAL(fi_freeinfo)(info); }
