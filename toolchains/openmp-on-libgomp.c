/* Runs clang's OpenMP code on GCC's libgomp, by translating the calls that clang emits.
 *
 * LLVM's own runtime, libomp, aborts a process that also uses Intel's or another wheel's copy.
 * This covers `parallel` with `if` and `reduction`, `for`, `single`, `critical` and `barrier`. Any
 * other construct fails to link. Another schedule, or too many shared variables, aborts when it runs.
 * clang numbers each loop's iterations from 0 in steps of 1, and its upper bounds are inclusive.
 */
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

int omp_get_thread_num(void), omp_get_num_threads(void);
void GOMP_parallel(void (*body)(void *), void *data, unsigned threads, unsigned flags);
void GOMP_parallel_start(void (*body)(void *), void *data, unsigned threads), GOMP_parallel_end(void);
bool GOMP_loop_dynamic_start(long start, long end, long step, long chunk, long *from, long *to);
bool GOMP_loop_guided_start(long start, long end, long step, long chunk, long *from, long *to);
bool GOMP_loop_runtime_next(long *from, long *to); /* follows the schedule of the current loop */
bool GOMP_single_start(void);
void GOMP_loop_end_nowait(void), GOMP_barrier(void);
void GOMP_critical_name_start(void **lock), GOMP_critical_name_end(void **lock);

#pragma GCC visibility push(hidden)

enum { STATIC_CHUNKS = 33, STATIC = 34, DYNAMIC = 35, GUIDED = 36, MODIFIERS = 3 << 29 };
enum { MAX_SHARED = 16 };

struct region {
    void (*body)(int32_t *thread, int32_t *team_thread, ...);
    void *shared[MAX_SHARED];
};

static __thread unsigned requested_threads;
/* clang announces a loop and then asks for its first chunk. libgomp does both in one call.
 * `outer` keeps the loop that was running when a region began in a team of one. */
static __thread struct loop { int schedule; long count, chunk; struct loop *outer; } announced;

static void require(bool condition, const char *otherwise) {
    if (!condition) {
        fprintf(stderr, "openmp-on-libgomp.c does not support %s\n", otherwise);
        abort();
    }
}

static void run_region(void *data) {
    struct region *region = data;
    void **s = region->shared;
    int32_t thread = omp_get_thread_num();
    /* The body ignores the arguments beyond its own. */
    region->body(&thread, &thread, s[0], s[1], s[2], s[3], s[4], s[5], s[6], s[7], s[8], s[9],
                 s[10], s[11], s[12], s[13], s[14], s[15]);
}

void __kmpc_fork_call(void *place, int32_t count, void (*body)(int32_t *, int32_t *, ...), ...) {
    struct region region = {body};
    struct loop outer = announced;
    unsigned threads = requested_threads;
    va_list shared;
    require(count <= MAX_SHARED, "a region with more than 16 shared variables");
    va_start(shared, body);
    for (int i = 0; i < count; i++) region.shared[i] = va_arg(shared, void *);
    va_end(shared);
    requested_threads = 0;
    GOMP_parallel(run_region, &region, threads, 0);
    announced = outer;
}

/* A region whose `if` is false: the caller runs the body between these two, in a team of one. */
void __kmpc_serialized_parallel(void *place, int32_t id) {
    struct loop *outer = malloc(sizeof *outer);
    require(outer, "running out of memory");
    *outer = announced;
    announced.outer = outer;
    requested_threads = 0;
    GOMP_parallel_start(NULL, NULL, 1); /* only further threads would be given the body */
}

void __kmpc_end_serialized_parallel(void *place, int32_t id) {
    struct loop *outer = announced.outer;
    GOMP_parallel_end();
    announced = *outer;
    free(outer);
}

/* clang gives each named lock 32 bytes, which the whole process shares. libomp uses their start. */
static void take(void **lock) { GOMP_critical_name_start(lock + 3); }
static void release(void **lock) { GOMP_critical_name_end(lock + 3); }

/* The answer 1 makes the caller add its share to the total, which it does under the lock. */
int32_t __kmpc_reduce_nowait(void *place, int32_t id, int32_t count, size_t size, void *shares,
                             void (*combine)(void *, void *), void **lock) {
    take(lock);
    return 1;
}

void __kmpc_end_reduce_nowait(void *place, int32_t id, void **lock) { release(lock); }
void __kmpc_critical(void *place, int32_t id, void **lock) { take(lock); }
void __kmpc_end_critical(void *place, int32_t id, void **lock) { release(lock); }

int32_t __kmpc_global_thread_num(void *place) { return 0; } /* only passed back to us */
void __kmpc_push_num_threads(void *place, int32_t id, int32_t count) { requested_threads = count; }
void __kmpc_barrier(void *place, int32_t id) { GOMP_barrier(); }
int32_t __kmpc_single(void *place, int32_t id) { return GOMP_single_start(); }
void __kmpc_end_single(void *place, int32_t id) {}
void __kmpc_for_static_fini(void *place, int32_t id) {}
void __kmpc_dispatch_deinit(void *place, int32_t id) {}

static bool next_chunk(long *from, long *to) {
    int schedule = announced.schedule;
    announced.schedule = 0;
    bool found = !schedule ? GOMP_loop_runtime_next(from, to)
        : (schedule == GUIDED ? GOMP_loop_guided_start : GOMP_loop_dynamic_start)(
              0, announced.count, 1, announced.chunk, from, to);
    if (!found) GOMP_loop_end_nowait();
    return found;
}

/* A static loop is split as gcc splits it, so that sums by thread come out the same. */
#define LOOPS(suffix, Index, Step)                                                                \
    void __kmpc_for_static_init_##suffix(void *place, int32_t id, int32_t schedule,               \
            int32_t *is_last, Index *lower, Index *upper, Step *stride, Step step, Step chunk) {  \
        uint64_t count = (uint64_t)*upper + 1, thread = omp_get_thread_num();                     \
        uint64_t threads = omp_get_num_threads(), size, start;                                    \
        if ((schedule & ~MODIFIERS) == STATIC) {                                                  \
            uint64_t share = count / threads, rest = count % threads;                             \
            size = share + (thread < rest);                                                       \
            start = share * thread + (thread < rest ? thread : rest);                             \
            *stride = count;                                                                      \
            *is_last = size && start + size == count;                                             \
        } else {                                                                                  \
            require((schedule & ~MODIFIERS) == STATIC_CHUNKS, "this static schedule");            \
            size = (uint64_t)chunk < count ? (uint64_t)chunk : count;                             \
            start = size * thread;                                                                \
            *stride = size * threads;                                                             \
            *is_last = (count - 1) / size % threads == thread;                                    \
        }                                                                                         \
        *lower = start;                                                                           \
        *upper = start + size - 1;                                                                \
    }                                                                                             \
    void __kmpc_dispatch_init_##suffix(void *place, int32_t id, int32_t schedule, Index lower,    \
            Index upper, Step step, Step chunk) {                                                 \
        schedule &= ~MODIFIERS;                                                                   \
        require(schedule == DYNAMIC || schedule == GUIDED, "this schedule");                      \
        announced.schedule = schedule, announced.count = (long)upper + 1, announced.chunk = chunk;\
    }                                                                                             \
    int32_t __kmpc_dispatch_next_##suffix(void *place, int32_t id, int32_t *is_last,              \
            Index *lower, Index *upper, Step *stride) {                                           \
        long from, to;                                                                            \
        if (!next_chunk(&from, &to)) return false;                                                \
        *lower = from, *upper = to - 1, *stride = 1, *is_last = to == announced.count;            \
        return true;                                                                              \
    }

LOOPS(4, int32_t, int32_t)
LOOPS(4u, uint32_t, int32_t)
LOOPS(8, int64_t, int64_t)
LOOPS(8u, uint64_t, int64_t)
