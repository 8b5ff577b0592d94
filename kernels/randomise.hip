// Fills a weight matrix, whose rows are `pitch` apart, with numbers uniform in (-bound, bound).
// Any grid covers any size.

KERNEL randomise(Weight::Stored* weights, u64 rows, u64 columns, u64 pitch, u64 seed, float bound) {
  for (u64 row = blockIdx.x; row < rows; row += gridDim.x) {
    for (u64 column = threadIdx.x; column < columns; column += THREADS) {
      int draw = random_bits(seed, row * columns + column);
      weights[row * pitch + column] = Weight::narrow(draw * 0x1p-31f * bound);
    }
  }
}
