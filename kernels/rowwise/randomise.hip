// Fills a weight matrix, whose rows are `pitch` apart, with numbers uniform in (-bound, bound).
// Any grid covers any size.
#include "common/numbers.hip"
#include "common/random.hip"

KERNEL randomise(PARAMETERS) {
  for (u64 row = blockIdx.x; row < rows; row += gridDim.x) {
    for (u64 column = threadIdx.x; column < columns; column += THREADS) {
      int draw = random_bits(seed, row * columns + column);
      weights[row * pitch + column] = Weight::narrow(draw * 0x1p-31f * bound);
    }
  }
}
