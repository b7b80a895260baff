PYTHON ?= python3
DEMO := .venvs/demo
TEST := .venvs/test/bin
SIMULATED := --simulate mps --simulate rocm --simulate mlu

# The tests start hundreds of interpreters, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs

demo: $(DEMO)/ready
	@device=$$($(DEMO)/bin/python -c "import hf_anydevice; print(hf_anydevice.device())") && \
	if [ "$$device" = cpu ]; then set -- $(SIMULATED); fi && \
	$(DEMO)/bin/hf-anydevice conformance run --suite smoke "$$@"

test: lint
	$(TEST)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile

lint: .venvs/test/ready
	$(TEST)/ruff check
	$(TEST)/ruff format --check
	$(TEST)/lint-imports
	$(TEST)/mypy

docs: .venvs/test/ready
	$(TEST)/python tools/write_fixes_page.py

.venvs/%/ready: pyproject.toml tools/set_up.py $(wildcard requirements/*.txt)
	$(PYTHON) tools/set_up.py $* .venvs/$*
	@touch $@
