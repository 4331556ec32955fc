"""What operators declare: their files, their lowerings, and the forms that they refuse."""

import ast
from dataclasses import fields, replace
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
import torch
from models import make_model

import vllm_mpk
from vllm_mpk import UnsupportedError
from vllm_mpk.compiler import compile_program
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.frontend.trace_patches import TracePatches
from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.ir.specs import AttentionSpec, MoESpec
from vllm_mpk.ops import attention, experts, registry
from vllm_mpk.ops.embedding import Embed
from vllm_mpk.ops.receive import Receive

PACKAGE = Path(vllm_mpk.__file__).parent
# A package may import only those before it.
PIPELINE = ["errors", "_C", "targets", "ir", "ops", "frontend", "compiler", "runtime"]


def imports_of(path):
    """Yields the dotted names that a file imports from the package, in functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("vllm_mpk"):
            yield from (f"{node.module}.{alias.name}".split(".")[1:] for alias in node.names)


@pytest.mark.parametrize("package", PIPELINE[2:])
def test_a_package_imports_nothing_later_in_the_pipeline(package):
    used = {name[0] for path in (PACKAGE / package).rglob("*.py") for name in imports_of(path)}
    assert used and used <= set(PIPELINE[: PIPELINE.index(package) + 1])


def test_the_operators_import_each_other_in_no_circle():
    graph = {
        path.stem: {name[1] for name in imports_of(path) if name[0] == "ops" and name[1:]}
        for path in (PACKAGE / "ops").glob("*.py")
    }
    order = list(TopologicalSorter(graph).static_order())
    assert order.index("body") < order.index("registry") < order.index("linear")


def test_every_cuda_operator_has_a_python_file_of_its_stem():
    stems = {path.stem for path in (PACKAGE / "csrc/ops").glob("*.cuh")}
    python = {path.stem for path in (PACKAGE / "ops").glob("*.py")}
    assert stems == python - {
        "attention_gate",
        "gather",
        "state",
        "__init__",
        "body",
        "dequantize",
        "gemm",
        "position_scale",
        "registry",
        "router",
        "sampling",
        "splits",
        "boundary",
        "rounds",
    }


def test_two_lowerings_that_take_one_node_are_an_error(monkeypatch):
    graph = trace_causal_lm(make_model(num_hidden_layers=1))
    lowerings = registry._NODE_LOWERINGS
    monkeypatch.setitem(lowerings, registry.Stage.NODE, list(lowerings[registry.Stage.NODE]))
    registry.lowering(Embed)(lambda node, context: Receive(node.width).on())
    with pytest.raises(TypeError, match="Embedding and Receive both lower Embed"):
        compile_program(graph, 4, False, Tuning())


def test_a_misspelt_operand_is_an_error():
    with pytest.raises(TypeError, match="Receive has no operand named inptu"):
        Receive(64).on(inptu=None)


@pytest.mark.parametrize(
    ("plain", "require_supported", "supported"),
    [
        (
            AttentionSpec(name="it", layer="0", scale=1.0),
            attention.require_supported,
            {"name", "layer", "scale", "window", "soft_cap", "sees_later_queries", "sinks"},
        ),
        (
            MoESpec(name="it"),
            experts.require_supported,
            {"name", "top_k", "renormalize", "gate_order", "swiglu", "is_transposed", "top_groups"}
            | {"expert_factors"},
        ),
    ],
    ids=["attention", "experts"],
)
def test_no_field_of_a_spec_is_ignored(plain, require_supported, supported):
    """A field that an operator neither supports nor refuses would give wrong tokens silently."""
    require_supported(plain)
    names, causes = {field.name for field in fields(plain)} - supported, set()
    for name in names:
        value = getattr(plain, name)
        others = {bool: not value, str: "other", int: 2, float: 2.0, dict: {"an option": True}}
        other = torch.ones(2) if value is None else others[type(value)]
        with pytest.raises(UnsupportedError, match=r"^it uses ") as refusal:
            require_supported(replace(plain, **{name: other}))
        causes.add(str(refusal.value))
    assert len(causes) == len(names)


def test_patches_are_undone_on_classes_and_objects():
    class Base:
        def inherited(self):
            return "base"

    class Layer(Base):
        own = staticmethod(lambda: "own")

    layer = Layer()
    with TracePatches() as patches:
        patches.replace_attribute(Layer, "inherited", lambda self: "patched")
        patches.replace_attribute(Layer, "own", None)
        patches.replace_attribute(layer, "own", lambda: "patched")
        assert (layer.inherited(), layer.own()) == ("patched", "patched")
    assert (layer.inherited(), layer.own()) == ("base", "own")
    assert not vars(layer) and "inherited" not in vars(Layer)
