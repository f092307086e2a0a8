/* Threads: destructors of thread-local objects, default attributes, and waits on a given clock. */
#include "compat.h"

#include <limits.h>
#include <link.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* Zero means "there may be other threads", which is always safe to say. */
EXPORT char COMPAT(__libc_single_threaded);

/* Only glibc 2.17 lacks these. They keep state, so a later glibc's own must be used. */
static int (*real_thread_atexit)(void (*)(void *), void *, void *);
static int (*real_get_default)(pthread_attr_t *);
static int (*real_set_default)(const pthread_attr_t *);

/* The bit of a condition variable that says that it uses CLOCK_MONOTONIC. */
static size_t clock_byte;
static unsigned char clock_bit;

struct destructor {
    void (*function)(void *);
    void *object;
    struct destructor *next;
};
static pthread_key_t destructors;

static void run_destructors(void *newest)
{
    for (struct destructor *each = newest; each; each = pthread_getspecific(destructors)) {
        pthread_setspecific(destructors, each->next);
        each->function(each->object);
        free(each);
    }
}

static void run_destructors_at_exit(void)
{
    run_destructors(pthread_getspecific(destructors));
}

/* The layout differs between releases, so compare a variable of each kind. */
static void find_clock_bit(void)
{
    pthread_cond_t realtime = PTHREAD_COND_INITIALIZER, monotonic = PTHREAD_COND_INITIALIZER;
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_cond_init(&realtime, &attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&monotonic, &attributes);
    for (size_t i = 0; i < sizeof realtime && !clock_bit; i++) {
        clock_byte = i;
        clock_bit = realtime.__size[i] ^ monotonic.__size[i];
    }
}

__attribute__((constructor)) static void prepare(void)
{
    real_thread_atexit = from_glibc("__cxa_thread_atexit_impl", "GLIBC_2.18");
    real_get_default = from_glibc("pthread_getattr_default_np", "GLIBC_2.18");
    real_set_default = from_glibc("pthread_setattr_default_np", "GLIBC_2.18");
    if (!real_thread_atexit && pthread_key_create(&destructors, run_destructors))
        abort();
    find_clock_bit();
}

/* Keep the library at this address loaded for good. Return whether it is new to us. */
static bool keep_loaded(void *address)
{
    static struct kept { void *address; struct kept *next; } *all;
    for (struct kept *each = __atomic_load_n(&all, __ATOMIC_ACQUIRE); each; each = each->next)
        if (each->address == address)
            return false;
    Dl_info found;
    struct link_map *map;
    if (dladdr1(address, &found, (void **)&map, RTLD_DL_LINKMAP) && map->l_name[0])
        dlopen(map->l_name, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
    struct kept *added = calloc(1, sizeof *added);
    if (added) {
        added->address = address;
        while (!__atomic_compare_exchange_n(&all, &added->next, added, false, __ATOMIC_RELEASE,
                                            __ATOMIC_RELAXED)) {}
    }
    return true;
}

EXPORT int COMPAT(__cxa_thread_atexit_impl)(void (*function)(void *), void *object, void *library)
{
    if (real_thread_atexit)
        return real_thread_atexit(function, object, library);
    /* exit() runs no destructors of keys. A handler for each library puts its thread-local
       objects ahead of the static ones that it has made so far. */
    if (keep_loaded(library))
        atexit(run_destructors_at_exit);
    struct destructor *added = malloc(sizeof *added);
    if (!added)
        abort(); /* No caller looks at the result. */
    *added = (struct destructor){function, object, pthread_getspecific(destructors)};
    return pthread_setspecific(destructors, added);
}

static size_t default_stack_size(void)
{
    pthread_attr_t fresh;
    size_t size;
    pthread_attr_init(&fresh);
    pthread_attr_getstacksize(&fresh, &size);
    pthread_attr_destroy(&fresh);
    return size;
}

/* Store the address of libpthread's one variable that holds the default stack size. */
static int find_stack_size(struct dl_phdr_info *object, size_t unused, void *result)
{
    if (!strstr(object->dlpi_name, "/libpthread.so.0"))
        return 0;
    size_t size = default_stack_size(), matches = 0;
    for (int i = 0; i < object->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &object->dlpi_phdr[i];
        if (segment->p_type != PT_LOAD || !(segment->p_flags & PF_W))
            continue;
        size_t *words = (size_t *)(object->dlpi_addr + segment->p_vaddr);
        for (size_t word = 0; word < segment->p_memsz / sizeof *words; word++)
            if (words[word] == size && ++matches)
                *(size_t **)result = &words[word];
    }
    return matches == 1;
}

EXPORT int COMPAT(pthread_getattr_default_np)(pthread_attr_t *attributes)
{
    if (real_get_default)
        return real_get_default(attributes);
    pthread_attr_init(attributes);
    return pthread_attr_setstacksize(attributes, default_stack_size());
}

/* glibc 2.17 has a default for the stack's size only, and no function that sets it. */
EXPORT int COMPAT(pthread_setattr_default_np)(const pthread_attr_t *attributes)
{
    static size_t *variable;
    if (real_set_default)
        return real_set_default(attributes);
    size_t size;
    pthread_attr_getstacksize(attributes, &size);
    pthread_attr_t plain, wanted = *attributes;
    pthread_attr_init(&plain);
    pthread_attr_setstacksize(&plain, size);
    pthread_attr_setstacksize(&wanted, size);
    if (memcmp(&plain, &wanted, sizeof plain))
        return EINVAL;
    size_t *found = variable;
    if (!found && !dl_iterate_phdr(find_stack_size, &found))
        return ENOSYS;
    variable = found;
    *found = size;
    return 0;
}

/* Since 2.34, a thread that has ended but is not yet joined is no error. */
EXPORT int COMPAT(pthread_kill)(pthread_t thread, int signal)
{
    int error = pthread_kill(thread, signal);
    return error == ESRCH ? 0 : error;
}

#define BILLION 1000000000

static __int128 nanoseconds(const struct timespec *time)
{
    return (__int128)time->tv_sec * BILLION + time->tv_nsec;
}

static __int128 now(clockid_t clock)
{
    struct timespec time;
    clock_gettime(clock, &time);
    return nanoseconds(&time);
}

static bool is_usable(clockid_t clock)
{
    return clock == CLOCK_REALTIME || clock == CLOCK_MONOTONIC;
}

/* Return a deadline as another clock would show it. An invalid one stays, for libc to refuse. */
static struct timespec on_clock(clockid_t to, clockid_t from, const struct timespec *deadline)
{
    if (to == from || deadline->tv_nsec < 0 || deadline->tv_nsec >= BILLION)
        return *deadline;
    __int128 left = nanoseconds(deadline) - now(from), time = now(to) + (left > 0 ? left : 0);
    return (struct timespec){time / BILLION > LONG_MAX ? LONG_MAX : time / BILLION, time % BILLION};
}

EXPORT int COMPAT(pthread_cond_clockwait)(pthread_cond_t *condition, pthread_mutex_t *mutex,
                                          clockid_t clock, const struct timespec *deadline)
{
    if (!is_usable(clock))
        return EINVAL;
    clockid_t own = condition->__size[clock_byte] & clock_bit ? CLOCK_MONOTONIC : CLOCK_REALTIME;
    struct timespec converted = on_clock(own, clock, deadline);
    int error = pthread_cond_timedwait(condition, mutex, &converted);
    /* If the date was set forward, this is a spurious wakeup, which every caller must expect. */
    return error == ETIMEDOUT && now(clock) < nanoseconds(deadline) ? 0 : error;
}

/* Call `wait`, which takes CLOCK_REALTIME, again if it ends early because the date was set. */
#define WAIT_ON_CLOCK(wait, object) \
    ({ \
        int error = EINVAL; \
        while (is_usable(clock)) { \
            struct timespec converted = on_clock(CLOCK_REALTIME, clock, deadline); \
            error = wait(object, &converted); \
            if (error != ETIMEDOUT || now(clock) >= nanoseconds(deadline)) \
                break; \
        } \
        error; \
    })

#define CLOCK_LOCK(name, timed, type) \
    EXPORT int COMPAT(name)(type *lock, clockid_t clock, const struct timespec *deadline) \
    { \
        return WAIT_ON_CLOCK(timed, lock); \
    }

CLOCK_LOCK(pthread_mutex_clocklock, pthread_mutex_timedlock, pthread_mutex_t)
CLOCK_LOCK(pthread_rwlock_clockrdlock, pthread_rwlock_timedrdlock, pthread_rwlock_t)
CLOCK_LOCK(pthread_rwlock_clockwrlock, pthread_rwlock_timedwrlock, pthread_rwlock_t)

static int wait_for_semaphore(sem_t *semaphore, const struct timespec *deadline)
{
    return sem_timedwait(semaphore, deadline) ? errno : 0;
}

EXPORT int COMPAT(sem_clockwait)(sem_t *semaphore, clockid_t clock, const struct timespec *deadline)
{
    if (deadline->tv_nsec < 0 || deadline->tv_nsec >= BILLION)
        return fail(EINVAL);
    int result = WAIT_ON_CLOCK(wait_for_semaphore, semaphore);
    return result ? fail(result) : 0;
}
