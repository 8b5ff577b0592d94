// What direct.hip gives, on dot instructions and not matrix units: a wave multiplies 16 weight rows
// of f16 by one row of the step, over 32 columns. Four lanes each hold a part of every sum.
#pragma once
#include "common/numbers.hip"
#include "units/halves.hip"

constexpr int UNIT_ROWS = 1, WEIGHT_CHUNKS = 64 / WAVE, INPUT_CHUNKS = 1, SUMS = WEIGHT_CHUNKS, SUM_LANES = 4;
typedef float Sums[SUMS];
INLINE u32 weight_row(u32 lane, int i) { return lane / 4 + 8 * i; }
INLINE u32 input_row(u32) { return 0; }
INLINE u32 chunk_of(u32 lane, int) { return lane % 4; }
INLINE u32 sum_weight_row(u32 lane, int i) { return weight_row(lane, i); }
INLINE u32 sum_input_row(u32, int) { return 0; }

INLINE void multiply(Sums& sums, const Chunk* w, const Chunk* x) {
  UNROLL for (int k = 0; k < 4; k++)
  UNROLL for (int i = 0; i < SUMS; i++) sums[i] = halves_dot(w[i].words[k], x->words[k], sums[i]);
}

template <class Array> INLINE void finish_products(Array& sums) {
#ifdef __HIP_DEVICE_COMPILE__
  UNROLL for (int i = 0; i < sizeof(sums) / sizeof(float); i++) asm volatile("" : "+v"(((float*)sums)[i]) :: "memory");
#endif
}
