// What is chosen for each machine. None of it changes a bit of any result.
#pragma once

#include "simd.h"

// config/tuning.py mirrors this, and says what each field means.
struct tuning {
    int32_t streams, prefetch_bytes, step_rows, spin_us;
};

// The process's own. A matrix keeps the count of streams with which it was packed.
extern struct tuning tuning;
