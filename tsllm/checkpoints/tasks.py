"""What a model is for: to generate, to embed or to rerank."""

from tsllm.checkpoints.folder import Checkpoint
from tsllm.files import read_json
from tsllm.settings import Settings

# Encoders that are embedders even with no files of sentence-transformers.
_ENCODERS = frozenset(
    {"albert", "bert", "camembert", "deberta", "deberta-v2", "distilbert", "electra", "modernbert", "mpnet"}
    | {"nomic_bert", "roberta", "xlm-roberta"}
)


def task_of(checkpoint: Checkpoint, settings: Settings) -> str:
    """The task setting, or else what the files show. Any model of no known kind is tried as a generator."""
    if settings.task != "auto":
        return settings.task
    config, folder = checkpoint.config, checkpoint.folder
    classes = config.get("architectures")
    name = str(classes[0]) if classes and isinstance(classes, list) else ""
    if name.endswith("ForSequenceClassification") and count_labels(checkpoint) == 1:
        return "rerank"
    if (folder / "modules.json").exists():
        kind = read_json(folder / "config_sentence_transformers.json", optional=True).get("model_type")
        return "generate" if kind == "CrossEncoder" else "embed"  # the former answers yes or no
    is_encoder = str(config.get("model_type")) in _ENCODERS and not config.get("is_decoder")
    is_bare = (
        not name
        or name.endswith(("ForMaskedLM", "ForPreTraining"))
        or (name.endswith("Model") and "LMHead" not in name)
    )
    return "embed" if is_encoder and is_bare else "generate"


def head_of(checkpoint: Checkpoint, settings: Settings) -> str:
    """The task of the transformer itself, which decides the head that its weights have."""
    return task_of(checkpoint, settings)


def count_labels(checkpoint: Checkpoint) -> object:
    labels = checkpoint.config.get("id2label")
    return len(labels) if isinstance(labels, dict) else checkpoint.config.get("num_labels", 2)
