#!/usr/bin/env bash
# Builds one wheel, and runs the quick tests against it under each torch release given.
# Usage: compat.sh PYTHON VERSION...
set -euo pipefail
cd "$(dirname "$0")/../.."
python=$1
shift
work=$PWD/build/compat
rm -rf "$work/dist" "$work/tree"
.venv/bin/python -m build --wheel --outdir "$work/dist" . > /dev/null

# Away from the checkout, so that the wheel is what gets imported.
mkdir -p "$work/tree"
cp -r ./*.md benchmarks docs examples pyproject.toml tests tools "$work/tree"
for version in "$@"; do
  venv=$work/torch-$version
  "$python" -m venv "$venv"
  "$venv/bin/pip" install --quiet "torch==$version" -r requirements-test.txt scikit-learn \
    "$(echo "$work"/dist/*.whl)[report]"
  "$venv/bin/pip" install --quiet --force-reinstall --no-deps "$work"/dist/*.whl
  # Those left out build or read the sources.
  (cd "$work/tree" && "$venv/bin/pytest" -q -m "not slow" --ignore tests/install --ignore tests/simt \
    --ignore tests/mutants --ignore tests/native/test_machine_code.py --ignore tests/test_docs.py)
done
