// The delta rule a row at a time, for a block that keeps a head's state in registers. A team of LANES
// threads holds LINES lines of the state, each of which makes one output.
//
// A row's `channels` are the head's query, key and value after the convolution.
#pragma once
#include "delta/heads.hip"

#define LANES 8
#define TEAMS (THREADS / LANES)
#define LINES CEIL_DIV(VALUE_SIZE, TEAMS)
#define QUADS (KEY_SIZE / 4 / LANES)
static_assert(HEAD_CHANNELS + VALUE_SIZE <= THREADS, "a thread takes each channel, and each gate");

// If there are more teams than lines, those left over repeat some, and store nothing.
INLINE u32 line_of(int l) { return (l * TEAMS + threadIdx.x / LANES) % VALUE_SIZE; }
INLINE bool has_lines() { return TEAMS <= VALUE_SIZE || threadIdx.x < VALUE_SIZE * LANES; }
INLINE bool leads_team() { return threadIdx.x % LANES == 0 && has_lines(); }

// This thread's quad number `q` of a query, a key or a line.
INLINE u32 quad_of(int q) { return q * LANES + threadIdx.x % LANES; }

// What all lines need of a row. The key and the query are not of unit length, so their products are scaled.
struct __attribute__((aligned(16))) Factors { float decay, beta, key_scale, query_scale, overlap; };

INLINE Factors factors_of(const Quad* channels, float decay, float beta) {
  float key_square = 0, query_square = 0, overlap = 0;
  UNROLL for (int q = 0; q < QUADS; q++) {
    Quad key = channels[KEY_SIZE / 4 + quad_of(q)], query = channels[quad_of(q)];
    key_square += key.dot(key), query_square += query.dot(query), overlap += key.dot(query);
  }
  return {decay, beta, unit_scale(lanes_sum<1, LANES>(key_square)),
          unit_scale(lanes_sum<1, LANES>(query_square)) * QUERY_SCALE, lanes_sum<1, LANES>(overlap)};
}

struct Lines {
  Quad held[LINES][QUADS];

  INLINE void load(const float* state) {
    UNROLL for (int l = 0; l < LINES; l++)
    UNROLL for (int q = 0; q < QUADS; q++) held[l][q] = ((const Quad*)(state + line_of(l) * KEY_SIZE))[quad_of(q)];
  }

  INLINE void store(float* state) {
    UNROLL for (int l = 0; l < LINES && has_lines(); l++)
    UNROLL for (int q = 0; q < QUADS; q++) ((Quad*)(state + line_of(l) * KEY_SIZE))[quad_of(q)] = held[l][q];
  }

  // Finds how much of a row's key is `written` to each line, and the `outputs` that the lines then give.
  INLINE void read(const Quad* channels, const Factors& row, float (&written)[LINES], float* outputs) {
    float recalled[LINES] = {}, answered[LINES] = {};
    UNROLL for (int q = 0; q < QUADS; q++) {
      Quad key = channels[KEY_SIZE / 4 + quad_of(q)], query = channels[quad_of(q)];
      UNROLL for (int l = 0; l < LINES; l++) recalled[l] += held[l][q].dot(key), answered[l] += held[l][q].dot(query);
    }
    float results[LINES];
    UNROLL for (int l = 0; l < LINES; l++) {
      float value = ((const float*)channels)[2 * KEY_SIZE + line_of(l)];
      written[l] = (value - lanes_sum<1, LANES>(recalled[l]) * row.decay * row.key_scale) * row.beta * row.key_scale;
      results[l] = (lanes_sum<1, LANES>(answered[l]) * row.decay + written[l] * row.overlap) * row.query_scale;
    }
    UNROLL for (int l = 0; l < LINES && leads_team(); l++) outputs[line_of(l)] = results[l];
  }

  // The fmaf makes every kernel round alike.
  INLINE void write(const Quad* channels, float decay, const float (&written)[LINES]) {
    UNROLL for (int q = 0; q < QUADS; q++) {
      Quad key = channels[KEY_SIZE / 4 + quad_of(q)];
      UNROLL for (int l = 0; l < LINES; l++) {
        auto updated = [&](float old, float k) { return fmaf(k, written[l], old * decay); };
        Quad& to = held[l][q];
        to = {updated(to.a, key.a), updated(to.b, key.b), updated(to.c, key.c), updated(to.d, key.d)};
      }
    }
  }
};

// A channel's history, as the last three of the convolution's four inputs.
INLINE Quad load_history(const float* state, u32 channel) {
  state += HISTORY_AT + channel;
  return {0, state[0], state[HEAD_CHANNELS], state[2 * HEAD_CHANNELS]};
}

INLINE void store_history(float* state, Quad window) {
  state += HISTORY_AT + threadIdx.x;
  if (threadIdx.x < HEAD_CHANNELS) state[0] = window.b, state[HEAD_CHANNELS] = window.c, state[2 * HEAD_CHANNELS] = window.d;
}

// What normalises a row's `outputs`. It takes 32 threads.
INLINE float scale_of(const float* outputs) {
  float square = 0;
  outputs += threadIdx.x % 32;
  UNROLL for (int i = 0; i < VALUE_SIZE; i += 32) square += outputs[i] * outputs[i];
  return output_scale(lanes_sum<1, 32>(square));
}
