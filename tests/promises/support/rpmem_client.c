// An rpmem client, on the real librdmacm. It connects to HOST PORT from SOURCE, obeys one order for
// each line of its input, and prints one line for each:
//
//   send OPCODE NUMBER ADDRESS BYTES   the response's three fields, or "gone"
//   read KEY ADDRESS LEN               the bytes in hexadecimal, or "gone"
//   write KEY ADDRESS TEXT             nothing is awaited, so the next command follows right behind
#include <endian.h>
#include <poll.h>
#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <string.h>

static struct {
  struct command { uint32_t opcode, number; uint64_t address; char reserved[48]; } request, response;
  char bytes[1 << 16];
} memory;

int main(int count, char **arguments) {
  struct rdma_addrinfo *source, *server, passive = {.ai_flags = RAI_PASSIVE, .ai_port_space = RDMA_PS_TCP};
  struct ibv_qp_init_attr wanted = {.cap = {8, 1, 1, 1}, .qp_type = IBV_QPT_RC};
  struct rdma_cm_id *id;
  struct ibv_wc done;
  setbuf(stdout, NULL);
  if (count != 4 || rdma_getaddrinfo(arguments[3], "0", &passive, &source)) return 2;
  struct rdma_addrinfo active = {.ai_port_space = RDMA_PS_TCP, .ai_src_addr = source->ai_src_addr, .ai_src_len = source->ai_src_len};
  if (rdma_getaddrinfo(arguments[1], arguments[2], &active, &server) || rdma_create_ep(&id, server, NULL, &wanted)) return perror("client"), 2;
  struct ibv_mr *region = rdma_reg_msgs(id, &memory, sizeof memory);
  struct rdma_conn_param terms = {.initiator_depth = 1, .responder_resources = 1, .retry_count = 7, .rnr_retry_count = 7};
  if (rdma_connect(id, &terms)) return puts("rejected"), 0;
  puts("connected");

  for (char line[256]; fgets(line, sizeof line, stdin);) {
    long long first, second, address, len;
    if (sscanf(line, "send %lld %lld %lld %lld", &first, &second, &address, &len) == 4) {
      memset(&memory.request, 0xa5, sizeof memory.request);
      memory.request.opcode = htobe32(first), memory.request.number = htobe32(second), memory.request.address = htobe64(address);
      if (rdma_post_recv(id, NULL, &memory.response, 48, region) || rdma_post_send(id, NULL, &memory.request, len, region, IBV_SEND_SIGNALED)) return 2;
      // A disconnection flushes nothing here until this end has answered it.
      int found = 0;
      for (struct pollfd event = {id->channel->fd, POLLIN}; !found && !poll(&event, 1, 1);) found = ibv_poll_cq(id->recv_cq, 1, &done);
      if (!found || done.status || done.byte_len != 48) return puts("gone"), 0;
      printf("%u %d %lu\n", be32toh(memory.response.opcode), (int)be32toh(memory.response.number), be64toh(memory.response.address));
      rdma_get_send_comp(id, &done);
    } else if (sscanf(line, "read %lld %lld %lld", &first, &address, &len) == 3) {
      rdma_post_read(id, NULL, memory.bytes, len, region, IBV_SEND_SIGNALED, address, first);
      if (rdma_get_send_comp(id, &done) != 1 || done.status) return puts("gone"), 0;
      for (int at = 0; at < len; at++) printf("%02hhx", memory.bytes[at]);
      puts("");
    } else if (sscanf(line, "write %lld %lld %s", &first, &address, memory.bytes) == 3) {
      rdma_post_write(id, NULL, memory.bytes, strlen(memory.bytes), region, 0, address, first);
      puts("");
    }
  }
  return rdma_disconnect(id);
}
