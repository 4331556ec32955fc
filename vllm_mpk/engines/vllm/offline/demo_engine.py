"""Streams one greedy answer from an engine in this process."""

from collections.abc import Iterator
from typing import Any

import vllm
from vllm.sampling_params import RequestOutputKind

from vllm_mpk.engines.vllm.settings import engine_args


class DemoEngine:
    def __init__(self, model: str) -> None:
        # One short request needs no captured graphs, kernel for prompts or large KV cache.
        self._llm = vllm.LLM(
            model,
            enforce_eager=True,
            max_num_seqs=1,
            max_model_len=-1,
            kv_cache_memory_bytes=1 << 30,
            gpu_memory_utilization=0.1,
            **engine_args(force=True, prefill=False),
        )

    def answer(self, prompt: str, max_tokens: int) -> Iterator[str]:
        """The prompt is a user's message if the model chats, and text to continue otherwise."""
        tokenizer, engine = self._llm.get_tokenizer(), self._llm.llm_engine
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": prompt}]
            tokens = tokenizer.apply_chat_template(
                chat, add_generation_prompt=True, return_dict=False
            )
        else:
            tokens = tokenizer.encode(prompt)
        sampling = vllm.SamplingParams(
            temperature=0, max_tokens=max_tokens, output_kind=RequestOutputKind.DELTA
        )
        engine.add_request("demo", {"prompt_token_ids": tokens}, sampling)
        while engine.has_unfinished_requests():
            for output in engine.step():
                yield output.outputs[0].text

    def status(self) -> dict[str, Any]:
        return self._llm.collective_rpc("mpk_status")[0]
