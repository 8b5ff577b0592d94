// For models that normalise each query and key head: does that, then what the ROTATE epilogue does.
// Grid: (query, key and value heads; rows), with a thread for each pair of a head.
// `gains` is [query, key][HEAD_SIZE].

KERNEL head_norm(const Row* rows, const float* joined, const float* gains, const Pair* turns, float* queries,
                 u16* cache, u32 capacity) {
  __shared__ float shared[THREADS / WAVE];
  hipgraph_release();
  hipgraph_wait();
  u32 head = blockIdx.x, index = blockIdx.y, element = 2 * threadIdx.x;
  Row row = rows[index];
  if (!row.length) return;
  bool active = element < HEAD_SIZE;
  Pair x = active ? *(const Pair*)(joined + index * JOINED_PITCH + head * HEAD_SIZE + element) : Pair{};
  float scale = rsqrtf(block_reduce<false>(x.a * x.a + x.b * x.b, shared) * (1.f / HEAD_SIZE) + EPSILON);
  if (!active) return;
  if (head < HEADS + KV_HEADS) {
    const float* gain = gains + (head < HEADS ? 0 : HEAD_SIZE) + element;
    x = {x.a * scale * gain[0], x.b * scale * gain[1]};
  }
  rotate_and_store(x, turns[index * (HEAD_SIZE / 2) + threadIdx.x], head, element, index, row, queries, cache, capacity);
}
