"""What a run asks: random tokens, or a sample of the requests in the user's file."""

import itertools
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_mpk.ab.errors import CannotRunError
from vllm_mpk.ab.prompt_files import TOO_DEEP, read_entries

TOKENS = range(100, 1000)  # These are in any vocabulary, and above the usual special tokens.
_USERS = ("human", "user")
_OTHER_SPEAKERS = ("system", "gpt", "assistant", "chatgpt", "bing", "bard")

_NOT_SETTINGS = {
    *("prompt", "messages", "conversations"),
    *("stream", "stream_options", "cache_salt"),  # The measurement depends on these.
    *("request_id", "rid"),  # An id cannot be reused, and a request is sent many times.
}
_NESTED_SETTINGS = ("extra_body", "sampling_params")  # OpenAI's client and SGLang nest them so.
_LENGTHS = ("max_completion_tokens", "max_tokens", "max_new_tokens")  # The first one found wins.
_SAMPLING = {"temperature", "top_p", "top_k", "min_p", "seed", "n"}
_INTEGERS = {*_LENGTHS, "min_tokens", "n", "top_k", "seed", "top_logprobs"}
_REALS = {"temperature", "top_p", "min_p"} | {
    f"{kind}_penalty" for kind in ("frequency", "presence", "repetition")
}
_MAX_DEPTH = 100  # Python can parse JSON that is too deep for it to write again.


@dataclass(frozen=True)
class Prompt:
    """`content` is token ids or text for the completions API, or messages for the chat API."""

    content: list[int] | str | list[dict[str, Any]]
    is_chat: bool = False
    place: str | None = None  # This says where it is in its file, such as "line 7".
    settings: dict[str, Any] = field(default_factory=dict)  # These are the request's own fields.

    @property
    def is_synthetic(self) -> bool:
        return self.place is None

    @property
    def choices(self) -> int:
        return self.settings.get("n", 1)

    @property
    def sets_sampling(self) -> bool:
        return not _SAMPLING.isdisjoint(self.settings)

    @property
    def is_repeatable(self) -> bool:
        """Says whether the request is greedy or seeded, so that both arms should answer alike."""
        is_greedy = not self.sets_sampling or self.settings.get("temperature") == 0
        return is_greedy or "seed" in self.settings

    def __str__(self) -> str:
        if self.is_synthetic:
            return f"{len(self.content)} random tokens"
        last: Any = self.content[-1]
        return str(last.get("content") if self.is_chat else self.content)


def synthetic(length: int) -> Iterator[Prompt]:
    generator = random.Random(0)
    while True:
        yield Prompt(generator.choices(TOKENS, k=length))


def sampled(path: Path, size: int) -> Iterator[Prompt]:
    """Checks the whole file, and cycles through a uniform sample of at most `size` prompts.

    Reservoir sampling holds only those in memory.
    """
    generator, sample = random.Random(0), list[Prompt]()
    for index, prompt in enumerate(read_prompts(path)):
        if index < size:
            sample.append(prompt)
        elif (slot := generator.randrange(index + 1)) < size:
            sample[slot] = prompt
    if not sample:
        raise CannotRunError(f"{path} holds no prompts")
    generator.shuffle(sample)
    return itertools.cycle(sample)


def read_prompts(path: Path) -> Iterator[Prompt]:
    try:
        for entry, place in read_entries(path):
            if prompt := _prompt(entry, place):
                yield prompt
    except OSError as error:
        raise CannotRunError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise CannotRunError(f"{path}, {error}") from None


def _prompt(entry: Any, place: str) -> Prompt | None:
    _require_shallow(entry, place)
    match entry:
        case str(text) if text.strip():
            return Prompt(text, place=place)
        case {"prompt": str(text)} if text.strip():
            return Prompt(text, False, place, _settings(entry, place))
        case {"prompt": list(tokens)} if {type(token) for token in tokens} == {int}:
            return Prompt(tokens, False, place, _settings(entry, place))
        case {"messages": list(messages)} if _all_have(messages, "role"):
            # Training files end with the answer, which is the model's to give here.
            is_continued = entry.get("continue_final_message")
            while messages and messages[-1]["role"] == "assistant" and not is_continued:
                messages.pop()
            if messages:
                return Prompt(messages, True, place, _settings(entry, place))
        case {"conversations": list(turns)} if _all_have(turns, "from", "value"):
            if not (question := _first_question(turns, place)):
                return None  # ShareGPT itself has conversations in which no one asks anything.
            messages = [{"role": "user", "content": question}]
            return Prompt(messages, True, place, _settings(entry, place))
        case {"body": dict(body)}:  # This is OpenAI's batch format.
            return _prompt(body, place)
    raise ValueError(
        f'{place}: expected a "prompt" with text, "messages" with a role each and a question, '
        'or "conversations" with a "from" and a "value" each'
    )


def _first_question(turns: list[dict[str, str]], place: str) -> str | None:
    for turn in turns:
        speaker = turn["from"].strip().lower()
        if speaker not in _USERS + _OTHER_SPEAKERS:
            raise ValueError(f'{place}: "from" is {turn["from"]!r}, and not "human" or "gpt"')
        if speaker in _USERS and turn["value"].strip():
            return turn["value"]
    return None


def _settings(entry: dict[str, Any], place: str) -> dict[str, Any]:
    """Keeps every field, because only the server knows which of them it reads.

    The limit on the answer's length is always returned as `max_tokens`.
    """
    fields = dict(entry)
    for name in _NESTED_SETTINGS:
        if isinstance(fields.get(name), dict):
            fields.update(fields.pop(name))
    settings = {
        name: _number(name, value, place) if name in _INTEGERS or name in _REALS else value
        for name, value in fields.items()
        if name not in _NOT_SETTINGS and value not in (None, "")
    }
    if lengths := [settings.pop(name) for name in _LENGTHS if name in settings]:
        settings["max_tokens"] = lengths[0]
    for name in ("max_tokens", "n"):
        if settings.get(name, 1) < 1:
            raise ValueError(f"{place}: {name} is {settings[name]}, and must be 1 or more")
    return settings


def _number(name: str, value: Any, place: str) -> float:
    """Reads numbers as spreadsheets write them, but not 1.000, which may be one or a thousand."""
    text = str(value).strip()
    if name in _REALS:
        if re.fullmatch(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", text):
            return float(text.replace(",", "."))
    elif match := re.fullmatch(r"([+-]?\d{1,20})([.,]00?)?", text):
        return int(match[1])
    elif re.fullmatch(r"\d{1,3}(?![.,]000$)([.,\s]\d{3}){1,5}", text):
        return int(re.sub(r"\D", "", text))
    example = "0.7" if name in _REALS else "1000"
    raise ValueError(f"{place}: {name} is {text[:40]!r}. Write a plain number, such as {example}.")


def _require_shallow(entry: Any, place: str) -> None:
    level = [entry]
    for _ in range(_MAX_DEPTH):
        level = [
            child
            for value in level
            if isinstance(value, dict | list)
            for child in (value.values() if isinstance(value, dict) else value)
        ]
        if not level:
            return
    raise ValueError(f"{place}: {TOO_DEEP}")


def _all_have(turns: list[Any], *keys: str) -> bool:
    return all(
        isinstance(turn, dict) and all(isinstance(turn.get(key), str) for key in keys)
        for turn in turns
    )
