PYTHON ?= python3
PYTHON_VERSION ?= $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_python_version())')
WHEELS_PYTHON ?= 3.12
WHEELS_MACHINE ?= x86_64
VENV := .venv
BIN := $(CURDIR)/$(VENV)/bin
FINETUNING := $(CURDIR)/build/finetuning
USER_PATH := $(PATH)
export PATH := $(BIN):$(PATH)

WORKERS ?= --numprocesses auto --maxprocesses 4 --dist worksteal
PRINT_SITE := import sysconfig; print(sysconfig.get_path("purelib"))
NATIVE_SOURCES = $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: build demo bench bench-load compare test test-full test-mutants test-gpu gpu-wheels
.PHONY: wheel test-wheel test-finetuning test-horovod test-compat lint format clean

demo: build
	$(BIN)/pymonitor demo

bench: build
	$(BIN)/pymonitor bench

bench-load: build $(VENV)/trainers
	$(BIN)/python -m benchmarks.load

compare:
	$(PYTHON) -m venv build/peers
	PYMONITOR_CUDA=0 build/peers/bin/pip install --quiet -r benchmarks/guards/requirements.txt .
	build/peers/bin/python -m benchmarks.guards

# The tests start hundreds of programs, each of which would compile the package again.
test test-full: export PYTHONDONTWRITEBYTECODE :=
test: build
	$(BIN)/pytest $(WORKERS) -m "not slow"

test-full: build $(VENV)/trainers
	$(BIN)/pytest $(WORKERS) -m slow

test-finetuning: build $(FINETUNING)/installed
	PATH="$(FINETUNING)/bin:$$PATH" $(FINETUNING)/bin/python -m pytest tests/finetuning $(ARGS)

test-mutants: build
	$(BIN)/python -m tests.mutants

# In the Python that has your CUDA torch, not in .venv. See CONTRIBUTING.md.
test-gpu: export PATH := $(USER_PATH)
test-gpu:
	$(PYTHON) -m tests.gpu $(PART) $(ARGS)

gpu-wheels:
	rm -rf .wheels
	$(PYTHON) -m pip download --quiet --dest .wheels -r tests/gpu/requirements.txt \
		--only-binary :all: --python-version $(WHEELS_PYTHON) \
		$(foreach tag,2014 _2_17 _2_27 _2_28,--platform manylinux$(tag)_$(WHEELS_MACHINE))

wheel:
	tools/build_wheel.sh $(PYTHON_VERSION)

test-wheel: build
	$(MAKE) wheel PYTHON=$(BIN)/python
	$(BIN)/pytest -rP tests/install/check_wheel.py

test-horovod:
	tests/horovod/run.sh $(PYTHON)

test-compat: build
	tests/install/compat.sh $(PYTHON) 2.10.0 2.14.1

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)

format: $(VENV)/installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(NATIVE_SOURCES)

build: $(VENV)/installed
	@$(MAKE) --silent $(VENV)/built

clean:
	rm -rf build dist *.egg-info pymonitor/*.so $(VENV)

$(VENV)/installed: requirements-dev.txt requirements-test.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements-dev.txt --editable '.[report]'
	touch $@ $(VENV)/built

$(VENV)/trainers: requirements-trainers.txt | $(VENV)/installed
	$(BIN)/pip install --quiet -r $<
	touch $@

# Transformers imports DeepSpeed and PEFT wherever it finds them, so they get a venv of their own.
# That one also sees .venv, and so needs no second torch and no second build.
$(FINETUNING)/installed: requirements-finetuning.txt $(VENV)/trainers
	$(BIN)/python -m venv --clear $(FINETUNING)
	echo "import site; site.addsitedir('$$($(BIN)/python -c '$(PRINT_SITE)')')" \
		> "$$($(FINETUNING)/bin/python -c '$(PRINT_SITE)')/base.pth"
	$(FINETUNING)/bin/pip install --quiet -r $<
	touch $@

# After the first install, a change to the C++ rebuilds only what it touches.
$(VENV)/built: CMakeLists.txt $(shell find cmake csrc -type f)
	$(BIN)/cmake -G Ninja -B build/dev -DCMAKE_BUILD_TYPE=Release -DPython_EXECUTABLE=$(BIN)/python \
		-DCMAKE_LIBRARY_OUTPUT_DIRECTORY=$(CURDIR)/pymonitor --log-level=WARNING $(CMAKE_ARGS)
	$(BIN)/cmake --build build/dev
	touch $@
