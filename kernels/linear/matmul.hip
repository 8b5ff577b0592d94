// A product of many rows with a weight matrix. Grid: (tiles, 1, splits). Tiles go down the rows
// first, so that blocks which run together share their weights.
//
// A block makes TILE_ROWS x TILE_OUTPUTS sums over its split of the columns, 64 at a step. It
// stores them in f32 as [split][row][output], for the next kernel to add up. With GATED, there is
// one split, outputs are pairs of gate and up, and it stores glu(gate, up) in the input's type.
// Splits begin at multiples of GRAIN columns. With QUANTIZED, the matrix is quantised (see packed.hip).
//
// With experts the grid is (tiles of outputs, tiles of rows), and there may be a bias. See experts/work.hip.
#include "common/numbers.hip"
#include "experts/work.hip"
#if QUANTIZED
#include "common/packed.hip"
#endif
#ifdef UNIT
#include "units/tiles.hip"
#endif

// A block's part of the product.
struct Share {
  Work work;
  u32 tiles_down, first_row, first_output, first_column, steps;

  INLINE Share(const ExpertTile* tiles, const Member* members, u32 outputs, u32 columns)
      : work(tiles, members), tiles_down(IS_SORTED ? 1 : gridDim.x / CEIL_DIV(outputs, TILE_OUTPUTS)) {
    first_row = blockIdx.x % tiles_down * TILE_ROWS, first_output = blockIdx.x / tiles_down * TILE_OUTPUTS;
    u32 all = columns / GRAIN, first = all * blockIdx.z / gridDim.z;
    first_column = GRAIN * first, steps = (all * (blockIdx.z + 1) / gridDim.z - first) * (GRAIN / 64);
  }

  INLINE bool has_rows(const Row* rows) { return IS_SORTED ? work.count : rows[first_row].length; }

  // Where a row of the tile goes.
  struct Target {
    u32 row;
    float weight;
    bool exists;
  };

  INLINE Target target(u32 row) {
    return {work.output_row(blockIdx.z * tiles_down * TILE_ROWS + first_row + row), work.weight(row),
            !IS_SORTED || row < work.count};
  }

  // These take outputs `n` and `n + 1`, counted within the tile.
  INLINE Pair with_bias(const float* bias, u32 outputs, Target to, u32 n, Pair sum) {
    Pair offset = *(const Pair*)(bias + work.expert * outputs + first_output + n);
    return {sum.a + offset.a * (GATED ? 1 : to.weight), sum.b + offset.b * (GATED ? 1 : to.weight)};
  }

  INLINE void store(void* output, const float* bias, u32 outputs, Target to, u32 n, Pair sum) {
    if (!to.exists || first_output + n >= outputs) return;
    if (IS_SORTED && bias) sum = with_bias(bias, outputs, to, n, sum);
    u64 at = (u64)to.row * outputs + first_output;
    if (GATED) ((Input::Stored*)output + at / 2)[n / 2] = Input::narrow(glu(sum.a, sum.b) * to.weight);
    else *(Pair*)((float*)output + at + n) = sum;
  }

  INLINE const Weight::Stored* matrix(const Weight::Stored* weights, u32 outputs, u32 columns) {
#if QUANTIZED
    return (const Weight::Stored*)packed_matrix(weights, work.expert, outputs, columns / SPAN);
#else
    return weights + (u64)work.expert * outputs * columns;
#endif
  }
};

#ifdef UNIT

// The waves form WAVES_DOWN rows. Each makes DOWN tiles of 16 rows by PANELS panels of 64 outputs.
#define DOWN (TILE_ROWS / 16 / WAVES_DOWN)
#define PANELS (TILE_OUTPUTS / 64 / (THREADS / WAVE / WAVES_DOWN))
static_assert(WAVES_DOWN % GROUP_WAVES == 0, "the waves of a group share their weights");

#if QUANTIZED
// Holds a span of the tile's weights in registers. Each half of the span is a step, and has its own
// lines in shared memory, after the pipeline's. One half is unpacked while the other is multiplied.
struct Unpacker {
  static constexpr int ITEMS = 4 * TILE_OUTPUTS / THREADS;
  const void* weights;
  const u32* grid;
  u32 outputs, spans, first_output;
  ItemReader readers[ITEMS];

  // Eight adjacent lanes take two lines that are four apart, and so store to all the banks.
  INLINE u32 line(int i) {
    u32 thread = threadIdx.x % THREADS;
    return i * (THREADS / 4) + thread / 32 * 8 + (thread & 4) + thread / 8 % 4;
  }

  // Past the last output it repeats the first ones, whose sums are not stored.
  INLINE u32 output(int i) { return first_output + line(i) < outputs ? first_output + line(i) : line(i) % 64; }
  INLINE Chunk* lines(int half) { return stages + 8 * (STAGES * TILE_ROWS + half * TILE_OUTPUTS); }

  INLINE void fetch(u32 span) {
    UNROLL for (int i = 0; i < ITEMS; i++) readers[i].fetch(weights, spans, span, output(i));
  }

  INLINE void unpack(int half) {
    UNROLL for (int i = 0; i < ITEMS; i++)
    UNROLL for (int group = 0; group < 2; group++) {
      Chunk weights = readers[i].unpack(output(i), 2 * half + group, grid);
      lines(half)[swizzled(line(i), 4 * group + threadIdx.x % 4)] = weights;
    }
  }
};
#endif

KERNEL matmul(PARAMETERS) {
  Share share(tiles, members, outputs, columns);
  if (!share.has_rows(rows)) {
    hipgraph_wait();
    return;
  }
  weights = share.matrix(weights, outputs, columns);
  // A stage is the tile's input rows, and then its weight rows, unless those are unpacked.
  const u16* my_input =
      input + (u64)(IS_SORTED ? 0 : share.first_row + copied_line(0)) * columns + share.first_column + copied_column(0);
  u32 input_rows[8 * TILE_ROWS / THREADS], count = share.work.count;
  UNROLL for (int i = 0; i < 8 * TILE_ROWS / THREADS; i++) {
    input_rows[i] = share.work.input_row(IS_SORTED ? copied_line(i) : i * (THREADS / 8));
  }
  const u16* my_weights =
      weights + (u64)(share.first_output + copied_line(0)) * columns + share.first_column + copied_column(0);
  auto source = [=](u32 step) {
    return [=](int i) -> Copy {
      u32 line = i * (THREADS / 8);
      bool exists = !IS_SORTED || copied_line(i) < count;
      if (line < TILE_ROWS) return {my_input + input_rows[i] * columns + 64 * step, exists, false};
      line -= TILE_ROWS;
      return {my_weights + line * columns + 64 * step, share.first_output + line / 64 * 64 < outputs, true};
    };
  };
#if QUANTIZED
  Pipeline<TILE_ROWS, decltype(source)> pipeline = {source, share.steps};
  __shared__ u32 staged_grid[POINTS];
  Unpacker unpacker = {weights, ENDS_IN_ORDER ? staged_grid : GRID, outputs, columns / SPAN, share.first_output};
  unpacker.fetch(share.first_column / SPAN);
  if (ENDS_IN_ORDER && POINTS > 1) stage_grid(staged_grid), __syncthreads();
#else
  Pipeline<TILE_ROWS + TILE_OUTPUTS, decltype(source)> pipeline = {source, share.steps};
#endif
  pipeline.start();

  u32 wave = threadIdx.x / WAVE, top = wave % WAVES_DOWN * 16 * DOWN, leftmost = wave / WAVES_DOWN * 64 * PANELS;
  Sums sums[PANELS][DOWN][4] = {};
  bool is_idle = IS_SORTED && wave % WAVES_DOWN / GROUP_WAVES * GROUP_WAVES * 16 * DOWN >= count;
  // The sums may be used after await_products().
  auto begin_step = [&](u32 step, const Chunk* stage, const Chunk* weight_lines) {
    if (is_idle) return pipeline.refill(step);
#if UNIT == MFMA
    UNROLL for (int k = 0; k < 4; k += 2) {
      Chunk left[DOWN];
      UNROLL for (int d = 0; d < DOWN; d++) left[d] = load_chunk(stage + 8 * (top + 16 * d), k);
      UNROLL for (int p = 0; p < PANELS; p++) {
        multiply_twice<false>(sums[p], left, weight_lines + 8 * (leftmost + 64 * p), k);
      }
    }
#else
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
        multiply_panel<false>(sums[p], left[k], weight_lines + 8 * (leftmost + 64 * p), k);
      }
      // Otherwise the compiler loads all the operands first, which on RDNA spills or crowds out other blocks.
      finish_products(sums);
      // Halfway, the units have work queued while the copies are issued.
      if (k == 1) close_products(), pipeline.refill(step);
    }
    close_products();
#endif
  };
#if QUANTIZED
  unpacker.unpack(0);
  for (u32 step = 0; step < share.steps; step += 2) {
    UNROLL for (int half = 0; half < 2; half++) {
      const Chunk* stage = pipeline.acquire(step + half);
      // Any earlier, the wait for the inputs would be one for these weights too. The last span is read twice.
      if (ENDS_IN_ORDER && half == 1) {
        unpacker.fetch(share.first_column / SPAN + min(step + 2, share.steps - 2) / 2);
        issue_loads();
      }
      begin_step(step + half, stage, unpacker.lines(half));
      if (half == 1) issue_loads();
      unpacker.unpack(1 - half);
      if (!ENDS_IN_ORDER && half == 0 && step + 2 < share.steps) {
        unpacker.fetch(share.first_column / SPAN + step / 2 + 1);
      }
      await_products(sums);
    }
  }
#else
  for (u32 step = 0; step < share.steps; step++) {
    const Chunk* stage = pipeline.acquire(step);
    begin_step(step, stage, stage + 8 * TILE_ROWS);
    await_products(sums);
  }
#endif

  Share::Target targets[DOWN][LANE_ROWS];
  UNROLL for (int d = 0; d < DOWN; d++)
  UNROLL for (int r = 0; r < LANE_ROWS; r++) targets[d][r] = share.target(top + 16 * d + tile_row(r));
  // Among the stores, each load of the bias would wait for the one before.
  if (ENDS_IN_ORDER && IS_SORTED && bias) {
    UNROLL for (int p = 0; p < PANELS; p++)
    UNROLL for (int tile = 0; tile < 4; tile++)
    UNROLL for (int i = 0; i < SUMS; i += 2)
    UNROLL for (int d = 0; d < DOWN; d++) {
      // A panel past the last output repeats the first.
      u32 n = (share.first_output + leftmost + 64 * p < outputs ? leftmost + 64 * p : 0) + 16 * tile + tile_column(i);
      Sums& its = sums[p][d][tile];
      Pair sum = share.with_bias(bias, outputs, targets[d][row_of(i)], n, {its[i], its[i + 1]});
      its[i] = sum.a, its[i + 1] = sum.b;
    }
    bias = nullptr;
  }
  UNROLL for (int p = 0; p < PANELS; p++)
  UNROLL for (int d = 0; d < DOWN; d++)
  UNROLL for (int tile = 0; tile < 4; tile++)
  UNROLL for (int i = 0; i < SUMS; i += 2) {
    Pair sum = {sums[p][d][tile][i], sums[p][d][tile][i + 1]};
    share.store(output, bias, outputs, targets[d][row_of(i)], leftmost + 64 * p + 16 * tile + tile_column(i), sum);
  }
}

#else

// Without matrix units, a thread makes 4 x 4 sums, from 32 columns at a time, widened to f32.
static_assert(TILE_ROWS == 64 && TILE_OUTPUTS == 64 && THREADS == 256, "the threads cover the tile");

// Four threads share a line.
template <class Type> INLINE void widen_into(float (&to)[32][68], const Chunk* chunks) {
  UNROLL for (int i = 0; i < 8; i++) to[threadIdx.x % 4 * 8 + i][threadIdx.x / 4] = Type::at(chunks, i);
}

template <class Type> INLINE void widen_into(float (&to)[32][68], const typename Type::Stored* line) {
  const Chunk* from = (const Chunk*)(line + threadIdx.x % 4 * 8);
  Chunk chunks[Type::CHUNKS];
  UNROLL for (int c = 0; c < Type::CHUNKS; c++) chunks[c] = from[c];
  widen_into<Type>(to, chunks);
}

KERNEL matmul(PARAMETERS) {
  __shared__ __attribute__((aligned(16))) float x[32][68], w[32][68];
  Share share(tiles, members, outputs, columns);
  hipgraph_wait();
  if (!share.has_rows(rows)) return;
  weights = share.matrix(weights, outputs, columns);
  u32 my_row = share.work.input_row(share.first_row + threadIdx.x / 4), my_output = share.first_output + threadIdx.x / 4;
  u32 top = threadIdx.x / 16 * 4, leftmost = threadIdx.x % 16 * 4;
  float sums[4][4] = {};
#if QUANTIZED
  ItemReader reader;
#endif
  for (u32 column = share.first_column; column < share.first_column + 64 * share.steps; column += 32) {
    __syncthreads();
    widen_into<Input>(x, input + (u64)my_row * columns + column);
#if QUANTIZED
    if (column % SPAN == 0) reader.fetch(weights, columns / SPAN, column / SPAN, my_output);
    UNROLL for (int group = 0; group < 4; group++) {
      if (group != column % SPAN / 32) continue;
      Chunk unpacked = reader.unpack(my_output, group);
      widen_into<Weight>(w, &unpacked);
    }
#else
    widen_into<Weight>(w, weights + (u64)my_output * columns + column);
#endif
    __syncthreads();
#pragma unroll 8
    for (int k = 0; k < 32; k++) {
      UNROLL for (int r = 0; r < 4; r++)
      UNROLL for (int n = 0; n < 4; n++) sums[r][n] += x[k][top + r] * w[k][leftmost + n];
    }
  }
  UNROLL for (int r = 0; r < 4; r++) {
    Share::Target target = share.target(top + r);
    UNROLL for (int n = 0; n < 4; n += 2) {
      share.store(output, bias, outputs, target, leftmost + n, {sums[r][n], sums[r][n + 1]});
    }
  }
}

#endif
