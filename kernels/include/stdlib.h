// <stdlib.h>, <stdio.h>, <string.h>, <assert.h> and their <c...> forms. The few functions of theirs
// that a kernel can call are built into both compilers.
#ifndef HIPGRAPH_STDLIB_H
#define HIPGRAPH_STDLIB_H

#include <stddef.h>

namespace std {
using ::abs, ::memcpy, ::memset, ::printf;
}

#ifndef assert
#ifdef NDEBUG
#define assert(condition) ((void)0)
#else
#define assert(condition) ((condition) ? (void)0 : __builtin_trap())
#endif
#endif

#endif
