"""Tiny vision-language models, and the two GGUF files that llama.cpp's converters made of each.

To make gguf_vision.tar.xz again, with a checkout of llama.cpp:

    PYTHONPATH=tests:LLAMA_CPP:LLAMA_CPP/gguf-py python -m support.gguf_vision LLAMA_CPP
"""

import json
import runpy
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from support.families import (
    CLIP,
    GEMMA4,
    GEMMA4_MOE,
    HEADS,
    QWEN3_5,
    QWEN3_5_MOE,
    QWEN4_MOE,
    QWEN_VISION,
    VISION,
    save_family,
    wrapped,
)
from support.gguf_samples import convert, pack, sample_tokenizer, with_fixed_weights
from support.vision_models import TEMPLATE

RECORDED = Path(__file__).with_suffix(".tar.xz")

_TOKENS = ["<turn>", "<end>", "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_TOKENS += ["<start_of_image>", "<end_of_image>", "<image_soft_token>", "<|image|>", "<|image>", "<image|>"]
_TOKENS += ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>", "<|video|>"]
_TOKENS += ["<|audio>", "<audio|>", "<unused0>", "<unused1>"]
_TEXT = {"vocab_size": 211 + len(_TOKENS), "max_position_embeddings": 1024}
_ID = {token: 211 + index for index, token in enumerate(_TOKENS)}
_TOWER = VISION | {"intermediate_size": 32, "num_hidden_layers": 2, "image_size": 32}
_QWEN_TOWER = QWEN_VISION | {"depth": 3, "intermediate_size": 32, "patch_size": 4}
_GEMMA4_TOWER = _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 4, "position_embedding_size": 64}
_MEANS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
# What a file cannot say, and what the tests therefore set with mm_processor_kwargs to keep images small.
SMALLER = {"qwen": {"size": {"shortest_edge": 64, "longest_edge": 16384}}, "gemma4": {"max_soft_tokens": 70}}


def _qwen(text, vision, sections, **rope):
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections, **rope}}
    ids = {f"{name}_token_id": _ID[f"<|{name}|>"] for name in ("vision_start", "vision_end")}
    config = wrapped(text | _TEXT | rope, _QWEN_TOWER | vision, video_token_id=_ID["<|video_pad|>"], **ids)
    images = "Qwen2VL", {"patch_size": 4} | SMALLER["qwen"] | _MEANS
    return config, images, {}, {"image_token": "<|image_pad|>"}, "<|vision_start|><|image_pad|><|vision_end|>"


def _gemma4(text, **vision):
    tokens = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    tokens |= {"boa_token": "<|audio>", "eoa_token": "<audio|>"}
    images = "Gemma4", {"patch_size": 4} | SMALLER["gemma4"]
    return wrapped(text | _TEXT, _GEMMA4_TOWER | vision), images, {}, tokens, "<|image|>"


_DEEP = {"deepstack_visual_indexes": [1], "num_position_embeddings": 16}
_SHALLOW = _DEEP | {"deepstack_visual_indexes": []}
_ROUTED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_GEMMA3 = HEADS | {"num_hidden_layers": 6, "query_pre_attn_scalar": 16, "sliding_window": 24}
# By family: its configuration; its image processor's class and options; its processor's options; its tokens; and an
# image in its template.
SAMPLES = {
    "idefics3": (
        wrapped(HEADS | _TEXT | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}, _TOWER),
        ("Idefics3", {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}} | _MEANS),
        {"image_seq_len": 4},
        {"image_token": "<image>"},
        "<image>",
    ),
    "llava": (
        wrapped(HEADS | _TEXT | {"model_type": "llama"}, CLIP | _TOWER | {"num_hidden_layers": 3}),
        ("CLIP", {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}),
        {"patch_size": 8, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"},
        {"image_token": "<image>"},
        "<image>",
    ),
    "gemma3": (
        wrapped(_GEMMA3 | _TEXT, _TOWER, mm_tokens_per_image=4),
        ("Gemma3", {"size": {"height": 32, "width": 32}, "image_seq_length": 4}),
        {"image_seq_length": 4},
        {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        "<start_of_image>",
    ),
    "gemma4": _gemma4(GEMMA4 | {"vocab_size_per_layer_input": _TEXT["vocab_size"]}, use_clipped_linears=True),
    "gemma4 moe": _gemma4(
        GEMMA4_MOE | {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}, standardize=True
    ),
    "qwen2_vl": _qwen({"num_key_value_heads": 2}, {"embed_dim": 16, "hidden_size": 64}, [2, 3, 3]),
    "qwen2_5_vl": _qwen({"num_key_value_heads": 2}, {"fullatt_block_indexes": [1]}, [2, 3, 3]),
    "qwen3_vl": _qwen(HEADS, _DEEP, [4, 2, 2]),
    "qwen3_vl_moe": _qwen(HEADS | _ROUTED, _DEEP, [4, 2, 2]),
    "qwen3_5": _qwen(QWEN3_5, _SHALLOW, [2, 1, 1], partial_rotary_factor=0.5),
    "qwen3_5_moe": _qwen(QWEN3_5_MOE, _SHALLOW, [2, 1, 1], partial_rotary_factor=0.5),
    "qwen4_exp": _qwen(QWEN4_MOE, _SHALLOW, [2, 1, 1], partial_rotary_factor=0.5),
}


def sample_model(folder, name):
    """The model and its processor. Both are saved in `folder`."""
    config, (image_class, image_options), options, tokens, image_text = SAMPLES[name]
    family = name.split()[0]
    token = {"image_token_index" if family in ("llava", "gemma3") else "image_token_id": _ID[tokens["image_token"]]}
    model = save_family(folder, family, **config | token)
    hashes = {key: each.clone() for key, each in model.state_dict().items() if each.dtype == torch.int64}  # Qwen4's
    with_fixed_weights(model).load_state_dict(hashes, strict=False)
    for key, limit in model.state_dict().items():
        if not limit.ndim:  # of a product in Gemma 4's tower
            limit.fill_(-1.0 if key.endswith("min") else 1.0)
    model.save_pretrained(folder)

    tokenizer = sample_tokenizer()
    tokenizer.add_tokens(_TOKENS, special_tokens=True)
    template = TEMPLATE.replace("IMAGE", image_text)
    named = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"} | tokens
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer, chat_template=template, **named
    )
    images = getattr(transformers, f"{image_class}ImageProcessorPil")(**image_options)
    tokenizer.save_pretrained(folder)
    images.save_pretrained(folder)
    own = transformers.models.auto.processing_auto.PROCESSOR_MAPPING_NAMES[family]
    kind = type(own, (getattr(transformers, own),), {"check_argument_for_proper_class": lambda *_: None})
    absent = dict.fromkeys({"video_processor", "feature_extractor"} & set(kind.get_attributes()))
    return model, kind(image_processor=images, tokenizer=tokenizer, chat_template=template, **options | absent)


def _convert_llava(model, folder, path, checkout):
    """LLaVA 1.5 has a converter of its own, which takes a CLIP model and the projector apart."""
    tower = transformers.CLIPVisionConfig(**model.config.vision_config.to_dict())
    clip = transformers.CLIPModel(transformers.CLIPConfig(vision_config=tower.to_dict(), text_config=_TOWER))
    clip.vision_model.load_state_dict(model.model.vision_tower.state_dict())
    clip.save_pretrained(place := folder / "clip")
    (place / "vocab.json").write_text("{}")
    projector = {f"multi_modal_projector.{k}": v for k, v in model.model.multi_modal_projector.state_dict().items()}
    torch.save(projector, place / "llava.projector")
    transformers.CLIPProcessor.from_pretrained = lambda *_: None
    sys.argv[1:] = ["-m", str(place), "--llava-projector", str(place / "llava.projector"), "-o", str(place)]
    runpy.run_path(str(checkout / "tools/mtmd/legacy-models/convert_image_encoder_to_gguf.py"))
    return (place / "mmproj-model-f16.gguf").rename(path)


def _record(scratch, checkout):
    paths = []
    for name in SAMPLES:
        model, _ = sample_model(folder := scratch / name, name)
        stem = name.replace(" ", "-")
        if name.startswith(("gemma4", "qwen3")):  # as they are published
            tensors = {key: each.clone() for key, each in model.state_dict().items()}
            if name.startswith("gemma4"):
                del tensors["lm_head.weight"]
            save_file(tensors, folder / "model.safetensors")
        if name == "gemma3":
            tensors = load_file(folder / "model.safetensors")
            tensors = {key.replace("vision_tower.", "vision_tower.vision_model."): v for key, v in tensors.items()}
            save_file(tensors, folder / "model.safetensors")
        options = {}
        if name == "qwen4_exp":  # the converter knows only the published spelling
            options["hparams"] = json.loads((folder / "config.json").read_text().replace("indexed_", "full_"))
        paths.append(convert(folder, scratch / f"{stem}.gguf", **options))
        target = scratch / f"mmproj-{stem}.gguf"
        paths.append(
            _convert_llava(model, folder, target, checkout) if name == "llava" else convert(folder, target, mmproj=True)
        )
    pack(RECORDED, paths)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        _record(Path(temporary), Path(sys.argv[1]))
