"""Random prediction heads under their published names, and what transformers computes with them."""

import copy

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from support.families import BASE, GEMMA4

_QWEN = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "post_norm": "norm"}


def randomize(module, seed=1):
    torch.manual_seed(seed)
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            is_scale = tensor.ndim == 1 and "bias" not in name
            tensor.add_(torch.randn_like(tensor) * 0.2) if is_scale else tensor.normal_(0, 0.15)


class Mtp:
    """Adds a multi-token prediction layer to a saved model."""

    def __init__(self, folder, model):
        self.model = model = copy.deepcopy(model)
        config = model.config.get_text_config()
        config.num_mtp_layers, config.mtp_layer_types = 1, ["full_attention"]
        config.mtp_mlp_layer_types = ["sparse"] if hasattr(config, "mlp_layer_types") else None
        self.head = MtpModel(model, 1).eval()
        randomize(self.head.layers)
        tensors = {}
        for name, tensor in self.head.layers[0].state_dict().items():
            part, _, rest = name.partition(".")
            if config.model_type.startswith("qwen"):
                tensors[f"mtp.layers.0.{rest}" if part == "mtp_block" else f"mtp.{_QWEN[part]}.{rest}"] = tensor
            else:
                decoder = "model" if config is model.config else "model.language_model"
                own = rest if part == "mtp_block" else name.replace("post_norm", "shared_head.norm")
                tensors[f"{decoder}.layers.{config.num_hidden_layers}.{own}"] = tensor
        self.tensors = _one_expert_at_a_time(tensors)
        save_file(load_file(folder / "model.safetensors") | self.tensors, folder / "model.safetensors")

    @torch.no_grad()
    def logits(self, tokens, drafted):
        """For the token after those that have been drafted."""
        ids = torch.tensor([[*tokens, *drafted]])
        states = self.model.get_decoder()(ids[:, : len(tokens) - 1], use_cache=False).last_hidden_state
        for end in range(len(tokens), ids.shape[1] + 1):
            positions = torch.arange(1, end)[None]
            if self.model.config.model_type.startswith(("qwen3_5", "qwen4", "glm4v")):  # three axes, and the text's
                positions = positions.expand(4, 1, -1)
            last = self.head.forward_layer(0, states, positions, None, input_ids=ids[:, 1:end])[:, -1:]
            states = torch.cat([states, last], 1)
        return self.head.shared_head(last)[0, 0].numpy()


def _one_expert_at_a_time(tensors):
    published = {}
    for name, tensor in tensors.items():
        if ".experts." not in name:
            published[name] = tensor.clone()
            continue
        module, _, own = name.rpartition(".")
        parts = ("gate_proj", "up_proj") if own == "gate_up_proj" else (own,)
        for number, expert in enumerate(tensor):
            for part, rows in zip(parts, expert.chunk(len(parts)), strict=True):
                published[f"{module}.{number}.{part}.weight"] = rows.clone()
    return published


class Assistant:
    """Saves an assistant for a Gemma 4 model. It is narrower than the model, and has fewer heads."""

    def __init__(self, folder, model, *, clusters=0, **changes):
        self.model, own = model, model.config.get_text_config()
        text = BASE | GEMMA4 | {"hidden_size": 40, "num_attention_heads": 2, "vocab_size": own.vocab_size}
        text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "model_type": own.model_type}
        text |= {"num_hidden_layers": 3, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]} | changes
        options = {"use_ordered_embeddings": True, "num_centroids": clusters, "centroid_intermediate_top_k": 3}
        config = AutoConfig.for_model(
            own.model_type.replace("text", "assistant"),
            text_config=text,
            backbone_hidden_size=own.hidden_size,
            **options if clusters else {},
        )
        self.head = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
        randomize(self.head)
        if clusters:
            self.head.masked_embedding.token_ordering.copy_(torch.randperm(own.vocab_size))
        self.head.save_pretrained(folder)

    @torch.no_grad()
    def logits(self, tokens, drafted):
        ids, decoder = torch.tensor([tokens[:-1]]), self.model.get_decoder()
        output = decoder(ids, use_cache=False, return_shared_kv_states=True)
        state, shared = output.last_hidden_state[:, -1:], dict(output.shared_kv_states)
        window = decoder.config.sliding_window  # which is as much as the model's cache gives while it decodes
        shared["sliding_attention"] = tuple(each[:, :, -window:] for each in shared["sliding_attention"])
        for token in (tokens[-1], *drafted):
            inputs = torch.cat([decoder.get_input_embeddings()(torch.tensor([[token]])), state], -1)
            output = self.head(
                inputs_embeds=inputs, position_ids=torch.tensor([[ids.shape[1]]]), shared_kv_states=shared
            )
            state = output.last_hidden_state
        return output.logits[0, 0].numpy()
