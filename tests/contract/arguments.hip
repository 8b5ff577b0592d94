// Kernels whose parameters are more than numbers and buffers.
struct Shape { unsigned extents[3]; };

extern "C" __global__ void choose(unsigned* to, const unsigned* maybe, bool is_last, Shape shape) {
  *to = (maybe ? *maybe : 0) + shape.extents[is_last ? 2 : 0];
}

// It has padding both between its fields and after them.
struct Term { unsigned char scale; const unsigned* word; unsigned offset; };
struct Sum { Term terms[2]; bool is_doubled; unsigned* to; };

extern "C" __global__ void sum(unsigned char start, Sum sum) {
  unsigned total = start;
  for (Term term : sum.terms) total += term.scale * (term.word ? *term.word : 0) + term.offset;
  *sum.to = sum.is_doubled ? 2 * total : total;
}
