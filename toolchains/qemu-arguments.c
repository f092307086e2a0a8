/* Linked into conda-forge's qemu-execve, which damages the arguments of a guest's child program.
 *
 * It builds the child's command line like this, and so overruns a short argv[0] such as "python":
 *
 *     command[1] = strdup("-0");
 *     strcpy(command[program], path);    // which still is the guest's argv[0]
 *     execve(qemu, command, envp);
 *
 * These functions leave that one copy out, and put `path` into the command instead. They include no
 * header, so that they depend on no version of glibc.
 */
typedef __SIZE_TYPE__ size_t;
void *malloc(size_t);
void *memcpy(void *, const void *, size_t);
size_t strlen(const char *);
int strcmp(const char *, const char *);
long syscall(long, ...);

enum { SYS_EXECVE = 59, FIRST_PLACE_OF_PROGRAM = 3 };

static __thread int is_building_command;
static __thread char *guest_name, *program;

char *strdup(const char *text) {
    size_t size = strlen(text) + 1;
    char *copy = malloc(size);
    is_building_command = !strcmp(text, "-0");
    return copy ? memcpy(copy, text, size) : copy;
}

char *strcpy(char *destination, const char *source) {
    if (!is_building_command) return memcpy(destination, source, strlen(source) + 1);
    is_building_command = 0;
    program = (char *)source;
    return guest_name = destination;
}

int execve(const char *path, char *const command[], char *const envp[]) {
    for (int at = FIRST_PLACE_OF_PROGRAM; guest_name && command[at]; at++) {
        if (command[at] == guest_name) {
            ((char **)command)[at] = program;
            break;
        }
    }
    is_building_command = 0;
    guest_name = 0;
    return syscall(SYS_EXECVE, path, command, envp);
}
