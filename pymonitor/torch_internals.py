"""The core's uses of torch's private attributes. The tests of each feature fail if one changes."""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch._compile import _disable_dynamo
from torch.optim import Optimizer, lr_scheduler
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _python_dispatch

_Method = TypeVar("_Method", bound=Callable[..., Any])
# The fused steps of these releases were compared with updaters/kernels.py, line by line.
_IS_KNOWN_RELEASE = torch.__version__.split(".")[:2] in [["2", str(n)] for n in range(10, 15)]
# Of those that this thread has made so far.
count_autograd_nodes: Callable[[], int] = torch.autograd._get_sequence_nr  # type: ignore[attr-defined]


def initialize_base(wrapper: Optimizer) -> None:
    """Sets up what `Optimizer.__init__` would, which itself would wipe the inner optimizer."""
    Optimizer.__setstate__(wrapper, {})


def delegates_hooks(step: _Method) -> _Method:
    """Marks a `step` that calls another, so that global step hooks fire once and not twice."""
    step.hooked = True  # type: ignore[attr-defined]
    return step


def with_state_dict_hooks(state_dict: _Method) -> _Method:
    """For a `state_dict` that does not call torch's own, which is what runs the hooks."""

    @functools.wraps(state_dict)
    def hooked(optimizer: Optimizer) -> Any:
        for hook in optimizer._optimizer_state_dict_pre_hooks.values():
            hook(optimizer)
        saved = state_dict(optimizer)
        for post_hook in optimizer._optimizer_state_dict_post_hooks.values():
            saved = post_hook(optimizer, saved) or saved
        return saved

    return cast(_Method, hooked)


def with_load_hooks(load_state_dict: _Method) -> _Method:
    @functools.wraps(load_state_dict)
    def hooked(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        saved = dict(state_dict)
        for hook in optimizer._optimizer_load_state_dict_pre_hooks.values():
            saved = hook(optimizer, saved) or saved
        load_state_dict(optimizer, saved)
        for post_hook in optimizer._optimizer_load_state_dict_post_hooks.values():
            post_hook(optimizer)

    return cast(_Method, hooked)


def never_compiled(method: _Method) -> _Method:
    """Like `torch.compiler.disable`, without the seconds that importing the compiler takes."""
    return cast(_Method, _disable_dynamo(method))


def compile_only_inline(function: Callable[..., Any]) -> None:
    """The compiler may trace it as part of its caller, but starts no graph of its own for it."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)


# What each replacement of `pymonitor run` stands for.
INTERCEPTED: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def runs_closure_first(optimizer: Optimizer) -> bool:
    """Whether `step` is known to do nothing before it calls its closure."""
    has_hooks = optimizer._optimizer_step_pre_hooks or _global_optimizer_pre_hooks
    return is_torchs_own(optimizer.__class__.step) and not has_hooks


def note_step_call(optimizer: Optimizer) -> None:
    """Keeps a scheduler from warning about call order when the first step is skipped."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def has_step_hooks(optimizer: Optimizer) -> bool:
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
    )


def compiled_original(model: Any) -> Any:
    return getattr(model, "_orig_mod", model)


def has_compiled() -> bool:
    """Whether `torch.compile` has been at work in this process."""
    utils = sys.modules.get("torch._dynamo.utils")
    return utils is not None and bool(utils.counters.get("frames"))


def is_ordinary_tensor(tensor: torch.Tensor) -> bool:
    """Whether it holds real numbers in plain memory, which any operator takes."""
    return is_plain(tensor) and not (tensor.is_quantized or tensor.is_complex())


def has_patched_step(optimizer: Optimizer) -> bool:
    """Schedulers patch it too, but only to note the call."""
    step = vars(optimizer).get("step")
    return step is not None and not (
        getattr(step, "__globals__", None) is vars(lr_scheduler)
        and step.__wrapped__ is optimizer.__class__.step
    )


def is_known_step(step: Any) -> bool:
    """Whether it does nothing but what updaters/kernels.py does in its place."""
    return _IS_KNOWN_RELEASE and is_torchs_own(step)


@functools.lru_cache(maxsize=16)
def is_torchs_own(step: Any) -> bool:
    """A patch may copy the name and module of what it wraps, but not its globals."""
    step = INTERCEPTED.get(step, step) if inspect.isfunction(step) else step
    module = getattr(step, "__globals__", {}).get("__name__", "")
    inner = getattr(step, "__wrapped__", None)
    return module.startswith("torch.optim.") and (inner is None or is_torchs_own(inner))


def run_as_step(optimizer: Optimizer, update: Callable[..., None], *arguments: Any) -> None:
    """With autograd off, and with the marks by which a scheduler and the profiler see a step."""
    optimizer._opt_called = True  # type: ignore[attr-defined]
    was_enabled = torch.is_grad_enabled()
    try:
        torch._C._set_grad_enabled(False)  # `no_grad` costs as much as measuring a small model
        if not torch._C._autograd._profiler_enabled():
            return update(*arguments)
        name = f"Optimizer.step#{optimizer.__class__.__name__}.step"
        with torch.autograd.profiler.record_function(name):
            update(*arguments)
            optimizer._optimizer_step_code()
    finally:
        torch._C._set_grad_enabled(was_enabled)


def group_by_dtype(columns: list[list[Any]]) -> list[list[list[Any]]]:
    grouped = Optimizer._group_tensors_by_device_and_dtype(columns)
    return [parts for parts, _ in grouped.values()]


def local_tensors(tensors: Iterable[Any]) -> list[Any]:
    """What `to_local` gives for each DTensor, without its cost. Others stay as they are."""
    return [getattr(tensor, "_local_tensor", tensor) for tensor in tensors]


def gradients_of_subclasses(params: list[torch.Tensor]) -> list[Any]:
    """Most of the time of a subclass's `grad` goes into looking for an override."""
    with torch._C.DisableTorchFunctionSubclass():
        return [param.grad for param in params]


def find_other_layouts(gradients: list[Any], params: list[Any]) -> list[int]:
    """Where a DTensor gradient may not be placed as its parameter is."""
    pairs = enumerate(zip(gradients, params, strict=True))
    return [i for i, (g, p) in pairs if (spec := getattr(g, "_spec", None)) and spec is not p._spec]


def has_fused_adagrad(device: torch.device) -> bool:
    # The dispatcher has the CUDA kernel before 2.12, but the optimizer refuses to call it.
    if device.type == "cuda" and torch.__version__ < "2.12":
        return False
    key = device.type.upper()
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::_fused_adagrad_", key)


def version_of(tensor: torch.Tensor) -> int:
    """It grows with each write in place. Tensors made under inference_mode keep no count."""
    try:
        return tensor._version
    except RuntimeError:
        return 0


def is_unscaling(frame: FrameType | None) -> bool:
    """Whether this is where a GradScaler goes through an optimizer's gradients."""
    return frame is not None and frame.f_code.co_name == "_unscale_grads_"


def is_wrapper_subclass(kind: type[torch.Tensor]) -> bool:
    """Such as a DTensor or a masked tensor, which has no memory of its own."""
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def hold_from_cpp(tensor: torch.Tensor) -> object:
    """A Python reference would not count among those of C++."""
    return torch._C.ScriptList([tensor])


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


START_OF_BACKWARD = torch.autograd.graph._engine_run_backward.__code__


def dispatch_modes() -> list[Any]:
    return _python_dispatch._get_current_dispatch_mode_stack()


def dtypes_of_results(node: Any) -> list[torch.dtype]:
    """Of the forward operation that this node of a graph goes back through."""
    return [metadata.dtype for metadata in node._input_metadata]


def is_in_backward() -> bool:
    """On whichever thread runs the pass: in a node, a hook, or a callback at its end."""
    return torch._C._current_graph_task_id() != -1


def is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def uses_compiled_autograd() -> bool:
    """It compiles the hooks of tensors too, and does so again when they change."""
    utils = sys.modules.get("torch._dynamo.utils")
    return bool(getattr(utils, "counters", {}).get("compiled_autograd"))


def buffers_of(layer: nn.Module) -> Any:
    """The live table. Going through `Module.__getattr__` would cost ten times as much."""
    return layer._buffers


def buffer_in(buffers: Any, name: str) -> Any:
    """`None` if the program has removed it. A scripted module's table has no `get`."""
    return buffers[name] if name in buffers else None  # noqa: SIM401


def is_plain(value: object) -> bool:
    """Whether it is a tensor with memory of its own, and no stand-in of a tracer or a transform."""
    return (
        type(value) is torch.Tensor
        and value.layout is torch.strided
        and not (value.is_meta or value.is_nested)
        and not torch._C._functorch.is_functorch_wrapped_tensor(value)
    )


def mark_of_gradient(layer: nn.Module) -> object:
    """It changes with each backward pass through the layer's weight. `None` if there is none."""
    weight = layer._parameters.get("weight")
    gradient = weight.grad if weight is not None and weight.is_leaf else None
    return None if gradient is None else (id(gradient), version_of(gradient))


def has_borrowed_buffers(layer: nn.Module) -> bool:
    """As a replica of `DataParallel` has, and any module inside `functional_call`."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "_functional_call":
        frame = frame.f_back
    return frame is not None or "_is_replica" in vars(layer)


def own_parameters(module: nn.Module) -> dict[str, torch.Tensor]:
    """Unlike `named_parameters`, it runs none of a subclass's code."""
    return {name: param for name, param in module._parameters.items() if param is not None}


def is_fsdp1_shard(param: torch.Tensor) -> bool:
    return hasattr(param, "_fsdp_flattened") or hasattr(param, "_is_flat_param")


def overlaps_with_ddp(zero: Any) -> bool:
    return bool(zero._overlap_with_ddp)


def is_joining(ddp: Any) -> bool:
    return bool(ddp._join_config.enable)


# Each makes a step with zero gradients, only to have the optimizer create its state.
_STATE_INITIALIZERS = {
    "_init_optim_state": "torch.distributed.checkpoint.state_dict",
    "broadcast_optimizer_state": "horovod.torch.functions",
}


def is_initializing_state(optimizer: Optimizer) -> bool:
    """Nothing but the caller tells such a step from a real one at the start of a warm-up."""
    if optimizer.state or sys.modules.keys().isdisjoint(_STATE_INITIALIZERS.values()):
        return False
    frame = inspect.currentframe()
    # Deep enough for the wrappers of a scheduler and a trainer.
    for _ in range(10):
        if not (frame := frame and frame.f_back):
            break
        module = _STATE_INITIALIZERS.get(frame.f_code.co_name)
        if module and module == frame.f_globals.get("__name__"):
            return True
    return False
