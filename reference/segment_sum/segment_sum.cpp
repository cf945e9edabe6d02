#include "reference/segment_sum/segment_sum.hpp"

#include <vector>

#include "reference/core/check.hpp"
#include "reference/core/check_indices.hpp"
#include "reference/core/error.hpp"

namespace wkvlab::segment_sum {
namespace {

Index id_of(const Call& call, Index l) {
  const View& ids = call.index("ids");
  return read_index(ids, ids.offset(l));
}

}  // namespace

void derive(Call& call) {
  call.sizes.N = static_cast<Index>(call.setting("segments"));
  require_at_least(call, "segments", call.sizes.N, 1);
}

void check_ids(const Call& call) {
  for (Index l = 0; l < call.sizes.L; ++l) {
    if (const Index id = id_of(call, l); id >= 0 && id < call.sizes.N) continue;
    throw ValueError(text("segment_sum: ids[", l, "] must be in [0, ", call.sizes.N, "), got ",
                          entry_text(call.index("ids"), l)));
  }
}

void forward(const Call& call) {
  const View &x = call.in.x, &y = call.out.y;
  for (Index c = 0; c < call.sizes.C; ++c) {
    std::vector<double> sums(call.sizes.N);
    for (Index l = 0; l < call.sizes.L; ++l) sums[id_of(call, l)] += read(x, x.offset(l, c));
    for (Index n = 0; n < call.sizes.N; ++n) write(y, y.offset(n, c), sums[n]);
  }
}

void backward(const Call& call) {
  const View &dy = call.d_out.y, &dx = call.d_in.x;
  for (Index l = 0; l < call.sizes.L; ++l) {
    for (Index c = 0; c < call.sizes.C; ++c) {
      write(dx, dx.offset(l, c), read(dy, dy.offset(id_of(call, l), c)));
    }
  }
}

}  // namespace wkvlab::segment_sum
