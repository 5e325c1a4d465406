// How tests steer the emulated device. C linkage, so that Python reaches it through ctypes.
#pragma once

#include <stdint.h>

extern "C" {
#pragma GCC visibility push(default)

// Order 0 runs blocks, warps and lanes forwards, 1 backwards, and any other seeds a shuffle.
void simt_set_order(int order);

// While deferring, a launch is only recorded, and `simt_run` runs it: later, or again and again.
void simt_defer(int is_deferring);
int64_t simt_launches();
void simt_run(int64_t launch);

uintptr_t simt_last_stream();
void simt_set_current_device(int device);
void simt_set_driver_too_old(int is_too_old);

#pragma GCC visibility pop
}
