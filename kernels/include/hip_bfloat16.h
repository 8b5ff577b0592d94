// <hip/hip_bfloat16.h>, HIP's older bf16 type. hiprtc has it built in, and CUDA has nothing like it.
#ifndef HIPGRAPH_HIP_BFLOAT16_H
#define HIPGRAPH_HIP_BFLOAT16_H

#include <hip/hip_runtime.h>

#ifdef __CUDACC_RTC__
#include <hipgraph/float16.h>

// A float converts to it only on request, so `number * 2.f` is a product of floats.
struct hip_bfloat16 {
  unsigned short data;

  hip_bfloat16() = default;
  __device__ explicit hip_bfloat16(float value) : data(hipgraph::Bf16::round(value)) {}
  __device__ operator float() const { return hipgraph::Bf16::widen(data); }
  __device__ hip_bfloat16& operator=(float value) { return *this = hip_bfloat16(value); }
  __device__ hip_bfloat16 operator-() const { return hip_bfloat16(-float(*this)); }
  __device__ static hip_bfloat16 round_to_bfloat16(float value) { return hip_bfloat16(value); }
};

#define HIPGRAPH_OPERATOR(op)                                                   \
  __device__ inline hip_bfloat16 operator op(hip_bfloat16 a, hip_bfloat16 b) {  \
    return hip_bfloat16(float(a) op float(b));                                  \
  }                                                                             \
  __device__ inline hip_bfloat16& operator op##=(hip_bfloat16& a, hip_bfloat16 b) { return a = a op b; }
HIPGRAPH_OPERATOR(+)
HIPGRAPH_OPERATOR(-)
HIPGRAPH_OPERATOR(*)
HIPGRAPH_OPERATOR(/)
#endif

#endif
