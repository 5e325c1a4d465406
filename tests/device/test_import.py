import pytest

from tests.support import run_python


@pytest.mark.hardware_only
def test_import_and_a_cpu_run_create_no_context():
    source = """
        import torch
        from tests.support import Run
        Run(torch.optim.SGD).settle(3).optimizer.close()
        print(torch._C._cuda_hasPrimaryContext(0))
    """
    assert run_python(source).stdout.strip() == "False"
