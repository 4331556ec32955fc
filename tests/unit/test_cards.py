"""Which target a card gets, what a pretended card changes, and programs for any number of SMs."""

import logging
import re
from types import SimpleNamespace

import pytest

from vllm_mpk import UnsupportedError
from vllm_mpk.compiler import compile_program
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.ir.fp4 import MXFP4, NVFP4
from vllm_mpk.measure.specimens import SPECIMENS, Specimen
from vllm_mpk.runtime.build import ROW_LIMITS, SOURCES, kernel_source
from vllm_mpk.serving.start_up import compiling
from vllm_mpk.serving.supervisor import Supervisor
from vllm_mpk.targets import SM80, SM86, SM89, SM90, TARGETS, target_of
from vllm_mpk.targets.gpus import KNOWN, PRETEND, Gpu


def found(name="NVIDIA H200", major=9, minor=0):
    sizes = {"memory_clock_rate": 3201000, "memory_bus_width": 6016, "total_memory": 140 << 30}
    properties = {"name": name, "major": major, "minor": minor, "multi_processor_count": 132}
    return Gpu.of(SimpleNamespace(**properties, **sizes))


def test_every_target_has_a_known_card_and_only_hopper_takes_wide_steps():
    assert {target_of(gpu) for gpu in KNOWN.values()} == set(TARGETS)
    assert [x for x in TARGETS if x.wide_rows] == [x for x in TARGETS if x.has_wgmma] == [SM90]


@pytest.mark.parametrize(
    ("card", "sms", "stages", "has_tma"),
    [("a100", 108, 7, False), ("L4", 58, 3, False), ("rtx-5090", 132, 3, True)],
)
def test_hopper_takes_a_pretended_cards_code_and_any_fewer_sms(
    card, sms, stages, has_tma, monkeypatch
):
    monkeypatch.setenv(PRETEND, card)
    target = target_of(gpu := found())
    assert (gpu.sms, target.max_ring_stages(), target.has_tma) == (sms, stages, has_tma)
    assert target.architecture == "sm_90a" and gpu.name.startswith("NVIDIA H200 as NVIDIA")
    assert target_of(None).capability == target.capability


@pytest.mark.parametrize(
    ("target", "heads", "queries", "stages"),
    [
        (SM86, 4, 1, [4, 3, 3]),
        (SM86, 5, 1, [3, 3, 3]),
        (SM86, 4, 2, [3, 3, 3]),
        (SM80, 4, 1, [7, 7, 7]),
        (SM90, 4, 1, [11, 11, 11]),
    ],
)
def test_only_a_short_ring_takes_a_stage_from_scratch_space_that_is_spare(
    target, heads, queries, stages
):
    shapes = {"num_attention_heads": heads, "num_key_value_heads": 1, "num_hidden_layers": 1}
    graph = Specimen("", config=shapes, rows=32, queries=queries).graph("meta")
    program = compile_program(graph, 2, False, Tuning(), target)
    sources = "".join(kernel_source(program, rows) for rows in ROW_LIMITS)
    assert list(map(int, re.findall(r"MPK_RING_STAGES (\d+)", sources))) == stages


@pytest.mark.parametrize(("format", "is_small"), [(MXFP4, True), (NVFP4, False)])
def test_the_scratch_space_shrinks_only_if_that_gains_a_stage(format, is_small):
    assert SM86.max_ring_stages(format.stage_bytes, spares_scratch=True) == 3 + is_small
    assert ("MPK_SMALL_SCRATCH" in SM86.defines(format.stage_bytes, True)) == is_small


@pytest.mark.parametrize("card", ["b200", "b300"])
def test_on_hopper_the_large_blackwells_code_is_hoppers_own(card):
    """So what Hopper's tests show holds for them, as far as Hopper can show it."""
    gpu = found().pretending(KNOWN[card])
    ours = target_of(gpu)
    assert (gpu.sms, ours.architecture, ours.defines()) == (132, "sm_90a", SM90.defines())
    assert ours.max_ring_stages(spares_scratch=True) == SM90.max_ring_stages()


def test_adas_code_is_sm_86s_but_for_its_fp8_conversions():
    ada, ampere = SM89.defines(), SM86.defines()
    assert ada == {**ampere, "MPK_SM": 89} and ampere["MPK_SM"] == 80
    tells_apart = re.compile(r"MPK_SM\b(?! (>=|<) 90)").search
    assert [x.name for x in SOURCES.rglob("*.cuh") if tells_apart(x.read_text())] == ["fp8.cuh"]


def test_only_hopper_pretends_and_only_to_be_a_known_card(monkeypatch):
    monkeypatch.delenv(PRETEND, raising=False)
    assert target_of(found("A30", 8, 0)) == SM80
    monkeypatch.setenv(PRETEND, "b200")
    with pytest.raises(UnsupportedError, match="needs an sm_90 GPU, which the A30 is not"):
        found("A30", 8, 0)
    monkeypatch.setenv(PRETEND, "v100")
    with pytest.raises(ValueError, match="'v100', not one of h100"):
        found()


@pytest.mark.parametrize(("card", "warnings"), [("h200", 0), ("a10", 1)])
def test_the_log_says_once_that_a_card_is_untested(card, warnings, monkeypatch, caplog):
    graph, logger = SPECIMENS[-1].graph("meta"), logging.getLogger(f"engine on {card}")
    decoder = SimpleNamespace(backend="cuda", graph=graph)
    monkeypatch.setattr(compiling, "Decoder", lambda *_, **__: decoder)
    monkeypatch.setattr(Gpu, "at", lambda device: KNOWN[card])
    for _ in range(2):
        compiling.compile_step(Supervisor("vLLM", logger, None), lambda: graph)
    assert caplog.text.count(f"untested on the {KNOWN[card].name}. `vllm-mpk selftest`") == warnings


@pytest.mark.parametrize("name", ["experts", "gated delta net"])
def test_any_number_of_sms_gets_a_verified_program(name):
    """MPS can leave two SMs, and the smallest MIG slice has 14."""
    (graph,) = (x.graph("meta") for x in SPECIMENS if x.name == name)
    for sms in (1, 2, 14, 58, 170, 188):
        assert compile_program(graph, sms, True, Tuning(), SM80).count("sms") == sms
