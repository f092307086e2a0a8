/* Files, random bytes and other system calls. Each works on a kernel that lacks the new call. */
#include "compat.h"

#include <dirent.h>
#include <fcntl.h>
#include <glob.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/uio.h>
#include <unistd.h>

/* The numbers of the system calls that are newer than the headers. */
enum {
    RENAMEAT2 = PER_ARCH(316, 276),
    GETRANDOM = PER_ARCH(318, 278),
    MEMFD_CREATE = PER_ARCH(319, 279),
    COPY_FILE_RANGE = PER_ARCH(326, 285),
    PREADV2 = PER_ARCH(327, 286),
    PWRITEV2 = PER_ARCH(328, 287),
    STATX = PER_ARCH(332, 291),
    CLOSE_RANGE = 436,
};

/* Return the result of a system call, unless the kernel lacks it. */
#define RETURN_IF_KERNEL_HAS(...) \
    do { \
        int before = errno; \
        long answer = syscall(__VA_ARGS__); \
        if (answer != -1 || errno != ENOSYS) \
            return answer; \
        errno = before; \
    } while (0)

/* Before 2.33, the headers turned each of these into a call of __xstat or its kin. */
EXPORT int COMPAT(stat)(const char *path, struct stat *status) { return stat(path, status); }
EXPORT int COMPAT(lstat)(const char *path, struct stat *status) { return lstat(path, status); }
EXPORT int COMPAT(fstat)(int file, struct stat *status) { return fstat(file, status); }

EXPORT int COMPAT(fstatat)(int folder, const char *path, struct stat *status, int flags)
{
    return fstatat(folder, path, status, flags);
}

EXPORT int COMPAT(mknod)(const char *path, mode_t mode, dev_t device)
{
    return mknod(path, mode, device);
}

EXPORT int COMPAT(mknodat)(int folder, const char *path, mode_t mode, dev_t device)
{
    return mknodat(folder, path, mode, device);
}

ALIAS(stat64, stat);
ALIAS(lstat64, lstat);
ALIAS(fstat64, fstat);
ALIAS(fstatat64, fstatat);

EXPORT pid_t COMPAT(gettid)(void) { return syscall(SYS_gettid); }

EXPORT int COMPAT(tgkill)(pid_t process, pid_t thread, int signal)
{
    return syscall(SYS_tgkill, process, thread, signal);
}

EXPORT int COMPAT(getcpu)(unsigned *cpu, unsigned *node)
{
    return syscall(SYS_getcpu, cpu, node, NULL);
}

EXPORT ssize_t COMPAT(getdents64)(int folder, void *buffer, size_t size)
{
    return syscall(SYS_getdents64, folder, buffer, size > INT32_MAX ? INT32_MAX : size);
}

EXPORT ssize_t COMPAT(getrandom)(void *buffer, size_t size, unsigned flags)
{
    enum { NONBLOCK = 1, RANDOM = 2, INSECURE = 4 };
    RETURN_IF_KERNEL_HAS(GETRANDOM, buffer, size, flags);
    if (flags & ~(NONBLOCK | RANDOM | INSECURE) || (flags & RANDOM && flags & INSECURE))
        return fail(EINVAL);
    int device = open(flags & RANDOM ? "/dev/random" : "/dev/urandom",
                      O_RDONLY | O_CLOEXEC | (flags & NONBLOCK ? O_NONBLOCK : 0));
    if (device < 0)
        return -1;
    ssize_t count = read(device, buffer, size);
    close(device);
    return count;
}

static int fill_randomly(char *buffer, size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t count = TEMP_FAILURE_RETRY(COMPAT(getrandom)(buffer + done, size - done, 0));
        if (count <= 0)
            return count ? -1 : fail(EIO);
        done += count;
    }
    return 0;
}

EXPORT int COMPAT(getentropy)(void *buffer, size_t size)
{
    return size > 256 ? fail(EIO) : fill_randomly(buffer, size);
}

EXPORT void COMPAT(arc4random_buf)(void *buffer, size_t size)
{
    if (fill_randomly(buffer, size))
        abort();
}

EXPORT uint32_t COMPAT(arc4random)(void)
{
    uint32_t number;
    COMPAT(arc4random_buf)(&number, sizeof number);
    return number;
}

EXPORT uint32_t COMPAT(arc4random_uniform)(uint32_t limit)
{
    while (limit > 1) {
        uint32_t number = COMPAT(arc4random)();
        if (number >= -limit % limit) /* The few below would favour small results. */
            return number % limit;
    }
    return 0;
}

EXPORT int COMPAT(renameat2)(int from_folder, const char *from, int to_folder, const char *to,
                             unsigned flags)
{
    if (!flags)
        return renameat(from_folder, from, to_folder, to);
    RETURN_IF_KERNEL_HAS(RENAMEAT2, from_folder, from, to_folder, to, flags);
    return fail(EINVAL); /* as from a file system that lacks these flags */
}

EXPORT int COMPAT(memfd_create)(const char *name, unsigned flags)
{
    enum { CLOEXEC = 1 };
    RETURN_IF_KERNEL_HAS(MEMFD_CREATE, name, flags);
    if (flags & ~CLOEXEC)
        return fail(ENOSYS); /* A plain file cannot be sealed. */
    char path[] = "/dev/shm/memfd-XXXXXX";
    int file = mkostemp(path, flags ? O_CLOEXEC : 0);
    if (file < 0)
        return fail(ENOSYS);
    unlink(path);
    return file;
}

EXPORT ssize_t COMPAT(copy_file_range)(int from, off_t *from_offset, int to, off_t *to_offset,
                                       size_t size, unsigned flags)
{
    RETURN_IF_KERNEL_HAS(COPY_FILE_RANGE, from, from_offset, to, to_offset, size, flags);
    struct stat source, target;
    if (fstat(from, &source) || fstat(to, &target))
        return -1;
    if (S_ISDIR(source.st_mode) || S_ISDIR(target.st_mode))
        return fail(EISDIR);
    if (flags || !S_ISREG(source.st_mode) || !S_ISREG(target.st_mode))
        return fail(EINVAL);
    if (fcntl(to, F_GETFL) & O_APPEND)
        return fail(EBADF);
    off_t in = from_offset ? *from_offset : lseek(from, 0, SEEK_CUR);
    off_t out = to_offset ? *to_offset : lseek(to, 0, SEEK_CUR);
    size_t left = source.st_size > in ? source.st_size - in : 0, done = 0;
    size = size < left ? size : left;
    if (source.st_dev == target.st_dev && source.st_ino == target.st_ino && labs(in - out) < size)
        return fail(EINVAL);
    char buffer[8192];
    ssize_t count;
    do {
        size_t step = size - done < sizeof buffer ? size - done : sizeof buffer;
        count = pread(from, buffer, step, in + done);
        count = count < 0 ? count : pwrite(to, buffer, count, out + done);
    } while (count > 0 && (done += count) < size);
    if (count < 0 && !done)
        return -1;
    from_offset ? *from_offset += done : lseek(from, done, SEEK_CUR);
    to_offset ? *to_offset += done : lseek(to, done, SEEK_CUR);
    return done;
}

EXPORT ssize_t COMPAT(preadv2)(int file, const struct iovec *parts, int count, off_t at, int flags)
{
    if (!flags)
        return at == -1 ? readv(file, parts, count) : preadv(file, parts, count, at);
    RETURN_IF_KERNEL_HAS(PREADV2, file, parts, count, at, 0L, flags);
    return fail(ENOTSUP);
}

EXPORT ssize_t COMPAT(pwritev2)(int file, const struct iovec *parts, int count, off_t at, int flags)
{
    if (!flags)
        return at == -1 ? writev(file, parts, count) : pwritev(file, parts, count, at);
    RETURN_IF_KERNEL_HAS(PWRITEV2, file, parts, count, at, 0L, flags);
    return fail(ENOTSUP);
}

ALIAS(preadv64v2, preadv2);
ALIAS(pwritev64v2, pwritev2);

/* The kernel's struct statx. */
struct extended_status {
    uint32_t mask, block_size;
    uint64_t attributes;
    uint32_t links, user, group, mode;
    uint64_t inode, size, blocks, attributes_mask;
    struct timespec accessed, born, changed, modified;
    uint32_t special_major, special_minor, device_major, device_minor;
    uint64_t spare[14];
};

EXPORT int COMPAT(statx)(int folder, const char *path, int flags, unsigned mask,
                         struct extended_status *result)
{
    enum { SYNC_FLAGS = 0x6000, BASIC_FIELDS = 0x7ff };
    RETURN_IF_KERNEL_HAS(STATX, folder, path, flags, mask, result);
    struct stat s;
    if (fstatat(folder, path, &s, flags & ~SYNC_FLAGS))
        return -1;
    *result = (struct extended_status){
        .mask = BASIC_FIELDS, .block_size = s.st_blksize, .links = s.st_nlink, .user = s.st_uid,
        .group = s.st_gid, .mode = s.st_mode, .inode = s.st_ino, .size = s.st_size,
        .blocks = s.st_blocks, .accessed = s.st_atim, .changed = s.st_ctim, .modified = s.st_mtim,
        .special_major = major(s.st_rdev), .special_minor = minor(s.st_rdev),
        .device_major = major(s.st_dev), .device_minor = minor(s.st_dev),
    };
    return 0;
}

/* This is called between fork and exec, so it allocates nothing. */
EXPORT int COMPAT(close_range)(unsigned first, unsigned last, int flags)
{
    enum { ONLY_ON_EXEC = 4 };
    RETURN_IF_KERNEL_HAS(CLOSE_RANGE, first, last, flags);
    if (first > last)
        return fail(EINVAL);
    int folder = flags & ~ONLY_ON_EXEC ? -1 : open("/proc/self/fd", O_RDONLY | O_CLOEXEC);
    if (folder < 0)
        return fail(ENOSYS);
    _Alignas(struct dirent64) char buffer[1024];
    ssize_t size;
    while ((size = COMPAT(getdents64)(folder, buffer, sizeof buffer)) > 0)
        for (char *next = buffer; next < buffer + size;) {
            struct dirent64 *entry = (struct dirent64 *)next;
            next += entry->d_reclen;
            unsigned file = atoi(entry->d_name);
            if (entry->d_name[0] != '.' && file != folder && first <= file && file <= last)
                flags ? fcntl(file, F_SETFD, FD_CLOEXEC) : close(file);
        }
    close(folder);
    return size;
}

EXPORT void COMPAT(closefrom)(int first)
{
    first = first < 0 ? 0 : first;
    if (COMPAT(close_range)(first, ~0U, 0))
        for (long limit = sysconf(_SC_OPEN_MAX); first < limit; first++)
            close(first);
}

/* The functions with which the running call of glob reads files. It is volatile because the
   header tells the compiler that glob never calls back. */
static __thread const glob_t *volatile glob_functions;

static int stat_or_lstat(const char *path, struct stat *status)
{
    return glob_functions->gl_stat(path, status) ? glob_functions->gl_lstat(path, status) : 0;
}

/* Since 2.27, glob also finds a link that points nowhere. */
EXPORT int COMPAT(glob)(const char *pattern, int flags, int (*on_error)(const char *, int),
                        glob_t *found)
{
    if (!found)
        return fail(EINVAL);
    if (!(flags & GLOB_ALTDIRFUNC)) {
        found->gl_opendir = (void *)opendir;
        found->gl_readdir = (void *)readdir;
        found->gl_closedir = (void *)closedir;
        found->gl_stat = COMPAT(stat);
        found->gl_lstat = COMPAT(lstat);
    }
    const glob_t functions = *found, *outer = glob_functions;
    glob_functions = &functions;
    found->gl_stat = stat_or_lstat;
    int result = glob(pattern, flags | GLOB_ALTDIRFUNC, on_error, found);
    found->gl_stat = functions.gl_stat;
    found->gl_flags &= flags | ~GLOB_ALTDIRFUNC;
    glob_functions = outer;
    return result;
}

ALIAS(glob64, glob);
