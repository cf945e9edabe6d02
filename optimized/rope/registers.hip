// rope at the rate of a copy. A thread keeps its angles in registers, and turns two 16-byte packs
// of each of four heads with them: one from each half of the turned channels, whichever the style.

#include "optimized/gpu/each.hpp"
#include "optimized/rope/naive.hpp"
#include "optimized/runtime/element_types.hpp"

namespace wkvlab::WKVLAB_TARGET {
namespace {

constexpr int kHeads = 4;

template <class T>
struct TurnPacks {
  using Sum = SumOf<T>;
  static constexpr int kPack = 16 / sizeof(T);
  static constexpr int kHalf = kPack / 2;
  using Numbers = Pack<T, kPack>;

  rope::Turn turn;
  Divider row_threads;
  Unravel unravel;

  /// The angles of a thread's pairs: half from one place in the row, and half from another.
  WKVLAB_DEVICE static Pack<Sum, kPack> angles(const View& table, Index position, Index first,
                                               Index second) {
    Pack<Sum, kPack> found;
    const auto read = [&](const auto* data) {
      const auto low = load_pack<kHalf>(data + position * table.strides[0] + first);
      const auto high = load_pack<kHalf>(data + position * table.strides[0] + second);
      WKVLAB_UNROLL
      for (int i = 0; i < kHalf; ++i) {
        found.at[i] = widen(low.at[i]);
        found.at[kHalf + i] = widen(high.at[i]);
      }
    };
    if (table.dtype == dtype_of<Sum>) {
      read(table.as<Sum>());
    } else {
      read(table.as<T>());
    }
    return found;
  }

  WKVLAB_DEVICE static void turn_pair(T& first, T& second, Sum cos, Sum sin) {
    const Sum x = widen(first);
    const Sum y = widen(second);
    assign(first, x * cos - y * sin);
    assign(second, y * cos + x * sin);
  }

  WKVLAB_DEVICE void turn_heads(Numbers (&packs)[kHeads][2], Index position, Index channel) const {
    const bool is_neox = turn.style == rope::Style::neox;
    const Index first = is_neox ? channel : channel / 2;
    const Index second = first + (is_neox ? kHalf : turn.N / 2);
    const auto cos = angles(turn.cos, position, first, second);
    auto sin = angles(turn.sin, position, first, second);
    WKVLAB_UNROLL
    for (int i = 0; i < kPack; ++i) sin.at[i] = turn.sign < 0 ? -sin.at[i] : sin.at[i];
    if (is_neox) {
      WKVLAB_UNROLL
      for (int n = 0; n < kHeads * kPack; ++n) {
        const int h = n / kPack, i = n % kPack;
        turn_pair(packs[h][0].at[i], packs[h][1].at[i], cos.at[i], sin.at[i]);
      }
    } else {
      WKVLAB_UNROLL
      for (int n = 0; n < kHeads * kPack; ++n) {
        const int h = n / kPack, i = n % kPack;
        Numbers& pack = packs[h][i / kHalf];
        turn_pair(pack.at[i % kHalf * 2], pack.at[i % kHalf * 2 + 1], cos.at[i], sin.at[i]);
      }
    }
  }

  WKVLAB_DEVICE void operator()(Index thread) const {
    const auto [row, unit] = row_threads(thread);
    const auto [b, group, t] = unravel(row);
    const Index q_groups = ceil_div(turn.q.count, kHeads);
    const bool is_q = group < q_groups;
    const rope::Heads heads = is_q ? turn.q : turn.k;
    const Index head = (is_q ? group : group - q_groups) * kHeads;
    const int count = heads.count - head < kHeads ? static_cast<int>(heads.count - head) : kHeads;

    // The threads past the turned channels copy two packs each, or the last one alone.
    const bool turns = unit * kPack < turn.N;
    const Index channel = unit * (turns ? kPack : 2 * kPack);
    const Index apart = turns ? turn.N : channel + kPack < turn.D ? kPack : 0;
    const T* from = heads.from.as<T>() + heads.from.offset(b, head, t) + channel;
    Numbers packs[kHeads][2];
    WKVLAB_UNROLL
    for (int h = 0; h < kHeads; ++h) {
      packs[h][0] = load_pack<kPack>(from);
      packs[h][1] = load_pack<kPack>(from + apart);
      if (h + 1 < count) from += heads.from.strides[1];
    }

    T* to = heads.to.as<T>() + heads.to.offset(b, head, t) + channel;
    const Index position = turn.position(b, t);
    if (position < 0) {
      WKVLAB_NO_UNROLL
      for (int n = 0; n < count * kPack; ++n) {
        T* element = to + n / kPack * heads.to.strides[1] + n % kPack;
        element[0] = element[apart] = narrow<T>(kNaN<Sum>);
      }
      return;
    }
    if (turns) turn_heads(packs, position, channel);
    WKVLAB_UNROLL
    for (int h = 0; h < kHeads; ++h, to += heads.to.strides[1]) {
      if (h >= count) break;
      store_pack(to, packs[h][0]);
      store_pack(to + apart, packs[h][1]);
    }
  }
};

bool moves_in_packs(const rope::Turn& turn, DType dtype) {
  const auto is_packed = [&](const rope::Heads& heads) {
    return heads.count == 0 ||
           (heads.from.dtype == dtype && has_packed_rows(heads.from) && has_packed_rows(heads.to));
  };
  return turn.N % (16 / size_of(dtype)) == 0 && is_packed(turn.q) && is_packed(turn.k) &&
         has_packed_rows(turn.cos) && has_packed_rows(turn.sin);
}

void run(const Call& call, Context& context) {
  find_table_gradients(context, call);
  const rope::Turn turn = rope::turn_of(call);
  if (!moves_in_packs(turn, call.dtype)) return turn_pair_by_pair(context, call);
  with_element_type(call.dtype, [&](auto element) {
    using Job = TurnPacks<decltype(element)>;
    const Index row_threads = ceil_div(turn.D, 2 * Job::kPack);
    const Index groups = ceil_div(turn.q.count, kHeads) + ceil_div(turn.k.count, kHeads);
    launch_each(context, turn.B * groups * turn.T * row_threads,
                Job{turn, Divider(row_threads), Unravel(groups, turn.T)});
  });
}

const Registration registration(backend(),
                                {.op = "rope", .run = run, .name = "registers", .rank = 30});

}  // namespace
}  // namespace wkvlab::WKVLAB_TARGET
