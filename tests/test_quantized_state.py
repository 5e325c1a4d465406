"""An optimizer's state that is a subclass with other tensors inside, as torchao's is."""

import torch

from pymonitor.rewind.snapshot import HostSnapshot
from pymonitor.run.resuming import fingerprint_of


class Quantized(torch.Tensor):
    """It cannot be indexed, and its `to` shares the codes even when it is asked for a copy."""

    def __new__(cls, codes):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes):
        self.codes = codes

    def __tensor_flatten__(self):
        return ["codes"], None

    @classmethod
    def __tensor_unflatten__(cls, inner, context, size, stride):
        return cls(inner["codes"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func is torch.ops.aten.copy_.default:
            args[0].codes.copy_(args[1].codes)
            return args[0]
        if func in (torch.ops.aten.detach.default, torch.ops.aten._to_copy.default):
            return cls(args[0].codes)
        raise NotImplementedError(func)


def state_of(code):
    return {"exp_avg": Quantized(torch.full((4, 4), code, dtype=torch.uint8))}


def test_snapshot_has_its_own_copy_however_often_it_is_restored():
    snapshot, state = HostSnapshot(), state_of(1)
    snapshot.take(state, [])
    for is_gone in (False, True, False):
        state["exp_avg"].codes.fill_(2)
        if is_gone:
            state.clear()
        snapshot.restore(state, [])
        assert state["exp_avg"].codes.eq(1).all()


def test_run_tells_one_saved_state_from_another():
    first, again, other = (fingerprint_of([state_of(code)], [], []) for code in (1, 1, 2))
    assert first == again != other
