"""Which of transformers' arguments and settings `generate` follows, and what they come to."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.generation import GenerationMode

from vllm_mpk import _C
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ops.sampling import Sampling

_CALLBACKS = ("streamer", "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn")
_ARGUMENTS = {"input_ids", "attention_mask", "generation_config", "tokenizer", *_CALLBACKS}
# A model's own generation config may have these, but a caller who passes one expects an effect.
_ABOUT_ITS_CACHE = {"cache_implementation", "cache_config", "max_cache_len", "compile_config"}
_REFUSED = (
    *("penalty_alpha", "dola_layers", "force_words_ids", "constraints", "prompt_lookup_num_tokens"),
    *("assistant_early_exit", "output_attentions", "output_hidden_states"),
)
_WARPERS = {  # transformers applies them in this order.
    transformers.TemperatureLogitsWarper: "temperature",
    transformers.TopKLogitsWarper: "top_k",
    transformers.TopPLogitsWarper: "top_p",
    transformers.MinPLogitsWarper: "min_p",
}


def require_token_ids(ids: Any) -> None:
    if not torch.is_tensor(ids):
        raise TypeError(f"input_ids must be a tensor, not {type(ids).__name__}")
    if ids.dim() != 2 or not ids.numel() or ids.is_floating_point():
        raise ValueError(f"input_ids is {ids.dtype} {list(ids.shape)}, not integers [rows, tokens]")


def accepted(options: dict[str, Any], defaults: Any) -> dict[str, Any]:
    """Returns the keyword arguments for transformers. `defaults` is the model's own config."""
    settings = {x for x in vars(transformers.GenerationConfig()) if not x.startswith("_")}
    known = (_ARGUMENTS | settings) - _ABOUT_ITS_CACHE
    unknown = [name for name, x in options.items() if name not in known and x is not None]
    if _setting("token_healing", options, defaults):
        unknown.append("token_healing")
    if unknown:
        raise UnsupportedError(f"generate does not support {', '.join(unknown)}")
    options = {name: value for name, value in options.items() if name in known}
    return _with_stop_strings_as_a_criterion(options, defaults)


def _setting(name: str, options: dict[str, Any], defaults: Any) -> Any:
    """An argument overrides the caller's generation config, which overrides the model's."""
    if name in options:
        return options[name]
    given = getattr(options.get("generation_config"), name, None)
    return getattr(defaults, name, None) if given is None else given


def _with_stop_strings_as_a_criterion(options: dict[str, Any], defaults: Any) -> dict[str, Any]:
    """transformers drops the tokenizer when the loop is not its own, and then misses it."""
    strings, tokenizer = _setting("stop_strings", options, defaults), options.get("tokenizer")
    if strings is None or tokenizer is None:
        return options
    criterion = transformers.StopStringCriteria(tokenizer, strings)
    options = options | {
        "stopping_criteria": [*(options.get("stopping_criteria") or ()), criterion]
    }
    if options.get("generation_config") is not None:
        options["generation_config"] = config = copy.copy(options["generation_config"])
        config.stop_strings = None
    if "stop_strings" in options or defaults.stop_strings is not None:
        options["stop_strings"] = None
    return options


@dataclass(frozen=True)
class Plan:
    input_ids: torch.Tensor
    prompts: list[torch.Tensor]  # They are on the host, and have no padding.
    config: Any
    processors: Any
    criteria: list[Any]  # The loop itself applies those of length and EOS.
    eos: tuple[int, ...]
    new_tokens: int
    streamer: Any
    has_callbacks: bool  # If so, the caller's own code runs between launches.

    @staticmethod
    def of(
        input_ids: torch.Tensor,
        options: dict[str, Any],
        generation_config: Any,
        logits_processor: Any,
        stopping_criteria: Any,
        attention_mask: torch.Tensor | None = None,
        **_: Any,
    ) -> "Plan":
        """`options` are the caller's, and the other arguments are as transformers prepared them."""
        _require_plain_decoding(generation_config)
        eos, length, criteria = [], generation_config.max_length, []
        for criterion in stopping_criteria:
            if type(criterion) is transformers.EosTokenCriteria:
                eos += criterion.eos_token_id.flatten().tolist()
            elif type(criterion) is transformers.MaxLengthCriteria:
                length = criterion.max_length
            else:
                criteria.append(criterion)
        prompts, new_tokens = _prompts(input_ids, attention_mask), length - input_ids.shape[1]
        return Plan(
            input_ids,
            prompts,
            generation_config,
            logits_processor,
            criteria,
            tuple(eos),
            max(new_tokens, 1),
            options.get("streamer"),
            any(options.get(name) is not None for name in _CALLBACKS),
        )

    @property
    def wants_scores(self) -> bool:
        config = self.config
        return bool(
            config.return_dict_in_generate and (config.output_scores or config.output_logits)
        )

    def sampling(self) -> Sampling | None:
        """Returns None unless the kernel's sampler draws from transformers' distribution."""
        kinds = [type(processor) for processor in self.processors]
        if self.wants_scores or kinds != [kind for kind in _WARPERS if kind in kinds]:
            return None
        if not self.config.do_sample:
            return Sampling(stops=self.eos)
        given = {_WARPERS[type(x)]: getattr(x, _WARPERS[type(x)]) for x in self.processors}
        is_plain = all(
            (getattr(x, "min_tokens_to_keep", 1), getattr(x, "filter_value", -math.inf))
            == (1, -math.inf)
            for x in self.processors
        )
        # The kernel applies min-p first, which changes the mass that top-p sees.
        if not is_plain or ("top_p" in given and given.get("min_p")):
            return None
        return Sampling(**{"temperature": 1.0, **given, "stops": self.eos})


def _require_plain_decoding(config: Any) -> None:
    used = ["num_beams"] if (config.num_beams or 1) > 1 else []
    used += [name for name in _REFUSED if getattr(config, name, None)]
    if (mode := config.get_generation_mode()) not in (
        GenerationMode.GREEDY_SEARCH,
        GenerationMode.SAMPLE,
    ):
        used = used or [mode.value]
    if used:
        raise UnsupportedError(f"generate does not support {', '.join(used)}")


def _prompts(input_ids: torch.Tensor, mask: torch.Tensor | None) -> list[torch.Tensor]:
    if len(input_ids) > _C.MAX_ROWS:
        raise UnsupportedError(f"generate takes {_C.MAX_ROWS} rows at most, not {len(input_ids)}")
    ids = input_ids.to("cpu", torch.int64)
    if mask is None:
        return list(ids)
    if mask.shape != ids.shape:
        raise ValueError(f"attention_mask is {list(mask.shape)}, not {list(ids.shape)}")
    kept = mask.cpu().bool()
    if not kept[:, -1].all() or (kept[:, :-1] > kept[:, 1:]).any():
        raise UnsupportedError('attention_mask may pad only on the left (use padding_side="left")')
    return [row[keeps] for row, keeps in zip(ids, kept, strict=True)]
