PYTHON_VERSION := $(shell cat .python-version)
BIN := .venv/bin
MODEL := src/ce_detector/aircraft.safetensors
CONDA ?= $(shell command -v micromamba || command -v mamba || command -v conda)
FIND_PYTHON := CONDA="$(CONDA)" tools/find_python
VENV := .venv/created-$(PYTHON_VERSION)
LOCKED := --constraint requirements.lock --build-constraint requirements.lock
# Python sources are used in place. What CMake builds or copies needs a new install.
BUILD_INPUTS := pyproject.toml package.xml CMakeLists.txt \
	$(wildcard cmake/* msg/* srv/* launch/*.py config/* compat/*/*.txt compat/*/msg/*)

.PHONY: demo test test-full test-nodes test-rest lint install test-tools lock sim model policy

demo: install
	$(BIN)/ce demo

test: test-tools
	$(MAKE) --jobs 2 --output-sync test-nodes test-rest lint
	$(BIN)/pytest -m alone

# Also the long forms of the field tests.
test-full: test-tools
	$(BIN)/pytest --full

# Tests of nodes often wait, so the rest runs beside them, with a core for each.
test-nodes:
	OMP_NUM_THREADS=1 $(BIN)/pytest -m nodes

test-rest:
	OMP_NUM_THREADS=1 $(BIN)/pytest -m "not nodes and not alone"

lint:
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

test-tools: .venv/test-tools .venv/jazzy/installed

# Moves the lock files to the latest release of every library.
lock: $(VENV)
	$(BIN)/pip install --upgrade uv
	$(BIN)/python tools/write_locks.py

# Gazebo from conda-forge (3 GB), unless a sourced ROS has one with ros_gz_bridge.
sim:
	@ros2 pkg prefix ros_gz_bridge 2>/dev/null || $(MAKE) .venv/gazebo/installed

# Trains the bundled model further. Commit the result rarely: every version stays in the history.
model: install .venv/gazebo/installed
	rm -rf out/airports
	$(BIN)/ce generate out/airports --scenes 900 --varied 1800 --rendered 1300 --size 640
	$(BIN)/ce train out/airports --from $(MODEL) --out out/aircraft.safetensors --scale 0.7 --gsd 0.5 --zoom 0.05 --steps 3500
	mv out/aircraft.safetensors $(MODEL)

# Retrains the bundled policy, and compares it with simpler ones.
policy: install
	rm -rf out/cases
	$(BIN)/ce train-policy --out src/ce_policy/ladder.safetensors

# This replaces an environment of another Python version, and keeps Gazebo.
$(VENV): tools/find_python
	@for compiler in "$(CC)" "$(CXX)"; do command -v $${compiler%% *} >/dev/null || { \
		echo "error: no compiler '$$compiler', which builds the ROS messages. On Debian or Ubuntu: sudo apt install build-essential" >&2; exit 1; }; done
	@test "$$(uname -sm)" = "Linux x86_64" || { \
		echo "error: the ROS wheels need Linux on x86-64. Build with colcon instead (docs/how-to/install.md)" >&2; exit 1; }
	python="$(or $(PYTHON),$$($(FIND_PYTHON) $(PYTHON_VERSION) "$(CURDIR)/.venv/python-$(PYTHON_VERSION)"))" && \
		rm -rf .venv/bin .venv/include .venv/lib .venv/share .venv/created-* && "$$python" -m venv .venv
	$(BIN)/pip install --constraint requirements.lock pip
	touch $@

.venv/installed: $(VENV) requirements.lock $(BUILD_INPUTS)
	$(BIN)/pip install $(LOCKED) --editable .
	touch $@

.venv/gazebo/installed:
	@test -n "$(CONDA)" || { echo "error: Gazebo comes from conda-forge, which takes micromamba, mamba or conda" >&2; exit 1; }
	rm -rf .venv/gazebo
	$(CONDA) create --yes --quiet --prefix "$(CURDIR)/.venv/gazebo" --override-channels --channel conda-forge \
		python=3.11 gz-sim9 gz-transport14-python
	touch $@

.venv/test-tools: .venv/installed
	$(BIN)/pip install $(LOCKED) --group test
	touch $@

# Python 3.12 with NumPy 1 and OpenCV 4, as on Jazzy. Some tests run their nodes in it.
.venv/jazzy/installed: $(VENV) test/jazzy.lock $(BUILD_INPUTS)
	python="$$($(FIND_PYTHON) 3.12 "$(CURDIR)/.venv/python-3.12")" && \
		"$$python" -m venv --without-pip .venv/jazzy
	$(BIN)/pip --python .venv/jazzy install --build-constraint requirements.lock --no-deps \
		--requirement test/jazzy.lock --editable .
	touch $@
