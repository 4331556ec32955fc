"""Which of transformers' arguments and settings `generate` follows, and what they come to."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.generation import GenerationMode

from vllm_mpk import _C
from vllm_mpk.errors import UnsupportedError
from vllm_mpk.ops.sampling import Sampling

_ARGUMENTS = {
    *("input_ids", "attention_mask", "generation_config", "streamer", "tokenizer"),
    *("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn"),
}
# A model's own generation config may have these, but a caller who passes one expects an effect.
_ABOUT_ITS_CACHE = {"cache_implementation", "cache_config", "max_cache_len", "compile_config"}
_REFUSED = (
    *("penalty_alpha", "dola_layers", "force_words_ids", "constraints", "prompt_lookup_num_tokens"),
    *("assistant_early_exit", "output_attentions", "output_hidden_states"),
)
_WARPERS = {  # in the order in which transformers applies them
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


def accepted(options: dict[str, Any]) -> dict[str, Any]:
    """The keyword arguments to pass on to transformers."""
    settings = {x for x in vars(transformers.GenerationConfig()) if not x.startswith("_")}
    known = (_ARGUMENTS | settings) - _ABOUT_ITS_CACHE - {"token_healing"}
    if unknown := [name for name, x in options.items() if name not in known and x is not None]:
        raise UnsupportedError(f"generate does not support {', '.join(unknown)}")
    options = {name: value for name, value in options.items() if name in known}
    if options.get("stop_strings") and options.get("tokenizer"):
        # transformers keeps the tokenizer from a loop that is not its own.
        strings = transformers.StopStringCriteria(options["tokenizer"], options["stop_strings"])
        criteria = [*(options.get("stopping_criteria") or ()), strings]
        options |= {"stop_strings": None, "stopping_criteria": criteria}
    return options


@dataclass(frozen=True)
class Plan:
    input_ids: torch.Tensor
    prompts: list[torch.Tensor]  # on the host, without their padding
    config: Any
    processors: Any
    criteria: list[Any]  # but for those of length and EOS
    eos: tuple[int, ...]
    new_tokens: int

    @staticmethod
    def of(
        input_ids: torch.Tensor,
        generation_config: Any,
        logits_processor: Any,
        stopping_criteria: Any,
        attention_mask: torch.Tensor | None = None,
        **_: Any,
    ) -> "Plan":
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
        )

    @property
    def wants_scores(self) -> bool:
        config = self.config
        return bool(
            config.return_dict_in_generate and (config.output_scores or config.output_logits)
        )

    def sampling(self, vocabulary: int) -> Sampling | None:
        """None unless the kernel's sampler draws from the same distribution as transformers'."""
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
        if not is_plain or given.get("top_p") == 0 or ("top_p" in given and given.get("min_p")):
            return None
        if given.get("top_k", 0) >= vocabulary:
            del given["top_k"]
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
