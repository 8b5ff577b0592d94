// Causal attention over the KV cache without matrix units, with an online softmax.
// Grid: (HEADS / BLOCK_HEADS, splits, rows). A block reads its share of one KV head once, for
// BLOCK_HEADS query heads. Splits past the row's true length exit, and the last to end merges.
// Without MERGES there is one split.
//
// LANES threads share a key, CHUNKS chunks each, and every such team holds KEYS keys of one page at
// a time. On NVIDIA, those that earlier steps wrote are loaded before the wait.
//
// With ROTATES it saves the kernel of rotate.hip: a block first makes the heads that it needs. Blocks
// that share one store the same bits. No two rows may be of the same sequence.
#include "attention/cache.hip"
#include "attention/merge.hip"
#include "common/reduce.hip"
#ifdef ROTATES
#include "attention/head.hip"
#endif

#define TEAMS (THREADS / LANES)
#define CHUNKS CEIL_DIV(HEAD_PITCH, 8 * LANES)
#define ELEMENTS (8 * CHUNKS)
#define SPAN (TEAMS * KEYS)
#define WAVES (THREADS / WAVE)
static_assert(PAGE % KEYS == 0, "a team's keys lie in one page");

KERNEL attention(PARAMETERS) {
  __shared__ float wave_sums[WAVES][BLOCK_HEADS][ELEMENTS * LANES];
  __shared__ Pair wave_scales[WAVES][BLOCK_HEADS];
  hipgraph_release();
  Split split(rows);
  u32 index = split.row, first_head = blockIdx.x * BLOCK_HEADS;
  Row row = rows[index];
  u32 oldest = window_start(row.length), start = oldest / KEYS * KEYS, length = row.length - start;
  u32 share = MERGES ? CEIL_DIV(CEIL_DIV(length, split.count), SPAN) * SPAN : length;
  u32 begin = start + split.index * share, end = min(row.length, begin + share);
  if (begin >= end) return leave();

  u32 team = threadIdx.x / LANES, element = threadIdx.x % LANES * 8;
  auto in_head = [&](int c) { return ELEMENTS * LANES == HEAD_PITCH || element + c * 8 * LANES < HEAD_PITCH; };
  const u32* table = tables + (u64)row.slot * table_pitch;
  auto page_at = [&](u32 base) { return table[min(base + team * KEYS, end - 1) / PAGE]; };
  u32 page = page_at(begin);
  Chunk keys[KEYS][CHUNKS] = {}, values[KEYS][CHUNKS] = {};
#if ENDS_IN_ORDER
  // Loads the span at `base` with no branch. What does not exist repeats something that does, and gets no weight.
  // The next span's page travels with it: from the top of the loop, the compiler would move that load to the bottom.
  auto fetch = [&](u32 base, u32, u32) {
    const u16* first = cache + cache_index(page, 0, first_head / (HEADS / KV_HEADS));
    UNROLL for (int k = 0; k < KEYS; k++) {
      const u16* key = first + min(max(base + team * KEYS + k, oldest), end - 1) % PAGE * (2 * HEAD_PITCH);
      UNROLL for (int c = 0; c < CHUNKS; c++) {
        const Chunk* from = (const Chunk*)(key + (in_head(c) ? element + c * 8 * LANES : 0));
        keys[k][c] = from[0], values[k][c] = from[HEAD_PITCH / 8];
      }
    }
    page = page_at(base + SPAN);
    issue_loads();
  };
#else
  // Loads those of the span at `base` that lie in [from, to).
  auto fetch = [&](u32 base, u32 from, u32 to) {
    u32 first = base + team * KEYS;
    const u16* key = cache + cache_index(page, first % PAGE, first_head / (HEADS / KV_HEADS)) + element;
    UNROLL for (int k = 0; k < KEYS; k++, key += 2 * HEAD_PITCH) {
      UNROLL for (int c = 0; c < CHUNKS; c++) {
        if (in_head(c) && first + k >= from && first + k < to) {
          keys[k][c] = ((const Chunk*)key)[c * LANES];
          values[k][c] = ((const Chunk*)(key + HEAD_PITCH))[c * LANES];
        }
      }
    }
  };
  fetch(begin, oldest, min(end, row.settled));
#endif
#ifdef ROTATES
  static_assert(BLOCK_HEADS + 2 <= THREADS / 32, "32 threads take each query head, the key and the value");
  u32 place = threadIdx.x / 32, key_head = HEADS + first_head / (HEADS / KV_HEADS);
  Head<32> head(index, place < BLOCK_HEADS ? first_head + place : key_head + (place - BLOCK_HEADS) * KV_HEADS, bias,
                gains, rope);
  hipgraph_wait();
  head.store(index, gridDim.z, row, joined, 1, true, queries, cache);
  __syncthreads();
#else
  hipgraph_wait();
#endif
  fetch(begin, max(oldest, row.settled), end);

  float query[BLOCK_HEADS][ELEMENTS], sums[BLOCK_HEADS][ELEMENTS] = {}, peak[BLOCK_HEADS], total[BLOCK_HEADS] = {};
  UNROLL for (int h = 0; h < BLOCK_HEADS; h++) {
    const Chunk* from = (const Chunk*)(queries + (index * HEADS + first_head + h) * HEAD_PITCH + element);
    UNROLL for (int c = 0; c < CHUNKS; c++, from += 2 * LANES) {
      Chunk chunks[2] = {in_head(c) ? from[0] : Chunk{}, in_head(c) ? from[1] : Chunk{}};
      UNROLL for (int i = 0; i < 8; i++) query[h][8 * c + i] = Number<F32>::at(chunks, i) * SCORE_SCALE;
    }
    peak[h] = LOWEST;
  }

  for (u32 base = begin;;) {
    if (!ENDS_IN_ORDER) page = page_at(base + SPAN);
    UNROLL for (int h = 0; h < BLOCK_HEADS; h++) {
      float scores[KEYS], top = peak[h];
      UNROLL for (int k = 0; k < KEYS; k++) {
        float score = 0;
        UNROLL for (int i = 0; i < ELEMENTS; i++) score += query[h][i] * Cached::at(keys[k] + i / 8, i % 8);
        score = lanes_sum<1, LANES>(score);
        u32 position = base + team * KEYS + k;
        scores[k] = position >= oldest && position < end ? score : MINUS_INFINITY;
        top = fmaxf(top, scores[k]);
      }
      float decay = __expf(peak[h] - top);
      peak[h] = top;
      total[h] *= decay;
      UNROLL for (int i = 0; i < ELEMENTS; i++) sums[h][i] *= decay;
      UNROLL for (int k = 0; k < KEYS; k++) {
        float weight = __expf(scores[k] - top);
        total[h] += weight;
        UNROLL for (int i = 0; i < ELEMENTS; i++) sums[h][i] += weight * Cached::at(values[k] + i / 8, i % 8);
      }
    }
    base += SPAN;
    if (base >= end) break;
    fetch(base, 0, end);
  }

  UNROLL for (int h = 0; h < BLOCK_HEADS; h++) {
    float top = lanes_max<LANES>(peak[h]), decay = __expf(peak[h] - top);
    float wave_total = lanes_sum<LANES>(total[h] * decay);
    UNROLL for (int i = 0; i < ELEMENTS; i++) sums[h][i] = lanes_sum<LANES>(sums[h][i] * decay);
    if (threadIdx.x % WAVE < LANES) {
      UNROLL for (int i = 0; i < ELEMENTS; i++) {
        wave_sums[threadIdx.x / WAVE][h][element + i / 8 * 8 * LANES + i % 8] = sums[h][i];
      }
      if (element == 0) wave_scales[threadIdx.x / WAVE][h] = {top, wave_total};
    }
  }
  __syncthreads();

  u32 splits = MERGES ? CEIL_DIV(length, share) : 1;
  Partials mine(partials, index, first_head, split.count);
  output += index * ATTENDED_PITCH + first_head * HEAD_SIZE;
  for (u32 item = threadIdx.x; item < BLOCK_HEADS * HEAD_SIZE; item += THREADS) {
    u32 h = item / HEAD_SIZE, i = item % HEAD_SIZE;
    Mix mix;
    UNROLL for (int wave = 0; wave < WAVES; wave++) mix.peak = fmaxf(mix.peak, wave_scales[wave][h].a);
    UNROLL for (int wave = 0; wave < WAVES; wave++) {
      float weight = __expf(wave_scales[wave][h].a - mix.peak);
      mix.total += weight * wave_scales[wave][h].b;
      mix.sum += weight * wave_sums[wave][h][i];
    }
    if (SINKS && split.index == 0) mix.add(sinks[first_head + h], 1, 0);
    if (splits == 1) {
      output[item] = Input::narrow(mix.sum / mix.total * output_gate(joined, index, first_head + h, i));
    } else {
      mine.sums(h, split.index)[i] = mix.sum;
      if (i == 0) mine.scale(h, split.index) = {mix.peak, mix.total};
    }
  }
  if (splits > 1 && arrives_last(arrivals + index * HEADS + first_head, splits)) {
    mine.merge(splits, joined, index, first_head, output);
  }
}
