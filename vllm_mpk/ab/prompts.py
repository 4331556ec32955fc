"""Where prompts come from: random tokens, or the user's file."""

import io
import itertools
import json
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_mpk.ab.errors import CannotRunError

TOKENS = range(100, 1000)  # in any vocabulary, and above the usual special tokens
_PEOPLE = ("human", "user")
_MACHINES = ("system", "gpt", "assistant", "chatgpt", "bing", "bard")
_OPENS_JSON = re.compile(r'\s*(\{\s*"|\[\s*[{"])')  # "[INST] Hello" is a plain line


@dataclass(frozen=True)
class Prompt:
    """Token ids or text for the completions API, or else messages for the chat API."""

    content: list[int] | str | list[dict[str, Any]]
    is_chat: bool = False
    place: str | None = None  # in its file, such as "line 7"

    @property
    def is_synthetic(self) -> bool:
        return self.place is None

    def __str__(self) -> str:
        last: Any = self.content[-1]
        if self.is_synthetic:
            return f"{len(self.content)} random tokens"
        return str(last.get("content") if self.is_chat else self.content)


def synthetic(length: int) -> Iterator[Prompt]:
    generator = random.Random(0)
    while True:
        yield Prompt(generator.choices(TOKENS, k=length))


def shuffled(prompts: list[Prompt]) -> Iterator[Prompt]:
    """A run may use only part of a file, and that part should be typical of it."""
    return itertools.cycle(random.Random(0).sample(prompts, len(prompts)))


def read_prompts(path: Path) -> list[Prompt]:
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
        prompts = [prompt for entry in _entries(text, path) if (prompt := _prompt(*entry))]
    except OSError as error:
        raise CannotRunError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise CannotRunError(f"{path}, line {line}: not UTF-8. Save the file as UTF-8.") from None
    except ValueError as error:
        raise CannotRunError(f"{path}, {error}") from None
    if not prompts:
        raise CannotRunError(f"{path} holds no prompts")
    return prompts


def _entries(text: str, path: Path) -> Iterator[tuple[Any, str]]:
    """Each line or array element, with its place."""
    is_json = path.suffix.lower() in (".json", ".jsonl") or _OPENS_JSON.match(text)
    if is_json and text.lstrip().startswith("["):
        for number, entry in enumerate(_parsed(text, first_line=1), 1):
            yield entry, f"entry {number}"
        return
    # Not splitlines(), which also breaks at characters that a JSON string may hold.
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line := line.strip():
            yield _parsed(line, first_line=number) if is_json else line, f"line {number}"


def _parsed(text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise ValueError(f"line {line}: not JSON ({error.msg}, column {error.colno})") from None


def _prompt(entry: Any, place: str) -> Prompt | None:
    match entry:
        case (str(text)) | {"prompt": str(text)} if text.strip():
            return Prompt(text, place=place)
        case {"messages": list(messages)} if _all_have(messages, "role"):
            # Training files end with the answer, which is the model's to give here.
            while messages and messages[-1]["role"] == "assistant":
                messages.pop()
            if messages:
                return Prompt(messages, is_chat=True, place=place)
        case {"conversations": list(turns)} if _all_have(turns, "from", "value"):
            return _first_question(turns, place)
    raise ValueError(
        f'{place}: expected a "prompt" with text, "messages" with a role each and a question, '
        'or "conversations" with a "from" and a "value" each'
    )


def _first_question(turns: list[dict[str, str]], place: str) -> Prompt | None:
    """None for a conversation in which no one asks anything, of which ShareGPT itself has some."""
    for turn in turns:
        speaker = turn["from"].strip().lower()
        if speaker not in _PEOPLE + _MACHINES:
            raise ValueError(f'{place}: "from" is {turn["from"]!r}, and not "human" or "gpt"')
        if speaker in _PEOPLE and turn["value"].strip():
            return Prompt([{"role": "user", "content": turn["value"]}], is_chat=True, place=place)
    return None


def _all_have(turns: list[Any], *keys: str) -> bool:
    return all(
        isinstance(turn, dict) and all(isinstance(turn.get(key), str) for key in keys)
        for turn in turns
    )
