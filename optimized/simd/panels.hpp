// A matrix that multiplies a few rows at a time, again and again. It is laid out once, in the order
// in which those products read it.
#pragma once

#include "optimized/runtime/context.hpp"
#include "optimized/simd/gemm.hpp"

namespace wkvlab::simd {

/// T is float or double.
template <class T>
class Panels {
 public:
  /// A product covers one panel of `panel` columns, or the narrower last one. Both `columns` and
  /// `panel` are multiples of kMostLanes.
  Panels(Arena& workspace, Index depth, Index columns, Index panel);

  /// Takes the matrix as the Y of a gemm::Product.
  void fill(const gemm::Factor<T>& y) const;

  /// out = x · these columns, or out += that. There are at most gemm::kBand rows.
  void multiply(Index rows, Rows<const T> x, Columns columns, Rows<T> out, bool adds,
                Lookahead& lookahead) const;

 private:
  template <class Visit>
  void for_each_block(const Routines<T>& vector, Columns columns, Visit visit) const;

  Index depth_, columns_, panel_;
  T* data_;
};

}  // namespace wkvlab::simd
