// `text[*position]` is the last token that is sure, and DRAFTS guesses follow it.
// `result` is the count of a round's tokens, and then the model's choice after each row.

// The cheap model, which looks only at the last token.
extern "C" __global__ void draft(unsigned* text, const unsigned* position, unsigned* result) {
  for (unsigned at = *position; at < *position + DRAFTS; at++) text[at + 1] = (5 * text[at] + 1) % VOCABULARY;
}

// The real model, which looks at the whole text. A thread serves a row: the last token, or a draft.
extern "C" __global__ void verify(const unsigned* text, const unsigned* position, unsigned* result) {
  unsigned last = *position + threadIdx.x, sum = 0;
  for (unsigned at = 0; at <= last; at++) sum += text[at];
  result[1 + threadIdx.x] = (5 * text[last] + 1 + (sum % 5 == 0)) % VOCABULARY;
}

// Keeps the drafts up to the first that the model did not choose, and then the model's own choice.
extern "C" __global__ void accept(unsigned* text, unsigned* position, unsigned* result) {
  unsigned count = 1;
  while (count <= DRAFTS && text[*position + count] == result[count]) count++;
  *position += count;
  text[*position] = result[count];
  result[0] = count;
}
