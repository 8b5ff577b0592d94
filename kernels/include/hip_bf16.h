// <hip/hip_bf16.h>, with the SDK's types if they are installed.
#ifndef HIPGRAPH_HIP_BF16_H
#define HIPGRAPH_HIP_BF16_H

#include <hip/hip_runtime.h>

#if defined(__HIPCC_RTC__) && __has_include(<hip/amd_detail/amd_hip_bf16.h>)
#include <hip/amd_detail/amd_hip_bf16.h>
#elif defined(__CUDACC_RTC__) && __has_include(<cuda_bf16.h>)
#include <cuda_bf16.h>
typedef __nv_bfloat16 __hip_bfloat16;
typedef __nv_bfloat162 __hip_bfloat162;
#else
#include <hipgraph/float16.h>
typedef hipgraph::Float16<hipgraph::Bf16> __hip_bfloat16;
typedef hipgraph::Float16x2<hipgraph::Bf16> __hip_bfloat162;
HIPGRAPH_CONVERSIONS(bfloat16, __hip_bfloat16, __hip_bfloat162)
#endif

#endif
