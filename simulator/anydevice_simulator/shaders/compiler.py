"""Compiles Metal source with the host's C++ compiler, once for each text."""

from __future__ import annotations

import functools
import json
import re
import subprocess
from pathlib import Path

from .. import build
from ..errors import SimulatorError
from .translation import LIBRARY_MARK, Shader, translate

_FOLDER = Path(__file__).parent
# Metal 3 is C++14, and its literals are floats.
_LANGUAGE = (
    *(
        "-x",
        "c++",
        "-std=c++14",
        "-fsigned-char",
        "-fsingle-precision-constant",
        "-fno-exceptions",
        "-fno-rtti",
    ),
    *("-Werror=narrowing", "-Werror=return-type", "-Werror=vla", f"-I{_FOLDER}"),
)
_CODE = (
    *("-fPIC", "-fno-strict-aliasing", "-ffp-contract=off"),
    "-fvisibility=hidden",  # or shaders would share the threadgroup memory of kernels with the same name
    *("-U_FORTIFY_SOURCE", "-fcf-protection=none"),  # these checks do not allow for fibres
)
_SANITIZERS = ("-fsanitize=address,alignment,bounds,shift-exponent", "-fno-sanitize-recover=all")
_SHEDS_MARK = re.compile(
    r"error: .*(volatile.*\*|casts away qualifiers).*|note: .*\*.* would lose.* volatile.*"
)


def kernels(source: str) -> list[tuple[str, int]]:
    """Each kernel's name and its number of buffers. Raises SyntaxError."""

    def make(output: Path) -> None:
        shader = _translated(source)
        for space in ("device", "constant", "threadgroup"):
            said = _run(*_LANGUAGE, "-w", "-fsyntax-only", "-", text=shader.as_cpp(marked=space)).stderr
            # The mark also hinders what Metal allows, such as copying a struct. Only pointers count.
            if found := _SHEDS_MARK.search(said):
                line = said[said.rfind("\n", 0, found.start()) + 1 : found.end()]
                raise SyntaxError(f"a pointer leaves its address space. {line.replace('volatile', space)}")
        output.write_text(json.dumps([(one.name, one.buffers) for one in shader.kernels]))

    return json.loads(build.cached("shader.json", _harness() + source.encode(), make).read_text())


def library(source: str) -> Path:
    options = ("-O2", "-shared", str(_object("threads.cpp")))
    return build.cached("shader.so", _harness() + source.encode(), lambda to: _compile(source, options, to))


def sanitized_program(source: str) -> Path:
    """For a source that is known to compile."""

    def make(output: Path) -> None:
        objects = (str(_object(name)) for name in ("threads.cpp", "sanitized.cpp"))
        # At a random address, the program may land in the sanitizer's own memory.
        options = ("-O0", "-g1", "-no-pie", "-DSIMULATOR_SANITIZES", *_SANITIZERS, *objects)
        try:
            _compile(source, options, output)
        except SyntaxError as error:
            raise SimulatorError(
                f"sanitize=1 needs libasan and libubsan. The compiler said:\n{error}"
            ) from None

    return build.cached("shader", _harness() + source.encode(), make)


@functools.cache
def _harness() -> bytes:
    return b"".join(path.read_bytes() for path in sorted(_FOLDER.iterdir()) if path.is_file())


def _run(*arguments: str, text: str = "") -> subprocess.CompletedProcess[str]:
    command = [*build.compiler(), *arguments]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=False)


@functools.lru_cache(maxsize=1)
def _translated(source: str) -> Shader:
    text = re.sub(r"(?m)^[ \t]*#[ \t]*include[ \t]*<metal_\w+>", LIBRARY_MARK, source)
    options = ("-E", "-x", "c++", "-std=c++14", "-nostdinc", "-D__METAL__", "-D__METAL_VERSION__=320", "-")
    finished = _run(*options, text=f'#line 1 "program_source"\n{text}\n')
    if finished.returncode:
        raise SyntaxError(finished.stderr[:4000])
    return translate(finished.stdout)


def _compile(source: str, options: tuple[str, ...], output: Path) -> None:
    text = _translated(source).as_cpp()
    finished = _run(*_CODE, *options, *_LANGUAGE, "-", "-o", str(output), text=text)
    if finished.returncode:
        raise SyntaxError(finished.stderr[:4000])


def _object(name: str) -> Path:
    def make(output: Path) -> None:
        finished = _run("-std=c++17", "-O2", "-c", *_CODE, str(_FOLDER / name), "-o", str(output))
        if finished.returncode:
            raise SimulatorError(f"cannot compile the simulator's {name}:\n{finished.stderr[-4000:]}")

    return build.cached(f"{name}.o", _harness(), make)
