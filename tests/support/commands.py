"""Runs the command lines of the examples and of the package."""

import contextlib
import csv
import io
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest

from tests.support.gpu import STARTUP

ROOT = Path(__file__).parents[2]


LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
PATHS = os.pathsep.join(map(str, [STARTUP, ROOT]))
ENVIRONMENT = {**os.environ, "PYTHONPATH": PATHS, "PYTHONUTF8": "1", "GLOO_SOCKET_IFNAME": LOOPBACK}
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


def run_package(*args):
    """Runs `python -m lightning_fsdp_ext ARGS` in this process."""
    package = "lightning_fsdp_ext"
    sys.modules.pop(f"{package}.__main__", None)  # runpy warns if a test has imported it.
    with mock.patch.object(sys, "argv", [package, *map(str, args)]):
        runpy.run_module(package, run_name="__main__")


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


YAML_HEAD = """\
trainer:  # Größe
  accelerator: cpu
  devices: 2
  precision: bf16-mixed
  strategy:
    class_path: lightning_fsdp_ext.FSDPExtStrategy
    init_args:
"""


def write_yaml(folder, *lines, **how):
    path = folder / "mój config.yaml"
    path.write_text(YAML_HEAD + "".join(f"      {line}\n" for line in lines), **{"encoding": "utf-8", **how})
    return f"--config={path}"
