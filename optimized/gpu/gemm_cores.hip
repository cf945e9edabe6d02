// A product on the matrix cores. A block finds 128 × 128 sums, 64 of the depth at a time, and
// copies the next step's operands to shared memory while it multiplies this step's.

#include "optimized/gpu/copy.hpp"
#include "optimized/gpu/gemm_blocks.hpp"
#include "optimized/gpu/shared_matrix.hpp"

namespace wkvlab::WKVLAB_TARGET::gemm {
namespace {

constexpr int kThreads = 128;
constexpr int kPack = 8;
constexpr int kPanel = 64;
constexpr int kPanelTiles = kPanel / kTile;
constexpr int kPacksInLine = kPanel / kPack;
constexpr int kLinesAtOnce = kThreads / kPacksInLine;
static_assert(kPanel == kDepthStep && kMatrixBlock == 2 * kPanel && kMatrixBlock == kThreads);

/// 64 rows of an operand by 64 of its depth, in lines as they lie in device memory.
template <class Half>
using Panel = SharedRows<Half, kPanel, kPanel>;

/// Tile i of a panel's rows, at tile k of its depth.
template <Along kAlong, Side kSide, class Half>
WKVLAB_DEVICE Operand<Half> tile_of(Panel<Half>& panel, int i, int k) {
  if constexpr (kAlong == Along::rows) {
    return panel.template transposed_tile<kSide>(k, i);
  } else {
    return panel.template tile<kSide>(i, k);
  }
}

template <class Half>
struct Stage {
  Panel<Half> x[2], y[2];
};

template <class Half>
union Shared {
  Stage<Half> stages[2];
  Places<kMatrixBlock> places;
};

/// Copies a thread's packs of one operand. What lies outside the operand becomes zero.
template <class Half, Along kAlong>
class Copier {
 public:
  WKVLAB_DEVICE Copier(const Factor& factor, Index first_row, Index rows) {
    const auto* data = static_cast<const Half*>(factor.data);
    const Index mine = first_row + (kAlong == Along::depth ? line() : element());
    rows_left_ = static_cast<int>(std::min<Index>(rows - mine, kMatrixBlock));
    WKVLAB_UNROLL
    for (int p = 0; p < 2; ++p) {
      const Index row = mine + Index{p} * kPanel;
      from_[p] = data + (kAlong == Along::depth ? row * factor.stride : factor.offset_in_line(row));
    }
  }

  /// Apart from `start`, so that its arithmetic can hide among the products of the step before.
  WKVLAB_DEVICE void aim(const Factor& factor, Index depth, Index depth_end) {
    const Index mine = depth + (kAlong == Along::depth ? element() : line());
    depth_left_ = static_cast<int>(std::clamp<Index>(depth_end - mine, 0, kPanel));
    offset_ = kAlong == Along::depth ? factor.offset_in_line(mine) : mine * factor.stride;
  }

  WKVLAB_DEVICE void start(const Factor& factor, Panel<Half> (&panels)[2]) const {
    WKVLAB_UNROLL
    for (int p = 0; p < 2; ++p) {
      const Half* from = from_[p] + offset_;
      Half* to = &panels[p](line(), element());
      WKVLAB_UNROLL
      for (int down = 0; down < kPanel; down += kLinesAtOnce) {
        const bool is_inside = kAlong == Along::depth
                                   ? p * kPanel + down < rows_left_ && depth_left_ > 0
                                   : p * kPanel < rows_left_ && down < depth_left_;
        start_copy(to + down * kPanel, from, is_inside);
        from += kLinesAtOnce * factor.stride;
      }
    }
  }

 private:
  WKVLAB_DEVICE static int line() { return thread_index() / kPacksInLine; }
  WKVLAB_DEVICE static int element() { return thread_index() % kPacksInLine * kPack; }

  const Half* from_[2];
  Index offset_ = 0;
  int rows_left_, depth_left_ = 0;
};

/// Four waves take a quarter of the block each, and two take a half.
struct WaveSums {
  static constexpr int kRowTiles = kPanelTiles * kWaveSize / 32;
  Tile tiles[kRowTiles][kPanelTiles];

  WKVLAB_DEVICE static int first_row_panel() { return wave_index() / 2; }
  WKVLAB_DEVICE static int column_panel() { return wave_index() % 2; }

  template <Along kX, Along kY, class Half>
  WKVLAB_DEVICE void add(Stage<Half>& stage, int k) {
    Operand<Half> y[kPanelTiles];
    WKVLAB_UNROLL
    for (int j = 0; j < kPanelTiles; ++j) {
      y[j] = tile_of<kY, Side::right>(stage.y[column_panel()], j, k);
    }
    WKVLAB_UNROLL
    for (int i = 0; i < kRowTiles; ++i) {
      auto& panel = stage.x[first_row_panel() + i / kPanelTiles];
      const Operand<Half> x = tile_of<kX, Side::left>(panel, i % kPanelTiles, k);
      WKVLAB_UNROLL
      for (int j = 0; j < kPanelTiles; ++j) multiply_add<Half>(tiles[i][j], x, y[j]);
    }
  }

  /// The places are read ahead of the writes, which might change them for all the compiler knows.
  template <class T>
  WKVLAB_DEVICE void write(const Places<kMatrixBlock>& places) const {
    constexpr int kInRow = kPanelTiles * arch::kElements;
    ColumnPlace columns[kInRow];
    WKVLAB_UNROLL
    for (int n = 0; n < kInRow; ++n) {
      const int column = n / arch::kElements * kTile + arch::column(n % arch::kElements);
      columns[n] = places.columns[column_panel() * kPanel + column];
    }
    WKVLAB_UNROLL
    for (int i = 0; i < kRowTiles; ++i) {
      RowPlace rows[arch::kElements];
      WKVLAB_UNROLL
      for (int e = 0; e < arch::kElements; ++e) {
        rows[e] = places.rows[first_row_panel() * kPanel + i * kTile + arch::row(e)];
      }
      WKVLAB_UNROLL
      for (int n = 0; n < kInRow; ++n) {
        const RowPlace& row = rows[n % arch::kElements];
        T* to = reinterpret_cast<T*>(row.address + columns[n].bytes);
        const T sum = narrow<T>(tiles[i][n / arch::kElements].at[n % arch::kElements]);
        if (columns[n].is_taken_by(row)) *to = sum;
      }
    }
  }
};

template <class Half, Along kX, Along kY>
__global__ void __launch_bounds__(kThreads) core_product(const Product p, Index part_depth) {
  if constexpr (arch::kHasMatrixCores) {
    auto& shared = block_shared<Shared<Half>>();
    const Piece piece = piece_of_block<kMatrixBlock>(p, part_depth);
    Copier<Half, kX> x(p.x, piece.row, p.rows);
    Copier<Half, kY> y(p.y, piece.column, p.columns);
    const auto aim = [&](Index depth) {
      x.aim(p.x, depth, piece.depth_end);
      y.aim(p.y, depth, piece.depth_end);
    };
    const auto start = [&](Stage<Half>& stage) {
      x.start(p.x, stage.x);
      y.start(p.y, stage.y);
    };
    aim(piece.depth_begin);
    start(shared.stages[0]);
    aim(piece.depth_begin + kPanel);

    WaveSums sums{};
    int now = 0;
    WKVLAB_NO_UNROLL
    for (Index depth = piece.depth_begin; depth < piece.depth_end; depth += kPanel, now ^= 1) {
      finish_copies();
      __syncthreads();
      // The matrix cores get their first work before the copies are started.
      sums.add<kX, kY>(shared.stages[now], 0);
      start(shared.stages[now ^ 1]);
      aim(depth + Index{2} * kPanel);
      WKVLAB_UNROLL
      for (int k = 1; k < kPanelTiles; ++k) sums.add<kX, kY>(shared.stages[now], k);
    }
    finish_copies();
    __syncthreads();
    shared.places.find(p, piece, thread_index());
    __syncthreads();
    if (p.target.dtype == DType::float32) {
      sums.write<float>(shared.places);
    } else {
      sums.write<Half>(shared.places);
    }
  }
}

template <class Half>
void multiply_halves(const Context& context, const Product& p) {
  const auto kernel = p.x.along == Along::rows   ? core_product<Half, Along::rows, Along::rows>
                      : p.y.along == Along::rows ? core_product<Half, Along::depth, Along::rows>
                                                 : core_product<Half, Along::depth, Along::depth>;
  launch<Shared<Half>>(context, kernel, blocks_of(p.rows, p.columns, kMatrixBlock) * p.parts,
                       kThreads, p, part_depth(p));
}

}  // namespace

void multiply_on_matrix_cores(const Context& context, const Product& product) {
  if (product.dtype == DType::bfloat16) return multiply_halves<Bfloat16>(context, product);
  multiply_halves<Float16>(context, product);
}

}  // namespace wkvlab::WKVLAB_TARGET::gemm
