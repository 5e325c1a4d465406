"""A muted check is never imported, so nothing may import a check but the registry."""

import pytest

from pymonitor.diagnosis import registry


@pytest.mark.parametrize("source", ["batch", "loop"])
def test_no_module_imports_a_check(source):
    graph = pytest.importorskip("grimp").build_graph("pymonitor", cache_dir=None)
    checks = [f"pymonitor.checks.{source}.{code}" for code in registry.codes_reading(source)]
    assert checks
    assert graph.modules.issuperset(checks)
    assert [
        name for check in checks for name in graph.find_modules_that_directly_import(check)
    ] == []
