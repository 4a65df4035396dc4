// Selecting the next token, as generation/sampling.py does on the CPU. A block has one row of logits.
// Its size must be a power of two.

// An unsigned integer that is ordered as the float is.
__device__ inline unsigned get_sort_key(float x) {
  unsigned bits = __float_as_int(x + 0.f);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

// The sum of x over this thread and those with a higher index.
static __device__ unsigned sum_suffix(unsigned x) {
  __shared__ unsigned warp_sums[32];
  UNROLLED_LOOP(step, 5) {
    unsigned other = __shfl_sync(~0u, x, (LANE + (1 << step)) % 32);
    if (LANE + (1 << step) < 32) x += other;
  }
  if (LANE == 0) warp_sums[WARP] = x;
  __syncthreads();
  unsigned later = WARP < LANE && LANE < WARP_COUNT ? warp_sums[LANE] : 0;
  UNROLLED_LOOP(step, 5) later += __shfl_xor_sync(~0u, later, 1 << step);
  return x + later;
}

// Radix selection: returns the highest key such that the values with at least that key have `required` mass,
// or 0 if there is none. Keys have `key_bits` bits. Masses are integers, so the order of additions does not
// matter.
template <class GetKey, class GetMass>
__device__ unsigned find_threshold(const float* x, int count, int key_bits, GetKey get_key, GetMass get_mass,
                                   unsigned required) {
  __shared__ unsigned histogram[1024], selected_digit, mass_above;
  unsigned threshold = 0;
  while (key_bits) {
    int digit_bits = min(key_bits, 31 - __clz(blockDim.x));
    key_bits -= digit_bits;
    histogram[threadIdx.x] = 0;
    __syncthreads();
    for_each_value(x, count, [&](int, float value) {
      unsigned key = get_key(value), digit = (key - threshold) >> key_bits, mass = get_mass(value);
      if (mass && key >= threshold && digit < 1u << digit_bits) atomicAdd(&histogram[digit], mass);
    });
    __syncthreads();
    unsigned mass = histogram[threadIdx.x], suffix = sum_suffix(mass);
    if ((suffix >= required || threadIdx.x == 0) && suffix - mass < required) {
      selected_digit = threadIdx.x, mass_above = suffix - mass;
    }
    __syncthreads();
    threshold += selected_digit << key_bits, required -= mass_above;
  }
  return threshold;
}

struct SamplingOptions {
  float temperature, top_k, top_p, min_p;
};

// Writes the unnormalized probabilities after top-k, and returns the least that top-p and min-p keep.
static __device__ float compute_weights(float* weights, const float* scores, int count, float maximum,
                                        SamplingOptions options) {
  unsigned min_key = 0;
  if (options.top_k < count) {
    auto get_key = [](float score) { return get_sort_key(score); };
    min_key = find_threshold(scores, count, 32, get_key, [](float) { return 1u; }, options.top_k);
  }
  float total = 0, inverse_temperature = 1 / options.temperature;
  for_each_value(scores, count, [&](int index, float score) {
    total += weights[index] =
        get_sort_key(score) >= min_key ? expf((score - maximum) * inverse_temperature) : 0.f;
  });
  total = block_reduce(SUM, total);
  if (options.top_p >= 1) return options.min_p;
  constexpr float TOTAL_MASS = 1u << 31;
  auto get_bits = [](float weight) { return unsigned(__float_as_int(weight)); };  // 30 of them, up to 1
  auto get_mass = [unit = TOTAL_MASS / total](float weight) { return unsigned(weight * unit + 0.5f); };
  unsigned required = fmaxf(options.top_p * TOTAL_MASS, 1);
  return fmaxf(__int_as_float(find_threshold(weights, count, 30, get_bits, get_mass, required)),
               options.min_p);
}

// Samples a token as the argmax of weight / noise: first a group of `side` tokens, and then one within it.
static __device__ int sample_categorical(const float* weights, int count, float min_weight,
                                         const float* noise, int side) {
  auto get_weight = [&](int index) {
    float weight = weights[min(index, count - 1)];
    return index < count && weight >= min_weight ? weight : 0.f;
  };
  Candidate group, token;
  for (int i = WARP; i < side; i += WARP_COUNT) {
    float total = 0, group_noise = noise[i];
    for (int start = LANE; start < side; start += 8 * 32)
      UNROLLED_LOOP(n, 8) {
        total += get_weight(start + 32 * n < side ? i * side + start + 32 * n : count);
      }
    group.update(i, warp_reduce(SUM, total) / group_noise);
  }
  int first = min(group.reduce_over_block().index, side) * side;
  BLOCK_STRIDE_LOOP(i, side) token.update(first + i, get_weight(first + i) / noise[side + i]);
  return token.reduce_over_block().index;
}

// Selects each next token, and writes `results` [3, rows]: the token, its log-probability and its score.
// `scores` are the logits after penalties, if there are any. `sampling_inputs` [rows, 4 + 2 side] holds each
// row's options and noise; without it, the selection is greedy. `state` [3, rows], if given, is advanced: it
// holds the next step's ids, positions and index in `results`, which is then [steps, 3, rows].
// `weights` [rows, count] is a scratch buffer that sampling overwrites.
KERNEL(1024)
select_token(float* results, Long* state, float* weights, const StridedRows<float> all_logits,
             const float* scores, const float* sampling_inputs, int side, int count) {
  Long row = blockIdx.x;
  const float* logits = all_logits[row];
  Candidate best = find_argmax(logits, count);
  float maximum = best.value, log_total = logf(sum_exponentials(logits, count, maximum));
  if (scores) best = find_argmax(scores += row * count, count);
  else scores = logits;

  int token = best.index;
  if (sampling_inputs && log_total >= 0 && best.value > MINUS_INFINITY) {
    sampling_inputs += row * (4 + 2 * side), weights += row * count;
    SamplingOptions options = *(const SamplingOptions*)sampling_inputs;
    float min_weight = compute_weights(weights, scores, count, best.value, options);
    token = sample_categorical(weights, count, min_weight, sampling_inputs + 4, side);
  }
  if (threadIdx.x) return;
  token = min(token, count - 1);
  if (state) {
    state[row] = token;
    state[gridDim.x + row]++;
    results += 3 * gridDim.x * state[2 * gridDim.x + row]++;
  }
  results[row] = token;
  results[gridDim.x + row] = logits[token] - maximum - log_total;
  results[2 * gridDim.x + row] = scores[token];
}

// For beam search, writes `results` [3, rows, k]: the k best tokens, their log-probabilities and their
// scores. Without `scores`, which have penalties, the score is the log-probability.
KERNEL(1024)
find_top_k(float* results, const StridedRows<float> all_logits, const float* scores, int k, int count) {
  Long row = blockIdx.x, size = Long(gridDim.x) * k;
  const float* logits = all_logits[row];
  results += row * k;
  float maximum = find_argmax(logits, count).value,
        log_total = logf(sum_exponentials(logits, count, maximum));
  Candidate local, best = {-MINUS_INFINITY, -1};
  for (int rank = 0; rank < k; rank++) {
    if (rank == 0 || local.index == best.index) {  // only the thread that won searches again
      local = {};
      for_each_value(scores ? scores + row * count : logits, count, [&](int index, float score) {
        if (best.precedes(score, index)) local.update(index, score);
      });
    }
    best = local.reduce_over_block();
    if (threadIdx.x) continue;
    int token = min(best.index, count - 1);
    results[rank] = token;
    results[size + rank] = logits[token] - maximum - log_total;
    results[2 * size + rank] = scores ? best.value : results[size + rank];
  }
}
