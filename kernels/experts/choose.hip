// Chooses the CHOSEN experts that have a row's largest router logits, and weighs them by a softmax.
// With RENORMALISES that is over those alone, and otherwise over all EXPERTS. A shared expert is the
// only one of a mixture of its own, in which a sigmoid weighs it.
#pragma once
#include "common/numbers.hip"
#include "common/reduce.hip"

struct Route { u32 expert; float weight; };

// A key orders as its logit does, with NaN first so that it reaches the model's output. Its lowest
// bits, under EXPERT_MASK, hold the expert instead: no two are equal, and the earlier wins a tie.
INLINE u32 key_of(float logit, u32 expert) {
  u32 bits = logit != logit ? 0x7fc00000 : __float_as_uint(fmaxf(logit, LOWEST));
  return ((bits >> 31 ? ~bits : bits | 1u << 31) | EXPERT_MASK) - expert;
}

INLINE float logit_of(u32 key) { return __uint_as_float((key >> 31 ? key << 1 >> 1 : ~key) & ~EXPERT_MASK); }

// A lane looks at HELD experts. Those past the last repeat it.
#define HELD CEIL_DIV(EXPERTS, WAVE)
INLINE u32 held_expert(int i) { return min(i * WAVE + threadIdx.x % WAVE, EXPERTS - 1u); }

// A whole wave calls this, and lane `k` gets choice `k`. `logit(i)` is that of held_expert(i). Each expert's
// weight is multiplied by its entry of `expert_scales`, unless that is null.
template <class Logit> INLINE Route choose(Logit logit, const float* expert_scales) {
  if (IS_SHARED) return {0, sigmoid(logit(0))};
  u32 lane = threadIdx.x % WAVE, keys[HELD], mine = 0;
  float logits[HELD], best, total = 0;
  UNROLL for (int i = 0; i < HELD; i++) logits[i] = logit(i);
  UNROLL for (int i = 0; i < HELD; i++) keys[i] = i * WAVE + lane < EXPERTS ? key_of(logits[i], i * WAVE + lane) : 0;
  UNROLL for (int k = 0; k < CHOSEN; k++) {
    u32 top = 0;
    UNROLL for (int i = 0; i < HELD; i++) top = max(top, keys[i]);
    top = wave_max(top);
    if (k == 0) best = logit_of(top);
    if (k == 0 || lane == k) mine = top;
    if (RENORMALISES) total += __expf(logit_of(top) - best);
    UNROLL for (int i = 0; i < HELD; i++) {
      if (!RENORMALISES && k == 0 && keys[i]) total += __expf(logit_of(keys[i]) - best);
      if (keys[i] == top) keys[i] = 0;
    }
  }
  if (!RENORMALISES) total = lanes_sum(total);
  u32 expert = ~mine & EXPERT_MASK;
  return {expert, __fdividef(__expf(logit_of(mine) - best), total) * (expert_scales ? expert_scales[expert] : 1)};
}
