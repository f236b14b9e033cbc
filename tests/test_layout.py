import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "src/gradclinic"


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, _, rest = f"{prefix}{alias.name}".partition(".")
                if package == "gradclinic":
                    yield rest.partition(".")[0]


@pytest.mark.parametrize(
    ("part", "uses"), [("graph", set()), ("ranks", set()), ("replicas", set()), ("explain", {"graph"})]
)
def test_imports_point_one_way(part, uses):
    files = [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]
    assert {name for path in files for name in imported_parts(path)} - {part, "_frames"} == uses | {"_torch"}
