// <stddef.h> and <cstddef>. Both compilers have `size_t` and `ptrdiff_t` built in.
#ifndef HIPGRAPH_STDDEF_H
#define HIPGRAPH_STDDEF_H

namespace std {
using ::ptrdiff_t, ::size_t;
typedef decltype(nullptr) nullptr_t;
}

#ifndef NULL
#define NULL 0L
#endif

#ifndef offsetof
#ifdef __CUDACC_RTC__
#define offsetof(type, member) ((size_t)__INTADDR__(&((type*)0)->member))
#else
#define offsetof(type, member) __builtin_offsetof(type, member)
#endif
#endif

#endif
