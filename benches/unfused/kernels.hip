// Elementwise kernels, as a framework with no fusion launches them: a thread for each element.
// All take the same arguments, and `out` is neither input.

#define ELEMENTWISE(name, expression)                                                                    \
  extern "C" __global__ void name(float* out, const float* left, const float* right, const unsigned* at) { \
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;                                                  \
    float a = left[i], b = right[i];                                                                     \
    out[i] = expression;                                                                                 \
  }

ELEMENTWISE(add, a + b)
ELEMENTWISE(multiply, a * b)
ELEMENTWISE(gate, a / (1 + fabsf(a)) * b)
ELEMENTWISE(shift, a + b * (float)(*at % 8))
