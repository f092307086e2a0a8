/* Preloaded into the programs of a cross build, so that they can start the target's programs.
 *
 * A setup.py or a Makefile compiles a test program and runs it. The kernel cannot start one for
 * another CPU or libc, so it goes through $BUILDKIT_RUN_ON_TARGET instead. binfmt_misc would do the
 * same, but needs root. These functions also run after vfork, so they must not allocate.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char *runner;
static __typeof__(execve) *real_execve, *real_execvpe;
static __typeof__(posix_spawn) *real_spawn, *real_spawnp;

__attribute__((constructor)) static void set_up(void) {
    runner = getenv("BUILDKIT_RUN_ON_TARGET");
    real_execve = dlsym(RTLD_NEXT, "execve");
    real_execvpe = dlsym(RTLD_NEXT, "execvpe");
    real_spawn = dlsym(RTLD_NEXT, "posix_spawn");
    real_spawnp = dlsym(RTLD_NEXT, "posix_spawnp");
}

/* run-on-target.sh must take every program that this takes, or the two would call each other. */
static int is_for_target(const char *path) {
    union {
        Elf64_Ehdr header;
        char bytes[4096];
    } start;
    int file = runner && !access(path, X_OK) ? open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK) : -1;
    if (file < 0) return 0;
    ssize_t size = read(file, &start, sizeof start);
    close(file);
    if (size < (ssize_t)sizeof start.header || memcmp(&start, ELFMAG, SELFMAG)) return 0;
#ifdef FOR_AARCH64
    return start.header.e_machine == EM_AARCH64;
#else
    return memmem(&start, size, "/ld-musl-", strlen("/ld-musl-")) != NULL;
#endif
}

static size_t count(char *const argv[]) {
    size_t found = 0;
    while (argv[found]) found++;
    return found;
}

/* Fills `command` with the runner, the program and its arguments, and returns it. */
static char **through_runner(char **command, const char *path, char *const argv[]) {
    command[0] = (char *)runner;
    command[1] = (char *)path;
    command[2] = NULL;
    if (argv[0]) memcpy(command + 2, argv + 1, count(argv) * sizeof *argv);
    return command;
}

int execve(const char *path, char *const argv[], char *const envp[]) {
    if (!is_for_target(path)) return real_execve(path, argv, envp);
    char *command[count(argv) + 3];
    return real_execve(runner, through_runner(command, path, argv), envp);
}

int execvpe(const char *name, char *const argv[], char *const envp[]) {
    int is_ours = strchr(name, '/') && is_for_target(name);
    return (is_ours ? execve : real_execvpe)(name, argv, envp);
}

int execv(const char *path, char *const argv[]) { return execve(path, argv, environ); }

int execvp(const char *name, char *const argv[]) { return execvpe(name, argv, environ); }

int posix_spawn(pid_t *child, const char *path, const posix_spawn_file_actions_t *actions,
                const posix_spawnattr_t *options, char *const argv[], char *const envp[]) {
    if (!is_for_target(path)) return real_spawn(child, path, actions, options, argv, envp);
    char *command[count(argv) + 3];
    return real_spawn(child, runner, actions, options, through_runner(command, path, argv), envp);
}

int posix_spawnp(pid_t *child, const char *name, const posix_spawn_file_actions_t *actions,
                 const posix_spawnattr_t *options, char *const argv[], char *const envp[]) {
    int is_ours = strchr(name, '/') && is_for_target(name);
    return (is_ours ? posix_spawn : real_spawnp)(child, name, actions, options, argv, envp);
}
