// The latest few losses. Their quantiles stand in for the loss, so that no one batch decides.
#pragma once

#include "core/portability.h"

namespace pymonitor {

struct RecentLosses {
  static constexpr int64_t kLength = 8;
  // The fewest of which one odd batch cannot move the median. For what must be seen quickly.
  static constexpr int64_t kFew = 3;

  int64_t count;
  double values[kLength];  // the newest first

  PM_HOST_DEVICE void add(double loss) {
    for (int64_t index = kLength - 1; index > 0; --index) values[index] = values[index - 1];
    values[0] = loss;
    count += count < kLength;
  }

  // Of the `length` losses before the newest `skipped`, or as many of them as there are.
  PM_HOST_DEVICE double quantile(double share, int64_t length = kLength,
                                 int64_t skipped = 0) const {
    double sorted[kLength] = {};
    int64_t size = 0;
    for (; size < length && skipped + size < count && skipped + size < kLength; ++size) {
      int64_t place = size;
      for (; place > 0 && sorted[place - 1] > values[skipped + size]; --place) {
        sorted[place] = sorted[place - 1];
      }
      sorted[place] = values[skipped + size];
    }
    return sorted[size > 0 ? static_cast<int64_t>(share * (size - 1) + 0.5) : 0];
  }

  PM_HOST_DEVICE double lowest(int64_t length = kLength, int64_t skipped = 0) const {
    return quantile(0, length, skipped);
  }
  PM_HOST_DEVICE double highest(int64_t length = kLength, int64_t skipped = 0) const {
    return quantile(1, length, skipped);
  }
  // Of an even number, it is the upper of the two in the middle.
  PM_HOST_DEVICE double median(int64_t length = kLength) const { return quantile(0.5, length); }
  PM_HOST_DEVICE double lower_median() const { return quantile(0.49); }
  PM_HOST_DEVICE double lower_quartile() const { return quantile(0.25); }
};

}  // namespace pymonitor
