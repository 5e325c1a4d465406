"""`pymonitor.watch` and the wrapper in a real Jupyter kernel, with cells that are run again."""

import html

import pytest

from tests.support import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

DATA = """
import torch, pymonitor
from torch import nn
from torch.nn.utils import clip_grad_norm_
torch.manual_seed(0)
inputs = torch.randn(256, 8)
targets = inputs.sum(1, keepdim=True)
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, targets), 16)
"""
MODEL = "model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))"
OPTIMIZER = """
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
"""
TRAIN = """with pymonitor.watch({}) as run:
    for epoch in range(6):
        for x, y in loader:
            optimizer.zero_grad()
            loss = {}
            loss.backward()
            clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
run"""
LOSS = "nn.functional.mse_loss(model(x), y)"
WRAPPED = """
optimizer = pymonitor.MonitoredOptimizer(torch.optim.AdamW(model.parameters(), 0.01), model)
for x, y in pymonitor.track(loader, optimizer, progress=False):
    (loss := nn.functional.mse_loss(model(x), y)).backward()
    optimizer.step(loss=loss)
    optimizer.zero_grad()
optimizer"""
CELLS = [
    *(DATA, MODEL, OPTIMIZER),
    ("healthy", TRAIN.format("", LOSS)),
    ("again", TRAIN.format("", LOSS)),
    MODEL,
    ("old model", TRAIN.format("", LOSS)),
    *(OPTIMIZER, "inputs[100, 3] = float('nan')"),
    ("bad sample", TRAIN.format("guard=True", LOSS)),
    ("wrapper", WRAPPED),
    *(DATA, MODEL, OPTIMIZER),
    ("crash", TRAIN.format("", f"{LOSS} * [1, 1][epoch]")),
    ("after the crash", "run"),
    ("trace", TRAIN.format("trace=True", f"(-{LOSS}).sqrt()")),
    (
        "undone",
        "clip_grad_norm_ is torch.nn.utils.clip_grad_norm_, torch.save.__code__.co_filename",
    ),
]


def make_notebook():
    from nbformat import v4

    named = [cell if isinstance(cell, tuple) else ("", cell) for cell in CELLS]
    cells = [v4.new_code_cell(source.strip(), metadata={"label": name}) for name, source in named]
    return v4.new_notebook(cells=cells)


@pytest.fixture(scope="module")
def cells(tmp_path_factory):
    from nbclient import NotebookClient

    folder = tmp_path_factory.mktemp("kernel")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT))
        patch.setenv("IPYTHONDIR", str(folder))
        client = NotebookClient(make_notebook(), kernel_name="python3", allow_errors=True)
        notebook = client.execute(cwd=folder)
    failed = [c.metadata.label for c in notebook.cells for o in c.outputs if "ename" in o]
    assert failed == ["crash"]
    return {cell.metadata.label: cell for cell in notebook.cells}


def shown(cell, kind="text/plain"):
    (result,) = (output for output in cell.outputs if output.output_type == "execute_result")
    return " ".join(html.unescape(result.data[kind]).split())


def test_healthy_block_shows_its_charts_and_can_be_run_again(cells):
    assert "No fault was found, and the loss fell" in shown(cells["healthy"], "text/html")
    assert "<svg" in shown(cells["healthy"], "text/html")
    assert "steps 96 to 191" in shown(cells["again"])
    assert "No fault was found" in shown(cells["again"])


def test_optimizer_on_the_old_model_is_named(cells):
    verdict = "and the optimizer was left on an old model. Next: Make the optimizer again."
    assert verdict in shown(cells["old model"])
    assert "resume" not in shown(cells["old model"])


def test_guard_skips_the_bad_sample_and_names_it(cells):
    assert "The guard skipped 6 steps" in shown(cells["bad sample"])
    assert "data set are: 100." in shown(cells["bad sample"])


def test_wrapper_shows_its_charts(cells):
    assert "The guard skipped 1 step (at 6)" in shown(cells["wrapper"], "text/html")
    assert "<svg" in shown(cells["wrapper"], "text/html")


def test_lines_are_those_of_a_cell(cells):
    crash, trace = cells["crash"].execution_count, cells["trace"].execution_count
    assert f"The file is Cell In[{crash}]. The line is 5." in shown(cells["after the crash"])
    assert f"Fix line 5 of Cell In[{trace}]" in shown(cells["trace"])


def test_patches_are_undone(cells):
    assert shown(cells["undone"]).startswith("(True,")
    assert "serialization.py" in shown(cells["undone"])
