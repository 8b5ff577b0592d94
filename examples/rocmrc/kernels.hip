// Each kernel runs as one block, with a thread for each element of `out`.

// Copies a row of `table`.
extern "C" __global__ void embed(float* out, const float* table, const unsigned* token) {
  out[threadIdx.x] = table[*token * blockDim.x + threadIdx.x];
}

// out += matrix * x, where x has `len` elements.
extern "C" __global__ void add_product(float* out, const float* matrix, const float* x, unsigned len) {
  float sum = 0;
  for (unsigned i = 0; i < len; i++) sum += matrix[threadIdx.x * len + i] * x[i];
  out[threadIdx.x] += sum;
}

// Softsign, in place.
extern "C" __global__ void activate(float* out) {
  float x = out[threadIdx.x];
  out[threadIdx.x] = x / (1 + (x < 0 ? -x : x));
}
