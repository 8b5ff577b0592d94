// Chooses each row's next token from its logits, which are [row][VOCAB_PITCH].
//
// Sampling is Gumbel-max, with noise that depends only on seed, position and token. Top-k, top-p
// and min-p become a limit on a token's rank key: its distance below the best logit, after penalties
// and temperature, in fixed point. Tokens that tie at the limit are all kept.
//
// Penalties read the sequence's counts, which are [slot][VOCAB_PITCH]: how often each token was
// chosen, with IN_PROMPT set if the prompt has it. Only a sequence with penalties keeps them. A
// row that follows drafts counts those too. Biases have the same shape, and come before the
// penalties. A mask has a bit for each token that a grammar allows.
#include "common/random.hip"
#include "common/reduce.hip"
#include "sampling/sequence.hip"

#define KEY_BITS 30
#define KEY_SCALE 33554432.f  // 2^25, so keys span 32 nats: further than the noise can lift a token
#define LAST_KEY ((1u << KEY_BITS) - 1)
#define IN_PROMPT 0x80000000u

// Both kernels must get the same bits, so nothing is left for the compiler to contract.
INLINE float penalised(float logit, u32 count, const Sequence& sequence) {
  if (!count) return logit;
  u32 chosen = count & ~IN_PROMPT;
  float scale = logit > 0 ? 1 / sequence.repetition_penalty : sequence.repetition_penalty;
  float cost = chosen ? fmaf((float)chosen, sequence.frequency_penalty, sequence.presence_penalty) : 0;
  return fmaf(logit, scale, -cost);
}

// What a sequence has of the things that turn logits into scores. Null for each that it lacks.
struct Scoring {
  const float* biases;
  u32* counts;
  const u32* mask;

  INLINE Scoring(const Sequence& sequence, u32 slot, const float* all_biases, u32* all_counts, const u32* masks) {
    biases = all_biases && sequence.is_biased ? all_biases + (u64)slot * VOCAB_PITCH : nullptr;
    counts = all_counts && has_penalties(sequence) ? all_counts + (u64)slot * VOCAB_PITCH : nullptr;
    u32 place = masks && sequence.is_masked ? masks[slot] : 0;
    mask = place ? masks + place : nullptr;
  }
};

INLINE u32 rank_key(float logit, float best, float temperature) {
  float scaled = (best - logit) * (KEY_SCALE / temperature);
  return scaled < (float)(1u << KEY_BITS) ? (u32)scaled : LAST_KEY + 1;
}

#if CUTOFF

// The rank keys of a row. Once few of them can matter, those are kept in shared memory.
struct Keys {
  static constexpr u32 MOST_KEPT = 4096;
  const float* logits;
  Scoring scoring;
  const u32 *drafts, *drafts_end;
  const Sequence& sequence;
  u32* kept;
  u32 kept_count;  // above MOST_KEPT while none are kept
  float best;

  // Visits this thread's share of the scores, apart from those that its mask refuses.
  template <typename Visit> INLINE void each_logit(Visit visit) const {
    const u32* counts = scoring.counts;
    constexpr u32 LOADS = 4, STRIDE = 4 * THREADS;
    for (u32 first = 4 * threadIdx.x; first < VOCAB; first += LOADS * STRIDE) {
      Chunk values[LOADS], seen[LOADS];
      u32 allowed[LOADS];
      UNROLL for (u32 i = 0; i < LOADS; i++) {
        u32 at = min(first + i * STRIDE, VOCAB_PITCH - 4u);
        values[i] = *(const Chunk*)(logits + at);
        seen[i] = {};
        if (counts) seen[i] = *(const Chunk*)(counts + at);
        allowed[i] = scoring.mask ? scoring.mask[min(at, VOCAB - 1u) / 32] >> at % 32 : NONE;
      }
      UNROLL for (u32 i = 0; i < LOADS && scoring.biases; i++) {
        Chunk biases = *(const Chunk*)(scoring.biases + min(first + i * STRIDE, VOCAB_PITCH - 4u));
        UNROLL for (u32 k = 0; k < 4; k++) {
          values[i].words[k] = __float_as_uint(__uint_as_float(values[i].words[k]) + __uint_as_float(biases.words[k]));
        }
      }
      for (const u32* draft = drafts; counts && draft != drafts_end; draft++) {
        u32 load = (*draft - first) / STRIDE, word = (*draft - first) % STRIDE;
        UNROLL for (u32 i = 0; i < 4 * LOADS; i++) seen[i / 4].words[i % 4] += load == i / 4 && word == i % 4;
      }
      UNROLL for (u32 i = 0; i < LOADS; i++) {
        // Drops the tokens past the vocabulary. A comparison for each would spill AMD's scalar registers.
        u32 left = VOCAB - min(first + i * STRIDE, (u32)VOCAB);
        allowed[i] &= (1u << min(left, 4u)) - 1;
        UNROLL for (u32 k = 0; k < 4; k++) {
          float logit = __uint_as_float(values[i].words[k]);
          if (allowed[i] >> k & 1) visit(penalised(logit, seen[i].words[k], sequence));
        }
      }
    }
  }

  template <typename Visit> INLINE void each(Visit visit) const {
    if (kept_count > MOST_KEPT) return each_logit([&](float logit) { visit(rank_key(logit, best, sequence.temperature)); });
    for (u32 i = threadIdx.x; i < kept_count; i += THREADS) visit(kept[i]);
  }

  // Keeps only the keys from `low` to `high`, if they fit.
  INLINE void narrow(u32 low, u32 high) {
    __shared__ u32 found;
    if (kept_count <= MOST_KEPT) return;
    if (threadIdx.x == 0) found = 0;
    __syncthreads();
    each([&](u32 key) {
      if (key < low || key > high) return;
      u32 place = atomicAdd(&found, 1u);
      if (place < MOST_KEPT) kept[place] = key;
    });
    __syncthreads();
    kept_count = found;
  }
};

// NVIDIA's shared memory adds 64 bits only by a loop of swaps, so this adds two halves.
INLINE void add_wide(u64* sum, u64 value) {
  u32 low = value, before = atomicAdd((u32*)sum, low);
  u32 high = (value >> 32) + (before + low < before);
  if (high) atomicAdd((u32*)sum + 1, high);
}

// The least key at which the tokens up to `limit` reach a target: `count` of them, or, if that is
// 0, `share` of their probability. A radix select, with integer sums so that order cannot matter.
INLINE u32 select(Keys& keys, u32 limit, u32 count, float share) {
  constexpr u32 DIGIT_BITS = 10, BINS = 1 << DIGIT_BITS, FAN = 32;
  __shared__ u64 bins[BINS], coarse[FAN], wanted;
  __shared__ u32 digit;
  u32 prefix = 0;
#pragma unroll 1
  for (int shift = KEY_BITS - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
    bool is_first = shift == KEY_BITS - DIGIT_BITS;
    for (u32 i = threadIdx.x; i < BINS; i += THREADS) bins[i] = 0;
    __syncthreads();
    keys.each([&](u32 key) {
      if (key > limit || key >> shift >> DIGIT_BITS != prefix) return;
      u64* bin = &bins[(key >> shift) % BINS];
      if (count) atomicAdd((u32*)bin, 1u);
      else add_wide(bin, (u64)(__expf(key * (-1 / KEY_SCALE)) * 0x1p40f));
    });
    __syncthreads();
    if (threadIdx.x < FAN) {
      u64 sum = 0;
      // Each thread starts at its own bank.
      for (u32 i = 0; i < BINS / FAN; i++) sum += bins[threadIdx.x * (BINS / FAN) + (i + threadIdx.x) % (BINS / FAN)];
      coarse[threadIdx.x] = sum;
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      if (is_first) {
        u64 all = 0;
        for (u32 i = 0; i < FAN; i++) all += coarse[i];
        wanted = count ? count : (u64)(all * (double)share);
      }
      u64 left = wanted;
      u32 bin = 0;
      while (bin < FAN - 1 && coarse[bin] < left) left -= coarse[bin++];
      bin *= BINS / FAN;
      while (bin < BINS - 1 && bins[bin] < left) left -= bins[bin++];
      wanted = left;
      digit = bin;
    }
    __syncthreads();
    prefix = prefix << DIGIT_BITS | digit;
    // Later digits need only this bin, but a top-p that follows a top-k needs those before it too.
    if (is_first) keys.narrow(count ? 0 : prefix << shift, ((prefix + 1) << shift) - 1);
  }
  return min(prefix, limit);
}

// Grid: one block a row. Reads the logits once, and as a rule twice more for top-k, top-p or both.
KERNEL cutoff(SCORED, PARAMETERS) {
  __shared__ float shared[THREADS / WAVE];
  __shared__ u32 kept[Keys::MOST_KEPT];
  hipgraph_release();
  hipgraph_wait();
  Row row = rows[blockIdx.x];
  if (!row.length) return;
  Sequence sequence = sequences[row.slot];
  if (sequence.temperature == 0) return;
  Scoring scoring(sequence, row.slot, biases, counts, masks);
  if (picking == NEXT) text = nullptr;
  const u32* drafts = text ? text + (u64)row.slot * text_pitch + sequence.position + 1 : nullptr;
  const u32* drafts_end = drafts + (text ? row.length - 1 - sequence.position : 0);
  Keys keys = {logits + (u64)blockIdx.x * VOCAB_PITCH, scoring, drafts, drafts_end, sequence, kept, NONE, 0};
  float best = MINUS_INFINITY;
  keys.each_logit([&](float logit) { best = fmaxf(best, logit); });
  keys.best = block_reduce<true>(best, shared);
  u32 limit = LAST_KEY;
  if (sequence.top_k) limit = select(keys, limit, sequence.top_k, 0);
  if (sequence.top_p < 1) limit = select(keys, limit, 0, sequence.top_p);
  if (threadIdx.x == 0) cutoffs[blockIdx.x] = {keys.best, min(limit, sequence.min_p_key)};
}

#else

#define BLOCKS CEIL_DIV(VOCAB, THREADS * PER_THREAD)

// The best of some tokens, and the sum of exp(logit - peak) over all of them.
struct __attribute__((aligned(16))) Argmax {
  float score = MINUS_INFINITY;
  float token = 0;  // exact, since a vocabulary has at most 2^22
  float peak = LOWEST, total = 0;

  // Of equal scores, the lower token wins.
  INLINE void add(Argmax other) {
    if (other.score > score || (other.score == score && other.token < token)) score = other.score, token = other.token;
    float top = fmaxf(peak, other.peak);
    total = total * __expf(peak - top) + other.total * __expf(other.peak - top);
    peak = top;
  }

  // Leaves the block's result in thread 0.
  INLINE void gather() {
    __shared__ Chunk waves[THREADS / WAVE];
    UNROLL for (int mask = 1; mask < WAVE; mask *= 2) {
      add({shuffle_xor(score, mask), shuffle_xor(token, mask), shuffle_xor(peak, mask), shuffle_xor(total, mask)});
    }
    if (threadIdx.x % WAVE == 0) *(Argmax*)&waves[threadIdx.x / WAVE] = *this;
    __syncthreads();
    UNROLL for (int wave = 1; wave < THREADS / WAVE; wave++) {
      if (threadIdx.x == 0) add(*(Argmax*)&waves[wave]);
    }
  }
};

// Grid: (BLOCKS, rows). Reads the logits once. The last block of a row stores its token.
//
// A draft takes the noise that the model will take there, so the two agree when their logits do.
KERNEL pick(SCORED, PARAMETERS) {
  hipgraph_release();
  u32 index = blockIdx.y;
  Row row = rows[index];
  hipgraph_wait();
  if (!row.length) return;
  logits += (u64)index * VOCAB_PITCH;
  u32 first = blockIdx.x * PER_THREAD * THREADS + threadIdx.x;
  float mine[PER_THREAD];
  UNROLL for (int i = 0; i < PER_THREAD; i++) {
    mine[i] = first + i * THREADS < VOCAB ? logits[first + i * THREADS] : MINUS_INFINITY;
  }
  Sequence sequence = sequences[row.slot];
  Cutoff cutoff = cutoffs ? cutoffs[index] : Cutoff{};
  u32 position = picking == DRAFT ? sequence.position + sequence.drafted : row.length - 1;
  Scoring scoring(sequence, row.slot, biases, counts, masks);
  counts = scoring.counts;
  if (text) text += (u64)row.slot * text_pitch;
  float scores[PER_THREAD];
  UNROLL for (int i = 0; i < PER_THREAD; i++) scores[i] = mine[i];
  if (scoring.biases) {
    UNROLL for (int i = 0; i < PER_THREAD; i++) scores[i] += scoring.biases[min(first + i * THREADS, VOCAB - 1u)];
  }
  if (counts) {
    u32 seen[PER_THREAD];
    UNROLL for (int i = 0; i < PER_THREAD; i++) seen[i] = first + i * THREADS < VOCAB ? counts[first + i * THREADS] : 0;
    for (u32 at = sequence.position + 1; picking != NEXT && at <= position; at++) {
      UNROLL for (int i = 0; i < PER_THREAD; i++) seen[i] += text[at] == first + i * THREADS;
    }
    UNROLL for (int i = 0; i < PER_THREAD; i++) scores[i] = penalised(scores[i], seen[i], sequence);
  }
  if (scoring.mask) {
    UNROLL for (int i = 0; i < PER_THREAD; i++) {
      u32 token = min(first + i * THREADS, VOCAB - 1u);
      if (!(scoring.mask[token / 32] >> token % 32 & 1)) scores[i] = MINUS_INFINITY;
    }
  }

  Argmax best;
  UNROLL for (int i = 0; i < PER_THREAD; i++) {
    u32 token = first + i * THREADS;
    float score = scores[i];
    if (sequence.temperature > 0) {
      // Small values are exact here, and they are the ones that lift a rare token.
      float uniform =
          fminf((random_bits(sequence.seed, (u64)position << 32 | token) + 0.5f) * 0x1p-32f, 0x1.fffffep-1f);
      score -= sequence.temperature * logf(-log1pf(-uniform));
      if (cutoffs && rank_key(scores[i], cutoff.best, sequence.temperature) > cutoff.key) score = MINUS_INFINITY;
    }
    best.add({score, (float)token, mine[i], 1});
  }
  best.gather();
  maxima += index * BLOCKS;
  if (threadIdx.x == 0) maxima[blockIdx.x] = best;
  if (!arrives_last(arrivals + index, BLOCKS)) return;

  best = {};
  for (u32 block = threadIdx.x; block < BLOCKS; block += THREADS) best.add(maxima[block]);
  best.gather();
  if (threadIdx.x) return;
  u32 token = picking == GIVEN ? choices[index].token : (u32)best.token;
  if (picking == DRAFT) {
    text[position + 1] = token, sequences[row.slot].drafted++;
    return;
  }
  choices[index] = {token, logits[token] - best.peak - logf(best.total)};
  if (picking != NEXT) return;
  advance(sequences[row.slot], position, 1, token);
  if (text) text[position + 1] = token;
  if (counts) counts[token]++;
}

#endif
