"""How a block's result and a wrapper show in a notebook."""

import html
import math

import pytest

import pymonitor
from pymonitor import MonitoredOptimizer
from pymonitor.report import notebook
from tests.run.cells import Cells, faults
from tests.run.programs import loss_on, make_loader


def page_in(shown):
    return html.unescape(shown.partition('srcdoc="')[2].partition('"')[0])


def test_result_shows_as_the_page_with_no_value_of_a_sample(tmp_path):
    with pymonitor.watch(True, log_dir=tmp_path) as run:
        Cells().train(7.25e30, epochs=2)
    assert "7.25e+30" in faults(run)["bad_samples"].message
    page = page_in(run._repr_html_())
    assert "<svg" in page
    for shown in (page, repr(run)):
        assert "bad_samples" in shown
        assert "7.25e+30" not in shown


def test_without_the_report_extra_it_shows_the_text(tmp_path, monkeypatch):
    monkeypatch.setattr(notebook, "can_draw_pages", lambda: False)
    with pymonitor.watch(log_dir=tmp_path) as run:
        assert run._repr_html_() is None
        Cells().train()
    assert "10 points" in run._repr_html_()
    assert "report extra" in run._repr_html_()


@pytest.mark.parametrize("has_folder", [False, True])
def test_wrapper_shows_as_the_page(tmp_path, has_folder):
    cells = Cells()
    folder = tmp_path if has_folder else None
    with MonitoredOptimizer(cells.optimizer, cells.model, log_dir=folder) as wrapper:
        assert wrapper._repr_html_() is None
        for step, batch in enumerate([*make_loader(math.nan)] * 2):
            (loss := loss_on(cells.model, batch)).backward()
            wrapper.log({"val_loss": 3.0 - step / 10} if step % 4 == 0 else {})
            wrapper.step(loss=loss)
            wrapper.zero_grad()
        page = page_in(wrapper._repr_html_())
    assert "20 points, steps 0 to 19" in page
    assert "The guard skipped 2 steps (at 5, 15)" in page
    assert all(part in page for part in ("<svg", "nonfinite", "Validation", "rate was 0.01"))
