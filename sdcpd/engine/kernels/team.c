#include "team.h"

#include <limits.h>
#include <omp.h>
#include <time.h>
#include <unistd.h>

#include "tuning.h"

#define SPINS_A_CLOCK_READING 32
#define LINES_A_SPIN 8
// A thread that was ready to run, but did not for this share of a pass, has lost its core.
// But a pass can be so short that being woken for it takes that share.
#define LOST_SHARE 0.25
#define LEAST_LOST_NS 300000
// A thread takes this part of what is left of a share. Each taking waits for all its reads and writes.
#define TAKEN_PART 4

#ifdef __linux__
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>

static void sleep_while(atomic_int *word, int value) { syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, value, NULL); }
static void wake_all(atomic_int *word) { syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT_MAX); }

// Linux may wake a thread on its waker's core while another is idle, and two threads that then take
// turns at barriers never look busy enough to be parted. So the later of two moves itself away.
static void spread_out(const struct thread *thread) {
    struct member *members = thread->team->members;
    const int own = members[thread->index].cpu = sched_getcpu();
    wait_for_team(thread);
    bool is_shared = false;
    for (int i = 0; i < thread->index; i++) is_shared |= members[i].cpu == own;
    cpu_set_t allowed, others;
    if (!is_shared || sched_getaffinity(0, sizeof allowed, &allowed)) return;
    others = allowed;
    for (int i = 0; i < thread->count; i++) CPU_CLR(members[i].cpu, &others);
    if (sched_setaffinity(0, sizeof others, &others) == 0) sched_setaffinity(0, sizeof allowed, &allowed);
}
#else
// Without futexes, a thread takes short naps and needs no waking.
#define NAP_US 20

static void sleep_while(atomic_int *word, int value) { usleep(NAP_US); }
static void wake_all(atomic_int *word) {}
static void spread_out(const struct thread *thread) {}
#endif

static int64_t read_ns(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

int64_t now_ns(void) { return read_ns(CLOCK_MONOTONIC); }

INLINE void fetch_some(struct lookahead *lookahead) {
    EACH(i, LINES_A_SPIN) {
        const int line = lookahead->num_fetched++, stream = line & ((1 << lookahead->stream_bits) - 1);
        prefetch_far(lookahead->start + stream * lookahead->stream_bytes + (line >> lookahead->stream_bits) * CACHE_LINE);
    }
}

// Returns whether the team has left barrier number `passed` within the time for spinning.
static bool spin_at(const struct team *team, int passed, struct lookahead *lookahead) {
    for (int64_t deadline = 0;;) {
        for (int spin = 0; spin < SPINS_A_CLOCK_READING; spin++) {
            if (team->num_barriers != passed) return true;
            if (lookahead->num_fetched < lookahead->num_lines) fetch_some(lookahead);
            else pause_briefly();
        }
        const int64_t now = now_ns();
        if (!deadline) deadline = now + team->spin_ns;
        if (now >= deadline) return false;
    }
}

// OpenMP's barrier makes a system call every time. This one does only if a thread has gone to sleep.
void wait_for_team(const struct thread *thread) {
    if (thread->count == 1) return;
    struct team *team = thread->team;
    const int passed = team->num_barriers;
    if (++team->num_arrived == thread->count) {
        atomic_store_explicit(&team->num_arrived, 0, memory_order_relaxed);
        if (team->num_asleep) team->woken_at_ns = now_ns();
        team->num_barriers++;
        if (team->num_asleep) wake_all(&team->num_barriers);
        return;
    }
    struct member *own = &team->members[thread->index];
    if (spin_at(team, passed, &own->lookahead)) return;
    // The thread that we wait for has probably lost its core, and could use this one.
    const int64_t slept_at = now_ns();
    team->num_asleep++;
    while (team->num_barriers == passed) sleep_while(&team->num_barriers, passed);
    team->num_asleep--;
    own->futile_ns += team->spin_ns;
    if (team->woken_at_ns > slept_at) own->asleep_ns += team->woken_at_ns - slept_at;
}

// How teams have fared since this was last cleared. team_size.py mirrors it, and says what it means.
EXPORT struct usage {
    _Atomic int64_t wall_ns, useful_ns, coreless_ns;
} sdcpd_usage;

void run_team(int num_threads, void (*work)(struct thread *, void *), void *argument) {
    struct member members[num_threads];
    memset(members, 0, sizeof members);
    // With more threads than processors, spinning only keeps the awaited thread from running.
    struct team team = {.spin_ns = num_threads <= omp_get_num_procs() ? 1000LL * tuning.spin_us : 0, .members = members};
    atomic_int num_coreless = 0;
    const int64_t started = now_ns();

#pragma omp parallel num_threads(num_threads)
    {
        struct thread thread = {&team, omp_get_thread_num(), omp_get_num_threads()};
        const int64_t ran_before = read_ns(CLOCK_THREAD_CPUTIME_ID);
        if (team.spin_ns) spread_out(&thread);
        work(&thread, argument);
        wait_for_team(&thread);
        const struct member *own = &members[thread.index];
        const int64_t ran = read_ns(CLOCK_THREAD_CPUTIME_ID) - ran_before, elapsed = now_ns() - started;
        sdcpd_usage.useful_ns += ran - own->futile_ns;
        const int64_t lost = elapsed - ran - own->asleep_ns;
        num_coreless += lost > LOST_SHARE * elapsed && lost > LEAST_LOST_NS;
    }
    const int64_t elapsed = now_ns() - started;
    sdcpd_usage.wall_ns += elapsed;
    sdcpd_usage.coreless_ns += num_coreless * elapsed;
}

void begin_job(struct thread *thread) {
    struct member *own = &thread->team->members[thread->index];
    atomic_store_explicit(&own->taken[thread->num_jobs++ % 2], 0, memory_order_relaxed);
    thread->num_emptied = 0;
}

INLINE struct range left_of(struct range share, uint64_t taken) {
    return (struct range){share.start + (uint32_t)taken, share.end - (int64_t)(taken >> 32)};
}

struct range take_items(struct thread *thread, int64_t num_items) {
    for (; thread->num_emptied < thread->count; thread->num_emptied++) {
        const int owner = (thread->index + thread->num_emptied) % thread->count;
        const bool is_own = owner == thread->index;
        const struct range share = share_of(num_items, owner, thread->count);
        _Atomic uint64_t *counter = &thread->team->members[owner].taken[thread->num_jobs % 2];
        const struct range seen = left_of(share, atomic_load_explicit(counter, memory_order_relaxed));
        if (seen.start >= seen.end) continue;
        const int64_t wanted = 1 + (seen.end - seen.start) / TAKEN_PART;
        const struct range left = left_of(share, atomic_fetch_add(counter, (uint64_t)wanted << (is_own ? 0 : 32)));
        const int64_t count = min(wanted, left.end - left.start);
        if (count > 0) return is_own ? (struct range){left.start, left.start + count} : (struct range){left.end - count, left.end};
    }
    return (struct range){0, 0};
}
