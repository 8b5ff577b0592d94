// A kernel as one is written for hipcc, with the usual includes.
#include <hip/hip_runtime.h>
#include <hip/hip_bf16.h>
#include <hip/hip_bfloat16.h>
#include <hip/hip_fp16.h>

#include <assert.h>
#include <float.h>
#include <limits.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cassert>
#include <cfloat>
#include <climits>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <limits>

struct Padded { uint8_t a; std::int64_t b; };
static_assert(offsetof(Padded, b) == 8 && sizeof(uintptr_t) == sizeof(void*));
static_assert(INT8_MIN == -128 && UINT16_MAX == 65535 && INT64_MIN < 0 && UINT64_MAX == SIZE_MAX);
static_assert(std::numeric_limits<int>::min() == INT_MIN && std::numeric_limits<int16_t>::max() == 32767);
static_assert(std::numeric_limits<uint64_t>::max() == ULLONG_MAX && std::numeric_limits<uint8_t>::min() == 0);
static_assert(std::numeric_limits<float>::lowest() == -FLT_MAX && std::numeric_limits<double>::min() == DBL_MIN);
static_assert(std::numeric_limits<float>::infinity() > FLT_MAX);

extern "C" __global__ void constants(double* to) {
  const double all[] = {FLT_MAX, FLT_MIN, FLT_EPSILON, DBL_MAX, DBL_MIN, DBL_EPSILON, -INFINITY, HUGE_VAL,
                        M_PI, M_E, M_LN2, M_LOG2E, M_SQRT1_2, M_2_SQRTPI};
  assert(to != NULL);
  std::memcpy(to, all, sizeof all);
  to[14] = std::isnan(NAN) + std::floor(std::fabs(-2.5f));
}

// For each number: the bits that it rounds to in each type, and then those of its square.
extern "C" __global__ void narrow(uint16_t* to, const float* from) {
  std::size_t i = hipThreadIdx_x;
  __half a = __float2half(from[i]);
  __hip_bfloat16 b = __float2bfloat16(from[i]);
  hip_bfloat16 c(from[i]);
  to += 6 * i;
  to[0] = __half_as_ushort(a);
  to[1] = __bfloat16_as_ushort(b);
  to[2] = c.data;
  __half2 pair = __halves2half2(__float2half(0.f), a);
  to[3] = __half_as_ushort(__float2half(__high2float(__hmul2(pair, pair))));
  to[4] = __bfloat16_as_ushort(b * b);
  to[5] = (c *= c).data;
}

extern "C" __global__ void sum_of_lanes(uint32_t* to) {
  uint sum = threadIdx.x;
  for (int bit = 1; bit < warpSize; bit *= 2) sum += __shfl_xor(sum, bit);
  if (threadIdx.x == 0) *to = sum;
}
