"""Runs a command in which every Python process that imports torch finds simulated GPUs. A race makes it fail.

    python -m tests.support.gpu python train.py

With no command, it only compiles the simulator.
"""

import subprocess
import sys
import tempfile

from . import RACES, _environment, build, take_races


def main(command):
    try:
        build.library()
    except build.Unavailable as error:
        return f"Cannot run: {error}"
    if not command:
        return 0
    with tempfile.NamedTemporaryFile() as races:
        status = subprocess.call(command, env={**_environment(simulated=True), RACES: races.name})
        return take_races(races.name) or status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
