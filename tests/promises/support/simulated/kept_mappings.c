// Keeps what libfabric unmaps. Its shm provider gives two endpoints of one process a single mapping, whereas each of
// two processes would keep its own.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

int munmap(void *start, size_t len) {
  Dl_info caller;
  int is_kept = dladdr(__builtin_return_address(0), &caller) && strstr(caller.dli_fname, "libfabric.so");
  return is_kept ? 0 : syscall(SYS_munmap, start, len);
}
