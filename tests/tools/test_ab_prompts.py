"""Prompt files, as people save them."""

import itertools
import json
import random
import tracemalloc

import pytest

from vllm_mpk.ab.errors import CannotRunError
from vllm_mpk.ab.prompts import read_prompts, sampled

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
    "pretty.json": ("\n".join(json.dumps({"prompt": text}, indent=2) for text in TEXTS), TEXTS),
    "batch.jsonl": (jsonl({"custom_id": "a", "body": {"messages": x}} for x in CHATS), CHATS),
    "comma.csv": (f'id,prompt\n1,{TEXTS[0]}\n,\n2,"{TEXTS[1]}"', TEXTS),
    "titled.csv": (f"My prompts;\n\n Prompt ;id\n{TEXTS[0]};1\n{TEXTS[1]};2", TEXTS),
    "column.csv": (f'"prompt"\n"{TEXTS[0]}"\n{TEXTS[1]}', TEXTS),
    "fenced.csv": (f"```csv\nprompt;id\n{TEXTS[0]};1\n{TEXTS[1]};2\n```", TEXTS),
    "table.txt": (f"id\tprompt\n1\t{TEXTS[0]}\nid\tprompt\n2\t{TEXTS[1]}", TEXTS),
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
    prompts = list(read_prompts(tmp_path / name))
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
        (b'{"prompt": "a"\n{"prompt": "b"}', "line 2: not JSON .* request at line 1"),
        (b'[{"prompt": "a"}\n{"prompt": "b"}]', "line 2: not JSON"),
        (b'[{"prompt": "a"}]\n[{"prompt": "b"}]', "line 2: not JSON"),
        (b'{"prompt": "a"}\n' * 9000 + b'{"prompt": "\xe9"}', "line 9001: not UTF-8"),
        (b'{"prompt": "a", "x": ' + b"[" * 100_000, "line 1: nested too deeply"),
        (b'[{"prompt": "a", "x": ' + b"[" * 500 + b"]" * 500 + b"}]", "entry 1: nested too deeply"),
        (b"prompt,x\na," + b"[" * 100_000, "line 2: nested too deeply"),
        (b'{"prompt": "a", "x": ' + b"1" * 5000 + b"}", "line 1: a number has too many digits"),
        (b'{"prompt": "a", "max_tokens": 0}', "line 1: max_tokens is 0"),
        (b"prompt,max_tokens\na,5\nb,1.000", "line 3: max_tokens is '1.000'"),
        (b'prompt,id\n"a\nb",1\nc, d,2', "line 4: 3 cells under 2 columns"),
        (b'prompt,id\n"a,1\nb,2', "line 2: not CSV"),
        (b"prompt,Prompt\na,b", "line 1: two columns are named 'prompt'"),
        (b"id,prompt\n1,", "line 2: .* its prompt is empty"),
        (b"prompt,max_tokens\na,5\nTotal,5", "line 3: this looks like a row of totals"),
        (b"a\nb\0c", "line 2: holds a NUL"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named(tmp_path, data, message):
    (tmp_path / "prompts").write_bytes(data)
    with pytest.raises(CannotRunError, match=message):
        sampled(tmp_path / "prompts", 1)


def test_a_table_without_a_prompt_column_is_refused(tmp_path):
    (path := tmp_path / "prompts.csv").write_text("id,question\n1,Why?\n")
    with pytest.raises(CannotRunError, match=r'no column is named "prompt".*id,question'):
        sampled(path, 1)


def test_a_tables_columns_are_the_requests_settings(tmp_path):
    (path := tmp_path / "prompts.csv").write_text(
        "Prompt;Max Tokens;temperature;ignore_eos;stop;logit_bias;logprobs\n"
        '"42\n""so""";64.0;0,7;TRUE;1;"{""5"": -1.5}";2\n'
        '43;1.200;;;"[""a""]";;\n'
    )
    first, second = ((prompt.content, prompt.settings) for prompt in read_prompts(path))
    settings = {"max_tokens": 64, "temperature": 0.7, "ignore_eos": True, "stop": "1"}
    assert first == ('42\n"so"', {**settings, "logit_bias": {"5": -1.5}, "logprobs": 2})
    assert second == ("43", {"max_tokens": 1200, "stop": ["a"]})


def test_a_request_that_continues_an_answer_keeps_it(tmp_path):
    entry = {"messages": [*CHATS[0], ANSWER], "continue_final_message": True}
    (path := tmp_path / "prompts.jsonl").write_text(jsonl([entry]))
    assert next(read_prompts(path)).content == entry["messages"]


@pytest.mark.parametrize("indent", [None, 1])
def test_json_reads_alike_wherever_the_window_ends(tmp_path, monkeypatch, indent):
    entries = [
        {"prompt": '"é😀\\ ' * size, "x": [False, -1.5e-7, float("-inf"), {"y": None}] * (size % 3)}
        for size in random.Random(0).choices(range(1, 9), k=20)
    ]
    (path := tmp_path / "prompts.json").write_text(json.dumps(entries, indent=indent))
    for chunk in range(2, 40):
        monkeypatch.setattr("vllm_mpk.ab.prompt_files._CHUNK", chunk)
        assert [{"prompt": x.content, **x.settings} for x in read_prompts(path)] == entries


LAYOUTS = {
    "array.json": lambda texts: json.dumps([{"prompt": text} for text in texts]),
    "lines.jsonl": lambda texts: jsonl({"prompt": text} for text in texts),
    "table.csv": lambda texts: "\n".join(["prompt", *texts]),
    "lines.txt": "\n".join,
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_large_file_is_sampled_evenly_in_little_memory(tmp_path, name):
    (path := tmp_path / name).write_text(LAYOUTS[name](f"{i} {'w' * 4000}" for i in range(2000)))
    tracemalloc.start()
    try:
        sample = list(itertools.islice(sampled(path, 50), 50))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    numbers = {int(prompt.content.split()[0]) for prompt in sample}
    assert len(numbers) == 50 and {number // 400 for number in numbers} == set(range(5))
    assert peak < path.stat().st_size / 8


@pytest.mark.parametrize("name", LAYOUTS)
def test_one_huge_entry_is_named(tmp_path, monkeypatch, name):
    monkeypatch.setattr("vllm_mpk.ab.prompt_files.MAX_ENTRY", 100_000)
    (path := tmp_path / name).write_text(LAYOUTS[name](["w" * 400_000]))
    with pytest.raises(CannotRunError, match="one entry has more than 100,000 characters"):
        sampled(path, 1)
