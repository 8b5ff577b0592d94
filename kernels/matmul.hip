// A product of many rows with a weight matrix. Grid: (tiles, 1, splits). Tiles go down the rows
// first, so that blocks which run together share their weights.
//
// A block makes TILE_ROWS x TILE_OUTPUTS sums over its split of the columns, 64 at a step. It
// stores them in f32 as [split][row][output], for the next kernel to add up. With GATED, there is
// one split, outputs are pairs of gate and up, and it stores SiLU(gate) x up in the input's type.

// A block's part of the product.
struct Share {
  u32 tiles_down, first_row, first_output, first_column, steps;

  INLINE Share(u32 outputs, u32 columns) : tiles_down(gridDim.x / CEIL_DIV(outputs, TILE_OUTPUTS)) {
    first_row = blockIdx.x % tiles_down * TILE_ROWS, first_output = blockIdx.x / tiles_down * TILE_OUTPUTS;
    u32 all = columns / 64, first = all * blockIdx.z / gridDim.z;
    first_column = 64 * first, steps = all * (blockIdx.z + 1) / gridDim.z - first;
  }

  // Stores outputs `n` and `n + 1` of a row, both counted within the tile.
  INLINE void store(void* output, u32 outputs, u32 row, u32 n, Pair sum) {
    if (first_output + n >= outputs) return;
    u64 at = (u64)(blockIdx.z * tiles_down * TILE_ROWS + first_row + row) * outputs + first_output;
    if (GATED) ((Input::Stored*)output + at / 2)[n / 2] = Input::narrow(swiglu(sum.a, sum.b));
    else *(Pair*)((float*)output + at + n) = sum;
  }
};

#ifdef UNIT

// The waves form WAVES_DOWN rows. Each makes DOWN tiles of 16 rows by PANELS panels of 64 outputs.
#define DOWN (TILE_ROWS / 16 / WAVES_DOWN)
#define PANELS (TILE_OUTPUTS / 64 / (THREADS / WAVE / WAVES_DOWN))
static_assert(WAVES_DOWN % GROUP_WAVES == 0, "the waves of a group share their weights");

KERNEL matmul(PARAMETERS) {
  hipgraph_release();
  Share share(outputs, columns);
  if (!rows[share.first_row].length) {
    hipgraph_wait();
    return;
  }
  // A stage is the tile's input rows, and then its weight rows.
  const u16* my_input =
      input + (u64)(share.first_row + copied_line(0)) * columns + share.first_column + copied_column(0);
  const u16* my_weights =
      weights + (u64)(share.first_output + copied_line(0)) * columns + share.first_column + copied_column(0);
  auto source = [=](u32 step) {
    return [=](int i) -> Copy {
      u32 line = i * (THREADS / 8);
      if (line < TILE_ROWS) return {my_input + line * columns + 64 * step, true, false};
      line -= TILE_ROWS;
      return {my_weights + line * columns + 64 * step, share.first_output + line / 64 * 64 < outputs, true};
    };
  };
  Pipeline<TILE_ROWS + TILE_OUTPUTS, decltype(source)> pipeline = {source, share.steps};
  pipeline.start();

  u32 wave = threadIdx.x / WAVE, top = wave % WAVES_DOWN * 16 * DOWN, leftmost = wave / WAVES_DOWN * 64 * PANELS;
  Sums sums[PANELS][DOWN][4] = {};
  for (u32 step = 0; step < share.steps; step++) {
    const Chunk* stage = pipeline.acquire(step);
    Operand left[4][DOWN];
    auto load = [&](int k) {
      UNROLL for (int d = 0; d < DOWN; d++) left[k][d] = load_left(stage + 8 * (top + 16 * d), k);
    };
    // A product in the background needs its registers loaded before it opens.
    UNROLL for (int k = 0; WGMMA && k < 4; k++) load(k);
    open_products(sums);
    UNROLL for (int k = 0; k < 4; k++) {
      if (!WGMMA) load(k);
      UNROLL for (int p = 0; p < PANELS; p++) {
        multiply_panel<false>(sums[p], left[k], stage + 8 * (TILE_ROWS + leftmost + 64 * p), k);
      }
      // Halfway, the units have work queued while the copies are issued.
      if (k == 1) close_products(), pipeline.refill(step);
    }
    close_products();
    await_products(sums);
  }

  UNROLL for (int p = 0; p < PANELS; p++)
  UNROLL for (int d = 0; d < DOWN; d++)
  UNROLL for (int tile = 0; tile < 4; tile++)
  UNROLL for (int i = 0; i < SUMS; i += 2) {
    Pair sum = {sums[p][d][tile][i], sums[p][d][tile][i + 1]};
    u32 row = top + 16 * d + tile_row(row_of(i));
    share.store(output, outputs, row, leftmost + 64 * p + 16 * tile + tile_column(i), sum);
  }
}

#else

// Without matrix units, a thread makes 4 x 4 sums, from 32 columns at a time, widened to f32.
static_assert(TILE_ROWS == 64 && TILE_OUTPUTS == 64 && THREADS == 256, "the threads cover the tile");

template <class Type> INLINE void widen_into(float (&to)[32][68], const typename Type::Stored* from, u32 columns) {
  u32 line = threadIdx.x / 4, first = threadIdx.x % 4 * 8;
  Chunk chunks[Type::CHUNKS];
  UNROLL for (int c = 0; c < Type::CHUNKS; c++) chunks[c] = ((const Chunk*)(from + (u64)line * columns + first))[c];
  UNROLL for (int i = 0; i < 8; i++) to[first + i][line] = Type::at(chunks, i);
}

KERNEL matmul(PARAMETERS) {
  __shared__ __attribute__((aligned(16))) float x[32][68], w[32][68];
  hipgraph_release();
  hipgraph_wait();
  Share share(outputs, columns);
  if (!rows[share.first_row].length) return;
  u32 top = threadIdx.x / 16 * 4, leftmost = threadIdx.x % 16 * 4;
  float sums[4][4] = {};
  for (u32 column = share.first_column; column < share.first_column + 64 * share.steps; column += 32) {
    __syncthreads();
    widen_into<Input>(x, input + (u64)share.first_row * columns + column, columns);
    widen_into<Weight>(w, weights + (u64)share.first_output * columns + column, columns);
    __syncthreads();
#pragma unroll 8
    for (int k = 0; k < 32; k++) {
      UNROLL for (int r = 0; r < 4; r++)
      UNROLL for (int n = 0; n < 4; n++) sums[r][n] += x[k][top + r] * w[k][leftmost + n];
    }
  }
  UNROLL for (int r = 0; r < 4; r++)
  UNROLL for (int n = 0; n < 4; n += 2) {
    share.store(output, outputs, top + r, leftmost + n, {sums[r][n], sums[r][n + 1]});
  }
}

#endif
