/* The start of a program, the search for loaded code, and the limits of the machine. */
#include "compat.h"

#include <link.h>
#include <signal.h>
#include <stdint.h>
#include <sys/auxv.h>
#include <unistd.h>

typedef void constructor(int, char **, char **);
int __libc_start_main(void *, int, char **, constructor *, void *, void *, void *);

/* The first of the loader's list of objects. */
static struct link_map *program;

__attribute__((constructor)) static void find_program(void)
{
    dlinfo(dlopen(NULL, RTLD_LAZY), RTLD_DI_LINKMAP, &program);
}

static uintptr_t dynamic_entry(int tag)
{
    for (ElfW(Dyn) *entry = program->l_ld; entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag == tag)
            return entry->d_un.d_val;
    return 0;
}

static void run_constructors(int argc, char **argv, char **environment)
{
    if (dynamic_entry(DT_INIT))
        ((constructor *)(program->l_addr + dynamic_entry(DT_INIT)))(argc, argv, environment);
    constructor **array = (constructor **)(program->l_addr + dynamic_entry(DT_INIT_ARRAY));
    for (size_t i = 0; i < dynamic_entry(DT_INIT_ARRAYSZ) / sizeof *array; i++)
        array[i](argc, argv, environment);
}

/* Since 2.34 a program passes no `init`, and expects libc to run its constructors. */
EXPORT int COMPAT(__libc_start_main)(void *main, int argc, char **argv, constructor *init,
                                     void *fini, void *loader_fini, void *stack_end)
{
    return __libc_start_main(main, argc, argv, init ? init : run_constructors, fini, loader_fini,
                             stack_end);
}

struct found_object {
    unsigned long long flags;
    uintptr_t start, end;
    struct link_map *map;
    uintptr_t eh_frame;
};

struct search {
    uintptr_t address;
    struct found_object *result;
};

static int describe_if_it_has_address(struct dl_phdr_info *object, size_t size, void *data)
{
    struct search *search = data;
    struct found_object found = {.start = UINTPTR_MAX, .map = program};
    for (int i = 0; i < object->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &object->dlpi_phdr[i];
        uintptr_t start = object->dlpi_addr + segment->p_vaddr, end = start + segment->p_memsz;
        if (segment->p_type == PT_GNU_EH_FRAME)
            found.eh_frame = start;
        if (segment->p_type == PT_LOAD) {
            found.start = start < found.start ? start & -(uintptr_t)getpagesize() : found.start;
            found.end = end > found.end ? end : found.end;
        }
    }
    if (search->address < found.start || search->address >= found.end)
        return 0;
    while (found.map && found.map->l_addr != object->dlpi_addr)
        found.map = found.map->l_next;
    *search->result = found;
    return 1;
}

/* An unwinder that is linked statically finds its tables with this. */
EXPORT int COMPAT(_dl_find_object)(void *address, struct found_object *result)
{
    struct search search = {(uintptr_t)address, result};
    return dl_iterate_phdr(describe_if_it_has_address, &search) ? 0 : -1;
}

/* Since 2.34, SIGSTKSZ and MINSIGSTKSZ are calls of sysconf, to which an older one answers -1. */
EXPORT long COMPAT(sysconf)(int name)
{
    enum { SC_MINSIGSTKSZ = 249, SC_SIGSTKSZ = 250, KERNEL_MINSIGSTKSZ = 51 };
    if (name != SC_MINSIGSTKSZ && name != SC_SIGSTKSZ)
        return sysconf(name);
    int before = errno;
    long least = getauxval(KERNEL_MINSIGSTKSZ);
    errno = before;
    if (!least) /* A kernel that does not say has no signal frame larger than this. */
        least = PER_ARCH(4096, 5120);
    return name == SC_MINSIGSTKSZ ? least : 4 * (least > MINSIGSTKSZ ? least : MINSIGSTKSZ);
}
