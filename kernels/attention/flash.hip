// Causal attention over the KV cache on matrix units: FlashAttention-2 (Dao, 2023), with queries
// and softmax weights rounded to f16. Grid: (HEADS / BLOCK_HEADS x VALUE_PARTS, splits, tiles).
//
// A tile is consecutive rows of one sequence, of which each split takes TOKENS. A block reads that
// sequence's keys and values for one KV head, KEYS at a step. Its queries are the BLOCK_HEADS heads of
// each row, 16 to a wave, in its first QUERY_THREADS. Any others only bring keys and values. If TOKENS is 1,
// each row is its own tile, and with MERGES its context is split, into shares of LEAST_SHARE keys or more.
//
// The sums of a very wide head do not fit in registers, so each block makes one of its VALUE_PARTS.
#include "attention/cache.hip"
#include "attention/merge.hip"
#include "units/tiles.hip"

#define HEAD_STEPS CEIL_DIV(HEAD_PITCH, 16)
#define VALUE_PANELS (HEAD_PANELS / VALUE_PARTS)
#define STAGE_LINES ((HEAD_PANELS + VALUE_PANELS) * KEYS)
// CDNA takes two steps at once: see multiply_twice().
#define STEPS_AT_ONCE (UNIT == MFMA ? 2 : 1)
#define QUERY_STEPS (CEIL_DIV(HEAD_STEPS, STEPS_AT_ONCE) * STEPS_AT_ONCE)
#define KEY_TILES (KEYS / 16)
#define LOG2_SCALE (SCORE_SCALE * 1.44269504f)
static_assert(KEYS <= 2 * PAGE && !(MERGES && TOKENS * VALUE_PARTS > 1), "a step spans two pages, and a merge one row");
static_assert(KEY_TILES % STEPS_AT_ONCE == 0 && !(KEEPS_QUERIES && STEPS_AT_ONCE > 1), "steps come in whole pairs");

template <bool TRANSPOSED, int ACROSS>
INLINE void multiply_steps(Sums (&sums)[1][ACROSS], const Operand* left, const Chunk* panel, int k) {
#if UNIT == MFMA
  Chunk both = {left[0].words[0], left[0].words[1], left[1].words[0], left[1].words[1]};
  multiply_twice<TRANSPOSED>(sums, {both}, panel, k);
#else
  multiply_panel<TRANSPOSED>(sums, left, panel, k);
#endif
}

KERNEL attention(PARAMETERS) {
  hipgraph_release();
  Split own(rows);
  Tile tile = TOKENS > 1 ? tiles[own.row] : Tile{own.row, 1};
  if (!MERGES) {
    u32 earlier = blockIdx.y * TOKENS;
    tile = earlier < tile.count ? Tile{tile.first + earlier, min(tile.count - earlier, (u32)TOKENS)} : Tile{};
  }
  Row row = rows[tile.first];
  u32 oldest = window_start(row.length), start = oldest / PAGE * PAGE;
  u32 length = row.length + tile.count - 1 - start, split = MERGES ? own.index : 0;
  u32 first_head = blockIdx.x / VALUE_PARTS * BLOCK_HEADS, first_value = blockIdx.x % VALUE_PARTS * VALUE_PANELS * 64;
  u32 share = MERGES ? max(CEIL_DIV(CEIL_DIV(length, own.count), KEYS) * KEYS, (u32)LEAST_SHARE) : length;
  u32 begin = start + split * share, end = min(start + length, begin + share);
  if (!tile.count || begin >= end) return leave();

  // A stage is the panels of the keys, and then those of the values. What lies past the end is
  // zero: a page's last owner may have left a NaN there.
  const u32* table = tables + (u64)row.slot * table_pitch;
  auto source = [=](u32 step) {
    u32 base = begin + step * KEYS, kv_head = first_head / (HEADS / KV_HEADS);
    const u16* first_page = cache + cache_index(load_uniform(table + base / PAGE), base % PAGE, kv_head);
    const u16* second_page =
        KEYS > PAGE ? cache + cache_index(table[min(base + PAGE, end - 1) / PAGE], 0, kv_head) : first_page;
    return [=](int i) -> Copy {
      u32 panel = copied_line(i) / KEYS, key = copied_line(i) % KEYS;
      u32 element = panel % HEAD_PANELS * 64 + panel / HEAD_PANELS * first_value + copied_column(i);
      const u16* from =
          (key < PAGE ? first_page : second_page) + (key % PAGE * 2 + panel / HEAD_PANELS) * HEAD_PITCH + element;
      bool in_head = HEAD_PITCH == 64 * VALUE_PANELS * VALUE_PARTS || element < HEAD_PITCH;
      return {from, base + key >= oldest && base + key < end && in_head, TOKENS == 1 && base + key < row.settled};
    };
  };
  u32 steps = CEIL_DIV(end - begin, KEYS);
  Pipeline<STAGE_LINES, decltype(source), HEAD_PANELS * KEYS, STAGE_LINES> pipeline = {source, steps};
  pipeline.start();

  // Queries past the tile's last repeat its last row, and are not stored.
  u32 wave = threadIdx.x / WAVE, token[LANE_ROWS], head[LANE_ROWS];
  bool has_queries = wave / GROUP_WAVES * GROUP_WAVES * 16 < tile.count * BLOCK_HEADS;
  float peak[LANE_ROWS], total[LANE_ROWS];
  UNROLL for (int r = 0; r < LANE_ROWS; r++) {
    u32 item = 16 * wave + tile_row(r);
    token[r] = min(item / BLOCK_HEADS, tile.count - 1), head[r] = item % BLOCK_HEADS;
    peak[r] = LOWEST, total[r] = 0;
    if (SINKS && split == 0) {
      // Of the lanes that share a row, one counts the sink.
      peak[r] = fmaxf(sinks[first_head + head[r]] / SCORE_SCALE, LOWEST), total[r] = !tile_column(0);
    }
  }
  // With KEEPS_QUERIES, each thread keeps its queries behind the stages and reloads them at every
  // step. A wide head leaves no registers for them. And with WGMMA, CUDA 13.0's assembler overwrites a
  // left side that stays in registers from one step to the next.
  Operand query[QUERY_STEPS];
  Chunk* kept = stages + STAGES * 8 * STAGE_LINES;
  UNROLL for (int k = 0; k < QUERY_STEPS; k++) {
    Sums elements;
    UNROLL for (int i = 0; i < SUMS; i += 2) {
      u32 r = row_of(i);
      u32 element = UNIT == MFMA ? k / 2 * 32 + lane_id() / 16 * 8 + k % 2 * 4 + i : 16 * k + tile_column(i);
      const float* from = queries + ((tile.first + token[r]) * HEADS + first_head + head[r]) * HEAD_PITCH + element;
      Pair pair = HEAD_PITCH == 16 * QUERY_STEPS || element < HEAD_PITCH ? *(const Pair*)from : Pair{};
      elements[i] = Cached::widen(Cached::narrow(pair.a)), elements[i + 1] = Cached::widen(Cached::narrow(pair.b));
    }
    query[k] = as_left(elements);
    if (KEEPS_QUERIES && (QUERY_THREADS == THREADS || threadIdx.x < QUERY_THREADS)) {
      keep_left(kept + k * QUERY_THREADS, query[k]);
    }
  }

  Sums sums[VALUE_PANELS][1][4] = {};
  for (u32 step = 0; step < steps; step++) {
    const Chunk* stage = pipeline.acquire(step);
    if (!has_queries) {
      pipeline.refill(step);
      continue;
    }
    // A product in the background needs its registers loaded before it opens.
    UNROLL for (int k = 0; WGMMA && k < HEAD_STEPS; k++) query[k] = kept_left(kept + k * QUERY_THREADS);
    Sums scores[1][KEY_TILES] = {};
    open_products(scores);
    UNROLL for (int k = 0; k < HEAD_STEPS; k += STEPS_AT_ONCE) {
      if (KEEPS_QUERIES && !WGMMA) query[k] = kept_left(kept + k * QUERY_THREADS);
      multiply_steps<false>(scores, &query[k], stage + k / 4 * 8 * KEYS, k % 4);
      keep_order();
    }
    close_products();
    pipeline.refill(step);
    await_products(scores);

    u32 base = begin + step * KEYS;
    if (base + KEYS > row.length) {
      UNROLL for (int t = 0; t < KEY_TILES; t++)
      UNROLL for (int i = 0; i < SUMS; i++) {
        if (base + 16 * t + tile_column(i) >= row.length + token[row_of(i)]) scores[0][t][i] = MINUS_INFINITY;
      }
    }
    if (base < window_start(row.length + tile.count - 1)) {
      UNROLL for (int t = 0; t < KEY_TILES; t++)
      UNROLL for (int i = 0; i < SUMS; i++) {
        if (base + 16 * t + tile_column(i) + WINDOW < row.length + token[row_of(i)]) scores[0][t][i] = MINUS_INFINITY;
      }
    }
    float top[LANE_ROWS], decay[LANE_ROWS];
    UNROLL for (int r = 0; r < LANE_ROWS; r++) top[r] = peak[r];
    UNROLL for (int t = 0; t < KEY_TILES; t++)
    UNROLL for (int i = 0; i < SUMS; i++) top[row_of(i)] = fmaxf(top[row_of(i)], scores[0][t][i]);
    UNROLL for (int r = 0; r < LANE_ROWS; r++) {
      top[r] = row_max(top[r]);
      decay[r] = fast_exp2((peak[r] - top[r]) * LOG2_SCALE);
      peak[r] = top[r], top[r] *= LOG2_SCALE, total[r] *= decay[r];
    }
    Operand weights[KEY_TILES];
    UNROLL for (int t = 0; t < KEY_TILES; t++) {
      UNROLL for (int i = 0; i < SUMS; i++) {
        scores[0][t][i] = fast_exp2(fmaf(scores[0][t][i], LOG2_SCALE, -top[row_of(i)]));
        total[row_of(i)] += scores[0][t][i];
      }
      weights[t] = as_left(scores[0][t]);
    }
    UNROLL for (int p = 0; p < VALUE_PANELS; p++)
    UNROLL for (int t = 0; t < 4; t++)
    UNROLL for (int i = 0; i < SUMS; i++) sums[p][0][t][i] *= decay[row_of(i)];

    open_products(sums);
    UNROLL for (int k = 0; k < KEY_TILES; k += STEPS_AT_ONCE)
    UNROLL for (int p = 0; p < VALUE_PANELS; p++) {
      multiply_steps<true>(sums[p], &weights[k], stage + (HEAD_PANELS + p) * 8 * KEYS, k);
    }
    close_products();
    await_products(sums);
  }

  u32 splits = MERGES ? CEIL_DIV(length, share) : 1;
  // Among the stores, each of these loads would wait for the one before.
  UNROLL for (int r = 0; IS_GATED && splits == 1 && r < LANE_ROWS; r++) {
    u32 first = first_value + tile_column(0);
    const float* gates = output_gates(joined, tile.first + token[r], first_head + head[r]) + first;
    UNROLL for (int t = 0; t < 4 * VALUE_PANELS && t < HEAD_STEPS; t++) {
      UNROLL for (int i = 0; i < SUMS; i++) {
        int at = 16 * t + column_step(i);
        if (row_of(i) != r || ((HEAD_SIZE % 16 || VALUE_PARTS > 1) && first + at >= HEAD_SIZE)) continue;
        sums[t / 4][0][t % 4][i] *= sigmoid(gates[at]);
      }
      if (t % 2) finish_products(sums);
    }
  }
  Partials mine(partials, tile.first, first_head, own.count);
  output += tile.first * ATTENDED_PITCH + first_head * HEAD_SIZE;
  UNROLL for (int r = 0; r < LANE_ROWS; r++) {
    total[r] = row_sum(total[r]);
    if (16 * wave + tile_row(r) >= tile.count * BLOCK_HEADS) continue;
    if (splits > 1 && tile_column(0) == 0) mine.scale(head[r], split) = {peak[r] * SCORE_SCALE, total[r]};
    float scale = 1 / total[r];
    UNROLL for (int t = 0; t < 4 * VALUE_PANELS && t < HEAD_STEPS; t++)
    UNROLL for (int i = 0; i < SUMS; i += 2) {
      u32 element = first_value + 16 * t + tile_column(i);
      if (row_of(i) != r || ((HEAD_SIZE % 16 || VALUE_PARTS > 1) && element >= HEAD_SIZE)) continue;
      Pair sum = {sums[t / 4][0][t % 4][i], sums[t / 4][0][t % 4][i + 1]};
      Input::Stored* to = output + token[r] * ATTENDED_PITCH + head[r] * HEAD_SIZE + element;
      if (splits > 1) *(Pair*)(mine.sums(head[r], split) + element) = sum;
      else Input::store(to, {sum.a * scale, sum.b * scale});
    }
  }
  if (splits > 1 && arrives_last(arrivals + tile.first * HEADS + first_head, splits)) {
    mine.merge(splits, joined, tile.first, first_head, output);
  }
}
