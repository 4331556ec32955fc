"""Ranks whose programs do not fit together are rejected, and a lost peer is named."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from cuda.bindings import driver
from harness.sharding import trace_shard
from harness.side_by_side import SideBySide
from models import make_model
from programs import edited
from rank_process import run_rank
from rig import rig_of
from trapping import run_apart

from vllm_mpk import UnsupportedError
from vllm_mpk.compiler import compile_program
from vllm_mpk.compiler.program import check_together
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.ir.graph import Rank
from vllm_mpk.measure.case import Case
from vllm_mpk.measure.workload import random_context
from vllm_mpk.ops.all_reduce import AllReduce
from vllm_mpk.ops.sampling import Sampling
from vllm_mpk.runtime import reference_link, shared_memory
from vllm_mpk.runtime.decoder import Decoder
from vllm_mpk.runtime.executor import shared_bytes
from vllm_mpk.runtime.shared_memory import DeviceMemory, HostMemory

pytestmark = pytest.mark.never_emulated  # Emulated ranks map no memory, and share one process.


def program_of(rank, ranks=2, tuning=None, **options):
    graph = trace_shard(make_model("llama", **options), Rank(rank, ranks))
    return compile_program(graph, 4, False, tuning or Tuning())


@pytest.fixture(scope="module")
def pair():
    return [program_of(0), program_of(1)]


def operands_of(program, sections, wanted):
    """Of each operator whose body is wanted, by name."""
    for op, variant in sorted(set(sections.tasks[["op", "body"]].tolist())):
        if wanted(body := program.variants[variant].body):
            yield dict(zip(body.operands, sections.operators["operands"][op], strict=False))


def test_each_piece_waits_for_one_tile_and_is_pushed_from_it(pair):
    check_together(pair)
    tasks = pair[0].sections.tasks
    sums = [i for i, x in enumerate(pair[0].variants) if "residual" in x.operands]
    assert all(isinstance(pair[0].variants[i].body, AllReduce) for i in sums)
    reducing = tasks[np.isin(tasks["body"], sums)]
    assert len(reducing) == 4 * 4 and set(reducing["wait_count"]) == {1}
    assert len(set(reducing["wait_event"])) == len(reducing)


@pytest.mark.parametrize(
    ("other", "flaw"),
    [
        ({"rank": 0}, "missing or repeated"),
        ({"rank": 1, "ranks": 4}, "missing or repeated"),
        ({"rank": 1, "tuning": Tuning(min_span=128)}, "tunings differ"),
        ({"rank": 1, "tuning": Tuning(polled=False)}, "shared buffers differ"),
        ({"rank": 1, "num_hidden_layers": 1}, "shared buffers differ"),
    ],
)
def test_another_kind_of_peer_is_rejected(pair, other, flaw):
    with pytest.raises(ValueError, match=flaw):
        check_together([pair[0], program_of(**other)])


def test_two_pushes_into_one_place_are_rejected(pair):
    with pytest.raises(ValueError, match="pushed twice or never"):
        check_together([pair[0], replace(pair[0], rank=Rank(1, 2))])


def test_exchanges_in_different_orders_are_a_deadlock(pair):
    def swap(sections):
        _, first, second, *_ = operands_of(pair[1], sections, lambda body: body.pushes)
        buffers = [first["output"]["buffer"], second["output"]["buffer"]]
        sections.buffers[buffers] = sections.buffers[buffers[::-1]]

    with pytest.raises(ValueError, match=r"deadlock: the exchanges \[[12], [12], [12]\]"):
        check_together([pair[0], edited(pair[1], swap)])


def test_a_piece_that_nothing_awaits_is_a_race(pair):
    def read_the_own_twice(sections):
        next(operands_of(pair[0], sections, lambda x: type(x) is AllReduce))["piece1"]["start"] = 0

    with pytest.raises(ValueError, match="may land after its reset"):
        edited(pair[0], read_the_own_twice)


def test_a_pushed_buffer_that_is_not_reset_is_a_race(pair):
    def move_it_out(sections):
        pushed = next(operands_of(pair[0], sections, lambda body: body.pushes))["output"]["buffer"]
        sections.buffers["offset"][pushed] = sections.header["workspace_bytes"][0]
        sections.header["workspace_bytes"] *= 3

    with pytest.raises(ValueError, match="may read its piece"):
        edited(pair[0], move_it_out)


def test_ranks_that_do_not_fit_are_declined_and_a_lone_one_cannot_start():
    ranks = SideBySide(model := make_model("llama"), 2, 2)
    ranks.decoders[1] = lone = Decoder(trace_shard(model, Rank(1, 2)), 2, Tuning(min_span=512))
    with pytest.raises(UnsupportedError, match=r"do not fit together.*tunings differ"):
        ranks.connect()
    with pytest.raises(RuntimeError, match="must connect"):
        lone.bind(*random_context(lone.graph, Case.parse("1x5"))[:2])


def test_a_piece_of_odd_width_is_declined_by_name():
    graph = trace_shard(make_model("llama", num_attention_heads=16, vocab_size=64), Rank(0, 16))
    with pytest.raises(UnsupportedError, match="a rank's 4 columns are not a multiple of 8"):
        compile_program(graph, 4, False, Tuning())


def test_ranks_that_did_not_meet_between_iterations_would_lose_pieces(monkeypatch):
    rig = rig_of(make_model("llama"), 4).start([5], steps=4)
    assert len(rig.decoder.burst([Sampling(4)], 6)[0]) == 4
    monkeypatch.setattr(reference_link.Link, "meet", lambda link: None)
    rig.decoder.ranks.peers.timeout_seconds = 1
    with pytest.raises(RuntimeError, match="did not finish"):
        rig.decoder.burst([Sampling(4)], 6)


def refusals(ranks):
    """Connects the ranks again, and returns each one's refusal."""

    def connect(decoder):
        with pytest.raises(UnsupportedError) as refusal:
            decoder.connect(ranks.peers)
        return str(refusal.value)

    return ranks.together(connect)


def test_stores_that_never_arrive_are_declined_on_all_ranks(device):
    ranks = SideBySide(model := make_model("qwen3", device), 2)
    sms = ranks.decoders[1].executors[0].program.count("sms")
    ranks.decoders[1] = Decoder(trace_shard(model, Rank(1, 2)), sms)
    # The mapping succeeds, but it leads to other memory than rank 1 polls.
    executor = ranks.decoders[1].executors[-1]
    size = shared_bytes(executor.program)
    elsewhere = DeviceMemory(size, model.device) if device == "cuda" else HostMemory(size)
    executor.shared.handle = elsewhere.handle
    cause = "on rank 1, peer access does not work: a store from rank 0 did not arrive"
    assert refusals(ranks) == [cause, cause]


def test_if_one_rank_cannot_map_its_peers_all_decline(tmp_path):
    ranks = SideBySide(make_model("llama"), 2, 2)
    memory = ranks.decoders[1].executors[0].shared
    memory.open = lambda peer: HostMemory.open(memory, (str(tmp_path / "no" / "file"), peer[1]))
    first, second = refusals(ranks)
    assert first == second and first.startswith("on rank 1, the ranks cannot share memory")


def test_a_link_without_native_atomics_is_declined_by_name(monkeypatch):
    """The driver's answers stand for a node on which only GPUs 0 and 1 have an NVLink bridge."""

    def answer(attribute, source, destination):
        is_atomics = attribute.name == "CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED"
        return driver.CUresult.CUDA_SUCCESS, int(not is_atomics or {source, destination} == {0, 1})

    monkeypatch.setattr(driver, "cuDeviceGetP2PAttribute", answer)
    monkeypatch.setattr(shared_memory, "_visible_gpus", lambda: ["a", "b", "c"])
    for own, peer in ("ab", "ba", "cc"):
        shared_memory.require_native_atomics(own, peer)
    with pytest.raises(UnsupportedError, match="from GPU 1 to GPU 2 has no native atomics"):
        shared_memory.require_native_atomics("b", "c")


@pytest.mark.gpu
def test_a_peer_on_a_hidden_gpu_is_declined_by_name():
    memory = DeviceMemory(1024, torch.device("cuda"))
    with pytest.raises(UnsupportedError, match="GPU-hidden cannot be checked: it is not visible"):
        memory.open(memory.handle._replace(gpu="hidden"))


@pytest.mark.gpu
def test_memory_that_cannot_be_mapped_is_declined_by_name():
    memory = DeviceMemory(1024, torch.device("cuda"))
    with pytest.raises(UnsupportedError, match="no peer access: CUDA IPC gave CUDA_ERROR"):
        memory.open(memory.handle._replace(process=None))  # no process may open its own


@pytest.mark.gpu
def test_a_rank_that_cannot_be_resident_declines_before_any_peer_waits():
    sms = torch.cuda.get_device_properties(0).multi_processor_count
    with pytest.raises(UnsupportedError, match="cannot all be resident"):
        SideBySide(make_model("qwen3", "cuda"), 2, sms + 1)


LOST_PEER = """
import torch
from harness.side_by_side import share_the_gpu
from models import make_model
from rig import rig_of

share_the_gpu()
rig = rig_of(make_model(device="{device}"), 2).start([5])
rig.step()
ranks = rig.decoder.ranks
first, second = ranks.decoders
ranks.peers.timeout_seconds = 1
{loss}
try:
    ranks.together(lambda x: x in stepping and x.step(1, 6))[0].logits.cpu()
except RuntimeError:
    print(first.fault())
"""
LOSSES = {
    "to start the step": "stepping = [first]",
    # It says that it has come to the next iteration, and then runs none of it.
    "to send its piece to task": "stepping = [first]\n"
    "first.executors[0].arrivals.view(torch.int32)[32] += 1",
}


@pytest.mark.slow
@pytest.mark.traps
@pytest.mark.parametrize("awaited", LOSSES)
def test_a_lost_peer_ends_in_a_named_time_out(device, awaited):
    done = run_apart(LOST_PEER.format(device=device, loss=LOSSES[awaited]))
    assert f"of rank 0 waited for rank 1 {awaited}" in done.stdout, done.stderr


@pytest.mark.slow
def test_two_processes_exchange_through_peer_memory_however_late_one_is(device, tmp_path):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as processes:
        runs = [processes.submit(run_rank, Rank(i, 2), device, tmp_path / "store") for i in (0, 1)]
        (first, error), (second, _) = (run.result() for run in runs)
    assert first == second and error <= 1
