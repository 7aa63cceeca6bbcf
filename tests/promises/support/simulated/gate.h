// Lets a test hold an endpoint's bytes back, as it does with a wire.
#include <stdatomic.h>

// How many more bytes may pass, or -1 for any number.
_Atomic long spy_allowance = -1;
// How many endpoints are holding bytes back.
_Atomic long spy_held;
// Endpoints are numbered as they are made. If this is not 0, those above it are never held.
_Atomic long spy_endpoints, spy_last_held;

struct gate { long number; int is_holding; };

static void note_holding(struct gate *gate, int is_holding) {
  spy_held += is_holding - gate->is_holding, gate->is_holding = is_holding;
}

static int may_pass(struct gate *gate, long bytes) {
  if (spy_last_held && gate->number > spy_last_held) return 1;
  // What does not fit closes the gate, so that shorter requests do not trickle through.
  long left = spy_allowance;
  while (left >= 0 && !atomic_compare_exchange_weak(&spy_allowance, &left, bytes <= left ? left - bytes : 0)) {}
  return left < 0 || (left > 0 && bytes <= left);
}
