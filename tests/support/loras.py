"""Random PEFT adapters."""

import copy

import torch
from peft import LoraConfig, get_peft_model


def save_lora(folder, model, seed=0, *, spread=0.1, **options):
    """Returns a copy of the model with the adapter on it."""
    torch.manual_seed(seed)
    config = LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | options)
    tuned = get_peft_model(copy.deepcopy(model), config)
    with torch.no_grad():
        for name, parameter in tuned.named_parameters():
            if "lora_B" in name:
                parameter.normal_(0, spread)
            elif parameter.requires_grad and "lora_A" not in name:  # biases, and modules that are trained whole
                parameter.add_(torch.randn_like(parameter) * spread)
    tuned.save_pretrained(folder)
    return tuned.eval()
