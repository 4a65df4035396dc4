// What only training needs, in float32 alone. A block has one row, except in adamw.

// For attention with dropout: turns q k^T [B, H, T, S] into the pattern, in place. `positions` is [B, T].
// The pattern is softmax(scale * q k^T) over the keys up to each query's position, and 0 after it.
KERNEL(256)
masked_softmax(float* scores, const Long* positions, int head_count, int token_count, int width,
               float scale) {
  scores += Long(blockIdx.x) * width;
  int visible_count =
      positions[blockIdx.x / (head_count * token_count) * token_count + blockIdx.x % token_count] + 1;
  float maximum = MINUS_INFINITY, total = 0;
  BLOCK_STRIDE_LOOP(i, visible_count) maximum = fmaxf(maximum, scores[i] * scale);
  maximum = block_reduce(MAX, maximum);
  BLOCK_STRIDE_LOOP(i, visible_count) total += expf(scores[i] * scale - maximum);
  total = block_reduce(SUM, total);
  BLOCK_STRIDE_LOOP(i, width) scores[i] = i < visible_count ? expf(scores[i] * scale - maximum) / total : 0.f;
}

// Turns the gradient at the pattern into the gradient at the scaled scores, in place.
KERNEL(256) softmax_backward(float* d, const float* pattern, int width) {
  Long row = Long(blockIdx.x) * width;
  float mean = 0;
  BLOCK_STRIDE_LOOP(i, width) mean += d[row + i] * pattern[row + i];
  mean = block_reduce(SUM, mean);
  BLOCK_STRIDE_LOOP(i, width) d[row + i] = (d[row + i] - mean) * pattern[row + i];
}

// Writes each row's share of the loss, and replaces the logits with their gradient. A negative target is
// ignored.
KERNEL(1024)
cross_entropy(double* losses, StridedRows<float> all_logits, const Long* targets, double row_weight,
              int width) {
  float* logits = all_logits[blockIdx.x];
  int target = targets[blockIdx.x];
  float target_logit = logits[max(target, 0)];
  float maximum = find_argmax(logits, width).value, total = sum_exponentials(logits, width, maximum);
  if (target < 0) row_weight = 0;
  if (threadIdx.x == 0) losses[blockIdx.x] = row_weight * (double(logf(total)) + maximum - target_logit);
  float weight = row_weight, inverse_total = 1 / total;
  for_each_value(logits, width, [&](int index, float logit) {
    logits[index] = (__expf(logit - maximum) * inverse_total - (index == target)) * weight;
  });
}

// Writes LayerNorm's gradient at x into `d_x`, and each row's share of its weight's into `d_weights`.
KERNEL(256)
layer_norm_backward(Vec4<float>* d_x, Vec4<float>* d_weights, const Vec4<float>* d_y, const Vec4<float>* x,
                    const Vec4<float>* weight, float epsilon, int width) {
  Long row = Long(blockIdx.x) * width;
  RowStats stats = compute_row_stats(x + row, width, epsilon);
  float through_mean = 0, through_std = 0;
  BLOCK_STRIDE_LOOP(i, width) {
    Vec4<float> d = d_y[row + i], values = x[row + i], weights = weight[i], shares;
    UNROLLED_LOOP(e, 4) {
      shares.at[e] = d.at[e] * stats.normalize(values.at[e]);
      through_mean += d.at[e] * weights.at[e];
      through_std += shares.at[e] * weights.at[e];
    }
    d_weights[row + i] = shares;
  }
  through_mean = block_reduce(SUM, through_mean) / (4 * width);
  through_std = block_reduce(SUM, through_std) / (4 * width);
  BLOCK_STRIDE_LOOP(i, width) {
    Vec4<float> d = d_y[row + i], values = x[row + i], weights = weight[i];
    UNROLLED_LOOP(e, 4) {
      float direct = d.at[e] * weights.at[e], normalized = stats.normalize(values.at[e]);
      d.at[e] = (direct - through_mean - normalized * through_std) * stats.inverse_std;
    }
    d_x[row + i] = d;
  }
}

__device__ inline float compute_activation_derivative(float x, int activation) {
  float gate = compute_gate(x, activation), gate_derivative = 0;
  if (activation == GELU_TANH)
    gate_derivative = 2 * gate * (1 - gate) * SQRT_2_OVER_PI * (1 + 3 * GELU_CUBIC * x * x);
  if (activation == GELU_ERF) gate_derivative = 0.5f * SQRT_2_OVER_PI * expf(-0.5f * x * x);
  if (activation == SILU) gate_derivative = gate * (1 - gate);
  return gate + x * gate_derivative;
}

KERNEL(256)
activation_backward(Vec4<float>* d_x, const Vec4<float>* d_y, const Vec4<float>* x, int activation,
                    int width) {
  Long row = Long(blockIdx.x) * width;
  BLOCK_STRIDE_LOOP(i, width) {
    Vec4<float> d = d_y[row + i], values = x[row + i];
    UNROLLED_LOOP(e, 4) d.at[e] *= compute_activation_derivative(values.at[e], activation);
    d_x[row + i] = d;
  }
}

// Applies one AdamW step in place. Each thread updates one element of the weight and of its moments.
// The caller folds both bias corrections into `step_size` and `epsilon`.
KERNEL(256)
adamw(float* weight, const float* gradient, float* exp_avg, float* exp_avg_sq, Long size,
      float one_minus_beta1, float one_minus_beta2, float epsilon, float step_size, float decay_factor) {
  Long i = Long(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= size) return;
  float d = gradient[i], mean = exp_avg[i], mean_square = exp_avg_sq[i], previous = weight[i];
  exp_avg[i] = mean += one_minus_beta1 * (d - mean);
  exp_avg_sq[i] = mean_square += one_minus_beta2 * (d * d - mean_square);
  weight[i] = previous * decay_factor - step_size * mean / (sqrtf(mean_square) + epsilon);
}
