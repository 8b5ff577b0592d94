// The number types of weights, activations and the KV cache, and the arithmetic of norms and gates.
#pragma once
#include "common/prelude.hip"

// A number type: how it is stored, and its conversions.
template <int TYPE> struct Number {
  typedef u16 Stored;
  static constexpr int CHUNKS = 1;  // in eight elements

  static INLINE float widen(u16 bits) { return TYPE == F16 ? from_f16(bits) : __uint_as_float((u32)bits << 16); }

  // Rounds to nearest, ties to even. What is too large for an f16 becomes NaN, which reaches the
  // logits. An infinity might not: a key can score minus infinity, which the softmax ignores.
  static INLINE u16 narrow(float value) {
    if (TYPE == F16) return fabsf(value) < 65520.f ? round_to_f16(value) : 0x7e00;
    u32 bits = __float_as_uint(value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }

  // Element `i` of eight.
  static INLINE float at(const Chunk* chunks, int i) {
    u32 word = chunks->words[i / 2];
    if (TYPE == F16) return from_f16(i % 2 ? word >> 16 : word);
    return __uint_as_float(i % 2 ? word & 0xffff0000u : word << 16);
  }

  static INLINE void store(u16* to, Pair pair) { *(u32*)to = narrow(pair.a) | (u32)narrow(pair.b) << 16; }
};

template <> struct Number<F32> {
  typedef float Stored;
  static constexpr int CHUNKS = 2;
  static INLINE float widen(float value) { return value; }
  static INLINE float narrow(float value) { return value; }
  static INLINE float at(const Chunk* chunks, int i) { return __uint_as_float(chunks[i / 4].words[i % 4]); }
  static INLINE void store(float* to, Pair pair) { *(Pair*)to = pair; }
};

typedef Number<WEIGHT_TYPE> Weight;
typedef Number<INPUT_TYPE> Input;  // what the products read
typedef Number<F16> Cached;

// The fused products read rows that are not yet normalised (see linear/epilogue.hip). In f16
// those are stored this many times smaller, so that a large residual still fits.
constexpr float HEADROOM = INPUT_TYPE == F16 ? 16 : 1;

struct __attribute__((aligned(16))) Quad {
  float a, b, c, d;
  INLINE void add(Quad other) { a += other.a, b += other.b, c += other.c, d += other.d; }
  INLINE Quad times(float s, Quad other = {1, 1, 1, 1}) {
    return {a * s * other.a, b * s * other.b, c * s * other.c, d * s * other.d};
  }
  INLINE float dot(Quad other) { return a * other.a + b * other.b + c * other.c + d * other.d; }
};

INLINE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
INLINE float norm_scale(float sum_of_squares) { return rsqrtf(sum_of_squares * (1.f / HIDDEN) + EPSILON); }

// activation(gate) x up. SiLU is x sigmoid(x), and GELU's tanh form is x sigmoid(a cubic in x).
INLINE float glu(float gate, float up) {
#ifdef GELU
  float x = gate * (1.59576912f + 0.0713548163f * gate * gate);
#elif defined(GATE_LIMIT)
  // Unlike fminf, these keep a NaN.
  gate = gate > GATE_LIMIT ? GATE_LIMIT : gate;
  up = (up > GATE_LIMIT ? GATE_LIMIT : up < -GATE_LIMIT ? -GATE_LIMIT : up) + 1;
  float x = gate * GATE_SLOPE;
#else
  float x = gate;
#endif
  return __fdividef(gate, 1 + __expf(-x)) * up;
}
