// The matrix units behind one interface: a wave multiplies 16 weight rows by UNIT_ROWS rows of the
// step, over 32 bf16 columns, which are four chunks.
//
// A dot product does not care about the order of its columns. So a lane loads whole chunks from
// row-major memory, and any assignment will do in which weights and inputs agree.

#define MMA 1    // NVIDIA sm_80 and later
#define MFMA 2   // CDNA 2 and later
#define WMMA3 3  // RDNA 3
#define WMMA4 4  // RDNA 4

#define VECTOR(type, n) type __attribute__((ext_vector_type(n)))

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
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(w[0].words[k]), "r"(w[1].words[k]), "r"(w[0].words[k + 1]), "r"(w[1].words[k + 1]),
          "r"(x[0].words[k]), "r"(x[0].words[k + 1]));
  }
}

#else

constexpr int UNIT_ROWS = 16, SUMS = 16 * 16 / WAVE;
// On RDNA 3, both halves of a wave hold the same operands.
constexpr int WEIGHT_CHUNKS = UNIT == MFMA ? 1 : UNIT == WMMA4 ? 2 : 4, INPUT_CHUNKS = WEIGHT_CHUNKS;
typedef VECTOR(float, SUMS) Sums;
INLINE u32 weight_row(u32 lane, int) { return lane % 16; }
INLINE u32 input_row(u32 lane) { return lane % 16; }
INLINE u32 chunk_of(u32 lane, int i) { return UNIT == WMMA3 ? i : lane / 16 * WEIGHT_CHUNKS + i; }
INLINE u32 sum_weight_row(u32 lane, int i) { return UNIT == WMMA3 ? 2 * i + lane / 16 : lane / 16 * SUMS + i; }
INLINE u32 sum_input_row(u32 lane, int) { return lane % 16; }

typedef VECTOR(short, 4 * WEIGHT_CHUNKS) Operand;
typedef VECTOR(u32, 2 * WEIGHT_CHUNKS) OperandWords;

// The first or second half of a lane's chunks.
INLINE Operand operand(const Chunk* chunks, int half) {
  OperandWords words;
  UNROLL for (int i = 0; i < 2 * WEIGHT_CHUNKS; i++) {
    int word = half * 2 * WEIGHT_CHUNKS + i;
    words[i] = chunks[word / 4].words[word % 4];
  }
  return __builtin_bit_cast(Operand, words);
}

INLINE void multiply(Sums& sums, const Chunk* w, const Chunk* x) {
  UNROLL for (int half = 0; half < 2; half++) {
#if UNIT == MFMA
    sums = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(operand(w, half), operand(x, half), sums, 0, 0, 0);
#elif UNIT == WMMA3
    sums = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(operand(w, half), operand(x, half), sums);
#else
    sums = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(operand(w, half), operand(x, half), sums);
#endif
  }
}

#endif
