// Streams operands from global into shared memory, a stage for each step of a kernel's main loop.
//
// A stage is a list of lines of 64 elements, which are eight chunks. The chunks of a line are
// permuted by its number, so that a column is spread over all banks. This is Hopper's 128-byte
// swizzle. A run of lines that holds 64 columns of a matrix is a panel.
#pragma once
#include "units/instructions.hip"

INLINE u32 swizzled(u32 line, u32 chunk) { return 8 * line + (chunk ^ line % 8); }

// Most of AMD's cards cannot read a chunk across lines, so lines that are read that way are stored *turned*: a
// group of eight lines makes 64 chunks, one for each column. This is the place of an element, in elements.
INLINE u32 turned(u32 line, u32 chunk, u32 element) {
  // On CDNA a group is the terms that a lane holds of two steps: four of 16 lines, and four of the next 16.
  u32 group = UNIT == MFMA ? line / 32 * 4 + line / 4 % 4 : line / 8;
  u32 member = UNIT == MFMA ? line / 16 % 2 * 4 + line % 4 : line % 8;
  // This spreads over all banks both a wave's reads, and its stores of one element of each chunk.
  u32 column = 8 * chunk + (element ^ chunk / 2 ^ chunk % 2 * 4);
  return 512 * group + 8 * column + member;
}

// Which line a thread's copy number `i` fills, and the first of the eight columns that it brings.
// The remainder tells the compiler the range, so that it can fold most of an address.
INLINE u32 copied_line(int i) { return i * (THREADS / 8) | threadIdx.x % THREADS / 8; }
INLINE u32 copied_column(int i) { return (threadIdx.x ^ copied_line(i)) % 8 * 8; }

struct Copy {
  const u16* from;
  bool exists;  // if not, zeros are stored
  bool early;   // whether it may be read before the wait
};

extern __shared__ __attribute__((aligned(1024))) Chunk stages[];

// `source(step)(i)` is the thread's Copy number `i` for a step. Call start(), and then acquire()
// and refill() for each step, with every thread.
//
// The lines from ACROSS_FROM up to ACROSS_TO will be read across, at `across(stage)`. If they are the last, they
// stay in place, and are read in no other way. Otherwise AMD needs room for a turned copy of them after the stage.
template <int LINES, class Source, int ACROSS_FROM = 0, int ACROSS_TO = 0> struct Pipeline {
  static constexpr int COPIES = 8 * LINES / THREADS;
  static_assert(8 * LINES % THREADS == 0, "every thread makes as many copies");
  Source source;
  u32 steps;

#if UNIT == MMA

  INLINE const Chunk* across(const Chunk* stage) { return stage + 8 * ACROSS_FROM; }

  // STAGES - 1 steps are in flight, by cp.async.
  INLINE void request(u32 step, bool early, bool late) {
    if (step >= steps) return;
    auto copies = source(step);
    u32 to = __cvta_generic_to_shared(stages + step % STAGES * 8 * LINES + threadIdx.x);
    UNROLL for (int i = 0; i < COPIES; i++) {
      Copy copy = copies(i);
      if (copy.early ? early : late) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     :: "r"(to + i * THREADS * 16), "l"(copy.from), "r"(copy.exists ? 16 : 0) : "memory");
      }
    }
  }

  INLINE void commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

  // Includes the kernel's hipgraph_wait().
  INLINE void start() {
#pragma unroll 1
    for (u32 step = 0; step < STAGES - 1; step++) request(step, true, false);
    hipgraph_wait();
#pragma unroll 1
    for (u32 step = 0; step < STAGES - 1; step++) request(step, false, true), commit();
  }

  INLINE const Chunk* acquire(u32 step) {
    asm volatile("cp.async.wait_group %0;" :: "n"(STAGES - 2) : "memory");
#if WGMMA
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    __syncthreads();
    return stages + step % STAGES * 8 * LINES;
  }

  // Reuses the stage of the step before, which every thread has left.
  INLINE void refill(u32 step) { request(step + STAGES - 1, true, true), commit(); }

#else

  // There is one stage, and the next step is in flight into registers. As an array of Chunk, the
  // compiler would keep it in scratch memory.
  typedef VECTOR(u32, 4) Words;
  Words held[COPIES];
  static constexpr int PLAIN_LINES = ACROSS_TO == LINES ? ACROSS_FROM : LINES;

  INLINE const Chunk* across(const Chunk* stage) { return stage + 8 * PLAIN_LINES; }

  INLINE void request(u32 step) {
    if (step >= steps) return;
    auto copies = source(step);
    UNROLL for (int i = 0; i < COPIES; i++) {
      Copy copy = copies(i);
      held[i] = copy.exists ? *(const Words*)copy.from : Words{};
    }
  }

  INLINE void start() {
    hipgraph_wait();
    request(0);
  }

  INLINE const Chunk* acquire(u32 step) {
    __syncthreads();
    // Hiding that it never changes keeps the places of turned elements from taking registers for the whole loop.
    u32 thread = threadIdx.x;
    if (ACROSS_TO) asm volatile("" : "+v"(thread));
    UNROLL for (int i = 0; i < COPIES; i++) {
      u32 place = i * THREADS + thread % THREADS, line = place / 8;
      if (line < PLAIN_LINES) ((Words*)stages)[place] = held[i];
      UNROLL for (int e = 0; e < 8 && line >= ACROSS_FROM && line < ACROSS_TO; e++) {
        ((u16*)across(stages))[turned(line - ACROSS_FROM, (place ^ line) % 8, e)] = held[i][e / 2] >> e % 2 * 16;
      }
    }
    // On RDNA a barrier waits for every load in flight, so the next ones start after it.
    __syncthreads();
    request(step + 1);
    return stages;
  }

  INLINE void refill(u32) {}

#endif
};
