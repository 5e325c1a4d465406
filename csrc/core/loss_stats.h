#pragma once

#include "core/portability.h"

namespace pymonitor {

// Streaming statistics over finite losses. See Note [State is plain words].
struct LossStats {
  int64_t count;
  double mean;
  double squared_deviations;  // Welford's M2: raw sums of squares cancel when the spread is small
  double min;
  double max;
  double ema;
};

PM_HOST_DEVICE void add_loss(LossStats& stats, double loss) {
  constexpr double kEmaRate = 0.02;
  if (!is_finite(loss)) return;

  const double count = static_cast<double>(++stats.count);
  const double deviation = loss - stats.mean;
  stats.mean += deviation / count;
  stats.squared_deviations += deviation * (loss - stats.mean);
  stats.min = stats.count == 1 ? loss : fmin(stats.min, loss);
  stats.max = stats.count == 1 ? loss : fmax(stats.max, loss);
  // A plain mean until there is enough history, so that the first loss does not linger.
  stats.ema += fmax(kEmaRate, 1 / count) * (loss - stats.ema);
}

}  // namespace pymonitor
