// <math.h> and <cmath>. Both compilers have the functions built in, but not in `std`.
#ifndef HIPGRAPH_MATH_H
#define HIPGRAPH_MATH_H

#ifndef INFINITY
#define INFINITY __builtin_bit_cast(float, 0x7f800000)
#endif
#ifndef NAN
#define NAN __builtin_bit_cast(float, 0x7fc00000)
#endif
#define HUGE_VALF INFINITY
#define HUGE_VAL ((double)INFINITY)

#define M_E 2.718281828459045
#define M_LOG2E 1.4426950408889634
#define M_LOG10E 0.4342944819032518
#define M_LN2 0.6931471805599453
#define M_LN10 2.302585092994046
#define M_PI 3.141592653589793
#define M_PI_2 1.5707963267948966
#define M_PI_4 0.7853981633974483
#define M_1_PI 0.3183098861837907
#define M_2_PI 0.6366197723675814
#define M_2_SQRTPI 1.1283791670955126
#define M_SQRT2 1.4142135623730951
#define M_SQRT1_2 0.7071067811865476

namespace std {
using ::abs, ::isfinite, ::isinf, ::isnan, ::signbit;
using ::acos, ::acosf, ::acosh, ::acoshf, ::asin, ::asinf, ::asinh, ::asinhf;
using ::atan, ::atanf, ::atan2, ::atan2f, ::atanh, ::atanhf, ::cbrt, ::cbrtf;
using ::ceil, ::ceilf, ::copysign, ::copysignf, ::cos, ::cosf, ::cosh, ::coshf;
using ::erf, ::erff, ::erfc, ::erfcf, ::exp, ::expf, ::exp2, ::exp2f;
using ::expm1, ::expm1f, ::fabs, ::fabsf, ::fdim, ::fdimf, ::floor, ::floorf;
using ::fma, ::fmaf, ::fmax, ::fmaxf, ::fmin, ::fminf, ::fmod, ::fmodf;
using ::frexp, ::frexpf, ::hypot, ::hypotf, ::ldexp, ::ldexpf, ::lgamma, ::lgammaf;
using ::llrint, ::llrintf, ::llround, ::llroundf, ::log, ::logf, ::log10, ::log10f;
using ::log1p, ::log1pf, ::log2, ::log2f, ::lrint, ::lrintf, ::lround, ::lroundf;
using ::modf, ::modff, ::nearbyint, ::nearbyintf, ::nextafter, ::nextafterf, ::pow, ::powf;
using ::remainder, ::remainderf, ::rint, ::rintf, ::round, ::roundf, ::scalbn, ::scalbnf;
using ::sin, ::sinf, ::sinh, ::sinhf, ::sqrt, ::sqrtf, ::tan, ::tanf;
using ::tanh, ::tanhf, ::tgamma, ::tgammaf, ::trunc, ::truncf;
}

#endif
