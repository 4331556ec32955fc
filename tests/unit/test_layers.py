"""The packages import only what comes before them in the pipeline, and no modules form a circle."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "vllm_mpk"
PIPELINE = [
    *("_C", "errors", "targets", "ir", "ops", "frontend", "compiler", "runtime"),
    *("serving", "measure", "engines", "ab", "cli"),
]


def name_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


SOURCES = {name_of(path): path for path in PACKAGE.rglob("*.py")}


def imports_of(module):
    """Lists lazy imports and those for type checking too."""
    for node in ast.walk(ast.parse(SOURCES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                name = f"{node.module}.{alias.name}"
                yield name if name in SOURCES or name == "vllm_mpk._C" else node.module


IMPORTS = {module: set(imports_of(module)) for module in SOURCES}


def test_no_modules_import_each_other():
    TopologicalSorter(IMPORTS).prepare()


@pytest.mark.parametrize("stage", PIPELINE[2:])
def test_a_stage_imports_only_earlier_ones(stage):
    modules = [module for module in IMPORTS if module.split(".")[1:2] == [stage]]
    imported = {x for module in modules for x in IMPORTS[module] if x.startswith("vllm_mpk.")}
    later = PIPELINE[PIPELINE.index(stage) + 1 :]
    assert modules and not [name for name in imported if name.split(".")[1] in later]


@pytest.mark.parametrize("engine", ["vllm", "sglang", "unittest"])
def test_only_its_adapter_imports_an_engine_and_nothing_imports_mocks(engine):
    users = {x for x, names in IMPORTS.items() if engine in {n.split(".")[0] for n in names}}
    assert all(user.startswith(f"vllm_mpk.engines.{engine}.") for user in users)
    assert bool(users) == (engine != "unittest")
