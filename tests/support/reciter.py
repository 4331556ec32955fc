"""A model that recites fixed answers, so that a test decides what a parser is given."""

import torch
from models import make_model
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

END = "<end>"


def save_reciter(folder, answers, also_in_vocabulary=()):
    """Prompted with "[i]", it says `answers[i]`, a list of pieces that are one token each.

    A token is always followed by the same one, so a piece that recurs gets a new token each time.
    """
    cues = [f"[{index}]" for index in range(len(answers))]
    names = [END, *sorted(pre_tokenizers.ByteLevel.alphabet()), *also_in_vocabulary]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    follower = {}
    for cue, pieces in zip(cues, answers, strict=True):
        token = len(names)
        names.append(cue)
        for piece in pieces:
            name = to_bytes.pre_tokenize_str(piece)[0][0]
            if name not in names or names.index(name) in {*follower, token}:
                names.append(name := f"{name}§{len(names)}§")
            follower[token] = names.index(name)
            token = follower[token]
        follower[token] = 0

    tokenizer = Tokenizer(models.BPE({name: token for token, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = to_bytes
    unnumbered = decoders.Replace(Regex("§[0-9]+§"), "")
    tokenizer.decoder = decoders.Sequence([unnumbered, decoders.ByteLevel()])
    tokenizer.add_tokens(cues)
    template = (
        "{% for m in messages %}{{ m.content if m.content is string else m.content[0].text }}"
    )
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=END, chat_template=template + "{% endfor %}"
    ).save_pretrained(folder)

    shape = {"vocab_size": len(names), "num_hidden_layers": 1, "eos_token_id": 0}
    model = make_model("qwen3", dtype=torch.bfloat16, **shape)
    (layer,), embedding = model.model.layers, model.model.embed_tokens.weight
    embedding.sign_()
    model.model.norm.weight.fill_(1)
    for weight in (layer.self_attn.o_proj.weight, layer.mlp.down_proj.weight, model.lm_head.weight):
        weight.zero_()
    for token, following in follower.items():
        model.lm_head.weight[following] += embedding[token] / 4
    model.save_pretrained(folder)
    return str(folder)
