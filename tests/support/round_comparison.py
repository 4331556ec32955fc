"""Runs each of stock's rounds in the megakernel too, from an extension of vLLM's worker."""

from contextlib import contextmanager
from typing import NamedTuple

import torch
from cubins import decoder_on_demand
from engines import ON_GPU, prompts, running

from vllm_mpk.ops.sampling import Sampling

DRAFTS = 3


class Compared(NamedTuple):
    """One request's round. A pair has the megakernel's value, and then stock's."""

    accepted: tuple[int, int]
    drafts: tuple[list[int], list[int]]
    kv_error: float  # It is the worst position's in the drafter's KV, over the mean size.


class Extension:
    round_decoder = None

    def compare_rounds(self):
        """Stock's steps must be greedy. The kernel leaves no trace in them, and is traced once."""
        from vllm_mpk.engines.vllm.worker import memory, ranks
        from vllm_mpk.engines.vllm.worker.drafters import trace_round

        runner, self.compared = self.model_runner, []
        speculator, propose = runner.speculator, runner.speculator.propose
        if not self.round_decoder:
            graph = trace_round(runner.get_model(), speculator, self.vllm_config)
            self.round_decoder = decoder_on_demand(graph)
            ranks.connect(self.round_decoder)
        decoder, graph = self.round_decoder, self.round_decoder.graph
        caches = memory.layer_caches(runner, graph)
        history = {"history": runner.req_states.all_token_ids.gpu}
        decoder.bind(caches, memory.step_inputs(runner, graph), history)
        own = [caches[name] for name in sorted(getattr(speculator, "draft_attn_layer_names", ()))]
        # Stock leaves KV for the first draft onwards, but for the last only in a parallel pass.
        ahead = graph.drafts + (1 if speculator.num_query_per_req > 1 else -1)

        def drafter_kv(request, length):
            at = torch.arange(length + ahead, device=graph.device)
            for keys, values, table in own:
                blocks, offsets = table[request, at // keys.shape[2]].long(), at % keys.shape[2]
                yield from (x[blocks, :, offsets].flatten(1).float() for x in (keys, values))

        def comparing(
            batch, metadata, slots, hidden, auxiliary, sampled, rejected, *args, **kwargs
        ):
            arguments = (batch, metadata, slots, hidden, auxiliary, sampled, rejected, *args)
            is_last = kwargs.get("num_speculative_tokens") == 0  # Stock then makes no drafts.
            if is_last or batch.num_draft_tokens != batch.num_reqs * graph.drafts:
                return propose(*arguments, **kwargs)
            lengths = (batch.seq_lens[: batch.num_reqs] - rejected).tolist()
            written = [*(x for cache in caches.values() for x in cache[:2]), *history.values()]
            saved = [x.clone() for x in written]
            rows = batch.idx_mapping_np.tolist()
            greedy = [Sampling()] * batch.num_reqs
            ours = decoder.speculate(greedy, 1, max(lengths), history_rows=rows)
            our_kv = [[*drafter_kv(*each)] for each in enumerate(lengths)]
            for x, before in zip(written, saved, strict=True):
                x.copy_(before)

            drafts = propose(*arguments, **kwargs)
            for i, length in enumerate(lengths):
                pairs = zip(our_kv[i], drafter_kv(i, length), strict=True)
                errors = [(a - b).norm(dim=1).max() / b.norm(dim=1).mean() for a, b in pairs]
                accepted = int(ours.accepted[i, 0]), int(sampled[i]) - 1
                both = ours.drafts[i].tolist(), drafts[i].tolist()
                worst = torch.tensor([0.0, *errors]).max().item()
                self.compared.append(Compared(accepted, both, worst))
            return drafts

        speculator.propose, self.stock_propose = comparing, propose

    def stop_comparing(self):
        self.model_runner.speculator.propose = self.stock_propose
        return [tuple(each) for each in self.compared]


@contextmanager
def stock(pair, **options):
    """The tests trace the models themselves, so the engine's own steps stay on stock."""
    options = {"max_model_len": 256, "max_num_seqs": 4, "async_scheduling": False, **options}
    options["worker_extension_cls"] = "round_comparison.Extension"
    options["kv_cache_memory_bytes"] = 1 << 22  # Each comparison copies it.
    speculation = pair.config(DRAFTS, **options.pop("speculation", {}))
    with running(pair.target, speculative_config=speculation, **options) as it:
        it.enable(False)
        yield it


def generate(engine, tokens, inputs=None):
    from vllm import SamplingParams

    engine.llm.reset_prefix_cache()
    inputs = [{"prompt_token_ids": x} for x in inputs or prompts(5, 17, 30)]
    sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    return engine.llm.generate(inputs, sampling, use_tqdm=False)


def compare_rounds(engine, inputs=None):
    """Returns the first rank's rounds, once they have been found equal on all."""
    engine.llm.collective_rpc("compare_rounds")
    generate(engine, 14, inputs)
    first, *others = engine.llm.collective_rpc("stop_comparing")
    assert all([x[:2] for x in each] == [x[:2] for x in first] for each in others)
    return [Compared(*each) for each in first]


def assert_drafts_as_stock(engine, kv_error=1e-4, share=1.0, inputs=None):
    """`share` of the rounds must agree. In bf16 near ties may go either way."""
    if ON_GPU:
        kv_error, share = max(kv_error, 0.06), min(share, 0.7)
    rounds = compare_rounds(engine, inputs)
    same = [x for x in rounds if x.accepted[0] == x.accepted[1] and x.drafts[0] == x.drafts[1]]
    assert len(same) >= share * len(rounds) > 5, [x for x in rounds if x not in same]
    assert all(x.kv_error < kv_error for x in same), sorted(x.kv_error for x in same)
    return same
