// <limits>, for the built-in number types.
#ifndef HIPGRAPH_NUMERIC_LIMITS_H
#define HIPGRAPH_NUMERIC_LIMITS_H

#include <float.h>
#include <math.h>

namespace hipgraph {
template <class T> struct IntegerLimits {
  static constexpr bool is_specialized = true, is_integer = true, is_signed = T(-1) < T(1);
  static constexpr bool has_infinity = false, has_quiet_NaN = false;
  static constexpr int digits = 8 * sizeof(T) - is_signed;
  __host__ __device__ static constexpr T max() { return T(~0ULL >> (64 - digits)); }
  __host__ __device__ static constexpr T min() { return T(~max()); }
  __host__ __device__ static constexpr T lowest() { return min(); }
  __host__ __device__ static constexpr T epsilon() { return 0; }
  __host__ __device__ static constexpr T infinity() { return 0; }
  __host__ __device__ static constexpr T quiet_NaN() { return 0; }
};

template <class T> struct FloatLimits {
  static constexpr bool is_specialized = true, is_integer = false, is_signed = true;
  static constexpr bool has_infinity = true, has_quiet_NaN = true;
  static constexpr int digits = sizeof(T) == 4 ? FLT_MANT_DIG : DBL_MANT_DIG;
  __host__ __device__ static constexpr T max() { return pick(FLT_MAX, DBL_MAX); }
  __host__ __device__ static constexpr T min() { return pick(FLT_MIN, DBL_MIN); }
  __host__ __device__ static constexpr T lowest() { return -max(); }
  __host__ __device__ static constexpr T epsilon() { return pick(FLT_EPSILON, DBL_EPSILON); }
  __host__ __device__ static constexpr T infinity() { return INFINITY; }
  __host__ __device__ static constexpr T quiet_NaN() { return NAN; }

 private:
  __host__ __device__ static constexpr T pick(float narrow, double wide) {
    return T(sizeof(T) == 4 ? narrow : wide);
  }
};
}

namespace std {
// Any other type has no members but this, so asking for its limits is an error and not a zero.
template <class T> struct numeric_limits {
  static constexpr bool is_specialized = false;
};
template <class T> struct numeric_limits<const T> : numeric_limits<T> {};
template <> struct numeric_limits<char> : hipgraph::IntegerLimits<char> {};
template <> struct numeric_limits<signed char> : hipgraph::IntegerLimits<signed char> {};
template <> struct numeric_limits<unsigned char> : hipgraph::IntegerLimits<unsigned char> {};
template <> struct numeric_limits<short> : hipgraph::IntegerLimits<short> {};
template <> struct numeric_limits<unsigned short> : hipgraph::IntegerLimits<unsigned short> {};
template <> struct numeric_limits<int> : hipgraph::IntegerLimits<int> {};
template <> struct numeric_limits<unsigned> : hipgraph::IntegerLimits<unsigned> {};
template <> struct numeric_limits<long> : hipgraph::IntegerLimits<long> {};
template <> struct numeric_limits<unsigned long> : hipgraph::IntegerLimits<unsigned long> {};
template <> struct numeric_limits<long long> : hipgraph::IntegerLimits<long long> {};
template <> struct numeric_limits<unsigned long long> : hipgraph::IntegerLimits<unsigned long long> {};
template <> struct numeric_limits<float> : hipgraph::FloatLimits<float> {};
template <> struct numeric_limits<double> : hipgraph::FloatLimits<double> {};
}

#endif
