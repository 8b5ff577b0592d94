// Paged attention with one head. A block serves a row, with a thread for each of WIDTH channels.
// Rows from `*live` on are padding, and touch nothing.
//
// embeddings: [token][query, key, value][WIDTH]
// cache:      [page][PAGE_TOKENS][key, value][WIDTH]
// tables:     [row][TABLE_LEN], of page numbers

__device__ unsigned entry_at(const unsigned* tables, unsigned row, unsigned position) {
  unsigned page = tables[row * TABLE_LEN + position / PAGE_TOKENS];
  return (page * PAGE_TOKENS + position % PAGE_TOKENS) * 2 * WIDTH;
}

// Stores the key and value of each row's token.
extern "C" __global__ void append(const unsigned* live, const unsigned* tokens, const unsigned* positions,
                                  const unsigned* tables, const float* embeddings, float* cache) {
  unsigned row = blockIdx.x, channel = threadIdx.x;
  if (row >= *live) return;
  const float* embedding = embeddings + tokens[row] * 3 * WIDTH;
  float* entry = cache + entry_at(tables, row, positions[row]);
  entry[channel] = embedding[WIDTH + channel];
  entry[WIDTH + channel] = embedding[2 * WIDTH + channel];
}

// Needs `context` floats of shared memory. Scores are small, so the softmax needs no maximum.
extern "C" __global__ void attend(const unsigned* live, const unsigned* tokens, const unsigned* positions,
                                  const unsigned* tables, const float* embeddings, const float* cache,
                                  float* hidden, unsigned context) {
  extern __shared__ float scores[];
  unsigned row = blockIdx.x, channel = threadIdx.x;
  if (row >= *live) return;
  unsigned length = positions[row] < context ? positions[row] + 1 : context;
  const float* query = embeddings + tokens[row] * 3 * WIDTH;
  for (unsigned position = channel; position < length; position += WIDTH) {
    const float* key = cache + entry_at(tables, row, position);
    float dot = 0;
    for (unsigned i = 0; i < WIDTH; i++) dot += query[i] * key[i];
    scores[position] = expf(dot / sqrtf((float)WIDTH));
  }
  __syncthreads();
  float sum = 0, total = 0;
  for (unsigned position = 0; position < length; position++) {
    sum += scores[position] * cache[entry_at(tables, row, position) + WIDTH + channel];
    total += scores[position];
  }
  hidden[row * WIDTH + channel] = query[channel] + sum / total;
}
