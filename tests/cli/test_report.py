import json
import math
import re

import pytest
from torch import nn

from pymonitor import track
from pymonitor.cli import main, report
from tests.formats.logs import CSV, write
from tests.support import Run


def test_text_and_json(tmp_path, capsys):
    path = str(write(tmp_path, CSV))
    assert main(["report", path]) == 0
    assert "WARNING loss_spike at step 600" in capsys.readouterr().out
    main(["report", path, "--json"])
    printed = json.loads(capsys.readouterr().out)
    assert printed["points"] == 100
    assert list(printed["findings"][0]) == ["code", "severity", "step", "message", "evidence"]


def test_page_is_self_contained_and_names_stay_text(tmp_path, capsys):
    name = "<script>$\\frac{$\x1b[2J</script>"
    run = Run(model=nn.ModuleDict({name: nn.Linear(2, 2)}), log_dir=tmp_path / "<b>")
    for index in track(range(30), run.optimizer, progress=False):
        run.step(math.nan if index == 20 else 1 + index / 100)
    run.optimizer.close()
    main(["report", str(tmp_path / "<b>"), "--html", str(tmp_path / "page.html")])
    page = (tmp_path / "page.html").read_text()
    assert "&lt;script&gt;" in page
    assert not re.search("<script|<b>|https?:", page)
    assert page.count('src="data:image/png;base64,') == page.count("src=") == 4
    assert "\x1b" not in capsys.readouterr().out


@pytest.mark.parametrize("losses", [["nan"] * 3, [1], [0, 0], [-1e308, 1e308, "inf"]])
def test_page_of_an_odd_curve(tmp_path, losses):
    path = write(tmp_path, "".join(f"loss {loss}\n" for loss in losses))
    main(["report", str(path), "--html", str(tmp_path / "page.html")])
    assert "<img" in (tmp_path / "page.html").read_text()


def test_page_and_text_of_several_fits(tmp_path, capsys):
    path = write(tmp_path, CSV + CSV)
    main(["report", str(path), "--html", str(tmp_path / "page.html")])
    assert "200 points in 2 fits" in " ".join(capsys.readouterr().out.split())
    assert "In fit 2 of 2: " in (tmp_path / "page.html").read_text()


def test_failures_are_one_line_and_overwrite_nothing(tmp_path, capsys, monkeypatch):
    def fails(*arguments):
        with pytest.raises(SystemExit, match="2"):
            main(["report", *map(str, arguments)])
        return capsys.readouterr().err

    path = write(tmp_path, CSV)
    assert "No such file" in fails(tmp_path / "missing")
    assert "not replaced" in fails(path, "--html", path)
    assert path.read_text() == CSV
    monkeypatch.setattr(report, "can_write_pages", lambda: False)
    assert "report extra" in fails(path, "--html", tmp_path / "page.html")
