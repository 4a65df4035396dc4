// Attention over sequences of any lengths, with no scores in memory (FlashAttention, Dao et al. 2022).
//
// A block of 4 warps has 64 queries of one head, and goes through their keys 64 at a time with an online
// softmax. It also takes a head's columns 64 at a time, so a wide head needs no more shared memory.

#if IS_HALF && __CUDA_ARCH__ >= 750
#define TENSOR_CORES 1
#endif

constexpr int TILE = 64;
typedef T Tile[TILE][TILE + 16 / sizeof(T)];  // padded, so that a column lies in many banks

// A thread holds ROWS x COLUMNS of a matmul of two tiles. LANES_PER_ROW lanes hold each row between them.
#if TENSOR_CORES
constexpr int LANES_PER_ROW = 4;  // which the hardware dictates
#else
constexpr int LANES_PER_ROW = 16;  // which takes the fewest reads of shared memory
#endif
constexpr int ROWS = LANES_PER_ROW / 2, COLUMNS = TILE / LANES_PER_ROW;
typedef float Accumulators[ROWS][COLUMNS];
__device__ inline int get_row(int i) { return 16 * WARP + LANE / LANES_PER_ROW + 32 / LANES_PER_ROW * i; }
__device__ inline int get_column(int j) { return LANE % LANES_PER_ROW + LANES_PER_ROW * j; }

// c += a b^T, over their first `depth` columns. It may read up to 7 more, which must be 0.
__device__ __forceinline__ void multiply_tiles(Accumulators& c, const Tile& a, const Tile& b, int depth) {
#if TENSOR_CORES
  // Lane 4 g + t gives two halves of column g of the 8, and gets back columns 2 t and 2 t + 1.
  // The rows of b go in the order 0, 4, 1, 5, ..., which makes those the columns that get_column names.
  int b_row = LANE / 8 + LANE / 4 % 2 * 4;
  for (int start = 0; start < depth; start += 8) {
    int k = start + LANE % 4 * 2;
    unsigned a0 = *(const unsigned*)&a[get_row(0)][k], a1 = *(const unsigned*)&a[get_row(1)][k];
    UNROLLED_LOOP(n, COLUMNS / 2) {
      unsigned b0 = *(const unsigned*)&b[8 * n + b_row][k];
      float &c0 = c[0][2 * n], &c1 = c[0][2 * n + 1], &c2 = c[1][2 * n], &c3 = c[1][2 * n + 1];
      asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
                   "{%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
                   : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)
                   : "r"(a0), "r"(a1), "r"(b0));
    }
  }
#else
#pragma unroll 2
  for (int k = 0; k < depth; k += 4) {
    Vec4<T> right[COLUMNS];
    UNROLLED_LOOP(j, COLUMNS) right[j] = *(const Vec4<T>*)&b[get_column(j)][k];
    UNROLLED_LOOP(i, ROWS) {
      Vec4<T> left = *(const Vec4<T>*)&a[get_row(i)][k];
      UNROLLED_LOOP(j, COLUMNS) add_dot(c[i][j], left, right[j]);
    }
  }
#endif
}

// Two lanes copy each token's row into a tile. What lies beyond `width` becomes 0.
__device__ inline int get_copied_token() { return 16 * WARP + LANE % 16; }

__device__ __forceinline__ void load_tile(Tile& tile, const Vec4<T>* row, int width, bool transposed) {
  Vec4<T> vectors[TILE / 8];
  UNROLLED_LOOP(n, TILE / 8) {
    int d = 2 * n + LANE / 16;
    vectors[n] = d < width ? row[d] : Vec4<T>{};
  }
  UNROLLED_LOOP(n, TILE / 8) {
    int d = 2 * n + LANE / 16;
    if (transposed) {
      UNROLLED_LOOP(e, 4) tile[4 * d + e][get_copied_token()] = vectors[n].at[e];
    } else {
      *(Vec4<T>*)&tile[get_copied_token()][4 * d] = vectors[n];
    }
  }
}

#if __CUDA_ARCH__ < 1000
constexpr int MIN_BLOCKS = 3;  // on a multiprocessor: the most that need no registers spilled
#else
constexpr int MIN_BLOCKS = 2;
#endif

// q, k, v and z hold the tokens of all the sequences in one row. `indices` says where each token of each
// sequence is, and `query_tiles` cuts the queries into tiles of at most 64.
struct QueryTile {
  Long first_query, count, first_position;
  Long sequence_offset;  // where its sequence starts in `indices`
};

// Causal attention: writes z = softmax(scale * q k^T) v. `width` is the head size in 4-element vectors.
KERNEL(128, MIN_BLOCKS)
flash_attention(T* z, const StridedView<T> q, const StridedView<T> k, const StridedView<T> v,
                const Long* query_tiles, const Long* indices, int head_count, int width, float scale) {
  __shared__ struct alignas(16) { Tile left, right; } tiles;
  QueryTile tile = ((const QueryTile*)query_tiles)[blockIdx.x / head_count];
  int head = blockIdx.x % head_count, query_count = tile.count, first_position = tile.first_position;
  int key_count = first_position + query_count;
  int first_column = blockIdx.y * TILE / 4;  // of the block's share of the columns of v and z
  int copied_query = min(get_copied_token(), query_count - 1);  // any rows beyond the last repeat it

  Accumulators sums = {};
  float maxima[ROWS], totals[ROWS] = {};
  UNROLLED_LOOP(i, ROWS) maxima[i] = LOWEST;
  for (int start = 0; start < key_count; start += TILE) {
    Long copied_key = indices[tile.sequence_offset + min(start + get_copied_token(), key_count - 1)];
    Accumulators scores = {};
    for (int d = 0; d < width; d += TILE / 4) {
      __syncthreads();  // the last matmul has read the tiles
      load_tile(tiles.left, q(0, tile.first_query + copied_query, head) + d, width - d, false);
      load_tile(tiles.right, k(0, copied_key, head) + d, width - d, false);
      __syncthreads();  // queries and keys are there
      multiply_tiles(scores, tiles.left, tiles.right, min(TILE, 4 * (width - d)));
    }

    __syncthreads();  // the scores' matmul has read the tiles
    load_tile(tiles.right, v(0, copied_key, head) + first_column, width - first_column, true);
    UNROLLED_LOOP(i, ROWS) {
      int last = min(first_position + get_row(i), key_count - 1);
      float previous_maximum = maxima[i];
      UNROLLED_LOOP(j, COLUMNS) {
        scores[i][j] = start + get_column(j) <= last ? scores[i][j] * scale : MINUS_INFINITY;
        maxima[i] = fmaxf(maxima[i], scores[i][j]);
      }
      maxima[i] = warp_reduce(MAX, maxima[i], LANES_PER_ROW);
      float rescale = expf(previous_maximum - maxima[i]);
      totals[i] *= rescale;
      UNROLLED_LOOP(j, COLUMNS) {
        T weight = T(expf(scores[i][j] - maxima[i]));
        tiles.left[get_row(i)][get_column(j)] = weight;
        totals[i] += float(weight);
        sums[i][j] *= rescale;
      }
    }
    __syncthreads();  // weights and values are there
    multiply_tiles(sums, tiles.left, tiles.right, min(TILE, key_count - start));
  }

  UNROLLED_LOOP(i, ROWS) {
    float inverse_total = 1 / warp_reduce(SUM, totals[i], LANES_PER_ROW);
    Long out = ((tile.first_query + get_row(i)) * head_count + head) * 4 * width;
    UNROLLED_LOOP(j, COLUMNS) {
      int column = 4 * first_column + get_column(j);
      if (get_row(i) < query_count && column < 4 * width) z[out + column] = T(sums[i][j] * inverse_total);
    }
  }
}
