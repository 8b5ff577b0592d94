// The delta rule on matrix units, a chunk at a time (Yang and others, 2024). A chunk is the rows of a
// sequence that lie in one page, so a snapshot is always at the end of one.
//
// Take a chunk's queries Q, keys K and values V, and the state S before it. Let d[i] be the product of
// the decays up to row i, and D[i][j] = d[i] / d[j] on and below the diagonal. Then:
//
//   T = D x inverse(1 + beta K K' below the diagonal) x beta      by solve.hip, for all chunks at once
//   P = D x Q K'
//   U = T (V - d K S)                                             by scan.hip, chunk after chunk
//   O = d Q S + P U
//   S = d[last] S + K' (D[last] U)
//
// finish.hip then normalises and gates O. `mixed` has each row's Q, K and V, and O takes V's place.
#pragma once
#include "delta/heads.hip"
#include "units/tiles.hip"

typedef Number<UNIT_TYPE> Half;

// One head's row of T and of P, of d and D[last], and the snapshot that the row asks for.
struct __attribute__((aligned(16))) Solved {
  u16 t[PAGE], p[PAGE];
  Pair decays;
  u32 snapshot;
};
static_assert(sizeof(Solved) == SOLVED_BYTES && PAGE == 32, "T and P make one panel");

constexpr int PANEL = 8 * PAGE;  // in Chunks
constexpr int KEY_PANELS = CEIL_DIV(KEY_SIZE, 64), KEY_STEPS = KEY_SIZE / 16;
