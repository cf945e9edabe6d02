// The names in which an op writes its chunked algebra, as optimized/wkv7/chunked.hpp does.
//
// A key either reads the state or writes to it, and they come in pairs. r reads the output, and k
// writes v. An op with the rank-one term b aᵀ has a second pair: a reads z, and b writes it. If v
// only goes into z, as in the delta rule, the algebra says `kWritesV = false` and has no key k.
#pragma once

#include "optimized/gpu/band.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked {

/// Which state a step reads: the one before its own update, or the one after it.
enum class Reads : bool { before, after };

struct Names {
  enum Key : std::uint8_t { r, k, a, b };
  /// What goes with each key: the values that a writer writes, or the gradient of what a reader
  /// read.
  enum Value : std::uint8_t { dY, V, dZ, Z };
};

using Key = Names::Key;
using Value = Names::Value;

/// The keys of one band of a chunk, or their gradients. `u` is for an algebra with a bonus.
struct Keys {
  Band r, k, a, b, u;

  WKVLAB_DEVICE Band& operator[](Key key) {
    if (key == Key::r) return r;
    if (key == Key::k) return k;
    if (key == Key::a) return a;
    return b;
  }
};

template <class Algebra>
inline constexpr int kPairs = Algebra::kRankOne ? 2 : 1;

/// The first pair that has a writer.
template <class Algebra>
inline constexpr int kFirstWriter = 0;
template <class Algebra>
  requires(!Algebra::kWritesV)
inline constexpr int kFirstWriter<Algebra> = 1;

WKVLAB_DEVICE constexpr Key reader(int pair) { return static_cast<Key>(2 * pair); }
WKVLAB_DEVICE constexpr Key writer(int pair) { return static_cast<Key>(2 * pair + 1); }
WKVLAB_DEVICE constexpr int pair_of(Key key) { return key / 2; }
WKVLAB_DEVICE constexpr bool is_reader(Key key) { return key % 2 == 0; }

template <class Algebra>
WKVLAB_DEVICE constexpr bool reads_after(Key key) {
  return is_reader(key) && Algebra::reads(key) == Reads::after;
}

/// An a that reads after its own step's decay still comes before that step's writes.
template <class Algebra>
WKVLAB_DEVICE constexpr bool sees_own_step(Key key) {
  return key == Key::r && reads_after<Algebra>(key);
}

/// Calls visit(key) for each key, which is a constant once the loop is unrolled.
template <class Algebra, class Visit>
WKVLAB_DEVICE void for_each_key(Visit visit) {
  WKVLAB_UNROLL
  for (int i = 0; i < 2 * kPairs<Algebra>; ++i) {
    if (i != Key::k || kFirstWriter<Algebra> == 0) visit(static_cast<Key>(i));
  }
}

/// Calls visit(n, m) for the reader of pair n against the writer of pair m.
template <class Algebra, class Visit>
WKVLAB_DEVICE void for_each_score(Visit visit) {
  constexpr int N = kPairs<Algebra>;
  WKVLAB_UNROLL
  for (int i = 0; i < N * N; ++i) {
    if (i % N >= kFirstWriter<Algebra>) visit(i / N, i % N);
  }
}

/// Of scores (t, s), those by which a reader at step t sees a writer at step s.
template <class Algebra>
WKVLAB_DEVICE Tile only_visible(const Tile& scores, Key reader) {
  return only_where(scores,
                    [&](int t, int s) { return sees_own_step<Algebra>(reader) ? s <= t : s < t; });
}

}  // namespace wkvlab::WKVLAB_TARGET::chunked
