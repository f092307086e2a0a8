/* Calls every function that has a replacement, and prints what it did. The test runs it on a new
   glibc, and again with the replacements. An argument hides the newer system calls. */
#define _GNU_SOURCE
#include <complex.h>
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <fenv.h>
#include <float.h>
#include <glob.h>
#include <inttypes.h>
#include <link.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <locale.h>
#include <math.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/single_threaded.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <signal.h>
#include <threads.h>
#include <unistd.h>
#include <wchar.h>

#define SHOW(call) \
    do { \
        errno = 0; \
        long value = (long)(call); \
        if (value != -1 && errno == ENOSYS) /* left by glibc's own fallback, under qemu */ \
            errno = 0; \
        printf("%d: %s = %ld, errno %d\n", __LINE__, #call, value, errno); \
    } while (0)
#define EACH(item, ...) \
    for (__typeof__(&*(__VA_ARGS__)) item = __VA_ARGS__, \
         item##_end = item + sizeof(__VA_ARGS__) / sizeof *item; item < item##_end; item++)
#define SHOW_DEATH(call) \
    do { \
        int status; \
        fflush(stdout); \
        if (!fork()) \
            close(2), call, _exit(0); \
        wait(&status); \
        printf("%s ends with signal %d\n", #call, WTERMSIG(status)); \
    } while (0)

int __cxa_thread_atexit_impl(void (*)(void *), void *, void *);
void __explicit_bzero_chk(void *, size_t, size_t);
size_t __strlcpy_chk(char *, const char *, size_t, size_t);
size_t __strlcat_chk(char *, const char *, size_t, size_t);
__int128 __divmodti4(__int128, __int128, __int128 *);
extern void *__dso_handle;

__attribute__((constructor)) static void first(int argc, char **argv)
{
    printf("constructor, with arguments: %d\n", argv[argc] == NULL);
}

__attribute__((destructor)) static void last(void) { puts("destructor"); }

static void hide_new_system_calls(void)
{
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JGT | BPF_K, SYS_finit_module, 0, 1), /* the last of Linux 3.10 */
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {4, steps};
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter);
    if (syscall(SYS_getrandom, NULL, 0, 0) != -1 || errno != ENOSYS)
        abort();
}

static void files(void)
{
    static char text[20000] = "0123456789";
    char got[11] = "";
    struct stat s;
    struct stat64 s64;
    struct statx x;
    int file = open("a", O_CREAT | O_RDWR, 0600), copy = open("b", O_CREAT | O_RDWR, 0600);
    struct iovec out = {text, sizeof text}, in = {got, 4};
    SHOW(pwritev2(file, &out, 1, -1, 0));
    SHOW(pwritev64v2(file, &out, 1, 5, 0));
    SHOW(pwritev2(file, &out, 1, 0, 1 << 30));
    SHOW(preadv2(file, &in, 1, 3, 0) + atoi(got));
    SHOW(preadv64v2(file, &in, 1, -1, 0) + atoi(got));
    SHOW(preadv2(-1, &in, 1, 0, 0));
    SHOW(preadv2(file, &in, 1, 0, 1 << 30));
    SHOW(symlink("nowhere", "dangling") + mkdir("folder", 0700) + symlink("folder", "link"));
    EACH(path, (char *[]){"a", "dangling", "missing", "a/b", ""}) {
        SHOW(stat(*path, &s) ?: s.st_size);
        SHOW(stat64(*path, &s64) ?: s64.st_size);
        SHOW(lstat(*path, &s) ?: s.st_mode);
        SHOW(lstat64(*path, &s64) ?: s64.st_mode);
        SHOW(fstatat(AT_FDCWD, *path, &s, AT_SYMLINK_NOFOLLOW) ?: s.st_size);
        SHOW(fstatat64(AT_FDCWD, *path, &s64, 1) ?: s64.st_size);
        SHOW(statx(AT_FDCWD, *path, AT_SYMLINK_NOFOLLOW | AT_STATX_DONT_SYNC, STATX_BASIC_STATS, &x)
                 ?: x.stx_size + x.stx_mode + (x.stx_mask & STATX_BASIC_STATS) +
                        (x.stx_ino == s.st_ino) + (x.stx_mtime.tv_nsec == s.st_mtim.tv_nsec));
    }
    SHOW(fstat(file, &s) ?: s.st_size);
    SHOW(fstat64(-1, &s64));
    SHOW(mknod("pipe", S_IFIFO | 0600, 0) ?: stat("pipe", &s) ?: s.st_mode);
    SHOW(mknodat(AT_FDCWD, "pipe", S_IFIFO, 0));
    SHOW(renameat2(AT_FDCWD, "pipe", AT_FDCWD, "queue", 0));
    SHOW(renameat2(AT_FDCWD, "pipe", AT_FDCWD, "queue", 0));
    SHOW(renameat2(AT_FDCWD, "a", AT_FDCWD, "b", 1 << 20));
    off64_t from = 7, to = 1;
    SHOW(copy_file_range(file, &from, copy, NULL, 1 << 20, 0));
    SHOW(from + lseek(copy, 0, SEEK_CUR) + pread(copy, got, 4, 0) + atoi(got));
    SHOW(copy_file_range(file, &from, copy, &to, 5, 0));
    SHOW(copy_file_range(file, NULL, copy, &to, 1, 0) + to + lseek(file, 0, SEEK_CUR));
    SHOW(copy_file_range(file, &to, file, &to, 5, 0));
    SHOW(copy_file_range(file, NULL, copy, NULL, 5, 1));
    SHOW(copy_file_range(-1, NULL, copy, NULL, 5, 0));
    SHOW(copy_file_range(file, NULL, open("b", O_WRONLY | O_APPEND), NULL, 5, 0));
    int memory = memfd_create("name", MFD_CLOEXEC);
    SHOW(write(memory, "12", 2) + fcntl64(memory, F_GETFD) + fstat(memory, &s) + s.st_nlink);
    SHOW(memfd_create("name", 1 << 20) == -1 && (errno = 0, 1));
    SHOW(getdents64(open("folder", O_RDONLY), text, sizeof text));
    SHOW(getdents64(file, text, sizeof text));
    for (int high = 100; high < 104; high++)
        dup2(file, high);
    SHOW(close_range(100, 100, 0) + close_range(101, 101, CLOSE_RANGE_CLOEXEC));
    SHOW(close_range(5, 4, 0));
    closefrom(103);
    for (int high = 100; high < 104; high++)
        SHOW(fcntl(high, F_GETFD));
    EACH(pattern, (char *[]){"*", "dangling", "d*", "*/", "missing", "*/*", "{link,dangling}"})
        EACH(flags, (int[]){GLOB_BRACE, GLOB_MARK, GLOB_NOCHECK}) {
            glob_t found = {0};
            glob64_t found64 = {0};
            printf("glob %s %d:", *pattern, glob(*pattern, *flags, NULL, &found));
            for (size_t i = 0; i < found.gl_pathc; i++)
                printf(" %s", found.gl_pathv[i]);
            glob64(*pattern, *flags, NULL, &found64);
            printf(", %zu, %d\n", found64.gl_pathc, found.gl_flags & GLOB_ALTDIRFUNC);
        }
}

static void machine(void)
{
    long one[40] = {0}, two[40] = {0};
    unsigned cpu = -1, seen = 0;
    SHOW(getrandom(one, 32, 0));
    SHOW(getrandom(two, 32, GRND_NONBLOCK) + (one[3] != two[3]));
    SHOW(getrandom(one, 8, 1 << 20));
    SHOW(getentropy(one, 256) + (one[31] != 0) + (one[32] != 0));
    SHOW(getentropy(one, 257));
    arc4random_buf(two, sizeof two);
    for (int i = 0; i < 300; i++)
        seen |= 1 << arc4random_uniform(5);
    SHOW(seen + (two[39] != 0) + (arc4random() != arc4random()) + arc4random_uniform(0));
    SHOW(gettid() == getpid());
    SHOW(tgkill(getpid(), gettid(), 0));
    SHOW(tgkill(getpid(), gettid(), 999));
    SHOW(getcpu(&cpu, NULL) + (cpu < 9999));
    stack_t stack = {.ss_sp = malloc(SIGSTKSZ), .ss_size = SIGSTKSZ};
    SHOW(sigaltstack(&stack, NULL) + (SIGSTKSZ >= 8192) + (sysconf(_SC_MINSIGSTKSZ) > 1000));
    SHOW(sysconf(_SC_PAGESIZE));
    SHOW(sysconf(9999));
    EACH(address, (void *[]){machine, dlsym(RTLD_DEFAULT, "puts")}) {
        struct dl_find_object found;
        struct link_map *map;
        Dl_info info;
        dladdr1(*address, &info, (void **)&map, RTLD_DL_LINKMAP);
        SHOW(_dl_find_object(*address, &found));
        SHOW(found.dlfo_link_map == map && found.dlfo_map_start == info.dli_fbase);
        SHOW(found.dlfo_map_end > *address && *(char *)found.dlfo_eh_frame == 1);
        SHOW(_dl_find_object(&found, &found));
    }
}

static void say(void *text) { puts(text); }

static void say_and_add(void *text)
{
    puts(text);
    __cxa_thread_atexit_impl(say, "added by a destructor", &__dso_handle);
}

static void *with_destructors(void *unused)
{
    pthread_attr_t attributes;
    size_t size;
    pthread_getattr_np(pthread_self(), &attributes);
    pthread_attr_getstacksize(&attributes, &size);
    SHOW(size >> 20);
    __cxa_thread_atexit_impl(say, "oldest", &__dso_handle);
    __cxa_thread_atexit_impl(say_and_add, "newest", &__dso_handle);
    return NULL;
}

static pthread_mutex_t held = PTHREAD_MUTEX_INITIALIZER, mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_rwlock_t written = PTHREAD_RWLOCK_INITIALIZER;
static pthread_cond_t conditions[2];
static sem_t semaphore;

static void *hold(void *unused)
{
    pthread_mutex_lock(&held);
    pthread_rwlock_wrlock(&written);
    sem_post(&semaphore);
    return NULL;
}

static void *wake(void *unused)
{
    pthread_mutex_lock(&mutex);
    pthread_cond_signal(conditions);
    pthread_mutex_unlock(&mutex);
    return NULL;
}

static struct timespec deadline;

static struct timespec *soon(clockid_t clock)
{
    clock_gettime(clock, &deadline);
    deadline.tv_sec += (deadline.tv_nsec += 5000000) / 1000000000;
    deadline.tv_nsec %= 1000000000;
    return &deadline;
}

/* Return 1000 if the deadline has passed. */
static int passed(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return 1000 * ((now.tv_sec - deadline.tv_sec) * 1000000000 + now.tv_nsec >= deadline.tv_nsec);
}

static void threads(void)
{
    pthread_t thread, holder;
    pthread_attr_t attributes;
    pthread_condattr_t monotonic;
    size_t size;
    SHOW(pthread_getattr_default_np(&attributes) + pthread_attr_getstacksize(&attributes, &size));
    SHOW(size);
    pthread_attr_setstacksize(&attributes, 21 << 20);
    SHOW(pthread_setattr_default_np(&attributes));
    pthread_attr_setstack(&attributes, malloc(1 << 20), 1 << 20);
    SHOW(pthread_setattr_default_np(&attributes));
    pthread_create(&thread, NULL, with_destructors, NULL);
    pthread_join(thread, NULL);
    SHOW(__libc_single_threaded);
    __cxa_thread_atexit_impl(say_and_add, "of the main thread", &__dso_handle);

    sem_init(&semaphore, 0, 0);
    pthread_create(&holder, NULL, hold, NULL);
    sem_wait(&semaphore);
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&conditions[1], &monotonic);
    pthread_mutex_lock(&mutex);
    struct timespec invalid = {1, -1}, never = {INT64_MAX, 0}, past = {-5, 0};
    EACH(id, (clockid_t[]){CLOCK_REALTIME, CLOCK_MONOTONIC}) {
        for (int i = 0; i < 2; i++)
            SHOW(pthread_cond_clockwait(&conditions[i], &mutex, *id, soon(*id)) + passed(*id));
        SHOW(pthread_mutex_clocklock(&held, *id, soon(*id)) + passed(*id));
        SHOW(pthread_rwlock_clockrdlock(&written, *id, soon(*id)) + passed(*id));
        SHOW(pthread_rwlock_clockwrlock(&written, *id, soon(*id)) + passed(*id));
        SHOW(sem_clockwait(&semaphore, *id, soon(*id)) + passed(*id));
        SHOW(sem_post(&semaphore) + sem_clockwait(&semaphore, *id, &past));
        pthread_create(&thread, NULL, wake, NULL);
        SHOW(pthread_cond_clockwait(conditions, &mutex, *id, &never));
        pthread_join(thread, NULL);
    }
    EACH(id, (clockid_t[]){CLOCK_REALTIME, CLOCK_MONOTONIC, CLOCK_THREAD_CPUTIME_ID})
        EACH(time, (struct timespec[]){invalid, past}) {
            SHOW(pthread_cond_clockwait(conditions, &mutex, *id, time));
            SHOW(pthread_mutex_clocklock(&held, *id, time));
            SHOW(pthread_rwlock_clockrdlock(&written, *id, time));
            SHOW(sem_clockwait(&semaphore, *id, time));
        }
    SHOW(pthread_kill(holder, 0)); /* It has ended by now. */
    SHOW(pthread_kill(pthread_self(), 999));
}

static mtx_t c11_mutex;
static cnd_t c11_condition;
static tss_t c11_key;

static void once(void) { puts("once"); }

static int c11_thread(void *exits)
{
    mtx_lock(&c11_mutex);
    tss_set(c11_key, "destructor of a key");
    puts(tss_get(c11_key));
    exits ? cnd_signal(&c11_condition) : cnd_broadcast(&c11_condition);
    mtx_unlock(&c11_mutex);
    if (exits)
        thrd_exit(-7);
    return -8;
}

static void c11_threads(void)
{
    once_flag flag = ONCE_FLAG_INIT;
    thrd_t thread;
    int result;
    SHOW(cnd_init(&c11_condition) + tss_create(&c11_key, say));
    EACH(kind, (int[]){mtx_timed, mtx_timed | mtx_recursive}) {
        call_once(&flag, once);
        SHOW(mtx_init(&c11_mutex, *kind) + mtx_lock(&c11_mutex));
        SHOW(cnd_timedwait(&c11_condition, &c11_mutex, soon(CLOCK_REALTIME)));
        SHOW(thrd_create(&thread, c11_thread, *kind == mtx_timed ? &thread : NULL));
        result = cnd_wait(&c11_condition, &c11_mutex);
        SHOW(result ?: thrd_join(thread, &result) ?: result);
        SHOW(mtx_trylock(&c11_mutex));
        SHOW(mtx_timedlock(&c11_mutex, soon(CLOCK_REALTIME)));
        SHOW(thrd_equal(thread, thrd_current()) + 2 * thrd_equal(pthread_self(), thrd_current()));
        SHOW(mtx_unlock(&c11_mutex));
        mtx_destroy(&c11_mutex);
    }
    SHOW(thrd_join(thrd_current(), NULL));
    SHOW(thrd_detach(thrd_current()));
    SHOW(thrd_sleep(&(struct timespec){0, 1000}, NULL));
    SHOW(thrd_sleep(&(struct timespec){0, -1}, NULL));
    thrd_yield();
    cnd_destroy(&c11_condition);
    tss_delete(c11_key);
    SHOW(tss_set(c11_key, "deleted"));
}

static void memory_files(void)
{
    EACH(mode, (char *[]){"r", "rb", "r+", "w", "w+", "a", "a+", "x"})
        EACH(size, (size_t[]){0, 4, 6, 12}) {
            char buffer[16] = "ab\0defghijklmno", got[16] = "";
            FILE *stream = fmemopen(buffer, *size, *size ? *mode : "r");
            printf("fmemopen %s %zu:", *mode, *size);
            if (stream) {
                setbuf(stream, NULL);
                printf(" %ld", ftell(stream));
                printf(" %zu", fwrite("1234", 1, 4, stream));
                printf(" %d", fseek(stream, 13, SEEK_SET));
                printf(" %d", fseek(stream, -1, SEEK_END));
                printf(" %zu %s", fread(got, 1, 15, stream), got);
                fclose(stream);
            }
            for (int i = 0; i < 16; i++)
                printf(" %x", buffer[i]);
            puts("");
        }
    FILE *own = fmemopen(NULL, 9, "w+");
    int number = 0;
    fputs("123", own);
    rewind(own);
    SHOW(fscanf(own, "%d", &number) ? number : 0);
}

static void show_parsed(const char *text)
{
    char *end;
    errno = 0;
    union { _Float128 number; unsigned long halves[2]; } x = {strtof128(text, &end)};
    printf("%.50s: %lx %lx %td %d\n", text, x.halves[1], x.halves[0], end - text, errno);
}

static int scan(FILE *stream, const char *text, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    return stream ? vfscanf(stream, format, arguments) : vsscanf(text, format, arguments);
}

#define ONES "1111111111111111111111111111111111111111111111111111111111111111"
#define READ(call) \
    errno = 0, value = call, printf(" %lx,%d,%d", value, errno, (int)(end - *text))
#define READ_WIDE(call) \
    errno = 0, value = call, printf(" %lx,%d,%d", value, errno, (int)(wide_end - wide))

static void strings(void)
{
    char buffer[8];
    volatile size_t huge = SIZE_MAX / 2 + 2;
    SHOW(reallocarray(NULL, huge, 2));
    SHOW(strcpy(reallocarray(strdup("a"), 100, 10), "b")[0]);
    for (size_t size = 0; size < 8; size++) {
        strcpy(buffer, "abc");
        SHOW(strlcat(buffer, "def", size) + __strlcat_chk(buffer, "g", size, 8));
        puts(buffer);
        SHOW(strlcpy(buffer, "12345", size) + __strlcpy_chk(buffer + 1, "xy", size / 2, 7));
        puts(buffer);
    }
    explicit_bzero(buffer, 1);
    __explicit_bzero_chk(buffer + 2, 1, 1);
    SHOW(buffer[0] + buffer[1] + buffer[2]);
    SHOW_DEATH(__explicit_bzero_chk(buffer, 2, 1));
    SHOW_DEATH(__strlcpy_chk(buffer, "", 2, 1));
    SHOW_DEATH(__strlcat_chk(buffer, "", 2, 1));
    locale_t c = newlocale(LC_ALL_MASK, "C", NULL);
    EACH(text, (char *[]){"0b101", " -0B11x", "+0b1 0b10", "0b", "0b2", "0x1f", "017", "101 7", "",
                          " ", "-", "x", "0", "-0", "0b" ONES, "-0b" ONES, "0b1" ONES,
                          "12,0b1%a"}) {
        EACH(base, (int[]){0, 2, 10, 16}) {
            char *end;
            wchar_t wide[80], *wide_end;
            long value;
            mbstowcs(wide, *text, 80);
            printf("integer '%s' %d:", *text, *base);
            READ(strtol(*text, &end, *base)), READ(strtoul(*text, &end, *base));
            READ(strtoll(*text, &end, *base)), READ(strtoull(*text, &end, *base));
            READ(strtoimax(*text, &end, *base)), READ(strtoumax(*text, &end, *base));
            READ(strtol_l(*text, &end, *base, c)), READ(strtoul_l(*text, &end, *base, c));
            READ(strtoll_l(*text, &end, *base, c)), READ(strtoull_l(*text, &end, *base, c));
            READ_WIDE(wcstol(wide, &wide_end, *base)), READ_WIDE(wcstoul(wide, &wide_end, *base));
            READ_WIDE(wcstoll(wide, &wide_end, *base)), READ_WIDE(wcstoull(wide, &wide_end, *base));
            puts("");
        }
        EACH(format, (char *[]){"%d%n", "%i%n", "%li %hhi%n", "%3i%i", "%2i%2s", "%1i%c", "%*i%n%i",
                                "%lb%n", "%w16i%wf16d", "%2$i %1$i", "%d,%i%%%1[]a]", "%f %i"}) {
            long v[3] = {-1, -1, -1}, w[3] = {-1, -1, -1};
            FILE *stream = tmpfile();
            fputs(*text, stream);
            rewind(stream);
            printf("scan '%s' %s: %d", *text, *format, sscanf(*text, *format, v, v + 1, v + 2));
            printf(" %d", fscanf(stream, *format, w, w + 1, w + 2));
            printf(" %lx %lx %lx %d %d", v[0], v[1], v[2], memcmp(v, w, sizeof v), getc(stream));
            rewind(stream);
            printf(" %d", scan(stream, NULL, *format, w, w, w));
            printf(" %d\n", scan(NULL, *text, *format, w, w, w));
            fclose(stream);
        }
    }
    int number;
    SHOW(scanf("%i", &number) + number);
}

static void numbers(void)
{
    static char text[20000];
    EACH(mode, (int[]){FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO, FE_TONEAREST})
        EACH(x, (_Float128[]){0, -0.0, 0.5, 1.5, -2.5, 0.1f128, -1 / 3.0f128, 9.9999999f128, 1e-5,
                              0.00009999999f128, 999999.5, 1e33f128, 4503599627370497, 1.96875,
                              __FLT128_MAX__, __FLT128_MIN__, 0x1p-16494f128, -INFINITY, NAN}) {
            double narrow = *x;
            fesetround(*mode);
            EACH(format, (char *[]){"%f", "%.0f", "%.3F", "%e", "%.0e", "%.40E", "%g", "%.0g",
                                    "%.36G", "%a", "%.0a", "%.1A", "%.30a", "%.f"}) {
                printf("%s %d", *format, strfromf128(text, sizeof text, *format, *x));
                puts(text);
                show_parsed(text);
                printf("%d", strfromf128(text, 4, *format, *x));
                printf(" %s %d\n", text, strfromf128(NULL, 0, *format, *x));
            }
            printf("%a %a\n", roundeven(narrow), roundevenf(narrow));
            fesetround(FE_TONEAREST);
            SHOW(strfromd(text, 9, "%.3e", narrow) + strfromf(text + 9, 9, "%g", narrow) +
                 strfroml(text + 18, 30, "%.20G", narrow));
            printf("%s %s %s\n", text, text + 9, text + 18);
        }
    EACH(text, (char *[]){"", " x", "-.", "0x", "1e", " +.5e+1x", "-0e99", "1e4933", "1e-4966",
                          "3.3e-4966", "1e99999999999999999999", "0x.8p-16493", "0x1p-99999",
                          "0x1p16384", "000.00123E5", "-Infinity", "1.5.5", "0xa.bcp", "nan",
                          "nan(0x12)", "nan(1x)", "NAN(",
                          "10384593717069655257060992658440193", "1e-99999999999999999999",
                          "10384593717069655257060992658440193.00000000000000000000000001",
                          "0x1.000000000000000000000000000080000001"})
        show_parsed(*text);
    EACH(x, (double[]){-2.5, -1.5, -1, 0, 0.5, 10, INFINITY}) {
        SHOW(fmin(lgamma(*x), 99) * 1e9);
        SHOW(signgam);
        SHOW(fmin(lgammaf(*x - 1), 99) * 1e3);
        SHOW(signgam);
        SHOW(fmin(lgammal(*x), 99) * 1e9);
        SHOW(signgam);
    }
    EACH(x, (double[]){1, -INFINITY, NAN, __builtin_nans(""), -__builtin_nans("")})
        SHOW(__issignaling(*x));
    EACH(x, (float[]){1, -INFINITY, NAN, __builtin_nansf("")})
        SHOW(__issignalingf(*x));
    __int128 rest, quotient = __divmodti4(-((__int128)1 << 100), 1000000000039, &rest);
    SHOW(quotient);
    SHOW(rest);
    EACH(x, (double[]){0.1, -65520, 1e-7}) {
        volatile float single = *x;
        volatile __bf16 brain[] = {*x, single};
        SHOW(*(short *)&brain[0] + *(short *)&brain[1]);
        volatile _Float16 half[] = {*x, single};
        single = half[1];
        printf("%a %a\n", (double)half[0], single);
    }
}

/* The test compares these lines within a few units in the last place. With long double,
   glibc itself forgets errno. */
#define SHOW_COMPLEX(function, type, digits, large, small) \
    EACH(x, (type[]){VALUES(large, small)}) \
        EACH(y, (type[]){VALUES(large, small)}) { \
            feclearexcept(FE_ALL_EXCEPT); \
            errno = 0; \
            type complex z = function(__builtin_complex(*x, *y)); \
            int flags = fetestexcept(FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW); \
            printf("complex %s(%Lg,%Lg) flags=%d,errno=%d %d %.40Lg %.40Lg\n", #function, \
                   (long double)*x, (long double)*y, flags, digits > 53 ? 0 : errno, digits, \
                   (long double)__real__ z, (long double)__imag__ z); \
        }
#define VALUES(large, small) \
    0, -0.0, 1, -1, 0.6, -0.8, 1 + 0x1p-20, 1 - 0x1p-20, 1e-9, -3, 1e10, -1e25, large, small, \
        INFINITY, -INFINITY, NAN
#define SHOW_TYPES(name) \
    SHOW_COMPLEX(name##f, float, FLT_MANT_DIG, FLT_MAX, FLT_MIN) \
    SHOW_COMPLEX(name, double, DBL_MANT_DIG, DBL_MAX, DBL_MIN) \
    SHOW_COMPLEX(name##l, long double, LDBL_MANT_DIG, LDBL_MAX, 1e-4000L)

int main(int argc, char **argv)
{
    if (argc > 1)
        hide_new_system_calls();
    files();
    machine();
    strings();
    threads();
    c11_threads();
    memory_files();
    numbers();
    SHOW_TYPES(casin) SHOW_TYPES(casinh) SHOW_TYPES(cacos)
    SHOW_TYPES(cacosh) SHOW_TYPES(catan) SHOW_TYPES(catanh)
}
