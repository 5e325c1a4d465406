import pytest
import torch

from pymonitor import track
from tests.support import Run


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: torch.randint(256, (4, 3, 8, 8)).float(), ["warning"]),
        (lambda: {"image": 255 * torch.rand(4, 64).bfloat16()}, ["warning"]),
        (lambda: torch.randint(256, (4, 8, 8), dtype=torch.uint8).numpy(), ["info"]),
        (lambda: torch.rand(4, 3, 8, 8), []),
        (lambda: torch.randint(256, (4, 64)), []),
        (lambda: {"input_ids": torch.randint(256, (4, 64)).float()}, []),
        (lambda: 255.0 * torch.randint(2, (4, 8, 8)), []),
        (lambda: 255 * torch.rand(64, 1), []),
        (lambda: 100 * torch.rand(4, 64), []),  # percentages
        (lambda: 1000 * torch.rand(4, 64), []),
        (lambda: 255 * torch.rand(4, 64) - 100, []),
    ],
)
def test_raw_pixels_are_told_from_ids_masks_and_targets(make, expected):
    run = Run()
    for _ in track([make() for _ in range(3)], run.optimizer, progress=False):
        run.step()
    assert [finding.severity for finding in run.optimizer.findings()] == expected


def test_targets_in_pixels_are_not_raw_inputs():
    run, batch = Run(), (torch.randn(8, 4), 224 * torch.rand(8, 34), 255 * torch.rand(8, 3, 8, 8))
    for _ in track([batch, 224 * torch.rand(8, 17, 2)], run.optimizer, progress=False):
        run.step()
    assert run.optimizer.findings() == []
