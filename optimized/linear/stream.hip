// The rung for a row or two. Arithmetic is free here, and all that counts is to keep many loads in
// flight. Each row of x has blocks of its own, and each result is summed within one block.
//
// Where the weights lie by columns, those that meet an input of zero are not read. After a squared
// ReLU that is most of them.

#include "optimized/linear/jobs.hpp"

namespace wkvlab::WKVLAB_TARGET::linear {
namespace {

constexpr int kThreads = 512;
/// Enough for a shallow matrix by columns, and the next kernel then has room to start early.
constexpr int kFewThreads = 128, kShallow = 256;
constexpr int kResultsByRows = 16;  ///< For each block.
constexpr int kMostPacks = 4;       ///< Of columns, side by side in a block.
constexpr int kAhead = 4;           ///< Loads that a thread has in flight.

template <class T>
constexpr int kPack = 16 / sizeof(T);

using Words = Pack<std::uint32_t, 4>;

template <class T>
WKVLAB_DEVICE Words load_words(const T* from) {
  return load_pack<4>(reinterpret_cast<const std::uint32_t*>(from));
}

/// For weights that are read once: the cache drops them first, and keeps what else a step needs.
template <class T>
WKVLAB_DEVICE Words load_passing(const T* from) {
#if defined(__CUDA_ARCH__)
  return bits_as<Words>(__ldcs(reinterpret_cast<const uint4*>(from)));
#else
  return load_words(from);
#endif
}

/// log₂ of the packs of columns that lie side by side in a block. A deep matrix needs all the
/// block's threads for its depth, and all the blocks that it can have.
WKVLAB_HOST_DEVICE constexpr int log_packs_for(Index depth) { return depth <= 512 ? 2 : 1; }

struct Sums {
  float of_wave[kThreads / kWaveSize][kMostPacks * 8];
};

template <class T>
WKVLAB_DEVICE float element(const Words& words, int i) {
  if constexpr (std::is_same_v<T, float>) {
    return bits_as<float>(words.at[i]);
  } else if constexpr (std::is_same_v<T, Bfloat16>) {
    return bits_as<float>(i % 2 == 0 ? words.at[i / 2] << 16 : words.at[i / 2] & 0xffff0000U);
  } else {
    return widen(T{static_cast<std::uint16_t>(words.at[i / 2] >> (i % 2 * 16))});
  }
}

/// A wave takes a row of the weights, and makes one result.
template <class T>
WKVLAB_DEVICE void by_rows(const Job<T>& job, const T* x, T* y, int block) {
  constexpr int kStep = kWaveSize * kPack<T>;
  for (int i = wave_index(); i < kResultsByRows; i += kThreads / kWaveSize) {
    const int n = block * kResultsByRows + i;
    if (n >= job.width) return;
    const T* weights = job.weight + n * job.weight_stride;
    float sum = 0;
    WKVLAB_NO_UNROLL
    for (int first = lane_index() * kPack<T>; first < job.depth; first += kAhead * kStep) {
      Words w[kAhead] = {};
      Words inputs[kAhead] = {};
      WKVLAB_UNROLL
      for (int j = 0; j < kAhead; ++j) {
        if (first + j * kStep < job.depth) w[j] = load_passing(weights + first + j * kStep);
        if (first + j * kStep < job.depth) inputs[j] = load_words(x + first + j * kStep);
      }
      WKVLAB_UNROLL
      for (int j = 0; j < kAhead; ++j) {
        WKVLAB_UNROLL
        for (int e = 0; e < kPack<T>; ++e) sum += element<T>(w[j], e) * element<T>(inputs[j], e);
      }
    }
    sum = sum_over_lanes(sum, kWaveSize);
    if (lane_index() == 0) y[n] = narrow<T>(activate(job.activation, sum));
  }
}

/// Up to 32 inputs that one thread answers for: runs of a pack, `stride` apart.
template <class T>
class Active {
 public:
  static constexpr int kRuns = 4;

  WKVLAB_DEVICE Active(const T* x, int first, int stride, int depth)
      : first_(first), stride_(stride) {
    Words runs[kRuns] = {};
    WKVLAB_UNROLL
    for (int j = 0; j < kRuns; ++j) {
      if (first + j * stride < depth) runs[j] = load_words(x + first + j * stride);
    }
    WKVLAB_UNROLL
    for (int i = 0; i < kRuns * kPack<T>; ++i) {
      if (element<T>(runs[i / kPack<T>], i % kPack<T>) != 0) bits_ |= 1U << i;
    }
  }

  WKVLAB_DEVICE bool any() const { return bits_ != 0; }

  /// The position of the next input that is not zero.
  WKVLAB_DEVICE int take() {
#if defined(__CUDA_ARCH__)
    const int i = __ffs(static_cast<int>(bits_)) - 1;
#else
    const int i = __builtin_ctz(bits_ | 1U << 31);
#endif
    bits_ &= bits_ - 1;
    return first_ + i / kPack<T> * stride_ + i % kPack<T>;
  }

 private:
  int first_, stride_;
  std::uint32_t bits_ = 0;
};

/// Blocks read narrow strips of the columns, and memory is faster for whole ones. So each asks the
/// cache for the active columns in its share of the depth, unless they are many.
template <class T>
WKVLAB_DEVICE void prefetch_active(const Job<T>& job, const T* x, int block, int share) {
  if (wave_index() * kWaveSize >= share) return;
  const int c = block * share + thread_index();
  const bool is_active = thread_index() < share && c < job.depth && widen(x[c]) != 0;
  if (sum_over_lanes(is_active ? 1 : 0, kWaveSize) <= kWaveSize / 4 && is_active) {
    prefetch_range(job.weight + c * job.weight_stride, job.width * static_cast<int>(sizeof(T)));
  }
}

/// A thread takes a pack of results, and some of the inputs.
template <class T>
WKVLAB_DEVICE void by_columns(const Job<T>& job, const T* x, T* y, int block) {
  const int log_packs = log_packs_for(job.depth);
  const int packs = 1 << log_packs;
  const int pack = thread_index() & (packs - 1);
  const int n = (block * packs + pack) * kPack<T>;
  const int stride = static_cast<int>(blockDim.x >> log_packs) * kPack<T>;

  float sums[kPack<T>] = {};
  WKVLAB_NO_UNROLL
  for (int first = (thread_index() >> log_packs) * kPack<T>; first < job.depth && n < job.width;
       first += Active<T>::kRuns * stride) {
    Active<T> active(x, first, stride, job.depth);
    while (active.any()) {
      Words w[kAhead * 2] = {};
      T inputs[kAhead * 2] = {};
      WKVLAB_UNROLL
      for (int j = 0; j < kAhead * 2; ++j) {
        const bool wanted = active.any();
        const int c = active.take();
        if (wanted) w[j] = load_words(job.weight + c * job.weight_stride + n);
        if (wanted) inputs[j] = x[c];
      }
      WKVLAB_UNROLL
      for (int j = 0; j < kAhead * 2; ++j) {
        WKVLAB_UNROLL
        for (int e = 0; e < kPack<T>; ++e) sums[e] += widen(inputs[j]) * element<T>(w[j], e);
      }
    }
  }

  auto& shared = block_shared<Sums>();
  for (int distance = kWaveSize / 2; distance >= packs; distance /= 2) {
    WKVLAB_UNROLL
    for (float& sum : sums) sum += shuffle_xor(sum, distance);
  }
  if (lane_index() < packs) {
    WKVLAB_UNROLL
    for (int e = 0; e < kPack<T>; ++e) shared.of_wave[wave_index()][pack * kPack<T> + e] = sums[e];
  }
  __syncthreads();
  const int result = block * packs * kPack<T> + thread_index();
  if (thread_index() >= packs * kPack<T> || result >= job.width) return;
  float sum = 0;
  WKVLAB_UNROLL
  for (int i = 0; i < kThreads / kWaveSize; ++i) {
    if (i * kWaveSize < static_cast<int>(blockDim.x)) sum += shared.of_wave[i][thread_index()];
  }
  y[result] = narrow<T>(activate(job.activation, sum));
}

template <class T>
__global__ void WKVLAB_LAUNCH_BOUNDS(kThreads, 2) stream(WKVLAB_BY_VALUE const Jobs<T> jobs) {
  const Job<T> job = jobs.begin();
  const int block = static_cast<int>(blockIdx.x) - job.first_block;
  const int row = block % jobs.rows;
  const T* x = jobs.x_row(job, row);
  T* y = job.y + Index{row} * job.width;
  const int columns = block / jobs.rows;
  wait_for_earlier_kernels();
  if (!job.by_columns) return by_rows(job, x, y, columns);
  if (job.lines_ahead == 0) prefetch_active(job, x, columns, job.share * jobs.rows);
  by_columns(job, x, y, columns);
}

template <class T>
Index blocks_of(const Product& product) {
  const Index results =
      has_packed_rows(product.weight) ? kResultsByRows : kPack<T> << log_packs_for(product.depth());
  return product.rows() * ceil_div(product.width(), results);
}

template <class T>
void multiply_as(const Products& products, const Context& context) {
  const auto jobs = Jobs<T>::of(products, blocks_of<T>);
  const bool are_shallow = std::ranges::all_of(products, [](const Product& each) {
    return !has_packed_rows(each.weight) && each.depth() <= kShallow;
  });
  launch_early<Sums>(context, stream<T>, jobs.blocks, are_shallow ? kFewThreads : kThreads, jobs);
}

void multiply(const Call& call, const Products& products, const Context& context) {
  if (call.dtype == DType::bfloat16) return multiply_as<Bfloat16>(products, context);
  if (call.dtype == DType::float16) return multiply_as<Float16>(products, context);
  multiply_as<float>(products, context);
}

std::string refusal(const Call& call) {
  return call.dtype == DType::float64 ? "it has no float64" : refuse_unpacked(call);
}

Kernel kernel(std::string_view op) {
  return {.op = op, .run = run_stages<multiply>, .refusal = refusal, .name = "stream", .rank = 30};
}

const Registration for_linear(backend(), kernel("linear"));
const Registration for_projections(backend(), kernel("rwkv7_projections"));

}  // namespace
}  // namespace wkvlab::WKVLAB_TARGET::linear
