"""The gated delta net, gated attention and short convolutions, on both executors."""

import functools

import pytest
import torch
from models import SPLIT_FROM, error_ratio
from rig import SMALL_STEPS, Agreeing
from speculating import make_drafter, trace_round
from state_rig import HYBRIDS, StateRig, make_hybrid, prefilled, with_state_dtypes

import vllm_mpk
from vllm_mpk import UnsupportedError
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.frontend.transformers import trace_causal_lm
from vllm_mpk.ir.formats import FP8_BLOCKS
from vllm_mpk.ir.int4 import Int4
from vllm_mpk.measure.quantizing import quantize
from vllm_mpk.ops.sampling import Sampling
from vllm_mpk.runtime.packing import PackedWeights
from vllm_mpk.runtime.startup_check import CheckedState, run_check
from vllm_mpk.runtime.state import LayerState

DENSE = "qwen3_5_text"
PASTS = [9, 1, 30]
both_kinds = pytest.mark.parametrize("family", [DENSE, "lfm2"])


@functools.cache
def rig_for(family, device, max_queries=1):
    return StateRig(make_hybrid(family, device), max_queries)


def assert_same(ours, theirs, rig):
    """The kernel must give the same bits. In float32, PyTorch's sums depend on their shapes."""
    torch.testing.assert_close(ours, theirs, rtol=0, atol=5e-4 if rig.is_exact else 0)


@pytest.mark.parametrize(
    "family", [pytest.param(x, marks=pytest.mark.emulated if x != DENSE else ()) for x in HYBRIDS]
)
def test_each_family_matches_with_either_order_of_the_convolutions_state(device, family):
    rig = rig_for(family, device)
    assert rig.worst_error(PASTS) <= 1
    assert rig.worst_error(PASTS, by_channel=True) <= 1


def test_the_gate_of_split_attention_matches(device):
    assert rig_for(DENSE, device).worst_error([SPLIT_FROM + 20, 5], steps=1) <= 1


@both_kinds
@pytest.mark.parametrize("rows", [11, pytest.param(32, marks=pytest.mark.slow)])
def test_a_row_does_not_depend_on_its_batch(device, family, rows):
    rig, pasts = rig_for(family, device), [2 + row % 5 for row in range(rows)]
    logits, state = rig.start(pasts, 1).step(), rig.current(1)
    assert rig.error(logits) <= 1
    assert_same(rig.start(pasts[:2], 1).step(), logits[:2], rig)
    assert_same(rig.current(1), state, rig)


@both_kinds
def test_padding_and_the_null_block_touch_no_state(device, family):
    """The padding row still has its blocks in the table, as after an abort."""
    rig = rig_for(family, device).start([9, 1, 30, 4])
    for state in rig.states.values():
        state.indices[3] = 0
    before = rig.pages()
    logits = rig.step(idle=[1])
    assert rig.error(logits, rows=[0, 2]) <= 1 and logits.isfinite().all()
    changed = [x.nonzero().flatten().tolist() for x in (rig.pages() != before).any(-1)]
    assert changed == [sorted(x.indices[[0, 2], 0].tolist()) for x in rig.states.values()]


def decode_by_steps(rig, tokens):
    """Feeds each request its next token and then these, one a step. Returns its final state."""
    inputs = [
        [int(first), *own] for first, own in zip(rig.rows_of(rig.tokens), tokens, strict=True)
    ]
    states, best = {}, [[] for _ in inputs]
    for nth in range(max(map(len, inputs))):
        rig.stage([torch.tensor([x[min(nth, len(x) - 1)]]) for x in inputs])
        logits = rig.decoder.step(len(inputs), rig.longest).logits
        rig.accept()
        for request, own in enumerate(inputs):
            if nth < len(own):
                states[request] = rig.current(request)
                best[request].append(int(logits[request].argmax()))
    return torch.stack(list(states.values())), best


@pytest.mark.parametrize("family", [pytest.param(DENSE, marks=pytest.mark.emulated), "lfm2"])
def test_a_burst_advances_the_state_once_for_each_token_and_not_past_a_stop(device, family):
    rig = rig_for(family, device)

    def burst(samplings):
        rig.start(PASTS, 6).stage(rig.rows_of(rig.tokens))
        tokens, counts, *_ = rig.decoder.burst(samplings, rig.longest)
        return [x[:count].tolist() for x, count in zip(tokens, counts, strict=True)]

    free = burst([Sampling(5)] * 3)
    made = burst([Sampling(5), Sampling(2), Sampling(5, stops=(free[2][2],))])
    assert made == [free[0], free[1][:2], free[2][: free[2].index(free[2][2]) + 1]]
    states = torch.stack([rig.current(request) for request in range(3)])
    expected, best = decode_by_steps(rig.start(PASTS, 6), [x[:-1] for x in made])
    assert best == made
    assert_same(states, expected, rig)


@pytest.mark.parametrize(
    ("family", "queries"),
    [
        pytest.param(DENSE, 4, marks=pytest.mark.emulated),
        ("qwen3_next", 4),
        ("lfm2", 4),
        pytest.param("qwen3_next", 16, marks=pytest.mark.slow),
    ],
)
def test_a_step_of_drafts_starts_from_the_last_accepted_row(device, family, queries):
    """A request may bring fewer rows than its last step kept."""
    rig, single = rig_for(family, device, queries), rig_for(family, device)
    steps = [([queries, 4, 2], [queries, 2, 1]), ([1, 3, 4], [1, 3, 2]), ([2, 1, 4], [2, 1, 4])]
    room = queries + 8
    single.start(PASTS, room)
    alone = []
    for _ in range(queries + 4):
        alone.append(single.step())
        single.accept()
    rig.start(PASTS, room)
    for counts, accepted in steps:
        logits = rig.step(counts)
        assert rig.error(logits, counts) <= 1
        at = zip(rig.pasts, PASTS, counts, strict=True)
        same = [alone[now - past + j][i] for i, (now, past, n) in enumerate(at) for j in range(n)]
        assert_same(logits, torch.stack(same), rig)
        rig.accept(accepted)


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        pytest.param(DENSE, "ngram", marks=pytest.mark.emulated),
        (DENSE, "autoregressive"),
        ("lfm2", "ngram"),
    ],
)
def test_rounds_in_one_launch_leave_the_state_of_the_accepted_tokens(device, family, kind):
    """Synthetic acceptance takes some of any drafts. The second launch resumes the first."""
    single = rig_for(family, device)
    drafter = make_drafter(device, hidden_size=single.model.config.hidden_size)
    rig = StateRig(single.model, 4, trace_round(single.model, drafter, kind, 3))
    rig.start(PASTS, 24)
    history = torch.arange(3 * 64, dtype=torch.int, device=rig.device).view(3, -1)
    lasts, made, seen = rig.rows_of(rig.tokens), [[], [], []], set()
    for budgets in ([9, 1, 9], [5, 5, 2]):
        drafts = torch.tensor([5, 6, 7], device=rig.device)
        rig.stage([torch.cat([x, drafts]) for x in lasts], {"history": history})
        samplings = [Sampling(budget, seed=seed) for seed, budget in enumerate(budgets)]
        result = rig.decoder.speculate(samplings, 3, rig.longest, [0.7] * 3, range(3))
        tokens = [x[:count] for x, count in zip(result.tokens, result.counts, strict=True)]
        lasts, made = (
            [x[-1:] for x in tokens],
            [x + y.tolist() for x, y in zip(made, tokens, strict=True)],
        )
        rig.accept(result.counts.tolist())
        rig.accepted.copy_(torch.stack([x[x >= 0][-1] + 1 for x in result.accepted]))
        seen.update(result.accepted.flatten().tolist())
    assert {-1, 0, 3} < seen
    expected, _ = decode_by_steps(single.start(PASTS, 24), [x[:-1] for x in made])
    assert_same(torch.stack([rig.current(request) for request in range(3)]), expected, rig)


@pytest.mark.parametrize(
    ("dtype", "conv_dtype", "state_dtype"),
    [
        (torch.bfloat16, torch.float32, torch.float16),
        pytest.param(torch.float16, torch.float16, torch.float16, marks=pytest.mark.slow),
    ],
)
def test_other_dtypes_of_state_and_of_small_weights_match(device, dtype, conv_dtype, state_dtype):
    model = make_hybrid(DENSE, device, dtype)
    for name, weight in model.named_parameters():
        if name.endswith(("A_log", "dt_bias")):
            weight.data = weight.float()
    graph = with_state_dtypes(
        trace_causal_lm(model), conv_dtype=conv_dtype, state_dtype=state_dtype
    )
    assert StateRig(model, graph=graph).worst_error(PASTS) <= 1


def test_fp8_4_bit_and_packed_projections_match(device):
    def format_of(path):
        if path.split(".")[-2] in ("in_proj_qkv", "in_proj_z", "out_proj", "q_proj"):
            return Int4.of(128, has_zeros=True) if "layers.2" in path else FP8_BLOCKS
        return None

    graph = trace_causal_lm(model := quantize(make_hybrid(DENSE, device), format_of))
    if graph.dtype == torch.bfloat16:
        graph = PackedWeights().pack(graph)
    assert StateRig(model, graph=graph).worst_error(PASTS) <= 1


def test_counted_events_and_fewer_sms_than_heads_match(device):
    model = make_hybrid("qwen3_next", device, linear_num_key_heads=3)
    assert StateRig(model, sms=2, tuning=Tuning(polled=False)).worst_error(PASTS) <= 1


def test_two_ranks_each_advance_their_own_heads(device):
    """The ranks keep their copies of the state through a burst, whose last logits need it."""
    model = make_hybrid(DENSE, device)
    ranks = Agreeing(model, 2, 3 if model.device.type == "cpu" else None, **SMALL_STEPS)
    rig = StateRig(model, decoder=ranks)
    assert rig.error(rig.start(PASTS, 4).step()) <= 1
    rig.start(PASTS, 4).stage(rig.rows_of(rig.tokens))
    burst, _ = ranks.ranks.together(lambda x: x.burst([Sampling(4)] * 3, rig.longest))
    runs = zip(rig.tokens, PASTS, burst.tokens, strict=True)
    texts = [torch.cat([x[: past + 1], made[:-1]]) for x, past, made in runs]
    exact, stock = (
        torch.stack([prefilled(each, x)[0][-1] for x in texts]) for each in (rig.exact_model, model)
    )
    assert error_ratio(burst.last.logits, exact, None if rig.is_exact else stock) <= 1


@pytest.mark.gpu
def test_state_past_32_bit_offsets_matches():
    """The last block's state lies past 4 GiB."""
    rig = rig_for(DENSE, "cuda").start(PASTS)
    pages = torch.empty(4, 2**30 + 2**19, dtype=torch.uint8, device="cuda")
    conv, recurrent, *rest = rig.states["0"]
    views = (
        pages[:, start : start + x[0].nbytes].view(x.dtype).unflatten(1, x.shape[1:]).copy_(x)
        for start, x in ((0, conv), (2**30, recurrent))
    )
    rig.states["0"] = LayerState(*views, *rest)
    assert rig.error(rig.step()) <= 1


class TestStartUpCheck:
    """The decoder itself stands in for stock, whose results are then spoilt."""

    @staticmethod
    def checked(queries, spoil=None, restores=True):
        rig, counts = rig_for(DENSE, "cpu", queries).start(PASTS, queries), [queries] * 3
        views = [x for state in rig.states.values() for x in state[:2]]
        before = [x.nan_to_num_().clone() for x in views]
        stock = {"logits": rig.step(counts)}
        if spoil:
            spoil(rig.states["2"])

        def restore():
            for view, saved in zip(views, before, strict=True) if restores else ():
                view.copy_(saved)

        state = CheckedState(rig.states, restore)
        return run_check(rig.decoder, rig.caches, rig.inputs, stock, state=state)

    @pytest.mark.parametrize("queries", [1, 4])
    def test_every_run_starts_from_the_restored_state(self, queries):
        errors = self.checked(queries)
        assert errors.keys() == {"logits", "kv", "conv", "state"} and max(errors.values()) < 1e-3
        with pytest.raises(UnsupportedError, match="differs from stock"):
            self.checked(queries, restores=False)

    @pytest.mark.parametrize(
        ("name", "spoil"),
        [
            ("conv", lambda x: x.conv.copy_(x.conv.flip(2))),
            ("state", lambda x: x.recurrent.copy_(x.recurrent.mT.clone())),
            ("state", lambda x: x.recurrent.index_fill_(0, x.indices[:, 3].long(), 1)),
        ],
    )
    def test_state_that_stock_leaves_otherwise_is_refused(self, name, spoil):
        with pytest.raises(UnsupportedError, match=rf"{name} by \S+ \(\d\d+\.\d% at worst"):
            self.checked(4, spoil)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: None, "the state of 2 is not bound"),
        (lambda x: x._replace(conv=x.conv.mT), "entry of `conv`"),
        (lambda x: x._replace(conv=x.conv[..., :-1]), "entry of `conv`"),
        (lambda x: x._replace(recurrent=x.recurrent.half()), "entry of `recurrent`"),
        (lambda x: x._replace(recurrent=x.recurrent.mT), "not contiguous within a block"),
        (lambda x: x._replace(indices=x.indices[:, :3]), "entry of `indices`"),
        (lambda x: x._replace(accepted=None), "entry of `accepted`"),
    ],
)
def test_state_that_does_not_fit_is_refused(change, cause):
    rig = rig_for(DENSE, "cpu", 4).start(PASTS, 4)
    rig.states["2"] = change(rig.states["2"])
    with pytest.raises(UnsupportedError, match=cause):
        rig.step()


@pytest.mark.parametrize(
    ("overrides", "queries", "cause"),
    [
        ({"linear_key_head_dim": 48}, 1, "heads of sizes 48 and 128"),
        ({"linear_conv_kernel_dim": 9}, 1, "a width of 2 to 8"),
        ({"hidden_act": "gelu"}, 1, "the activation gelu"),
        ({"mamba_ssm_dtype": "bfloat16"}, 1, "has dtype torch.bfloat16"),
        ({"head_dim": 64}, 17, "too many for recurrent state"),
    ],
)
def test_other_forms_are_declined_by_name(overrides, queries, cause):
    with pytest.raises(UnsupportedError, match=cause):
        StateRig(make_hybrid(DENSE, "cpu", **overrides), queries)


def test_a_drafter_with_state_is_declined():
    target, drafter = (make_hybrid(DENSE, "cpu") for _ in range(2))
    drafter.model.layers[0].self_attn = torch.nn.Identity()  # `trace_round` numbers this layer.
    with pytest.raises(UnsupportedError, match="recurrent state in a drafter"):
        trace_round(target, drafter, "autoregressive", 1)


def test_generate_declines_state_by_name():
    with pytest.raises(UnsupportedError, match="keeps recurrent state"):
        vllm_mpk.compile(make_hybrid("lfm2", "cpu"))
