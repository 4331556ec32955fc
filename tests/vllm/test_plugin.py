"""Flags, settings, and what stops start-up."""

import re
import subprocess
import sys

import pytest
from engines import ON_GPU, prompts, running, save
from models import make_model
from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_mpk import UnsupportedError, engine_args
from vllm_mpk.engines.vllm.flags import MIDDLEWARE, add_serve_flags
from vllm_mpk.engines.vllm.settings import SCHEDULER, WORKER, Settings
from vllm_mpk.serving import admin_key
from vllm_mpk.targets import target_for

GPTQ = {"quant_method": "gptq", "bits": 8, "group_size": 128, "desc_act": False, "sym": True}
NGRAM = {"method": "ngram", "num_speculative_tokens": 2}


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return save(make_model("qwen3"), tmp_path_factory.mktemp("qwen3"))


def parse(*flags):
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    # Offline, vLLM would look for its default model in the hub's cache.
    return AsyncEngineArgs.from_cli_args(parser.parse_args(["--model", ".", *flags]))


def test_importing_the_package_imports_no_engine():
    script = "import sys, vllm_mpk; vllm_mpk.engine_args(); "
    script += "print({'vllm', 'sglang', 'torch'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_unasked_it_changes_nothing(checkpoint):
    engine = parse("--model", checkpoint)
    config = engine.create_engine_config()
    assert (engine.worker_cls, engine.dtype, engine.enforce_eager) == ("auto", "auto", False)
    assert config.parallel_config.worker_cls.startswith("vllm.")
    assert config.scheduler_config.scheduler_cls is None and config.additional_config == {}


@pytest.mark.parametrize("flags", ["", "--executor mpk"])
def test_only_the_flag_adds_the_routes(flags):
    parser = add_serve_flags(FlexibleArgumentParser())
    args = parser.parse_args(["--model", ".", "--middleware", "my.Middleware", *flags.split()])
    AsyncEngineArgs.from_cli_args(args)
    assert args.middleware == [MIDDLEWARE] * bool(flags) + ["my.Middleware"]
    assert args.worker_cls == (WORKER if flags else "auto")  # other processes get only `args`


@pytest.mark.parametrize("key", ["from-variable", "from-flag", ""])
def test_the_admin_key_is_kept_only_as_a_digest(monkeypatch, key):
    monkeypatch.setenv("MPK_ADMIN_KEY", "from-variable")
    flags = ["--model", ".", "--executor", "mpk"]
    flags += [] if key == "from-variable" else ["--mpk-admin-key", key]
    parser = add_serve_flags(FlexibleArgumentParser())
    if not key:  # An unset variable in a script must not leave the switch open.
        with pytest.raises(SystemExit, match="not empty"):
            parser.parse_args(flags)
        return
    engine = AsyncEngineArgs.from_cli_args(args := parser.parse_args(flags))
    assert admin_key.matches(key, args.admin_key_digest) and engine.additional_config == {}
    assert "from-" not in repr(args) + repr(engine)


def test_penalties_can_be_left_to_vllm():
    assert Settings.of(parse("--executor", "mpk", "--no-mpk-penalties")) == Settings(
        penalties=False
    )


def test_the_flag_leaves_vllms_compile_cache_key_alone():
    engine = parse("--executor", "mpk")
    assert (engine.worker_cls, engine.scheduler_cls) == (WORKER, SCHEDULER)
    assert engine.additional_config == {}


@pytest.mark.parametrize("ours_first", [True, False])
def test_other_flags_merge_in_any_order(ours_first):
    ours = ["--executor", "mpk", "--mpk-fallback", "--mpk-force"]
    theirs = ["--additional-config.x", "1", "--scheduler-cls", "my.Scheduler"]
    engine = parse(*(ours + theirs if ours_first else theirs + ours))
    assert engine.scheduler_cls == SCHEDULER and engine.additional_config["x"] == 1
    assert Settings.of(engine) == Settings(fallback=True, force=True, base_scheduler="my.Scheduler")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--executor mpk --worker-cls my.Worker", "--worker-cls my.Worker"),
        ("--worker-cls my.Worker --executor mpk", "--worker-cls my.Worker"),
        ("--mpk-fallback", "needs --executor mpk"),
        ("--mpk-force", "--mpk-force needs --executor mpk"),
        ("--mpk-max-burst 4", "--mpk-max-burst needs --executor mpk"),
        ("--mpk-start-disabled", "--mpk-start-disabled needs --executor mpk"),
        ("--mpk-admin-key x", "--mpk-admin-key needs --executor mpk"),
        ("--executor mpk --mpk-admin-key x", "needs `vllm serve`"),
        ("--executor mpk --mpk-max-burst 0", "from 1 to 16, not 0"),
        ("--executor mpk --mpk-max-burst 17", "from 1 to 16, not 17"),
    ],
)
def test_flags_that_would_do_nothing_are_refused(flags, message):
    with pytest.raises(SystemExit, match=message):
        parse(*flags.split())


def test_engine_args_checks_its_input_and_copies_it():
    mine = {"x": 1}
    assert engine_args(fallback=True, additional_config=mine)["additional_config"]["x"] == 1
    assert mine == {"x": 1}
    for name in ("fallback", "force"):
        with pytest.raises(TypeError, match=f"{name} must be True or False"):
            engine_args(**{name: "no"})
    for cap in (0, -1, 17, 2.0, True, "4"):
        with pytest.raises(ValueError, match="max_burst"):
            engine_args(max_burst=cap)
    with pytest.raises(ValueError, match="reserved"):
        engine_args(additional_config={"mpk": {}})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"hf_overrides": {"quantization_config": GPTQ}, "dtype": "bfloat16"}, r"\(\w*gptq\)"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "KV cache's dtype is fp8_e5m2"),
        ({"speculative_config": NGRAM, "pipeline_parallel_size": 2}, "with pipeline parallelism"),
        ({"speculative_config": {**NGRAM, "num_speculative_tokens": 32}}, "its 32 drafts"),
        ({"speculative_config": NGRAM, "max_model_len": 6}, "--max-model-len 6 leaves"),
        ({"tensor_parallel_size": 2, "nnodes": 2}, "tensor parallelism across nodes"),
        ({"tensor_parallel_size": 2, "enable_batch_sharded_sampling": True}, "batch-sharded"),
        ({"runner": "pooling"}, "pooling model"),
        ({"scheduler_cls": "my.Scheduler"}, "scheduler was replaced"),
    ],
)
@pytest.mark.skipif(ON_GPU, reason="vLLM itself refuses more ranks than there are GPUs")
def test_a_configuration_is_refused_by_name(checkpoint, options, cause):
    with pytest.raises(UnsupportedError, match=f"{cause}.*--mpk-fallback"):
        EngineArgs(checkpoint, **{**engine_args(), **options}).create_engine_config()


@pytest.mark.parametrize("capability", [(7, 5), (8, 7), (12, 1)])
def test_other_gpus_are_refused_by_name(capability):
    with pytest.raises(UnsupportedError, match="Some GPU, is sm_{}{}".format(*capability)):
        target_for("Some GPU", capability)


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("qwen3", {"head_dim": 32}, "head size 32"),
        ("starcoder2", {"bos_token_id": 1, "eos_token_id": 2}, "unknown operator: .*layer_norm"),
    ],
)
def test_a_model_stops_start_up_or_serves_on_stock(family, options, cause, tmp_path):
    path = save(make_model(family, **options), tmp_path)
    with pytest.raises(UnsupportedError, match=f"{cause}.*--mpk-fallback"), running(path):
        pass
    with running(path, {"fallback": True}) as engine:
        requests = engine.generate(prompts(20), 4)
        status = engine.status()
        assert re.search(cause, status["declined"]) and not status["enabled"]
        assert (status["tokens"], status["fallbacks"]) == (0, {"unsupported": 3})
        assert engine.error(requests) <= 1
        with pytest.raises(UnsupportedError, match=cause):
            engine.enable(True)


@pytest.mark.cpu
def test_declined_speculation_serves_on_stock_and_is_counted(tmp_path):
    """The plugin's scheduler is still in place, and must leave such steps alone."""
    from bursts import assert_greedy_for, generate
    from drafters import make_target

    path = save(make_target(head_dim=32), tmp_path)
    config = {**NGRAM, "prompt_lookup_max": 1}
    with running(path, {"fallback": True}, speculative_config=config) as engine:
        requests = generate(engine, [[*range(5, 12), 5]], max_tokens=4, temperature=0)
        status = engine.status()
    assert "head size 32" in status["declined"] and status["fallbacks"] == {"unsupported": 3}
    assert status["stock_steps"] == {"unsupported": 2}
    assert_greedy_for(path, requests)
