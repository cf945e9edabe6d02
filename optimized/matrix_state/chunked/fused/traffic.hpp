// How a fused kernel walks its segments, and moves their chunks between device memory and their
// slots in shared memory.
#pragma once

#include "optimized/matrix_state/chunked/fused/table.hpp"
#include "optimized/matrix_state/chunked/plain_arrays.hpp"
#include "optimized/matrix_state/chunked/sweep/walk.hpp"

namespace wkvlab::WKVLAB_TARGET::chunked::fused {

/// start_copy, with four of `word` in place of zeros.
WKVLAB_DEVICE void copy_or_fill(void* shared, const void* from, bool wanted, std::uint32_t word) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  asm volatile(
      "{ .reg .pred wanted; setp.ne.b32 wanted, %2, 0;"
      "@wanted cp.async.cg.shared.global [%0], [%1], 16;"
      "@!wanted st.shared.v4.b32 [%0], {%3, %3, %3, %3}; }" ::"r"(
          static_cast<unsigned>(__cvta_generic_to_shared(shared))),
      "l"(from), "r"(static_cast<int>(wanted)), "r"(word));
#else
  if (wanted) return start_copy(shared, from, true);
  *static_cast<Words*>(shared) = {{word, word, word, word}};
#endif
}

/// A word of the w for which λ is 1: that is 0 in the log form, and otherwise −∞.
template <class Element>
WKVLAB_DEVICE std::uint32_t without_decay(Decay form) {
  if (form == Decay::log) return 0;
  if (std::is_same_v<Element, float>) return 0xff800000;
  return std::is_same_v<Element, Float16> ? 0xfc00fc00 : 0xff80ff80;
}

/// The steps of a chunk.
struct ChunkSteps {
  int chunk;        ///< Counted from the start of the span.
  int count;        ///< It may be below 0 or above 16.
  unsigned active;  ///< Bit t is set if step t exists and is not masked.

  WKVLAB_DEVICE bool has(int t) const { return t < count; }
  WKVLAB_DEVICE bool is_active(int t) const { return (active >> t & 1U) != 0; }
};

/// The same of a segment, or of half of one.
struct Extent {
  int first_chunk = 0, count = 0;
  std::uint64_t active = 0;

  WKVLAB_DEVICE bool has(int c) const { return c * kTile < count; }
  WKVLAB_DEVICE ChunkSteps steps(int c) const {
    return {first_chunk + c, count - c * kTile,
            static_cast<unsigned>(active >> c * kTile) & 0xffff};
  }
};

/// A team's wave has kSlabs tiles of channels when it works on keys, and as many of values
/// otherwise. The first team of a block moves the data.
template <class Algebra, class T, int K, int kSlabs>
class Traffic {
 public:
  static constexpr int kTeamWaves = K / kTile / kSlabs;
  static constexpr int kTeamThreads = kTeamWaves * kWaveSize;

  WKVLAB_DEVICE Traffic(const Sweep& sweep, const PlainArrays<Algebra>& op)
      : sweep(sweep),
        op(op),
        walk(sweep),
        format{op.v.dtype},
        origin_(static_cast<unsigned>(walk.span.sequence.begin + walk.span.first)),
        padding_(static_cast<int>(-walk.span.steps & (kTile - 1))) {}

  /// A copy whose addresses nvcc works out again, rather than spilling them and fetching them back.
  /// Larger heads gain nothing from it.
  WKVLAB_DEVICE Traffic anew() const {
    Traffic copy = *this;
#if defined(__CUDA_ARCH__)
    if (K == 64) asm volatile("mov.u32 %0, %%tid.x;" : "=r"(copy.thread_));
#endif
    return copy;
  }

  WKVLAB_DEVICE int own_tile(int slab = 0) const {
    return (walk.wave & (kTeamWaves - 1)) * kSlabs + slab;
  }

  /// The lane's channel in row i of its two.
  WKVLAB_DEVICE int own_channel(int i, int slab = 0) const {
    return own_tile(slab) * kTile + arch::row(2 * i);
  }

  WKVLAB_DEVICE PerStep per_channel(const Array& weights, int slab = 0) const {
    return {{op.element(weights, walk.head, own_channel(0, slab)),
             op.element(weights, walk.head, own_channel(1, slab))}};
  }

  /// The kChunks chunks from one on. Outside the span it is empty.
  template <int kChunks = kSegmentChunks>
  WKVLAB_DEVICE Extent extent_from(int first_chunk) const {
    constexpr int kMost = kChunks * kTile;
    const int rest = walk.chunks - first_chunk;
    if (first_chunk < 0 || rest <= 0) return {first_chunk};
    const int count = rest > kChunks ? kMost : rest * kTile - padding_;
    const Sequences& all = sweep.heads.sequences;
    if (!all.mask) return {first_chunk, count, ~std::uint64_t{0} >> (64 - count)};
    const auto is_active = [&](int t) {
      return t < count && all.is_active(walk.span.sequence, walk.first_step(first_chunk) + t);
    };
    const bool early = is_active(lane_index());
    if constexpr (kMost <= kWaveSize) return {first_chunk, count, ballot(early)};
    const bool late = is_active(lane_index() + kWaveSize);
    return {first_chunk, count, ballot(early) | ballot(late) << kWaveSize};
  }

  /// For what is written in terms of a Chunk.
  WKVLAB_DEVICE Chunk<T> chunk_of(const ChunkSteps& steps) const {
    const Sequence& sequence = walk.span.sequence;
    const Index first = walk.first_step(steps.chunk);
    return {.batch = static_cast<unsigned>(sequence.batch),
            .step = sequence.begin + first,
            .head = static_cast<unsigned>(walk.head),
            .slot = walk.first_slot + static_cast<Index>(static_cast<std::uint64_t>(first) / kTile),
            .exists = steps.count >= kTile ? 0xffff : (1U << steps.count) - 1,
            .active = steps.active};
  }

  /// The keys and w, into a slot's tables of those names.
  WKVLAB_DEVICE void fetch_keys(auto& slot, const ChunkSteps& steps) const {
    // Only r can be absent, in a sweep that has no outputs.
    for_each_key<Algebra>([&](Key key) {
      fetch(slot.keys[key], op.key[key], steps, 0, key == Key::r ? op.key[key].channels : keys());
    });
    // A step that is not active gets the w for which λ is 1, so no later code need know of it.
    const auto fetch_w = [&]<class Element>(Element, void* place, int t, int i) {
      const bool is_channel = i * static_cast<int>(sizeof(Words) / sizeof(Element)) < keys();
      copy_or_fill(place, pack(op.decay, steps, t, i), steps.is_active(t) & is_channel,
                   without_decay<Element>(sweep.heads.decay));
    };
    if (has_wide_w()) {
      for_own_packs<K / 4>(
          [&](int t, int i) { fetch_w(float{}, &slot.w.wide_at(t, 4 * i), t, i); });
    } else {
      format.visit([&](auto element) {
        for_own_packs([&](int t, int i) { fetch_w(element, &slot.w.narrow.pack(0, t, i), t, i); });
      });
    }
  }

  /// The gradients that have taken their place.
  WKVLAB_DEVICE void flush_keys(auto& slot, const ChunkSteps& steps) const {
    for_each_key<Algebra>(
        [&](Key key) { flush(slot.keys[key], op.gradient[key], steps, 0, keys()); });
    if (!has_wide_w()) return flush(slot.w.narrow, op.dw, steps, 0, keys());
    for_own_packs<K / 4>([&](int t, int i) {
      const bool is_channel = 4 * i < keys();
      store_words_if(steps.has(t) & is_channel, pack(op.dw, steps, t, i),
                     reinterpret_cast<Words&>(slot.w.wide_at(t, 4 * i)), steps.is_active(t));
    });
  }

  template <class U>
  WKVLAB_DEVICE void fetch_v(Table<U, K>& table, const ChunkSteps& steps,
                             int first_column = 0) const {
    fetch(table, op.v, steps, first_column, op.v.channels);
  }

  /// y or dv.
  template <class U>
  WKVLAB_DEVICE void flush_values(Table<U, K>& table, const Array& array, const ChunkSteps& steps,
                                  int first_column = 0) const {
    flush(table, array, steps, first_column, op.v.channels);
  }

  /// It may be of any dtype and layout.
  WKVLAB_DEVICE void fetch_dy(Table<T, K>& table, const ChunkSteps& steps) const {
    const Array& dy = op.y;
    if (__builtin_expect(dy.is_packed_as(format.dtype), 1))
      return fetch(table, dy, steps, 0, op.v.channels);
    for_own_packs([&](int t, int i) {
      const int count = steps.is_active(t) ? dy.channels - 8 * i : 0;
      Eight x;
      if (dy.is_packed_as(DType::float32)) {
        const char* from = pack(dy, steps, t, 2 * i);
        const Words halves[] = {load_words_if(count > 0, from),
                                load_words_if(count > 0, from + 16)};
        x = bits_as<Eight>(halves);
      } else {
        char* row = chunk_of({steps.chunk, kTile, 0}).row(dy, t);
        x = gather(row + dy.bytes[3] * 8 * i, dy.bytes[3], dy.dtype, count);
      }
      const auto rounded = round_to<T>(x.at);
      WKVLAB_UNROLL
      for (int p = 0; p < kPieces<T>; ++p) table.pack(p, t, i) = rounded.piece[p];
    });
  }

  /// Activations as they arrived, as an operand's pieces.
  WKVLAB_DEVICE Pieces<T, 8> in_pieces(const Words& words) const {
    if (format.is_float16()) return round_to<T>(widen_words<Float16>(words).at);
    return {{words}};
  }

  /// Makes two pieces of what this thread has copied into each slot's v or dy, once it is complete.
  WKVLAB_DEVICE void split_values(auto& slots, auto table, const Array& array) const {
    if constexpr (kPieces<T> == 2) {
      if (!array.is_packed_as(format.dtype)) return;
      for_own_packs([&](int t, int i) {
        Words arrived[kSegmentChunks];
        WKVLAB_UNROLL
        for (int c = 0; c < kSegmentChunks; ++c) arrived[c] = (slots[c].*table).pack(0, t, i);
        WKVLAB_UNROLL
        for (int c = 0; c < kSegmentChunks; ++c) {
          const auto pieces = in_pieces(arrived[c]);
          WKVLAB_UNROLL
          for (int p = 0; p < 2; ++p) (slots[c].*table).pack(p, t, i) = pieces.piece[p];
        }
      });
    }
  }

  // The wave's own tiles, between a slot and its registers. Each has a row for each channel.

  template <class Element, class U>
  WKVLAB_DEVICE Tile read(Table<U, K>& table, int slab = 0) const {
    return widen_words<Element>(
        table.template load<Side::left, true, Bfloat16>(own_tile(slab)).piece[0]);
  }

  template <class Element, class U>
  WKVLAB_DEVICE void write(Table<U, K>& table, const Tile& x, int slab = 0) const {
    table.template store<true, Element>(own_tile(slab), round_to<Element>(x.at));
  }

  /// Of several slots, with one branch. (nvcc 12.1 crashes on `auto*` before a default argument.)
  template <class Element, int kChunks, class Slot>
  WKVLAB_DEVICE void read_w(Slot* slots, Tile (&w)[kChunks], int slab = 0) const {
    if (has_wide_w()) {
      WKVLAB_UNROLL
      for (int i = 0; i < kChunks * arch::kElements; ++i) {
        const int e = i % arch::kElements;
        w[i / arch::kElements].at[e] = slots[i / arch::kElements].w.wide_element(own_tile(slab), e);
      }
    } else {
      WKVLAB_UNROLL
      for (int c = 0; c < kChunks; ++c) w[c] = read<Element>(slots[c].w.narrow, slab);
    }
  }

  WKVLAB_DEVICE Tile read_w(auto& slot) const {
    Tile w[1];
    format.visit([&]<class Element>(Element) { read_w<Element>(&slot, w); });
    return w[0];
  }

  template <class Element>
  WKVLAB_DEVICE void write_dw(DecayTable<K>& table, const Tile& dw) const {
    if (!has_wide_w()) return write<Element>(table.narrow, dw);
    WKVLAB_UNROLL
    for (int e = 0; e < arch::kElements; ++e) table.wide_element(own_tile(), e) = dw.at[e];
  }

  /// Here the rows are the wave's values.
  template <class U>
  WKVLAB_DEVICE void write_values(Table<U, K>& table, const Sums<kSlabs>& sums) const {
    format.visit([&]<class Element>(Element) {
      WKVLAB_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab) write<Element>(table, sums.at[slab], slab);
    });
  }

  const Sweep& sweep;
  const PlainArrays<Algebra>& op;
  const Walk<T, K, kSegmentChunks, kSlabs> walk;
  const Format<T> format;

 private:
  WKVLAB_DEVICE int keys() const { return op.decay.channels; }
  WKVLAB_DEVICE bool has_wide_w() const { return op.decay.dtype == DType::float32; }

  /// As Chunk::pack.
  WKVLAB_DEVICE char* pack(const Array& array, const ChunkSteps& steps, int t, unsigned i) const {
    const unsigned offset =
        static_cast<unsigned>(walk.span.sequence.batch) * array.packs[0] +
        static_cast<unsigned>(walk.head) * array.packs[2] + i +
        (origin_ + static_cast<unsigned>(steps.chunk) * kTile + t) * array.packs[1];
    return array.data + Index{static_cast<int>(offset)} * Array::kPackBytes;
  }

  /// Calls visit(step, pack) for this thread's share of a table with kPacks in each row. A thread
  /// has the same share on the way in and out, so it can refill what it has just emptied.
  template <unsigned kPacks = K / 8, class Visit>
  WKVLAB_DEVICE void for_own_packs(Visit visit) const {
    WKVLAB_UNROLL
    for (int top = 0; top < kTile; top += kTeamThreads / kPacks)
      visit(top + static_cast<int>(thread_ / kPacks), static_cast<int>(thread_ % kPacks));
  }

  template <class U>
  WKVLAB_DEVICE void fetch(Table<U, K>& table, const Array& array, const ChunkSteps& steps,
                           int first_column, int columns) const {
    for_own_packs([&](int t, int i) {
      start_copy(&table.pack(0, t, i), pack(array, steps, t, first_column / 8U + i),
                 steps.is_active(t) & (first_column + 8 * i < columns));
    });
  }

  template <class U>
  WKVLAB_DEVICE void flush(Table<U, K>& table, const Array& array, const ChunkSteps& steps,
                           int first_column, int columns) const {
    for_own_packs([&](int t, int i) {
      store_words_if(steps.has(t) & (first_column + 8 * i < columns),
                     pack(array, steps, t, first_column / 8U + i), table.pack(0, t, i),
                     steps.is_active(t));
    });
  }

  unsigned thread_ = thread_index();
  const unsigned origin_;  ///< The span's first step, modulo 2³².
  const int padding_;      ///< The steps that its last chunk lacks.
};

}  // namespace wkvlab::WKVLAB_TARGET::chunked::fused
