PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
# Pinned so that tests and published figures use one build.
TORCH := torch==2.13.0
EXTRAS := datasets,gymnasium,hdf5,jax,minari,ray,remote,report,s3,sb3,torch,torchrl,video
KERNELS := $(shell find src -name "*.pyx" -o -name "*.pxd" -o -name "*.h")

.PHONY: demo test lint docs bench fuzz cluster-check install-check lerobot-check clean
.PHONY: wheels platforms platforms-short versions-check

demo: $(VENV)/.package
	$(BIN)/python examples/kill_and_resume.py

# The tests start hundreds of Pythons, which would each compile the package if they could cache nothing.
test: lint
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python -c "import sys; sys.exit(sys.version_info >= (3, 11))" \
		&& echo "Skipping mypy: the source is typed against a NumPy that needs Python 3.11." || $(BIN)/mypy
	$(BIN)/lint-imports

# It reads the source, so it needs neither the kernels nor the extras.
DOCS_ENV ?= build/docs-env
docs: $(DOCS_ENV)/.made
	$(DOCS_ENV)/bin/python -m mkdocs build
	@echo "To read it: $(PYTHON) -m http.server --bind 127.0.0.1 --directory build/site"

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(SECTIONS)

FUZZ_SECONDS ?= 300
fuzz: $(VENV)/.test
	$(BIN)/python -m tests.fuzz --seconds $(FUZZ_SECONDS)

cluster-check: $(VENV)/.test
	$(BIN)/python -m tests.cluster

TOOLS := build/tools
wheels: $(TOOLS)/.made
	$(TOOLS)/bin/python .ci/wheels.py --targets $(TARGETS) --pythons $(PYTHONS)

platforms: $(TOOLS)/.made
	$(TOOLS)/bin/python .ci/platforms.py $(PLATFORMS)

platforms-short: $(TOOLS)/.made
	$(TOOLS)/bin/python .ci/platforms.py --short $(PLATFORMS)

install-check: $(TOOLS)/.made
	$(TOOLS)/bin/python .ci/install_check.py $(PYTHON)

OLDEST_PYTHON ?= python3.10
versions-check:
	rm -rf build/stacks/wheel
	$(OLDEST_PYTHON) -m pip wheel --quiet --no-deps --wheel-dir build/stacks/wheel .
	$(OLDEST_PYTHON) .ci/stacks.py build/stacks/wheel/*.whl $(STACKS)

LEROBOT_ENV ?= build/lerobot
lerobot-check: $(VENV)/.test $(LEROBOT_ENV)/.made
	REPLAYDB_LEROBOT_PYTHON=$(abspath $(LEROBOT_ENV))/bin/python $(BIN)/python -m pytest tests/formats/lerobot

clean:
	rm -rf $(VENV) build dist src/*.egg-info
	find src -name "*.so" -delete

$(DOCS_ENV)/.made: pyproject.toml
	$(PYTHON) -m venv $(DOCS_ENV)
	$(DOCS_ENV)/bin/python -m pip install --quiet --upgrade "pip>=25.1"
	$(DOCS_ENV)/bin/python -m pip install --quiet --group docs
	touch $@

$(VENV)/.made:
	$(PYTHON) -m venv $(VENV)
	$(PIP) --upgrade "pip>=25.1"
	touch $@

$(VENV)/.package: $(VENV)/.made pyproject.toml setup.py $(KERNELS)
	@echo "Installing replaydb and compiling its kernels..."
	$(PIP) --editable ".[gymnasium]"
	touch $@

$(VENV)/.test: $(VENV)/.made pyproject.toml setup.py $(KERNELS)
	@echo "Installing replaydb with its extras, and the test tools..."
	$(PIP) $(TORCH) --editable ".[$(EXTRAS)]" --group test
	$(PIP) --no-deps gymnax # It would hold Gymnasium back.
	touch $(VENV)/.package $@

$(VENV)/.bench: $(VENV)/.test
	$(PIP) $(TORCH) --group bench
	touch $@

$(TOOLS)/.made: pyproject.toml
	$(PYTHON) -m venv $(TOOLS)
	$(TOOLS)/bin/python -m pip install --quiet --no-compile uv
	$(TOOLS)/bin/uv pip install --quiet --python $(TOOLS) --group wheels
	touch $@

# LeRobot needs Python 3.12 and an older PyAV. conda-forge has a torchcodec without CUDA, and its FFmpeg.
# robomimic's dataset class needs none of its other dependencies.
$(LEROBOT_ENV)/.made:
	micromamba create --quiet --yes --prefix $(abspath $(LEROBOT_ENV)) --channel conda-forge \
		python=3.12 pip "pytorch=2.10.0=cpu*" "torchvision=0.25.0=cpu*" "torchcodec=0.10.0=cpu*"
	$(LEROBOT_ENV)/bin/python -m pip install --quiet "lerobot[dataset]==0.7.1" h5py
	$(LEROBOT_ENV)/bin/python -m pip install --quiet --no-deps robomimic==0.3.0
	touch $@
