// Each vendor's matrix instruction, on operands of UNIT_TYPE (bf16 or f16) with sums in f32.
#pragma once
#include "common/prelude.hip"

// A lane's share of 16 rows by 16 columns.
constexpr int OPERAND_WORDS = UNIT == MFMA ? 2 : UNIT == WMMA3 ? 8 : 4;
struct Operand { u32 words[OPERAND_WORDS]; };

#if UNIT == MMA

#if UNIT_TYPE == BF16
#define PTX_TYPES ".f32.bf16.bf16"
#else
#define PTX_TYPES ".f32.f16.f16"
#endif

// Adds to four sums. `b` is two words.
INLINE void multiply_16x8(float* sums, Operand a, const u32* b) {
  asm("mma.sync.aligned.m16n8k16.row.col" PTX_TYPES ".f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "r"(b[0]), "r"(b[1]));
}

#else

#define VECTOR(type, n) type __attribute__((ext_vector_type(n)))

constexpr int SUMS = 16 * 16 / WAVE;
typedef VECTOR(float, SUMS) Sums;

#if UNIT_TYPE == BF16
typedef VECTOR(short, 2 * OPERAND_WORDS) Elements;
#define BY_TYPE(bf16, f16) bf16
#else
typedef VECTOR(_Float16, 2 * OPERAND_WORDS) Elements;
#define BY_TYPE(bf16, f16) f16
#endif

// A lane gets sums for row `lane % 16` of `b`.
INLINE void multiply_16x16(Sums& sums, Operand a, Operand b) {
  Elements x = __builtin_bit_cast(Elements, a), y = __builtin_bit_cast(Elements, b);
#if UNIT == MFMA
  sums = BY_TYPE(__builtin_amdgcn_mfma_f32_16x16x16bf16_1k, __builtin_amdgcn_mfma_f32_16x16x16f16)(x, y, sums, 0, 0, 0);
#elif UNIT == WMMA3
  sums = BY_TYPE(__builtin_amdgcn_wmma_f32_16x16x16_bf16_w32, __builtin_amdgcn_wmma_f32_16x16x16_f16_w32)(x, y, sums);
#else
  sums = BY_TYPE(__builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12,
                 __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12)(x, y, sums);
#endif
}

#if UNIT == MFMA
// Two steps at once, for which a lane holds a chunk of each side. gfx950 has one instruction for it.
INLINE void multiply_16x32(Sums& sums, Chunk a, Chunk b) {
#ifdef __gfx950__
  typedef VECTOR(BY_TYPE(__bf16, _Float16), 8) Eight;
  sums = BY_TYPE(__builtin_amdgcn_mfma_f32_16x16x32_bf16, __builtin_amdgcn_mfma_f32_16x16x32_f16)(
      __builtin_bit_cast(Eight, a), __builtin_bit_cast(Eight, b), sums, 0, 0, 0);
#else
  multiply_16x16(sums, {a.words[0], a.words[1]}, {b.words[0], b.words[1]});
  multiply_16x16(sums, {a.words[2], a.words[3]}, {b.words[2], b.words[3]});
#endif
}
#endif

#endif

// Follows the last product into an array of Sums. A product needs every lane, yet for RDNA the compiler
// would move one, with the work on its operands, into a branch where only some lanes use its sums.
template <class Array> INLINE void finish_products(Array& sums) {
#if UNIT == WMMA3 || UNIT == WMMA4
  UNROLL for (int i = 0; i < sizeof(sums) / sizeof(Sums); i++) asm volatile("" : "+v"(((Sums*)sums)[i]) :: "memory");
#endif
}
