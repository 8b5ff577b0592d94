// The matrix units as matmul.hip and flash.hip use them, on panels in shared memory.
//
// A product is made in tiles of 16 x 16 sums. Its left side is held in registers, and its right
// side is read from a panel. Of a tile, a lane holds SUMS sums, in adjacent pairs, from LANE_ROWS
// rows. Sum `i` is in the lane's row number row_of(i), and in the tile's column tile_column(i), which
// is column_step(i) past the lane's first. Addresses that differ by such constants share a register.
// Step `k` of a product covers 16 terms of each sum.
#pragma once
#include "common/numbers.hip"
#include "common/reduce.hip"
#include "units/pipeline.hip"

INLINE u32 lane_id() { return threadIdx.x % WAVE; }

#if UNIT == MMA

constexpr int SUMS = 8, LANE_ROWS = 2;
typedef float Sums[SUMS];
INLINE int row_of(int i) { return i / 2 % 2; }
INLINE u32 tile_row(int row) { return lane_id() / 4 + 8 * row; }
INLINE int column_step(int i) { return i % 2 + i / 4 * 8; }
INLINE u32 tile_column(int i) { return lane_id() % 4 * 2 + column_step(i); }
// These reduce over the lanes that share a row.
INLINE float row_max(float value) { return lanes_max<1, 4>(value); }
INLINE float row_sum(float value) { return lanes_sum<1, 4>(value); }

template <bool TRANSPOSED> INLINE Operand load_matrices(const Chunk* from) {
  Operand it;
#define LDMATRIX(how)                                                                    \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(it.words[0]), "=r"(it.words[1]), "=r"(it.words[2]), "=r"(it.words[3]) \
               : "r"((u32)__cvta_generic_to_shared(from)) : "memory")
  if (TRANSPOSED) LDMATRIX(".trans");
  else LDMATRIX("");
  return it;
}

// The left side, from the 16 lines at `lines`.
INLINE Operand load_left(const Chunk* lines, int k) {
  return load_matrices<false>(lines + swizzled(lane_id() % 16, 2 * k + lane_id() / 16));
}

template <bool TRANSPOSED> INLINE Operand load_right(const Chunk* panel, int tile, int k) {
  u32 lane = lane_id();
  if (TRANSPOSED) return load_matrices<true>(panel + 128 * k + swizzled(lane % 16, 2 * tile + lane / 16));
  return load_matrices<false>(panel + 128 * tile + swizzled(lane % 8 + lane / 16 * 8, 2 * k + lane / 8 % 2));
}

// A tile of sums, rounded to f16, as the left side of the next product.
INLINE Operand as_left(const Sums& sums) {
  Operand left;
  UNROLL for (int i = 0; i < 4; i++) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(left.words[i]) : "f"(sums[2 * i + 1]), "f"(sums[2 * i]));
  }
  return left;
}

INLINE void multiply_tile(Sums& sums, Operand left, Operand right) {
  multiply_16x8(sums, left, right.words);
  multiply_16x8(sums + 4, left, right.words + 2);
}

#else

constexpr int LANE_ROWS = 1;
INLINE int row_of(int) { return 0; }
INLINE u32 tile_row(int) { return lane_id() % 16; }
INLINE int column_step(int i) { return i; }
INLINE u32 tile_column(int i) { return lane_id() / 16 * SUMS + i; }
INLINE float row_max(float value) { return lanes_max<16>(value); }
INLINE float row_sum(float value) { return lanes_sum<16>(value); }

// The first of the terms that a lane holds of an operand's row. On RDNA 3 it holds all 16.
INLINE u32 first_term() { return UNIT == WMMA3 ? 0 : lane_id() / 16 * SUMS; }

INLINE Operand load_line(const Chunk* lines, u32 line, int k) {
  Operand it;
  UNROLL for (int i = 0; i < OPERAND_WORDS; i++) {
    u32 word = 8 * k + first_term() / 2;
    it.words[i] = lines[swizzled(line, word / 4 + i / 4)].words[word % 4 + i % 4];
  }
  return it;
}

INLINE Operand load_left(const Chunk* lines, int k) { return load_line(lines, lane_id() % 16, k); }

template <bool TRANSPOSED> INLINE Operand load_right(const Chunk* panel, int tile, int k) {
  // RDNA 3 deals columns to the halves of a wave by turns. This order gives each half eight in a row.
  u32 lane = lane_id() % 16, column = UNIT == WMMA3 ? lane % 2 * 8 + lane / 2 : lane;
  if (!TRANSPOSED) return load_line(panel + 128 * tile, column, k);
  const u16* terms = (const u16*)panel + turned(16 * k + first_term(), 2 * tile + column / 8, column % 8);
  typedef VECTOR(u32, UNIT == MFMA ? 2 : 4) Words;
  Operand it;
  UNROLL for (int i = 0; i < OPERAND_WORDS; i++) it.words[i] = (*(const Words*)(terms + i / 4 * 512))[i % 4];
  return it;
}

INLINE Operand as_left(const Sums& sums) {
  Operand left;
  UNROLL for (int i = 0; i < SUMS / 2; i++) {
    auto rounded = [](float x) -> u32 { return UNIT_TYPE == F16 ? round_to_f16(x) : Number<BF16>::narrow(x); };
    u32 mine = rounded(sums[2 * i]) | rounded(sums[2 * i + 1]) << 16;
#if UNIT == WMMA3
    u32 theirs = __float_as_uint(shuffle_xor(__uint_as_float(mine), 16));
    left.words[i] = lane_id() < 16 ? mine : theirs;
    left.words[i + 4] = lane_id() < 16 ? theirs : mine;
#else
    left.words[i] = mine;
#endif
  }
  return left;
}

INLINE void multiply_tile(Sums& sums, Operand left, Operand right) { multiply_16x16(sums, right, left); }

#if UNIT == MFMA
// CDNA reads shared memory fastest in whole chunks, which hold a lane's terms of steps `k` and `k + 1`.
INLINE Chunk load_chunk(const Chunk* lines, int k) { return lines[swizzled(lane_id() % 16, 2 * k + lane_id() / 16)]; }

// As multiply_panel() below, for both steps. Unless TRANSPOSED, a lane's eight terms are adjacent, on both sides.
template <bool TRANSPOSED, int DOWN, int ACROSS>
INLINE void multiply_twice(Sums (&sums)[DOWN][ACROSS], const Chunk (&left)[DOWN], const Chunk* panel, int k) {
  UNROLL for (int tile = 0; tile < ACROSS; tile++) {
    u32 across = turned(16 * k + first_term(), 2 * tile + lane_id() / 8 % 2, lane_id() % 8) / 8;
    Chunk right = TRANSPOSED ? panel[across] : load_chunk(panel + 128 * tile, k);
    UNROLL for (int d = 0; d < DOWN; d++) multiply_16x32(sums[d][tile], right, left[d]);
  }
}
#endif

#endif

// Left alone, the compiler loads far ahead, which on RDNA spills.
INLINE void keep_order() {
#if UNIT == WMMA3 || UNIT == WMMA4
  __builtin_amdgcn_sched_barrier(0);
#endif
}

// Keeps a left side in shared memory, in a chunk for each thread of the block, and brings it back. On
// RDNA 3 both halves of a wave hold all of it, so each keeps a half.
INLINE void keep_left(Chunk* chunks, Operand left) {
  Chunk chunk;
  UNROLL for (int i = 0; i < 4; i++) {
#if UNIT == WMMA3
    // Both are read first: of a choice between places, hiprtc 7.2 makes an array in scratch memory.
    u32 lower = left.words[i], upper = left.words[i + 4];
    chunk.words[i] = lane_id() < 16 ? lower : upper;
#else
    chunk.words[i] = left.words[i % OPERAND_WORDS];
#endif
  }
  chunks[threadIdx.x] = chunk;
}

INLINE Operand kept_left(const Chunk* chunks) {
  Operand left;
  UNROLL for (int first = 0; first < OPERAND_WORDS; first += 4) {
    Chunk chunk = chunks[UNIT == WMMA3 ? threadIdx.x & ~16 | 4 * first : threadIdx.x];
    UNROLL for (int i = 0; i < 4 && i < OPERAND_WORDS; i++) left.words[first + i] = chunk.words[i];
  }
  return left;
}

// multiply_panel() adds step `k` of `left` times a panel to `sums`. The panel has a line for each
// column of the sums or, if TRANSPOSED, for each term, which its Pipeline must know of. Calls go
// between open_products() and close_products(), and the sums may be used after await_products(). With
// WGMMA, `left` must have been written in the same turn of any loop; flash.hip says why.
#if WGMMA

// On Hopper, four waves make a product together, in the background.
constexpr int GROUP_WAVES = 4;

#define EACH_SUM(s) "+f"(s[0]), "+f"(s[1]), "+f"(s[2]), "+f"(s[3]), "+f"(s[4]), "+f"(s[5]), "+f"(s[6]), "+f"(s[7])

// Keeps the compiler from moving a use of the sums across this point.
template <class Array> INLINE void pin(Array& sums) {
  UNROLL for (int i = 0; i < sizeof(sums) / sizeof(Sums); i++) {
    asm volatile("" : EACH_SUM(((Sums*)sums)[i]) :: "memory");
  }
}

template <class Array> INLINE void open_products(Array& sums) {
  pin(sums);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

INLINE void close_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <class Array> INLINE void await_products(Array& sums) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin(sums);
}

template <bool TRANSPOSED, int DOWN>
INLINE void multiply_panel(Sums (&sums)[DOWN][4], const Operand* left, const Chunk* panel, int k) {
  // The descriptor counts in chunks: groups of eight lines are 64 apart, with the 128-byte swizzle.
  u32 start = ((u32)__cvta_generic_to_shared(panel) & 0x3ffff) / 16 + k * (TRANSPOSED ? 128 : 2);
  u64 descriptor = (u64)(1u << 30 | 64) << 32 | (start + (64 << 16));
  UNROLL for (int d = 0; d < DOWN; d++) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16" PTX_TYPES
                 " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21,"
                 " %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, {%32, %33, %34, %35}, %36, 1, 1, 1, %37;"
                 : EACH_SUM(sums[d][0]), EACH_SUM(sums[d][1]), EACH_SUM(sums[d][2]), EACH_SUM(sums[d][3])
                 : "r"(left[d].words[0]), "r"(left[d].words[1]), "r"(left[d].words[2]), "r"(left[d].words[3]),
                   "l"(descriptor), "n"((int)TRANSPOSED));
  }
}

#else

constexpr int GROUP_WAVES = 1;
template <class Array> INLINE void open_products(Array&) {}
INLINE void close_products() {}
template <class Array> INLINE void await_products(Array& sums) { finish_products(sums); }

template <bool TRANSPOSED, int DOWN, int ACROSS>
INLINE void multiply_panel(Sums (&sums)[DOWN][ACROSS], const Operand* left, const Chunk* panel, int k) {
  UNROLL for (int tile = 0; tile < ACROSS; tile++) {
    Operand right = load_right<TRANSPOSED>(panel, tile, k);
    UNROLL for (int d = 0; d < DOWN; d++) multiply_tile(sums[d][tile], left[d], right);
    if (TRANSPOSED) keep_order();
  }
}

#endif
