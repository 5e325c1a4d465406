"""What we know of DeepSpeed's insides. tests/finetuning/test_deepspeed.py fails if they change.

Nothing here imports DeepSpeed, changes its state, or talks to another rank.
"""

import inspect
import sys
import weakref
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

# The engine's module and class, and the name that `pymonitor run` knows each method by. The step
# is private, but it is the one call that is made once for each update, whether skipped or not.
ENGINE = "deepspeed.runtime.engine", "DeepSpeedEngine"
METHODS = {
    "__init__": "make",
    "backward": "backward",
    "scale": "scale",
    "_backward_epilogue": "end_backward",
    "_take_model_step": "step",
}
REFUSAL = (
    "pymonitor cannot guard DeepSpeed, which clips, skips and steps by itself. Leave out the "
    "MonitoredOptimizer, and watch the program with `pymonitor run`"
)


class Unsupported(Exception):
    """Its text completes "pymonitor cannot measure DeepSpeed ..."."""


def is_stepping() -> bool:
    """Whether DeepSpeed has made the call that leads here."""
    frame = inspect.currentframe() if "deepspeed" in sys.modules else None
    while frame and not str(frame.f_globals.get("__name__")).startswith("deepspeed.runtime."):
        frame = frame.f_back
    return frame is not None


def owns(item: object) -> bool:
    """Whether it is an engine, an engine's optimizer, or a model that ZeRO has taken over."""
    if "deepspeed" not in sys.modules:
        return False
    homes = ("deepspeed.runtime.", "accelerate.utils.deepspeed")
    kinds = (kind for kind in item.__class__.__mro__ if kind.__module__.startswith(homes))
    # Its package also has plain optimizers and layers, which work without an engine.
    if any(kind.__name__.startswith("DeepSpeed") for kind in kinds):
        return True
    params = item.parameters() if isinstance(item, nn.Module) else ()
    return any(hasattr(param, "ds_id") or hasattr(param, "_hp_mapping") for param in params)


def optimizers_of(engine: Any) -> list[Optimizer]:
    """The torch optimizers that it steps, with the one that has the rates first."""
    outer = vars(engine).get("optimizer")
    found = (
        outer if isinstance(outer, Optimizer) else getattr(outer, "optimizer", None),
        vars(engine).get("basic_optimizer"),  # ZeRO builds an Adagrad again
        getattr(outer, "backup_optimizer", None),
    )
    return [each for each in found if isinstance(each, Optimizer)]


def loss_share(engine: Any, retain_graph: bool = False, scale_wrt_gas: bool = True) -> float:
    """What a micro-batch's loss counts for. It takes the further arguments of `backward`."""
    return 1 / engine.gradient_accumulation_steps() if scale_wrt_gas else 1.0


def full_shape(param: Any) -> tuple[int, ...]:
    return tuple(getattr(param, "ds_shape", param.shape))


class Engine:
    """One with no ZeRO, whose gradients are whole and in `grad`. It does not keep its engine alive.

    Attributes:
        is_partitioned: Whether each element of a gradient is on one rank alone.
        has_masters: Whether the optimizer updates copies of the parameters.
        has_weights: Whether the model's parameters hold their values between passes.
    """

    is_partitioned, has_masters, has_weights = False, False, True

    def __init__(self, engine: Any) -> None:
        self._engine = weakref.proxy(engine)

    @staticmethod
    def of(engine: Any) -> "Engine":
        # By exact class, since each subclass keeps its gradients in a way of its own.
        name = type(engine.optimizer).__name__
        if kind := Engine if isinstance(engine.optimizer, Optimizer) else _KINDS.get(name):
            return kind(engine)
        raise Unsupported(f"with its {name}")

    @property
    def model(self) -> nn.Module:
        return self._engine.module  # type: ignore[no-any-return]

    @property
    def device(self) -> Any:
        return self._engine.device

    @property
    def stage(self) -> int:
        return int(self._engine.zero_optimization_stage())

    @property
    def steps(self) -> int:
        """Skipped ones count too, and a checkpoint restores it."""
        return int(self._engine.global_steps)

    @property
    def skipped_steps(self) -> int:
        return int(self._engine.skipped_steps)

    @property
    def expects_overflows(self) -> bool:
        return bool(self._engine.fp16_enabled())

    def check_supported(self, ranks: int) -> None:
        engine, outer = self._engine, self._engine.optimizer
        params = [param for group in self.groups() for param in group]
        scalers = engine.torch_autocast_z0_gradscaler, vars(outer).get("torch_autocast_gradscaler")
        obstacles = {
            "in a pipeline": engine.pipeline_parallelism,
            "with a mixture of experts": engine.has_moe_layers,
            "with model parallelism": engine.mp_world_size > 1 or engine.seq_dp_world_size != ranks,
            "with gradients on NVMe": vars(outer).get("swap_optimizer"),
            "under DeepCompile": engine.is_deepcompile_active(),
            "under torch_autocast in float16": any(scalers),
            "with Muon, whose updates take the place of ZeRO's gradients": self.is_partitioned
            and any(getattr(param, "use_muon", False) for param in params),
        }
        if obstacle := next((text for text, holds in obstacles.items() if holds), None):
            raise Unsupported(obstacle)

    def groups(self) -> list[list[Tensor]]:
        """The model's parameters that it trains, for each of the optimizer's groups."""
        return [group["params"] for group in self._engine.optimizer.param_groups]

    def gradients(self) -> list[Tensor | None]:
        """This rank's share of each, in the order of `groups`. Ask just before a step."""
        return [param.grad for group in self.groups() for param in group]

    def masters(self) -> list[Tensor | None]:
        """The same share of the weights that the optimizer updates."""
        return [param for group in self.groups() for param in group]

    def withheld_buffers(self) -> list[list[Tensor]]:
        """What the optimizer updates in each group, if its groups are empty between steps."""
        return []

    def loss_scale(self) -> float:
        """What the gradients are multiplied by."""
        return 1.0

    def global_norm(self) -> float | None:
        """Of the latest step, if it can be trusted. Reading it waits for the device."""
        return None


class _Copies(Engine):
    """Half precision with no ZeRO. It has a float32 copy of each parameter, or of each group."""

    has_masters = True

    def groups(self) -> list[list[Tensor]]:
        return list(self._engine.optimizer.fp16_groups)

    def masters(self) -> list[Tensor | None]:
        outer = self._engine.optimizer
        if "fp32_groups_flat" not in vars(outer):
            return [copy for group in outer.fp32_groups for copy in group]
        pairs = zip(outer.fp32_groups_flat, self.groups(), strict=True)
        return [
            part
            for flat, group in pairs
            for part in flat.detach().split([param.numel() for param in group])
        ]

    def loss_scale(self) -> float:
        """These optimizers have a scale, but the engine applies one only through this method."""
        if self.expects_overflows and hasattr(self._engine.optimizer, "scale_if_loss"):
            raise Unsupported("in float16 with no ZeRO, in this version")
        return 1.0


class _Zero(Engine):
    is_partitioned = has_masters = True

    def loss_scale(self) -> float:
        return float(getattr(self._engine.optimizer, "loss_scale", 1.0))

    def global_norm(self) -> float | None:
        norm = self._engine.get_global_grad_norm()
        return None if norm is None else float(norm)


class _Stretches(_Zero):
    """Stages 1 and 2 cut each group into one stretch a rank, so most parameters are on one.

    Their `_hp_mapping`, which `safe_get_full_grad` goes by, is wrong with round_robin_gradients.
    """

    def groups(self) -> list[list[Tensor]]:
        return list(self._engine.optimizer.bit16_groups)

    def gradients(self) -> list[Tensor | None]:
        outer, found = self._engine.optimizer, dict[int, Tensor]()
        outer._wait_for_offload_copies()  # as the step itself begins by doing
        lists = outer.offload_gradient_dict if outer.cpu_offload else outer.averaged_gradients
        for number, params in enumerate(outer.params_in_partition):
            parts = (part for part in lists[number] if not getattr(part, "_zero_padding", False))
            found.update(zip(map(id, params), parts, strict=False))  # padding may follow
        return [found.get(id(param)) for group in self.groups() for param in group]

    def masters(self) -> list[Tensor | None]:
        outer, rank, found = self._engine.optimizer, self._engine.global_rank, {}
        for number, params in enumerate(outer.params_in_partition):
            flat = outer.single_partition_of_fp32_groups[number].detach()
            for param in params:
                key = outer.get_param_id(param)
                start = int(outer.grad_partition_insertion_offset[number][rank][key])
                length = param.numel() - int(outer.grad_start_offset[number][rank][key])
                found[id(param)] = flat[start : start + length]
        return [found.get(id(param)) for group in self.groups() for param in group]


class _Accumulated(_Zero):
    """Stage 1 that accumulates in float32. Each rank has all gradients, and steps a stretch."""

    def groups(self) -> list[list[Tensor]]:
        return list(self._engine.optimizer.bf16_groups)

    def gradients(self) -> list[Tensor | None]:
        params: list[Any] = [param for group in self.groups() for param in group]
        places = (p._hp_mapping and p._hp_mapping.lp_fragment_address for p in params)
        return [
            place and param._hp_grad.view(-1).narrow(0, place.start, place.numel)
            for param, place in zip(params, places, strict=True)
        ]

    def masters(self) -> list[Tensor | None]:
        params: list[Any] = [param for group in self.groups() for param in group]
        return [param._hp_mapping and param._hp_mapping.hp_fragment for param in params]


class _Partitions(_Zero):
    """Stage 3 cuts each parameter into one piece a rank, and pads the last pieces."""

    has_weights = False

    def groups(self) -> list[list[Tensor]]:
        return self._by_group(self._engine.optimizer.fp16_groups)

    def withheld_buffers(self) -> list[list[Tensor]]:
        flats = self._engine.optimizer.fp32_partitioned_groups_flat
        return self._by_group([[flat] for flat in flats])

    def gradients(self) -> list[Tensor | None]:
        outer = self._engine.optimizer
        if outer.offload_optimizer:
            return self._pieces([flat.grad for flat in outer.fp32_partitioned_groups_flat])
        pieces = {
            id(param): piece
            for number, params in enumerate(outer.fp16_groups)
            for param, piece in zip(params, outer.averaged_gradients[number], strict=True)
        }
        return [self._unpadded(p, pieces[id(p)]) for group in self.groups() for p in group]

    def masters(self) -> list[Tensor | None]:
        flats = self._engine.optimizer.fp32_partitioned_groups_flat
        return self._pieces([flat.detach() for flat in flats])

    def _by_group(self, sub_groups: list[list[Tensor]]) -> list[list[Tensor]]:
        outer = self._engine.optimizer
        groups: list[list[Tensor]] = [[] for _ in outer.optimizer.param_groups]
        for number, tensors in enumerate(sub_groups):
            groups[outer.sub_group_to_group_id[number]] += tensors
        return groups

    def _pieces(self, flats: list[Tensor]) -> list[Tensor | None]:
        outer, pieces = self._engine.optimizer, []
        for param in (param for group in self.groups() for param in group):
            number, start, length = outer.grad_position[outer.get_param_id(param)]
            pieces.append(self._unpadded(param, flats[number].narrow(0, start, length)))
        return pieces

    def _unpadded(self, param: Any, piece: Tensor) -> Tensor | None:
        length = param.ds_numel - self._engine.global_rank * piece.numel()
        return piece if length >= piece.numel() else piece[:length] if length > 0 else None


_KINDS: dict[str, type[Engine]] = {
    "FP16_Optimizer": _Copies,
    "FP16_UnfusedOptimizer": _Copies,
    "BF16_Optimizer": _Accumulated,
    "DeepSpeedZeroOptimizer": _Stretches,
    "DeepSpeedZeroOptimizer_Stage3": _Partitions,
}
