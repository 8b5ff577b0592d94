// Kernels and variables that are found by a name expression, or are not kernels at all.
__device__ unsigned total = 7;
__constant__ unsigned terms[3] = {1, 2, 3};

extern "C" __global__ void accumulate(unsigned index) { total += terms[index]; }

namespace ops {
__device__ unsigned short shorts[2] = {4, 5};

template <class T, int N> __global__ void scale(T* data) { *data *= N * shorts[0]; }
}
