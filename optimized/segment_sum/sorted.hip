// segment_sum with no atomic additions, so that it gives the same bits every time. Two launches
// sort the rows by their ids, and then a thread adds up 16 bytes of each row that has its id.
//
// A text has a few tokens that are far more frequent than the rest. So that no thread has thousands
// of rows, the sorted rows are cut into groups, and those that lie within one id are added first.

#include "optimized/gpu/each.hpp"
#include "optimized/gpu/strips.hpp"

namespace wkvlab::WKVLAB_TARGET {
namespace {

constexpr int kChunk = 1024;  // of ids, which are sorted among themselves and then merged
constexpr int kGroup = 32;    // of sorted rows
constexpr int kBatch = 4;     // of loads that a thread has under way at once

/// A row, and its id. One that is out of range counts as N, and so comes last.
struct alignas(8) Entry {
  int id, row;

  WKVLAB_DEVICE Index order() const { return Index{id} << 32 | static_cast<unsigned>(row); }
};

struct Ids {
  View given;
  int L, N;

  WKVLAB_DEVICE int operator[](Index row) const {
    const Index id = row < L ? read_index(given, given.offset(row)) : N;
    return id >= 0 && id < N ? static_cast<int>(id) : N;
  }
};

using Chunk = Pack<int, kChunk>;

/// A row's place in its chunk is the number of rows that belong before it.
__global__ void __launch_bounds__(kEachThreads) sort_chunks(const Ids ids, Entry* chunks) {
  auto& chunk = block_shared<Chunk>();
  const int row = static_cast<int>(blockIdx.x) * kEachThreads + thread_index();
  const int own = row % kChunk;
  const int first = row - own;
  for (int i = thread_index(); i < kChunk; i += kEachThreads) chunk.at[i] = ids[first + i];
  __syncthreads();
  const int id = chunk.at[own];
  int place = 0;
  for (int i = 0; i < kChunk; i += 4) {
    const auto others = load_pack<4>(&chunk.at[i]);
    WKVLAB_UNROLL
    for (int j = 0; j < 4; ++j) place += others.at[j] < (i + j < own ? id + 1 : id) ? 1 : 0;
  }
  chunks[first + place] = {id, row};
}

/// Finds each row's place among all, and for each id up to N the place at which its rows begin.
struct Merge {
  const Entry* chunks;
  int count, L;  ///< Of the chunks, and of the rows.
  Entry* sorted;
  int* begins;

  /// How many rows belong before this one. Each chunk is searched by bisection.
  WKVLAB_DEVICE int rows_before(Entry entry) const {
    int rows = 0;
    for (int first = 0; first < count; first += kBatch) {
      int found[kBatch] = {};
      const auto advance = [&](int step) {
        WKVLAB_UNROLL
        for (int j = 0; j < kBatch; ++j) {
          Entry other = entry;
          if (first + j < count) other = chunks[(first + j) * kChunk + found[j] + step - 1];
          found[j] += other.order() < entry.order() ? step : 0;
        }
      };
      for (int step = kChunk / 2; step > 0; step /= 2) advance(step);
      advance(1);
      WKVLAB_UNROLL
      for (const int each : found) rows += each;
    }
    return rows;
  }

  WKVLAB_DEVICE void operator()(Index i) const {
    Entry entry{static_cast<int>(i - L), 0};
    if (i < L) entry = chunks[i];
    const int place = rows_before(entry);
    if (i < L) sorted[place] = entry;
    if (i >= L) begins[entry.id] = place;
  }
};

/// A thread's channels of the sum of some rows.
template <class Strip>
struct Total {
  typename Strip::Numbers sum{};

  WKVLAB_DEVICE void add(const typename Strip::Numbers& term) {
    WKVLAB_UNROLL
    for (int i = 0; i < Strip::kWidth; ++i) sum.at[i] += term.at[i];
  }

  WKVLAB_DEVICE void add_rows(const View& x, Index c, const Entry* sorted, int begin, int end) {
    for (int first = begin; first < end; first += kBatch) {
      typename Strip::Row rows[kBatch] = {};
      WKVLAB_UNROLL
      for (int j = 0; j < kBatch; ++j) {
        if (first + j < end)
          rows[j] = typename Strip::Column{x, x.offset(sorted[first + j].row, c)}.read(0);
      }
      WKVLAB_UNROLL
      for (const auto& row : rows) add(Strip::widened(row));
    }
  }
};

template <class Strip>
struct AddGroups {
  View x;
  Divider across;
  const Entry* sorted;
  typename Strip::Numbers* groups;

  WKVLAB_DEVICE void operator()(Index i) const {
    const auto [group, strip] = across(i);
    const int first = static_cast<int>(group) * kGroup;
    if (sorted[first].id != sorted[first + kGroup - 1].id) return;
    Total<Strip> total;
    total.add_rows(x, strip * Strip::kWidth, sorted, first, first + kGroup);
    groups[i] = total.sum;
  }
};

template <class Strip>
WKVLAB_DEVICE typename Strip::Row not_a_number() {
  typename Strip::Row row;
  for (auto& word : row.at) word = ~0U;  // NaN in every dtype
  return row;
}

template <class Strip>
struct AddSegments {
  View x, y;
  Divider across;
  const Entry* sorted;
  const int* begins;
  const typename Strip::Numbers* groups;

  WKVLAB_DEVICE void operator()(Index i) const {
    const auto [id, strip] = across(i);
    const Index c = strip * Strip::kWidth;
    const bool are_valid = begins[y.shape[0]] == x.shape[0];
    const int end = begins[id + 1];
    int next = begins[id];
    Total<Strip> total;
    const int first_group = (next + kGroup - 1) / kGroup;
    if (first_group < end / kGroup) {
      total.add_rows(x, c, sorted, next, first_group * kGroup);
      for (int group = first_group; group < end / kGroup; ++group) {
        total.add(groups[group * across.divisor() + strip]);
      }
      next = end / kGroup * kGroup;
    }
    total.add_rows(x, c, sorted, next, end);
    auto result = Strip::narrowed(total.sum);
    if (!are_valid) result = not_a_number<Strip>();
    typename Strip::Column{y, y.offset(id, c)}.write(0, result);
  }
};

template <class Strip>
struct Gather {
  Ids ids;
  View dy, dx;
  Divider across;

  WKVLAB_DEVICE void operator()(Index i) const {
    const auto [row, strip] = across(i);
    const Index c = strip * Strip::kWidth;
    auto result = not_a_number<Strip>();
    if (const int id = ids[row]; id < ids.N)
      result = typename Strip::Column{dy, dy.offset(id, c)}.read(0);
    typename Strip::Column{dx, dx.offset(row, c)}.write(0, result);
  }
};

void forward(const Call& call, Context& context, const Ids& ids) {
  const Sizes& n = call.sizes;
  const Index count = ceil_div(n.L, kChunk);
  auto* chunks = context.workspace.take<Entry>(count * kChunk);
  auto* sorted = context.workspace.take<Entry>(n.L);
  auto* begins = context.workspace.take<int>(n.N + 1);
  launch<Chunk>(context, sort_chunks, count * (kChunk / kEachThreads), kEachThreads, ids, chunks);
  launch_each(context, n.L + n.N + 1,
              Merge{chunks, static_cast<int>(count), ids.L, sorted, begins});
  with_strip<1>(call, {call.in.x, call.out.y}, [&]<class Strip>(Strip) {
    const Index across = n.C / Strip::kWidth;
    auto* groups = context.workspace.take<typename Strip::Numbers>(n.L / kGroup * across);
    launch_each(context, n.L / kGroup * across,
                AddGroups<Strip>{call.in.x, Divider(across), sorted, groups});
    launch_each(context, n.N * across,
                AddSegments<Strip>{call.in.x, call.out.y, Divider(across), sorted, begins, groups});
  });
}

void run(const Call& call, Context& context) {
  const Sizes& n = call.sizes;
  const Ids ids{call.index("ids"), static_cast<int>(n.L), static_cast<int>(n.N)};
  if (call.pass == Pass::forward) return forward(call, context, ids);
  with_strip<1>(call, {call.d_out.y, call.d_in.x}, [&]<class Strip>(Strip) {
    const Index across = n.C / Strip::kWidth;
    launch_each(context, n.L * across,
                Gather<Strip>{ids, call.d_out.y, call.d_in.x, Divider(across)});
  });
}

std::string refusal(const Call& call) {
  constexpr Index kMost = Index{1} << 30;
  return call.sizes.L > kMost || call.sizes.N > kMost ? "it takes at most 2^30 rows and segments"
                                                      : "";
}

const Registration registration(
    backend(), {.op = "segment_sum", .run = run, .refusal = refusal, .name = "sorted", .rank = 30});

}  // namespace
}  // namespace wkvlab::WKVLAB_TARGET
