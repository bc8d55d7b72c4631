# make run         the demo; ARGS="info" runs another subcommand
# make test        the C++ and Python tests; needs no GPU and no PyTorch
# make test-torch  those, and the PyTorch tests
# make test-oldest-torch  the PyTorch tests on the oldest release that is supported
# make sanitize    the C++ tests under AddressSanitizer and UBSan
# make lint        clang-format, clang-tidy, ruff, mypy and import-linter
# make wheel       a wheel for any recent GPU, in dist/; needs micromamba
# make docs        the manual as a site, in build/site
# make bench       the benchmark; ARGS go to `python -m bench`
# make chart       draws the benchmark's JSON; ARGS go to `python -m bench.chart`
#
# `run` has an environment of its own, .venv. The others share build/venv and build/dev.

PYTHON ?= python3
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)

SOURCES := pyproject.toml CMakeLists.txt \
	$(shell find cmake include src python -type f -not -path '*/__pycache__/*')
CPP_TESTS := $(shell find tests/cpp -type f)
DEV := $(CURDIR)/build/venv/bin
OLDEST_TORCH := 2.4.0
OLDEST := build/torch-$(OLDEST_TORCH)
# Left out there are slow tests that would show nothing more, and those which themselves need a later
# release: for transformers, torch.func, a group's timeout, float8 through DLPack, and a Gloo that can
# end at once.
OLDEST_TESTS := not (real_weights or test_gloo[2] or test_gloo[4] \
	or transformers or distilgpt2 or fine_tune or distillation_step or grpo_step or head.md or transforms.md \
	or mixture_of or opinfo or hugging_face or killed_rank or copies_equal_numpys or manuals_program)

.PHONY: run test test-torch test-oldest-torch sanitize lint wheel docs bench chart clean
.DELETE_ON_ERROR:

# The kernels take longer to compile than all the rest, so they are left out if no GPU can run them.
RUN_CUDA := $(if $(filter GPU,$(shell nvidia-smi -L 2>/dev/null)),AUTO,OFF)

run: .venv/installed-cuda-$(RUN_CUDA)
	@.venv/bin/hotloop $(or $(ARGS),demo)

.venv/installed-cuda-%: $(SOURCES) | .venv/bin/pip
	@echo 'Building hotloop ($(if $(filter OFF,$*),for the CPU: no GPU was found,with CUDA if nvcc is found)); this takes a minute or two.'
	@rm -f .venv/installed-cuda-*
	.venv/bin/pip install --quiet --no-compile -C cmake.define.HOTLOOP_CUDA=$* \
		-C cmake.define.HOTLOOP_NATIVE=ON '.[demo]'
	@touch $@

.venv/bin/pip:
	@tools/make_venv.sh '$(PYTHON)' .venv

test: build/dev/installed | build/nist
	@tools/run_tests.sh build/dev $(DEV)/python -m 'not torch'
	$(if $(filter test-torch,$(MAKECMDGOALS)),,@echo 'Skipped the PyTorch tests: make test-torch runs them.')

test-torch: test build/venv/has-torch
	PATH='$(DEV)':"$$PATH" $(DEV)/python -m pytest --quiet -m torch

# That environment holds only PyTorch. A .pth file puts build/venv's packages, hotloop among them,
# after its own, so nothing is built again.
test-oldest-torch: build/dev/installed | $(OLDEST)/bin/torchrun
	$(DEV)/python -c 'import site; print(*site.getsitepackages(), sep="\n")' \
		>"$$($(OLDEST)/bin/python -c 'import site; print(site.getsitepackages()[0])')/hotloop.pth"
	$(OLDEST)/bin/python -c 'import torch; assert torch.__version__.startswith("$(OLDEST_TORCH)")'
	$(OLDEST)/bin/python -m pytest --quiet -m torch -k '$(OLDEST_TESTS)'

# Errors of either kind end the run. malloc must be able to fail, since a test asks for too much.
sanitize: build/venv/has-test
	PATH='$(DEV)':"$$PATH" cmake -S . -B build/sanitize -G Ninja -DHOTLOOP_TESTS=ON \
		-DHOTLOOP_CUDA=OFF -DHOTLOOP_NATIVE=ON \
		-DCMAKE_PREFIX_PATH="$$(tools/find_googletest.sh build/googletest);$$($(DEV)/python -c 'import site; print(site.getsitepackages()[0])')" \
		-DCMAKE_CXX_FLAGS='-fsanitize=address,undefined -fno-sanitize-recover=all -g1' \
		-DCMAKE_CXX_FLAGS_RELEASE=-O1
	$(DEV)/cmake --build build/sanitize --target hotloop_tests --parallel $(JOBS)
	ASAN_OPTIONS=allocator_may_return_null=1 build/sanitize/tests/cpp/hotloop_tests \
		--gtest_filter='-*/cuda' --gtest_brief=1

wheel:
	tools/build_wheel.sh

# The reference is taken from the installed package, its PyTorch and JAX forms included.
docs: build/dev/installed build/venv/has-torch build/venv/has-docs
	$(DEV)/sphinx-build --quiet --fail-on-warning --conf-dir docs --doctree-dir build/doctrees . build/site
	cp build/site/README.html build/site/index.html

bench: build/dev/installed build/venv/has-torch
	$(DEV)/python -m bench $(ARGS)

chart: build/venv/has-chart
	$(DEV)/python -m bench.chart $(ARGS)

lint: build/dev/installed build/venv/has-lint
	$(DEV)/ruff format --check --quiet
	$(DEV)/ruff check --quiet
	$(DEV)/mypy
	PATH='$(DEV)':"$$PATH" tools/lint_imports.sh
	$(DEV)/python tools/check_includes.py
	PATH='$(DEV)':"$$PATH" $(DEV)/python tools/lint_cpp.py build/dev --jobs $(JOBS)

# One build makes the library, its tests and the Python module.
build/dev/installed: $(SOURCES) $(CPP_TESTS) build/venv/has-test
	PATH='$(DEV)':"$$PATH" CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) \
		CMAKE_PREFIX_PATH="$$(tools/find_googletest.sh build/googletest):$$CMAKE_PREFIX_PATH" \
		$(DEV)/pip install --quiet --no-build-isolation '.[demo]' -C build-dir=build/dev \
		-C build.targets=all -C cmake.define.HOTLOOP_TESTS=ON \
		-C cmake.define.HOTLOOP_WERROR=$(if $(CI),ON,OFF) \
		-C cmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON
	@touch $@

build/venv/has-test build/venv/has-lint build/venv/has-chart build/venv/has-docs: build/venv/has-%: pyproject.toml | build/venv/bin/pip
	$(DEV)/pip install --quiet --group $*
	@touch $@

# With no GPU, PyTorch's CPU build saves some gigabytes, if its index can be reached.
build/venv/has-torch: pyproject.toml | build/venv/bin/pip
	$(DEV)/python -c 'import torch' 2>/dev/null || { [ $(RUN_CUDA) = OFF ] && \
		$(DEV)/pip install --quiet --retries 0 --timeout 10 --index-url https://download.pytorch.org/whl/cpu torch 2>/dev/null; } || \
		$(DEV)/pip install --quiet torch
	$(DEV)/pip install --quiet --group training
	@touch $@

# That release has wheels for Python 3.11 and 3.12 only.
$(OLDEST)/bin/torchrun: | build/venv/bin/pip
	@tools/make_venv.sh $(DEV)/python $(OLDEST)
	$(OLDEST)/bin/pip install --quiet torch==$(OLDEST_TORCH)

# If they cannot be had, their test is skipped.
build/nist: | build/venv/bin/pip
	-tools/fetch_nist.sh $(DEV)/python $@

build/venv/bin/pip:
	@tools/make_venv.sh '$(PYTHON)' build/venv $(VENV_FLAGS)

clean:
	rm -rf .venv build
