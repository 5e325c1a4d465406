"""A trainable parameter of the optimizer gets no gradient.

Most such parameters are harmless, such as an unused head. It is a warning only if nothing at all
is trained, if a layer's output is seen to lose its graph on the way to a later layer, or if a
checkpoint gives it none.
"""

from collections.abc import Generator

from torch import Tensor
from torch.nn.parameter import is_lazy

from pymonitor import torch_internals
from pymonitor.checks.loop.helpers.checkpoints import CheckpointFinder
from pymonitor.checks.loop.helpers.cuts import CutFinder
from pymonitor.checks.loop.helpers.torch_internals import list_parameters, parameters_by_id
from pymonitor.checks.loop.helpers.view import (
    FOLLOW_UP,
    INTERVAL,
    Loop,
    LoopCheck,
    describe,
    first_of,
)
from pymonitor.diagnosis.finding import found
from pymonitor.diagnosis.registry import Check
from pymonitor.records import Finding

CHECK = Check(
    code="no_gradient",
    reads=("loop",),
    headline="some parameters get no gradient",
    advice="Check that the loss depends on them",
    role="cause",
    precedence=60,
    once_per=("kind", "reason"),
)

_ById = dict[int, Tensor]


def watch(loop: Loop) -> LoopCheck:
    if _is_all_frozen(loop):
        yield from _watch_frozen(loop)
    if loop.module is None:
        return
    first_age = loop.age
    judged: set[int] = set()  # which includes those that get a gradient now and then
    standing: list[tuple[Finding, list[Tensor]]] = []
    while True:
        step, is_start = loop.step, loop.age == first_age
        if is_start or _lacking(loop).keys() - judged:
            steps = INTERVAL - 1 if is_start else FOLLOW_UP
            untrained, finders = yield from _follow(loop, steps, judged)
            if untrained and (outcome := _judge(loop, untrained, step, is_start, *finders)):
                loop.reports.report(outcome[0])
                standing.append(outcome)
        if not standing:
            yield loop.until_next_look
            continue
        for _ in range(loop.until_next_look):
            yield 1
            standing = [outcome for outcome in standing if _still_stands(loop, *outcome)]


def _is_all_frozen(loop: Loop) -> bool:
    """A trainer gives its optimizer only the trainable parameters, so that may have none."""
    if loop.module is None and loop.parameters.tensors:
        return False  # the rest of the model may be training
    params = (*loop.parameters.tensors, *list_parameters(loop.module))
    return not loop.trained() and not any(param.requires_grad for param in params)


def _watch_frozen(loop: Loop) -> LoopCheck:
    """It ends when something is unfrozen."""
    step = loop.step
    yield INTERVAL - 1
    if not _is_all_frozen(loop):
        return
    what = "Every parameter is frozen" if loop.parameters.tensors else "The optimizer is empty"
    message = (
        f"{what}, so nothing is being trained. Call requires_grad_() on the parameters to train "
        "before the optimizer is made. PEFT loads a saved adapter frozen, unless from_pretrained() "
        "is given is_trainable=True."
    )
    loop.reports.report(finding := found(CHECK.code, "warning", step, message, kind="frozen"))
    while _is_all_frozen(loop):
        yield loop.until_next_look
    loop.reports.withdraw(finding)


def _lacking(loop: Loop) -> _ById:
    if None not in (versions := loop.gradient_versions()):
        return {}
    return {
        id(param): param
        for param, version in zip(loop.parameters.tensors, versions, strict=True)
        if version is None
        and param.requires_grad
        and not is_lazy(param)
        and param.numel()
        and not torch_internals.is_fsdp1_shard(param)  # its gradient may be on another rank
    }


def _follow(
    loop: Loop, steps: int, judged: set[int]
) -> Generator[int, None, tuple[_ById, tuple[CutFinder, CheckpointFinder]]]:
    """Those that lack a gradient throughout. The last step's forward pass is watched."""
    lacking = _lacking(loop)
    untrained = {key: param for key, param in lacking.items() if key not in judged}
    finders = CutFinder(), CheckpointFinder()
    for remaining in reversed(range(steps)):
        with loop.hooks(__name__) as hooks:
            for finder in finders if untrained and not remaining else ():
                finder.attach(loop, hooks, untrained.keys())
            yield 1
        earlier, lacking = lacking, _lacking(loop)
        judged.update(earlier.keys() - lacking.keys())
        untrained = {key: param for key, param in untrained.items() if key in lacking}
    judged.update(untrained)
    return untrained, finders


def _judge(
    loop: Loop,
    untrained: _ById,
    step: int,
    is_start: bool,
    finder: CutFinder,
    checkpoints: CheckpointFinder,
) -> tuple[Finding, list[Tensor]] | None:
    cut = finder.cut
    if inside := {key: untrained[key] for key in untrained if key in checkpoints.cut_off}:
        untrained, kind = inside, "checkpoint"
        cause = (
            "They run inside a reentrant activation checkpoint none of whose inputs requires a "
            "gradient, as after a frozen embedding, so backward() never enters it. Pass "
            "use_reentrant=False, or call the model's enable_input_require_grads()."
        )
    elif cut and (
        before_cut := {key: untrained[key] for key in untrained if key in cut.parameters}
    ):
        untrained, kind = before_cut, "cut"
        cause = (
            f"The output of {cut.source} has a graph, but what reaches {cut.target} has none. "
            "Look between them for detach(), .data, .numpy() or torch.tensor(). To freeze a "
            "parameter on purpose, call requires_grad_(False) on it."
        )
    elif cause := _why_nothing_is_trained(loop, finder.is_model_idle):
        kind = "all"
    elif is_start:
        kind = "unused"
        cause = (
            "That is as it should be for a part of the model that is unused, or frozen by "
            "no_grad(). Otherwise, check that the loss depends on it, with no detach() in between."
        )
    else:
        return None
    named = loop.names_by_id()
    names = [named[key] for key in untrained]
    steps = INTERVAL if is_start else FOLLOW_UP + 1
    message = f"No gradient reached {describe(names)} in {steps} steps in a row. {cause}"
    evidence = {"kind": kind, "parameters": first_of(names), "count": len(names)}
    finding = found(
        CHECK.code, "info" if kind == "unused" else "warning", step, message, **evidence
    )
    return finding, list(untrained.values())


def _why_nothing_is_trained(loop: Loop, is_model_idle: bool) -> str:
    if loop.trained() or loop.is_on_old_model:
        return ""
    in_model = parameters_by_id(loop.module)
    if all(param.grad is None for param in in_model.values()):
        if is_model_idle:  # such as a critic that joins in later
            return ""
        return (
            "Nothing is being trained. Call loss.backward() before step(), with no zero_grad() "
            "between the two, and check that the loss is not detached or rebuilt by torch.tensor()."
        )
    if in_model.keys().isdisjoint(map(id, loop.parameters.tensors)):
        return (
            "The model gets gradients, but the optimizer holds none of its parameters. Build the "
            "optimizer after the model has been copied, replaced or sharded."
        )
    return ""


def _still_stands(loop: Loop, finding: Finding, params: list[Tensor]) -> bool:
    """Takes the finding back if a gradient comes after all, or the cause proves to be another."""
    looked_at = params[:1] if loop.age % INTERVAL else params
    if not loop.is_on_old_model and all(param.grad is None for param in looked_at):
        return True
    loop.reports.withdraw(finding)
    return False
