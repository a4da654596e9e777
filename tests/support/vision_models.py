"""Tiny random models that see, each with a processor, a tokenizer and a chat template; and pictures for them."""

import base64
import io
import json

import numpy as np
import tokenizers
import transformers
from PIL import Image

from support.families import (
    CLIP,
    GEMMA4,
    GEMMA4_MOE,
    HEADS,
    MIXED,
    QWEN2_VISION,
    QWEN3_5,
    QWEN3_5_MOE,
    QWEN4,
    QWEN4_MOE,
    QWEN_VISION,
    VISION,
    save_family,
    wrapped,
)

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<end>\n"
    "{% endfor %}{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
_SPECIAL = ["<pad>", "<turn>", "<end>", "<image>", "<boi>", "<eoi>", "<fake_token_around_image>", "<global-img>"]
_SPECIAL += ["<|vision_start|>", "<|vision_end|>", "<|video_pad|>", "<end_of_utterance>", "<|video|>"]
_SPECIAL += ["<audio>", "<boa>", "<eoa>"]
_NAMED = {
    "audio_token": "<audio>",
    "boa_token": "<boa>",
    "eoa_token": "<eoa>",
    "pad_token": "<pad>",
    "eos_token": "<end>",
    "image_token": "<image>",
    "boi_token": "<boi>",
    "eoi_token": "<eoi>",
}
_TEXT = {"vocab_size": 300, "max_position_embeddings": 1024}

_QWEN = ("Qwen2VLImageProcessor", {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 4096}}, {})
_QWEN_TEXT = "<|vision_start|><image><|vision_end|>"
_QWEN_IDS = {"vision_start_token_id": 8, "vision_end_token_id": 9, "video_token_id": 10}
_GEMMA4 = ("Gemma4ImageProcessor", {"patch_size": 4, "max_soft_tokens": 70, "pooling_kernel_size": 2}, {})
_GEMMA4_VISION = VISION | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 4, "pooling_kernel_size": 2}
_IDEFICS = (
    "Idefics3ImageProcessor",
    {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
    {"image_seq_len": 4},
)
_CLIP = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
_LLAVA = {"patch_size": 8, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}


def _qwen(text, vision, sections, **rope):
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections, **rope}}
    return wrapped(text | _TEXT | rope, vision | {"patch_size": 4}, **_QWEN_IDS), _QWEN, _QWEN_TEXT


def _llava(text):
    return (
        wrapped(HEADS | _TEXT | text, CLIP | {"image_size": 32, "num_hidden_layers": 2}),
        ("CLIPImageProcessor", _CLIP, _LLAVA),
        "<image>",
    )


_DEEP = QWEN_VISION | {"depth": 2, "deepstack_visual_indexes": [0, 1]}
_TILED = wrapped(HEADS | _TEXT | {"model_type": "llama"}, VISION | {"image_size": 32}), _IDEFICS, "<image>"
# By family: its configuration; its image processor's class and options, and its processor's; an image in its template.
VISION_MODELS = {
    "idefics3": _TILED,
    "smolvlm": _TILED,
    "llava": _llava({"model_type": "llama"}),
    "llava gemma2": _llava({"model_type": "gemma2"}),
    "gemma3": (
        wrapped(HEADS | MIXED | _TEXT, VISION | {"image_size": 48}, mm_tokens_per_image=36),
        ("Gemma3ImageProcessor", {"size": {"height": 48, "width": 48}}, {"image_seq_length": 36}),
        "<boi>",
    ),
    "gemma4": (
        wrapped(GEMMA4 | _TEXT | {"vocab_size_per_layer_input": 300, "num_kv_shared_layers": 2}, _GEMMA4_VISION),
        _GEMMA4,
        "<image>",
    ),
    "gemma4 moe": (
        wrapped(
            GEMMA4_MOE | _TEXT | {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
            _GEMMA4_VISION,
        ),
        _GEMMA4,
        "<image>",
    ),
    "qwen2_vl": _qwen({"num_key_value_heads": 2}, QWEN2_VISION | {"hidden_size": 64}, [2, 3, 3]),
    "qwen2_5_vl": _qwen(
        {"num_key_value_heads": 2}, QWEN_VISION | {"window_size": 16, "fullatt_block_indexes": []}, [2, 3, 3]
    ),
    "qwen3_vl": _qwen(HEADS | {"num_hidden_layers": 3}, _DEEP, [4, 2, 2]),
    "qwen3_vl_moe": _qwen(
        HEADS | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}, _DEEP, [4, 2, 2]
    ),
    "qwen3_5": _qwen(QWEN3_5, QWEN_VISION, [2, 1, 1], partial_rotary_factor=0.5),
    "qwen3_5_moe": _qwen(QWEN3_5_MOE, QWEN_VISION, [2, 1, 1], partial_rotary_factor=0.5),
    "qwen4": _qwen(QWEN4, QWEN_VISION, [2, 1, 1], partial_rotary_factor=0.5),
    **dict.fromkeys(("qwen4_exp", "qwen4_moe"), _qwen(QWEN4_MOE, QWEN_VISION, [2, 1, 1], partial_rotary_factor=0.5)),
}


def _tokenizer(template):
    """Bytes, and two line breaks as one token, which an image's own may join."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: i for i, token in enumerate([*_SPECIAL, *alphabet, "ĊĊ"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("Ċ", "Ċ")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(_SPECIAL)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **_NAMED)


def save_vision_model(folder, family, **changes):
    """Returns the model and its processor."""
    config, (image_class, image_options, options), image_text = VISION_MODELS[family]
    model_type = family.split()[0]
    token = {"image_token_index" if model_type in ("llava", "gemma3") else "image_token_id": 3}
    model = save_family(folder, model_type, **config | token | changes)
    tokenizer, images = (
        _tokenizer(TEMPLATE.replace("IMAGE", image_text)),
        getattr(transformers, f"{image_class}Pil")(**image_options),
    )
    tokenizer.save_pretrained(folder)
    images.save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(options))

    name = transformers.models.auto.processing_auto.PROCESSOR_MAPPING_NAMES[model_type.replace("smolvlm", "idefics3")]
    kind = type(name, (getattr(transformers, name),), {"check_argument_for_proper_class": lambda *_: None})
    absent = dict.fromkeys({"video_processor", "feature_extractor"} & set(kind.get_attributes()))
    return model, kind(
        image_processor=images, tokenizer=tokenizer, chat_template=tokenizer.chat_template, **options | absent
    )


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def encoded(image, form="PNG", **options):
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(image if isinstance(image, bytes) else encoded(image)).decode()


def asking(*parts, role="user"):
    """A message of texts and images, in transformers' form."""
    typed = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part} for part in parts
    ]
    return {"role": role, "content": typed}
