// A product on matrix units, for 8 to 64 rows of bf16 or f16. Grid: OUTPUTS / TILE. Reads each weight once.
//
// A block covers every row of the step. Its waves split the columns, each taking DEPTH slices of 32
// at a turn, with the next turn's weights in flight. Their sums meet in shared memory, PASS_ROWS
// rows at a time.
//
// With LOADS_AHEAD there are registers to spare. The next turn's inputs are then in flight too, but for
// those of pad rows, and what the end needs is loaded at the start.
#include "linear/epilogue.hip"
#include "units/direct.hip"

#define WAVES (THREADS / WAVE)
#define SLICES (COLUMNS / 32)
#define TURNS CEIL_DIV(SLICES, WAVES * DEPTH)
#define WEIGHT_TILES CEIL_DIV(TILE, 16)
#define INPUT_TILES CEIL_DIV(ROWS, UNIT_ROWS)
#define PAIRS (PASS_ROWS * TILE / 2)
// Where loads end in order, an input that is loaded when it is needed would wait for the next
// turn's weights. There the inputs travel with their weights.
#define HOLDS_INPUTS (ENDS_IN_ORDER || LOADS_AHEAD)
static_assert(PAIRS % 32 == 0 && ROWS % PASS_ROWS == 0, "the lanes that shuffle finish whole passes");

KERNEL product(PARAMETERS, TARGETS) {
  // The padding spreads a wave's stores over the banks.
  __shared__ float shared[WAVES][PASS_ROWS][TILE + 4], scales[ROWS];
  FIND_WORK(work);
  u32 lane = threadIdx.x % WAVE, wave = threadIdx.x / WAVE;
  const Chunk* tile = (const Chunk*)(weights + ((u64)work.expert * OUTPUTS + blockIdx.x * TILE) * COLUMNS);

  Chunk held[DEPTH][WEIGHT_TILES][WEIGHT_CHUNKS];
  auto slice_of = [&](int turn, int d) { return (turn * WAVES + wave) * DEPTH + d; };
  auto exists = [&](u32 slice) { return SLICES % (WAVES * DEPTH) == 0 || slice < SLICES; };
  auto fetch = [&](int turn, int d) {
    u32 slice = slice_of(turn, d);
    UNROLL for (int w = 0; w < WEIGHT_TILES; w++)
    UNROLL for (int c = 0; c < WEIGHT_CHUNKS; c++) {
      const Chunk* from = tile + (16 * w + weight_row(lane, c)) % TILE * (COLUMNS / 8) + 4 * slice + chunk_of(lane, c);
      held[d][w][c] = exists(slice) ? load_streaming<true>(from) : Chunk{};
    }
  };
  Chunk inputs[DEPTH][INPUT_TILES][INPUT_CHUNKS] = {};
  u32 input_rows[INPUT_TILES];
  bool is_read[INPUT_TILES];
  UNROLL for (int t = 0; t < INPUT_TILES; t++) {
    u32 row = (t * UNIT_ROWS + input_row(lane)) % ROWS;
    input_rows[t] = work.input_row(row), is_read[t] = !LOADS_AHEAD || rows[row].length;
  }
  auto fetch_inputs = [&](int turn, int d, int t) {
    u32 slice = slice_of(turn, d);
    const Chunk* from = (const Chunk*)(input + input_rows[t] * COLUMNS) + 4 * slice;
    UNROLL for (int c = 0; c < INPUT_CHUNKS; c++) {
      if (is_read[t]) inputs[d][t][c] = exists(slice) ? from[chunk_of(lane, c)] : Chunk{};
    }
  };
  auto fetch_ahead = [&](int turn, int d, bool with_inputs) {
    fetch(turn, d);
    UNROLL for (int t = 0; with_inputs && t < INPUT_TILES; t++) fetch_inputs(turn, d, t);
  };
  Epilogue epilogue;
  auto prepare = [&](u32 first, u32 item) {
    u32 n = blockIdx.x * TILE + item % (TILE / 2) * 2;
    epilogue.prepare(work, first + item / (TILE / 2), n, bias, rows, TARGET_NAMES);
  };
  auto find_scales = [&] {
#if PARTS
    UNROLL for (u32 first = 0; first < ROWS; first += WAVES) {
      u32 index = (first + wave) % ROWS, from = work.input_row(index);
      float square = 0;
      UNROLL for (u32 i = 0; i < PARTS; i += WAVE) square += element_or_zero(squares + from * PARTS, i + lane, PARTS);
      square = lanes_sum(square);
      if (lane == 0 && first + wave < ROWS) scales[index] = norm_scale(square);
    }
#endif
  };

  if (ENDS_IN_ORDER) await_inputs();
  UNROLL for (int d = 0; d < DEPTH; d++) fetch_ahead(0, d, ENDS_IN_ORDER);
  if (LOADS_AHEAD && threadIdx.x < PAIRS) prepare(0, threadIdx.x);
  if (!ENDS_IN_ORDER) await_inputs();
  if (LOADS_AHEAD) {
    UNROLL for (int d = 0; d < DEPTH; d++)
    UNROLL for (int t = 0; t < INPUT_TILES; t++) fetch_inputs(0, d, t);
    if (threadIdx.x < PAIRS) epilogue.load(TARGET_NAMES);
    find_scales();
  }

  Sums sums[INPUT_TILES][WEIGHT_TILES] = {};
  auto take_turn = [&](int turn, bool has_next) {
    UNROLL for (int d = 0; d < DEPTH; d++) {
      UNROLL for (int t = 0; t < INPUT_TILES; t++) {
        if (!HOLDS_INPUTS) fetch_inputs(turn, d, t);
        UNROLL for (int w = 0; w < WEIGHT_TILES; w++) multiply(sums[t][w], held[d][w], inputs[d][t]);
      }
      if (has_next) fetch_ahead(turn + 1, d, HOLDS_INPUTS);
    }
  };
  // With the last turn outside the loop, AMD's compiler can count the loads that are in flight.
#pragma unroll 1
  for (int turn = 0; turn < TURNS - HOLDS_INPUTS; turn++) take_turn(turn, HOLDS_INPUTS || turn + 1 < TURNS);
  if (HOLDS_INPUTS) take_turn(TURNS - 1, false);
  finish_products(sums);
  if (!LOADS_AHEAD) find_scales();

  UNROLL for (int first = 0; first < ROWS; first += PASS_ROWS) {
    if (first) __syncthreads();
    UNROLL for (int t = first / UNIT_ROWS; t < CEIL_DIV(first + PASS_ROWS, UNIT_ROWS); t++)
    UNROLL for (int w = 0; w < WEIGHT_TILES; w++)
    UNROLL for (int i = 0; i < SUMS; i++) {
      u32 row = t * UNIT_ROWS + sum_input_row(lane, i) - first;
      u32 output = 16 * w + sum_weight_row(lane, i);
      if (row < PASS_ROWS && (TILE % 16 == 0 || output < TILE)) shared[wave][row][output] = sums[t][w][i];
    }
    __syncthreads();
    for (u32 item = threadIdx.x; item < PAIRS; item += THREADS) {
      u32 row = item / (TILE / 2), pair = item % (TILE / 2) * 2;
      if (!LOADS_AHEAD || first || (PAIRS > THREADS && item >= THREADS)) prepare(first, item), epilogue.load(TARGET_NAMES);
      Pair total = {};
      UNROLL for (int from = 0; from < WAVES; from++) {
        total = {total.a + shared[from][row][pair], total.b + shared[from][row][pair + 1]};
      }
      epilogue.store(total, PARTS ? scales[first + row] : 1, first + row < work.count, TARGET_NAMES);
    }
  }
}
