PYTHON ?= python3
BIN := .venv/bin
PINNED := install --quiet --constraint constraints.txt

# uv installs in seconds what takes pip minutes. It gets pip's mirror and folder of wheels, if
# there are any, and pip takes over should it fail.
INDEXES = $$($(BIN)/pip config list | sed -nE "s/^.*\.(find-links|index-url)='(.*)'/--\1=\2/p")
install = $(BIN)/uv pip $(PINNED) --python .venv $(INDEXES) $(1) || $(BIN)/pip $(PINNED) $(1)

# Modules are compiled when they are first imported, and each Ray worker would do that again.
unexport PYTHONDONTWRITEBYTECODE
COMPILE := $(BIN)/python -c 'import pandas, ray.data, ray.train.torch, wdsray'

SANITIZED = LD_PRELOAD=$$(cc -print-file-name=libasan.so) ASAN_OPTIONS=detect_leaks=0 \
	PYTHONMALLOC=malloc PYTHONPATH=build/fuzz/lib:. $(BIN)/python -P

SOURCES := pyproject.toml constraints.txt setup.py $(wildcard wdsray/media/csrc/*)

.PHONY: demo test lint bench fuzz

demo: .venv/core
	$(BIN)/python examples/train_screen.py

test: .venv/dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadgroup

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev
	$(BIN)/python -m benchmarks

fuzz: .venv/dev
	CFLAGS="-g -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all" \
		$(BIN)/python setup.py -q build --force --build-base build/fuzz --build-lib build/fuzz/lib
	$(SANITIZED) -m tests.support.fuzz_jpeg 120
	$(SANITIZED) -m tests.support.fuzz_png 40
	$(SANITIZED) -m tests.support.fuzz_resize 40
	$(BIN)/python -m tests.support.fuzz_tiff 60
	$(BIN)/python -m tests.support.fuzz_audio 60
	$(BIN)/python -m tests.support.fuzz_compression 40

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip $(PINNED) uv

.venv/core: $(SOURCES) | $(BIN)/uv
	$(call install,--editable '.[microscopy]')
	$(COMPILE)
	touch $@

.venv/dev: $(SOURCES) | $(BIN)/uv
	$(call install,--editable '.[dev]')
	$(COMPILE)
	touch $@ .venv/core
