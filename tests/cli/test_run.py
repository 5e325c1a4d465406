"""`pymonitor run` beside `python`, each in a process of its own."""

import json
import os
import shlex
import signal
import subprocess
import sys
import textwrap

import pytest

from pymonitor import diagnose
from pymonitor.cli import main
from pymonitor.formats import endings
from tests import manual
from tests.run.programs import BAD_SAMPLE
from tests.support import ROOT, only, read_steps

RUN = ("-m", "pymonitor", "run", "--log-dir", "log")
ABOUT_ITSELF = """
    import atexit, sys, threading
    print(sys.argv, sys.path, __name__, __file__, __package__, __spec__ and __spec__.name)
    print(type(__loader__), type(__builtins__), sorted(globals()))
    def show():
        print(sys.modules["__main__"].show is show)
        print({"torch", "numpy"} & set(sys.modules))
    atexit.register(show)
    threading.Timer(0.01, print, ["a thread"]).start()
"""


def python(folder, *arguments):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=200,
        check=False,
    )


def write(path, source):
    path.parent.mkdir(exist_ok=True)
    path.write_text(textwrap.dedent(source))


def assert_ends_alike(folder, *arguments):
    bare, watched = python(folder, *arguments), python(folder, *RUN, *arguments)
    assert (watched.returncode, watched.stdout) == (bare.returncode, bare.stdout)
    assert bare.stderr in watched.stderr
    return watched


@pytest.mark.parametrize("target", ["tools/train.py", "-m tools.train", "-m tools", "tools"])
def test_program_sees_what_python_would_show_it(tmp_path, target):
    for name in ("train", "__main__"):
        write(tmp_path / f"tools/{name}.py", ABOUT_ITSELF)
    watched = assert_ends_alike(tmp_path, *target.split(), "--guard", "-m", "--", "-h", "--l")
    assert watched.stdout.endswith("True\nset()\n")
    assert "saw no step" in watched.stderr


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("raise SystemExit(7)", 7),
        ("raise SystemExit('a message')", 1),
        ("def load():\n    open('missing')\nload()", 1),
        ("def broken(:", 1),
        ("import signal\nsignal.raise_signal(signal.SIGINT)", -signal.SIGINT),
        ("import sys\nsys.excepthook = lambda *error: print(error[2].tb_lineno)\n1 / 0", 1),
    ],
)
def test_status_and_traceback_are_the_programs(tmp_path, source, status):
    write(tmp_path / "train.py", source)
    assert assert_ends_alike(tmp_path, "train.py").returncode == status


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["missing.py"], "cannot open the script missing.py"),
        (["python", "train.py"], "Name the script itself"),
        (["--log-dir", f"{__file__}/log", __file__], "is not a folder"),
        (["--log-dir", "s3://bucket", __file__], "must be a local folder"),
        (["--max-norm", "1", __file__], "--max-norm changes the training, so it needs --guard"),
        (["--on-divergence", "rewind", __file__], "needs --guard"),
        (["--guard", "--max-norm", "0", __file__], "must be a positive number or auto"),
        (["--guard", "--max-norm", "nan", __file__], "must be a positive number or auto"),
        (["--mute", "overfit", __file__], "overfitting"),
        (["--notify", "no-such-notifier x", __file__], "names no program"),
        (["--notify", "", __file__], "names no program"),
        (["--notify", "echo 'open", __file__], "No closing quotation"),
    ],
)
def test_bad_arguments_are_refused_before_the_program_starts(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *arguments])
    assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "error", "status"),
    [("fork", "KeyboardInterrupt", -signal.SIGINT), ("spawn", "ValueError", 1)],
)
def test_run_with_workers_that_is_cut_short_ends_with_the_report(tmp_path, method, error, status):
    source = f"""
        import math, torch
        from tests.run.programs import loss_on, make_data, make_network

        class Samples:  # a worker finds this by importing the main module again
            def __init__(self): self.data = make_data(math.nan)
            def __len__(self): return len(self.data)
            def __getitem__(self, index): return self.data[index]

        def stop(*arguments):
            raise {error}

        if __name__ == "__main__":
            model = make_network()
            optimizer = torch.optim.AdamW(model.parameters())
            loader = torch.utils.data.DataLoader(
                Samples(), 4, num_workers=1, multiprocessing_context="{method}"
            )
            for batch in loader:
                optimizer.zero_grad()
                loss_on(model, batch).backward()
                optimizer.step()
            optimizer.register_step_pre_hook(stop)
            optimizer.step()
    """
    write(tmp_path / "train.py", source)
    watched = python(tmp_path, *RUN, "train.py")
    traceback, _, report = watched.stderr.partition("Traceback")[2].partition("The report for")
    assert (watched.returncode, watched.stdout) == (status, "")
    assert "optimizer.step()" in traceback
    assert "pymonitor/" not in traceback
    assert "bad_samples" in report
    assert "saw no step" not in watched.stderr
    assert only(diagnose(tmp_path / "log"), "bad_samples").evidence["indices"] == [BAD_SAMPLE]


@pytest.mark.slow
@pytest.mark.parametrize(
    "session",
    [
        pytest.param(text, id=page.name)
        for page in manual.PAGES
        for language, text in manual.blocks_of(page)
        if language == "console"
    ],
)
def test_manuals_session_prints_what_is_shown(tmp_path, session):
    command, _, shown = session.partition("\n")
    write(tmp_path / "train.py", manual.train_py())
    watched = python(tmp_path, "-m", *shlex.split(command)[1:])
    assert watched.returncode == 0
    assert manual.has_in_order(watched.stdout + watched.stderr, shown)
    if "--guard" not in command:
        assert watched.stdout == "final loss nan\n"
    if "--notify" in command:
        last = json.loads((tmp_path / "notices.jsonl").read_text().splitlines()[-1])
        assert (last["event"], last["status"]) == ("ending", "failed")


@pytest.mark.slow
def test_wrapper_imports_nothing_of_the_command(tmp_path):
    source = """
        import sys, torch
        from pymonitor import MonitoredOptimizer, track
        model = torch.nn.Linear(1, 1)
        with MonitoredOptimizer(torch.optim.SGD(model.parameters()), model, log_dir="log") as own:
            for batch in track(torch.utils.data.DataLoader(torch.ones(2, 1)), own):
                model(batch).sum().backward()
                own.step()
        print({"pymonitor.run", "pymonitor.cli"} & set(sys.modules))
    """
    assert python(tmp_path, "-c", textwrap.dedent(source)).stdout == "set()\n"


@pytest.mark.slow
def test_sample_that_made_the_program_exit_is_named(tmp_path):
    source = """
        import math, sys, torch
        from tests.run.programs import loss_on, make_loader

        def train():
            model = torch.nn.Linear(4, 1)
            optimizer = torch.optim.SGD(model.parameters())
            for batch in make_loader(math.nan):
                optimizer.zero_grad()
                if (loss := loss_on(model, batch)).isnan():
                    sys.exit(3)
                loss.backward()
                optimizer.step()

        train()
    """
    write(tmp_path / "train.py", source)
    watched = python(tmp_path, *RUN, "train.py")
    assert watched.returncode == 3
    assert "The run has failed: an input was not finite at step 5" in watched.stderr
    assert only(diagnose(tmp_path / "log"), "bad_samples").evidence["indices"] == [BAD_SAMPLE]


RANK = """
    import math, os, torch
    from torch import distributed as dist
    from tests.run.programs import is_finite, loss_on, make_loader

    def train(rank, /, **where):
        dist.init_process_group("gloo", **where)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        optimizer = torch.optim.AdamW(model.parameters())
        for batch in make_loader(math.nan if rank == 1 else None):
            optimizer.zero_grad()
            loss_on(model, batch).backward()
            optimizer.step()
        os.write(1, f"{is_finite(model)} {model.module.weight.tolist()}\\n".encode())
        dist.destroy_process_group()

    def train_spawned(rank):
        train(rank, init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)

    if __name__ == "__main__" and "RANK" in os.environ:
        train(int(os.environ["RANK"]))
    elif __name__ == "__main__":
        torch.multiprocessing.spawn(train_spawned, nprocs=2)
"""
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2")


@pytest.mark.slow
@pytest.mark.parametrize(("launcher", "options"), [(TORCHRUN, ["--guard"]), ((), [])])
def test_ranks_share_one_run_and_one_report(tmp_path, launcher, options):
    write(tmp_path / "train.py", RANK)
    watched = python(tmp_path, *launcher, *RUN[:3], *options, "train.py")
    assert watched.returncode == 0, watched.stderr
    first, second = watched.stdout.splitlines()
    assert first == second
    assert first.startswith(str(bool(options)))
    (folder,) = tmp_path.glob("pymonitor-runs/train-*")
    evidence = only(diagnose(folder), "bad_samples").evidence
    assert (evidence["indices"], evidence["ranks"]) == ([BAD_SAMPLE], [1])
    bad = read_steps(folder)[5]
    assert (bad["action"], bad["ranks"]) == ("skip" if options else "apply", [1])
    (attempt,) = endings.load(folder).attempts
    assert [(end.how, end.steps) for end in attempt.ends] == [("finished", 10)]
    assert watched.stderr.count("The report for") == 1
    assert "pymonitor run:" not in watched.stderr


@pytest.mark.slow
def test_rank_that_leaves_out_a_step_does_not_hang_the_job(tmp_path):
    source = RANK.replace("optimizer.step()", "batch[0].isnan().any() or optimizer.step()")
    impatient = "from pymonitor.run import barrier; barrier.PATIENCE_SECONDS[False] = 2"
    write(tmp_path / "train.py", f"    {impatient}{source}")
    watched = python(tmp_path, *TORCHRUN, *RUN, "train.py")
    assert watched.returncode == 0, watched.stderr
    assert watched.stderr.count("did not see every rank take step 5 of AdamW") == 2
    assert [step["step"] for step in read_steps(tmp_path / "log")] == list(range(10))


STAGE = """
    import math, os, sys, torch
    from torch import distributed as dist
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    dist.init_process_group("gloo")
    rank, kind, moved = dist.get_rank(), sys.argv[1], ""
    torch.manual_seed(rank)
    model = torch.nn.Linear(4, 4 - 3 * rank)
    optimizer, passed = torch.optim.SGD(model.parameters(), 0.01), torch.ones(8, 4)

    def loss_of(output, target=None):
        return output.square().mean() + (math.inf if step == 2 and rank == 1 else 0)

    if kind == "library":
        stage = PipelineStage(model, rank, 2, torch.device("cpu"))
        schedule = ScheduleGPipe(stage, 2, loss_fn=loss_of)
    elif kind == "apart after a greeting":
        for call in (dist.send, dist.recv)[:: 1 - 2 * rank]:
            call(passed, 1 - rank)
    for step in range(6 - rank * kind.startswith("apart")):
        optimizer.zero_grad()
        before = model.weight.clone()
        if kind == "library":
            schedule.step(target=passed) if rank else schedule.step(passed)
        elif kind.startswith("apart"):
            loss_of(model(passed)).backward()
        elif rank == 0:
            dist.send((hidden := model(torch.randn(8, 4))).detach(), 1)
            dist.recv(passed, 1)
            hidden.backward(passed)
        else:
            dist.recv(received := torch.empty(8, 4), 0)
            loss_of(model(received.requires_grad_())).backward()
            dist.send(received.grad, 0)
        if (step, rank) == (4, 0):
            model.bias.grad[0] = math.nan
        optimizer.step()
        moved += "-" if before.equal(model.weight) else "x"
    os.write(1, f"{rank} {moved}\\n".encode())
    dist.barrier()
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["by hand", "library", "apart", "apart after a greeting"])
def test_pipeline_stages_skip_together_and_other_ranks_alone(tmp_path, kind):
    write(tmp_path / "train.py", STAGE)
    watched = python(tmp_path, *TORCHRUN, *RUN, "--guard", "train.py", kind)
    assert watched.returncode == 0, watched.stderr
    if kind.startswith("apart"):
        assert sorted(watched.stdout.splitlines()) == ["0 xxxx-x", "1 xx-xx"]
        return
    assert sorted(watched.stdout.splitlines()) == ["0 xx-x-x", "1 xx-x-x"]
    for folder in ("log", "log/rank-1"):
        skipped = [step for step in read_steps(tmp_path / folder) if step["action"] == "skip"]
        assert [step["reason"] for step in skipped] == ["nonfinite_loss", "nonfinite_grad"]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_run_of_a_pools_worker_is_reported_once(tmp_path, method):
    source = f"""
        import multiprocessing
        from tests.run.programs import nan_data
        def work(_):
            nan_data(epochs=3)
        if __name__ == "__main__":
            with multiprocessing.get_context({method!r}).Pool(1) as pool:
                pool.map(work, [0])
    """
    write(tmp_path / "train.py", source)
    said = python(tmp_path, *RUN, "train.py").stderr
    assert said.count("The report for") == said.count("The run has failed") == 1
    assert not list(tmp_path.rglob(".reported*"))
