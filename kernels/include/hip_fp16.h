// <hip/hip_fp16.h>. hiprtc has it built in. NVRTC takes the toolkit's types if they are installed.
#ifndef HIPGRAPH_HIP_FP16_H
#define HIPGRAPH_HIP_FP16_H

#include <hip/hip_runtime.h>

#ifdef __CUDACC_RTC__
#if __has_include(<cuda_fp16.h>)
#include <cuda_fp16.h>
#else
#include <hipgraph/float16.h>

namespace hipgraph {
struct F16 {
  __device__ static float widen(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
  __device__ static unsigned short round(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
  }
};
}

typedef hipgraph::Float16<hipgraph::F16> __half, half;
typedef hipgraph::Float16x2<hipgraph::F16> __half2, half2;
HIPGRAPH_CONVERSIONS(half, __half, __half2)
#endif
#endif

#endif
