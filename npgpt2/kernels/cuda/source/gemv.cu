// y = activation(layer_norm(x) weight^T + bias) + residual, for up to 8 rows of x. Each part is optional.
//
// Reading the weights is nearly all of the work. A block computes 8 outputs, and a thread has four columns of
// each. All of its loads are issued before it needs the first, and LayerNorm runs while they are in flight.

constexpr int GEMV_OUTPUTS = 8;

// Sums each of the 8 values over the warp, in 9 shuffles rather than 40. Lane i receives sum i / 4.
// `values` is overwritten with partial sums.
__device__ inline float reduce_scatter(float (&values)[GEMV_OUTPUTS]) {
  UNROLLED_LOOP(step, 3) {
    int distance = 16 >> step, count = 4 >> step;
    bool is_upper = LANE & distance;
    UNROLLED_LOOP(i, 4)
      if (i < count) {
        float lower = values[i], upper = values[i + count];
        values[i] = (is_upper ? upper : lower) + __shfl_xor_sync(~0u, is_upper ? lower : upper, distance);
      }
  }
  return warp_reduce(SUM, values[0], 4);
}

// LayerNorm of rows that the block holds whole, one vector in each active thread.
template <int ROWS>
__device__ inline void normalize_rows(Vec4<float> (&x)[ROWS], Vec4<T> weight, Vec4<T> bias, float epsilon,
                                      int width) {
  __shared__ float scratch[2][ROWS][32];
  float sums[ROWS] = {}, squares[ROWS] = {}, inverse_width = 0.25f / width;
  bool is_active = threadIdx.x < width;
  UNROLLED_LOOP(row, ROWS)
    UNROLLED_LOOP(e, 4) sums[row] += is_active ? x[row].at[e] : 0.f;
  block_reduce(SUM, sums, scratch[0]);
  UNROLLED_LOOP(row, ROWS)
    UNROLLED_LOOP(e, 4) x[row].at[e] -= sums[row] * inverse_width;
  UNROLLED_LOOP(row, ROWS)
    if (is_active) add_dot(squares[row], x[row], x[row]);
  block_reduce(SUM, squares, scratch[1]);
  UNROLLED_LOOP(row, ROWS) {
    float inverse_std = rsqrtf(squares[row] * inverse_width + epsilon);
    UNROLLED_LOOP(e, 4) x[row].at[e] = x[row].at[e] * inverse_std * float(weight.at[e]) + float(bias.at[e]);
  }
}

// Computes the formula at the top of this file, from `x` (or `norm_x`, for LayerNorm) into `y` or `float_y`.
template <int ROWS>
__device__ __forceinline__ void multiply_rows(T* y, float* float_y, const Vec4<T>* x,
                                              const Vec4<float>* norm_x, const Vec4<T>* norm_weight,
                                              const Vec4<T>* norm_bias, float epsilon, const Vec4<T>* weight,
                                              const T* bias, int activation, const float* residual,
                                              int row_count, int output_count, int width) {
  __shared__ float warp_sums[16][ROWS * GEMV_OUTPUTS];
  int first_output = blockIdx.x * GEMV_OUTPUTS;
  int stored_row = threadIdx.x / GEMV_OUTPUTS, stored_output = first_output + threadIdx.x % GEMV_OUTPUTS;
  bool stores = stored_row < row_count && stored_output < output_count;
  int stored_index = stored_row * output_count + stored_output;
  float bias_value = stores && bias ? float(bias[stored_output]) : 0.f, residual_value = 0, sums[ROWS] = {};
  int last_n = output_count - 1 - first_output;
  weight += Long(first_output) * width;

#pragma unroll 1
  for (int start = 0; start < width; start += blockDim.x) {
    int column = min(start + int(threadIdx.x), width - 1);
    Vec4<T> weights[GEMV_OUTPUTS], norm_weights = {}, norm_biases = {};
    UNROLLED_LOOP(n, GEMV_OUTPUTS) weights[n] = weight[min(n, last_n) * width + column];
    if (norm_weight) norm_weights = norm_weight[column];
    if (norm_bias) norm_biases = norm_bias[column];

    if (stores && residual) residual_value = residual[stored_index];
    Vec4<float> inputs[ROWS];
    if (norm_x) {
      UNROLLED_LOOP(row, ROWS) inputs[row] = norm_x[min(row, row_count - 1) * width + column];
      normalize_rows(inputs, norm_weights, norm_biases, epsilon, width);
    } else {
      UNROLLED_LOOP(row, ROWS) inputs[row] = x[min(row, row_count - 1) * width + column].as<float>();
    }
    UNROLLED_LOOP(row, ROWS) {
      float dots[GEMV_OUTPUTS] = {};
      if (start + threadIdx.x < width)
        UNROLLED_LOOP(n, GEMV_OUTPUTS) add_dot(dots[n], inputs[row], weights[n]);
      sums[row] += reduce_scatter(dots);
    }
  }

  UNROLLED_LOOP(row, ROWS)
    if (LANE % 4 == 0) warp_sums[WARP][row * GEMV_OUTPUTS + LANE / 4] = sums[row];
  __syncthreads();
  if (!stores) return;
  float sum = 0;
#pragma unroll 6
  for (int warp = 0; warp < WARP_COUNT; warp++) sum += warp_sums[warp][threadIdx.x];
  float result = apply_epilogue(sum, bias_value, activation, residual_value);
  if (y) y[stored_index] = T(result);
  else float_y[stored_index] = result;
}

// One row has its own kernel, with few registers, so that more blocks can be loading weights at once.
KERNEL(512, 2)
gemv(T* y, float* float_y, const Vec4<T>* x, const Vec4<float>* norm_x, const Vec4<T>* norm_weight,
     const Vec4<T>* norm_bias, float epsilon, const Vec4<T>* weight, const T* bias, int activation,
     const float* residual, int row_count, int output_count, int width) {
  multiply_rows<1>(y, float_y, x, norm_x, norm_weight, norm_bias, epsilon, weight, bias, activation, residual,
                   row_count, output_count, width);
}

KERNEL(512)
batched_gemv(T* y, float* float_y, const Vec4<T>* x, const Vec4<float>* norm_x, const Vec4<T>* norm_weight,
             const Vec4<T>* norm_bias, float epsilon, const Vec4<T>* weight, const T* bias, int activation,
             const float* residual, int row_count, int output_count, int width) {
  if (row_count <= 4) {
    multiply_rows<4>(y, float_y, x, norm_x, norm_weight, norm_bias, epsilon, weight, bias, activation,
                     residual, row_count, output_count, width);
  } else {
    multiply_rows<8>(y, float_y, x, norm_x, norm_weight, norm_bias, epsilon, weight, bias, activation,
                     residual, row_count, output_count, width);
  }
}
