// Arithmetic on two f16 in a word, and the bit operations that make such words from codes.
#pragma once
#include "common/prelude.hip"

#ifdef __HIP_DEVICE_COMPILE__

typedef _Float16 Halves __attribute__((ext_vector_type(2)));
INLINE Halves as_halves(u32 word) { return __builtin_bit_cast(Halves, word); }
INLINE u32 as_word(Halves halves) { return __builtin_bit_cast(u32, halves); }

INLINE u32 halves_sub(u32 a, u32 b) { return as_word(as_halves(a) - as_halves(b)); }
INLINE u32 halves_mul(u32 a, u32 b) { return as_word(as_halves(a) * as_halves(b)); }
INLINE u32 halves_fma(u32 a, u32 b, u32 c) {
  return as_word(__builtin_elementwise_fma(as_halves(a), as_halves(b), as_halves(c)));
}

// Half number `which`, twice.
INLINE u32 splat(u32 word, int which) { return as_word(which ? as_halves(word).yy : as_halves(word).xx); }
INLINE u32 and_or(u32 word, u32 mask, u32 rest) { return word & mask | rest; }

// 1024 plus each of the two bytes of half number `which`.
INLINE u32 bytes_plus_1024(u32 word, int which) {
  return __builtin_amdgcn_perm(0x64, word, which ? 0x04030402 : 0x04010400);
}

// The two bytes of half number `which` of `low`, each below the same byte of `high`.
INLINE u32 interleave(u32 low, u32 high, int which) {
  return __builtin_amdgcn_perm(high, low, which ? 0x07030602 : 0x05010400);
}

// The two of sixteen bytes that a pair of codes chooses, each below the byte `top`. The word's low nibbles are
// pairs 0 and 1, and its high ones 2 and 3. Each byte of `upper` is above that of `lower` by less than 128.
INLINE u32 chosen_bytes(u64 lower, u64 upper, u32 word, int pair, u32 top) {
  u32 codes = word >> pair / 2 * 4, within = codes & 0x07070707;
  u32 low = __builtin_amdgcn_perm(lower >> 32, lower, within), high = __builtin_amdgcn_perm(upper >> 32, upper, within);
  return interleave(__builtin_amdgcn_perm(high, low, codes >> 1 & 0x04040404 | 0x03020100), top * 0x01010101, pair % 2);
}

#else

INLINE u32 halves_sub(u32 a, u32 b) {
  asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

INLINE u32 halves_mul(u32 a, u32 b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

INLINE u32 halves_fma(u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// Written so, it folds into the instruction that uses it.
INLINE u32 splat(u32 word, int which) {
  if (which) asm("{ .reg .f16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {b, b}; }" : "+r"(word));
  else asm("{ .reg .f16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {a, a}; }" : "+r"(word));
  return word;
}

// Given two constants, the compiler would take two instructions.
INLINE u32 and_or(u32 word, u32 mask, u32 rest) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(rest));
  return word;
}

INLINE u32 bytes_plus_1024(u32 word, int which) { return __byte_perm(word, 0x64006400, which ? 0x5352 : 0x5150); }
INLINE u32 interleave(u32 low, u32 high, int which) { return __byte_perm(low, high, which ? 0x7362 : 0x5140); }

// Keeps a constant in a register. An instruction has room for one, and the compiler would set up another
// anew for each use. A block has one dimension.
INLINE u32 held(u32 constant) {
  asm("{ .reg .u32 zero; mov.u32 zero, %%tid.y; or.b32 %0, %0, zero; }" : "+r"(constant));
  return constant;
}

// Four of eight bytes, chosen by the low nibbles. One with its top bit set gives that byte's sign, spread.
INLINE u32 permute(u64 bytes, u32 nibbles) {
  asm("prmt.b32 %0, %1, %2, %0;" : "+r"(nibbles) : "r"(held(bytes)), "r"((u32)(bytes >> 32)));
  return nibbles;
}

// A code of 8 or more takes off nothing, since the differences have no sign.
INLINE u32 chosen_bytes(u64 lower, u64 upper, u32 word, int pair, u32 top) {
  u32 codes = word >> pair % 2 * 16;
  u32 bytes = permute(upper, codes & 0x7777) - permute(upper - lower, codes);
  return __byte_perm(bytes, top ? held(top) : 0, pair / 2 ? 0x4341 : 0x4240);
}

#endif

// Adds the products of the two pairs to `sum`. The instruction of gfx90a takes an f16 below 2^-14 for zero.
INLINE float halves_dot(u32 a, u32 b, float sum) {
#if defined(__HIP_DEVICE_COMPILE__) && !defined(__gfx90a__)
#if __has_builtin(__builtin_amdgcn_fdot2)
  return __builtin_amdgcn_fdot2(as_halves(a), as_halves(b), sum, false);
#endif
#endif
  return fmaf(from_f16(a >> 16), from_f16(b >> 16), fmaf(from_f16(a), from_f16(b), sum));
}
