"""Runs the examples' command lines."""

import contextlib
import csv
import io
import os
import sys
from pathlib import Path
from unittest import mock

import pytest

ROOT = Path(__file__).parents[2]


LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHONUTF8": "1", "GLOO_SOCKET_IFNAME": LOOPBACK}
LINE = "Grüße, мир! 你好。\n"


def configs(*names):
    return [f"--config={ROOT / 'configs' / name}.yaml" for name in names]


def run_here(main, *args):
    """Runs a command line in this process, and returns what it prints."""
    # LightningCLI leaves its seed in the environment, where it would reseed later tests.
    with (
        mock.patch.dict(os.environ),
        mock.patch.object(sys, "argv", ["example", *map(str, args)]),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        main()
    return printed.getvalue()


def exit_of(main, *args):
    """Runs a command line that must end before training, and returns what it exits with."""
    trains = mock.patch("lightning.pytorch.cli.LightningCLI._run_subcommand", side_effect=AssertionError("it trains"))
    with trains, pytest.raises(SystemExit) as stop:
        run_here(main, *args)
    return stop.value.code


def assert_printed_config_loads_again(main, args, folder):
    def printed(*args):
        def until_exit():
            with pytest.raises(SystemExit, match=r"^0$"):
                main()

        return run_here(until_exit, "fit", *args, "--print_config")

    first = printed(*args)
    assert "fsdp_ext" in first
    (folder / "printed.yaml").write_text(first)
    assert printed("--config", folder / "printed.yaml") == first


def metrics(run):
    """Each logged value's history."""
    rows = list(csv.DictReader((run / "metrics.csv").read_text().splitlines()))
    return {key: [float(row[key]) for row in rows if row[key]] for key in rows[0]}
