#include "optimized/simd/gemm.hpp"

#include <limits>

#include "optimized/simd/threads.hpp"

namespace wkvlab::simd::gemm {
namespace {

// A task finds up to kRows × kColumns sums. A strip of Y stays in the first cache while a band of X
// goes past it, and a band of X in the second while all the strips do.
constexpr Index kRows = 768;
constexpr Index kColumns = 256;

/// At most `length` of a range, from `offset` on.
Columns within(Columns range, Index offset, Index length) {
  return {range.first + offset, std::clamp<Index>(range.count - offset, 0, length)};
}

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
      const Columns step = within(depth, done, kDepth);
      load(product_.y, Along::rows, step, columns, y_);
      for (Index top = 0; top < rows.count; top += kBand) {
        const Columns band = within(rows, top, kBand);
        load(product_.x, Along::depth, band, step, x_);
        const bool is_last = top + kBand >= rows.count;
        Lookahead next = foresee(within(rows, is_last ? 0 : top + kBand, kBand),
                                 is_last ? within(depth, done + kDepth, kDepth) : step);
        add_band(band.count, columns.count, step.count, sums_ + top * pitch, done > 0, next);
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

  Lookahead foresee(Columns band, Columns step) const {
    Lookahead lookahead;
    const auto [data, stride] = product_.x.stored;
    if (data == nullptr || step.count == 0) return lookahead;
    if (product_.x.along == Along::rows) std::swap(band, step);
    lookahead.add(data + band.first * stride + step.first, stride, step.count, band.count);
    return lookahead;
  }

  void add_band(Index rows, Index columns, Index depth, T* sums, bool has_sums,
                Lookahead& lookahead) const {
    const Index pitch = pitch_for(columns);
    const Index width = round_up(columns, vector_.lanes);
    const Index strip = strip_for(vector_);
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
                       lookahead);
    }
  }

  const Product<T>& product_;
  const Routines<T>& vector_;
  T *x_, *y_, *spare_, *sums_;
};

struct Grid {
  Index height, width;  ///< Of a task.
  Index down, across;
};

/// The cut that should end soonest. Small tasks share out evenly, but load more for what they add.
Grid choose_grid(Index rows, Index columns, Index parts, Index strip, int threads) {
  constexpr double kLoad = 40;  // the multiply-adds that take as long as loading a number
  Grid best{};
  double least = std::numeric_limits<double>::infinity();
  for (Index widest = kColumns; widest >= 64; widest -= 64) {
    const Index across = divide_up(columns, widest);
    const Index width = round_up(divide_up(columns, across), across > 1 ? strip : kMostLanes);
    for (Index i = 0; i < threads; ++i) {
      const Index height = round_up(divide_up(rows, divide_up(rows, kRows) + i), 6);
      const Index down = divide_up(rows, height);
      // Half a task is allowed for a thread that is slow or late.
      const double turns =
          static_cast<double>(divide_up(parts * down * across, threads)) + (threads > 1 ? 0.5 : 0);
      const double time = turns * (static_cast<double>(height * width) +
                                   kLoad * static_cast<double>(height + width));
      if (time >= least) continue;
      least = time;
      best = {height, width, down, divide_up(columns, width)};
    }
  }
  return best;
}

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
  const Grid grid = choose_grid(p.rows, p.columns, p.parts, strip_for(vector), threads);
  const Index blocks = grid.down * grid.across;

  Arena sizing;
  const Task<T> sized(p, vector, sizing);
  parallel_for(threads, p.parts * blocks, sizing.used(), [&](Index i, Arena scratch) {
    const Index part = i / blocks;
    Task<T>(p, vector, scratch)
        .run(part, nth_range(i % grid.down, grid.height, p.rows),
             nth_range(i % blocks / grid.down, grid.width, p.columns),
             nth_range(part, divide_up(p.depth, p.parts), p.depth));
  });
}

template void multiply(const Product<float>&);
template void multiply(const Product<double>&);

}  // namespace wkvlab::simd::gemm
