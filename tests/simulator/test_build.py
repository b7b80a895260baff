"""Compiling and caching, with a one-line source in place of the simulator's."""

import multiprocessing
import os
import signal

import pytest

from anydevice_simulator import SimulatorError, build


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a cache"))
    monkeypatch.setattr(build, "SOURCES", tmp_path / "csrc")
    build.SOURCES.mkdir()
    path = build.SOURCES / "tiny.cpp"
    path.write_text("int answer() { return 42; }")
    return path


def in_processes(count, action):
    processes = [multiprocessing.get_context("fork").Process(target=action) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def test_processes_that_start_together_compile_once(tmp_path, monkeypatch):
    compiler = tmp_path / "slow-compiler"
    compiler.write_text('#!/bin/sh\necho run >> "$0.log"\nsleep 0.5\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    assert in_processes(4, lambda: build.load("tiny", "-O0")) == [0] * 4
    assert compiler.with_suffix(".log").read_text() == "run\n"


def test_only_a_changed_source_is_compiled_again(source, capsys):
    build.load("tiny", "-O0")
    build.load("tiny", "-O0")
    source.write_text("int answer() { return 43; }")
    build.load("tiny", "-O0")
    assert capsys.readouterr().err.count("compiling") == 2


def test_a_killed_process_leaves_neither_a_lock_nor_half_a_file():
    def die(output):
        output.write_text("half")
        os.kill(os.getpid(), signal.SIGKILL)

    assert in_processes(1, lambda: build.cached("table", b"", die)) == [-signal.SIGKILL]
    assert build.cached("table", b"", lambda output: output.write_text("whole")).read_text() == "whole"


@pytest.mark.parametrize(("variable", "name"), [("PATH", r"c\+\+"), ("CXX", "nowhere")])
def test_a_missing_compiler_is_named_with_how_to_get_it(monkeypatch, variable, name):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv(variable, "nowhere")
    with pytest.raises(SimulatorError, match=rf"'{name}' was not found.*apt install g\+\+"):
        build.load("tiny", "-O0")


def test_an_unreadable_compiler_command_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "'g++")
    with pytest.raises(SimulatorError, match="cannot read CXX"):
        build.load("tiny", "-O0")


def test_a_failed_compilation_quotes_the_compiler(source):
    source.write_text("#error too old")
    with pytest.raises(SimulatorError, match=r"(?s)needs C\+\+20.*too old"):
        build.load("tiny", "-O0")


def test_an_unwritable_cache_is_named(source, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(source))
    with pytest.raises(SimulatorError, match="Set XDG_CACHE_HOME"):
        build.load("tiny", "-O0")
