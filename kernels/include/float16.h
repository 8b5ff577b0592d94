// 16-bit floats for a compiler that has no header for them. Arithmetic is done in `float`, and
// rounded to the nearest value, ties to even.
#ifndef HIPGRAPH_FLOAT16_H
#define HIPGRAPH_FLOAT16_H

namespace hipgraph {

// A format converts between a float and 16 bits.
struct Bf16 {
  __device__ static float widen(unsigned short bits) { return __uint_as_float(unsigned(bits) << 16); }
  __device__ static unsigned short round(float value) {
    unsigned bits = __float_as_uint(value);
    bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
    return is_nan ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

template <class Format> struct Float16 {
  unsigned short bits;

  Float16() = default;
  __device__ Float16(float value) : bits(Format::round(value)) {}
  __device__ operator float() const { return Format::widen(bits); }
  __device__ static Float16 from_bits(unsigned short bits) {
    Float16 number;
    number.bits = bits;
    return number;
  }
};

template <class Format> struct alignas(4) Float16x2 {
  Float16<Format> x, y;
};

}

#define HIPGRAPH_ONE hipgraph::Float16<F>
#define HIPGRAPH_TWO hipgraph::Float16x2<F>
#define HIPGRAPH_GENERIC template <class F> __device__ inline

#define HIPGRAPH_ARITHMETIC(op, name)                                                                 \
  HIPGRAPH_GENERIC HIPGRAPH_ONE name(HIPGRAPH_ONE a, HIPGRAPH_ONE b) { return float(a) op float(b); } \
  HIPGRAPH_GENERIC HIPGRAPH_TWO name##2(HIPGRAPH_TWO a, HIPGRAPH_TWO b) {                             \
    return {name(a.x, b.x), name(a.y, b.y)};                                                          \
  }                                                                                                   \
  namespace hipgraph {                                                                                \
  HIPGRAPH_GENERIC HIPGRAPH_ONE operator op(HIPGRAPH_ONE a, HIPGRAPH_ONE b) { return name(a, b); }    \
  HIPGRAPH_GENERIC HIPGRAPH_TWO operator op(HIPGRAPH_TWO a, HIPGRAPH_TWO b) { return name##2(a, b); } \
  HIPGRAPH_GENERIC HIPGRAPH_ONE& operator op##=(HIPGRAPH_ONE& a, float b) {                           \
    return a = name(a, HIPGRAPH_ONE(b));                                                              \
  }                                                                                                   \
  HIPGRAPH_GENERIC HIPGRAPH_TWO& operator op##=(HIPGRAPH_TWO& a, HIPGRAPH_TWO b) { return a = a op b; } \
  }
HIPGRAPH_ARITHMETIC(+, __hadd)
HIPGRAPH_ARITHMETIC(-, __hsub)
HIPGRAPH_ARITHMETIC(*, __hmul)
HIPGRAPH_ARITHMETIC(/, __hdiv)

#define HIPGRAPH_COMPARISON(op, name) \
  HIPGRAPH_GENERIC bool name(HIPGRAPH_ONE a, HIPGRAPH_ONE b) { return float(a) op float(b); }
HIPGRAPH_COMPARISON(==, __heq)
HIPGRAPH_COMPARISON(<, __hlt)
HIPGRAPH_COMPARISON(<=, __hle)
HIPGRAPH_COMPARISON(>, __hgt)
HIPGRAPH_COMPARISON(>=, __hge)

#define HIPGRAPH_FUNCTION(name, of_float) \
  HIPGRAPH_GENERIC HIPGRAPH_ONE name(HIPGRAPH_ONE a) { return of_float(float(a)); }
HIPGRAPH_FUNCTION(__habs, fabsf)
HIPGRAPH_FUNCTION(__hneg, -)
HIPGRAPH_FUNCTION(hceil, ceilf)
HIPGRAPH_FUNCTION(hcos, cosf)
HIPGRAPH_FUNCTION(hexp, expf)
HIPGRAPH_FUNCTION(hfloor, floorf)
HIPGRAPH_FUNCTION(hlog, logf)
HIPGRAPH_FUNCTION(hrsqrt, rsqrtf)
HIPGRAPH_FUNCTION(hsin, sinf)
HIPGRAPH_FUNCTION(hsqrt, sqrtf)

namespace hipgraph {
HIPGRAPH_GENERIC HIPGRAPH_ONE operator-(HIPGRAPH_ONE a) { return __hneg(a); }
}
HIPGRAPH_GENERIC bool __hne(HIPGRAPH_ONE a, HIPGRAPH_ONE b) { return __hlt(a, b) || __hgt(a, b); }
HIPGRAPH_GENERIC bool __hisnan(HIPGRAPH_ONE a) { return isnan(float(a)); }
HIPGRAPH_GENERIC HIPGRAPH_ONE __hmax(HIPGRAPH_ONE a, HIPGRAPH_ONE b) { return fmaxf(a, b); }
HIPGRAPH_GENERIC HIPGRAPH_ONE __hmin(HIPGRAPH_ONE a, HIPGRAPH_ONE b) { return fminf(a, b); }
HIPGRAPH_GENERIC HIPGRAPH_ONE __hfma(HIPGRAPH_ONE a, HIPGRAPH_ONE b, HIPGRAPH_ONE c) { return fmaf(a, b, c); }
HIPGRAPH_GENERIC HIPGRAPH_TWO __hfma2(HIPGRAPH_TWO a, HIPGRAPH_TWO b, HIPGRAPH_TWO c) {
  return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)};
}
HIPGRAPH_GENERIC float __low2float(HIPGRAPH_TWO a) { return a.x; }
HIPGRAPH_GENERIC float __high2float(HIPGRAPH_TWO a) { return a.y; }

// Declares the conversions of the type `One` and its pair `Two`, which have `name` in their names.
#define HIPGRAPH_CONVERSIONS(name, One, Two)                                                       \
  __device__ inline One __float2##name(float a) { return a; }                                      \
  __device__ inline One __float2##name##_rn(float a) { return a; }                                 \
  __device__ inline float __##name##2float(One a) { return a; }                                    \
  __device__ inline One __ushort_as_##name(unsigned short bits) { return One::from_bits(bits); }   \
  __device__ inline unsigned short __##name##_as_ushort(One a) { return a.bits; }                  \
  __device__ inline Two __halves2##name##2(One a, One b) { return {a, b}; }                        \
  __device__ inline Two __float2##name##2_rn(float a) { return {a, a}; }                           \
  __device__ inline Two __floats2##name##2_rn(float a, float b) { return {a, b}; }                 \
  __device__ inline Two __float22##name##2_rn(float2 a) { return {a.x, a.y}; }                     \
  __device__ inline float2 __##name##22float2(Two a) { return make_float2(a.x, a.y); }

#endif
