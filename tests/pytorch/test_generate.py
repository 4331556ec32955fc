"""A compiled model's `generate`, against transformers' own. It needs no engine."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import transformers
from generation import EXAMPLES, SMOLLM2, padded, regret
from models import MIXTURES, OTHERS, make_model, make_other
from tokenizers import Tokenizer, decoders
from tokenizers.models import WordLevel
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import vllm_mpk
from vllm_mpk import UnsupportedError
from vllm_mpk.engines.pytorch import runner
from vllm_mpk.engines.pytorch.cache import BLOCK_SIZE


class Recorder:
    def __init__(self):
        self.calls = []

    def put(self, tokens):
        self.calls.append(tokens.tolist())

    def end(self):
        self.calls.append("end")


@pytest.fixture(scope="module")
def model():
    return make_model("qwen3")


@pytest.fixture(scope="module")
def decoder(model):
    return vllm_mpk.compile(model)


@pytest.fixture(scope="class")
def real():
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2, padding_side="left")
    return model, tokenizer, vllm_mpk.compile(model)


@pytest.mark.slow
class TestRealWeights:
    def test_a_padded_batch_gives_transformers_greedy_tokens(self, real):
        model, tokenizer, decoder = real
        questions = ["What is the capital of France?", "Hi", "Explain, at length, why ice floats."]
        chats = [[{"role": "user", "content": question}] for question in questions]
        inputs = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        ids = decoder.generate(**inputs, max_new_tokens=24)
        assert torch.equal(ids, model.generate(**inputs, max_new_tokens=24))
        assert "Paris" in tokenizer.decode(ids[0]) and not inputs["attention_mask"].all()
        assert ids[0, -1] == tokenizer.pad_token_id != ids[2, -1]
        assert decoder.explain().tasks_run

    def test_one_prompt_streams_its_text_up_to_a_stop_string(self, real):
        model, tokenizer, decoder = real
        ids = tokenizer("The capital of France is", return_tensors="pt").input_ids
        options = {"max_new_tokens": 16, "stop_strings": ["largest"], "tokenizer": tokenizer}
        streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=300)
        with ThreadPoolExecutor(1) as thread:
            ours = thread.submit(decoder.generate, ids, streamer=streamer, **options)
            assert "".join(streamer) == " Paris. Paris is the largest"
        assert torch.equal(ours.result(), model.generate(ids, **options))

    def test_the_first_examples_in_the_docs_run(self, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        exec(EXAMPLES[0] + EXAMPLES[1], names := {})
        assert "Paris" in AutoTokenizer.from_pretrained(SMOLLM2).decode(names["ids"][0])
        assert (tmp_path / "layer.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", [*OTHERS, *MIXTURES])
def test_each_family_gives_transformers_tokens(name):
    model, inputs = make_other(name), padded(40, 3)
    options = {**inputs, "max_new_tokens": 5, "eos_token_id": None}
    assert torch.equal(vllm_mpk.compile(model).generate(**options), model.generate(**options))


def test_calls_of_any_shape_choose_the_best_tokens(device):
    """The cache grows, is reused with stale entries, and gets long enough to split attention."""
    model, exact = make_model(device=device), make_model(device=device, dtype=torch.float32)
    decoder = vllm_mpk.compile(model)
    for lengths in [(1,), (5, 1, 30), (380,), (4, 9), (2,) * 32]:
        inputs = padded(*lengths, device=device)
        ids = decoder.generate(**inputs, max_new_tokens=18)
        assert ids.shape == (len(lengths), max(lengths) + 18) and ids.device == model.device
        worst = regret(lambda x: exact(x).logits, ids, inputs["attention_mask"])
        assert worst <= (0.15 if device == "cuda" else 0)


def storages(decoder):
    return [x.keys.untyped_storage() for x in decoder._runner.cache.layers.values()]


def test_a_huge_limit_costs_no_memory(model):
    decoder, inputs = vllm_mpk.compile(model), padded(5)
    eos = model.generate(**inputs, max_new_tokens=3)[0, -1].item()
    options = {**inputs, "max_new_tokens": 2**44, "eos_token_id": eos}
    assert torch.equal(decoder.generate(**options), model.generate(**options))
    assert sum(x.nbytes() for x in storages(decoder)) < 2 * 2**20


def test_the_cache_grows_under_a_running_call_and_frees_the_old_one(device, monkeypatch):
    monkeypatch.setattr(runner, "_SPARE_BLOCKS", 0)
    model, exact = make_model(device=device), make_model(device=device, dtype=torch.float32)
    decoder, inputs, seen = vllm_mpk.compile(model), padded(BLOCK_SIZE - 17, 9, device=device), []

    def look(ids, scores):
        seen.append([StorageWeakRef(x) for x in storages(decoder)])
        return False

    options = {**inputs, "max_new_tokens": 22, "eos_token_id": None}
    ids = decoder.generate(**options, stopping_criteria=[look])
    assert seen[0] and all(storage.expired() for storage in seen[0])
    worst = regret(lambda x: exact(x).logits, ids, inputs["attention_mask"])
    assert worst <= (0.15 if device == "cuda" else 0)
    decoder.generate(**options | {"max_new_tokens": 1})
    assert [StorageWeakRef(x) for x in storages(decoder)] == seen[-1]


def test_a_call_that_runs_out_of_memory_harms_no_other(model, monkeypatch):
    decoder, empty, allocations = vllm_mpk.compile(model), torch.empty, []
    short, long = ({**padded(length), "max_new_tokens": 2} for length in (5, 200))
    decoder.generate(**short)

    def only_one_layer_fits(*args, **options):
        if len(tensor := empty(*args, **options)) and tensor.dim() == 5:
            allocations.append(tensor.shape)
            if len(allocations) > 1:
                raise torch.OutOfMemoryError
        return tensor

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(torch, "empty", only_one_layer_fits)
        decoder.generate(**long)
    for options in (short, long):
        assert torch.equal(decoder.generate(**options), model.generate(**options))


def test_rows_end_at_eos_and_sampling_repeats(device):
    decoder, inputs = vllm_mpk.compile(make_model(device=device)), padded(5, 9, device=device)

    def sample(seed, **options):
        torch.manual_seed(seed)
        options = {"do_sample": True, "top_p": 0.9, "max_new_tokens": 20, **options}
        return decoder.generate(**inputs, **options)[:, 9:].tolist()

    first, second = sample(1)
    assert sample(2) != [first, second]
    stop = next(x for x in first[2:] if x not in second)
    kept = first[: first.index(stop) + 1]
    assert sample(1, eos_token_id=stop, pad_token_id=0) == [kept + [0] * (20 - len(kept)), second]
    assert sample(1, repetition_penalty=1.2) == sample(1, repetition_penalty=1.2)


class StopsFirstRow(transformers.StoppingCriteria):
    def __call__(self, ids, scores):
        return torch.tensor([ids.shape[1] >= 11, ids.shape[1] >= 14, True])


OPTIONS = {
    "the default length": {"max_new_tokens": None},
    "max_length": {"max_new_tokens": None, "max_length": 12},
    "a config": {"max_new_tokens": None, "generation_config": GenerationConfig(max_new_tokens=3)},
    "many stops": {"eos_token_id": list(range(3, 1000, 9)), "pad_token_id": 1},
    "a least length": {"eos_token_id": list(range(500)), "min_new_tokens": 4},
    "a penalty": {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
    "a processor": {"logits_processor": [lambda ids, scores: -scores]},
    "a prefix function": {"prefix_allowed_tokens_fn": lambda row, ids: [row + 5, 900]},
    "a criterion": {"stopping_criteria": [StopsFirstRow()]},
    "a criterion and EOS": {"stopping_criteria": [StopsFirstRow()], "eos_token_id": 2},
    "top-k of 1": {"do_sample": True, "top_k": 1, "num_return_sequences": 2},
    "top-p of 0": {"do_sample": True, "top_p": 0.0},
    "top-p that is 0 in float32": {"do_sample": True, "top_p": 1e-50},
    "top-k beyond 64 bits": {"do_sample": True, "top_k": 2**70, "top_p": 1e-50},
    "top-p and min-p": {"do_sample": True, "top_p": 0.9, "min_p": 0.1},
    "typical sampling": {"do_sample": True, "typical_p": 0.5},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_options_give_transformers_tokens_and_stream(model, decoder, options):
    def generate(generator):
        torch.manual_seed(0)
        given = {"max_new_tokens": 19, "streamer": Recorder(), **options}
        given = {name: value for name, value in given.items() if value is not None}
        return generator.generate(**padded(8, 1, 5), **given).tolist(), given["streamer"].calls

    assert generate(decoder) == generate(model)


def test_the_models_generation_config_is_followed(model, decoder, monkeypatch):
    ids = padded(6)["input_ids"]
    third = model.generate(ids, max_new_tokens=3)[0, -1].item()
    config = GenerationConfig(eos_token_id=third, max_new_tokens=9, cache_implementation="static")
    monkeypatch.setattr(model, "generation_config", config)
    assert decoder.generate(ids).shape == (1, 9)


@pytest.mark.parametrize("place", ["an argument", "the caller's config", "the model's config"])
def test_stop_strings_work_from_any_place(model, decoder, place, monkeypatch):
    words = Tokenizer(WordLevel({"abcdef": 0} | {f"<{x}>": x for x in range(1, 1000)}, "abcdef"))
    words.decoder = decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    options = {**padded(6), "tokenizer": tokenizer}
    expected = model.generate(**options, max_new_tokens=3)
    settings = {"stop_strings": [f"<{expected[0, -1]}>"], "max_new_tokens": 8}
    config = GenerationConfig(**settings)
    if place == "the model's config":
        monkeypatch.setattr(model, "generation_config", config)
    else:
        options |= settings if place == "an argument" else {"generation_config": config}
    assert torch.equal(decoder.generate(**options), expected)
    assert config.stop_strings == settings["stop_strings"]


def test_scores_and_logits_come_back(model, decoder):
    options = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    options |= {**padded(4, 2), "max_new_tokens": 3, "repetition_penalty": 1.3}
    ours, theirs = decoder.generate(**options), model.generate(**options)
    for field in ("sequences", "scores", "logits"):
        torch.testing.assert_close(ours[field], theirs[field], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.5, "top_k": 6, "top_p": 0.8},
        {"temperature": 0.2, "top_k": 0, "min_p": 0.1},
    ],
    ids=str,
)
def test_the_kernel_samples_from_transformers_distribution(model, decoder, settings):
    torch.manual_seed(0)
    ids, options = padded(4)["input_ids"], {"do_sample": True, "max_new_tokens": 1, **settings}
    output = model.generate(ids, return_dict_in_generate=True, output_scores=True, **options)
    expected = output.scores[0][0].softmax(-1)
    draws = [decoder.generate(ids, num_return_sequences=32, **options)[:, -1] for _ in range(16)]
    counts = torch.cat(draws).bincount(minlength=len(expected))
    assert (expected > 0).sum() > 2 and torch.equal(counts > 0, expected > 0)
    assert ((counts - 512 * expected).abs() <= 4 * (512 * expected).sqrt()).all()


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2},
        {"penalty_alpha": 0.6},
        {"prompt_lookup_num_tokens": 3},
        {"assistant_model": object()},
        {"inputs_embeds": torch.zeros(1, 3, 256)},
        {"position_ids": torch.zeros(1, 3)},
        {"past_key_values": transformers.DynamicCache()},
        {"cache_implementation": "static"},
        {"output_hidden_states": True},
        {"max_new_token": 3},
        {"token_healing": True},
        {"attention_mask": torch.tensor([[1, 1, 0]])},
        {"attention_mask": torch.tensor([[1, 0, 1]])},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_unsupported_argument_is_refused_by_name(decoder, options):
    with pytest.raises(UnsupportedError, match=next(iter(options))):
        decoder.generate(torch.tensor([[4, 5, 6]]), **options)


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        (torch.tensor([[4, 1000]]), "outside the vocabulary"),
        (torch.tensor([[-1]]), "outside the vocabulary"),
        (torch.ones(33, 2, dtype=torch.long), "32 rows at most"),
        (torch.ones(1, 2), "not integers"),
        (torch.ones(1, 0, dtype=torch.long), "not integers"),
        (torch.ones(3, dtype=torch.long), r"\[rows, tokens\]"),
    ],
)
def test_bad_input_is_named(decoder, ids, cause):
    with pytest.raises(ValueError, match=cause):
        decoder.generate(ids, max_new_tokens=2)


def test_threads_do_not_mix_their_calls(model, decoder):
    calls = [{**padded(length), "max_new_tokens": 20} for length in (3, 7)]
    with ThreadPoolExecutor(2) as threads:
        ours = threads.map(lambda options: decoder.generate(**options).tolist(), calls)
    assert list(ours) == [model.generate(**options).tolist() for options in calls]


@pytest.mark.parametrize("in_a_thread", [False, True])
def test_a_callback_can_call_generate(model, decoder, in_a_thread):
    def generate(generator):
        inner = []

        def judge(ids, scores):
            # The long prompt makes the cache grow while the outer call has blocks in it.
            call = partial(generator.generate, ids.repeat(1, 40)[:1], max_new_tokens=2)
            if ids.shape[1] in (7, 21):
                inner.append((thread.submit(call).result(120) if in_a_thread else call()).tolist())
            return False

        outer = generator.generate(**padded(5, 2), max_new_tokens=18, stopping_criteria=[judge])
        return outer.tolist(), inner

    with ThreadPoolExecutor(1) as thread:
        ours = generate(decoder)
        assert ours == generate(model) and len(ours[1]) == 2


@pytest.mark.gpu
def test_calls_on_different_streams_do_not_overlap():
    decoder = vllm_mpk.compile(make_model(device="cuda"))
    calls = [{**padded(length, device="cuda"), "max_new_tokens": 90} for length in (3, 70)]
    expected = [decoder.generate(**options).tolist() for options in calls]

    def on_its_own_stream(options):
        with torch.cuda.stream(torch.cuda.Stream()):
            return decoder.generate(**options).tolist()

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(on_its_own_stream, calls)) == expected
