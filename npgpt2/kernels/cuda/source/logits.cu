// What scoring needs from the logits, and the reductions that sampling and the loss share. A block has a row.

// Calls visit(index, value) for this thread's share of x, with several loads in flight.
template <class Visitor>
__device__ __forceinline__ void for_each_value(const float* x, int count, Visitor visit) {
  constexpr int IN_FLIGHT = 13;  // so that 1024 threads read GPT-2's vocabulary in 4 rounds
#pragma unroll 1
  for (int start = threadIdx.x; start < count; start += IN_FLIGHT * blockDim.x) {
    float values[IN_FLIGHT];
    UNROLLED_LOOP(n, IN_FLIGHT) {
      int index = start + n * blockDim.x;
      values[n] = x[index < count ? index : start];  // never another thread's, which `visit` may overwrite
    }
    UNROLLED_LOOP(n, IN_FLIGHT)
      if (start + n * blockDim.x < count) visit(start + n * int(blockDim.x), values[n]);
  }
}

// A running argmax. Of equal values, the one with the lowest index wins.
struct Candidate {
  float value = MINUS_INFINITY;
  int index = 1 << 24;

  __device__ bool precedes(float other_value, int other_index) const {
    return value > other_value || (value == other_value && index < other_index);
  }

  __device__ void update(int other_index, float other_value) {
    if (Candidate{other_value, other_index}.precedes(value, index)) value = other_value, index = other_index;
  }

  __device__ Candidate reduce_over_block() const {
    float maximum = block_reduce(MAX, value);
    return {maximum, int(-block_reduce(MAX, value == maximum ? -index : -(1 << 24)))};
  }
};

static __device__ Candidate find_argmax(const float* x, int count) {
  Candidate best;
  for_each_value(x, count, [&](int index, float value) {
    if (value > best.value) best = {value, index};
  });
  return best.reduce_over_block();
}

// The sum of exp(logit - maximum). It is NaN if a logit is NaN, or if the maximum is infinite.
static __device__ float sum_exponentials(const float* logits, int count, float maximum) {
  float total = 0;
  for_each_value(logits, count, [&](int, float logit) { total += __expf(logit - maximum); });
  return block_reduce(SUM, total);
}

enum LogitStat { TOTAL, MAXIMUM, ABOVE_TARGET, WEIGHTED_SUM };  // the rows of `stats`

// Writes `stats` [4, rows]. With weight = exp(logit - maximum), they are the weights' sum, the maximum, how
// many logits exceed the target's, and the sum of weight * (logit - maximum). The target is in column
// targets[row] - first_id, if this tile has it. Its logit was computed separately, and replaces the tile's:
// otherwise rounding could rank it above itself. `weights` [rows, width], if given, receives the weights.
KERNEL(1024)
compute_logit_stats(double* stats, float* weights, StridedRows<float> tile, const Long* targets,
                    const float* target_logits, int first_id, int width) {
  Long row = blockIdx.x;
  float* logits = tile[row];
  int target = targets[row] - first_id;
  float target_logit = target_logits[row], maximum = MINUS_INFINITY;
  if (threadIdx.x == 0 && 0 <= target && target < width) logits[target] = target_logit;
  __syncthreads();
  for_each_value(logits, width, [&](int, float logit) { maximum = fmaxf(maximum, logit); });
  maximum = block_reduce(MAX, maximum);

  __shared__ float scratch[3][32];
  float sums[3] = {};
  for_each_value(logits, width, [&](int index, float logit) {
    float weight = __expf(logit - maximum);
    sums[0] += weight;
    sums[1] += logit > target_logit;
    if (weight > 0) sums[2] += weight * (logit - maximum);
    if (weights) weights[row * width + index] = weight;
  });
  block_reduce(SUM, sums, scratch);
  float results[] = {sums[0], maximum, sums[1], sums[2]};
  if (threadIdx.x == 0)
    UNROLLED_LOOP(stat, WEIGHTED_SUM + 1) stats[Long(stat) * gridDim.x + row] = results[stat];
}
