"""The benchmark's own bookkeeping, on one of its runs."""

from benchmarks.guards.results import Results
from benchmarks.rewind import rescue


def test_only_the_rewind_is_counted_as_saving_a_run_with_a_broken_moment(tmp_path):
    trainings = rescue.Trainings(Results(tmp_path / "results.jsonl", seeds=1), redo=False)
    run = rescue.DYING["shaping"]["nan_variance"]
    (table,) = rescue.dying_table(trainings, {"nan_variance": run})
    assert table.splitlines()[-1] == "| Within 1.25, of 1 | 0 | 0 | 0 | 1 |"


def test_names_are_unique_since_results_are_filed_by_them():
    names = [name for runs in rescue.DYING.values() for name in runs]
    names += [run.__name__ for runs in rescue.HEALTHY.values() for run in runs]
    assert len(names) == len(set(names))
