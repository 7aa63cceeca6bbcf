// A wire between two new Ethernet devices, which delays every packet and loses some. Not every kernel has netem.
//
//   lossy_wire DEVICE DEVICE MICROSECONDS ONE_IN
//
// It prints a line once the devices exist, and runs until it is killed.
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

enum { SLOTS = 4096, LONGEST = 9216 };

// The packets on their way, in the order in which they are due.
static struct packet {
  long due, len;
  int to;
  char bytes[LONGEST];
} queue[SLOTS];

static long nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000 + now.tv_nsec;
}

static struct pollfd make_device(const char *name) {
  struct ifreq request = {.ifr_flags = IFF_TAP | IFF_NO_PI};
  strncpy(request.ifr_name, name, IFNAMSIZ - 1);
  int fd = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
  if (fd < 0 || ioctl(fd, TUNSETIFF, &request) < 0) err(1, "cannot make %s", name);
  return (struct pollfd){.fd = fd, .events = POLLIN};
}

int main(int count, char **arguments) {
  if (count != 5) errx(2, "it takes two names, a delay in microseconds, and N to lose one packet in N");
  struct pollfd ends[] = {make_device(arguments[1]), make_device(arguments[2])};
  long delay = atol(arguments[3]) * 1000, one_in = atol(arguments[4]), first = 0, next = 0;
  prctl(PR_SET_TIMERSLACK, 1);
  puts("ready");
  fflush(stdout);
  for (;;) {
    long moved = 0, now = nanoseconds();
    for (int end = 0; end < 2 && next - first < SLOTS; end++) {
      struct packet *packet = &queue[next % SLOTS];
      packet->len = read(ends[end].fd, packet->bytes, LONGEST);
      packet->due = now + delay, packet->to = ends[1 - end].fd;
      if (packet->len > 0) moved++, next += random() % one_in != 0;
    }
    struct packet *oldest = &queue[first % SLOTS];
    // A device that is down refuses the packet, which is then lost.
    for (; first < next && oldest->due <= now; oldest = &queue[++first % SLOTS])
      moved += write(oldest->to, oldest->bytes, oldest->len) > 0;
    if (moved == 0) ppoll(ends, 2, first < next ? &(struct timespec){.tv_nsec = oldest->due - now} : NULL, NULL);
  }
}
