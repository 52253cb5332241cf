"""Drives attempts from the pytest process, since one that raises or hangs takes its group of workers with it."""

import faulthandler
import os
import re
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

from tests.support import harness
from tests.support.programs import run
from tests.support.programs.draw import shrink

TIMEOUT = float(os.environ.get("PROGRAM_TIMEOUT", 20))


@harness.distributed()
def _on_each_rank(program, strategy, folder, timeout):
    """A difference goes to a file, since raising it would cost a new group. So does the stack of a hang."""
    with open(Path(folder, str(dist.get_rank())), "w", encoding="utf-8") as file:
        faulthandler.dump_traceback_later(0.9 * timeout, file=file)
        try:
            found = run.difference(program, strategy)
        finally:
            faulthandler.cancel_dump_traceback_later()
        file.write(found or "")


def attempt(program, ranks, strategy=run.ours, timeout=TIMEOUT):
    """What goes wrong, or None. The first word is the kind of failure. Two ranks are CPUs, and others GPUs."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(harness, "TIMEOUT", timeout):
        error = None
        try:
            layout = ranks, "hostile_direct" if ranks == 2 else "nccl"
            _on_each_rank(layout, program=program, strategy=strategy, folder=folder, timeout=timeout)
        except pytest.fail.Exception as failure:
            error = str(failure)
        texts = {path.name: path.read_text(encoding="utf-8") for path in sorted(Path(folder).iterdir())}
    notes = [f"{text} (rank {rank})" for rank, text in texts.items() if text]
    if error is None:
        return next(iter(notes), None)
    if error.startswith("Races"):
        return error
    if error.startswith("Timed out"):
        return "\n".join([f"Hang: {error}", *notes])
    # In the last traceback, the first line that is not indented names the exception.
    raised = re.search(r"(?m)^(?:\w+\.)*(\w.*)", error.rpartition("(most recent call last):")[2])
    return f"{raised[1]}\n{error}" if "Traceback" in error else f"Death: {error}"


def kind(failure):
    return failure and re.match(r"\w+", failure)[0]


def report(program, ranks, strategy=run.ours, shrinking=True, timeout=TIMEOUT):
    """The smallest program that fails in the same way, and its failure. None if the program passes."""
    failures = {program: attempt(program, ranks, strategy, timeout)}
    if failures[program] is None:
        return None

    def fails(candidate):
        failures[candidate] = attempt(candidate, ranks, strategy, timeout)
        return kind(failures[candidate]) == kind(failures[program])

    smallest = shrink(program, fails) if shrinking else program
    return f"on {ranks} ranks:\n{smallest!r}\n{failures[smallest]}"
