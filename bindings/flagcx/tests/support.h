// What the C++ scenarios share.

#include <dlfcn.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <functional>
#include <string>
#include <thread>

#include "flagcx_p2p.h"
#include "towline_flagcx.h"

#define CHECK(condition) \
  ((condition) ? (void)0 \
               : (fprintf(stderr, "line %d: %s; %s\n", __LINE__, #condition, towlineLastError()), _exit(1)))

using Desc = FlagcxP2pRdmaDesc;
constexpr size_t KIB = 1024;

inline bool said(const char *words) { return strstr(towlineLastError(), words); }

inline bool onLocal() { return std::string(getenv("TOWLINE_TRANSPORTS")) == "local"; }

// A line to the other process.
struct Line {
  int socket;

  template <typename T> void tell(const T &value) {
    CHECK(write(socket, &value, sizeof value) == sizeof value);
  }
  template <typename T> T hear() {
    T value;
    CHECK(recv(socket, &value, sizeof value, MSG_WAITALL) == sizeof value);
    return value;
  }
  void meet() { tell('.'), hear<char>(); }
};

inline void twoProcesses(std::function<void(Line)> target, std::function<void(Line)> initiator) {
  int ends[2], status;
  CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
  pid_t child = fork();
  close(ends[!child]);
  if (!child) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    target({ends[0]});
    exit(0);
  }
  initiator({ends[1]});
  CHECK(waitpid(child, &status, 0) == child && status == 0);
}

struct Memory {
  size_t size;
  char *bytes;

  explicit Memory(size_t size) : size(size) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    bytes = (char *)mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    CHECK(bytes != MAP_FAILED);
  }
  ~Memory() { munmap(bytes, size); }
  uint64_t at(size_t offset = 0) const { return (uint64_t)bytes + offset; }

  static char noise(int seed, size_t index) { return (index * 2654435761u >> 11) + seed; }
  void fill(int seed) {
    for (size_t index = 0; index < size; index++) bytes[index] = noise(seed, index);
  }
  // Whether the block at `offset` is what `fill(seed)` puts at `from`.
  bool holds(size_t offset, int seed, size_t from, size_t len) const {
    for (size_t index = 0; index < len; index++)
      if (bytes[offset + index] != noise(seed, from + index)) return false;
    return true;
  }
};

// Memory of a simulated driver.
struct GpuMemory {
  void *driver = dlopen(getenv("DRIVER"), RTLD_NOW);
  uint64_t start;

  long count(const char *name) { return *(volatile long *)dlsym(driver, name); }

  // False if this maker's driver has no such call.
  template <typename... T> bool call(const char *name, T... arguments) {
    auto function = (int (*)(T...))dlsym(driver, name);
    CHECK(!function || function(arguments...) == 0);
    return function;
  }

  // It also makes the GPU current.
  GpuMemory(int gpu, size_t size) {
    void *context;
    start = ((uint64_t(*)(size_t, int))dlsym(driver, "spy_allocate"))(size, gpu);
    if (call("cuDevicePrimaryCtxRetain", &context, 100 + gpu)) call("cuCtxPushCurrent_v2", context);
    call("hipSetDevice", gpu), call("aclrtSetDevice", gpu);
  }
  void copy(uint64_t to, uint64_t from, size_t len) {
    auto bytes = (char *(*)(uint64_t, size_t))dlsym(driver, "spy_bytes_at");
    memcpy(bytes(to, len), bytes(from, len), len);
  }
};

struct Engine {
  FlagcxP2pEngine *handle = flagcxP2pEngineCreate();

  Engine() { CHECK(handle); }
  ~Engine() { flagcxP2pEngineDestroy(handle); }
  operator FlagcxP2pEngine *() const { return handle; }
  int port() const { return flagcxP2pEngineGetRpcPort(handle); }

  FlagcxP2pMr add(const Memory &memory) {
    FlagcxP2pMr id;
    CHECK(flagcxP2pEngineReg(handle, memory.at(), memory.size, id) == 0);
    return id;
  }
  Desc describe(const Memory &memory) {
    char unaligned[1 + FLAGCX_P2P_DESC_SIZE];
    Desc desc;
    CHECK(flagcxP2pEnginePrepareDesc(handle, add(memory), memory.bytes, memory.size, unaligned + 1) == 0);
    flagcxP2pDeserializeRdmaDesc(unaligned + 1, &desc);
    return desc;
  }
  int serve() {
    CHECK(flagcxP2pEngineStartRpcServer(handle) == 0);
    return port();
  }
  FlagcxP2pConn *connect(int port) {
    FlagcxP2pConn *conn = flagcxP2pEngineConnect(handle, "127.0.0.1", 0, port);
    CHECK(conn);
    return conn;
  }
  FlagcxP2pConn *accept(int itsGpu = 0) {
    char ip[64];
    int gpu = -1;
    FlagcxP2pConn *conn = flagcxP2pEngineAccept(handle, ip, sizeof ip, &gpu);
    CHECK(conn && std::string(ip) == "127.0.0.1" && gpu == itsGpu);
    return conn;
  }
};

inline Desc part(Desc whole, size_t offset, size_t len) {
  CHECK(flagcxP2pEngineUpdateDesc(whole, whole.addr + offset, len) == 0);
  return whole;
}

inline void poll(FlagcxP2pConn *conn, uint64_t id) {
  while (!flagcxP2pEngineXferStatus(conn, id)) std::this_thread::yield();
}

inline int outcome(FlagcxP2pConn *conn, uint64_t id) {
  poll(conn, id);
  return towlineXferOutcome(conn, id);
}

inline uint64_t startWrite(FlagcxP2pConn *conn, const Memory &from, size_t len, Desc to) {
  uint64_t id = 0;
  CHECK(flagcxP2pEngineWrite(conn, 999, from.bytes, len, to, &id) == 0 && id != 0);
  return id;
}

inline int notify(FlagcxP2pConn *conn, char mark) {
  FlagcxP2pNotifyMsg message = {};
  message.name[255] = message.msg[255] = mark;
  return flagcxP2pEngineSendNotif(conn, &message);
}

// The marks of the notifications that have arrived.
inline std::string marks() {
  std::string all;
  for (auto &message : flagcxP2pEngineGetNotifs()) {
    CHECK(message.name[255] == message.msg[255] && !message.name[0] && !message.msg[254]);
    all += message.msg[255];
  }
  return all;
}
