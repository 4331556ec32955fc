"""Real SGLang servers, and their log-probabilities against transformers."""

import sys
from contextlib import contextmanager
from importlib.util import find_spec

import pytest
import torch
from engines import ON_GPU, counting, save
from models import error_ratio
from servers import PLAIN, path_with, run, serving, status

MARKS = [pytest.mark.slow, pytest.mark.skipif(not find_spec("sglang"), reason="needs SGLang")]
SGLANG = [sys.executable, "-m", "sglang.launch_server"]
SMALL = "--max-total-tokens 4096 --max-running-requests 40 --context-length 1024 --sleep-on-idle"
if ON_GPU:
    SMALL += " --dtype bfloat16 --mem-fraction-static 0.95 --disable-prefill-cuda-graph"
    ON_TRITON, INTERPRETED = "", {}
else:
    SMALL += " --dtype float32 --device cpu --attention-backend torch_native"
    # This back end is slow here, but it can do what the GPU's can.
    ON_TRITON = " --attention-backend triton --triton-attention-num-kv-splits 1"
    INTERPRETED = {"TRITON_INTERPRET": "1"}
ROUTED = "--executor mpk --no-mpk-wide"  # Few tests need the further kernels.
MPK = f"{ROUTED} --mpk-force"
ADMIN = {"Authorization": "Bearer admin"}


def _prepare(model, folder, flags, plugins):
    """`model` may be a checkpoint's path. Returns the command and its variables."""
    path = model if isinstance(model, str) else save(model, folder / "model")
    (info := folder / "other-1.dist-info").mkdir(exist_ok=True)
    (info / "METADATA").write_text("Name: other\nVersion: 1\n")
    entries = "".join(f"{name} = sglang_plugins:{name}\n" for name in plugins)
    (info / "entry_points.txt").write_text(f"[sglang.srt.plugins]\n{entries}")
    if not ON_GPU:
        # Without a GPU, SGLang imports this kernel from vLLM, and then never calls it.
        (package := folder / "vllm").mkdir(exist_ok=True)
        (package / "_custom_ops.py").write_text("rotary_embedding = None\n")
    variables = {
        "PYTHONPATH": path_with(folder),
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",  # Its token would be counted.
    }
    return [*SGLANG, "--model-path", path, *f"{SMALL} {flags}".split()], variables


@contextmanager
def serve(model, folder, flags=MPK, plugins=(), **more):
    command, variables = _prepare(model, folder, flags, plugins)
    with serving(command, **variables, **more) as client:
        client.headers["Authorization"] = "Bearer secret"
        yield client


def refusal(model, folder, flags):
    command, variables = _prepare(model, folder, flags, ())
    env = {**PLAIN, **variables}
    done = run([*command, "--host", "127.0.0.1"], env=env, start_new_session=True)
    assert done.returncode
    return done.stderr


def body_of(token_lists, tokens, sampling=None, **options):
    settings = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True, **(sampling or {})}
    return {"input_ids": token_lists, "sampling_params": settings, **options}


def generate(server, *args, **options):
    return server.post("/generate", json=body_of(*args, **options)).raise_for_status().json()


def flush(server):
    server.post("/flush_cache?timeout=30", headers=ADMIN).raise_for_status()


def assert_greedy(model, token_lists, replies):
    """Each token must be transformers' best, or tie with it."""
    for prompt, reply in zip(token_lists, replies, strict=True):
        tokens = torch.tensor(prompt + reply["output_ids"])
        logits = model(tokens[None, :-1]).logits[0, len(prompt) - 1 :]
        chosen = logits.gather(1, tokens[len(prompt) :, None])[:, 0]
        assert (logits.amax(-1) - chosen).max() <= (0.3 if ON_GPU else 1e-3)


def matching(server, model, token_lists, tokens=4, is_rounded=ON_GPU):
    """Requires every step's log-probabilities to match. Returns what the steps counted as."""

    def decode(token_lists, tokens):
        vocabulary = list(range(model.config.vocab_size))
        options = {"return_logprob": True, "token_ids_logprob": vocabulary}
        replies = generate(server, token_lists, tokens, **options)
        steps = [x for reply in replies for x in reply["meta_info"]["output_token_ids_logprobs"]]
        return replies, torch.tensor([[entry[0] for entry in step] for step in steps])

    with counting(status, server) as counts:
        replies, ours = decode(token_lists, tokens)
    prefixes = [
        prompt + reply["output_ids"][:end]
        for prompt, reply in zip(token_lists, replies, strict=True)
        for end in range(tokens)
    ]
    exact = torch.stack([model(torch.tensor([x])).logits[0, -1] for x in prefixes])
    stock = None
    if is_rounded:  # One token from a prompt is a prefill, so stock makes it, from its own KV.
        flush(server)
        stock = _centred(decode(prefixes, 1)[1])
    assert error_ratio(_centred(ours), _centred(exact), stock) <= 1
    return counts


def _centred(logits):
    return logits - logits.mean(-1, keepdim=True)
