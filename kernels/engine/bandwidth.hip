// Reads memory and does nothing else, for `hipgraph bench`. A block reads THREADS x LOADS chunks.

struct __attribute__((aligned(16))) Chunk { unsigned words[4]; };

extern "C" __global__ void __launch_bounds__(THREADS) read_all(const Chunk* from, unsigned* sink) {
  from += (unsigned long long)blockIdx.x * THREADS * LOADS + threadIdx.x;
  unsigned folded = 0;
#pragma unroll
  for (int load = 0; load < LOADS; load++) {
    Chunk chunk = from[load * THREADS];
    folded |= chunk.words[0] ^ chunk.words[1] ^ chunk.words[2] ^ chunk.words[3];
  }
  // The host's pattern folds to zero, but the compiler cannot know that.
  if (folded) *sink = folded;
}
