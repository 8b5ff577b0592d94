// The parts of the C library that <hip/hip_runtime.h> brings with it under hipcc.
#include <float.h>
#include <limits.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
