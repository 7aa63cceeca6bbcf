// The device behind efa.c. Each endpoint has a thread, which trades packets with its one peer over a Unix
// socket. It sends them in a random order, and lets them land in another.
//
// A write to a GPU is acknowledged at once, but lands only when a read of that GPU follows, as PCIe allows.
enum { PACKET = 32 << 10, DEPTH = 128 };
enum packet_kind { WRITE, READ, DATA, ACK, REFUSED };

struct packet { struct packet *next; enum packet_kind kind; int slot; uint64_t key, address, offset, len; char bytes[]; };
struct region { struct fid_mr fid; struct region *next; struct domain *domain; uint64_t start, len, access; char *real; int gpu; };
struct request { uint64_t *context; int writes, is_rung; char *local; uint64_t key, address, len, unsent, done; };

struct queue {
  struct fid_cq fid;
  pthread_mutex_t lock;
  void *done[DEPTH];
  int count, error, fd, is_armed, endpoints;
};

struct endpoint {
  struct fid_ep fid;
  struct domain *domain;
  struct queue *queue;
  struct table *table;
  // It guards the requests.
  pthread_mutex_t lock;
  struct request requests[DEPTH];
  // These are the thread's own.
  struct packet *arrived, *leaving, *posted;
  struct gate gate;
  unsigned seed;
  pthread_t thread;
  int socket, wake;
  _Atomic int is_closing;
};

static pthread_mutex_t regions_lock = PTHREAD_MUTEX_INITIALIZER;
static struct region *regions;

static void complete(struct queue *queue, void *context, int error) {
  pthread_mutex_lock(&queue->lock);
  CHECK(queue->count < DEPTH);
  if (error) queue->error = error;
  else queue->done[queue->count++] = context;
  if (queue->is_armed) queue->is_armed = 0, eventfd_write(queue->fd, 1);
  pthread_mutex_unlock(&queue->lock);
}

static struct packet *push(struct packet **list, struct packet header, const char *bytes) {
  struct packet *packet = malloc(sizeof header + (bytes ? header.len : 0));
  *packet = header, packet->next = *list;
  if (bytes) memcpy(packet->bytes, bytes, header.len);
  return *list = packet;
}

static void drop_first(struct packet **list) {
  struct packet *first = *list;
  *list = first->next, free(first);
}

// The caller holds `regions_lock`.
static struct region *region_of(struct endpoint *endpoint, struct packet *packet) {
  struct region *it = regions;
  while (it && it->fid.key != packet->key) it = it->next;
  int fits = it && packet->address >= it->start && packet->len <= it->len && packet->address - it->start <= it->len - packet->len;
  return fits && it->domain == endpoint->domain && it->access & (packet->kind == WRITE ? FI_REMOTE_WRITE : FI_REMOTE_READ) ? it : NULL;
}

// With -1, for every GPU. The oldest write is last in the list, and lands first.
static void land_posted(struct endpoint *endpoint, int gpu) {
  struct packet *oldest = NULL, *packet;
  while ((packet = endpoint->posted)) endpoint->posted = packet->next, packet->next = oldest, oldest = packet;
  while ((packet = oldest)) {
    struct region *region = region_of(endpoint, packet);
    CHECK(region);
    oldest = packet->next;
    if (gpu < 0 || region->gpu == gpu) memcpy(region->real + (packet->address - region->start), packet->bytes, packet->len), free(packet);
    else packet->next = endpoint->posted, endpoint->posted = packet;
  }
}

static void serve(struct endpoint *endpoint, struct packet *packet) {
  struct packet answer = *packet;
  pthread_mutex_lock(&regions_lock);
  struct region *region = region_of(endpoint, packet);
  char *bytes = region ? region->real + (packet->address - region->start) : NULL;
  answer.kind = !region ? REFUSED : packet->kind == WRITE ? ACK : DATA;
  if (answer.kind == ACK) region->gpu < 0 ? memcpy(bytes, packet->bytes, packet->len) : push(&endpoint->posted, *packet, packet->bytes);
  if (answer.kind == DATA && region->gpu >= 0) land_posted(endpoint, region->gpu);
  push(&endpoint->leaving, answer, answer.kind == DATA ? bytes : NULL);
  pthread_mutex_unlock(&regions_lock);
}

static void take_answer(struct endpoint *endpoint, struct packet *packet) {
  pthread_mutex_lock(&endpoint->lock);
  struct request *request = &endpoint->requests[packet->slot];
  uint64_t *context = request->context;
  CHECK(context && context[7] == (uint64_t)request);
  if (packet->kind == DATA) memcpy(request->local + packet->offset, packet->bytes, packet->len);
  if (packet->kind == REFUSED) complete(endpoint->queue, context, FI_EACCES);
  else if ((request->done += packet->len) == request->len) request->context = NULL, complete(endpoint->queue, context, 0);
  pthread_mutex_unlock(&endpoint->lock);
}

// Each packet lands now or in a later round, by the toss of a coin.
static void land_some(struct endpoint *endpoint) {
  int is_holding = 0;
  for (struct packet **at = &endpoint->arrived, *packet; (packet = *at);) {
    int waits = packet->next && rand_r(&endpoint->seed) % 2, has_bytes = packet->kind == WRITE || packet->kind == DATA;
    if (!waits && packet->kind <= DATA && !may_pass(&endpoint->gate, has_bytes ? packet->len : 0)) waits = is_holding = 1;
    if (waits) at = &packet->next;
    else (packet->kind <= READ ? serve : take_answer)(endpoint, packet), drop_first(at);
  }
  if (is_holding || !endpoint->arrived) note_holding(&endpoint->gate, is_holding);
}

// Cuts the last packet off each request, from a random one on. False if there is none.
static int cut_packets(struct endpoint *endpoint) {
  pthread_mutex_lock(&endpoint->lock);
  for (int first = rand_r(&endpoint->seed) % DEPTH, step = 0; step < DEPTH; step++) {
    int slot = (first + step) % DEPTH;
    struct request *it = &endpoint->requests[slot];
    if (!it->context || !it->is_rung || !it->unsent) continue;
    uint64_t len = it->unsent < PACKET ? it->unsent : PACKET, offset = it->unsent -= len;
    struct packet header = {NULL, it->writes ? WRITE : READ, slot, it->key, it->address + offset, offset, len};
    push(&endpoint->leaving, header, it->writes ? it->local + offset : NULL);
  }
  pthread_mutex_unlock(&endpoint->lock);
  return endpoint->leaving != NULL;
}

static void *run_nic(void *argument) {
  struct endpoint *endpoint = argument;
  struct packet *received = malloc(sizeof *received + PACKET), *next;
  while (!endpoint->is_closing) {
    eventfd_t count;
    eventfd_read(endpoint->wake, &count);
    int is_dead = spy_dead_nics >> endpoint->domain->nic & 1;
    for (ssize_t len; (len = recv(endpoint->socket, received, sizeof *received + PACKET, MSG_DONTWAIT)) > 0;)
      if (!is_dead) push(&endpoint->arrived, *received, len > (ssize_t)sizeof *received ? received->bytes : NULL);
    land_some(endpoint);
    while ((endpoint->leaving || cut_packets(endpoint)) && (next = endpoint->leaving)) {
      size_t len = sizeof *next + (next->kind == WRITE || next->kind == DATA ? next->len : 0);
      int error = is_dead ? ENETDOWN : send(endpoint->socket, next, len, MSG_DONTWAIT | MSG_NOSIGNAL) < 0 ? errno : 0;
      if (error == EAGAIN) break;
      if (error && next->kind <= READ) complete(endpoint->queue, NULL, FI_EHOSTUNREACH);
      drop_first(&endpoint->leaving);
    }
    struct pollfd waits[] = {{endpoint->socket, POLLIN | (endpoint->leaving ? POLLOUT : 0)}, {endpoint->wake, POLLIN}};
    if (!endpoint->is_closing) poll(waits, 2, !endpoint->arrived ? -1 : endpoint->gate.is_holding);
  }
  pthread_mutex_lock(&regions_lock), land_posted(endpoint, -1), pthread_mutex_unlock(&regions_lock);
  while (endpoint->arrived) drop_first(&endpoint->arrived);
  while (endpoint->leaving) drop_first(&endpoint->leaving);
  return note_holding(&endpoint->gate, 0), free(received), NULL;
}
