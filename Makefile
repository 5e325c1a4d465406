PYTHON ?= python3
VENV := .venv
BIN := $(CURDIR)/$(VENV)/bin
USER_PATH := $(PATH)
export PATH := $(BIN):$(PATH)

NATIVE_SOURCES = $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: build demo bench bench-load compare test test-full test-gpu test-horovod test-compat lint format clean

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

test: build
	$(BIN)/pytest -m "not slow"

test-full: build $(VENV)/trainers
	$(BIN)/pytest -m slow

# In the Python that has your CUDA torch, not in .venv. Offline it needs its packages installed.
test-gpu: export PATH := $(USER_PATH)
test-gpu:
	$(PYTHON) -m pip install --quiet -r requirements-test.txt
	PYMONITOR_CUDA=1 $(PYTHON) -m pip install --quiet --no-build-isolation --editable .
	$(PYTHON) -m pymonitor info
	$(PYTHON) -m pytest --gpu tests/device
	for tool in memcheck racecheck synccheck initcheck; do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
			$(PYTHON) -m pytest -q --gpu --timeout 0 -m sanitized tests/device || exit; \
	done
	$(PYTHON) -m pymonitor bench --device cuda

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

# After the first install, a change to the C++ rebuilds only what it touches.
$(VENV)/built: CMakeLists.txt $(shell find cmake csrc -type f)
	$(BIN)/cmake -G Ninja -B build/dev -DCMAKE_BUILD_TYPE=Release -DPython_EXECUTABLE=$(BIN)/python \
		-DCMAKE_LIBRARY_OUTPUT_DIRECTORY=$(CURDIR)/pymonitor --log-level=WARNING $(CMAKE_ARGS)
	$(BIN)/cmake --build build/dev
	touch $@
