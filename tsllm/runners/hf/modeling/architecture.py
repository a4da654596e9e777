"""A model's modules without their weights, and what its configuration implies."""

import contextlib
import copy
import math
import re
import threading
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel

from tsllm.checkpoints.folder import MAX_LAYERS, Checkpoint
from tsllm.checkpoints.labels import HEAD_TOKENS
from tsllm.errors import OTHER_MODELS, ModelError, shown
from tsllm.models.aliases import known_class, known_type

_OTHER_TASK = re.compile(r"For(?!CausalLM|ConditionalGeneration|MultimodalLM)[A-Z]")
_LENGTH_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_PROJECTOR = re.compile(r"(model\.)?(multi_modal_projector|mm_projector|connector|embed_vision|embed_audio)")
_AUTO_CLASSES = {  # by head, each with its table of classes' names
    "generate": ("AutoModelForCausalLM", "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES"),
    "embed": ("AutoModel", "MODEL_MAPPING_NAMES"),
    "tokens": ("AutoModelForCausalLM", "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES"),
    "classify": ("AutoModelForSequenceClassification", "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES"),
}
_WRAPPERS_TABLE = "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES"
_LARGEST_BUFFER = 1 << 26  # in numbers
_UNLIMITED_POSITIONS = 1 << 17  # for models that name no limit


class Architecture:
    """`model` has its parameters on the meta device, and has lost its vision and audio towers."""

    def __init__(
        self, checkpoint: Checkpoint, *, trust_remote_code: bool, dtype: str = "float32", task: str = "generate"
    ) -> None:
        self.task = task
        self.dtype: torch.dtype = getattr(torch, dtype)
        options: dict[str, Any] = {"trust_remote_code": trust_remote_code}
        _check_code(checkpoint.config, *_AUTO_CLASSES[task], trusted=trust_remote_code)
        with explained():
            config = _config(checkpoint, trusted=trust_remote_code)
            is_causal = task in ("generate", "tokens")
            factory = _factory(config, trusted=trust_remote_code) if is_causal else _pooling_factory(config, task)
            options |= {"dtype": self.dtype, "attn_implementation": "eager", "experts_implementation": "eager"}
            with weightless():
                self.model: Any = factory.from_config(config, **options).eval()
                if task == "tokens":
                    _narrow_lm_head(self.model, len(checkpoint.config.get(HEAD_TOKENS) or ("yes", "no")))
            self.text_config = self.model.config.get_text_config()
            self.vocab_size: int = self.text_config.vocab_size
            self.max_positions, self.rope_switch = _lengths(self.text_config)
        self.name = type(self.model).__name__
        self.dropped = _drop_towers(self.model)
        if task == "embed" and hasattr(self.model, "pooler"):  # which many checkpoints lack, and no embedder uses
            self.model.pooler = None
            self.dropped.append("pooler")
        if isinstance(padding := getattr(getattr(self.model.base_model, "embeddings", None), "padding_idx", None), int):
            self.max_positions -= (padding + 1) * (
                task != "generate"
            )  # as in RoBERTa, positions are counted from there

    @property
    def kv_shape(self) -> tuple[int, int, int]:
        """Layers, KV heads and their size, as far as the configuration tells. Only a forward tells for sure."""

        def number(*keys: str) -> int:
            values = (vars(self.text_config).get(self.text_config.attribute_map.get(key, key)) for key in keys)
            return next((value for value in values if isinstance(value, int) and value > 0), 0)

        heads = number("num_attention_heads") or 1
        size = number("qk_head_dim", "head_dim") or number("hidden_size") // heads
        return number("num_hidden_layers") or 1, number("num_key_value_heads") or heads, size or 1

    @property
    def layer_kinds(self) -> set[str]:
        return set(getattr(self.text_config, "layer_types", None) or ())


@contextlib.contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # a configuration is checked by running the model's code on it
        reason = " ".join(str(error).split())[:400]
        raise ModelError(
            f"transformers {transformers.__version__} cannot make a model of config.json: "
            f"{type(error).__name__}: {reason}"
        ) from None


def _config(checkpoint: Checkpoint, *, trusted: bool) -> Any:
    given = checkpoint.config
    if (family := known_type(given)) == given.get("model_type") or (trusted and given.get("auto_map")):
        return AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=trusted)
    return transformers.CONFIG_MAPPING[family].from_dict(copy.deepcopy(given) | {"model_type": family})


def _check_code(config: dict[str, Any], auto_class: str, names_table: str, *, trusted: bool) -> None:
    """Many models still carry the code that they needed before transformers had a class of the same name."""
    from transformers.models.auto import modeling_auto

    family, own = known_type(config), config.get("auto_map")
    reference = str(own.get(auto_class, "")) if isinstance(own, dict) else ""
    if reference and trusted:
        if "--" in reference:
            raise ModelError(
                f"The model's code is in another repository ({shown(reference)}). Copy it beside config.json."
            )
    elif reference and known_class(reference) not in (
        getattr(modeling_auto, table).get(family) for table in (names_table, _WRAPPERS_TABLE)
    ):
        raise ModelError(
            f"This model brings code of its own ({shown(reference)}), which would run with your rights. "
            "Read it, then pass --trust-remote-code (trust_remote_code=True)."
        )
    elif family not in transformers.CONFIG_MAPPING:
        raise ModelError(
            f"transformers {transformers.__version__} does not know the model_type {shown(config.get('model_type'))}. "
            + ("Upgrade transformers." if config.get("model_type") else OTHER_MODELS)
        )
    if isinstance(layers := config.get("num_hidden_layers"), int) and layers > MAX_LAYERS:
        raise ModelError(f"num_hidden_layers is {layers}, and the limit is {MAX_LAYERS}.")


def _factory(config: Any, *, trusted: bool) -> Any:
    name = (config.architectures or [config.model_type])[0]
    if not getattr(config, "is_encoder_decoder", False) and not _OTHER_TASK.search(name):
        own = trusted and "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
        if own or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return AutoModelForCausalLM
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return AutoModelForImageTextToText
    raise ModelError(
        f"The architecture {shown(name)} is not a causal language model, an embedder, a reranker or a text classifier, "
        f"which are what `tsllm build` takes. {OTHER_MODELS}"
    )


def _narrow_lm_head(model: Any, outputs: int) -> None:
    """To the rows that loading/token_head.py leaves. The model's own code still scales or caps the logits."""
    head = getattr(model, "lm_head", None)
    if not isinstance(head, nn.Linear):
        raise ModelError(f"{type(model).__name__} has no plain lm_head, from which the score of an answer would come.")
    model.lm_head = nn.Linear(head.in_features, outputs, head.bias is not None, dtype=head.weight.dtype)


def _pooling_factory(config: Any, task: str) -> Any:
    is_half = task == "embed" and (
        getattr(config, "is_encoder_decoder", False) or config.model_type in ("t5", "mt5", "umt5")
    )
    return getattr(transformers, "AutoModelForTextEncoding" if is_half else _AUTO_CLASSES[task][0])


@contextlib.contextmanager
def weightless() -> Iterator[None]:
    """Parameters go to the meta device as they are made. Buffers, such as RoPE's, keep their values."""
    thread = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if parameter.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(parameter.to("meta"), requires_grad=False)

    with (
        nn.modules.module.register_module_parameter_registration_hook(to_meta),
        torch.random.fork_rng([]),
        _Unallocated(),
    ):
        yield


class _Unallocated(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """One layer's experts can be more than the host would even reserve, so large blanks start on the meta device."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.empty, torch.zeros, torch.randn) and args:
            shape = args[0] if isinstance(args[0], tuple | list) else args
            if math.prod(shape) > _LARGEST_BUFFER and (func is torch.empty or len(shape) == 3):
                kwargs = kwargs | {"device": "meta"}
        return func(*args, **kwargs)


def _drop_towers(model: Any) -> list[str]:
    """Returns the names of the modules that only images and sound pass through."""
    config = model.config
    others = {type(getattr(config, key, None)) for key in config.sub_configs if re.search("vis|audio|vq", key)}
    dropped: list[str] = []
    for name, module in list(model.named_modules()):
        tower = isinstance(module, PreTrainedModel) and type(module.config) in others
        if (tower or _PROJECTOR.fullmatch(name)) and not any(name.startswith(f"{outer}.") for outer in dropped):
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, None)
            dropped.append(name)
    if hasattr(model.base_model, "image_newline"):
        model.base_model.image_newline = None
        dropped.append(f"{model.base_model_prefix}.image_newline")
    return dropped


def _lengths(config: Any) -> tuple[int, int | None]:
    """The most positions, and the length past which LongRoPE gives every position other frequencies."""
    limits = (getattr(config, key, None) for key in _LENGTH_KEYS)
    length = next((limit for limit in limits if isinstance(limit, int) and limit > 0), _UNLIMITED_POSITIONS)
    switch = None
    given = getattr(config, "rope_parameters", None) or {}
    for rope in [value for value in given.values() if isinstance(value, dict)] or [given]:
        trained = rope.get("original_max_position_embeddings") or length
        if rope.get("rope_type") == "yarn":
            length = max(length, int(trained * (rope.get("factor") or 1)))
        elif rope.get("rope_type") == "longrope" and trained < length:
            switch = trained
    return min(length, 1 << 24), switch
