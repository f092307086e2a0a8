/* Linked into whatever is built for musl, whose threads get 128 KiB of stack where glibc's get
   8 MiB. -z stack-size would not do: musl ignores it in a library that is loaded with dlopen. */
#define _GNU_SOURCE
#include <pthread.h>

__attribute__((constructor(101))) static void enlarge_thread_stacks(void) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, 8 << 20);
  pthread_setattr_default_np(&attributes);
}
