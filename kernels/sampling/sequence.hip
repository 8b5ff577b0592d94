// What the kernels that choose tokens do with a Sequence.
#pragma once
#include "common/prelude.hip"

INLINE bool has_penalties(const Sequence& sequence) {
  return sequence.repetition_penalty != 1 || sequence.presence_penalty != 0 || sequence.frequency_penalty != 0;
}

// Takes in the tokens that the rows from position `start` on have `yielded`, of which `token` is the last.
INLINE void advance(Sequence& sequence, u32 start, u32 yielded, u32 token) {
  sequence.token = token, sequence.position = start + yielded, sequence.start = start, sequence.drafted = 0;
}
