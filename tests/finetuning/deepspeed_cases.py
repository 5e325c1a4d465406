"""The ways in which test_deepspeed.py sets DeepSpeed up."""

import math
from typing import Any, NamedTuple

BATCH = 4


class Setup(NamedTuple):
    stage: int
    precision: str = "fp32"
    accumulation: int = 1
    steps: int = 8
    zero: dict[str, Any] = {}  # noqa: RUF012
    config: dict[str, Any] = {}  # noqa: RUF012
    backward: str = "engine"  # or "tensor", or "scaled"
    bad_sample: int | None = None  # the ranks take the indices in turn
    bad_value: float = math.nan
    bad_gradient: tuple[int, int] | None = None  # a step and a rank
    huge_gradient: int | None = None  # a step
    recomputes: bool = False
    uses_own_loader: bool = False  # DeepSpeed's
    lr: float = 0.01


_IN_FP32 = {"data_types": {"grad_accum_dtype": "fp32"}}
_OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
_HIGH_SCALE = {"fp16": {"enabled": True, "initial_scale_power": 19, "hysteresis": 1}}
_GROWING_SCALE = {"fp16": {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 3}}

HEALTHY = {
    **{
        f"{stage}-{precision}": Setup(stage, precision, accumulation=2)
        for stage in range(4)
        for precision in ("fp32", "bf16", "fp16")
    },
    **{f"{stage}-offload": Setup(stage, "bf16", 2, zero=_OFFLOAD) for stage in (1, 2, 3)},
    **{
        f"{stage}-overflows": Setup(stage, "fp16", steps=12, config=_HIGH_SCALE) for stage in (2, 3)
    },
    **{f"{stage}-long": Setup(stage, "bf16", steps=102) for stage in (0, 2)},
    "2-fp32-accumulation": Setup(2, "bf16", 3, config=_IN_FP32),
    "1-fp32-accumulation": Setup(1, "bf16", 3, config=_IN_FP32),
    "2-round-robin": Setup(2, zero={"round_robin_gradients": True}),
    "2-round-robin-offload": Setup(2, zero={"round_robin_gradients": True, **_OFFLOAD}),
    "2-growing-scale": Setup(2, "fp16", config=_GROWING_SCALE),
    "2-unclipped": Setup(2, config={"gradient_clipping": 0}),
    "2-tensor-backward": Setup(2, accumulation=2, backward="tensor"),
    "3-scaled-backward": Setup(3, "fp16", 2, backward="scaled"),
    "2-recomputed": Setup(2, accumulation=2, backward="tensor", recomputes=True),
    "3-recomputed": Setup(3, accumulation=2, recomputes=True),
    "3-sub-groups": Setup(3, zero={"sub_group_size": 20}),
}
# Sample 26 is rank 0's and 27 is rank 1's. Both are in the fourth batch.
BAD_SAMPLES = {
    "0-bad-sample": Setup(0, "bf16", bad_sample=27),
    "1-bad-sample": Setup(1, accumulation=2, bad_sample=26),
    "2-bad-sample": Setup(2, "bf16", bad_sample=27),
    "2-bad-sample-fp16": Setup(2, "fp16", bad_sample=27, bad_value=math.inf),
    "3-bad-sample": Setup(3, "bf16", 2, bad_sample=27),
    "2-bad-sample-own-loader": Setup(2, bad_sample=27, uses_own_loader=True),
    "3-bad-last-sample": Setup(3, steps=4, bad_sample=26),
}
BAD_GRADIENTS = {f"{stage}-bad-gradient": Setup(stage, bad_gradient=(3, 1)) for stage in (2, 3)}
_UNCHECKED = {"bf16": {"enabled": True, "check_grad_overflow": False}}
SPOILED = {
    "0-spoiled": Setup(0, bad_sample=27),
    "2-spoiled": Setup(2, "bf16", bad_sample=27, config=_UNCHECKED),
}
DIRECT = HEALTHY | BAD_SAMPLES | BAD_GRADIENTS | SPOILED

# Each with the arguments of load_checkpoint.
RESUMED = {
    **{f"{stage}-resumed": (Setup(stage, "bf16", steps=48), {}) for stage in range(4)},
    "2-resumed-after-skips": (Setup(2, "fp16", steps=48, config=_HIGH_SCALE), {}),
    "2-lost-optimizer": (Setup(2, steps=48), {"load_optimizer_states": False}),
    "3-lost-optimizer": (Setup(3, steps=48), {"load_optimizer_states": False}),
}
THROUGH_ACCELERATE = {"accelerate": Setup(2, accumulation=2, bad_sample=45)}
# Each with whether it trains LoRA's adapters alone.
THROUGH_TRANSFORMERS = {
    "trainer-1": (Setup(1, accumulation=2), False),
    "trainer-2-lora": (Setup(2, "bf16", 2, steps=40), True),
    "trainer-3": (Setup(3, "bf16", 2), False),
    "trainer-3-lora": (Setup(3, steps=40), True),
}
