"""What a model is for: to generate, to embed or to rerank."""

from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.pooling.config import has_pooling, saved_task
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
    if saved := saved_task(folder):
        return saved if saved == "embed" or has_pooling(folder) else "generate"  # such a reranker answers yes or no
    is_encoder = str(config.get("model_type")) in _ENCODERS and not config.get("is_decoder")
    is_bare = (
        not name
        or name.endswith(("ForMaskedLM", "ForPreTraining"))
        or (name.endswith("Model") and "LMHead" not in name)
    )
    return "embed" if is_encoder and is_bare else "generate"


def head_of(checkpoint: Checkpoint, settings: Settings) -> str:
    """The task of the transformer itself, which decides the head that its weights have."""
    task, folder = task_of(checkpoint, settings), checkpoint.folder
    return "embed" if task == "rerank" and saved_task(folder) == task and has_pooling(folder) else task


def count_labels(checkpoint: Checkpoint) -> object:
    labels = checkpoint.config.get("id2label")
    return len(labels) if isinstance(labels, dict) else checkpoint.config.get("num_labels", 2)
