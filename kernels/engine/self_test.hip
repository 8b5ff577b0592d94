// The device self-test's kernels. Each folds its inputs into `state`, so that a launch which is
// lost, repeated, reordered or given a stale value changes the result.

__device__ unsigned fold(unsigned state, unsigned input) {
  return (state << 5 | state >> 27) * 2654435761u + input;
}

// One block, with a thread for each element of `state` and `array`.
extern "C" __global__ void fold_params(unsigned* state, const unsigned* scalar, const unsigned* array, unsigned node) {
  unsigned i = threadIdx.x;
  state[i] = fold(state[i], (*scalar ^ array[i]) + node);
}

// A thread for each element that is to change: the grid decides how many.
extern "C" __global__ void fold_value(unsigned* state, unsigned value) {
  unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  state[i] = fold(state[i], value);
}
