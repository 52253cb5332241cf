import gc
import os
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support import gpu, harness  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only the first case of each test, and none on GPUs")


def pytest_configure(config):
    config.addinivalue_line("markers", "simulated_only: needs the simulated GPU's counters, so a real GPU skips it")
    folder = tempfile.TemporaryDirectory(prefix="tests-")
    config.add_cleanup(folder.cleanup)
    races = Path(folder.name, "races")
    races.touch()
    # Every process of a test inherits these. With an empty cache, a test that needs the Hub fails on all machines.
    os.environ[gpu.RACES] = str(races)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(gpu.STARTUP), os.environ.get("PYTHONPATH")]))
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["HF_HUB_CACHE"] = os.path.join(folder.name, "hub")


def pytest_collection_finish(session):
    gc.freeze()  # Otherwise each collection walks through all that was imported.


def pytest_runtest_setup(item):
    if item.get_closest_marker("simulated_only") and gpu.is_real():
        pytest.skip("It needs the simulated GPU, and this machine has real ones.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A race in any process fails the test. If the test has failed anyway, the race may say why."""
    try:
        result = yield
    except BaseException:
        item.add_report_section("call", "races", gpu.take_races(os.environ[gpu.RACES]))
        raise
    gpu.fail_on_races()
    return result


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        first = {}
        for item in items:
            _, transport = getattr(getattr(item, "callspec", None), "params", {}).get("layout", (None, None))
            if transport != "nccl":
                first.setdefault(item.function, item)
        config.hook.pytest_deselected(items=[item for item in items if first.get(item.function) is not item])
        items[:] = first.values()


@pytest.fixture(autouse=True)
def warning_filters_for_the_ranks(request):
    marked = [text for mark in request.node.iter_markers("filterwarnings") for text in mark.args]
    harness.warning_filters[:] = request.config.getini("filterwarnings") + marked
