// The threads that compute a pass together. They start once for the whole pass, every one goes
// through all of its steps, and they meet at a barrier between steps.
#pragma once

#include <stdalign.h>
#include <stdatomic.h>

#include "simd.h"

// Memory that a thread will need soon, and fetches while it waits: a line of each stream in turn.
struct lookahead {
    const uint8_t *start;
    size_t stream_bytes;
    int stream_bits, num_fetched, num_lines;
};

// What the team knows of one of its threads.
struct member {
    // How many items of its share have been taken: by itself from the front (the low half), and by
    // others from the back. Jobs use the two in turn, so that one can be cleared while the other counts.
    alignas(CACHE_LINE) _Atomic uint64_t taken[2];
    // The time for which it spun before it gave up and slept, and for which it then had to sleep.
    int64_t futile_ns, asleep_ns;
    int cpu; // where it began
    alignas(CACHE_LINE) struct lookahead lookahead;
};

struct team {
    alignas(CACHE_LINE) atomic_int num_arrived;
    alignas(CACHE_LINE) atomic_int num_barriers;
    atomic_int num_asleep;
    _Atomic int64_t woken_at_ns;
    alignas(CACHE_LINE) int64_t spin_ns;
    struct member *members;
};

// One member's own view.
struct thread {
    struct team *team;
    int index, count;
    unsigned num_jobs;
    int num_emptied; // shares, in the current job
};

struct range {
    int64_t start, end;
};

// Part `index` of `count` nearly equal parts.
INLINE struct range share_of(int64_t num_items, int64_t index, int64_t count) {
    return (struct range){num_items * index / count, num_items * (index + 1) / count};
}

INLINE struct range own_share(const struct thread *thread, int64_t num_items) {
    return share_of(num_items, thread->index, thread->count);
}

int64_t now_ns(void);

// Has each of up to `num_threads` threads call `work`, and returns when all have finished.
void run_team(int num_threads, void (*work)(struct thread *, void *), void *argument);
void wait_for_team(const struct thread *thread);

// Work stealing. A thread works through its own share in order, as the prefetchers expect, and
// then helps the others, so that a slow or interrupted core does not hold up the team. All threads
// begin every job, and there is a barrier between two jobs.
void begin_job(struct thread *thread);
// Returns the thread's next items, or none when none of the job's is left.
struct range take_items(struct thread *thread, int64_t num_items);

#define FOR_ITEMS(item, thread, num_items)                                                         \
    for (struct range taken; taken = take_items(thread, num_items), taken.start < taken.end;)      \
        for (int64_t item = taken.start; item < taken.end; item++)
