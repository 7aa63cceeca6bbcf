// The point-to-point interface of Towline's libflagcx.so. It declares what FlagCX's header of this
// name declares, so a program builds against either. docs/flagcx.md is the manual.
//
// Unless said otherwise, an int result is 0 or -1, and a handle result is NULL on failure.
// towline_flagcx.h has the calls that say why. Any thread may call any function.

#ifndef FLAGCX_P2P_H_
#define FLAGCX_P2P_H_

#include <atomic>
#include <cstring>
#include <stddef.h>
#include <stdint.h>
#include <vector>

#define FLAGCX_P2P_MSG_SIZE 256
#define FLAGCX_P2P_DESC_SIZE 64
#define FLAGCX_P2P_IPC_INFO_SIZE 128

constexpr int kFlagcxP2pMaxQpsPerEngine = 8;

typedef struct FlagcxP2pEngine FlagcxP2pEngine;
typedef struct FlagcxP2pConn FlagcxP2pConn;
typedef uint64_t FlagcxP2pMr;

// Engines

// It has its port at once. Peers are let in from the first Accept or StartRpcServer.
FlagcxP2pEngine *flagcxP2pEngineCreate();
// Ends its connections and transfers. Its memory is then given up as by MrDestroy.
void flagcxP2pEngineDestroy(FlagcxP2pEngine *engine);
int flagcxP2pEngineGetRpcPort(FlagcxP2pEngine *engine);
// Gives "ip:port?gpu?port", to be freed with delete[].
int flagcxP2pEngineGetMetadata(FlagcxP2pEngine *engine, char **metadataStr);

// Connections

int flagcxP2pEngineStartRpcServer(FlagcxP2pEngine *engine);
// Blocks until a peer connects, or gives NULL after StopAccept.
FlagcxP2pConn *flagcxP2pEngineAccept(FlagcxP2pEngine *engine, char *ipAddrBuf, size_t ipAddrBufLen,
                                     int *remoteGpuIdx);
// Turns new peers away. Live connections go on.
void flagcxP2pEngineStopAccept(FlagcxP2pEngine *engine);
// Waits for about 20 s for a peer that is still starting.
FlagcxP2pConn *flagcxP2pEngineConnect(FlagcxP2pEngine *engine, const char *ipAddr, int remoteGpuIdx,
                                      int remotePort, bool sameProcess = false);
// The engine's own connection to "host:port". It reconnects by itself, and ConnDestroy ignores it.
FlagcxP2pConn *flagcxP2pEngineGetConn(FlagcxP2pEngine *engine, const char *session);
// Only checks the handle: notifications arrive without it.
int flagcxP2pEngineStartListener(FlagcxP2pConn *conn);
bool flagcxP2pEngineConnIsLocal(FlagcxP2pConn *conn);
// Cancels the connection's unfinished transfers.
void flagcxP2pEngineConnDestroy(FlagcxP2pConn *conn);

// Memory

// Every peer may then read and write it. It must stay mapped until MrDestroy or Destroy.
int flagcxP2pEngineReg(FlagcxP2pEngine *engine, uintptr_t data, size_t size, FlagcxP2pMr &mrId);
// On return the memory may be freed, unless an RDMA device would not give it up. That is logged.
void flagcxP2pEngineMrDestroy(FlagcxP2pEngine *engine, FlagcxP2pMr mr);
int flagcxP2pEngineGetIpcInfo(FlagcxP2pEngine *engine, uintptr_t addr, char *ipcBuf, bool *hasIpc);
int flagcxP2pEngineUpdateIpcInfo(char *ipcBuf, uintptr_t addr, uintptr_t baseAddr, size_t size);

// A place in a peer's region. All that follows `size` names the region, so carry all 64 bytes.
struct FlagcxP2pRdmaDesc {
  uint64_t addr;
  uint32_t size;
  uint32_t rkey;
  uint32_t nmsgs;
  uint32_t rid;
  uint64_t idx;
  char padding[32];
};
static_assert(sizeof(FlagcxP2pRdmaDesc) == FLAGCX_P2P_DESC_SIZE, "it travels as it lies in memory");

inline void flagcxP2pSerializeRdmaDesc(const FlagcxP2pRdmaDesc &desc, char *buf) {
  std::memcpy(buf, &desc, sizeof desc);
}

inline void flagcxP2pDeserializeRdmaDesc(const char *buf, FlagcxP2pRdmaDesc *desc) {
  std::memcpy(desc, buf, sizeof *desc);
}

// For the owner of the memory, who sends the 64 bytes to its peers.
int flagcxP2pEnginePrepareDesc(FlagcxP2pEngine *engine, FlagcxP2pMr mr, const void *data,
                               size_t size, char *descBuf);
// For a peer that knows only the address.
int flagcxP2pEngineMakeDesc(FlagcxP2pConn *conn, uint64_t remoteVa, uint32_t size,
                            FlagcxP2pRdmaDesc *desc);
// Points it elsewhere in the same region. The transfer checks the range.
int flagcxP2pEngineUpdateDesc(FlagcxP2pRdmaDesc &desc, uint64_t remoteAddr, uint32_t size);

// Transfers. Those that give an id go on after the call. Single ones find the local region by address.

int flagcxP2pEngineRead(FlagcxP2pConn *conn, FlagcxP2pMr mr, const void *data, size_t size,
                        FlagcxP2pRdmaDesc desc, uint64_t *transferId);
int flagcxP2pEngineReadVector(FlagcxP2pConn *conn, std::vector<FlagcxP2pMr> mrIds,
                              std::vector<void *> dstVec, std::vector<size_t> sizeVec,
                              std::vector<FlagcxP2pRdmaDesc> descs, int numIovs,
                              uint64_t *transferId, std::vector<char *> ipcBufs = {});
int flagcxP2pEngineWrite(FlagcxP2pConn *conn, FlagcxP2pMr mr, const void *data, size_t size,
                         FlagcxP2pRdmaDesc desc, uint64_t *transferId);
int flagcxP2pEngineWriteVector(FlagcxP2pConn *conn, const std::vector<FlagcxP2pMr> &mrIds,
                               const std::vector<void *> &dstVec,
                               const std::vector<size_t> &sizeVec,
                               const std::vector<FlagcxP2pRdmaDesc> &descs, int numIovs,
                               uint64_t *transferId, const std::vector<char *> &ipcBufs = {});
// 0 means that the bytes are in the peer's memory.
int flagcxP2pEngineWriteVectorSync(FlagcxP2pConn *conn, const std::vector<FlagcxP2pMr> &mrIds,
                                   const std::vector<void *> &srcVec,
                                   const std::vector<size_t> &sizeVec,
                                   const std::vector<FlagcxP2pRdmaDesc> &descs);
int flagcxP2pEngineSend(FlagcxP2pConn *conn, FlagcxP2pMr mr, const void *data, size_t size,
                        uint64_t *transferId);
// The blocks make one message.
int flagcxP2pEngineSendVector(FlagcxP2pConn *conn, std::vector<FlagcxP2pMr> mrIds,
                              std::vector<const void *> srcVec, std::vector<size_t> sizeVec,
                              int numIovs, uint64_t *transferId);
// Blocks until the next message is in place. One that does not fit fails at both ends.
int flagcxP2pEngineRecv(FlagcxP2pConn *conn, FlagcxP2pMr mr, void *data, size_t maxSize);
// True once the transfer has ended, well or badly.
bool flagcxP2pEngineXferStatus(FlagcxP2pConn *conn, uint64_t transferId);

// Notifications

struct FlagcxP2pNotifyMsg {
  char name[FLAGCX_P2P_MSG_SIZE];
  char msg[FLAGCX_P2P_MSG_SIZE];
};

struct FlagcxP2pMd {
  FlagcxP2pNotifyMsg notifyData;
};

// Gives 512 once the peer has it, or -1. It first waits for the connection's reads and writes that
// have an id, and fails, unsent, if one has failed and no call has said so.
int flagcxP2pEngineSendNotif(FlagcxP2pConn *conn, FlagcxP2pNotifyMsg *notifyMsg);
// Takes what all of this process's engines have received. It never blocks.
std::vector<FlagcxP2pNotifyMsg> flagcxP2pEngineGetNotifs();

// Settings

// The FLAGCX_P2P_* variables, as they were at the first call, or FlagCX's defaults.
struct FlagcxP2pGlobalConfig {
  int qpsPerConn = 4;
  int workersPerPool = 4;
  int shardCount = 8;
  size_t sharedCqDepth = 4096;
  size_t maxWrPerPost = 256;
  size_t maxRequests = 256;
  size_t batchPollSize = 64;
  size_t sliceSize = 1ull << 30;
  size_t fragmentLimit = 4096;
  size_t maxSge = 4;
  size_t maxInline = 64;
  uint8_t ibPort = 1;
  int gidIndex = -1;
  int mtuLength = 4096;
  int ibTrafficClass = -1;
  int retryCnt = 7;
  int notifMaxPeers = 64;
  bool enableDestDeviceAffinity = false;
};

const FlagcxP2pGlobalConfig &flagcxP2pGlobalConfig();
// Prints them to standard error, with the Towline settings that are in effect.
void flagcxP2pDumpGlobalConfig();

// The same engine, for ctypes

extern "C" {
void *flagcxP2pRpcEngineCreate(void);
void flagcxP2pRpcEngineDestroy(void *engine);
int flagcxP2pRpcGetPort(void *engine);
int flagcxP2pRpcStartServer(void *engine);
int flagcxP2pRpcRegister(void *engine, uint64_t addr, uint64_t size, uint64_t *mrIdOut);
int flagcxP2pRpcRegisterHost(void *engine, uint64_t addr, uint64_t size, uint64_t *mrIdOut);
void *flagcxP2pRpcGetConn(void *engine, const char *session);
// 0 means that the bytes are in the peer's memory.
int flagcxP2pRpcBatchWriteSync(void *conn, int count, const uint64_t *srcVa, const uint64_t *dstVa,
                               const uint64_t *sizes);
}

// No function uses these types. They are here for programs that name them.

struct FlagcxTransferTask {
  std::atomic<uint64_t> sliceCount{0};
  std::atomic<uint64_t> doneSliceCount{0};
  std::atomic<uint64_t> failedCount{0};
  std::vector<struct FlagcxSlice *> sliceList;

  bool isAllDone() const {
    const uint64_t slices = sliceCount;
    return slices != 0 && slices <= doneSliceCount;
  }
  bool hasErrors() const { return failedCount != 0; }
};

enum FlagcxSliceOp : uint8_t { FLAGCX_SLICE_OP_WRITE = 0, FLAGCX_SLICE_OP_READ = 1 };

struct FlagcxSlice {
  uint64_t srcVa = 0;
  uint64_t dstVa = 0;
  uint32_t length = 0;
  uint32_t lkey = 0;
  uint32_t rkey = 0;
  uint8_t opcode = FLAGCX_SLICE_OP_WRITE;
  FlagcxTransferTask *task = nullptr;
  volatile int *qpDepth = nullptr;

  void markSuccess() {
    if (task) ++task->doneSliceCount;
  }
  void markFailed() {
    if (task) ++task->failedCount, ++task->doneSliceCount;
  }
};

#endif
