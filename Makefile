# An activated environment that already has the package is used as it is. Otherwise .venv is made.
PYTHON ?= python3
ACTIVE := $(shell test -n "$$CONDA_PREFIX$$VIRTUAL_ENV" && test "$$VIRTUAL_ENV" != "$$PWD/.venv" \
	&& python -I -c "import importlib.metadata as m; print(m.version('kernel-casebook'))" 2>/dev/null)
ifeq ($(ACTIVE),)
PY := .venv/bin/python
SETUP := .venv/.installed
else
PY := python
SETUP :=
endif
PIP := $(PY) -m pip install --disable-pip-version-check

.PHONY: book test lab setup lint kernels upgrade

book: $(SETUP)
	$(PY) -m helpers run
	$(PY) -m helpers build

test: lint
	$(PY) -m pytest -q
	$(PY) -m helpers run --strict
	$(PY) -m helpers build
	$(PY) -m pytest -q -m site

lint: $(SETUP)
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy

lab: $(SETUP)
	$(PY) -m jupyterlab notebooks

setup: $(SETUP)

# mamba-ssm is installed without its CUDA extension. Its Triton kernels need none.
.venv/.installed: pyproject.toml .ci/requirements.lock .ci/kernels.lock
	$(PYTHON) -m venv .venv
	$(PIP) -q -r .ci/requirements.lock
	MAMBA_SKIP_CUDA_BUILD=TRUE MAMBA_FORCE_BUILD=TRUE \
		$(PIP) -q --no-deps --no-build-isolation -c .ci/kernels.lock mamba-ssm specforge
	$(PIP) -q --no-deps --no-build-isolation -e .
	touch $@

# The newest releases of the libraries under study. The next `make setup` restores the locked ones.
upgrade: .venv/.installed
	rm .venv/.installed
	.venv/bin/python -m pip install -q --upgrade torch triton transformers safetensors numpy
	MAMBA_SKIP_CUDA_BUILD=TRUE MAMBA_FORCE_BUILD=TRUE .venv/bin/python -m pip install -q --upgrade \
		--no-deps --no-build-isolation mamba-ssm specforge

# Compile the CUDA packages into the activated environment. flash-attn does not ship
# fused_dense_lib as a package, so that is built from flash-attn's source release.
kernels:
	@test -n "$(ACTIVE)" || { echo "activate the environment from environment.yml first"; exit 2; }
	$(PIP) --no-deps --no-build-isolation -r .ci/kernels.lock
	rm -rf _build/flash-attn
	$(PY) -m pip download --no-deps --no-build-isolation --no-binary flash-attn \
		-c .ci/kernels.lock -d _build/flash-attn flash-attn
	tar xzf _build/flash-attn/*.tar.gz -C _build/flash-attn --strip-components=1
	$(PIP) --no-deps --no-build-isolation _build/flash-attn/csrc/fused_dense_lib
	$(PY) -m helpers doctor
