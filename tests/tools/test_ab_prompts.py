"""Prompt files, as people save them."""

import json

import pytest

from vllm_mpk.ab.errors import CannotRunError
from vllm_mpk.ab.prompts import read_prompts

TEXTS = ["[INST] Qué tal?", "a\N{LINE SEPARATOR}b, 你好"]
CHATS = [[{"role": "user", "content": text}] for text in TEXTS]
ANSWER = {"role": "assistant", "content": "Fine."}
SHAREGPT = [
    {"conversations": []},
    *(
        {"conversations": [{"from": "gpt", "value": "Hi."}, {"from": "Human", "value": text}]}
        for text in TEXTS
    ),
]


def jsonl(entries):
    return "\n\n".join(json.dumps(entry, ensure_ascii=False) for entry in entries)


FILES = {
    "lines.txt": ("\n \n".join(TEXTS), TEXTS),
    "prompt.jsonl": (jsonl({"prompt": text, "id": 1} for text in TEXTS), TEXTS),
    "jsonl.txt": (jsonl({"prompt": text} for text in TEXTS), TEXTS),
    "messages.jsonl": (jsonl({"messages": [*chat, ANSWER]} for chat in CHATS), CHATS),
    "sharegpt.jsonl": (jsonl(SHAREGPT), CHATS),
    "sharegpt.json": (json.dumps(SHAREGPT, indent=2), CHATS),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_every_format_reads_alike_however_it_was_saved(tmp_path, name, encoding, newline):
    text, expected = FILES[name]
    (tmp_path / name).write_text(f"\n{text}\n\n", encoding, newline=newline)
    prompts = read_prompts(tmp_path / name)
    assert [prompt.content for prompt in prompts] == expected
    assert {prompt.is_chat for prompt in prompts} == {expected is CHATS}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"prompt": "a"}\r\n\r\n{"prompt": "b\r\n', "line 3: not JSON"),
        (b'{"prompt": "a"}\n{"text": "b"}', 'line 2: expected a "prompt"'),
        (b'{"prompt": " "}', "line 1: expected"),
        (b'{"messages": ["a"]}', "line 1: expected"),
        (b'[\n{"prompt": "a"},\n{"prompt" "b"}\n]', "line 3: not JSON"),
        (b'[{"prompt": "a"}, {"conversations": [{"from": "human"}]}]', "entry 2: expected"),
        (b'[{"conversations": [{"from": "me", "value": "a"}]}]', "entry 1: .from. is 'me'"),
        ("one\ncafé au lait".encode("cp1252"), "line 2: not UTF-8"),
        (b"\n\n", "holds no prompts"),
    ],
)
def test_a_bad_line_is_named(tmp_path, data, message):
    (tmp_path / "prompts").write_bytes(data)
    with pytest.raises(CannotRunError, match=message):
        read_prompts(tmp_path / "prompts")
