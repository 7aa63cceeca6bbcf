/* What Towline's libflagcx.so has beyond FlagCX's interface. For C and C++. */

#ifndef TOWLINE_FLAGCX_H_
#define TOWLINE_FLAGCX_H_

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
  TOWLINE_XFER_RUNNING = 1,
  TOWLINE_XFER_DONE = 0,
  TOWLINE_XFER_FAILED = -1,
  /* The handle or the id is not known, or the transfer is older than the last 65,536 failures. */
  TOWLINE_XFER_UNKNOWN = -2
};

/* One of the above. It never blocks, and may be called again. */
int towlineXferOutcome(void *conn, uint64_t transferId);

/* Why this thread's last failed call failed, or "". It is valid until the thread's next call. */
const char *towlineLastError(void);

#ifdef __cplusplus
}
#endif

#endif
