"""The folders show the architecture."""

import ast
import re
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "src" / "bidroute"
# Each may import only those before it. docs/architecture.md has the same order.
ORDER = """
    _torch _utils kernels checkpoint core routers experts moe pricing routes supermask parallel plot
    onnx runtimes search conversion layers judging lightning hf _neighbours __init__
""".split()  # noqa: SIM905
ROUTES = [path.parent.name for path in SOURCE.glob("routes/*/__init__.py")]


def imports(path):
    """The modules of the package that a file names, also within a function or in a string."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield getattr(node.args[0], "value", "")


def edges():
    for path in SOURCE.rglob("*.py"):
        own = path.relative_to(SOURCE).with_suffix("").parts
        for name in imports(path):
            if name.startswith("bidroute."):
                yield own, name.split(".")[1:]


def test_imports_point_one_way():
    upward = {
        ("/".join(own), ".".join(other))
        for own, other in edges()
        if ORDER.index(other[0]) > ORDER.index(own[0])
    }
    assert not upward


def test_no_route_and_nothing_that_serves_all_routes_names_a_route():
    named = {
        "/".join(own[:2]): other[1]
        for own, other in edges()
        if other[0] == "routes" and other[1] in ROUTES and own[:2] != ("routes", other[1])
    }
    assert not [own for own in named if re.match("routes|search|conversion|onnx|plot", own)]
    assert len(ROUTES) >= 3
