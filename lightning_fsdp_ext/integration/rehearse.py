"""Runs the user's script for a few steps as rank 0 of many, in a process of its own.

That process ends as soon as its figures are in, without unwinding, so the script never gets to save or upload a model
whose weights are made up. Until then saves do nothing. For example, a script that calls `fabric.save` after every step
leaves its real checkpoint as it was. What the script prints goes to standard error, apart from the command's answer.
"""

import itertools
import multiprocessing
import os
import runpy
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn

import safetensors.torch
import torch

from lightning_fsdp_ext.checkpoint.checkpointer import Checkpointer
from lightning_fsdp_ext.diagnostics.memory import spelled
from lightning_fsdp_ext.diagnostics.plan import ScriptError
from lightning_fsdp_ext.diagnostics.rehearsal import Outcome, Rehearsal, Stretch
from lightning_fsdp_ext.engine import MemoryPlanner, Reducer, Schedule, can_fork, pose_as_rank_zero

_COPIES = "lightning_fsdp_ext", "lightning_fsdp_ext.pl"  # for `lightning`, and for `pytorch_lightning`
_exit_at_once = os._exit  # The engine wraps it during a run, to wait for the other ranks.


def rehearse(command: list[str], ranks: int, arguments: dict[str, Any], memory: int | None) -> Outcome:
    """`command` is the script with its own arguments. `arguments` replace those of its strategy."""
    if arguments:
        print(f"Trying {spelled(arguments)}", file=sys.stderr, flush=True)
    for copy in _COPIES:
        import_module(f"{copy}.integration.posing")  # A forked process then starts with all imports done.
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" and can_fork() else "spawn")
    ours, theirs = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory(prefix="fsdp_ext_plan") as scratch:
        process = context.Process(target=_in_child, args=(command, ranks, arguments, memory, scratch, theirs))
        process.start()
        try:
            wait([ours, process.sentinel])
            answer = ours.recv() if ours.poll() else None
            process.join()
        finally:
            process.kill()
    if answer is None:
        raise ScriptError(
            f"The script's process ended with status {process.exitcode}. If the system has killed it, the host may "
            "have too little memory for one rank."
        )
    if isinstance(answer, str):
        raise ScriptError(answer)
    return answer


def _in_child(
    command: list[str], ranks: int, arguments: dict[str, Any], memory: int | None, scratch: str, pipe: Connection
) -> None:
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    # After a fork torch makes its thread pool anew. Left to autograd's threads, that races and aborts the process.
    torch.set_num_threads(torch.get_num_threads())
    multiprocessing.set_start_method(None, force=True)  # The script may choose its own.
    os.environ.update(RANK="0", LOCAL_RANK="0", NODE_RANK="0", GROUP_RANK="0", WORLD_SIZE=str(ranks))
    os.environ.update(WANDB_MODE="disabled")  # for a script that calls wandb itself
    rehearsal = Rehearsal(memory, end=partial(_answer, pipe))
    pose_as_rank_zero(ranks, rehearsal.on_collective)
    for copy in _COPIES:
        posing = import_module(f"{copy}.integration.posing")
        posing.install(posing.Pose(rehearsal, ranks, arguments, scratch))
    _watch_engine(rehearsal)
    _watch_failed_allocations(rehearsal)
    _skip_saves(rehearsal)
    _refuse_spawning(rehearsal)
    try:
        _run_script(command)
    except torch.OutOfMemoryError:
        rehearsal.finish_out_of_memory()
    except BaseException as error:
        reads_its_save = isinstance(error, FileNotFoundError) and rehearsal.has_skipped_save and rehearsal.has_run_batch
        if not reads_its_save:
            rehearsal.end(_failure(error, command[0], is_first_run=not arguments))
    if not rehearsal.has_run_batch:
        rehearsal.end("The script has ended without running a batch through a Trainer or a Fabric.")
    rehearsal.finish()


def _run_script(command: list[str]) -> None:
    sys.argv = list(command)
    sys.path.insert(0, os.path.dirname(os.path.abspath(command[0])))
    try:
        runpy.run_path(command[0], run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise


def _failure(error: BaseException, script: str, is_first_run: bool) -> str:
    if isinstance(error, SystemExit):
        return f"The script has exited with {error.code!r}."
    if not is_first_run:  # The option is refused.
        return f"{type(error).__name__}: {error}"
    frames = traceback.extract_tb(error.__traceback__)
    from_script = itertools.dropwhile(lambda frame: frame.filename != script, frames)
    print(*traceback.format_list(list(from_script)), sep="", end="", file=sys.stderr)
    return (
        f"The script has failed with {type(error).__name__}: {error}\n"
        "It ran as rank 0 alone, on one device, with made-up values in place of what other ranks would send."
    )


def _answer(pipe: Connection, answer: Outcome | str) -> NoReturn:
    pipe.send(answer)
    with suppress(Exception):
        sys.stderr.flush()
        for worker in multiprocessing.active_children():  # those of the script's data loaders
            worker.terminate()
    _exit_at_once(0)


def _watch_engine(rehearsal: Rehearsal) -> None:
    start = Reducer.start
    add = Reducer.add
    launch = Schedule.launch

    def start_and_sample(reducer: Reducer) -> None:
        start(reducer)
        rehearsal.on_backward()

    def add_and_sample(*args: Any) -> None:
        add(*args)
        rehearsal.sample()

    def launch_between_samples(*args: Any, **kwargs: Any) -> Any:
        rehearsal.sample()
        result = launch(*args, **kwargs)
        rehearsal.sample(Stretch.LAUNCH)
        return result

    Reducer.start = start_and_sample  # type: ignore[method-assign,assignment]
    Reducer.add = add_and_sample  # type: ignore[method-assign,assignment]
    Schedule.launch = launch_between_samples  # type: ignore[method-assign]


def _watch_failed_allocations(rehearsal: Rehearsal) -> None:
    """Python constructs the error before any handler runs, so this also sees one that the script catches."""
    init = torch.OutOfMemoryError.__init__
    give_up_all = MemoryPlanner.give_up_all

    def note_and_init(error: torch.OutOfMemoryError, *args: Any) -> None:
        rehearsal.has_failed_allocation = True
        init(error, *args)

    def forgive_and_give_up_all(planner: MemoryPlanner) -> None:
        rehearsal.has_failed_allocation = False  # The block starts again.
        give_up_all(planner)

    torch.OutOfMemoryError.__init__ = note_and_init  # type: ignore[method-assign,assignment]
    MemoryPlanner.give_up_all = forgive_and_give_up_all  # type: ignore[method-assign,assignment]


def _skip_saves(rehearsal: Rehearsal) -> None:
    for name in ("save", "save_alone", "save_entries", "remove", "link"):
        setattr(Checkpointer, name, rehearsal.skip_save)

    def until_sharded(save: Callable[..., None]) -> Callable[..., None]:
        """Before a model is sharded, the script may save what it needs, such as a prepared dataset."""

        def save_or_skip(*args: Any, **kwargs: Any) -> None:
            has_path = any(isinstance(value, (str, os.PathLike)) for value in (*args, *kwargs.values()))
            if rehearsal.has_sharded and has_path:
                rehearsal.skip_save()
            else:
                save(*args, **kwargs)

        return save_or_skip

    vars(torch).update(save=until_sharded(torch.save))
    vars(safetensors.torch).update(save_file=until_sharded(safetensors.torch.save_file))


def _refuse_spawning(rehearsal: Rehearsal) -> None:
    """New processes would have none of these patches, and would train and save in earnest."""

    def refuse(*args: Any, **kwargs: Any) -> None:
        rehearsal.end("The script starts its own ranks. Let the Trainer or the Fabric start them, and run plan again.")

    vars(torch.multiprocessing).update(spawn=refuse, start_processes=refuse)
