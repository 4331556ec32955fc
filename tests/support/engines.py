"""Real vLLM engines over small checkpoints, and their logits against transformers."""

from contextlib import contextmanager

import heap
import torch
from models import attention_for, error_ratio, unpatched
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, PreTrainedTokenizerFast

import vllm_mpk
from vllm_mpk.targets import target_of

ON_GPU = torch.cuda.is_available()
LARGEST_STEP = 128 if target_of(None).has_wgmma else 32  # Hopper may be running as another card.
SMALL_ENGINE = {
    "max_model_len": 2048,
    "max_num_seqs": 40,
    "kv_cache_memory_bytes": 1 << 26,
    "logprobs_mode": "raw_logits",
    "max_logprobs": -1,
}
# An engine builds kernels only for the rows and contexts that it allows. These give it a third.
FEW = {"max_num_seqs": 8}
if ON_GPU:  # This has CUDA graphs as in service, but skips torch.compile's minute.
    SMALL_ENGINE["gpu_memory_utilization"] = 0.02
    SMALL_ENGINE["compilation_config"] = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}


def save(model, folder):
    """Saves a checkpoint whose tokenizer has the words w0, w1, and so on, and a quote for JSON."""
    model.save_pretrained(folder)
    words = {f"w{token}": token for token in range(model.config.vocab_size)}
    words['"'] = words.pop("w40")
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    eos = model.config.eos_token_id and f"w{model.config.eos_token_id}"
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=eos).save_pretrained(folder)
    return str(folder)


def prompts(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(1000, (length,), generator=generator).tolist() for length in lengths]


def as_inputs(token_lists):
    """A prompt with images is in vLLM's form already."""
    return [x if isinstance(x, dict) else {"prompt_token_ids": x} for x in token_lists]


@contextmanager
def running(path, mpk=None, has_defaults=False, **options):
    """Unless it `has_defaults`, the engine builds only what most tests need, and times nothing."""
    import vllm

    inspect_models_in_this_process()
    settings = {**SMALL_ENGINE, "dtype": "bfloat16" if ON_GPU else "float32", **options}
    settings = {name: value for name, value in settings.items() if value is not None}
    # Penalties double a GPU's builds. Without prefill, a prompt's step is stock's own reference.
    extras = dict.fromkeys(("prefill", "wide", "lora"), False)
    lean = {} if has_defaults else {"force": True, "penalties": not ON_GPU, **extras}
    mpk = lean | (mpk or {})
    start = vllm.LLM  # This imports it before the heap is frozen.
    with heap.collected():
        try:
            engine = Engine(start(path, **settings, **vllm_mpk.engine_args(**mpk)), path)
        except Exception:  # The next engine would find this one's groups of ranks.
            vllm.distributed.destroy_model_parallel()
            vllm.distributed.destroy_distributed_environment()
            raise
        try:
            yield engine
        finally:
            vars(engine).pop("llm").llm_engine.engine_core.shutdown()
            # vLLM 0.26 would give the next engine this one's pool, which is freed.
            type(vllm.platforms.current_platform)._global_graph_pool = None


def inspect_models_in_this_process():
    """vLLM would start a process for each new architecture, which takes ten seconds to import."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()


@contextmanager
def counting(status, *args):
    """Yields a dict that ends up with what the block added to tokens and each fallback."""

    def counts():
        now = status(*args)
        return {"tokens": now["tokens"], **now["fallbacks"]}

    before, added = counts(), {}
    yield added
    added.update({k: n - before.get(k, 0) for k, n in counts().items() if n > before.get(k, 0)})


class Engine:
    def __init__(self, llm, path):
        self.llm, self.path = llm, path

    def status(self):
        return self.llm.collective_rpc("mpk_status")[0]

    def enable(self, enabled):
        return self.llm.collective_rpc("mpk_enable", args=(enabled,))[0]

    def counting(self):
        return counting(self.status)

    def generate(self, token_lists, tokens, **options):
        from vllm import SamplingParams

        sampling = SamplingParams(
            temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=-1, detokenize=False
        )
        return self.llm.generate(as_inputs(token_lists), sampling, use_tqdm=False, **options)

    def exact_logits(self, requests):
        """Yields each request's logits from transformers in float32, fed the engine's tokens."""
        config = AutoConfig.from_pretrained(self.path)
        model = unpatched(MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]).from_pretrained(
            self.path, dtype=torch.float32, **attention_for(config)
        )
        for request in requests:
            tokens = torch.tensor([[*request.prompt_token_ids, *request.outputs[0].token_ids]])
            with torch.no_grad():
                logits = model(tokens).logits[0]
            yield logits[len(request.prompt_token_ids) - 1 : -1]

    def error(self, requests):
        """The result is at most 1 if every step's logits match."""
        ours, exact = [*map(logits_of, requests)], [*self.exact_logits(requests)]
        prefixes = [
            [*request.prompt_token_ids, *request.outputs[0].token_ids[:end]]
            for request in requests
            for end in range(len(request.outputs[0].token_ids))
        ]
        stock = None
        if self.llm.model_config.dtype != torch.float32:
            # One token from a prompt is a prefill, so stock makes it, from its own KV.
            self.llm.reset_prefix_cache()
            stock = torch.cat([logits_of(request) for request in self.generate(prefixes, 1)])
        return error_ratio(torch.cat(ours), torch.cat(exact), stock)


def logits_of(request):
    steps = request.outputs[0].logprobs
    return torch.tensor([[step[token].logprob for token in range(len(step))] for step in steps])


def reload(engine, path):
    engine.llm.collective_rpc("reload_weights", kwargs={"weights_path": path})


def assert_wakes_whole(engine, assert_matches, truth, other_path, other_truth):
    """Level 1 of sleep brings the weights back. After level 2, another checkpoint is loaded."""
    engine.llm.sleep(1)
    engine.llm.wake_up()
    assert_matches(engine, truth)
    engine.llm.sleep(2)
    engine.llm.wake_up()
    reload(engine, other_path)
    assert_matches(engine, other_truth)
