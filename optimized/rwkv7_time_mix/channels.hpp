// How the stages around wkv7 share out their work on a GPU. A few neighbouring lanes take a head
// through some of the steps. Each keeps to its own channels, so the weights and the sums of their
// gradients stay in its registers.
//
// The call's own arrays read as zeros at a masked step. What wkv7 wrote there then passes through:
// zeros, or NaN in a sequence whose indices were invalid.
#pragma once

#include <utility>

#include "optimized/gpu/backend.hpp"
#include "optimized/gpu/divider.hpp"
#include "optimized/gpu/fast_math.hpp"
#include "optimized/gpu/fast_roots.hpp"
#include "optimized/gpu/weight_runs.hpp"
#include "optimized/rwkv7_time_mix/staged.hpp"

namespace wkvlab::WKVLAB_TARGET::stages {

using wkvlab::rwkv7_time_mix::ForInputs;

inline constexpr int kThreads = 128;
inline constexpr int kLargestPackedHead = 128, kLargestHead = 256;

/// An array [B,T,H,N] between the stages, or a result. It is dense, and so smaller than a View.
struct Dense {
  void* data;
  int channels;  ///< 0 if it is absent.
  DType dtype;

  static Dense of(const View& view) {
    return {view.data, view.rank == 4 ? static_cast<int>(view.shape[3]) : 0, view.dtype};
  }
  WKVLAB_DEVICE View view() const { return {.data = data, .dtype = dtype}; }
};

/// wkv7's inputs or their gradients, and its output or that one's cotangent.
struct Recurrence {
  Dense r, k, v, w, a, b, y;

  static Recurrence of(const Inputs& in, const View& y) {
    return {Dense::of(in.r), Dense::of(in.k), Dense::of(in.v), Dense::of(in.w),
            Dense::of(in.a), Dense::of(in.b), Dense::of(y)};
  }
};

struct Problem {
  Index rows, H;  ///< B·T, and the heads in each.
  Divider T, heads;
  int K, V;
  double eps;
  ForInputs<View> in;
  View mask, dy;
  Dense read;   ///< wkv7's output.
  Index parts;  ///< Of the rows. A thread takes one in every so many.
  int lanes = 0;
  runs::Packing weights = runs::Packing::none;

  Problem(const Call& call, const Call& inner, Index parts)
      : rows(call.sizes.B * call.sizes.T),
        H(call.sizes.H),
        T(call.sizes.T),
        heads(H),
        K(static_cast<int>(call.sizes.K)),
        V(static_cast<int>(call.sizes.V)),
        eps(call.setting("eps")),
        in(ForInputs<View>::of(call.in, [](const View& view) { return view; })),
        mask(call.mask),
        dy(call.pass == Pass::backward ? call.d_out.y : View{}),
        read(Dense::of(inner.out.y)),
        parts(parts),
        weights(runs::packing_of(call.dtype, {&in.w0, &in.a0, &in.k_k, &in.k_a, &in.r_k,
                                              &in.norm_weight, &in.norm_bias, &in.v0})) {}
};

template <class Run>
struct Weights {
  Run w0, a0, k_k, k_a, r_k, norm_weight, norm_bias, v0;
};

/// A thread's channels of one head. Past the head's last channel, everything is zero.
template <class Layout>
struct Channels {
  using Sum = typename Layout::Sum;
  using Run = typename Layout::Numbers;
  using Raw = typename Layout::Raw;

  static constexpr int kMostLanes =
      (Layout::kIsPacked ? kLargestPackedHead : kLargestHead) / Layout::kChannels;

  const Problem& p;
  Index part, h;
  Index row = 0;  ///< Of the step in hand. It may be past the last.
  int c;

  WKVLAB_DEVICE explicit Channels(const Problem& problem) : p(problem) {
    const Quotient head =
        p.heads(Index{blockIdx.x} * (kThreads / p.lanes) + thread_index() / p.lanes);
    c = thread_index() % p.lanes * Layout::kChannels;
    h = head.rest;
    part = head.whole;
  }

  WKVLAB_DEVICE Weights<Run> weights() const {
    return runs::with_weight_layout<Layout>(p.weights, [&]<class Own>(Own) -> Weights<Run> {
      const auto read = [&](const View& view) {
        const int count = static_cast<int>(view.shape[1]) - c;
        typename Own::Raw raw{};
        if (count > 0) raw = Own::fetch(view, view.offset(h, c), view.strides[1], count);
        return Own::widened(raw);
      };
      const auto& in = p.in;
      return {read(in.w0),  read(in.a0),          read(in.k_k),       read(in.k_a),
              read(in.r_k), read(in.norm_weight), read(in.norm_bias), read(in.v0)};
    });
  }

  /// Calls `visit` for each step, with a run from each of the arrays. With `kAhead`, the next
  /// step's are on their way from memory meanwhile. Every lane takes all the steps, since it has a
  /// part in its neighbours' sums.
  template <bool kAhead = false, class Visit, class... Arrays>
  WKVLAB_DEVICE void for_each_step(Visit visit, const Arrays&... arrays) {
    using Loads = Pack<Raw, sizeof...(Arrays)>;
    const auto fetch_all = [&](Index of_row) {
      const Place place = place_of(of_row);
      return Loads{{fetch(place, arrays)...}};
    };
    const Index first = part < p.parts ? part : p.rows;
    Loads next{};
    if constexpr (kAhead) next = fetch_all(first);
    WKVLAB_NO_UNROLL
    for (Index done = 0; done < p.rows; done += p.parts) {
      row = first + done;
      Loads now = next;
      if constexpr (kAhead) {
        next = fetch_all(row + p.parts);
      } else {
        now = fetch_all(row);
      }
      [&]<std::size_t... kIndices>(std::index_sequence<kIndices...>) {
        visit(Layout::widened(now.at[kIndices])...);
      }(std::index_sequence_for<Arrays...>{});
    }
  }

  WKVLAB_DEVICE void write(const Dense& array, const Run& run) const {
    const int count = array.channels - c;
    if (row < p.rows && count > 0)
      Layout::write(array.view(), offset(row, array.channels), 1, count, run);
  }

  WKVLAB_DEVICE Sum sum(const Run& run) const {
    Sum sum = run.total();
    WKVLAB_UNROLL
    for (int distance = 1; distance < kMostLanes; distance *= 2) {
      const Sum other = shuffle_xor(sum, distance);  // with no branch, several sums can overlap
      sum += distance < p.lanes ? other : 0;
    }
    return sum;
  }
  WKVLAB_DEVICE Sum mean_over_values(const Run& run) const {
    return sum(run) * fast_reciprocal(static_cast<Sum>(p.V));
  }

  /// Turns wkv7's output into z, and returns the factor by which it was scaled.
  WKVLAB_DEVICE Sum standardize(Run& y) const {
    y = (y - mean_over_values(y)).first(p.V - c);
    const Sum scale = fast_rsqrt(mean_over_values(y * y) + static_cast<Sum>(p.eps));
    y = y * scale;
    return scale;
  }

 private:
  struct Place {
    Index row;
    Quotient step;  ///< The batch row, and t.
    bool is_active;
  };

  WKVLAB_DEVICE Place place_of(Index of_row) const {
    Place place{of_row, {}, of_row < p.rows};
    if (p.mask || !Layout::kIsPacked) place.step = p.T(of_row);
    if (p.mask && place.is_active)
      place.is_active = read_index(p.mask, p.mask.offset(place.step.whole, place.step.rest)) != 0;
    return place;
  }

  /// Packed arrays are dense, and have as many values as keys, so they share this.
  WKVLAB_DEVICE Index offset(Index of_row, int channels) const {
    return (of_row * p.H + h) * (Layout::kIsPacked ? p.K : channels) + c;
  }
  WKVLAB_DEVICE Raw fetch(const Place& place, const View& view) const {
    const int count = static_cast<int>(view.shape[3]) - c;
    const Index at = Layout::kIsPacked ? offset(place.row, p.K)
                                       : view.offset(place.step.whole, place.step.rest, h, c);
    Raw raw{};
    if (place.is_active && count > 0) raw = Layout::fetch(view, at, view.strides[3], count);
    return raw;
  }
  WKVLAB_DEVICE Raw fetch(const Place& place, const Dense& array) const {
    const int count = array.channels - c;
    Raw raw{};
    if (place.row < p.rows && count > 0)
      raw = Layout::fetch(array.view(), offset(place.row, array.channels), 1, count);
    return raw;
  }
};

}  // namespace wkvlab::WKVLAB_TARGET::stages
