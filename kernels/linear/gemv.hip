// A product without matrix units: for one row, and for any number where gemm.hip cannot serve.
// Grid: OUTPUTS / TILE. Reads each weight once, before the wait, and keeps it in registers.
//
// A team of LANES threads shares DEPTH weight rows. A thread holds LOADS groups of eight columns of
// each. Only a matrix too wide for that takes more than one slab.
#include "linear/epilogue.hip"

#define TEAM_WAVES (LANES / WAVE)
#define GROUPS (COLUMNS / 8)
#define OWN_GROUPS (OWN_COLUMNS / 8)
#define SLABS CEIL_DIV(GROUPS, LANES * LOADS)
static_assert(TILE == THREADS / LANES * DEPTH && TILE / 2 <= WAVE, "one wave finishes a tile");

KERNEL product(PARAMETERS, TARGETS) {
  __shared__ float sums[TEAM_WAVES][TILE], wave_squares[THREADS / WAVE];
  FIND_WORK(work);
  u32 lane = threadIdx.x % LANES, first = threadIdx.x / LANES * DEPTH;
  u64 first_row = (u64)work.expert * OUTPUTS + blockIdx.x * TILE + first;
  const Chunk* mine = (const Chunk*)(weights + first_row * OWN_COLUMNS);
  auto offset_of = [&](u32 group) {
#if JOINS
    return (u64)work.routes[group / OWN_GROUPS].expert * (OUTPUTS * OWN_GROUPS) + group % OWN_GROUPS;
#else
    return group;
#endif
  };

  Chunk held[LOADS][DEPTH][Weight::CHUNKS];
  auto group_of = [&](int slab, int load) { return (slab * LOADS + load) * LANES + lane; };
  auto exists = [&](u32 group) { return GROUPS % (LANES * LOADS) == 0 || group < GROUPS; };
  auto fetch = [&](int slab) {
    UNROLL for (int d = 0; d < DEPTH; d++)
    UNROLL for (int load = 0; load < LOADS; load++)
    UNROLL for (int c = 0; c < Weight::CHUNKS; c++) {
      u32 group = group_of(slab, load);
      held[load][d][c] =
          exists(group) ? load_streaming(mine + (d * OWN_GROUPS + offset_of(group)) * Weight::CHUNKS + c) : Chunk{};
    }
  };
  fetch(0);
  bool finishes = threadIdx.x < WAVE;
  u32 pair = threadIdx.x % (TILE / 2) * 2;
  Epilogue epilogue;
  if (finishes) epilogue.prepare(work, 0, blockIdx.x * TILE + pair, bias, rows, TARGET_NAMES);
  await_inputs();

  for (u32 index = 0; index < ROWS && (index == 0 || (IS_SORTED ? index < work.count : rows[index].length)); index++) {
    u32 row = work.input_row(index);
    if (index) __syncthreads();
    if (finishes && index) epilogue.prepare(work, index, blockIdx.x * TILE + pair, bias, rows, TARGET_NAMES);
    if (finishes) epilogue.load(TARGET_NAMES);
    float square = 0;
#if PARTS
    UNROLL for (u32 i = 0; i < PARTS; i += THREADS) {
      square += element_or_zero(squares + row * PARTS, i + threadIdx.x, PARTS);
    }
#endif

    float sum[DEPTH] = {};
#pragma unroll 1
    for (int slab = 0; slab < SLABS; slab++) {
      if (SLABS > 1 && (slab || index)) fetch(slab);
      Chunk x[LOADS][Input::CHUNKS];
      UNROLL for (int load = 0; load < LOADS; load++)
      UNROLL for (int c = 0; c < Input::CHUNKS; c++) {
        u32 group = group_of(slab, load);
        // Where loads end in order, none is skipped. The weights that meet a repeated group are zeros.
        if (ENDS_IN_ORDER && !exists(group)) group = GROUPS - 1;
        x[load][c] = exists(group) ? ((const Chunk*)(input + row * COLUMNS))[group * Input::CHUNKS + c] : Chunk{};
      }
      issue_loads();
      UNROLL for (int load = 0; load < LOADS; load++)
      UNROLL for (int i = 0; i < 8; i++)
      UNROLL for (int d = 0; d < DEPTH; d++) sum[d] += Weight::at(held[load][d], i) * Input::at(x[load], i);
    }

    UNROLL for (int d = 0; d < DEPTH; d++) sum[d] = lanes_sum(sum[d]);
    if (PARTS) square = lanes_sum(square);
    if (threadIdx.x % WAVE == 0) {
      UNROLL for (int d = 0; d < DEPTH; d++) sums[lane / WAVE][first + d] = sum[d];
      if (PARTS) wave_squares[threadIdx.x / WAVE] = square;
    }
    __syncthreads();
    if (finishes) {
      Pair total = {};
      UNROLL for (int wave = 0; wave < TEAM_WAVES; wave++) {
        total = {total.a + sums[wave][pair], total.b + sums[wave][pair + 1]};
      }
      UNROLL for (int wave = 1; PARTS && wave < THREADS / WAVE; wave++) square += wave_squares[wave];
      epilogue.store(total, PARTS ? norm_scale(square) : 1, threadIdx.x < TILE / 2, TARGET_NAMES);
    }
  }
}
