"""The megakernel's divergence from float32, and the benchmark that measures it."""

from argparse import Namespace

import pytest
import torch
from accuracy import Scores, Teacher, compare, is_further_off, prepare, sample_texts
from engines import prompts, running, save
from harness.checkpoints import load_truth
from models import make_model
from safetensors.torch import load_file


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return save(make_model("llama"), tmp_path_factory.mktemp("model"))


@pytest.mark.gpu
def test_the_megakernel_is_no_further_from_float32_than_stock(checkpoint):
    # The longer prompts pass the context at which attention is split.
    teacher = Teacher(sample_texts(checkpoint, prompts(*[9, 40, 150, 370] * 8), steps=64))
    options = {"logits_processors": [teacher.logits_processor()], "enable_prefix_caching": False}
    with running(checkpoint, **options) as engine:
        row = compare(*(teacher.decode(engine.llm, 8, switch) for switch in (False, True)))
    assert 0 < row["stock_kl"] < 0.05, "bf16 is near float32, and a misaligned step is not"
    assert not is_further_off(row), row


def test_each_step_is_scored_against_its_own_float32_logits(checkpoint):
    texts = sample_texts(checkpoint, prompts(3, 7), steps=4)
    teacher, device = Teacher(texts), texts.logits.device
    # These are the logits for the third token of the second continuation.
    tokens = torch.tensor([[*texts.prompts[1], *texts.continuations[1, :2].tolist()]])
    exact = make_model("llama")(tokens).logits[:, -1].to(device)
    at = torch.tensor([1], device=device), torch.tensor([tokens.shape[1] - 1], device=device)
    for logits in (exact, -exact):
        forced = teacher.score_and_force(logits.clone(), *at)
        pair = (torch.distributions.Categorical(logits=x) for x in (exact, logits))
        expected = torch.distributions.kl_divergence(*pair).item()
        assert teacher.scores().divergence[1, 1].item() == pytest.approx(expected, 1e-4, 1e-8)
        assert teacher.scores().is_top1_wrong[1, 1] == (logits is not exact)
        assert forced.argmax() == texts.continuations[1, 2]


@pytest.mark.cpu
@pytest.mark.parametrize(("form", "heads"), [("compressed-channel", 2), ("fp8-dynamic", 1)])
def test_a_form_is_scored_against_its_dequantised_weights(form, heads, checkpoint, tmp_path):
    args = Namespace(model=checkpoint, form=form, fp8_kv=True, sequences=2, steps=3)
    texts, options = prepare(args, str(tmp_path))
    prompt, given = torch.tensor(texts.prompts[:1]), texts.logits[0, 0].cpu()
    truth, plain = (x(prompt) for x in (load_truth(checkpoint, form), make_model("llama")))
    assert (truth.logits[0, -1] - given).abs().max() < 1e-3
    assert (plain.logits[0, -1] - given).abs().max() > 1e-2

    scales = load_file(tmp_path / "model.safetensors")["model.layers.1.self_attn.k_scale"]
    stored = plain.past_key_values.layers[1].keys / scales.view(-1, 1, 1)
    assert options["kv_cache_dtype"] == "fp8" and scales.numel() == heads
    assert 100 < stored.abs().max() < 448


def test_the_verdict_pairs_the_sequences():
    """Sequences differ from each other by far more than the arms do."""
    stock = torch.arange(1.0, 9.0, dtype=torch.float64)[:, None].expand(8, 5)
    noise = torch.tensor([0.01, -0.01]).repeat(4)[:, None]

    def verdict(divergence):
        return is_further_off(compare(Scores(stock, stock < 0), Scores(divergence, stock < 0)))

    assert verdict(stock + noise + 0.01)
    assert not verdict(stock + noise + 0.005)
    assert not verdict(stock - 1)
