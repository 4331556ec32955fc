"""Rounds of speculation whose drafter is a transformers model of one layer, with no engine."""

from dataclasses import replace

import torch
from models import make_model
from torch import nn

from vllm_mpk.frontend import rounds
from vllm_mpk.frontend.trace import trace
from vllm_mpk.frontend.transformers import copy_to_trace
from vllm_mpk.ir.graph import Rank

MASK, STATE_SHARE, VOCABULARY = 17, 0.25, 600


def make_drafter(device, dtype=None, **overrides):
    """It embeds all of the target's tokens, and its head covers only some."""
    drafter = make_model("llama", device, dtype, num_hidden_layers=1, **overrides)
    drafter.lm_head.weight = nn.Parameter(drafter.lm_head.weight[:VOCABULARY], requires_grad=False)
    drafter.lm_head.out_features = VOCABULARY
    return drafter


def token_offsets(drafter):
    return torch.arange(drafter.lm_head.out_features, device=drafter.device) // 2


def trace_round(target, drafter, kind, drafts, rank=None):
    """The drafter's attention layer is named "9"."""
    both = nn.ModuleDict({"target": copy_to_trace(target), "drafter": copy_to_trace(drafter)})
    both.register_buffer("offsets", token_offsets(drafter))
    target, drafter = both.values()
    drafter.model.layers[0].self_attn.layer_idx = 9

    def run(model, embedded, positions):
        inputs = {"inputs_embeds": embedded[None], "position_ids": positions[None]}
        hidden = model.model(**inputs, use_cache=False).last_hidden_state[0]
        return model.lm_head(hidden), hidden

    def autoregressive(ids, positions, state):
        return run(drafter, drafter.model.embed_tokens(ids) + STATE_SHARE * state, positions)

    def parallel(ids, positions):
        return run(drafter, drafter.model.embed_tokens(ids), positions)[0]

    def forward(ids, positions):
        logits, hidden = run(target, target.model.embed_tokens(ids), positions)
        if kind == "ngram":
            rounds.ngram_round(logits, drafts, shortest=2, longest=4)
        elif kind == "parallel":
            rounds.parallel_round(logits, parallel, drafts, MASK, both.offsets)
        else:
            rounds.autoregressive_round(logits, hidden, autoregressive, drafts, both.offsets)
        return {"hidden": hidden, "logits": logits}

    graph = trace(both, forward, {}, rank or Rank())
    return seeing_later_queries(graph, ["9"]) if kind == "parallel" else graph


def seeing_later_queries(graph, layers):
    for node in graph.nodes:
        if node.attention and node.attention.layer in layers:
            vars(node)["spec"] = replace(node.spec, sees_later_queries=True)
    return graph
