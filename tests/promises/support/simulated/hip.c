// Stands in for libamdhip64.so. With -DOLD it lacks what ROCm 6 lacks.
#include "gpu.h"

enum { OK, INVALID_VALUE, OUT_OF_MEMORY, INVALID_DEVICE = 101, NOT_FOUND = 500, NOT_READY = 600, LAUNCH_FAILED = 719 };

static __thread int device, last_error;

static int current_gpu(void) { return device; }

// Every call starts the driver, and its error stays with the thread until it is asked for.
static int end(int code) {
  spy_started = 1;
  if (code) spy_errors_left += !last_error, last_error = code;
  return code;
}

int hipGetLastError(void) {
  int code = last_error;
  return spy_errors_left -= !!code, last_error = 0, code;
}
const char *hipGetErrorName(int code) {
  return code == OUT_OF_MEMORY ? "hipErrorOutOfMemory" : code == LAUNCH_FAILED ? "hipErrorLaunchFailure" : "hipErrorUnknown";
}
int hsa_system_get_info(int attribute, uint16_t *version) { CHECK(!attribute); return spy_probes++, spy_started ? *version = 1, OK : 0x100b; }
int hipGetDevicePropertiesR0600(void *properties, int device) { abort(); }
int hipGetDeviceCount(int *count) { return *count = GPUS, end(OK); }
int hipGetDevice(int *out) { return *out = device, end(OK); }
int hipSetDevice(int index) { return end(index < GPUS ? device = index, OK : INVALID_DEVICE); }
int hipDeviceGetName(char *name, int room, int device) { return snprintf(name, room, "Simulated GPU"), end(OK); }
int hipDeviceGetPCIBusId(char *id, int room, int device) { return end(describe_bus(id, room, device)); }
int hipThreadExchangeStreamCaptureMode(int *mode) { return end(exchange_capture_mode(mode)); }

int hipPointerGetAttributes(struct { int type, device; void *pointers[2]; int rest[2]; } *facts, uint64_t address) {
  struct block block = find(address);
  memset(facts, 0, sizeof *facts);
  facts->type = block.kind == PINNED ? 1 : 2, facts->device = block.gpu;
  return end(block.kind ? OK : INVALID_VALUE);
}

int hipMemGetAddressRange(uint64_t *start, size_t *len, uint64_t address) { return end(range_around(address, start, len) ? OK : NOT_FOUND); }
int hipMalloc(uint64_t *start, size_t len) { return end((*start = allocate(DEVICE, len, device)) ? OK : OUT_OF_MEMORY); }
int hipFree(uint64_t start) { return end(release(DEVICE, start)); }
int hipHostMalloc(uint64_t *start, size_t len, unsigned flags) { return *start = allocate(PINNED, len, device), end(OK); }
int hipHostFree(uint64_t start) { return end(release(PINNED, start)); }

int hipStreamCreateWithFlags(struct stream **stream, unsigned flags) { CHECK(flags == 1); return *stream = create_stream(), end(OK); }
int hipStreamDestroy(struct stream *stream) { return end(destroy_stream(stream)); }
int hipStreamSynchronize(struct stream *stream) { return end(synchronise(stream) ? OK : LAUNCH_FAILED); }
int hipMemsetAsync(uint64_t to, int byte, size_t len, struct stream *stream) { return end(enqueue_zeroing(stream, to, byte, len)); }
int hipMemcpyAsync(uint64_t to, uint64_t from, size_t len, int kind, struct stream *stream) {
  CHECK(kind == 4);
  return spy_copies++, end(enqueue_copy(stream, to, from, len));
}

int hipEventCreateWithFlags(long **event, unsigned flags) { return *event = create_event(), end(OK); }
int hipEventRecord(long *event, struct stream *stream) { return end(record_event(event, stream)); }
int hipEventDestroy(long *event) { return end(destroy_event(event)); }
int hipEventQuery(long *event) { return end(spy_is_broken ? LAUNCH_FAILED : is_reached(event) ? OK : NOT_READY); }

int hipIpcGetMemHandle(handle *out, uint64_t start) { return end(export(start, out) ? OK : INVALID_VALUE); }
int hipIpcOpenMemHandle(uint64_t *start, handle in, unsigned flags) { CHECK(flags == 1); return end((*start = import(in)) ? OK : INVALID_VALUE); }
int hipIpcCloseMemHandle(uint64_t start) { return end(release(IMPORTED, start)); }

// The dma-buf is of the whole allocation.
int hsa_amd_portable_export_dmabuf(uint64_t start, size_t len, int *fd, uint64_t *offset) {
  struct block block = find(start);
  CHECK(block.kind == DEVICE);
  return spy_refuses_dma_buf ? 0x1000 : (*fd = dma_buf_from(block, block.start), *offset = start - block.start, OK);
}

#ifndef OLD
int hipMemcpyBatchAsync(uint64_t *to, uint64_t *from, size_t *len, size_t count, void *attributes, size_t *firsts,
                        size_t attribute_count, size_t *failed, struct stream *stream) {
  CHECK(!attributes && !attribute_count && count > 0 && failed);
  // With this variable it is a faulty driver, for `towline selftest` to find.
  for (size_t i = !!getenv("LOSES_A_COPY"); i < count; i++) enqueue_copy(stream, to[i], from[i], len[i]);
  return spy_batches++, end(OK);
}
#endif
