"""Every threshold behind a verdict or a finding. docs/diagnosis.md says how they are used."""

from typing import NamedTuple


class ShareLimits(NamedTuple):
    """A share is a fault when it is above `fault`, and also significantly above `normal`."""

    normal: float
    fault: float


class MismatchLimits(NamedTuple):
    kl: float
    probability: float


# Checks look at windows of steps: a twentieth of the run, within these bounds.
MIN_WINDOW = 5
MAX_WINDOW = 50
WINDOWS_PER_RUN = 20
SINGLE_TEST_Z = 2.3  # the z-score that one test needs; repeated tests need more
LASTING_STEPS = 3  # a level that one step may reach by chance must hold for this many
LONG_PERIOD = 1 / 3  # a fault that took this share of the run is reported even after it has passed

# The verdict.
MIN_TREND_STEPS = 10  # with fewer, only an unmistakable change counts
MIN_FLAT_STEPS = 20  # with fewer, no change is `too_early`
TREND_P = 0.004  # one-sided, for each shape of curve that is tried
STEPS_PER_COSINE = 5  # the trend test uses one cosine component for each this many steps, within these bounds
MIN_COSINES = 5
MAX_COSINES = 12
EVAL_Z = 2.6  # the z-score at which a change in the held-out score decides the verdict
LIKELY_RISE_Z = 2.6  # from start to end; a rise above this that is not significant is `too_early`, not `flat`
SCORE_WINDOWS = (3, 10, 50)  # widths over which the best and the present score are measured
WINDOWS_TO_MEASURE_DRIFT = 8
# The next four are shares of `Curve.scale`.
CLEAR_RISE = 0.3
DEGRADING_DROP = 0.2
COLLAPSE_DROP = 0.5
HEALTHY_DROP = 0.1

RECOVERY_STEPS = 10  # a dip is forgotten once this many steps average a healthy score
MIN_COLLAPSE = 0.1  # in points of a score within [0, 1]
MASTERED_SCORE = 0.8  # this and the other *_SCORE thresholds are on a scale from the worst score, 0, to the best, 1
MASTERED_GROUPS = 0.7  # share of groups that are all right
SUCCESS_GROUPS = 0.9  # the same share, for a run that has nothing left to train on
NEAR_BEST = 0.1  # as a share of the highest score so far, where the reward has no apparent bounds
STALL_STEPS = 12  # a run that has learned is stuck only after this many steps with no gain
STALL_Z = 1.0

# The answers.
FAILED = ShareLimits(normal=0.01, fault=0.05)
CUT_OFF = ShareLimits(normal=0.05, fault=0.15)
RISING_CUT_OFF = 0.05  # a rise of this much over the start is a fault, if the share has also doubled
ALWAYS_CUT_OFF_FAULT = 0.75  # however high the start
MOSTLY_CUT_OFF = 0.5
EMPTY = ShareLimits(normal=0.05, fault=0.2)
EMPTY_AT_START = 0.5  # a share that has not doubled is a fault only above this

# The groups.
FLAT = ShareLimits(normal=0.5, fault=0.75)
ALL_FLAT = 0.9
REJECTED = ShareLimits(normal=0.75, fault=0.97)  # by a user's group filter, which may be strict on purpose
SATURATED_SCORE = 0.9
SATURATED_RIGHT = 0.85  # all-right groups, as a share of those that are all right or all wrong
TOO_HARD_RIGHT = 0.08  # the same share
TOO_HARD_SCORE = 0.15

# The rewards.
WORST_POSITIVE = ShareLimits(normal=0.05, fault=0.15)
SHAPING_GAIN = 0.1  # a rise in what shaping adds to the reward
HACKED_GAIN = 0.15  # the least rise in the score, as a share of its range, that a monitor should follow
MONITOR_GAIN = 0.25  # share of that rise under which it has not followed
STRICTER_ANSWERS = 5  # a monitor is a stricter measure of the score if it likes this many early answers,
STRICTER_RIGHT = 0.9  # and this share of them is right
EXPLOIT_DRIFT = 0.3  # a rise in the share of answers that resemble an exploit
DEAD_GROUPS = 60  # a function that varied in one group of 20 would, at 95%, have done so within this many
OVERFIT_TRAIN_GAIN = 0.2  # a share of `Curve.scale`
OVERFIT_KEPT = 0.4  # share of the training gain that held-out prompts must show

# The updates.
MISMATCH = {
    "float32": MismatchLimits(kl=0.001, probability=0.005),
    "bfloat16": MismatchLimits(kl=0.015, probability=0.02),
}
LAG_KL = 0.05  # the part of mismatch/kl that is due to stale weights
LAG_KL_WHEN_LEARNING = 0.15  # a policy that improves quickly also moves quickly
STALE = ShareLimits(normal=0.15, fault=0.3)  # share of episodes thrown away
ZERO_ADVANTAGES = ShareLimits(normal=0.5, fault=0.9)  # of the trained groups whose scores differ
NO_UPDATE_NORM = 1e-6  # at the full learning rate
SMALL_UPDATE_NORM = 5e-4  # a fault only in a flat run
USEFUL_UPDATE_NORM = 0.02  # what the advised learning rate aims at
CLIPPED = 0.4  # share of tokens
NARROW_CLIP = 0.01  # a range under this, such as GSPO's, clips many tokens by design
SKIPPING_STEPS = 0.3  # share of steps with a gradient that is not finite
SCORE_LEFT = 0.25  # share of the earlier score, after a jump in cut-off answers that shows a destroyed model
GRAD_NORM_GROWTH = 10.0
ENTROPY_GROWTH = 3.0
ENTROPY_GROWTH_NATS = 0.5
ENTROPY_LEFT = 0.1  # share of the starting entropy
ENTROPY_LEFT_WHEN_FLAT = 0.3  # entropy is measured on trained groups alone, which hides a fall once few are left
LOW_ENTROPY_STEPS = 0.3  # share of steps that must then be so low

# The supervised loss and the KL to a teacher, in nats per token.
LOSS_FALL = 0.01  # a smaller share of the starting loss is not learning, however significant
EARLY_LOSS_FALL = 0.5  # the same, with fewer than MIN_TREND_STEPS
LOSS_RISE = 0.5  # a loss is far above a level if it is higher by this share of it, and by LOSS_RISE_NATS
LOSS_RISE_NATS = 0.25
LOSS_RISE_STEPS = 5  # steps in a row far above the best loss, for a finding
DIVERGED_STEPS = 15  # steps in a row far above the starting loss, to stop the run
LOSS_WITHIN_REACH = 0.1  # updates that cannot remove this share of the loss in the whole run are too small
LEVELLED_OFF = 0.1  # share of the whole fall
HIGHEST_ADVISED_LR = 1e-3  # after a divergence, where a fifth of the rate would still be far too high
FITTED_LOSS = 0.01
OVERFIT_NATS = 0.05  # the least rise in the held-out loss
SAME_MODEL_KL = 1e-5  # what float32 rounding gives; the measured sampler-learner mismatch is allowed on top

# Other trainers' logs, which have no update norm and no share of blank answers.
NO_UPDATE_LR = 5e-8  # a twentieth of their default
NO_UPDATE_KL = 1e-7  # to the reference model
BLANK_LENGTH = 1.5  # with the end-of-sequence token, so over half of the answers have no other

# The probe.
LONGER_LIMIT_FACTOR = 4
MIN_LONGER_LIMIT = 512
ADVISED_CUT_OFF = 0.025  # half of CUT_OFF.normal, as the lengths are a small sample
