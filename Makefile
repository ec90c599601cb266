# Needs only Python 3.11 or later and make. Pass flags with ARGS, as in: make run ARGS="--workload smoke"
PYTHON ?= python3
BIN := .venv/bin
SOURCES := execubench devicefarm flows tasks schemas
CXX_SOURCES := $(shell find execubench benchmarks -name '*.cpp' -o -name '*.h' -o -name '*.c')
# uv does not read pip's settings, so a mirror that pip knows is passed on.
INSTALL := index="$${UV_DEFAULT_INDEX:-$${PIP_INDEX_URL:-$$($(BIN)/pip config get global.index-url 2>/dev/null)}}"; \
	[ -z "$$index" ] || export UV_DEFAULT_INDEX="$$index"; \
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode

PYTEST := env -u PYTHONDONTWRITEBYTECODE $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: run check test test-slow lint bench setup stand-in stand-in-run android-runtime install-check locks schemas clean

run: .venv/main.stamp
	@$(BIN)/python -m compileall -q $(SOURCES)
	@$(BIN)/execubench run $(ARGS)

check: .venv/dev.stamp
	$(PYTEST) --tier quick $(ARGS)

test: lint
	$(PYTEST) --tier quick --tier integration $(ARGS)

test-slow: setup
	$(PYTEST) --tier slow $(ARGS)
	$(PYTEST) --tier alone --numprocesses 0 $(ARGS)

# import-linter and mypy do not follow setuptools' package-dir mapping, so they read a copy laid out like the wheel.
lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@echo clang-format; $(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)
	@rm -rf build/typecheck && mkdir -p build/typecheck && cp -R execubench build/typecheck/
	@cp -R $(filter-out execubench,$(SOURCES)) build/typecheck/execubench/
	cd build/typecheck && ../../$(BIN)/lint-imports ../../pyproject.toml --no-cache --no-logo
	@cp -R scripts benchmarks build/typecheck/execubench/
	cd build/typecheck && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../mypy -p execubench

bench: .venv/main.stamp android-runtime
	@$(BIN)/python -m compileall -q $(SOURCES)
	@$(BIN)/python -m benchmarks $(ARGS)

setup: .venv/dev.stamp
	@$(BIN)/python -m compileall -q $(SOURCES)

# The tests' phone. It needs Debian 12 on x86-64, and root to run; without it, its tests skip.
stand-in:
	@scripts/unpack_adb.sh build/adb

# Runs `execubench $(ARGS)` with that phone attached. Only the command writes to stdout.
stand-in-run:
	@$(MAKE) --silent --no-print-directory stand-in .venv/dev.stamp >&2
	@$(BIN)/python -m tests.stand_in $(BIN)/execubench $(ARGS)

# The tests' libraries for the aar engine.
android-runtime: build/android-runtime

build/android-runtime: scripts/android_runtime.py | .venv/main.stamp
	@rm -rf $@ && mkdir -p build && $(BIN)/python $< $@

install-check: setup
	$(BIN)/python scripts/check_install.py $(ARGS)

locks: setup
	$(BIN)/python scripts/lock.py $(ARGS)

schemas: setup
	$(BIN)/python scripts/write_schemas.py $(ARGS)

clean:
	rm -rf .venv build *.egg-info

.venv/uv.stamp: requirements/bootstrap.lock
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.12")'
	@echo "Setting up .venv" >&2
	@$(PYTHON) -m venv .venv
	@$(BIN)/python -m pip install --quiet --disable-pip-version-check --require-hashes -r $<
	@touch $@

.venv/main.stamp: .venv/uv.stamp requirements/main.lock pyproject.toml
	@$(INSTALL) --require-hashes -r requirements/main.lock
	@$(INSTALL) --no-deps --no-build-isolation --editable .
	@touch $@

.venv/dev.stamp: .venv/main.stamp requirements/dev.lock
	@$(INSTALL) --require-hashes -r requirements/dev.lock
	@touch $@
