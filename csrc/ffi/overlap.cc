#include "ffi/overlap.h"

namespace tvm_kernels {
namespace {

// Two elements share a byte when the differences of their indices, times the strides, add up to a
// value in a small range. This searches for such differences, from the largest stride down.
class DifferenceSearch {
 public:
  void add_axis(int64_t stride, int64_t least, int64_t most) {
    if (stride == 0) return;
    terms_[count_++] = stride > 0 ? Term{stride, least, most} : Term{-stride, -most, -least};
  }

  bool reaches(int64_t low, int64_t high) {
    std::sort(terms_, terms_ + count_, [](Term a, Term b) { return a.stride > b.stride; });
    rest_low_[count_] = rest_high_[count_] = 0;
    for (int i = count_ - 1; i >= 0; --i) {
      rest_low_[i] = rest_low_[i + 1] + terms_[i].stride * terms_[i].least;
      rest_high_[i] = rest_high_[i + 1] + terms_[i].stride * terms_[i].most;
    }
    return search(0, low, high);
  }

 private:
  struct Term {
    int64_t stride, least, most;
  };

  static int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0); }

  bool search(int i, int64_t low, int64_t high) {
    if (i == count_) return low <= 0 && 0 <= high;
    const Term& term = terms_[i];
    const int64_t first = std::max(term.least, -floor_div(rest_high_[i + 1] - low, term.stride));
    const int64_t last = std::min(term.most, floor_div(high - rest_low_[i + 1], term.stride));
    for (int64_t d = first; d <= last; ++d) {
      if (--steps_left_ < 0) return true;
      if (search(i + 1, low - d * term.stride, high - d * term.stride)) return true;
    }
    return false;
  }

  Term terms_[kMaxRank];
  int64_t rest_low_[kMaxRank + 1], rest_high_[kMaxRank + 1];
  int count_ = 0;
  // Slices and transposes take a few steps. The general problem is NP-hard, so strides that need
  // more than this count as overlapping.
  int steps_left_ = 1 << 20;
};

bool equal_strides(const Tensor& a, const Tensor& b) {
  if (a.rank() != b.rank()) return false;
  for (int axis = 0; axis < a.rank(); ++axis) {
    if (a.size(axis) > 1 && b.size(axis) > 1 && a.stride(axis) != b.stride(axis)) return false;
  }
  return true;
}

// Whether each axis steps over everything that the axes after it span: the usual case.
bool strides_nest(const Tensor& tensor) {
  int64_t span = tensor.element_size();
  for (int axis = tensor.rank() - 1; axis >= 0; --axis) {
    if (tensor.size(axis) == 1) continue;
    if (std::abs(tensor.stride(axis)) < span) return false;
    span += std::abs(tensor.stride(axis)) * (tensor.size(axis) - 1);
  }
  return true;
}

}  // namespace

bool same_view(const Tensor& a, const Tensor& b) {
  return a.data() == b.data() && a.element_size() == b.element_size() &&
         std::ranges::equal(a.shape(), b.shape()) && equal_strides(a, b);
}

bool overlap(const Tensor& a, const Tensor& b) {
  if (a.elements() == 0 || b.elements() == 0 || !a.data() || !b.data()) return false;
  if (a.end() <= b.begin() || b.end() <= a.begin()) return false;
  if (!equal_strides(a, b)) return true;
  DifferenceSearch search;
  for (int axis = 0; axis < a.rank(); ++axis) {
    search.add_axis(a.size(axis) > 1 ? a.stride(axis) : b.stride(axis), 1 - b.size(axis),
                    a.size(axis) - 1);
  }
  const int64_t distance = uintptr_t(b.data()) - uintptr_t(a.data());
  return search.reaches(distance - a.element_size() + 1, distance + b.element_size() - 1);
}

bool overlaps_itself(const Tensor& tensor) {
  if (tensor.elements() == 0 || strides_nest(tensor)) return false;
  // By symmetry, the first axis on which two indices differ has a positive difference.
  for (int first = 0; first < tensor.rank(); ++first) {
    if (tensor.size(first) == 1) continue;
    if (tensor.stride(first) == 0) return true;
    DifferenceSearch search;
    search.add_axis(tensor.stride(first), 1, tensor.size(first) - 1);
    for (int axis = first + 1; axis < tensor.rank(); ++axis) {
      search.add_axis(tensor.stride(axis), 1 - tensor.size(axis), tensor.size(axis) - 1);
    }
    if (search.reaches(1 - tensor.element_size(), tensor.element_size() - 1)) return true;
  }
  return false;
}

}  // namespace tvm_kernels
