// A product of 1 to 32 rows of f16 with a quantised matrix. Grid: OUTPUTS / TILE. Reads each weight once.
//
// A block has TEAMS teams of waves, and a team has STRIPS strips of one layout. Its waves split the
// columns, each taking DEPTH spans at a turn. Their sums meet in shared memory.
//
// With LOADS_AHEAD there are registers to spare, and what the end needs is loaded at the start.
#include "common/packed.hip"
#include "linear/epilogue.hip"
#ifdef UNIT
#include "units/direct.hip"
#else
#include "units/dot.hip"
#endif

#define WAVES (THREADS / WAVE)
#define TEAM_WAVES (WAVES / TEAMS)
#define TEAM_OUTPUTS (16 * STRIPS)
#define SPANS (COLUMNS / SPAN)
#define OWN_SPANS (OWN_COLUMNS / SPAN)
#define INPUT_TILES CEIL_DIV(ROWS, UNIT_ROWS)
#define CHAINS (ROWS == 1 && !IS_LONG ? 4 : 1)
#define PAIRS (ROWS * TILE / 2)
// The waves that add up one row's squares.
#define ROW_WAVES CEIL_DIV(WAVES, ROWS)
static_assert(TILE == TEAMS * TEAM_OUTPUTS && TILE / 2 <= WAVE, "a wave finishes a row's tile");
static_assert(TEAMS == 2 || !APART, "gate and up have a team each if their layouts differ");
static_assert(TEAM_WAVES % 2 == 0, "a wave moves by an even number of spans");

// One row is copied to shared memory, if it fits, so that its latency is paid once.
#define STAGES_INPUT (ROWS == 1 && COLUMNS <= 20480)

// Whether the next span's inputs are in flight, but for those of pad rows.
#define HOLDS_INPUTS (LOADS_AHEAD && ROWS > 1)

// Where loads end in order, an input that is loaded when it is needed would wait for the next turn's weights.
// On CDNA, which has the registers for it and too few waves to do without, the inputs travel with their weights.
#define PAIRS_INPUTS (ENDS_IN_ORDER && ROWS > 1 && DEPTH > 1 && UNIT == MFMA)

// Whether the next turn's weights are in flight, and the first are loaded before the wait.
#if !ENDS_IN_ORDER || STAGES_INPUT || PAIRS_INPUTS
#define FETCHES_AHEAD true
#else
#define FETCHES_AHEAD false
#endif

// Whether no branch may skip a load, so that the compiler can count those in flight. In place of a span past
// the end, a wave then loads the last one.
#define COUNTS_LOADS (ENDS_IN_ORDER && FETCHES_AHEAD)

// A wave's share of its team's work. `wait()` gives the inputs, and fills `grid`.
template <class Layout, class Wait>
INLINE void multiply_strips(Sums (&sums)[INPUT_TILES][STRIPS], const Work& work, const void* weights, u32 strip,
                            const u32* grid, const Row* rows, Wait wait) {
  // A span of f16 fills the registers that several quantised ones do.
  constexpr int OWN_DEPTH = LAYOUTS > 1 && Layout::CODE_BYTES > 16 * SPAN ? 1 : DEPTH;
  constexpr int TURNS = CEIL_DIV(SPANS, TEAM_WAVES * OWN_DEPTH);
  u32 lane = threadIdx.x % WAVE, member = threadIdx.x / WAVE % TEAM_WAVES;
  auto place_in = [&](u32 expert, u32 span) {
    const char* strips = strip_address(packed_matrix(weights, expert, OUTPUTS, OWN_SPANS), strip, OWN_SPANS);
    return Layout::moved(Layout::start(strips, OWN_SPANS), span, weight_row(lane, 0), chunk_of(lane, 0));
  };
  Place place = place_in(work.expert, member);
  Item held[OWN_DEPTH][STRIPS][WEIGHT_CHUNKS];
  auto exists = [&](int turn, int d) {
    return SPANS % (TEAM_WAVES * OWN_DEPTH) == 0 || (turn * OWN_DEPTH + d) * TEAM_WAVES + member < SPANS;
  };
  constexpr bool REPEATS_LAST = COUNTS_LOADS && SPANS % (TEAM_WAVES * OWN_DEPTH) != 0;
  auto span_of = [&](int turn, int d) {
    u32 span = (turn * OWN_DEPTH + d) * TEAM_WAVES + member;
    return REPEATS_LAST ? min(span, SPANS - 1u) : span;
  };
  // `place` is at the start of this turn.
  auto fetch = [&](int turn, int d) {
#if JOINS
    u32 span = span_of(turn, d);
    Place from = place_in(work.routes[span / OWN_SPANS].expert, span % OWN_SPANS);
#elif COUNTS_LOADS
    Place from = REPEATS_LAST ? place_in(work.expert, span_of(turn, d)) : Layout::moved(place, d * TEAM_WAVES, 0, 0);
#else
    Place from = Layout::moved(place, d * TEAM_WAVES, 0, 0);
#endif
    UNROLL for (int s = 0; s < STRIPS; s++)
    UNROLL for (int c = 0; c < WEIGHT_CHUNKS; c++) {
      Place at = Layout::moved(from, 0, weight_row(0, c), chunk_of(0, c));
      Layout::template fetch<true>(held[d][s][c], at, s * Layout::strip_bytes(OWN_SPANS));
    }
  };
#if !PAIRS_INPUTS
  UNROLL for (int d = 0; FETCHES_AHEAD && d < OWN_DEPTH; d++) {
    if (COUNTS_LOADS || exists(0, d)) fetch(0, d);
  }
#endif

  u32 first_row = work.input_row(input_row(lane) % ROWS);
  int further[INPUT_TILES] = {};
  UNROLL for (int t = 1; t < INPUT_TILES; t++) {
    further[t] = IS_SORTED ? work.input_row(t * UNIT_ROWS + input_row(lane)) - first_row : t * UNIT_ROWS;
  }
  bool is_read[INPUT_TILES];
  UNROLL for (int t = 0; HOLDS_INPUTS && t < INPUT_TILES; t++) {
    is_read[t] = rows[t * UNIT_ROWS + input_row(lane)].length;
  }
  const Chunk* input = wait() + (first_row * (COLUMNS / 8) + member * (SPAN / 8) + chunk_of(lane, 0));
  Chunk inputs[4][INPUT_TILES][INPUT_CHUNKS] = {};
  // `input` is at the start of this turn, and `d` may reach into the next.
  auto fetch_inputs = [&](int turn, int d, int group, int t) {
    if (HOLDS_INPUTS && !(is_read[t] && (turn * OWN_DEPTH + d) * TEAM_WAVES + member < SPANS)) return;
    const Chunk* from = input + (further[t] * (COLUMNS / 8) + d * TEAM_WAVES * (SPAN / 8) + 4 * group);
    UNROLL for (int c = 0; c < INPUT_CHUNKS; c++) inputs[group][t][c] = from[c];
  };
  UNROLL for (int group = 0; HOLDS_INPUTS && group < 4; group++)
  UNROLL for (int t = 0; t < INPUT_TILES; t++) fetch_inputs(0, 0, group, t);
#if PAIRS_INPUTS
  static_assert(INPUT_TILES * INPUT_CHUNKS == 1, "a lane has one chunk of each group");
  Chunk paired[OWN_DEPTH][4];
  const Chunk* first_span = input - member * (SPAN / 8);
  auto fetch_pair = [&](int turn, int d) {
    fetch(turn, d);
    const Chunk* from = first_span + span_of(turn, d) * (SPAN / 8);
    UNROLL for (int group = 0; group < 4; group++) paired[d][group] = from[4 * group];
  };
  UNROLL for (int d = 0; d < OWN_DEPTH; d++) fetch_pair(0, d), issue_loads();
#endif
  // Each product waits for the last one with the same sums, so a single row has several chains. A long
  // matrix hides that wait behind other waves, and needs the registers for them.
  Sums chains[CHAINS][INPUT_TILES][STRIPS] = {};
  constexpr bool DEFERS_STEP = ROWS == 1 && Layout::DEFERS_STEP;
  auto consume = [&](int turn, int d) {
    Sums unscaled[STRIPS] = {};
    UNROLL for (int group = 0; group < 4; group++) {
      Chunk w[STRIPS][WEIGHT_CHUNKS];
      UNROLL for (int s = 0; s < STRIPS; s++)
      UNROLL for (int c = 0; c < WEIGHT_CHUNKS; c++) {
        w[s][c] = DEFERS_STEP ? Layout::unpack_without_step(held[d][s][c], grid, chunk_of(lane, c), group)
                              : Layout::unpack(held[d][s][c], grid, chunk_of(lane, c), group);
      }
      UNROLL for (int t = 0; t < INPUT_TILES; t++) {
#if PAIRS_INPUTS
        inputs[group][t][0] = paired[d][group];
#else
        if (!HOLDS_INPUTS) fetch_inputs(turn, d, group, t);
#endif
        UNROLL for (int s = 0; s < STRIPS; s++) {
          multiply(DEFERS_STEP ? unscaled[s] : chains[group % CHAINS][t][s], w[s], inputs[group][t]);
        }
        if (HOLDS_INPUTS) fetch_inputs(turn, d + 1, group, t);
      }
#ifndef UNIT
      // Left alone, AMD's compiler loads the inputs of every group first, and spills.
      if (ROWS > 1) finish_products(chains);
#endif
    }
    // With one row, a lane has the sums of the same weight rows whose items it holds.
    UNROLL for (int s = 0; DEFERS_STEP && s < STRIPS; s++)
    UNROLL for (int i = 0; i < SUMS; i++) {
      float step = Layout::step(held[d][s][i * WEIGHT_CHUNKS / SUMS]);
      chains[0][0][s][i] = fmaf(unscaled[s][i], step, chains[0][0][s][i]);
    }
  };
#if COUNTS_LOADS
#pragma unroll 1
  for (int turn = 0; turn < TURNS - 1; turn++, input += OWN_DEPTH * TEAM_WAVES * (SPAN / 8)) {
    place = Layout::moved(place, OWN_DEPTH * TEAM_WAVES, 0, 0);
    UNROLL for (int d = 0; d < OWN_DEPTH; d++) {
      consume(turn, d);
#if PAIRS_INPUTS
      fetch_pair(turn + 1, d);
#else
      fetch(turn + 1, d);
#endif
      issue_loads();
    }
  }
  UNROLL for (int d = 0; d < OWN_DEPTH; d++) {
    if (exists(TURNS - 1, d)) consume(TURNS - 1, d);
    issue_loads();
  }
#else
#pragma unroll 1
  for (int turn = 0; turn < TURNS; turn++, input += OWN_DEPTH * TEAM_WAVES * (SPAN / 8)) {
    UNROLL for (int d = 0; !FETCHES_AHEAD && d < OWN_DEPTH; d++) {
      if (exists(turn, d)) fetch(turn, d);
    }
    place = Layout::moved(place, OWN_DEPTH * TEAM_WAVES, 0, 0);
    UNROLL for (int d = 0; d < OWN_DEPTH; d++) {
      if (exists(turn, d)) consume(turn, d);
      if (FETCHES_AHEAD && turn + 1 < TURNS && exists(turn + 1, d)) fetch(turn + 1, d);
    }
  }
#endif
  finish_products(chains);
  UNROLL for (int chain = 0; chain < CHAINS; chain++)
  UNROLL for (int t = 0; t < INPUT_TILES; t++)
  UNROLL for (int s = 0; s < STRIPS; s++)
  UNROLL for (int i = 0; i < SUMS; i++) {
    sums[t][s][i] = chain ? sums[t][s][i] + chains[chain][t][s][i] : chains[0][t][s][i];
  }
}

KERNEL product(PARAMETERS, TARGETS) {
  // The padding spreads a wave's stores over the banks.
  __shared__ float shared[TEAM_WAVES][ROWS][TILE + 4], row_squares[ROWS][ROW_WAVES];
#if STAGES_INPUT
  // On AMD, room for every thread's last chunk could take the place of a second block.
  __shared__ Chunk staged[ENDS_IN_ORDER ? COLUMNS / 8 : CEIL_DIV(COLUMNS / 8, THREADS) * THREADS];
#endif
  constexpr bool STAGES_GRID = STAGES_INPUT || ENDS_IN_ORDER;
  __shared__ u32 staged_grid[POINTS];
  const u32* grid = STAGES_GRID ? staged_grid : GRID;
  FIND_WORK(work);
  u32 lane = threadIdx.x % WAVE, wave = threadIdx.x / WAVE, team = TEAMS > 1 ? wave / TEAM_WAVES : 0;
  u32 member = wave % TEAM_WAVES;
  // The tile's output for a row of the team's strips.
  auto output_of = [&](u32 row) { return APART ? 2 * row + team : team * TEAM_OUTPUTS + row; };

  Epilogue epilogue;
  auto prepare = [&](u32 item) {
    u32 n = blockIdx.x * TILE + item % (TILE / 2) * 2;
    epilogue.prepare(work, item % PAIRS / (TILE / 2), n, bias, rows, TARGET_NAMES);
  };
  float square[CEIL_DIV(ROWS, WAVES)] = {};
  auto load_squares = [&] {
#if PARTS
    UNROLL for (u32 first = 0; first < ROWS; first += WAVES)
    UNROLL for (u32 i = 0; i < PARTS; i += ROW_WAVES * WAVE) {
      const float* parts = squares + work.input_row((first + wave / ROW_WAVES) % ROWS) * PARTS;
      square[first / WAVES] += element_or_zero(parts, i + threadIdx.x % (ROW_WAVES * WAVE), PARTS);
    }
#endif
  };

  Sums sums[INPUT_TILES][STRIPS] = {};
  bool starts_early = LOADS_AHEAD && wave < CEIL_DIV(PAIRS, WAVE);
  auto wait = [&]() -> const Chunk* {
#if STAGES_INPUT
    auto own_chunk = [&](u32 first) { return min(first + threadIdx.x, COLUMNS / 8u - 1); };
    // Where loads end in order, the row is on its way before anything waits for the weights. As an array
    // of Chunk, the compiler would keep it in scratch memory.
    u32 early[CEIL_DIV(COLUMNS / 8, THREADS)][4];
    UNROLL for (u32 first = 0; ENDS_IN_ORDER && first < COLUMNS / 8; first += THREADS) {
      load_bytes<16, false>(early[first / THREADS], (const Chunk*)input + own_chunk(first));
    }
#endif
    if (starts_early) prepare(ROWS == 1 ? lane : threadIdx.x);
    if (STAGES_INPUT) stage_grid(staged_grid);
    await_inputs();
    if (starts_early) epilogue.load(TARGET_NAMES);
    if (LOADS_AHEAD) load_squares();
#if STAGES_INPUT
    UNROLL for (u32 first = 0; first < COLUMNS / 8; first += THREADS) {
      const u32* words = early[first / THREADS];
      if (ENDS_IN_ORDER) staged[own_chunk(first)] = {words[0], words[1], words[2], words[3]};
      else staged[first + threadIdx.x] = ((const Chunk*)input)[own_chunk(first)];
    }
    __syncthreads();
    return staged;
#else
    return (const Chunk*)input;
#endif
  };
  if (STAGES_GRID && !STAGES_INPUT && POINTS > 1) stage_grid(staged_grid), __syncthreads();
  u32 strip = stored_row(blockIdx.x * TILE + output_of(0)) / 16;
  IN_LAYOUT_OF(strip, multiply_strips, sums, work, weights, strip, grid, rows, wait);

  if (!LOADS_AHEAD) load_squares();
  UNROLL for (int t = 0; t < INPUT_TILES; t++)
  UNROLL for (int s = 0; s < STRIPS; s++)
  UNROLL for (int i = 0; i < SUMS; i++) {
    u32 row = t * UNIT_ROWS + sum_input_row(lane, i);
    float sum = lanes_sum<1, SUM_LANES>(sums[t][s][i]);
    if (row < ROWS && lane % SUM_LANES == 0) shared[member][row][output_of(16 * s + sum_weight_row(lane, i))] = sum;
  }
  UNROLL for (u32 first = 0; PARTS && first < ROWS; first += WAVES) {
    float sum = lanes_sum(square[first / WAVES]);
    if (lane == 0 && first + wave / ROW_WAVES < ROWS) row_squares[first + wave / ROW_WAVES][wave % ROW_WAVES] = sum;
  }
  __syncthreads();

  for (u32 item = threadIdx.x; item < CEIL_DIV(PAIRS, WAVE) * WAVE; item += THREADS) {
    if (!LOADS_AHEAD || (PAIRS > THREADS && item >= THREADS)) prepare(item), epilogue.load(TARGET_NAMES);
    u32 row = item % PAIRS / (TILE / 2), pair = item % (TILE / 2) * 2;
    Pair total = {};
    UNROLL for (int from = 0; from < TEAM_WAVES; from++) {
      total = {total.a + shared[from][row][pair], total.b + shared[from][row][pair + 1]};
    }
    float sum_of_squares = 0;
    UNROLL for (int from = 0; PARTS && from < ROW_WAVES; from++) sum_of_squares += row_squares[row][from];
    epilogue.store(total, PARTS ? norm_scale(sum_of_squares) : 1, item < PAIRS && row < work.count, TARGET_NAMES);
  }
}
