// Stands in for libcuda.so.1. With -DOLD it lacks what CUDA 11.4 lacks.
#include "gpu.h"
#include "ptx.h"

enum { OK, INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, INVALID_DEVICE = 101, INVALID_CONTEXT = 201, MAP_FAILED_ = 205,
       NO_COMPILER = 221, NOT_FOUND = 500, NOT_READY = 600, LAUNCH_FAILED = 719, NOT_SUPPORTED = 801 };

_Atomic long spy_synchronous, spy_kernels, spy_modules, spy_lacks_compiler;

static _Atomic int retained[GPUS];
static __thread long contexts[16], depth;

static int current_gpu(void) {
  CHECK(depth > 0 && retained[contexts[depth - 1] - 1] > 0);
  return contexts[depth - 1] - 1;
}

int cuInit(unsigned flags) { CHECK(!flags); return spy_started = 1, OK; }
int cuGetErrorName(int code, const char **name) {
  *name = code == OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : code == LAUNCH_FAILED ? "CUDA_ERROR_LAUNCH_FAILED" : NULL;
  return *name ? OK : INVALID_VALUE;
}
int cuDeviceGetCount(int *count) { CHECK(spy_started); return *count = GPUS, OK; }
// A device's handle need not be its ordinal.
int cuDeviceGet(int *device, int index) { CHECK(spy_started); return *device = 100 + index, index < GPUS ? OK : INVALID_DEVICE; }
int cuDeviceGetName(char *name, int room, int device) { return snprintf(name, room, "Simulated GPU"), OK; }
int cuDeviceGetPCIBusId(char *id, int room, int device) { return describe_bus(id, room, device - 100); }
int cuDevicePrimaryCtxRetain(long *context, int device) { return spy_contexts++, retained[device - 100]++, *context = device - 99, OK; }
int cuDevicePrimaryCtxRelease_v2(int device) { CHECK(retained[device - 100]-- > 0); return spy_contexts--, OK; }
int cuCtxPushCurrent_v2(long context) { CHECK(depth < 16); return contexts[depth++] = context, OK; }
int cuCtxPopCurrent_v2(long *context) { CHECK(depth > 0); return *context = contexts[--depth], OK; }
int cuThreadExchangeStreamCaptureMode(int *mode) { return exchange_capture_mode(mode); }
int cuCtxGetDevice(int *device) { return !spy_started ? NOT_INITIALIZED : !depth ? INVALID_CONTEXT : (*device = contexts[depth - 1] + 99, OK); }

int cuPointerGetAttributes(unsigned count, int *attributes, void **answers, uint64_t address) {
  spy_probes++;
  if (!spy_started) return NOT_INITIALIZED;
  struct block block = find(address);
  for (unsigned i = 0; i < count; i++) switch (attributes[i]) {
    case 2: *(unsigned *)answers[i] = !block.kind ? 0 : block.kind == PINNED ? 1 : 2; break;
    case 9: *(int *)answers[i] = block.kind ? block.gpu : -2; break;
    default: CHECK(!"a known attribute");
  }
  return OK;
}

int cuPointerSetAttribute(const unsigned *value, int attribute, uint64_t address) {
  CHECK(attribute == 6);
  struct block block = find(address);
  return !block.kind ? INVALID_VALUE : block.is_mapped ? NOT_SUPPORTED : (spy_synchronous += *value, OK);
}

int cuMemGetAddressRange_v2(uint64_t *start, size_t *len, uint64_t address) { return range_around(address, start, len) ? OK : NOT_FOUND; }
int cuMemAlloc_v2(uint64_t *start, size_t len) { return (*start = allocate(DEVICE, len, current_gpu())) ? OK : OUT_OF_MEMORY; }
int cuMemFree_v2(uint64_t start) { return release(DEVICE, start); }
int cuMemHostAlloc(uint64_t *start, size_t len, unsigned flags) { return *start = allocate(PINNED, len, current_gpu()), OK; }
int cuMemFreeHost(uint64_t start) { return release(PINNED, start); }

int cuCtxGetStreamPriorityRange(int *lowest, int *highest) { return current_gpu(), *lowest = 0, *highest = -5, OK; }
int cuStreamCreateWithPriority(struct stream **stream, unsigned flags, int priority) {
  CHECK(flags == 1 && priority == -5);
  return *stream = create_stream(), OK;
}
int cuStreamDestroy_v2(struct stream *stream) { return destroy_stream(stream); }
int cuStreamSynchronize(struct stream *stream) { return synchronise(stream) ? OK : LAUNCH_FAILED; }
int cuMemsetD8Async(uint64_t to, unsigned char byte, size_t len, struct stream *stream) { return enqueue_zeroing(stream, to, byte, len); }
int cuMemcpyAsync(uint64_t to, uint64_t from, size_t len, struct stream *stream) { return spy_copies++, enqueue_copy(stream, to, from, len); }

int cuModuleLoadData(struct module **module, const char *text) {
  MAY_WAIT;
  return spy_lacks_compiler ? NO_COMPILER : (*module = parse(text), spy_modules++, OK);
}
int cuModuleGetFunction(struct module **function, struct module *module, const char *name) {
  return *function = module, strcmp(name, "copy_blocks") ? NOT_FOUND : OK;
}
int cuModuleUnload(struct module *module) { return current_gpu(), free(module), spy_modules--, OK; }
int cuLaunchKernel(struct module *function, unsigned blocks, unsigned rows, unsigned layers, unsigned threads, unsigned y,
                   unsigned z, unsigned shared, struct stream *stream, uint64_t **parameters, void **extra) {
  CHECK(blocks > 0 && threads <= 1024 && threads % 32 == 0 && rows * layers * y * z == 1 && !shared && !extra);
  struct launch *launch = malloc(sizeof *launch);
  *launch = (struct launch){function, *parameters[0], *parameters[1], blocks, threads};
  return spy_kernels++, enqueue(stream, (struct task){(char *)launch, NULL, 1, run_kernel});
}

int cuEventCreate(long **event, unsigned flags) { return *event = create_event(), OK; }
int cuEventRecord(long *event, struct stream *stream) { return record_event(event, stream); }
int cuEventDestroy_v2(long *event) { return destroy_event(event); }
int cuEventQuery(long *event) { return spy_is_broken ? LAUNCH_FAILED : is_reached(event) ? OK : NOT_READY; }

int cuIpcGetMemHandle(handle *out, uint64_t start) { return export(start, out) ? OK : INVALID_VALUE; }
int cuIpcOpenMemHandle_v2(uint64_t *start, handle in, unsigned flags) { CHECK(flags == 1); return (*start = import(in)) ? OK : MAP_FAILED_; }
int cuIpcCloseMemHandle(uint64_t start) { return release(IMPORTED, start); }

#ifndef OLD
int cuMemcpyBatchAsync(uint64_t *to, uint64_t *from, size_t *len, size_t count, int *attributes, size_t *firsts,
                       size_t attribute_count, size_t *failed, struct stream *stream) {
  CHECK(attribute_count == 1 && firsts[0] == 0 && attributes[0] == 1 && attributes[5] == 1 && count > 0 && failed);
  for (size_t i = 0; i < count; i++) enqueue_copy(stream, to[i], from[i], len[i]);
  return spy_batches++, OK;
}

int cuMemGetHandleForAddressRange(int *fd, uint64_t start, size_t len, int type, unsigned long long flags) {
  current_gpu();
  CHECK(type == 1 && !flags && (start | len) % PAGE == 0 && find(start).kind == DEVICE);
  return spy_refuses_dma_buf ? NOT_SUPPORTED : (*fd = dma_buf_from(find(start), start), OK);
}
#endif
