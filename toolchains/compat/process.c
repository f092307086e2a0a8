#include "compat.h"

/* Zero means "there may be other threads", which is always safe to say. */
EXPORT char COMPAT(__libc_single_threaded);
