"""vLLM's drafters: stock runs them on the CPU, and a traced round drafts as they do."""

from collections import Counter
from contextlib import nullcontext
from operator import attrgetter

import pytest
import torch
from drafters import METHODS, save_pair
from engines import ON_GPU, prompts
from fp8_engines import unrounded_activations
from harness.checkpoints import write_fp8
from harness.fp8_attention import fp8_attention_options
from round_comparison import DRAFTS, assert_drafts_as_stock, compare_rounds, generate, stock
from safetensors.torch import load_file

from vllm_mpk import UnsupportedError
from vllm_mpk.compiler.passes.fusion import fuse
from vllm_mpk.compiler.tuning import Tuning
from vllm_mpk.targets import SM90

MARKS = {"eagle": pytest.mark.slow}  # MTP takes the same path.


@pytest.fixture(scope="class", params=[pytest.param(x, marks=MARKS.get(x, ())) for x in METHODS])
def engine(request, tmp_path_factory):
    with stock(save_pair(request.param, tmp_path_factory.mktemp(request.param))) as engine:
        yield engine


def runner_of(engine):
    return engine.llm.collective_rpc(lambda worker: worker.model_runner)[0]


def round_of(engine):
    from vllm_mpk.engines.vllm.worker.drafters import trace_round

    runner = runner_of(engine)
    return trace_round(runner.model, runner.speculator, runner.vllm_config)


class TestEveryMethod:
    def test_stock_accepts_any_number_and_gives_the_targets_tokens(self, engine, monkeypatch):
        speculator, accepted = runner_of(engine).speculator, Counter()
        propose = speculator.propose

        def counting(batch, metadata, slots, hidden, auxiliary, num_sampled, *args, **kwargs):
            if batch.num_draft_tokens:
                accepted.update((num_sampled - 1).tolist())
            return propose(batch, metadata, slots, hidden, auxiliary, num_sampled, *args, **kwargs)

        monkeypatch.setattr(speculator, "propose", counting)
        requests = generate(engine, 32)
        assert sorted(accepted) == [*range(DRAFTS + 1)]
        for request, logits in zip(requests, engine.exact_logits(requests), strict=True):
            assert list(request.outputs[0].token_ids) == logits.argmax(-1).tolist()

    def test_auxiliary_states_cost_the_target_no_operator(self, engine, monkeypatch):
        from vllm_mpk.engines.vllm.worker.trace import trace_model

        runner = runner_of(engine)
        graph = trace_model(runner.model, runner.vllm_config)
        count = len(runner.model.model.aux_hidden_state_layers)
        monkeypatch.setattr(runner.model.model, "aux_hidden_state_layers", ())
        plain = trace_model(runner.model, runner.vllm_config)
        assert (len(graph.attentions), graph.max_queries) == (3, DRAFTS + 1)
        assert list(graph.named) == [f"aux_{index}" for index in range(count)]
        assert graph.weight_bytes == plain.weight_bytes
        assert len(graph.nodes) == len(plain.nodes)
        ours, theirs = ([x.body for x in fuse(each, Tuning(), SM90)] for each in (graph, plain))
        assert ours == theirs

    def test_a_round_gives_stocks_drafts_and_the_drafters_kv(self, engine):
        assert len({x.accepted for x in assert_drafts_as_stock(engine)}) > 2

    @pytest.mark.slow
    def test_drafts_depend_on_the_drafters_kv_and_positions(self, engine, monkeypatch):
        """Otherwise a round could get those wrong, and still draft as stock does."""
        speculator, made = runner_of(engine).speculator, []
        propose, context = speculator.propose, speculator.vllm_config.compilation_config
        layers = [context.static_forward_context[x] for x in speculator.draft_attn_layer_names]

        def drafts(spoil):
            def spoiling(batch, *args, **kwargs):
                spoil(batch)
                made.append(propose(batch, *args, **kwargs).tolist())
                return torch.full_like(speculator.draft_tokens[: batch.num_reqs], 7)

            monkeypatch.setattr(speculator, "propose", spoiling)
            made.clear()
            generate(engine, 6)
            return [*made]

        def make_holes(batch):
            for layer in layers:
                layer.kv_cache[:, :, : DRAFTS + 1] = 0  # A missed round would leave as many.

        right = drafts(lambda batch: None)
        assert drafts(make_holes) != right
        assert drafts(lambda batch: batch.positions.add_(batch.num_draft_tokens > 0)) != right
        assert drafts(lambda batch: None) == right


@pytest.mark.parametrize("engine", ["dflash"], indirect=True)
class TestDflash:
    @pytest.mark.parametrize(
        ("owner", "name", "value", "cause"),
        [
            ("speculative_config", "draft_sample_method", "probabilistic", "sampled"),
            ("", "dtype", torch.float16, "a dtype other than the target's"),
            ("", "sample_from_anchor", True, "sample_from_anchor"),
            ("", "context_kv_only", True, "prefill_context_kv_only"),
            ("model.model", "has_separate_mask_embedding", True, "a comparison of token ids"),
            ("model.model", "_rope_is_neox", False, "interleaved RoPE"),
        ],
    )
    def test_other_forms_are_declined(self, engine, monkeypatch, owner, name, value, cause):
        speculator = runner_of(engine).speculator
        owner = attrgetter(owner)(speculator) if owner else speculator
        monkeypatch.setattr(owner, name, value, raising=False)  # Older releases lack some.
        with pytest.raises(UnsupportedError, match=cause):
            round_of(engine)

    def test_another_kind_of_speculator_is_declined(self, engine, monkeypatch):
        from vllm.v1.worker.gpu.spec_decode.dflash2.speculator import DFlash2Speculator

        monkeypatch.setattr(runner_of(engine).speculator, "__class__", DFlash2Speculator)
        with pytest.raises(UnsupportedError, match="cannot draft as DFlash2Speculator does"):
            round_of(engine)

    def test_the_context_takes_one_projection_and_a_store_for_each_layer(self, engine):
        names = [type(x.body).__name__ for x in fuse(round_of(engine), Tuning(), SM90)]
        context = names[names.index("Concat") : names.index("Accept")]
        assert context == ["Concat", "Linear", "Linear", "Rotary", "StoreKv", "StoreKv"]


def test_ngram_drafts_as_stock(tmp_path):
    """The target counts round in circles of 40 tokens, so it repeats this prompt's runs."""
    lookup = {"prompt_lookup_min": 1, "prompt_lookup_max": 3}
    with stock(save_pair("ngram", tmp_path), speculation=lookup) as engine:
        same = assert_drafts_as_stock(engine, inputs=[[*range(40), *range(5)], *prompts(200)])
    assert {(0, 0), (DRAFTS, DRAFTS)} <= {x.accepted for x in same}


WINDOWED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "settings", "overrides"),
    [
        ("eagle3", {"norm_before_residual": True, "norm_output": True}, {"family": "llama"}),
        ("eagle", {}, {"tie_word_embeddings": True}),
        ("dflash", {**WINDOWED, "use_sliding_window": True}, {"attention_bias": True}),
    ],
)
def test_other_forms_draft_as_stock(method, settings, overrides, tmp_path):
    with stock(save_pair(method, tmp_path, settings, **overrides)) as engine:
        assert_drafts_as_stock(engine)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["eagle3", "dflash"])
def test_an_fp8_target_with_fp8_kv_drafts_as_stock(method, tmp_path):
    """Stock rounds queries too, and the last bit of a stored value may differ."""
    pair = save_pair(method, tmp_path, hidden_size=288)
    write_fp8(pair.target, path := tmp_path / "fp8", "compressed-channel")
    rounding = nullcontext() if ON_GPU else unrounded_activations()
    options = {"kv_cache_dtype": "fp8", **fp8_attention_options()}
    with rounding, stock(pair._replace(target=str(path)), **options) as engine:
        graph = round_of(engine)
        assert graph.kv_scales.keys() == {x.layer for x in graph.attentions}
        assert_drafts_as_stock(engine, kv_error=0.1, share=0.7)


@pytest.mark.slow
def test_a_reload_reaches_the_weights_that_vllm_derives(tmp_path):
    from vllm.model_executor.model_loader.reload.inplace import reload_weights_from_iterator

    with stock(pair := save_pair("dflash", tmp_path)) as engine:
        before, runner = compare_rounds(engine), runner_of(engine)
        weights = load_file(f"{pair.drafter}/model.safetensors")
        changed = ((name, 0.9 * x if x.dim() > 1 else x.flip(0)) for name, x in weights.items())
        reload_weights_from_iterator(runner.vllm_config, runner.speculator.model, changed, True)
        after = assert_drafts_as_stock(engine)
    assert [x.drafts for x in after] != [x.drafts for x in before]
