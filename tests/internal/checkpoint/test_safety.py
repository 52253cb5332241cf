"""The staging folders that killed saves leave."""

import os
from pathlib import Path

from lightning_fsdp_ext.checkpoint import files
from tests.support.checkpoints import (
    on_first_rank,
    save_number,
)
from tests.support.harness import distributed


@distributed(2)
def test_old_leftovers_go_and_other_runs_work_stays(tmp_path):
    def litter():
        for name in ("old", "busy"):
            Path(files.Location(tmp_path / name).staging().path).mkdir()
        os.utime(files.Location(tmp_path / "old").staging().path, (0, 0))

    on_first_rank(litter)
    save_number("full", tmp_path / "a", 1)
    assert {str(path) for path in tmp_path.iterdir()} == {
        str(tmp_path / "a"),
        files.Location(tmp_path / "busy").staging().path,
    }
