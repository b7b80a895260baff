PYTHON ?= python3
DEMO := .venvs/demo
TEST := .venvs/test/bin
SIMULATED := --simulate mps --simulate rocm --simulate mlu
# The tests that need no simulator, which is for Linux.
PORTABLE := $(addprefix tests/attention/test_,bad_input.py contract.py dropout.py properties.py) \
	tests/core/test_registry.py $(wildcard tests/diagnose/test_doctor_*.py) tests/patches/test_series.py

# The tests start hundreds of interpreters, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint build-simulator docs passes

demo: $(DEMO)/ready
	@device=$$($(DEMO)/bin/python -c "import hf_anydevice; print(hf_anydevice.device())") && \
	if [ "$$device" = cpu ] && [ "$$(uname)" = Linux ]; then set -- $(SIMULATED); fi && \
	$(DEMO)/bin/hf-anydevice conformance run --suite smoke "$$@"

test: .venvs/test/ready
ifeq ($(shell uname),Darwin)
	$(MAKE) lint
	$(TEST)/python -m pytest $(PORTABLE)
	$(TEST)/hf-anydevice doctor
	$(TEST)/hf-anydevice conformance run --suite runtime --suite fixes
else
	$(MAKE) --jobs=2 lint build-simulator
	$(TEST)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile
endif

lint: .venvs/test/ready
	$(TEST)/ruff check
	$(TEST)/ruff format --check
	$(TEST)/lint-imports
	$(TEST)/mypy --platform=linux

# It compiles at its first use, and every test would wait for that.
build-simulator: .venvs/test/ready
	HF_ANYDEVICE_SIMULATE=mps $(TEST)/python -c "import torch"

docs: .venvs/test/ready
	$(TEST)/python tools/write_fixes_page.py
	$(TEST)/python tools/write_errata_page.py

# Writes the lists in tests/passes again. ONLY narrows it, as in `make passes ONLY=architectures`.
passes: .venvs/test/ready
	WRITE_PASSES=1 $(TEST)/python -m pytest --numprocesses=auto --maxprocesses=4 -m stores_passes -k "$(ONLY)"

.venvs/%/ready: pyproject.toml tools/set_up.py $(wildcard requirements/*.txt)
	$(PYTHON) tools/set_up.py $* .venvs/$*
	@touch $@
