"""The smallest round that joins activations, and stores KV without attending."""

import torch
from torch import nn

from vllm_mpk.frontend.rounds import parallel_round
from vllm_mpk.ir.specs import AttentionSpec
from vllm_mpk.ops.attention import attention
from vllm_mpk.ops.store_kv import store_kv

HEADS, DRAFTS = 3, 4


class Layer(nn.Module):
    """It is its own drafter. Its target's pass stores what it attends to for the drafter too."""

    def __init__(self, head_size, is_plain=False, width=72):
        super().__init__()
        self.head_size, self.is_plain = head_size, is_plain
        self.embedding = nn.Embedding(256, width)
        self.qkv = nn.Linear(width, 3 * HEADS * head_size)
        self.head = nn.Linear(HEADS * head_size + width, 256)
        self.gain = nn.Parameter(torch.rand(head_size) + 0.5)
        angles = torch.arange(64)[:, None] * torch.rand(head_size // 2)
        self.register_buffer("table", torch.cat([angles.cos(), angles.sin()], 1))

    def prepared(self, x, positions):
        if self.is_plain:
            return x
        x = self.gain * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))
        cos, sin = (
            y.repeat(1, 2)[:, None] for y in self.table.index_select(0, positions).chunk(2, 1)
        )
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    def attend(self, layer, ids, positions):
        q, k, v = self.qkv(x := self.embedding(ids)).unflatten(1, (-1, self.head_size)).chunk(3, 1)
        q, k = self.prepared(q, positions), self.prepared(k, positions)
        hidden = attention(q, k, v, AttentionSpec(name=layer, layer=layer, scale=0.1)).flatten(1)
        return self.head(torch.cat([hidden, x], 1)), hidden, k, v

    def forward(self, ids, positions):
        logits, hidden, key, value = self.attend("target", ids, positions)
        store_kv(key, value, "drafter")
        parallel_round(logits, lambda *inputs: self.attend("drafter", *inputs)[0], DRAFTS, 1)
        return {"hidden": hidden, "logits": logits}
