#include "reference/core/overlap.hpp"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <utility>
#include <vector>

#include "reference/core/error.hpp"

namespace wkvlab {
namespace {

/// The bytes of a view, with no regard to their order: runs of `run` bytes from `first` on.
struct Bytes {
  std::uintptr_t first;
  Index run;
  std::array<std::pair<Index, Index>, kMaxRank> axes;  ///< Each stride and size, the finest first.

  explicit Bytes(const View& view)
      : first(reinterpret_cast<std::uintptr_t>(view.data)), run(size_of(view.dtype)) {
    axes.fill({0, 1});
    for (int i = 0; i < view.rank; ++i) {
      const Index stride = view.strides[i] * size_of(view.dtype);
      if (stride < 0) first += stride * (view.shape[i] - 1);
      axes[i] = {std::abs(stride), view.shape[i]};
    }
    std::ranges::sort(axes);
    for (auto& [stride, size] : axes) {
      if (stride <= run) run += stride * (std::exchange(size, 1) - 1);
    }
  }

  Index length() const {
    Index length = run;
    for (const auto& [stride, size] : axes) length += stride * (size - 1);
    return length;
  }
  bool has_gaps() const { return length() > run; }
};

/// Halves the longer of the two along its coarsest axis, until they are apart or have no gaps.
bool share_a_byte(Bytes x, Bytes y) {  // NOLINT(misc-no-recursion)
  if (x.first + x.length() <= y.first || y.first + y.length() <= x.first) return false;
  if (!x.has_gaps() && !y.has_gaps()) return true;
  if (!x.has_gaps() || (y.has_gaps() && y.length() > x.length())) std::swap(x, y);
  int axis = kMaxRank - 1;
  while (x.axes[axis].second == 1) --axis;
  const auto [stride, size] = x.axes[axis];
  Bytes rest = x;
  x.axes[axis].second = size / 2;
  rest.axes[axis].second -= size / 2;
  rest.first += stride * (size / 2);
  return share_a_byte(x, y) || share_a_byte(rest, y);
}

/// From a view's lowest byte to just past its highest. Comparing these settles nearly every pair.
struct Extent {
  std::uintptr_t begin, end;

  explicit Extent(const View& view)
      : begin(reinterpret_cast<std::uintptr_t>(view.data)), end(begin) {
    const Index width = size_of(view.dtype);
    for (int i = 0; i < view.rank; ++i) {
      const Index reach = view.strides[i] * (view.shape[i] - 1) * width;
      begin += std::min<Index>(reach, 0);
      end += std::max<Index>(reach, 0);
    }
    end += width;
  }

  bool meets(const Extent& other) const { return begin < other.end && other.begin < end; }
};

bool has_memory(const View& view) { return view && view.data != nullptr; }

/// Every kernel reads an element of such an input before it writes that of the output.
bool may_replace(const Call& call, const Field<Outputs>& output, const Field<Inputs>& input) {
  if (output.role != Role::state)
    return call.pass == Pass::forward && output.may_replace == input.name;
  const bool is_its_start =
      output.may_replace == input.name || (call.pass == Pass::forward && output.name == input.name);
  return is_its_start && (call.inplace || !call.state_map);
}

/// The arrays of a call. Each is measured once, since a call may have hundreds of pairs.
class CallArrays {
 public:
  explicit CallArrays(const Call& call) : call_(call) {
    const Op& op = *call.op;
    const bool is_forward = call.pass == Pass::forward;
    arrays_.reserve(op.indices.size() + (is_forward ? 1 : 2) * op.inputs.size() +
                    op.outputs.size());
    for (const auto& field : op.indices) add("", field.name, call.index(field));
    for (const auto& field : op.inputs) {
      add("the input ", field.name, call.in[field]);
      if (!is_forward) add("the result d", field.name, call.d_in[field]);
    }
    for (const auto& field : op.outputs) {
      if (is_forward) add("the result ", field.name, call.out[field]);
      if (!is_forward) add("the cotangent d", field.name, call.d_out[field]);
    }
  }

  /// Throws unless `written` is apart from all of them but itself and `*find_replaced()`.
  template <class FindReplaced>
  void check_apart(std::string_view prefix, std::string_view name, const View& written,
                   FindReplaced find_replaced) const {
    if (!has_memory(written)) return;
    const Extent extent(written);
    for (const Named& other : arrays_) {
      if (!extent.meets(other.extent) || other.view == &written) continue;
      if (other.view == find_replaced() && is_same_array(written, *other.view)) continue;
      if (!overlap(written, *other.view)) continue;
      const bool is_pool = other.view == &call_.in.state && call_.state_map && !call_.inplace;
      throw ValueError(text(call_.op->name, ": ", prefix, name, " must not share memory with ",
                            other.what, other.name,
                            is_pool ? " (inplace=True writes to a pool)" : ""));
    }
  }

 private:
  struct Named {
    const char* what;
    std::string_view name;
    const View* view;
    Extent extent;
  };

  void add(const char* what, std::string_view name, const View& view) {
    if (has_memory(view)) arrays_.push_back({what, name, &view, Extent(view)});
  }

  const Call& call_;
  std::vector<Named> arrays_;
};

}  // namespace

bool is_same_array(const View& x, const View& y) {
  if (!x || x.data != y.data || x.dtype != y.dtype || !std::ranges::equal(x.sizes(), y.sizes())) {
    return false;
  }
  for (int i = 0; i < x.rank; ++i) {
    if (x.shape[i] > 1 && x.strides[i] != y.strides[i]) return false;
  }
  return true;
}

bool overlap(const View& x, const View& y) {
  if (!has_memory(x) || !has_memory(y) || x.device != y.device) return false;
  return x.size() > 0 && y.size() > 0 && share_a_byte(Bytes(x), Bytes(y));
}

bool may_overlap_itself(const View& view) {
  if (view.size() == 0) return false;
  std::array<std::pair<Index, Index>, kMaxRank> axes{};
  for (int i = 0; i < view.rank; ++i) axes[i] = {std::abs(view.strides[i]), view.shape[i]};
  std::ranges::sort(axes);
  Index reach = 0;  // each axis must step over everything that the finer ones reach
  for (const auto& [stride, size] : axes) {
    if (size <= 1) continue;
    if (stride <= reach) return true;
    reach += stride * (size - 1);
  }
  return false;
}

void check_overlaps(const Call& call) {
  const CallArrays arrays(call);
  if (call.pass == Pass::forward) {
    for (const auto& output : call.op->outputs) {
      arrays.check_apart("the result ", output.name, call.out[output], [&] {
        const View* replaced = nullptr;
        for (const auto& input : call.op->inputs) {
          if (may_replace(call, output, input)) replaced = &call.in[input];
        }
        return replaced;
      });
    }
    return;
  }
  for (const auto& input : call.op->inputs) {
    arrays.check_apart("the result d", input.name, call.d_in[input], [&] {
      const View* replaced = nullptr;
      for (const auto& output : call.op->outputs) {
        if (may_replace(call, output, input)) replaced = &call.d_out[output];
      }
      return replaced;
    });
  }
}

void check_overlaps(const Call& call, std::string_view name, const View& written) {
  CallArrays(call).check_apart("the buffer ", name, written, []() -> const View* { return {}; });
}

}  // namespace wkvlab
