// What goes into decide() and what comes out.
#pragma once

#include "core/portability.h"

namespace pymonitor {

// pymonitor/records.py lists the names of these two in the same order. Checkpoints hold the
// numbers, so a new reason goes at the end.
enum class Action : Word { kApply, kClip, kSkip };
enum class Reason : Word {
  kNone,
  kHalted,
  kNonfiniteLoss,
  kRunningStats,
  kOverflow,
  kNonfiniteGrad,
  kGradSpike,
  kLossSpike,
  kMaxNorm,
  kAdaptive,
  kOvershoot,
};

enum class OnSpike : Word { kClip, kSkip, kLog };

struct Policy {
  double max_norm;  // infinite for no ceiling
  bool has_everyday_ceiling;
  OnSpike on_spike;
  bool raise_on_nonfinite;
  int64_t max_consecutive_skips;  // 0 for no limit
  bool only_watches;              // the step is judged, but taken as the program made it

  PM_HOST_DEVICE bool is_strict() const {
    return has_everyday_ceiling || on_spike == OnSpike::kSkip;
  }
};

// A layer's running statistics, against those of the last step. The three after the first are for a
// layer that is still far above where it was before the latest jump.
enum class Statistics : Word { kSound, kUnchanged, kFalling, kRising, kJumped, kVast, kNonfinite };

// Inputs about 1,500 times as large multiply a running variance by this in one step. The usual
// changes of unit, such as 255 and 1,000, stay below it.
constexpr double kVastGrowth = 2e5;
// The same for any other buffer. There the growth may be the program's own, as when it stores its
// data's scale just before a loss scaler's overflow, so it must be beyond any change of unit.
constexpr double kVastBufferGrowth = 1e15;

struct Measurement {
  double grad_norm;
  int64_t gradients;  // how many tensors have one
  double loss;        // 0 if there is none
  bool has_loss;
  bool overflowed;  // says the loss scaler
  Statistics running_stats;
  bool is_normalized;  // the model has layers with running statistics
  // Under SGD a step's size follows the gradient's; under Adam and its kin it does not.
  bool is_sgd;
  // Of its groups, so that evidence holds whichever is at fault, and a limit is safe for all. A
  // reach is how far a unit gradient moves the weights in the end, momentum included.
  double lowest_rate;
  double lowest_reach;
  double highest_reach;
  double weight_norm;  // 0 on steps that do not measure it
};

struct Verdict {
  Action action;
  Reason reason;
  double clip_coef;
  bool restores_statistics;
};

}  // namespace pymonitor
