"""A tiny configuration for each family that docs/models.md lists, and the runner that it must get."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tsllm import SamplingParams

BASE = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 211,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GQA = {"num_key_value_heads": 2}
HEADS = GQA | {"head_dim": 16}
WINDOW = {"sliding_window": 24}  # longer than any sequence of the check at load
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}
GEMMA4 = (
    HEADS
    | WINDOW
    | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "global_head_dim": 32,
        "vocab_size_per_layer_input": 211,
        "hidden_size_per_layer_input": 8,
    }
)
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 16, "patch_size": 8}
GEMMA4_MOE = GEMMA4 | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
GEMMA4_MOE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
QWEN3_5 = HEADS | {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
QWEN3_5 |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}

PACKED = {
    "cohere2": HEADS | MIXED,
    "deepseek_v3": MOE | {"num_key_value_heads": 4, "n_routed_experts": 4, "n_group": 2, "topk_group": 1,
                          "first_k_dense_replace": 1, "q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 8,
                          "qk_nope_head_dim": 16, "v_head_dim": 12},
    "gemma": HEADS,
    "gemma2": HEADS | MIXED | {"attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 4},
    "gemma3": {"text_config": BASE | HEADS | MIXED, "vision_config": VISION, "mm_tokens_per_image": 4},
    "gemma3_text": HEADS | MIXED,
    "gemma4_text": GEMMA4 | {"num_kv_shared_layers": 2},
    "gemma4_text moe": GEMMA4_MOE,
    "gemma4 moe": {"text_config": BASE | GEMMA4_MOE | {"use_bidirectional_attention": "vision"},
                   "vision_config": VISION | {"num_key_value_heads": 2, "head_dim": 8}},
    "glm4": HEADS,
    "gpt2": {},
    "gpt_bigcode": {},
    "gpt_neox": {},
    "gpt_oss": HEADS | MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gptj": {"rotary_dim": 8},
    "granite": GQA | {"attention_multiplier": 0.3, "logits_scaling": 2.0},
    "llama": HEADS | {"hidden_act": "gelu", "attention_bias": True},
    "llava": {"text_config": BASE | HEADS | {"model_type": "llama"},
              "vision_config": VISION | {"model_type": "clip_vision_model"}},
    "mistral3": {"text_config": BASE | HEADS | {"model_type": "mistral"}, "vision_config": VISION},
    "mixtral": HEADS | WINDOW | {"num_local_experts": 4},
    "olmo2": GQA,
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 32},
    "phi": {},
    "phi3": GQA | WINDOW,
    "phimoe": GQA | WINDOW | {"num_local_experts": 4},
    "qwen2_moe": GQA | MIXED | MOE | {"use_sliding_window": True, "num_experts": 4,
                                      "shared_expert_intermediate_size": 32},
    "qwen3_moe": HEADS | MOE | {"num_experts": 4},
    "qwen3_vl": {"text_config": BASE | HEADS | MROPE, "vision_config": QWEN_VISION},
    "smollm3": GQA | {"no_rope_layer_interval": 2},
    "starcoder2": GQA | WINDOW,
}  # fmt: skip
SEQUENTIAL = {
    "bloom": {},
    "falcon": {},
    "jamba": GQA | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 4},
    "lfm2": GQA | {"layer_types": ["conv", "full_attention"]},
    "llama4_text": HEADS | {"attention_chunk_size": 24, "num_local_experts": 4, "intermediate_size_mlp": 96,
                            "no_rope_layers": [1, 0], "floor_scale": 20},
    "mamba": {},
    "qwen3_5": {"text_config": BASE | QWEN3_5, "vision_config": QWEN_VISION},
    "qwen3_5_text": QWEN3_5,
}  # fmt: skip


def save_family(folder, family, **changes):
    """Returns the model that the files hold, with eager attention and experts."""
    options = (PACKED | SEQUENTIAL).get(family, {}) | changes
    config = AutoConfig.for_model(family.split()[0], **(options if "text_config" in options else BASE | options))
    factory = AutoModelForImageTextToText if "text_config" in options else AutoModelForCausalLM
    torch.manual_seed(0)
    model = factory.from_config(config, attn_implementation="eager", experts_implementation="eager")
    with torch.no_grad():
        for name, parameter in model.named_parameters():  # transformers leaves biases at 0 and norms at 1
            scales = parameter.ndim == 1 and "bias" not in name
            parameter.add_(torch.randn_like(parameter) * 0.1) if scales else parameter.normal_(0, 0.15)
    model.save_pretrained(folder)
    return model.eval()


def assert_serves_as(llm, model, tolerance=2e-4, lengths=(45, 70, 3)):
    """Prompts in chunks and in one batch, then decoding, against one eager forward of each whole sequence."""
    random = torch.Generator().manual_seed(1)
    prompts = [torch.randint(3, 200, (length,), generator=random).tolist() for length in lengths]
    params = SamplingParams(max_tokens=6, seed=0, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    errors = []
    for prompt, output in zip(prompts, llm.generate(prompts, params), strict=True):
        ids = torch.tensor(prompt + output.token_ids)
        with torch.no_grad():
            expected = model(ids[None], use_cache=False).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        got = torch.tensor([each.logprob for each in (*output.prompt_logprobs, *output.logprobs)])
        errors.append((got - expected).abs())
    # Rounding may send a token to another expert, so there the mean counts.
    error = torch.cat(errors).max() if tolerance < 0.01 else torch.cat(errors).mean()
    assert error < tolerance, error
