// Reductions over the lanes of a wave, over a block, and over several blocks.
#pragma once
#include "common/prelude.hip"

// Reduces over the lanes whose numbers differ only in the bits from FROM up to TO.
template <int FROM = 1, int TO = WAVE> INLINE float lanes_sum(float value) {
  UNROLL for (int mask = FROM; mask < TO; mask *= 2) value += shuffle_xor(value, mask);
  return value;
}

template <int FROM = 1, int TO = WAVE> INLINE float lanes_max(float value) {
  UNROLL for (int mask = FROM; mask < TO; mask *= 2) value = fmaxf(value, shuffle_xor(value, mask));
  return value;
}

INLINE u32 wave_max(u32 value) {
#if !defined(__HIP_DEVICE_COMPILE__) && __CUDA_ARCH__ >= 800
  return __reduce_max_sync(~0u, value);
#else
  UNROLL for (int mask = 1; mask < WAVE; mask *= 2) {
    value = max(value, __float_as_uint(shuffle_xor(__uint_as_float(value), mask)));
  }
  return value;
#endif
}

// Reduces over the block, for every thread. `shared` has a float for each wave.
template <bool MAX> INLINE float block_reduce(float value, float* shared) {
  value = MAX ? lanes_max(value) : lanes_sum(value);
  __syncthreads();
  if (threadIdx.x % WAVE == 0) shared[threadIdx.x / WAVE] = value;
  __syncthreads();
  value = shared[0];
  UNROLL for (int wave = 1; wave < THREADS / WAVE; wave++) {
    value = MAX ? fmaxf(value, shared[wave]) : value + shared[wave];
  }
  return value;
}

// True in the last of `count` blocks to get here, which then sees what the others wrote. It never
// spins, and it leaves the counter at zero. One thread fences for the block, since on gfx942 a
// fence writes back or invalidates L2.
INLINE bool arrives_last(u32* counter, u32 count) {
  __shared__ u32 arrival;
  __syncthreads();
  if (threadIdx.x == 0) {
    release_fence();
    arrival = atomicAdd(counter, 1u);
    if (arrival == count - 1) {
      *counter = 0;
      acquire_fence();
    }
  }
  __syncthreads();
  return arrival == count - 1;
}
