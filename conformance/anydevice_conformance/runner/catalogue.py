"""The suites, and what each needs before pytest can run it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from hf_anydevice._installer import install_line

from .. import upstream
from ..errors import ConformanceError
from ..suites.smoke import pretrained
from .network import OFFLINE, has_hub
from .targets import installed_version

_OWN = Path(__file__).parents[1] / "suites"
# State, random numbers, checkpoints, precision, memory and big models. The rest need launchers or services.
_ACCELERATE_FILES = (
    "tests/test_accelerator.py",
    "tests/test_big_modeling.py",
    "tests/test_data_loader.py",
    "tests/test_hooks.py",
    "tests/test_kwargs_handlers.py",
    "tests/test_logging.py",
    "tests/test_memory_utils.py",
    "tests/test_modeling_utils.py",
    "tests/test_offload.py",
    "tests/test_optimizer.py",
    "tests/test_state_checkpointing.py",
    "tests/test_utils.py",
)
# No device plays a part in these: they compile for the CPU, wait for time-outs, or ask the Hub.
_LEFT_OUT = (
    "accelerate/tests/test_utils.py::UtilsTester::test_convert_to_fp32",
    "accelerate/tests/test_utils.py::ExecuteSubprocessAsyncTester",
    "accelerate/tests/test_modeling_utils.py::ModelingUtilsTester::test_infer_auto_device_map_on_t0pp",
    # These draw samples for a minute each.
    "transformers/tests/generation/test_logits_process.py::LogitsProcessorTest"
    "::test_synthidtext_watermark_processor_distributional_convergence",
)
# Only a checkout has these: the sdist holds just the mixins, which our own testers drive.
_TRANSFORMERS_FILES = (
    "tests/generation/test_logits_process.py",
    "tests/generation/test_stopping_criteria.py",
    "tests/generation/test_utils.py",
    "tests/trainer/test_trainer.py",
    "tests/trainer/test_trainer_checkpointing.py",
    "tests/trainer/test_trainer_utils.py",
    "tests/utils/test_cache_utils.py",
)
# Those that put a model on the device, and build it without the Hub.
_PEFT_FILES = (
    "tests/test_custom_models.py",
    "tests/test_lorafa.py",
    "tests/test_loraplus.py",
    "tests/test_mixed.py",
    "tests/test_paca.py",
    "tests/test_riemannian_lora.py",
)
# This file has 25,000 cases, most of them about bookkeeping. These compute, with every tuner on every layer.
_PEFT_CUSTOM_MODELS = (
    "test_disable_adapters_with_merging",
    "test_forward_bfloat16",
    "test_merge_layers",
    "test_only_params_are_updated",
    "test_save_pretrained",
)
_DIFFUSERS_FILES = ("tests/hooks/test_group_offloading.py", "tests/schedulers/test_scheduler_*.py")
# Of a file that is named here, only these tests run.
_KEPT = {"peft/tests/test_custom_models.py": [f"TestPeftCustomModel::{name}" for name in _PEFT_CUSTOM_MODELS]}


@dataclasses.dataclass(frozen=True)
class Part:
    """What one pytest process collects."""

    suite: str
    root: Path
    # Relative to `root`, as they stand in the ids.
    files: tuple[str, ...]
    is_upstream: bool = False
    is_checkout: bool = False
    variables: Mapping[str, str] = dataclasses.field(default_factory=dict)
    notes: tuple[str, ...] = ()
    keywords: str = ""
    only: tuple[str, ...] = ()
    # On a software renderer, a test that is marked `large` would time out though nothing is wrong.
    skips_large: bool = False

    @property
    def name(self) -> str:
        return f"{self.suite} (upstream)" if self.is_upstream else self.suite

    def pytest_arguments(self) -> list[str]:
        # Upstream's conftest.py would put its own source in place of the installed library.
        scope = ["--noconftest"] if self.is_upstream else [f"--confcutdir={_OWN}"]
        files = [str(self.root / file) for file in self.files]
        return [f"--rootdir={self.root if self.is_upstream else _OWN}", *scope, "-k", self.keywords, *files]

    def selects(self, test_id: str) -> bool:
        is_wanted = not self.only or any(is_under(test_id, start) for start in self.only)
        file, _, name = test_id.partition("::")
        is_kept = file not in _KEPT or name.partition("[")[0] in _KEPT[file]
        return is_wanted and is_kept and not test_id.startswith(_LEFT_OUT)


def is_under(test_id: str, start: str) -> bool:
    return test_id == start or test_id.startswith((f"{start}/", f"{start}::", f"{start}["))


def _own(suite: str, variables: Mapping[str, str] = OFFLINE, notes: tuple[str, ...] = ()) -> Part:
    """Most run offline, so that an outcome depends on the device and not on a download."""
    folder = _OWN / suite.replace("-", "_")
    files = tuple(sorted(path.name for path in folder.glob("test_*.py")))
    return Part(suite, folder, files, variables=variables, notes=notes)


def _upstream(library: str, files: Sequence[str], checkouts: Mapping[str, Path]) -> Part:
    root = checkouts.get(library) or upstream.fetch(library)
    notes = (upstream.describe_checkout(library, root),) if library in checkouts else ()
    present = tuple(file for file in files if (root / file).is_file())
    return Part(
        library,
        root,
        present,
        is_upstream=True,
        is_checkout=library in checkouts,
        variables=OFFLINE,
        notes=notes,
    )


def _smoke(checkouts: Mapping[str, Path]) -> list[Part]:
    if folder := pretrained.download(offline=True) or (has_hub() and pretrained.download(offline=False)):
        return [_own("smoke", {pretrained.VARIABLE: str(folder)})]
    return _small_smoke("could not be downloaded (no network?)")


def _small_smoke(reason: str) -> list[Part]:
    note = f"{pretrained.NAME} {reason}, so smoke used a small random model."
    return [_own("smoke", {pretrained.VARIABLE: ""}, (note,))]


def _transformers(checkouts: Mapping[str, Path]) -> list[Part]:
    theirs = _upstream("transformers", _TRANSFORMERS_FILES, checkouts)
    variables = {**OFFLINE, "ANYDEVICE_CONFORMANCE_TRANSFORMERS": str(theirs.root)}
    return [_own("transformers", variables, theirs.notes), dataclasses.replace(theirs, notes=())]


def _diffusers(checkouts: Mapping[str, Path]) -> list[Part]:
    if "diffusers" not in checkouts:  # its releases come without tests
        return [_own("diffusers")]
    root = checkouts["diffusers"]
    files = [path.relative_to(root).as_posix() for pattern in _DIFFUSERS_FILES for path in root.glob(pattern)]
    return [_own("diffusers"), _upstream("diffusers", sorted(files), checkouts)]


_SUITES: dict[str, Callable[[Mapping[str, Path]], list[Part]]] = {
    "smoke": _smoke,
    "runtime": lambda _: [_own("runtime")],
    # A real card may get kernels from the Hub, as it would in a user's program.
    "fixes": lambda _: [_own("fixes", {} if has_hub() else OFFLINE)],
    "accelerate": lambda checkouts: [_upstream("accelerate", _ACCELERATE_FILES, checkouts)],
    "transformers": _transformers,
    "architectures": lambda _: [_own("architectures")],
    "kernels": lambda _: [_own("kernels")],
    "harmless": lambda _: [_own("harmless")],
    "peft": lambda checkouts: [_upstream("peft", _PEFT_FILES, checkouts)],
    "trl": lambda _: [_own("trl")],
    "sentence-transformers": lambda _: [_own("sentence-transformers")],
    "diffusers": _diffusers,
}
# Each of these suites is named after a library that this package does not depend on.
_NEIGHBOURS = ("peft", "trl", "sentence-transformers", "diffusers")


def choose(suites: Sequence[str], tests: Sequence[str]) -> list[str]:
    """The suites named, or else those of the tests named, or else `smoke`."""
    names = " ".join(suites).lower().replace("_", "-").replace(",", " ").split() or [""] * bool(suites)
    names = names or [test.partition("/")[0] for test in tests] or ["smoke"]
    for name in names:
        if name not in (*_SUITES, "all"):
            raise ConformanceError(f"there is no suite {name!r}. Choose from: {', '.join(_SUITES)}, all.")
        if name in _NEIGHBOURS and not installed_version(name):
            raise ConformanceError(f"the suite {name} tests a library that is missing: {install_line(name)}")
    # `all` passes over the libraries that are missing.
    installed = [suite for suite in _SUITES if suite not in _NEIGHBOURS or installed_version(suite)]
    return [suite for suite in installed if suite in names or "all" in names]


def prepare(
    suite: str, checkouts: Mapping[str, Path], keywords: str, tests: Sequence[str], in_software: bool = False
) -> list[Part]:
    """Downloads what the suite needs. Files that hold none of `tests` are left out."""
    if suite == "smoke" and in_software:
        whole = _small_smoke("takes minutes a step on a software renderer")
    else:
        whole = _SUITES[suite](checkouts)
    parts = []
    for part in whole:
        files = tuple(
            file
            for file in part.files
            if not tests or any(is_under(f"{suite}/{file}", test.partition("::")[0]) for test in tests)
        )
        if files:
            parts.append(
                dataclasses.replace(
                    part, files=files, keywords=keywords, only=tuple(tests), skips_large=in_software
                )
            )
    return parts
