// The matrix units as the fused products use them, on operands straight from global memory: a wave
// multiplies 16 weight rows by UNIT_ROWS rows of the step, over 32 columns, which are four chunks.
//
// A dot product does not care about the order of its columns. So a lane loads whole chunks from
// row-major memory, and any assignment will do in which weights and inputs agree.
#pragma once
#include "units/instructions.hip"

constexpr int SUM_LANES = 1;  // that share a sum

// Each unit gives: the chunks that a lane holds of weights and of inputs; where they come from;
// and, for each sum that a lane holds, its weight row and its step row.
#if UNIT == MMA

constexpr int UNIT_ROWS = 8, WEIGHT_CHUNKS = 2, INPUT_CHUNKS = 1, SUMS = 4;
typedef float Sums[SUMS];
INLINE u32 weight_row(u32 lane, int i) { return lane / 4 + 8 * i; }
INLINE u32 input_row(u32 lane) { return lane / 4; }
INLINE u32 chunk_of(u32 lane, int) { return lane % 4; }
INLINE u32 sum_weight_row(u32 lane, int i) { return lane / 4 + i / 2 * 8; }
INLINE u32 sum_input_row(u32 lane, int i) { return lane % 4 * 2 + i % 2; }

INLINE void multiply(Sums& sums, const Chunk* w, const Chunk* x) {
  UNROLL for (int k = 0; k < 4; k += 2) {
    multiply_16x8(sums, {w[0].words[k], w[1].words[k], w[0].words[k + 1], w[1].words[k + 1]}, x[0].words + k);
  }
}

#else

constexpr int UNIT_ROWS = 16;
// On RDNA 3, both halves of a wave hold the same operands.
constexpr int WEIGHT_CHUNKS = UNIT == MFMA ? 1 : UNIT == WMMA4 ? 2 : 4, INPUT_CHUNKS = WEIGHT_CHUNKS;
INLINE u32 weight_row(u32 lane, int) { return lane % 16; }
INLINE u32 input_row(u32 lane) { return lane % 16; }
INLINE u32 chunk_of(u32 lane, int i) { return UNIT == WMMA3 ? i : lane / 16 * WEIGHT_CHUNKS + i; }
INLINE u32 sum_weight_row(u32 lane, int i) { return UNIT == WMMA3 ? 2 * i + lane / 16 : lane / 16 * SUMS + i; }
INLINE u32 sum_input_row(u32 lane, int) { return lane % 16; }

#if UNIT == MFMA

INLINE void multiply(Sums& sums, const Chunk* w, const Chunk* x) { multiply_16x32(sums, *w, *x); }

#else

// The first or second half of a lane's chunks.
INLINE Operand operand(const Chunk* chunks, int half) {
  Operand operand;
  UNROLL for (int i = 0; i < OPERAND_WORDS; i++) {
    int word = half * OPERAND_WORDS + i;
    operand.words[i] = chunks[word / 4].words[word % 4];
  }
  return operand;
}

INLINE void multiply(Sums& sums, const Chunk* w, const Chunk* x) {
  UNROLL for (int half = 0; half < 2; half++) multiply_16x16(sums, operand(w, half), operand(x, half));
}

#endif
#endif
