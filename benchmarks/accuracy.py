"""Measure how far stock vLLM and the megakernel, both in bf16, are from transformers in float32.

The float32 model samples the texts. One engine then decodes them twice, with the switch off and on.
A logits processor scores each step's logits on the device, and forces the text's next token.

With --form the engine gets the weights in FP8 or 4 bits, and the float32 model gets them
dequantised. Each form is a run of its own, and several can run side by side. Matrices whose sizes
do not suit a form stay in 16 bits. Machete takes few of SmolLM2's, and it has no experts, so the
models "seeded-dense" and "seeded-mixture" have sizes that suit all, and weights with outliers.
"""

import argparse
import math
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from harness import checkpoint_files, four_bit, seeded_models
from harness.checkpoints import FORMS, calibrate_kv, write_fp8, write_truth
from harness.fp8_attention import fp8_attention_options
from harness.stock_kernels import four_bit_options
from harness.tables import show
from huggingface_hub import snapshot_download
from results import Row, counters_of, record
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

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
UNCOMPILED = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
CALIBRATION_TOKENS = 128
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


def kv_scales_for(source: str, form: str, texts: Texts) -> list[tuple[Any, Any]]:
    """Only compressed-tensors can store a scale for each KV head."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).requires_grad_(False)
    tokens = [*texts.prompts[0], *texts.continuations[0].tolist()][:CALIBRATION_TOKENS]
    scales = calibrate_kv(model, torch.tensor([tokens]))
    if FORMS[form].method == "compressed-tensors":
        return scales
    return [(keys.max(), values.max()) for keys, values in scales]


def prepare(args: argparse.Namespace, folder: str) -> tuple[Texts, dict[str, Any]]:
    """Returns the texts, and the engine's model with the options that it needs."""
    source = args.model
    if source in seeded_models.NAMES:
        source = seeded_models.write(source, Path(folder, "source"))
        prompts = seeded_models.prompts(args.sequences)
    else:
        prompts = tokenized_prompts(source, args.sequences)
    if not args.form:
        return sample_texts(source, prompts, args.steps), {"model": source}
    if not Path(source).is_dir():
        source = snapshot_download(source, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    with tempfile.TemporaryDirectory() as truth:
        (write_truth if args.form in FORMS else four_bit.write_truth)(source, truth, args.form)
        texts = sample_texts(truth, prompts, args.steps)
    if args.form not in FORMS:
        four_bit.write_checkpoint(source, folder, args.form)
        return texts, {"model": folder, **four_bit_options(args.form)}
    kv_scales = kv_scales_for(source, args.form, texts) if args.fp8_kv else ()
    options = {"model": folder, **write_fp8(source, folder, args.form, kv_scales)}
    if args.fp8_kv:
        options |= {"kv_cache_dtype": "fp8", **fp8_attention_options()}
    return texts, options


def kv_cache_bytes(path: str, batch: int, length: int) -> int:
    """A cache that just holds a batch leaves the card to other runs. Blocks round a text up."""
    config = AutoConfig.from_pretrained(path)
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    position = 2 * config.num_hidden_layers * config.num_key_value_heads * head * 2
    return position * (batch + 1) * (length + 128)


def fp8_share(worker: Any) -> float:
    """Returns the share of the engine's weights that are in FP8."""
    weights = [*worker.model_runner.get_model().parameters()]
    in_fp8 = sum(x.numel() for x in weights if x.dtype == torch.float8_e4m3fn)
    return in_fp8 / sum(x.numel() for x in weights)


def four_bit_share(folder: str) -> float:
    """Returns the share of a checkpoint's weights that are in 4 bits."""
    tensors = checkpoint_files.read(folder)
    packed = (x for name, x in tensors.items() if name.endswith(("weight", "weight_packed")))
    sizes = [(x.numel(), 0) if x.is_floating_point() else (0, 2 * x.nbytes) for x in packed]
    plain, in_4_bits = map(sum, zip(*sizes, strict=True))
    return in_4_bits / (plain + in_4_bits)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    forms = [*FORMS, *four_bit.FORMS]
    parser.add_argument("--form", choices=forms, help="quantise the weights to this form")
    parser.add_argument("--mpk-pack-weights", action="store_true", help="as in vllm serve")
    parser.add_argument("--fp8-kv", action="store_true", help="and the KV cache, with scales")
    parser.add_argument("--no-compile", action="store_true", help="skip stock's torch.compile")
    parser.add_argument("--sequences", type=int, default=48, help="default: %(default)s")
    # With the prompt, the default passes the context at which attention is split over SMs.
    parser.add_argument("--steps", type=int, default=448, help="of each; default: %(default)s")
    parser.add_argument("--batch", type=int, default=16, help="default: %(default)s")
    args = parser.parse_args()
    if args.sequences < 2 or args.steps < 1 or args.batch < 1:
        parser.error("it takes at least two sequences, one step and a batch of one")
    if args.fp8_kv and (args.form not in FORMS or FORMS[args.form].method == "online"):
        parser.error("--fp8-kv needs a --form of FP8 that has a checkpoint to hold the scales")
    return args


def main() -> None:
    args = parse_arguments()
    use_quiet_loopback()
    use_cpu_if_no_gpu()
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # The logits must stay in this process.
    os.environ["VLLM_USE_DEEP_GEMM_E8M0"] = "0"  # It would give blocks other weights than ours.
    import vllm

    started = time.monotonic()

    def progress(what: str) -> None:
        print(f"{time.monotonic() - started:4.0f} s: {what}", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        texts, options = prepare(args, folder)
        details: Row = {"compiled": not args.no_compile}
        if args.form in four_bit.FORMS:
            details["four_bit_share"] = four_bit_share(folder)
        torch.cuda.empty_cache()
        progress("sampled the texts")
        if args.no_compile:
            options["compilation_config"] = UNCOMPILED
        teacher, length = Teacher(texts), max(map(len, texts.prompts)) + 1 + args.steps
        llm = vllm.LLM(
            dtype="bfloat16",
            skip_tokenizer_init=True,
            max_model_len=length,
            max_num_seqs=args.batch,
            kv_cache_memory_bytes=kv_cache_bytes(options["model"], args.batch, length),
            gpu_memory_utilization=0.01,  # It would only check that this much is free.
            enable_prefix_caching=False,
            logits_processors=[teacher.logits_processor()],
            **options,
            # Both arms decode from the same prefill, which is stock's.
            **vllm_mpk.engine_args(force=True, prefill=False, pack_weights=args.mpk_pack_weights),
        )
    program = llm.collective_rpc("mpk_status")[0]["program"]
    checks = program["self_check"] | program.get("fp8_check", {})
    progress(f"started the engine, whose check found {checks}")
    stock, megakernel = (teacher.decode(llm, args.batch, switch) for switch in (False, True))
    row = {"batch": args.batch, **compare(stock, megakernel)}
    progress(f"decoded them twice: {row}")
    counters = counters_of(llm.collective_rpc("mpk_status")[0])
    variant = (args.form or "") + args.fp8_kv * " with FP8 KV"
    variant = ", ".join(filter(None, [variant, "packed" * args.mpk_pack_weights]))
    details["startup_check"] = checks
    if args.form in FORMS:
        details["fp8_share"] = llm.collective_rpc(fp8_share)[0]
    show(record("accuracy", args.model, [row], counters, variant, **details))
    llm.llm_engine.engine_core.shutdown()
    if is_further_off(row):
        sys.exit("The megakernel is further from float32 than stock is.")


if __name__ == "__main__":
    main()
