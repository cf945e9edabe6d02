#include "optimized/simd/gemm.hpp"

#include "optimized/simd/dispatch.hpp"
#include "optimized/simd/threads.hpp"

namespace wkvlab::simd::gemm {
namespace {

// A task finds up to kRows × kColumns sums. A strip of Y stays in the first cache while a band of X
// goes past it, and a band of X in the second while all the strips do.
constexpr Index kRows = 768;
constexpr Index kColumns = 256;

template <class T>
class Task {
 public:
  Task(const Product<T>& product, const Routines<T>& vector, Arena& scratch)
      : product_(product),
        vector_(vector),
        x_(scratch.take<T>(pitch_for(kBand) * pitch_for(kDepth))),
        y_(scratch.take<T>(pitch_for(kDepth) * pitch_for(kColumns))),
        spare_(scratch.take<T>(pitch_for(kDepth) * pitch_for(kColumns))),
        sums_(scratch.take<T>(kRows * pitch_for(kColumns))) {}

  void run(Index part, Columns rows, Columns columns, Columns depth) {
    const Index pitch = pitch_for(columns.count);
    if (depth.count == 0) std::fill_n(sums_, rows.count * pitch, T(0));
    for (Index done = 0; done < depth.count; done += kDepth) {
      const Columns step{depth.first + done, std::min(kDepth, depth.count - done)};
      load(product_.y, Along::rows, step, columns, y_);
      for (Index top = 0; top < rows.count; top += kBand) {
        const Columns band{rows.first + top, std::min(kBand, rows.count - top)};
        load(product_.x, Along::depth, band, step, x_);
        add_band(band.count, columns.count, step.count, sums_ + top * pitch, done > 0);
      }
    }
    for (Index i = 0; i < rows.count; ++i) {
      product_.store(part, rows.first + i, columns, sums_ + i * pitch);
    }
  }

 private:
  /// Fills `to` with these lines of an operand, as they would be if it ran along `wanted`.
  void load(const Factor<T>& factor, Along wanted, Columns lines, Columns range, T* to) const {
    const bool transposes = factor.along != wanted;
    if (transposes) std::swap(lines, range);
    const Index pitch = pitch_for(range.count);
    for (Index i = 0; i < lines.count; ++i) {
      factor.load(lines.first + i, range, (transposes ? spare_ : to) + i * pitch);
    }
    if (transposes) vector_.transpose(spare_, pitch_for(lines.count), pitch, to);
  }

  void add_band(Index rows, Index columns, Index depth, T* sums, bool has_sums) const {
    const Index pitch = pitch_for(columns);
    const Index width = round_up(columns, vector_.lanes);
    const Index strip = strip_for(vector_);
    Lookahead nothing;
    for (Index left = 0; left < width; left += strip) {
      const Rows<T> out{sums + left, pitch};
      vector_.multiply({rows,
                        std::min(strip, width - left),
                        depth,
                        x_,
                        pitch_for(depth),
                        1,
                        {y_ + left, pitch},
                        out,
                        has_sums ? out : Rows<T>{},
                        kOnes<T>.data()},
                       nothing);
    }
  }

  const Product<T>& product_;
  const Routines<T>& vector_;
  T *x_, *y_, *spare_, *sums_;
};

}  // namespace

Index parts_for(Index rows, Index columns, Index depth) {
  constexpr Index kTasks = 16;
  const Index blocks = std::max<Index>(divide_up(rows, kRows) * divide_up(columns, kColumns), 1);
  return std::max<Index>(1, std::min(kTasks / blocks, depth / (4 * kDepth)));
}

template <class T>
void multiply(const Product<T>& p) {
  if (p.rows == 0 || p.columns == 0) return;
  const Routines<T>& vector = routines<T>();
  const int threads = threads_for(static_cast<double>(p.rows) * static_cast<double>(p.columns) *
                                  static_cast<double>(p.depth));
  const Index across = divide_up(p.columns, kColumns);
  const Index wanted = threads > 1 ? divide_up(Index{2} * threads, across * p.parts) : 1;
  const Index down = std::clamp(wanted, divide_up(p.rows, kRows), divide_up(p.rows, kBand));
  const Index height = round_up(divide_up(p.rows, down), 6);
  const Index width = round_up(divide_up(p.columns, across), kMostLanes);

  Arena sizing;
  const Task<T> sized(p, vector, sizing);
  parallel_for(threads, p.parts * down * across, sizing.used(), [&](Index i, Arena scratch) {
    const Index part = i / (down * across);
    Task<T>(p, vector, scratch)
        .run(part, nth_range(i % down, height, p.rows),
             nth_range(i / down % across, width, p.columns),
             nth_range(part, divide_up(p.depth, p.parts), p.depth));
  });
}

template void multiply(const Product<float>&);
template void multiply(const Product<double>&);

}  // namespace wkvlab::simd::gemm
