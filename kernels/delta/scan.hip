// Carries a head's state through a sequence's chunks. See chunks.hip.
// Grid: (VALUE_HEADS x panels of values, sequences). A wave keeps 16 lines of the state as sums, in f32.
// Waves past the end of the panel only copy.
//
// Every product is made transposed, so that the state and each result are the left side of the next.
#include "delta/chunks.hip"

// The panels of a stage. Rows past a chunk's last are zeros.
enum { KEYS = 0, QUERIES = KEY_PANELS, VALUES = 2 * KEY_PANELS, T_AND_P, DECAYS, PANELS };
constexpr int VALUE_PANELS = CEIL_DIV(VALUE_SIZE, 64);

KERNEL delta(PARAMETERS) {
  hipgraph_release();
  Tile run = runs[blockIdx.y];
  if (!run.count) {
    hipgraph_wait();
    return;
  }
  u32 head = blockIdx.x / VALUE_PANELS, first_value = blockIdx.x % VALUE_PANELS * 64;
  u32 key_head = key_head_of(first_head + head), slot = requests[run.first].slot;
  u32 offset = (rows[run.first].length - 1) % PAGE, steps = CEIL_DIV(offset + run.count, PAGE);
  auto chunk_at = [=](u32 step) -> Tile {
    u32 begin = max(step * PAGE, offset), end = min((step + 1) * PAGE, offset + run.count);
    return {run.first + begin - offset, end - begin};
  };
  u32 values_at = column_of(head, key_head, 2 * KEY_SIZE + first_value);
  auto source = [=](u32 step) {
    Tile chunk = chunk_at(step);
    return [=](int i) -> Copy {
      u32 panel = i * (THREADS / 8) / PAGE, line = copied_line(i) % PAGE, column = copied_column(i);
      u64 row = chunk.first + min(line, chunk.count - 1);
      bool exists = line < chunk.count;
      if (panel >= T_AND_P) {
        const u16* from = (const u16*)((const Solved*)solved + row * VALUE_HEADS + head);
        return {from + (panel == DECAYS ? 64 : column), exists && (panel == T_AND_P || !column), false};
      }
      u32 keys_at = (panel < QUERIES) * KEY_CHANNELS + key_head * KEY_SIZE + panel % KEY_PANELS * 64;
      u32 first = panel == VALUES ? values_at : keys_at, size = panel == VALUES ? VALUE_SIZE : KEY_SIZE;
      return {mixed + row * CHANNELS + first + column % size, exists && column < size, false};
    };
  };

  u32 top = threadIdx.x % THREADS / WAVE * 16;
  bool has_lines = top < min(VALUE_SIZE, 64);
  auto place = [&](float* state, int t, int i) {
    int further = 8 * row_of(i) * KEY_SIZE + 16 * t + column_step(i);
    return (Pair*)(state + ((first_value + top + tile_row(0)) * KEY_SIZE + tile_column(0)) + further);
  };
  float* own = STATE_OF(slot, head);
  Sums state[KEY_STEPS];
  UNROLL for (int t = 0; t < KEY_STEPS; t++)
  UNROLL for (int i = 0; i < SUMS; i += 2) {
    Pair pair = has_lines ? *place(own, t, i) : Pair{};
    state[t][i] = pair.a, state[t][i + 1] = pair.b;
  }
  auto save_lines = [&](float* to) {
    UNROLL for (int t = 0; t < KEY_STEPS; t++)
    UNROLL for (int i = 0; i < SUMS; i += 2) *place(to, t, i) = {state[t][i], state[t][i + 1]};
  };
  // Stores the history as it is after `done` rows of the run.
  auto save_history = [&](float* to, int done) {
    for (u32 channel = threadIdx.x; channel < HEAD_CHANNELS && !first_value; channel += THREADS) {
      const float* inputs = sums + (u64)run.first * JOINED_PITCH + column_of(head, key_head, channel);
      float last[3];
      UNROLL for (int i = 0, row = done - 3; i < 3; i++, row++) {
        last[i] = *(row < 0 ? own + HISTORY_AT + (row + 3) * HEAD_CHANNELS + channel : inputs + row * JOINED_PITCH);
      }
      UNROLL for (int i = 0; i < 3; i++) to[HISTORY_AT + i * HEAD_CHANNELS + channel] = last[i];
    }
  };
  Pipeline<PANELS * PAGE, decltype(source), KEYS * PAGE, QUERIES * PAGE> pipeline = {source, steps};
  pipeline.start();

  for (u32 step = 0; step < steps; step++) {
    const Chunk* stage = pipeline.acquire(step);
    Tile chunk = chunk_at(step);
    u32 snapshot = stage[DECAYS * PANEL + swizzled(chunk.count - 1, 0)].words[2];
    if (snapshot != NONE) save_history(STATE_OF(snapshot, head), chunk.first + chunk.count - run.first);
    if (!has_lines) {
      pipeline.refill(step);
      continue;
    }
    auto decays = [&](u32 row) { return *(const Pair*)(stage + DECAYS * PANEL + swizzled(row, 0)); };
    auto value = [&](int t, int i) -> u16& {
      u32 element = top + tile_row(row_of(i));
      return ((u16*)(stage + VALUES * PANEL + swizzled(16 * t + tile_column(i), element / 8)))[element % 8];
    };
    // Adds `left` times T or P, whose steps begin at `first`. Neither has anything above its diagonal.
    auto multiply_lower = [&](Sums (&to)[2], const Sums (&left)[2], int first) {
      UNROLL for (int k = 0; k < 2; k++) {
        Operand operand = as_left(left[k]);
        UNROLL for (int t = k; t < 2; t++) {
          multiply_tile(to[t], operand, load_right<false>(stage + T_AND_P * PANEL, t, first + k));
        }
      }
      finish_products(to);
    };

    Sums errors[2] = {}, results[2] = {}, updates[2] = {};
    UNROLL for (int k = 0; k < KEY_STEPS; k++) {
      Operand left = as_left(state[k]);
      UNROLL for (int t = 0; t < 2; t++) {
        multiply_tile(errors[t], left, load_right<false>(stage + (KEYS + k / 4) * PANEL, t, k % 4));
        multiply_tile(results[t], left, load_right<false>(stage + (QUERIES + k / 4) * PANEL, t, k % 4));
      }
      keep_order();
    }
    finish_products(errors), finish_products(results);
    pipeline.refill(step);
    UNROLL for (int t = 0; t < 2; t++)
    UNROLL for (int i = 0; i < SUMS; i++) {
      float decay = decays(16 * t + tile_column(i)).a;
      errors[t][i] = Half::widen(value(t, i)) - errors[t][i] * decay, results[t][i] *= decay;
    }
    multiply_lower(updates, errors, 0);
    multiply_lower(results, updates, 2);

    float decay = decays(chunk.count - 1).a;
    UNROLL for (int t = 0; t < KEY_STEPS; t++)
    UNROLL for (int i = 0; i < SUMS; i++) state[t][i] *= decay;
    UNROLL for (int k = 0; k < 2; k++) {
      UNROLL for (int i = 0; i < SUMS; i++) updates[k][i] *= decays(16 * k + tile_column(i)).b;
      Operand left = as_left(updates[k]);
      UNROLL for (int t = 0; t < KEY_STEPS; t++) {
        multiply_tile(state[t], left, load_right<true>(pipeline.across(stage) + t / 4 * PANEL, t % 4, k));
        keep_order();
      }
    }
    finish_products(state);

    // The results take the values' place in the stage too, from where a lane can store 16 bytes at a time.
    UNROLL for (int t = 0; t < 2; t++)
    UNROLL for (int i = 0; i < SUMS; i++) value(t, i) = Half::narrow(results[t][i]);
    sync_wave();
    UNROLL for (u32 first = 0; first < 2 * PAGE; first += WAVE) {
      u32 row = (first + lane_id()) / 2, element = top + lane_id() % 2 * 8;
      Chunk eight = stage[VALUES * PANEL + swizzled(row, element / 8)];
      if (row < chunk.count) *(Chunk*)(mixed + (u64)(chunk.first + row) * CHANNELS + values_at + element) = eight;
    }
    if (snapshot != NONE) save_lines(STATE_OF(snapshot, head));
  }
  if (has_lines) save_lines(own);
  save_history(own, run.count);
}
