// What becomes of running statistics that jump. A lasting or recurring change is the data's own and
// is left alone, so a jump is kept until the next batches show that it stood alone.
#pragma once

#include "core/baseline.h"

namespace pymonitor {

// What is done with each statistic's `earlier` copy. pymonitor/backends/verdict.py has the same.
enum class JumpAction : Word {
  kNone,
  kBegin,     // the saved values go there, before they are saved anew
  kTakeBack,  // the live and the saved values come from there
};

// See Note [State is plain words]. A checkpoint has no earlier copies, so this is not saved either.
struct Jump {
  int64_t age;    // the steps since a jump that can still be taken back, counting its own, or 0
  int64_t rises;  // of those steps, the ones before the present run of falls
  int64_t falls;
  int64_t was_vast;    // the latest step
  int64_t vast_steps;  // a count for has_lasted()
};

namespace rule {

// More batches than this in a row are a lasting change.
constexpr int64_t kLastingJumps = 10;
// A layer that is seldom run must not keep the other layers' earlier copies in use for ever.
constexpr int64_t kOldestJump = 4 * kLastingJumps;
// At torch's momentum a batch keeps 3% of its weight after this many steps. Batches that come more
// often are always in the statistics, so from their third they count as a source of data.
constexpr int64_t kRememberedSteps = 32;
constexpr int64_t kLoneJumps = 2;
constexpr int64_t kRememberedJumps = 6;

// The strict policies skip the step of a jump, until it has lasted.
PM_HOST_DEVICE bool distrusts_jump(Baseline& usual, const Policy& policy, Statistics found) {
  const bool jumped = found >= Statistics::kJumped && policy.on_spike != OnSpike::kLog;
  const int64_t weight = policy.has_everyday_ceiling ? 1 : kFrequent;
  return !has_lasted(usual.statistic_jumps, jumped, kLastingJumps, weight) && jumped;
}

// Whether this step's batch is from such a source. `memory` runs down by one a step, and each
// coming adds a whole term of kRememberedSteps.
PM_HOST_DEVICE bool is_from_source(int64_t& memory, Statistics found) {
  // One that has joined the statistics no longer makes them jump, but still makes them rise.
  const bool has_joined = memory > kLoneJumps * kRememberedSteps;
  if (found != Statistics::kJumped && !(has_joined && found == Statistics::kRising)) {
    memory -= memory > 0;
    return false;
  }
  const int64_t comings = (memory + kRememberedSteps - 1) / kRememberedSteps + 1;
  memory = (comings < kRememberedJumps ? comings : kRememberedJumps) * kRememberedSteps;
  return comings > kLoneJumps;
}

// Noise makes a statistic fall too, but not for as long as it has risen.
PM_HOST_DEVICE bool has_stood_alone(Jump& jump, Statistics found) {
  if (found == Statistics::kFalling) {
    ++jump.falls;
  } else if (found > Statistics::kFalling) {
    jump.rises += jump.falls + 1;
    jump.falls = 0;
  }
  const bool was_alone = jump.falls >= jump.rises;
  const bool is_kept =
      found == Statistics::kSound || jump.rises > kLastingJumps || jump.age >= kOldestJump;
  jump.age = was_alone || is_kept ? 0 : jump.age + 1;
  return was_alone;
}

}  // namespace rule

// Completes the verdict of a step that is not skipped. The layer has normalised the batch, so the
// step itself is sound unless its gradient shows otherwise.
PM_HOST_DEVICE JumpAction follow_jump(Jump& jump, Baseline& usual, const Policy& policy,
                                      Statistics found, Verdict& verdict) {
  using namespace rule;
  if (verdict.action == Action::kSkip || policy.is_strict() || policy.on_spike == OnSpike::kLog) {
    return JumpAction::kNone;
  }
  const bool is_vast = found == Statistics::kVast, was_vast = jump.was_vast != 0;
  jump.was_vast = is_vast;
  const bool recurs = is_from_source(usual.statistic_jumps, found);
  const bool is_often_vast = has_lasted(jump.vast_steps, is_vast, kLastingJumps, kFrequent);
  if (is_vast ? is_often_vast : recurs) {
    jump.age = 0;
    return JumpAction::kNone;
  }
  if (is_vast && !was_vast) {
    verdict.reason = Reason::kRunningStats;
    verdict.restores_statistics = true;
    return JumpAction::kNone;
  }
  if (jump.age > 0) return has_stood_alone(jump, found) ? JumpAction::kTakeBack : JumpAction::kNone;
  if (found < Statistics::kJumped) return JumpAction::kNone;
  verdict.reason = Reason::kRunningStats;
  jump.age = jump.rises = 1;
  jump.falls = 0;
  return JumpAction::kBegin;
}

}  // namespace pymonitor
