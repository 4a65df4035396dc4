// The ops that work on each token separately, where no matmul kernel has fused them. Each block has one row.

struct RowStats {
  float mean, inverse_std;

  __device__ float normalize(float x) const { return (x - mean) * inverse_std; }
};

// Returns a row's mean and 1 / std, in two passes: the mean square minus the squared mean would lose too much
// precision beside GPT-2's outliers.
static __device__ RowStats compute_row_stats(const Vec4<float>* x, int width, float epsilon) {
  float sum = 0, squares = 0;
  BLOCK_STRIDE_LOOP(i, width) {
    Vec4<float> values = x[i];
    UNROLLED_LOOP(e, 4) sum += values.at[e];
  }
  float mean = block_reduce(SUM, sum) / (4 * width);
  BLOCK_STRIDE_LOOP(i, width) {
    Vec4<float> values = x[i];
    UNROLLED_LOOP(e, 4) squares += (values.at[e] - mean) * (values.at[e] - mean);
  }
  return {mean, rsqrtf(block_reduce(SUM, squares) / (4 * width) + epsilon)};
}

KERNEL(256)
layer_norm(Vec4<T>* y, const Vec4<float>* x, const Vec4<T>* weight, const Vec4<T>* bias, float epsilon,
           int width) {
  Long row = Long(blockIdx.x) * width;
  RowStats stats = compute_row_stats(x + row, width, epsilon);
  BLOCK_STRIDE_LOOP(i, width) {
    Vec4<float> values = x[row + i], weights = weight[i].as<float>(), biases = {};
    if (bias) biases = bias[i].as<float>();
    UNROLLED_LOOP(e, 4) values.at[e] = stats.normalize(values.at[e]) * weights.at[e] + biases.at[e];
    y[row + i] = values.as<T>();
  }
}

// A matmul's epilogue as a separate kernel. The output is `y` or `float_y`.
KERNEL(256)
epilogue(Vec4<T>* y, Vec4<float>* float_y, const Vec4<float>* x, const Vec4<T>* bias, int activation,
         const Vec4<float>* residual, int width) {
  Long row = Long(blockIdx.x) * width;
  BLOCK_STRIDE_LOOP(i, width) {
    Vec4<float> values = x[row + i], biases = {}, residuals = {};
    if (bias) biases = bias[i].as<float>();
    if (residual) residuals = residual[row + i];
    UNROLLED_LOOP(e, 4)
      values.at[e] = apply_epilogue(values.at[e], biases.at[e], activation, residuals.at[e]);
    if (y) y[row + i] = values.as<T>();
    else float_y[row + i] = values;
  }
}
