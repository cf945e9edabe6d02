// The rung for more rows, on the matrix cores. A block makes a square of results. Slabs of x and of
// the weights pass through a ring in shared memory, several ahead of the one being multiplied.
//
// A wave sums a patch of the square. Where there are more waves than patches, they share out the
// depth. With so few waves every instruction's latency shows, so whatever can be worked out before
// the inputs are ready is.

#include "optimized/gpu/copy.hpp"
#include "optimized/gpu/shared_matrix.hpp"
#include "optimized/linear/jobs.hpp"

namespace wkvlab::WKVLAB_TARGET::linear {
namespace {

constexpr int kThreads = 256;
constexpr int kPack = 8;

/// Closes the group of this thread's copies that were started since the last.
[[maybe_unused]] WKVLAB_DEVICE void close_group() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;");
#endif
}

/// Waits for all groups but the latest kOpen.
template <int kOpen>
WKVLAB_DEVICE void finish_groups() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kOpen) : "memory");
#else
  finish_copies();
#endif
}

/// A thread's share of copying a matrix's slabs, one after another.
template <class T, int kRows, int kColumns, bool kDepthIsRows>
class Copier {
  static constexpr int kInRow = kColumns / kPack, kRowsAtOnce = kThreads / kInRow;
  static constexpr int kPacks = kRows / kRowsAtOnce;

 public:
  /// `address(across, deep)` is that of a number. Those past the `breadth` read as zeros.
  template <class Address>
  WKVLAB_DEVICE Copier(Address address, int breadth, int depth, Index step) : step_(step) {
    WKVLAB_UNROLL
    for (int i = 0; i < kPacks; ++i) {
      const int across = kDepthIsRows ? column() : row(i);
      const int deep = kDepthIsRows ? row(i) : column();
      next_[i] = address(across, deep);
      depth_left_[i] = across < breadth ? depth - deep : 0;
    }
  }

  WKVLAB_DEVICE void start(SharedRows<T, kRows, kColumns>& slab, int first) {
    WKVLAB_UNROLL
    for (int i = 0; i < kPacks; ++i) {
      start_copy(&slab(row(0), column()) + i * kRowsAtOnce * kColumns, next_[i],
                 first < depth_left_[i]);
      next_[i] += step_;
    }
  }

 private:
  WKVLAB_DEVICE static int row(int i) { return i * kRowsAtOnce + threadIdx.x / kInRow; }
  WKVLAB_DEVICE static int column() { return threadIdx.x % kInRow * kPack; }

  const T* next_[kPacks];
  int depth_left_[kPacks];
  Index step_;
};

template <class T, int kSide>
struct Square {
  /// The largest square has no room for float32 sums, so it takes no activation.
  static constexpr bool kIsLargest = kSide == 128;
  static constexpr int kDepth = kSide == 32 ? 128 : 64;
  static constexpr int kSlabs = !kCopiesInBackground ? 2 : kIsLargest ? 3 : 4;
  /// A patch's tiles, and the patches of the square.
  static constexpr int kHigh = kIsLargest ? kWaveSize / kTile : 2, kWide = kIsLargest ? 4 : 2;
  static constexpr int kAcross = kSide / kTile / kWide, kPatches = kSide / kTile / kHigh * kAcross;
  static constexpr int kParts = kThreads / kWaveSize / kPatches;  ///< Of the depth.

  using Sums = Tile[kHigh][kWide];
  struct Slab {
    SharedRows<T, kSide, kDepth> x;
    union {
      SharedRows<T, kSide, kDepth> by_rows;
      SharedRows<T, kDepth, kSide> by_columns;
    };
  };
  union Shared {
    Slab ring[kSlabs];
    std::conditional_t<kIsLargest, T, float> sums[kParts][kSide][kSide + 8];
  };

  const Jobs<T>& jobs;
  const Job<T>& job;
  Shared& shared;
  int first_row, first_column;

  WKVLAB_DEVICE static int top() { return wave_index() % kPatches / kAcross * kHigh; }
  WKVLAB_DEVICE static int left() { return wave_index() % kAcross * kWide; }
  WKVLAB_DEVICE static int part() { return kParts == 1 ? 0 : wave_index() / kPatches; }

  template <bool kByColumns>
  WKVLAB_DEVICE void add_up(Sums& sums) const {
    Copier<T, kSide, kDepth, false> x(
        [&](int row, int c) { return jobs.x_row(job, first_row + row) + c; }, jobs.rows - first_row,
        job.depth, kDepth);
    Copier<T, kByColumns ? kDepth : kSide, kByColumns ? kSide : kDepth, kByColumns> weights(
        [&](int column, int c) {
          const int n = first_column + column;
          return job.weight + (kByColumns ? c * job.weight_stride + n : n * job.weight_stride + c);
        },
        job.width - first_column, job.depth, kByColumns ? kDepth * job.weight_stride : kDepth);
    const auto start = [&](Slab& slab, int first) {
      if (first < job.depth) {
        x.start(slab.x, first);
        if constexpr (kByColumns) {
          weights.start(slab.by_columns, first);
        } else {
          weights.start(slab.by_rows, first);
        }
      }
      close_group();
    };

    wait_for_earlier_kernels();
    WKVLAB_NO_UNROLL
    for (int i = 0; i < kSlabs - 1; ++i) start(shared.ring[i], i * kDepth);
    int current = 0, spent = kSlabs - 1;
    WKVLAB_NO_UNROLL
    for (int first = 0; first < job.depth; first += kDepth) {
      finish_groups<kSlabs - 2>();
      __syncthreads();
      start(shared.ring[spent], first + (kSlabs - 1) * kDepth);
      multiply_slab<kByColumns>(shared.ring[current], sums);
      spent = current;
      current = current == kSlabs - 1 ? 0 : current + 1;
    }
  }

  template <bool kByColumns>
  WKVLAB_DEVICE static void multiply_slab(Slab& slab, Sums& sums) {
    WKVLAB_UNROLL
    for (int turn = 0; turn < kDepth / kTile / kParts; ++turn) {
      const int step = turn * kParts + part();
      Operand<T> x[kHigh];
      WKVLAB_UNROLL
      for (int i = 0; i < kHigh; ++i) x[i] = slab.x.template tile<Side::left>(top() + i, step);
      WKVLAB_UNROLL
      for (int j = 0; j < kWide; ++j) {
        const Operand<T> w =
            kByColumns ? slab.by_columns.template transposed_tile<Side::right>(step, left() + j)
                       : slab.by_rows.template tile<Side::right>(left() + j, step);
        WKVLAB_UNROLL
        for (int i = 0; i < kHigh; ++i) multiply_add<T>(sums[i][j], x[i], w);
      }
    }
  }

  WKVLAB_DEVICE void put(const Tile& tile, int i, int j) const {
    WKVLAB_UNROLL
    for (int e = 0; e < arch::kElements; e += arch::kRun == 1 ? 1 : 2) {
      auto* to = &shared.sums[part()][i * kTile + arch::row(e)][j * kTile + arch::column(e)];
      if constexpr (arch::kRun == 1) {
        assign(*to, tile.at[e]);
      } else if constexpr (kIsLargest) {
        *reinterpret_cast<std::uint32_t*>(to) = narrow_pair<T>(tile.at[e], tile.at[e + 1]);
      } else {
        store_pack<2, float>(to, {{tile.at[e], tile.at[e + 1]}});
      }
    }
  }

  /// Four results: the sums of the waves' parts, activated and rounded.
  WKVLAB_DEVICE Pack<T, 4> results(int row, int column) const {
    if constexpr (kIsLargest) {
      return load_pack<4>(&shared.sums[0][row][column]);
    } else {
      auto sums = load_pack<4>(&shared.sums[0][row][column]);
      WKVLAB_UNROLL
      for (int p = 1; p < kParts; ++p) {
        const auto four = load_pack<4>(&shared.sums[p][row][column]);
        WKVLAB_UNROLL
        for (int e = 0; e < 4; ++e) sums.at[e] += four.at[e];
      }
      if (job.activation != Activation::none) {
        WKVLAB_UNROLL
        for (float& sum : sums.at) sum = activate(job.activation, sum);
      }
      return bits_as<Pack<T, 4>>(Pack<std::uint32_t, 2>{
          {narrow_pair<T>(sums.at[0], sums.at[1]), narrow_pair<T>(sums.at[2], sums.at[3])}});
    }
  }

  WKVLAB_DEVICE void store_results() const {
    constexpr int kInRow = kSide / 4, kRowsAtOnce = kThreads / kInRow;
    const int column = threadIdx.x % kInRow * 4;
    const int count = job.width - first_column - column;
    const int rows = jobs.rows - first_row < kSide ? jobs.rows - first_row : kSide;
    const bool is_aligned = job.width % 4 == 0 && reinterpret_cast<std::uintptr_t>(job.y) % 8 == 0;
    int row = threadIdx.x / kInRow;
    T* y = job.y + Index{first_row + row} * job.width + first_column + column;
    WKVLAB_NO_UNROLL
    for (; row < rows && count > 0; row += kRowsAtOnce, y += kRowsAtOnce * job.width) {
      const auto four = results(row, column);
      if (is_aligned) {
        store_pack(reinterpret_cast<std::uint32_t*>(y), bits_as<Pack<std::uint32_t, 2>>(four));
        continue;
      }
      WKVLAB_UNROLL
      for (int e = 0; e < 4; ++e) {
        if (e < count) y[e] = four.at[e];
      }
    }
  }

  WKVLAB_DEVICE void run() const {
    Sums sums = {};
    if (job.by_columns) {
      add_up<true>(sums);
    } else {
      add_up<false>(sums);
    }
    __syncthreads();  // the sums take the ring's place
    WKVLAB_UNROLL
    for (int i = 0; i < kHigh * kWide; ++i) {
      put(sums[i / kWide][i % kWide], top() + i / kWide, left() + i % kWide);
    }
    __syncthreads();
    store_results();
  }
};

template <class T, int kSide>
__global__ void WKVLAB_LAUNCH_BOUNDS(kThreads, kSide == 128 ? 2 : 3)
    tiles(WKVLAB_BY_VALUE const Jobs<T> jobs) {
  if constexpr (kCompiledForMatrixCores) {
    const Job<T> job = jobs.begin();
    const unsigned block = blockIdx.x - job.first_block;
    const unsigned bands = (jobs.rows + kSide - 1) / kSide;  // of the same weights: run together
    Square<T, kSide>{jobs, job, block_shared<typename Square<T, kSide>::Shared>(),
                     static_cast<int>(block % bands) * kSide,
                     static_cast<int>(block / bands) * kSide}
        .run();
  }
}

Index squares(const Product& product, int side) {
  return ceil_div(product.rows(), side) * ceil_div(product.width(), side);
}

template <class T, int kSide>
void multiply_in(const Products& products, const Context& context) {
  const auto jobs = Jobs<T>::of(products, [](const Product& each) { return squares(each, kSide); });
  launch_early<typename Square<T, kSide>::Shared>(context, tiles<T, kSide>, jobs.blocks, kThreads,
                                                  jobs);
}

/// Larger squares read less from the cache, if there are enough of them to fill the card.
template <class T>
void multiply_as(const Call& call, const Products& products, const Context& context) {
  const auto fills_card = [&](int side) {
    Index blocks = 0;
    for (const Product& product : products) blocks += squares(product, side);
    return products[0].rows() > side / 2 && 2 * blocks >= card(call).multiprocessors;
  };
  const auto is_plain = [](const Product& each) { return each.activation == Activation::none; };
  if (fills_card(128) && std::ranges::all_of(products, is_plain)) {
    return multiply_in<T, 128>(products, context);
  }
  (fills_card(64) ? multiply_in<T, 64> : multiply_in<T, 32>)(products, context);
}

void multiply(const Call& call, const Products& products, const Context& context) {
  if (call.dtype == DType::bfloat16) return multiply_as<Bfloat16>(call, products, context);
  multiply_as<Float16>(call, products, context);
}

std::string refusal(const Call& call) {
  return size_of(call.dtype) != 2 ? "it takes only bfloat16 and float16" : refuse_unpacked(call);
}

Kernel kernel(std::string_view op) {
  return {.op = op,
          .run = run_stages<multiply>,
          .refusal = refusal,
          .suits = [](const Call& call) { return call.sizes.B * call.sizes.T > 2; },
          .name = "tiles",
          .rank = 40,
          .needs = Hardware::matrix_cores};
}

const Registration for_linear(backend(), kernel("linear"));
const Registration for_projections(backend(), kernel("rwkv7_projections"));

}  // namespace
}  // namespace wkvlab::WKVLAB_TARGET::linear
