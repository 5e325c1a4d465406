"""The methods through which programs and trainers log their evaluations. It imports no torch."""

from collections.abc import Callable, Mapping
from typing import Any

from pymonitor.compat import lightning, transformers

_Scalars = Mapping[str, Any]


def _of_scalar(writer: object, tag: str, scalar_value: object, *_: Any, **__: Any) -> _Scalars:
    return {tag: scalar_value}


def _of_scalars(
    writer: object, main_tag: str, tag_scalar_dict: _Scalars, *_: Any, **__: Any
) -> _Scalars:
    return {f"{main_tag}/{tag}": value for tag, value in tag_scalar_dict.items()}


def _of_trainer(trainer: object, logs: _Scalars, *_: Any, **__: Any) -> _Scalars:
    return transformers.logged_scalars(logs)


def _of_loop(loop: Any, *_: Any, **__: Any) -> _Scalars:
    return lightning.evaluation_metrics(loop.trainer)


_WRITERS = ("torch.utils.tensorboard.writer", "tensorboardX.writer")
_Call = tuple[str, str, Callable[..., _Scalars]]
# Each module, with a class in it, its method, and what gives the scalars from the same arguments.
LOGGING_CALLS: list[tuple[str, _Call]] = [
    *((module, ("SummaryWriter", "add_scalar", _of_scalar)) for module in _WRITERS),
    *((module, ("SummaryWriter", "add_scalars", _of_scalars)) for module in _WRITERS),
    ("transformers.trainer", ("Trainer", "log", _of_trainer)),
    *((m, ("_EvaluationLoop", "_on_evaluation_end", _of_loop)) for m in lightning.EVALUATION_LOOPS),
]
