// The kernels on either side of the all-reduce. Both have a thread for each element.

extern "C" __global__ void produce(unsigned* share, const unsigned* step, unsigned rank) {
  unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  share[i] = (rank + 1) * (*step + i);
}

// The order of the steps matters to the result.
extern "C" __global__ void consume(unsigned* totals, const unsigned* sums) {
  unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  totals[i] = totals[i] * 31 + sums[i];
}
