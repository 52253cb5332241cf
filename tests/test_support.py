"""The rules that the tests themselves keep."""

import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch.distributed as dist

from tests.support.commands import ENVIRONMENT
from tests.support.harness import TIMEOUT, distributed


def test_no_test_imports_another():
    sources = {path: path.read_text(encoding="utf-8") for path in Path(__file__).parent.rglob("*.py")}
    import_of_a_test = re.compile(r"(?m)^\s*(from|import) tests\b(?!\.support|\.checkpoint\.fixtures)")
    assert [path for path, text in sources.items() if import_of_a_test.search(text)] == []


HUB_IS_OFFLINE = "import huggingface_hub; assert huggingface_hub.is_offline_mode()"


def test_the_hub_is_offline_here_and_in_subprocesses():
    exec(HUB_IS_OFFLINE)
    subprocess.run([sys.executable, "-c", HUB_IS_OFFLINE], env=ENVIRONMENT, check=True, timeout=TIMEOUT)


@distributed(ranks=2, transports=["direct"])
def test_the_hub_is_offline_on_the_ranks():
    exec(HUB_IS_OFFLINE)


@distributed(ranks=2, transports=["direct"])
def warn_on_the_last_rank():
    if dist.get_rank() == 1:
        warnings.warn("a surprise", UserWarning, stacklevel=1)


def test_a_warning_on_one_rank_fails_a_test():
    with pytest.raises(pytest.fail.Exception, match=r"(?s)Rank 1.*a surprise"):
        warn_on_the_last_rank((2, "direct"))


@pytest.mark.filterwarnings("ignore:a surprise")
def test_a_test_can_expect_a_warning():
    assert warn_on_the_last_rank((2, "direct")) is None
