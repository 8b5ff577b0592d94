// One block. It does almost nothing, so that what is timed is getting it to run.
extern "C" __global__ void add(unsigned* sums, const unsigned* value, unsigned launch, unsigned len) {
  if (threadIdx.x < len) sums[threadIdx.x] += *value + launch;
}

// One thread. The raw side's parameter write.
extern "C" __global__ void store(unsigned* to, unsigned value) { *to = value; }
