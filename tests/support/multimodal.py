"""Small multimodal checkpoints, prompts with images, and transformers' logits for those."""

import copy

import numpy as np
import torch
import transformers
from engines import ON_GPU, logits_of, prompts
from models import GEMMA4, OTHERS, SMALL, error_ratio, seed_gemma4, unpatched
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

# The last tokens of the vocabulary mark media. Prompts and outputs have none of them by chance.
START, IMAGE, END, BREAK, VIDEO = range(1000, 1005)
VOCABULARY = 1011
_TEXT = {**SMALL, "vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_TOWER = {"hidden_size": 32, "intermediate_size": 48}
_VIT = {**_TOWER, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
_QWEN_VIT = {**_TOWER, "depth": 2, "num_heads": 2, "patch_size": 4, "out_hidden_size": 256}
_QWEN_IDS = {
    "vision_start_token_id": START,
    "image_token_id": IMAGE,
    "vision_end_token_id": END,
    "video_token_id": VIDEO,
}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}
CONFIGS = {
    "gemma3": {
        "text_config": {**_TEXT, **OTHERS["gemma3_text"], "head_dim": 64},
        "vision_config": {**_VIT, "image_size": 32, "vision_use_head": False},
        "mm_tokens_per_image": 16,
        "boi_token_index": START,
        "image_token_index": IMAGE,
        "eoi_token_index": END,
    },
    "gemma4": {
        "text_config": {**_TEXT, **GEMMA4, "use_bidirectional_attention": "vision"},
        "vision_config": {
            **_VIT,
            "num_key_value_heads": 2,
            "head_dim": 16,
            "position_embedding_size": 128,
            "default_output_length": 70,
        },
        "boi_token_id": START,
        "image_token_id": IMAGE,
        "eoi_token_id": END,
        "video_token_id": VIDEO,
    },
    "mistral3": {
        "text_config": {**_TEXT, "model_type": "mistral", "sliding_window": None},
        "vision_config": {**_VIT, "model_type": "pixtral", "image_size": 64, "head_dim": 16},
        "image_token_index": IMAGE,
    },
    "qwen2_5_vl": {
        "text_config": {**_TEXT, "rope_parameters": _MROPE},
        "vision_config": {**_QWEN_VIT, "window_size": 16, "fullatt_block_indexes": [1]},
        **_QWEN_IDS,
    },
    "qwen3_vl": {
        "text_config": {**_TEXT, "rope_parameters": {**_MROPE, "mrope_interleaved": True}},
        "vision_config": {
            **_QWEN_VIT,
            "num_position_embeddings": 16,
            "deepstack_visual_indexes": [0],
        },
        **_QWEN_IDS,
    },
}


def config_of(family):
    options = copy.deepcopy(CONFIGS[family])  # transformers alters what it is given.
    config = transformers.AutoConfig.for_model(family, tie_word_embeddings=False, **options)
    config.architectures = [_class_of(config).__name__]
    return config


def _class_of(config):
    return unpatched(transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)])


def logit_scales(words):
    """The first `words` tokens win. The other words' logits are small, but as exact for their size.

    Were those 0, a row's error would be that of so few numbers that chance could double it.
    """
    scales = torch.ones(VOCABULARY)
    scales[words:START] = 2**-6
    return scales


def save_multimodal(family, folder, words=START):
    config = config_of(family)
    model = _class_of(config)._from_config(config).requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        values = torch.randn(weight.shape, generator=generator)
        if weight.dim() > 1:
            values *= 0.1 if "embed_tokens" in name else weight[0].numel() ** -0.5
        else:
            values = 0.2 * values + (0 if "bias" in name or family == "gemma3" else 1.2)
        weight.copy_(values.bfloat16())
    if family == "gemma4":
        seed_gemma4(model.model.language_model)
    model.lm_head.weight[START:] = 0
    model.lm_head.weight *= logit_scales(words)[:, None]
    model.save_pretrained(folder)
    if family == "gemma3":  # vLLM knows its tower only by the names in the published checkpoints.
        tensors = load_file(file := folder / "model.safetensors")
        tower = "vision_tower."
        save_file({k.replace(tower, f"{tower}vision_model."): x for k, x in tensors.items()}, file)
    _processor(family).save_pretrained(folder)
    return str(folder)


def _tokenizer(marks, **names):
    words = {marks.get(token, f"w{token}"): token for token in range(VOCABULARY)}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(marks.values()))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="w0", eos_token="w2", extra_special_tokens=names
    )


def _processor(family):
    if family == "gemma3":
        marks = {START: "<start_of_image>", IMAGE: "<image_soft_token>", END: "<end_of_image>"}
        names = {"boi_token": marks[START], "image_token": marks[IMAGE], "eoi_token": marks[END]}
        newlines = {VIDEO + count: "\n" * count for count in range(1, 5)}
        images = transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32})
        tokenizer = _tokenizer(marks | newlines, **names)
        return transformers.Gemma3Processor(images, tokenizer, image_seq_length=16)
    if family == "gemma4":
        marks = {START: "<|image>", IMAGE: "<|image|>", END: "<image|>", VIDEO: "<|video|>"}
        names = {"boi_token": marks[START], "image_token": marks[IMAGE], "eoi_token": marks[END]}
        names |= dict.fromkeys(("audio_token", "boa_token", "eoa_token"), "<|audio|>")
        sizes = {"patch_size": 4, "max_soft_tokens": 70}
        return transformers.Gemma4Processor(
            transformers.Gemma4AudioFeatureExtractor(),
            transformers.Gemma4ImageProcessor(**sizes),
            _tokenizer(marks | {BREAK: "<|audio|>"}, **names),
            transformers.Gemma4VideoProcessor(**sizes),
        )
    if family == "mistral3":
        tokenizer = _tokenizer({IMAGE: "[IMG]", BREAK: "[IMG_BREAK]", END: "[IMG_END]"})
        images = transformers.PixtralImageProcessor(size={"longest_edge": 64}, patch_size=4)
        return transformers.PixtralProcessor(images, tokenizer, patch_size=4, spatial_merge_size=2)
    marks = {START: "vision_start", IMAGE: "image_pad", END: "vision_end", VIDEO: "video_pad"}
    tokenizer = _tokenizer({token: f"<|{mark}|>" for token, mark in marks.items()})
    sizes = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 64 * 64}}
    images = transformers.Qwen2VLImageProcessor(**sizes)
    if family == "qwen3_vl":
        videos = transformers.Qwen3VLVideoProcessor(**sizes)
        return transformers.Qwen3VLProcessor(images, tokenizer, videos)
    videos = transformers.Qwen2VLVideoProcessor(**sizes)
    return transformers.Qwen2_5_VLProcessor(images, tokenizer, videos)


def image_prompt(family, before, sizes, after, seed=0):
    """Has so many words before its images, which have these heights and widths, and after each."""
    from PIL import Image  # Only vLLM brings it.

    marks = {"gemma3": [START], "gemma4": [IMAGE], "mistral3": [IMAGE]}
    mark = marks.get(family, [START, IMAGE, END])
    tokens, *texts = prompts(before, *[after] * len(sizes), seed=seed)
    for text in texts:
        tokens += mark + text
    random = np.random.default_rng(seed)
    images = [Image.fromarray(random.integers(256, size=(*x, 3), dtype=np.uint8)) for x in sizes]
    return {"prompt_token_ids": tokens, "multi_modal_data": {"image": images} if images else {}}


def exact_logits(path, inputs, requests):
    """Yields each request's logits from transformers in float32, fed the engine's tokens."""
    config = transformers.AutoConfig.from_pretrained(path)
    model = _class_of(config).from_pretrained(path, dtype=torch.float32).requires_grad_(False)
    process = transformers.AutoProcessor.from_pretrained(path).image_processor
    for prompt, request in zip(inputs, requests, strict=True):
        tokens = torch.tensor([[*request.prompt_token_ids, *request.outputs[0].token_ids]])
        media = {}
        if images := prompt["multi_modal_data"].get("image"):
            media = dict(process(images, return_tensors="pt"))
            for count in ("num_crops", "num_soft_tokens_per_image"):
                media.pop(count, None)
            if config.model_type != "mistral3":
                name = "token_type_ids" if config.model_type == "gemma3" else "mm_token_type_ids"
                media[name] = (tokens == IMAGE).int()
        model.model.rope_deltas = None  # Qwen would keep the last request's offset.
        yield model(input_ids=tokens, **media).logits[0, len(request.prompt_token_ids) - 1 : -1]


def assert_greedy(engine, inputs, requests):
    """Each token must be transformers' best for its prefix, or in bf16 within rounding of it."""
    for logits, request in zip(exact_logits(engine.path, inputs, requests), requests, strict=True):
        made = list(request.outputs[0].token_ids)
        behind = logits.amax(-1) - logits[range(len(made)), made]
        assert (behind <= (0.15 if ON_GPU else 1e-4)).all()


def error(engine, inputs, requests, words=START):
    """The result is at most 1 if every step's logits match. Each word's logit counts alike."""
    stock, scales = None, logit_scales(words)
    if engine.llm.model_config.dtype != torch.float32:
        prefixes = [
            {**prompt, "prompt_token_ids": [*prompt["prompt_token_ids"], *made[:end]]}
            for prompt, request in zip(inputs, requests, strict=True)
            for made in [request.outputs[0].token_ids]
            for end in range(len(made))
        ]
        engine.llm.reset_prefix_cache()
        stock = torch.cat([logits_of(request) for request in engine.generate(prefixes, 1)]) / scales
    exact = torch.cat([*exact_logits(engine.path, inputs, requests)])
    return error_ratio(torch.cat([*map(logits_of, requests)]) / scales, exact / scales, stock)
