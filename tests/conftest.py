import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support import harness  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only the first case of each test, on 2 ranks")


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        first = {}
        for item in items:
            ranks, _ = getattr(getattr(item, "callspec", None), "params", {}).get("layout", (2, None))
            if ranks == 2:
                first.setdefault(item.function, item)
        config.hook.pytest_deselected(items=[item for item in items if first.get(item.function) is not item])
        items[:] = first.values()


@pytest.fixture(autouse=True)
def warning_filters_for_the_ranks(request):
    marked = [text for mark in request.node.iter_markers("filterwarnings") for text in mark.args]
    harness.warning_filters[:] = request.config.getini("filterwarnings") + marked
