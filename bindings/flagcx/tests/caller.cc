// A C++ caller of all 40 functions. Its argument names a scenario.

#include <malloc.h>

#include <future>
#include <map>

#include "support.h"

static void nullAndStaleHandles() {
  FlagcxP2pEngine *destroyed;
  FlagcxP2pConn *closed;
  {
    Engine engine;
    destroyed = engine, closed = engine.connect(engine.serve());
  }
  uint64_t id = 7;
  char buffer[128], *text;
  bool flag;
  Desc desc = {};
  for (auto engine : {(FlagcxP2pEngine *)nullptr, destroyed}) {
    flagcxP2pEngineStopAccept(engine), flagcxP2pEngineMrDestroy(engine, 1), flagcxP2pEngineDestroy(engine);
    CHECK(!flagcxP2pEngineConnect(engine, "127.0.0.1", 0, 1) && said("engine handle"));
    CHECK(!flagcxP2pEngineAccept(engine, buffer, 64, nullptr) && !flagcxP2pEngineGetConn(engine, "127.0.0.1:1"));
    CHECK(flagcxP2pEngineGetRpcPort(engine) == -1 && flagcxP2pEngineStartRpcServer(engine) == -1);
    CHECK(flagcxP2pEngineReg(engine, (uintptr_t)buffer, 8, id) == -1);
    CHECK(flagcxP2pEnginePrepareDesc(engine, 1, buffer, 8, buffer) == -1);
    CHECK(flagcxP2pEngineGetMetadata(engine, &text) == -1);
    CHECK(flagcxP2pEngineGetIpcInfo(engine, 1, buffer, &flag) == -1);
  }
  for (auto conn : {(FlagcxP2pConn *)nullptr, closed}) {
    flagcxP2pEngineConnDestroy(conn);
    CHECK(flagcxP2pEngineStartListener(conn) == -1 && !flagcxP2pEngineConnIsLocal(conn));
    CHECK(flagcxP2pEngineMakeDesc(conn, 1, 1, &desc) == -1 && said("connection handle"));
    CHECK(flagcxP2pEngineRead(conn, 1, buffer, 1, desc, &id) == -1);
    CHECK(flagcxP2pEngineWrite(conn, 1, buffer, 1, desc, &id) == -1);
    CHECK(flagcxP2pEngineReadVector(conn, {1}, {buffer}, {1}, {desc}, 1, &id) == -1);
    CHECK(flagcxP2pEngineWriteVector(conn, {1}, {buffer}, {1}, {desc}, 1, &id) == -1);
    CHECK(flagcxP2pEngineWriteVectorSync(conn, {}, {}, {}, {}) == -1);
    CHECK(flagcxP2pEngineSend(conn, 1, buffer, 1, &id) == -1 && flagcxP2pEngineRecv(conn, 1, buffer, 1) == -1);
    CHECK(flagcxP2pEngineSendVector(conn, {1}, {buffer}, {1}, 1, &id) == -1);
    CHECK(flagcxP2pEngineXferStatus(conn, 1) && towlineXferOutcome(conn, 1) == TOWLINE_XFER_UNKNOWN);
    CHECK(notify(conn, 'x') == -1 && flagcxP2pRpcBatchWriteSync(conn, 0, nullptr, nullptr, nullptr) == -1);
  }
  CHECK(id == 7);
}

static void registering() {
  Memory memory(64 * KIB), hidden(4 * KIB);
  Engine engine;
  FlagcxP2pMr id, inner;
  CHECK(engine.add(memory) == 1 && engine.add(memory) == 1);
  CHECK(flagcxP2pEngineReg(engine, memory.at(), KIB, id) == -1 && said("overlap"));
  CHECK(flagcxP2pEngineReg(engine, memory.at(KIB), KIB, inner) == 0 && inner == 2);
  CHECK(flagcxP2pEngineReg(engine, 0, KIB, id) == -1 && flagcxP2pEngineReg(engine, ~0ul, KIB, id) == -1);
  CHECK(flagcxP2pEngineReg(engine, 8, KIB, id) == -1 && said("not mapped"));
  CHECK(mprotect(hidden.bytes, hidden.size, PROT_NONE) == 0);
  CHECK(flagcxP2pEngineReg(engine, hidden.at(), KIB, id) == -1 && said("cannot read"));

  char info[FLAGCX_P2P_IPC_INFO_SIZE];
  bool hasIpc = true;
  CHECK(flagcxP2pEnginePrepareDesc(engine, inner, memory.bytes, 1, info) == -1);
  CHECK(flagcxP2pEnginePrepareDesc(engine, 9, memory.bytes, 1, info) == -1);
  CHECK(flagcxP2pEngineGetIpcInfo(engine, memory.at(memory.size), info, &hasIpc) == -1);
  CHECK(flagcxP2pEngineGetIpcInfo(engine, memory.at(9 * KIB), info, &hasIpc) == 0 && !hasIpc);
  CHECK(flagcxP2pEngineUpdateIpcInfo(info, 130, 100, 5) == 0 && flagcxP2pEngineUpdateIpcInfo(info, 104, 100, 6) == 0);
  CHECK(flagcxP2pEngineUpdateIpcInfo(info, 99, 100, 7) == -1 && flagcxP2pEngineUpdateIpcInfo(nullptr, 1, 1, 1) == -1);
  uint64_t offsetAndSize[2];
  memcpy(offsetAndSize, info + 72, 16);
  CHECK(offsetAndSize[0] == 34 && offsetAndSize[1] == 6);

  // Neither another engine's end nor that of the region around it touches a region.
  Engine().add(memory);
  flagcxP2pEngineMrDestroy(engine, 1), flagcxP2pEngineMrDestroy(engine, 1), flagcxP2pEngineMrDestroy(engine, 77);
  CHECK(flagcxP2pEngineGetIpcInfo(engine, memory.at(KIB), info, &hasIpc) == 0);
  CHECK(flagcxP2pEngineGetIpcInfo(engine, memory.at(), info, &hasIpc) == -1 && engine.add(memory) == 3);
}

static void asTheNixlPluginCalls() {
  static constexpr size_t BLOCK = 4 * KIB, BLOCKS = 64;
  struct Card { char text[64]; };
  twoProcesses([](Line line) {
    Memory memory(BLOCK * BLOCKS);
    Engine engine;
    Card card = {};
    char *metadata;
    CHECK(flagcxP2pEngineGetMetadata(engine, &metadata) == 0);
    strcpy(card.text, metadata), delete[] metadata;
    line.tell(card);
    FlagcxP2pConn *conn = engine.accept();
    std::thread accepting([&] { CHECK(!flagcxP2pEngineAccept(engine, nullptr, 0, nullptr)); });
    CHECK(flagcxP2pEngineStartListener(conn) == 0 && flagcxP2pEngineStartListener(conn) == 0);
    line.tell(engine.describe(memory));
    while (marks() != "w") std::this_thread::yield();
    for (size_t block = 0; block < BLOCKS; block++)
      CHECK(memory.holds(block * BLOCK, 1, (BLOCKS - 1 - block) * BLOCK, BLOCK));

    flagcxP2pEngineStopAccept(engine), flagcxP2pEngineStopAccept(engine), accepting.join();
    CHECK(!flagcxP2pEngineAccept(engine, nullptr, 0, nullptr));
    uint64_t id;
    CHECK(flagcxP2pEngineRead(conn, 0, memory.bytes + 1, 100, part(line.hear<Desc>(), 7, 1), &id) == 0);
    CHECK(outcome(conn, id) == TOWLINE_XFER_DONE && memory.holds(1, 1, 7, 100) && flagcxP2pEngineConnIsLocal(conn) == onLocal());
    memory.fill(2);
    line.meet(), line.meet();
    flagcxP2pEngineMrDestroy(engine, 1), flagcxP2pEngineConnDestroy(conn);
  }, [](Line line) {
    Memory memory(BLOCK * BLOCKS);
    Engine engine;
    int port, gpu, notifPort;
    CHECK(sscanf(line.hear<Card>().text, "127.0.0.1:%d?%d?%d", &port, &gpu, &notifPort) == 3 && gpu == 0);
    FlagcxP2pConn *conn = flagcxP2pEngineConnect(engine, "localhost", gpu, port);
    CHECK(flagcxP2pEngineConnIsLocal(conn) == onLocal());
    Desc remote = line.hear<Desc>();
    std::vector<FlagcxP2pMr> ids(BLOCKS, engine.add(memory));
    std::vector<size_t> sizes(BLOCKS, BLOCK);
    std::vector<void *> places;
    std::vector<Desc> descs;
    for (size_t block = 0; block < BLOCKS; block++) {
      places.push_back(memory.bytes + block * BLOCK);
      descs.push_back(part(remote, (BLOCKS - 1 - block) * BLOCK, BLOCK));
    }
    uint64_t id;
    memory.fill(1);
    CHECK(flagcxP2pEngineWriteVector(conn, ids, places, sizes, descs, BLOCKS, &id) == 0);
    poll(conn, id), poll(conn, id), poll(conn, 0), poll(conn, 999);
    CHECK(notify(conn, 'w') == 512);
    line.tell(engine.describe(memory));
    line.meet();

    CHECK(!flagcxP2pEngineConnect(engine, "127.0.0.1", 0, port) && said("stopped accepting"));
    CHECK(flagcxP2pEngineReadVector(conn, ids, places, sizes, descs, 2, &id, {nullptr}) == 0);
    CHECK(outcome(conn, id) == TOWLINE_XFER_DONE && memory.holds(BLOCK, 2, (BLOCKS - 2) * BLOCK, BLOCK));
    CHECK(memory.holds(2 * BLOCK, 1, 2 * BLOCK, BLOCK));

    CHECK(flagcxP2pEngineReadVector(conn, ids, places, sizes, descs, 0, &id) == -1);
    CHECK(flagcxP2pEngineWriteVector(conn, ids, places, sizes, descs, BLOCKS + 1, &id) == -1);
    CHECK(flagcxP2pEngineWriteVector(conn, {5}, places, {0}, descs, 1, &id) == -1 && said("id 5"));
    CHECK(flagcxP2pEngineWriteVector(conn, ids, {memory.bytes - 1}, sizes, descs, 1, &id) == -1);
    CHECK(flagcxP2pEngineWriteVector(conn, ids, places, {BLOCK + 1}, descs, 1, &id) == -1 && said("block 0"));
    CHECK(flagcxP2pEngineWrite(conn, 1, memory.bytes, 1, Desc{}, &id) == -1 && said("PrepareDesc"));
    CHECK(flagcxP2pEngineWrite(conn, 1, memory.bytes, 1, remote, nullptr) == -1 && said("transferId is NULL"));
    CHECK(flagcxP2pEngineWriteVectorSync(conn, {}, {}, {}, {}) == 0);
    CHECK(flagcxP2pEngineWriteVectorSync(conn, ids, places, sizes, {remote}) == -1);
    line.meet();
    flagcxP2pEngineConnDestroy(conn);
  });
}

static void asVllmCalls() {
  static constexpr size_t THREADS = 12, LAYERS = 20, BLOCK = 512;
  twoProcesses([](Line line) {
    Memory memory(LAYERS * THREADS * BLOCK);
    void *engine = flagcxP2pRpcEngineCreate();
    CHECK(flagcxP2pRpcStartServer(engine) == 0 && flagcxP2pRpcStartServer(engine) == 0);
    line.tell(flagcxP2pRpcGetPort(engine));
    line.meet();
    for (uint64_t layer = 0, id; layer < LAYERS; layer++)
      CHECK(flagcxP2pRpcRegister(engine, memory.at(layer * THREADS * BLOCK), THREADS * BLOCK, &id) == 0);
    line.tell(memory.at());
    line.meet();
    CHECK(memory.holds(0, 3, 0, memory.size));
    flagcxP2pRpcEngineDestroy(engine);
  }, [](Line line) {
    Memory memory(LAYERS * THREADS * BLOCK);
    Engine engine;
    uint64_t id;
    memory.fill(3);
    CHECK(flagcxP2pRpcRegisterHost(engine, memory.at(), memory.size, &id) == 0);
    std::string session = "127.0.0.1:" + std::to_string(line.hear<int>());
    std::vector<std::future<void *>> threads;
    for (size_t thread = 0; thread < THREADS; thread++)
      threads.push_back(std::async(std::launch::async, flagcxP2pRpcGetConn, engine.handle, session.c_str()));
    FlagcxP2pConn *conn = flagcxP2pEngineGetConn(engine, session.c_str());
    for (auto &thread : threads) CHECK(conn && thread.get() == conn);
    CHECK(!flagcxP2pRpcGetConn(engine, "127.0.0.1") && said("no port") && !flagcxP2pRpcGetConn(engine, nullptr));
    flagcxP2pEngineConnDestroy(conn);
    line.meet();

    uint64_t base = line.hear<uint64_t>();
    for (size_t thread = 0; thread < THREADS; thread++)
      threads[thread] = std::async(std::launch::async, [&, thread]() -> void * {
        uint64_t from[LAYERS], to[LAYERS], sizes[LAYERS];
        for (size_t layer = 0; layer < LAYERS; layer++) {
          size_t offset = (layer * THREADS + thread) * BLOCK;
          from[layer] = memory.at(offset), to[layer] = base + offset, sizes[layer] = BLOCK;
        }
        CHECK(flagcxP2pRpcBatchWriteSync(conn, LAYERS, from, to, sizes) == 0);
        return nullptr;
      });
    for (auto &thread : threads) thread.get();

    // The first block would spoil the target's bytes, and the second runs past the last region.
    uint64_t from[] = {memory.at(99), memory.at()}, to[] = {base, base + LAYERS * THREADS * BLOCK - 1};
    uint64_t sizes[] = {BLOCK, 2}, none[] = {0, 0};
    Desc desc;
    CHECK(flagcxP2pRpcBatchWriteSync(conn, 2, from, to, sizes) == -1 && said("block 1"));
    CHECK(flagcxP2pRpcBatchWriteSync(conn, 2, none, to, sizes) == -1 && said("no local region"));
    CHECK(flagcxP2pRpcBatchWriteSync(conn, -1, from, to, sizes) == -1);
    CHECK(flagcxP2pRpcBatchWriteSync(conn, 1, from, nullptr, sizes) == -1);
    CHECK(flagcxP2pRpcBatchWriteSync(conn, 0, nullptr, nullptr, nullptr) == 0);
    CHECK(flagcxP2pRpcBatchWriteSync(conn, 2, none, none, none) == 0);
    CHECK(flagcxP2pEngineMakeDesc(conn, to[1], 2, &desc) == -1);
    CHECK(flagcxP2pEngineMakeDesc(conn, to[1], 1, &desc) == 0 && desc.addr == to[1] && desc.size == 1);
    line.meet();
  });
}

static void messages() {
  twoProcesses([](Line line) {
    Memory memory(256 * KIB);
    Engine engine;
    FlagcxP2pMr region = engine.add(memory);
    line.tell(engine.port());
    FlagcxP2pConn *conn = engine.accept();
    CHECK(flagcxP2pEngineRecv(conn, region, memory.bytes, memory.size) == 0 && memory.holds(0, 4, 0, memory.size));
    CHECK(flagcxP2pEngineRecv(conn, region, memory.bytes, KIB) == 0);
    CHECK(memory.holds(0, 4, 900, 10) && memory.holds(10, 4, 50, 20) && memory.holds(30, 4, 30, KIB));
    CHECK(flagcxP2pEngineRecv(conn, region, memory.bytes, 9) == -1 && said("10"));
    line.meet();
    CHECK(flagcxP2pEngineRecv(conn, region, memory.bytes, KIB) == -1);
  }, [](Line line) {
    Memory memory(256 * KIB);
    Engine engine;
    FlagcxP2pMr region = engine.add(memory);
    FlagcxP2pConn *conn = engine.connect(line.hear<int>());
    uint64_t whole, gathered, tooLarge;
    memory.fill(4);
    CHECK(flagcxP2pEngineSend(conn, region, memory.bytes, memory.size, &whole) == 0);
    CHECK(flagcxP2pEngineSendVector(conn, {region, region}, {memory.bytes + 900, memory.bytes + 50}, {10, 20}, 2, &gathered) == 0);
    CHECK(flagcxP2pEngineSend(conn, region, memory.bytes, 10, &tooLarge) == 0);
    CHECK(outcome(conn, whole) == TOWLINE_XFER_DONE && outcome(conn, gathered) == TOWLINE_XFER_DONE);
    CHECK(outcome(conn, tooLarge) == TOWLINE_XFER_FAILED);
    line.meet();
  });
}

static void aFailedTransferFailsItsNotification() {
  Memory source(256 * KIB), live(256 * KIB), gone(KIB);
  Engine initiator, target;
  FlagcxP2pConn *conn = initiator.connect(target.serve());
  Desc good = target.describe(live), stale = target.describe(gone);
  FlagcxP2pMr region = initiator.add(source);
  flagcxP2pEngineMrDestroy(target, target.add(gone));

  // Having just seen a success does not let a notification pass a failure.
  uint64_t failed = startWrite(conn, source, KIB, stale), done = startWrite(conn, source, KIB, good);
  poll(conn, done);
  CHECK(notify(conn, '!') == -1 && said("revoked") && notify(conn, 'a') == 512);

  // The thread that saw it end is told, and so is whichever thread notifies next.
  poll(conn, failed);
  std::thread([&] { poll(conn, done), CHECK(notify(conn, '!') == -1 && notify(conn, 'b') == 512); }).join();
  CHECK(notify(conn, '!') == -1 && said("revoked") && notify(conn, 'c') == 512);

  // Each failure fails one notification.
  poll(conn, startWrite(conn, source, KIB, stale)), poll(conn, startWrite(conn, source, KIB, stale));
  CHECK(notify(conn, '!') == -1 && notify(conn, '!') == -1);

  // One notification for two transfers, one from another thread, and one without a look.
  poll(conn, startWrite(conn, source, KIB, stale)), poll(conn, startWrite(conn, source, KIB, good));
  CHECK(notify(conn, '!') == -1);
  std::thread([&] { poll(conn, startWrite(conn, source, KIB, stale)); }).join();
  CHECK(notify(conn, '!') == -1 && notify(conn, 'd') == 512);
  startWrite(conn, source, KIB, stale);
  CHECK(notify(conn, '!') == -1);

  // A caller that has been told of the failure may say so to the peer.
  CHECK(outcome(conn, startWrite(conn, source, KIB, stale)) == TOWLINE_XFER_FAILED && said("revoked"));
  CHECK(flagcxP2pEngineWriteVectorSync(conn, {region}, {source.bytes}, {KIB}, {stale}) == -1);
  source.fill(5);
  startWrite(conn, source, source.size, good);
  CHECK(notify(conn, 'e') == 512 && live.holds(0, 5, 0, live.size));
  flagcxP2pEngineDestroy(target);
  CHECK(marks() == "abcde" && marks() == "");
}

static void registeringAgain() {
  // Long and short transfers find out in different ways.
  Memory source(1025 * KIB), memory(1025 * KIB);
  Engine initiator, target;
  FlagcxP2pConn *conn = initiator.connect(target.serve());
  FlagcxP2pMr region = initiator.add(source);
  uint64_t from = source.at(), to = memory.at();
  for (int round = 1; round <= 6; round++) {
    uint64_t len = round % 2 ? 64 : memory.size;
    Desc old = target.describe(memory), fresh;
    memset(source.bytes, round, len);
    if (round % 3) {
      CHECK(flagcxP2pRpcBatchWriteSync(conn, 1, &from, &to, &len) == 0);
    } else {
      CHECK(flagcxP2pEngineMakeDesc(conn, to, len, &fresh) == 0);
      CHECK(flagcxP2pEngineWriteVectorSync(conn, {region}, {source.bytes}, {len}, {fresh}) == 0);
    }
    flagcxP2pEngineMrDestroy(target, target.add(memory)), target.add(memory);
    memset(source.bytes, -1, len);
    CHECK(outcome(conn, startWrite(conn, source, len, old)) == TOWLINE_XFER_FAILED);
    CHECK(memory.bytes[0] == round && memory.bytes[len - 1] == round);
  }
  flagcxP2pEngineMrDestroy(target, target.add(memory));
  Desc desc;
  CHECK(flagcxP2pEngineMakeDesc(conn, to, 1, &desc) == -1);
  CHECK(flagcxP2pRpcBatchWriteSync(conn, 1, &from, &to, &memory.size) == -1);
}

// The write is far too long to end by itself, and must not go on into the next registration.
static void mrDestroyIsAFence() {
  twoProcesses([](Line line) {
    Memory memory(1024 * KIB);
    Engine engine;
    FlagcxP2pMr region = engine.add(memory);
    line.tell(engine.serve()), line.tell(memory.at());
    while (!*(volatile char *)memory.bytes) std::this_thread::yield();
    flagcxP2pEngineMrDestroy(engine, region);
    memory.fill(6), engine.add(memory);
    line.meet();
    CHECK(memory.holds(0, 6, 0, memory.size));
  }, [](Line line) {
    Memory memory(1024 * KIB);
    Engine engine;
    memset(memory.bytes, 1, memory.size), engine.add(memory);
    FlagcxP2pConn *conn = engine.connect(line.hear<int>());
    const size_t count = 1 << 16;
    std::vector<uint64_t> from(count, memory.at()), to(count, line.hear<uint64_t>()), sizes(count, memory.size);
    CHECK(flagcxP2pRpcBatchWriteSync(conn, count, from.data(), to.data(), sizes.data()) == -1 && said("revoked"));
    line.meet();
  });
}

static void aRegionAbove4Gib() {
  Memory source(KIB), memory(5ul << 30);
  Engine initiator, target;
  FlagcxP2pConn *conn = initiator.connect(target.serve());
  size_t offset = memory.size - KIB;
  source.fill(7), initiator.add(source);
  CHECK(outcome(conn, startWrite(conn, source, KIB, part(target.describe(memory), offset, KIB))) == TOWLINE_XFER_DONE);
  CHECK(memory.holds(offset, 7, 0, KIB));
}

static void unpolledIdsDoNotLeak() {
  Memory memory(2 * KIB);
  Engine engine;
  FlagcxP2pConn *conn = engine.connect(engine.serve());
  Desc desc = part(engine.describe(memory), KIB, 1);
  auto heapAfter = [&](int rounds) {
    for (int round = 0; round < rounds; round++) {
      for (int write = 0; write < 200; write++) startWrite(conn, memory, 1, desc);
      CHECK(notify(conn, 'n') == 512 && marks() == "n");
    }
    return (long)(mallinfo2().uordblks + mallinfo2().hblkhd);
  };
  long before = heapAfter(50);
  // Ten bytes for each id would show.
  CHECK(heapAfter(500) - before < 1000 * 1000 && towlineXferOutcome(conn, 1) == TOWLINE_XFER_DONE);
}

static void connectWaitsForThePeer() {
  using namespace std::chrono_literals;
  Engine initiator;
  std::string port;
  auto connecting = [&] { return std::async(std::launch::async, [&] { return initiator.connect(std::stoi(port)); }); };
  {
    Engine target;
    port = std::to_string(target.port());
    auto beforeAccept = connecting();
    CHECK(beforeAccept.wait_for(200ms) == std::future_status::timeout);
    char cut[4];
    CHECK(flagcxP2pEngineAccept(target, cut, sizeof cut, nullptr) && std::string(cut) == "127" && beforeAccept.get());
  }
  auto beforeCreate = connecting();
  CHECK(beforeCreate.wait_for(500ms) == std::future_status::timeout);
  setenv("TOWLINE_PORT_RANGE", port.c_str(), 1);
  Engine target;
  target.serve(), beforeCreate.get();
  CHECK(!flagcxP2pEngineConnect(initiator, "127.0.0.1", 0, 70000) && said("port"));

  // Destroy wakes a thread that waits in Accept.
  target.accept();
  auto accepting = std::async(std::launch::async, [&] { return flagcxP2pEngineAccept(target, nullptr, 0, nullptr); });
  CHECK(accepting.wait_for(100ms) == std::future_status::timeout);
  flagcxP2pEngineDestroy(target);
  CHECK(!accepting.get());
}

static void endingFromAnExitHandler() {
  static Memory memory(KIB);
  static Engine engine;
  static FlagcxP2pConn *conn = engine.connect(engine.serve());
  static Desc desc = engine.describe(memory);
  CHECK(notify(conn, 'a') == 512);
  atexit([] {
    CHECK(notify(conn, 'b') == 512 && marks() == "ab");
    flagcxP2pEngineStopAccept(engine), flagcxP2pEngineMrDestroy(engine, 1);
    CHECK(flagcxP2pEngineMakeDesc(conn, memory.at(), 1, &desc) == -1);
    flagcxP2pEngineConnDestroy(conn), flagcxP2pEngineDestroy(engine);
    CHECK(flagcxP2pEngineStartListener(conn) == -1 && engine.port() == -1);
  });
}

static void handlesDoNotCrossAFork() {
  Engine engine;
  int port = engine.serve();
  FlagcxP2pConn *conn = engine.connect(port);
  CHECK(notify(conn, 'p') == 512);
  twoProcesses([&](Line) {
    CHECK(notify(conn, '!') == -1 && said("this process") && marks() == "");
    flagcxP2pEngineConnDestroy(conn), flagcxP2pEngineDestroy(engine);
  }, [](Line) {});
  CHECK(notify(conn, 'q') == 512 && marks() == "pq");
}

static void interfaces() {
  Engine initiator, onLoopback;
  setenv("TOWLINE_CONNECT_TIMEOUT", "2s", 1);
  CHECK(!flagcxP2pEngineConnect(Engine(), "127.0.0.2", 0, onLoopback.serve()) && said("refused"));
  setenv("FLAGCX_SOCKET_IFNAME", "=l", 1);
  CHECK(!flagcxP2pEngineCreate() && said("FLAGCX_SOCKET_IFNAME"));
  unsetenv("FLAGCX_SOCKET_IFNAME");
  Engine everywhere;
  CHECK(flagcxP2pEngineConnect(initiator, "127.0.0.2", 0, everywhere.serve()));
}

static void ipv6() {
  setenv("TOWLINE_ADDRESS_FAMILIES", "ipv6", 1);
  Engine engine;
  std::string port = std::to_string(engine.serve());
  char *metadata, ip[64];
  CHECK(flagcxP2pEngineGetMetadata(engine, &metadata) == 0 && metadata == "[::1]:" + port + "?0?" + port);
  delete[] metadata;
  CHECK(flagcxP2pEngineConnect(engine, "::1", 0, engine.port()));
  CHECK(flagcxP2pEngineAccept(engine, ip, sizeof ip, nullptr) && std::string(ip) == "::1");
  for (auto host : {"[::1]:", "::1:"}) CHECK(flagcxP2pEngineGetConn(engine, (host + port).c_str()));
}

static void settings() {
  std::map<std::string, const char *> values = {
      {"QPS_PER_CONN", "2"}, {"WORKERS_PER_POOL", "3"}, {"SHARD_COUNT", "65"}, {"CQ_DEPTH", "0x400"},
      {"MAX_WR_PER_POST", "1"}, {"MAX_REQUESTS", " 48 "}, {"BATCH_POLL_SIZE", "5"}, {"SLICE_SIZE", "64KiB"},
      {"FRAGMENT_LIMIT", "512"}, {"MAX_SGE", "2"}, {"MAX_INLINE", "0"}, {"IB_PORT", "1"}, {"MTU", "1024"},
      {"IB_TC", "104"}, {"RETRY_CNT", "6"}, {"NOTIF_MAX_PEERS", "1"}, {"DEST_DEV_AFFINITY", "7"}};
  for (auto &[name, value] : values) setenv(("FLAGCX_P2P_" + name).c_str(), value, 1);
  setenv("FLAGCX_IB_TIMEOUT", "18", 1), setenv("FLAGCX_IB_RETRY_CNT", "3", 1), setenv("TOWLINE_RDMA_SGE", "3", 1);
  const FlagcxP2pGlobalConfig &config = flagcxP2pGlobalConfig();
  CHECK(config.qpsPerConn == 2 && config.workersPerPool == 3 && config.shardCount == 8);
  CHECK(config.sharedCqDepth == 1024 && config.maxWrPerPost == 1 && config.maxRequests == 48);
  CHECK(config.batchPollSize == 5 && config.sliceSize == 64 * KIB && config.fragmentLimit == 512);
  CHECK(config.maxSge == 2 && config.maxInline == 0 && config.ibPort == 1 && config.gidIndex == -1);
  CHECK(config.mtuLength == 1024 && config.ibTrafficClass == 104 && config.retryCnt == 6);
  CHECK(config.notifMaxPeers == 1 && config.enableDestDeviceAffinity && &config == &flagcxP2pGlobalConfig());
  flagcxP2pDumpGlobalConfig();

  Memory source(200 * KIB), memory(200 * KIB);
  Engine target, first, second;
  FlagcxP2pConn *conn = first.connect(target.serve());
  source.fill(8), first.add(source), first.connect(target.port());
  CHECK(outcome(conn, startWrite(conn, source, source.size, target.describe(memory))) == TOWLINE_XFER_DONE);
  CHECK(memory.holds(0, 8, 0, memory.size));
  CHECK(!flagcxP2pEngineConnect(second, "127.0.0.1", 0, target.port()) && said("NOTIF_MAX_PEERS"));
}

static void gpuMemory() {
  static constexpr size_t BLOCK = 32 * KIB;
  struct Info { char bytes[FLAGCX_P2P_IPC_INFO_SIZE]; };
  twoProcesses([](Line line) {
    GpuMemory memory(0, 8 * BLOCK);
    Engine engine;
    FlagcxP2pMr id;
    Info info;
    Desc desc;
    bool hasIpc;
    uint64_t region = memory.start + BLOCK, words[4];
    long probes = memory.count("spy_probes");
    CHECK(flagcxP2pRpcRegisterHost(engine, region, 4 * BLOCK, &id) == -1 && memory.count("spy_probes") == probes);
    CHECK(flagcxP2pEngineReg(engine, region, 4 * BLOCK, id) == 0);
    CHECK(flagcxP2pEnginePrepareDesc(engine, id, (void *)region, 4 * BLOCK, (char *)&desc) == 0);
    CHECK(flagcxP2pEngineGetIpcInfo(engine, region + 5, info.bytes, &hasIpc) == 0 && hasIpc);
    memcpy(words, info.bytes + 64, sizeof words);
    CHECK(words[0] == memory.start && words[1] == BLOCK && words[2] == 4 * BLOCK && words[3] == (64ul << 32 | 1));
    line.tell(engine.port()), engine.accept(1), line.tell(info), line.tell(desc), line.meet();

    Memory found(4 * BLOCK);
    memory.copy(found.at(), region, found.size);
    for (size_t block = 0; block < 3; block++) CHECK(found.holds((3 - block) * BLOCK, 1, block * BLOCK, BLOCK));
    CHECK(memory.count("spy_opens") == onLocal());
    flagcxP2pEngineMrDestroy(engine, id);
    CHECK(flagcxP2pEngineReg(engine, region, 4 * BLOCK, id) == 0);
    line.meet(), line.meet();
  }, [](Line line) {
    GpuMemory memory(1, 3 * BLOCK);
    Memory host(3 * BLOCK);
    Engine engine;
    char *metadata;
    CHECK(flagcxP2pEngineGetMetadata(engine, &metadata) == 0 && strstr(metadata, "?1?"));
    delete[] metadata;
    FlagcxP2pMr mr;
    host.fill(1), memory.copy(memory.start, host.at(), host.size);
    CHECK(flagcxP2pEngineReg(engine, memory.start, host.size, mr) == 0);
    FlagcxP2pConn *conn = engine.connect(line.hear<int>());
    Info last = line.hear<Info>(), third = last;
    Desc whole = line.hear<Desc>();
    CHECK(flagcxP2pEngineUpdateIpcInfo(last.bytes, whole.addr + 3 * BLOCK, whole.addr, BLOCK) == 0);
    CHECK(flagcxP2pEngineUpdateIpcInfo(third.bytes, whole.addr + 2 * BLOCK, whole.addr, BLOCK) == 0);

    // IPC info overrules a descriptor, needs none, and may be left out for a block.
    uint64_t id;
    char *start = (char *)memory.start;
    CHECK(flagcxP2pEngineWriteVector(conn, {mr, mr, mr}, {start, start + BLOCK, start + 2 * BLOCK}, {BLOCK, BLOCK, BLOCK},
                                     {whole, Desc{}, part(whole, BLOCK, BLOCK)}, 3, &id, {last.bytes, third.bytes, nullptr}) == 0);
    CHECK(outcome(conn, id) == TOWLINE_XFER_DONE);
    auto read = [&](size_t len) { return flagcxP2pEngineReadVector(conn, {mr}, {start}, {len}, {}, 1, &id, {third.bytes}); };
    CHECK(read(BLOCK + 1) == -1 && said("do not fit"));
    CHECK(read(BLOCK) == 0 && outcome(conn, id) == TOWLINE_XFER_DONE);
    memory.copy(host.at(), memory.start, BLOCK);
    CHECK(host.holds(0, 1, BLOCK, BLOCK));
    line.meet(), line.meet();
    CHECK(read(BLOCK) == -1 && said("stale"));
    line.meet();
  });
}

static void choosingDevices() {
  for (auto names : {"=rxe", "^rxe", "rxe:2", "mlx5"}) {
    setenv("FLAGCX_IB_HCA", names, 1);
    CHECK(!flagcxP2pEngineCreate() && said("FLAGCX_IB_HCA"));
  }
  setenv("FLAGCX_IB_HCA", "^=rxe0,RXE3:1", 1);
  flagcxP2pDumpGlobalConfig();
}

static void aGidThatIsNotThere() {
  setenv("FLAGCX_IB_GID_INDEX", "200", 1);
  CHECK(!flagcxP2pEngineCreate() && said("200"));
}

int main(int, char **arguments) {
#define NAMED(scenario) {#scenario, scenario}
  std::map<std::string, void (*)()> scenarios = {
      NAMED(nullAndStaleHandles), NAMED(registering), NAMED(asTheNixlPluginCalls), NAMED(asVllmCalls),
      NAMED(messages), NAMED(aFailedTransferFailsItsNotification), NAMED(registeringAgain),
      NAMED(mrDestroyIsAFence), NAMED(aRegionAbove4Gib), NAMED(unpolledIdsDoNotLeak),
      NAMED(connectWaitsForThePeer), NAMED(interfaces), NAMED(ipv6), NAMED(settings),
      NAMED(endingFromAnExitHandler), NAMED(handlesDoNotCrossAFork),
      NAMED(gpuMemory), NAMED(choosingDevices), NAMED(aGidThatIsNotThere)};
  alarm(80);
  scenarios.at(arguments[1])();
}
