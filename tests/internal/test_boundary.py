"""The tests outside `tests/engine` and `tests/internal` use public names only, so they can judge another engine.

A file reaches inside if it names a private module or a private attribute of the package, or uses a helper that does.
Only the harness may do so for everyone, since it chooses the transport.
"""

import ast
import re

from tests.support.commands import ROOT

PACKAGE = ROOT / "lightning_fsdp_ext"
INSIDE = ("tests.engine.", "tests.internal.")
# Beside the harness: the simulated GPU, whose own attributes have names like ours, and programs for earlier releases.
UNCHECKED = ("tests.support.harness", "tests.support.gpu", "tests.checkpoint.fixtures")
# Users' files hold the names in `pickled`, so those last as the public ones do.
PUBLIC_MODULES = {"__init__", "callbacks", "fabric", "pickled", "pl"}
PRIVATE_MODULES = {path.stem for path in PACKAGE.iterdir()} - PUBLIC_MODULES


def syntax_of(path):
    return ast.parse(path.read_text(encoding="utf-8"))


def members_of(kind):
    """What a class defines in its body or sets on `self`."""
    for node in kind.body:
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.AnnAssign):
            yield node.target.id
    for node in ast.walk(kind):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


CLASSES = [node for path in PACKAGE.rglob("*.py") for node in ast.walk(syntax_of(path)) if type(node) is ast.ClassDef]
PRIVATE_ATTRIBUTES = {name for kind in CLASSES for name in members_of(kind) if re.match(r"_[a-z]", name)}
# Attributes of other code that are spelled as the package's are.
NAMESAKES = ("os._exit", "distributed_c10d._world", "['state_dict']._metadata", "pretrained._save")


def dotted_names(tree):
    """Those in imports, in expressions and in strings, such as the target of a patch."""
    yield from re.findall(r"\w+(?:\.\w+)+", ast.unparse(tree))
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def private_names(tree):
    for name in dotted_names(tree):
        match = re.match(r"lightning_fsdp_ext(?:\.pl)?\.(\w+)", name)
        if match and match[1] in PRIVATE_MODULES:
            yield name
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node.attr in PRIVATE_ATTRIBUTES:
            if not ast.unparse(node).endswith(NAMESAKES):
                yield node.attr
        elif isinstance(node, ast.Constant) and node.value in PRIVATE_ATTRIBUTES:
            yield node.value


def reaching_inside(trees):
    """For each module that does, the private names or the helper through which it does."""
    checked = {module: tree for module, tree in trees.items() if not module.startswith(UNCHECKED)}
    own_names = {module: sorted(set(private_names(tree))) for module, tree in checked.items()}
    found = {module: names for module, names in own_names.items() if names}
    used = {module: [f"{name}." for name in dotted_names(tree)] for module, tree in checked.items()}
    pending = list(found)
    while pending:
        helper = pending.pop()
        for module, names in used.items():
            if module not in found and any(name.startswith(f"{helper}.") for name in names):
                found[module] = [helper]
                pending.append(module)
    return found


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def violations(**more_sources):
    trees = {module_name(path): syntax_of(path) for path in (ROOT / "tests").rglob("*.py")}
    trees.update({f"tests.{name}": ast.parse(source) for name, source in more_sources.items()})
    found = reaching_inside(trees)
    return {module: names for module, names in found.items() if not module.startswith((*INSIDE, "tests.support."))}


def test_only_the_tests_in_engine_and_internal_reach_inside():
    assert violations() == {}


def test_each_way_of_reaching_inside_is_found():
    ways = {
        "test_import": "import lightning_fsdp_ext.engine.world",
        "test_import_from": "from lightning_fsdp_ext import _moved",
        "test_late_import": "def test():\n    from lightning_fsdp_ext.pl.integration import strategy",
        "test_patch": "mock.patch('lightning_fsdp_ext.checkpoint.full.write')",
        "test_attribute": "weight._storage",
        "test_getattr": "getattr(strategy, '_config')",
        "test_helper": "from tests.support.internals import twins",
        "test_helper_of_a_helper": "from tests.support.programs import search",
    }
    harmless = "from lightning_fsdp_ext.callbacks import ExactResume\nfrom tests.support import harness, parity"
    found = violations(**ways, test_harmless=harmless)
    assert [name for name in [*ways, "test_harmless"] if f"tests.{name}" in found] == list(ways)
