"""Measure how far stock vLLM and the megakernel, both in bf16, are from transformers in float32.

The float32 model samples the texts. One engine then decodes them twice, with the switch off and on.
A logits processor scores each step's logits on the device, and forces the text's next token.
"""

import argparse
import math
import os
import statistics
import sys
import time
from typing import Any, NamedTuple

import numpy as np
import torch
from harness.tables import show
from results import Row, counters_of, record
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

import vllm_mpk
from vllm_mpk.engines.vllm.environment import use_cpu_if_no_gpu, use_quiet_loopback

PROMPTS = (
    "Tell a long story about a lighthouse keeper who finds a map.",
    "Explain how vaccines train the immune system, step by step.",
    "Write a Python class for a least-recently-used cache, with tests.",
    "A train covers 210 km in 3 hours, then 90 km in 2. Work out its mean speed, and show how.",
    "Give a recipe for lentil soup, with quantities.",
    "Compare the causes of the French and the American revolutions.",
    "Écris une lettre à un ami pour décrire ta ville.",
    "List ten planets and moons as JSON, with a few facts about each.",
)
KV_CACHE_BYTES = 2 << 30
STANDARD_ERRORS = 2  # The megakernel counts as further off if it is so by more than this many.


class Texts(NamedTuple):
    """A continuation's first token comes from the prefill. Each later one is a decode step's."""

    prompts: list[list[int]]
    continuations: torch.Tensor  # [sequences, 1 + steps]
    logits: torch.Tensor  # [sequences, 1 + steps, vocabulary], from the float32 model


class Scores(NamedTuple):
    """Both have the shape [sequences, steps]."""

    divergence: torch.Tensor  # It is KL(float32 || engine), in nats.
    is_top1_wrong: torch.Tensor


@torch.no_grad()
def sample_texts(path: str, prompts: list[list[int]], steps: int) -> Texts:
    torch.set_float32_matmul_precision("highest")  # TF32 has only three more bits than bf16.
    device = "cuda" if torch.cuda.is_available() else "cpu"
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    model = AutoModelForCausalLM.from_pretrained(path, **options).to(device)
    rows = [torch.tensor(prompt, device=device) for prompt in prompts]
    padded = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
    torch.manual_seed(0)
    continuations = model.generate(
        padded.clamp(min=0),
        attention_mask=(padded >= 0).long(),
        max_new_tokens=1 + steps,
        do_sample=True,
        temperature=1.0,
        top_k=0,
        top_p=1.0,
        eos_token_id=None,
    )[:, padded.shape[1] :]

    # The reference is one plain forward pass over each text, with neither padding nor a cache.
    logits = torch.empty(len(rows), 1 + steps, model.config.vocab_size, device=device)
    for index, prompt in enumerate(rows):
        tokens = torch.cat([prompt, continuations[index, :-1]])
        logits[index] = model(tokens[None], use_cache=False).logits[0, len(prompt) - 1 :]
    return Texts(prompts, continuations, logits)


class Teacher:
    """It feeds the texts to an engine, and scores the logits that the engine gives for them."""

    def __init__(self, texts: Texts) -> None:
        self._texts = texts
        self._prompt_lengths = texts.continuations.new_tensor([*map(len, texts.prompts)])
        self._divergence = torch.empty_like(texts.continuations, dtype=torch.float64)
        self._is_top1_wrong = torch.empty_like(texts.continuations, dtype=torch.bool)

    def score_and_force(
        self, logits: torch.Tensor, sequences: torch.Tensor, positions: torch.Tensor
    ) -> torch.Tensor:
        """Each row of logits follows the token at that position of that sequence."""
        at = sequences, positions + 1 - self._prompt_lengths[sequences]
        exact, given = (x.double().log_softmax(-1) for x in (self._texts.logits[at], logits))
        self._divergence[at] = (exact.exp() * (exact - given)).sum(-1)
        self._is_top1_wrong[at] = exact.argmax(-1) != given.argmax(-1)
        return logits.fill_(-math.inf).scatter_(1, self._texts.continuations[at][:, None], 0.0)

    def scores(self) -> Scores:
        """The prefill runs on stock in both arms, so its token is left out."""
        return Scores(self._divergence[:, 1:].clone(), self._is_top1_wrong[:, 1:].clone())

    def logits_processor(self) -> type:
        """vLLM takes a class and makes the instance itself, so the class closes over `self`."""
        from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

        teacher = self

        class TeacherForcing(LogitsProcessor):
            def __init__(self, vllm_config: Any, requests: Any) -> None:
                self._sequence_in_slot = np.full(requests.max_num_reqs, -1)

            def add_request(self, slot: int, settings: Any) -> bool:
                self._sequence_in_slot[slot] = (settings.extra_args or {}).get("sequence", -1)
                return bool(self._sequence_in_slot[slot] >= 0)

            def apply(self, logits: torch.Tensor, step: Any) -> torch.Tensor:
                sequences = self._sequence_in_slot[step.idx_mapping_np]
                if sequences.min() < 0:  # These are the engine's own warm-up requests.
                    return logits
                on_device = torch.from_numpy(sequences).to(logits.device)
                return teacher.score_and_force(logits, on_device, step.pos)

        return TeacherForcing

    def decode(self, llm: Any, batch: int, on_megakernel: bool) -> Scores:
        """The engine must have `logits_processor()`, and no prefix cache to share KV through."""
        from vllm import SamplingParams

        prompts, continuations, _ = self._texts
        options = {"temperature": 0, "max_tokens": continuations.shape[1], "ignore_eos": True}
        self._divergence.fill_(math.nan)
        before = llm.collective_rpc("mpk_enable", args=(on_megakernel,))[0]["tokens"]
        for first in range(0, len(prompts), batch):
            sequences = range(len(prompts))[first : first + batch]
            requests = llm.generate(
                [{"prompt_token_ids": prompts[index]} for index in sequences],
                [SamplingParams(extra_args={"sequence": x}, **options) for x in sequences],
                use_tqdm=False,
            )
            fed = [list(request.outputs[0].token_ids) for request in requests]
            if fed != continuations[first : first + batch].tolist():
                raise RuntimeError("the engine was not fed the texts")

        scores = self.scores()
        if not scores.divergence.isfinite().all():
            raise RuntimeError("a step was not scored, or its logits were not finite")
        status = llm.collective_rpc("mpk_status")[0]
        made, due = status["tokens"] - before, scores.divergence.numel() * on_megakernel
        if made != due:
            raise RuntimeError(f"the megakernel made {made} tokens instead of {due}: {status}")
        return scores


def compare(stock: Scores, megakernel: Scores) -> Row:
    """Tokens of one text are not independent, so the standard error is over sequences."""
    differences = (megakernel.divergence - stock.divergence).mean(1).tolist()
    return {
        "sequences": len(differences),
        "tokens": stock.divergence.numel(),
        "stock_kl": stock.divergence.mean().item(),
        "megakernel_kl": megakernel.divergence.mean().item(),
        "standard_error": statistics.stdev(differences) / math.sqrt(len(differences)),
        "stock_top1_wrong": int(stock.is_top1_wrong.sum()),
        "megakernel_top1_wrong": int(megakernel.is_top1_wrong.sum()),
        "both_top1_wrong": int((stock.is_top1_wrong & megakernel.is_top1_wrong).sum()),
    }


def is_further_off(row: Row) -> bool:
    return row["megakernel_kl"] - row["stock_kl"] > STANDARD_ERRORS * row["standard_error"]


def tokenized_prompts(path: str, count: int) -> list[list[int]]:
    tokenizer, prompts = AutoTokenizer.from_pretrained(path), []
    for text in PROMPTS:
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": text}]
            text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        prompts.append(tokenizer.encode(text, add_special_tokens=not tokenizer.chat_template))
    return [prompts[index % len(prompts)] for index in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--sequences", type=int, default=48, help="default: %(default)s")
    # With the prompt, the default passes the context at which attention is split over SMs.
    parser.add_argument("--steps", type=int, default=448, help="of each; default: %(default)s")
    parser.add_argument("--batch", type=int, default=16, help="default: %(default)s")
    args = parser.parse_args()
    if args.sequences < 2 or args.steps < 1 or args.batch < 1:
        parser.error("it takes at least two sequences, one step and a batch of one")
    use_quiet_loopback()
    use_cpu_if_no_gpu()
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # The logits must stay in this process.
    import vllm

    started = time.monotonic()

    def progress(what: str) -> None:
        print(f"{time.monotonic() - started:4.0f} s: {what}", flush=True)

    prompts = tokenized_prompts(args.model, args.sequences)
    teacher = Teacher(sample_texts(args.model, prompts, args.steps))
    progress("sampled the texts")
    llm = vllm.LLM(
        args.model,
        dtype="bfloat16",
        skip_tokenizer_init=True,
        max_model_len=max(map(len, prompts)) + 1 + args.steps,
        max_num_seqs=args.batch,
        kv_cache_memory_bytes=KV_CACHE_BYTES,
        gpu_memory_utilization=0.01,  # It would only check that this much is free.
        enable_prefix_caching=False,
        logits_processors=[teacher.logits_processor()],
        **vllm_mpk.engine_args(force=True),
    )
    progress("started the engine")
    stock, megakernel = (teacher.decode(llm, args.batch, switch) for switch in (False, True))
    row = {"batch": args.batch, **compare(stock, megakernel)}
    progress(f"decoded them twice: {row}")
    counters = counters_of(llm.collective_rpc("mpk_status")[0])
    show(record("accuracy", args.model, [row], counters))
    llm.llm_engine.engine_core.shutdown()
    if is_further_off(row):
        sys.exit("The megakernel is further from float32 than stock is.")


if __name__ == "__main__":
    main()
