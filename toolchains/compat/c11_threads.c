/* The threads of C11, whose types glibc lays out as those of POSIX. */
#include "compat.h"

#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>

enum { SUCCESS, BUSY, ERROR, NO_MEMORY, TIMED_OUT };

static int outcome(int error)
{
    switch (error) {
    case 0: return SUCCESS;
    case EBUSY: return BUSY;
    case ENOMEM: return NO_MEMORY;
    case ETIMEDOUT: return TIMED_OUT;
    default: return ERROR;
    }
}

#define FORWARD(name, parameters, call) \
    EXPORT int COMPAT(name) parameters { return outcome(call); }

FORWARD(call_once, (pthread_once_t *flag, void (*call)(void)), pthread_once(flag, call))
FORWARD(cnd_init, (pthread_cond_t *c), pthread_cond_init(c, NULL))
FORWARD(cnd_destroy, (pthread_cond_t *c), pthread_cond_destroy(c))
FORWARD(cnd_signal, (pthread_cond_t *c), pthread_cond_signal(c))
FORWARD(cnd_broadcast, (pthread_cond_t *c), pthread_cond_broadcast(c))
FORWARD(cnd_wait, (pthread_cond_t *c, pthread_mutex_t *m), pthread_cond_wait(c, m))
FORWARD(cnd_timedwait, (pthread_cond_t *c, pthread_mutex_t *m, const struct timespec *deadline),
        pthread_cond_timedwait(c, m, deadline))
FORWARD(mtx_destroy, (pthread_mutex_t *m), pthread_mutex_destroy(m))
FORWARD(mtx_lock, (pthread_mutex_t *m), pthread_mutex_lock(m))
FORWARD(mtx_trylock, (pthread_mutex_t *m), pthread_mutex_trylock(m))
FORWARD(mtx_timedlock, (pthread_mutex_t *m, const struct timespec *deadline),
        pthread_mutex_timedlock(m, deadline))
FORWARD(mtx_unlock, (pthread_mutex_t *m), pthread_mutex_unlock(m))
FORWARD(thrd_detach, (pthread_t thread), pthread_detach(thread))
FORWARD(tss_create, (pthread_key_t *key, void (*end)(void *)), pthread_key_create(key, end))
FORWARD(tss_delete, (pthread_key_t key), pthread_key_delete(key))
FORWARD(tss_set, (pthread_key_t key, void *value), pthread_setspecific(key, value))

EXPORT void *COMPAT(tss_get)(pthread_key_t key) { return pthread_getspecific(key); }
EXPORT pthread_t COMPAT(thrd_current)(void) { return pthread_self(); }
EXPORT int COMPAT(thrd_equal)(pthread_t one, pthread_t other) { return one == other; }
EXPORT void COMPAT(thrd_yield)(void) { sched_yield(); }
EXPORT void COMPAT(thrd_exit)(int result) { pthread_exit((void *)(intptr_t)result); }

EXPORT int COMPAT(thrd_sleep)(const struct timespec *time, struct timespec *left)
{
    int error = clock_nanosleep(CLOCK_REALTIME, 0, time, left);
    return !error ? 0 : error == EINTR ? -1 : -2;
}

EXPORT int COMPAT(mtx_init)(pthread_mutex_t *mutex, int kind)
{
    enum { RECURSIVE = 1 };
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    if (kind & RECURSIVE)
        pthread_mutexattr_settype(&attributes, PTHREAD_MUTEX_RECURSIVE);
    return outcome(pthread_mutex_init(mutex, &attributes));
}

/* An int comes back in the same register as a pointer, and thrd_join reads its low half. */
FORWARD(thrd_create, (pthread_t *thread, void *(*start)(void *), void *argument),
        pthread_create(thread, NULL, start, argument))

EXPORT int COMPAT(thrd_join)(pthread_t thread, int *result)
{
    void *returned;
    int error = pthread_join(thread, &returned);
    if (!error && result)
        *result = (intptr_t)returned;
    return outcome(error);
}
