#include "optimized/simd/panels.hpp"

#include "optimized/simd/threads.hpp"

namespace wkvlab::simd {

template <class T>
Panels<T>::Panels(Arena& workspace, Index depth, Index columns, Index panel)
    : depth_(depth),
      columns_(columns),
      panel_(panel),
      data_(take_aligned<T>(workspace, round_up(depth, kMostLanes) * columns)) {}

/// Calls visit(a range of the depth, a strip of the columns, their dense block).
template <class T>
template <class Visit>
void Panels<T>::for_each_block(const Routines<T>& vector, Columns columns, Visit visit) const {
  const Index strip = gemm::strip_for(vector);
  T* block = data_ + round_up(depth_, kMostLanes) * columns.first;
  for (Index done = 0; done < depth_; done += gemm::kDepth) {
    const Columns step{done, std::min(gemm::kDepth, depth_ - done)};
    for (Index left = 0; left < columns.count; left += strip) {
      const Index width = std::min(strip, columns.count - left);
      visit(step, Columns{columns.first + left, width}, block);
      block += round_up(step.count, kMostLanes) * width;
    }
  }
}

template <class T>
void Panels<T>::fill(const gemm::Factor<T>& y) const {
  const Routines<T>& vector = routines<T>();
  const Index spare_size = gemm::kDepth * gemm::strip_for(vector);
  const auto fill_panel = [&](Index i, Arena scratch) {
    T* spare = scratch.take<T>(spare_size);
    const auto fill_block = [&](Columns step, Columns strip, T* block) {
      if (y.along == gemm::Along::rows) {
        for (Index k = 0; k < step.count; ++k)
          y.load(step.first + k, strip, block + k * strip.count);
        return;
      }
      const Index pitch = round_up(step.count, kMostLanes);
      for (Index j = 0; j < strip.count; ++j) y.load(strip.first + j, step, spare + j * pitch);
      vector.transpose(spare, strip.count, pitch, block);
    };
    for_each_block(vector, nth_range(i, panel_, columns_), fill_block);
  };
  parallel_for(threads_for(16 * static_cast<double>(depth_ * columns_)),
               divide_up(columns_, panel_), spare_size * Index{sizeof(T)}, fill_panel);
}

template <class T>
void Panels<T>::multiply(Index rows, Rows<const T> x, Columns columns, Rows<T> out, bool adds,
                         Lookahead& lookahead) const {
  const Routines<T>& vector = routines<T>();
  for_each_block(vector, columns, [&](Columns step, Columns strip, T* block) {
    const Rows<T> sums{out.data + (strip.first - columns.first), out.stride};
    vector.multiply({rows,
                     strip.count,
                     step.count,
                     x.data + step.first,
                     x.stride,
                     1,
                     {block, strip.count},
                     sums,
                     adds || step.first > 0 ? sums : Rows<T>{},
                     gemm::kOnes<T>.data()},
                    lookahead);
  });
}

template class Panels<float>;
template class Panels<double>;

}  // namespace wkvlab::simd
