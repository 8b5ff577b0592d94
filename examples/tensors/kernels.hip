// Each kernel writes one row of `len` floats, with a thread for each. An index comes from device
// memory, so that a graph does not freeze it, and is clamped to `last`.

__device__ unsigned column() { return blockIdx.x * blockDim.x + threadIdx.x; }
__device__ unsigned clamped(const unsigned* index, unsigned last) { return *index < last ? *index : last; }

extern "C" __global__ void add(float* out, unsigned len, const float* a, const float* b) {
  unsigned i = column();
  if (i < len) out[i] = a[i] + b[i];
}

// A row of `inner` elements times a matrix, whose element (k, i) is at k * k_stride + i * i_stride.
extern "C" __global__ void matmul(float* out, unsigned len, const float* row, const float* matrix,
                                  unsigned inner, unsigned k_stride, unsigned i_stride) {
  unsigned i = column();
  if (i >= len) return;
  float sum = 0;
  for (unsigned k = 0; k < inner; k++) sum += row[k] * matrix[k * k_stride + i * i_stride];
  out[i] = sum;
}

// Elements after the index are masked.
extern "C" __global__ void softmax(float* out, unsigned len, const float* row, const unsigned* index) {
  unsigned i = column(), last = clamped(index, len - 1);
  if (i >= len) return;
  float sum = 0;
  for (unsigned k = 0; k <= last; k++) sum += expf(row[k] - row[i]);
  out[i] = i <= last ? 1 / sum : 0;
}

extern "C" __global__ void get_row(float* out, unsigned len, const float* matrix, const unsigned* index,
                                   unsigned last) {
  unsigned i = column();
  if (i < len) out[i] = matrix[clamped(index, last) * len + i];
}

extern "C" __global__ void set_row(float* matrix, unsigned len, const float* row, const unsigned* index,
                                   unsigned last) {
  unsigned i = column();
  if (i < len) matrix[clamped(index, last) * len + i] = row[i];
}
