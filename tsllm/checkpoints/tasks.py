"""What a model is for: to generate, to embed, to rerank or to classify."""

from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.labels import HEAD_TOKENS, count_labels
from tsllm.checkpoints.pooling.config import has_pooling, logit_score_tokens, saved_task
from tsllm.errors import SettingsError
from tsllm.settings import Settings

# Encoders that are embedders even with no files of sentence-transformers.
_ENCODERS = frozenset(
    {"albert", "bert", "camembert", "deberta", "deberta-v2", "distilbert", "electra", "modernbert", "mpnet"}
    | {"nomic_bert", "roberta", "xlm-roberta", "gte", "new", "embedding_gemma2", "embedding_gemma2_text"}
)
_CLASSIFIER = "ForSequenceClassification"
_LANGUAGE_MODELS = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")


def task_of(checkpoint: Checkpoint, settings: Settings) -> str:
    """The task setting, or else what the files show. Any model of no known kind is tried as a generator."""
    if settings.task != "auto":
        return settings.task
    config, folder, name = checkpoint.config, checkpoint.folder, _class_name(checkpoint)
    if name.endswith(_CLASSIFIER):
        return "rerank" if count_labels(config) == 1 else "classify"
    if settings.classifier_from_token or HEAD_TOKENS in config:
        return "rerank"
    if saved := saved_task(folder):
        # An archive with its whole LM head was built as a generator, and stays one.
        answers = not is_built(checkpoint) and logit_score_tokens(folder)
        return saved if saved == "embed" or has_pooling(folder) or answers else "generate"
    is_encoder = str(config.get("model_type")) in _ENCODERS and not config.get("is_decoder")
    is_bare = (
        not name
        or name.endswith(("ForMaskedLM", "ForPreTraining"))
        or (name.endswith("Model") and "LMHead" not in name)
    )
    return "embed" if (is_encoder or config.get("use_bidirectional_attention") is True) and is_bare else "generate"


def head_of(checkpoint: Checkpoint, settings: Settings) -> str:
    """The head that the transformer's weights have.

    - generate: the LM head.
    - embed: none.
    - classify: a sequence classification head, which in a reranker has one label.
    - tokens: the LM head's rows for a few tokens, such as "yes" and "no".
    """
    task, folder, name = task_of(checkpoint, settings), checkpoint.folder, _class_name(checkpoint)
    if task in ("generate", "embed"):
        head = task
    elif saved_task(folder) == "rerank" and has_pooling(folder):
        head = "embed"
    elif HEAD_TOKENS in checkpoint.config or (settings.classifier_from_token and not name.endswith(_CLASSIFIER)):
        head = "tokens"
    else:  # with one label in its config, a language model has been given a head, as by an adapter
        is_causal = (
            name.endswith(_LANGUAGE_MODELS) if name else str(checkpoint.config.get("model_type")) not in _ENCODERS
        )
        is_language_model = is_causal and count_labels(checkpoint.config) != 1
        head = "tokens" if is_language_model or logit_score_tokens(folder) else "classify"
    if settings.classifier_from_token and head != "tokens":
        raise SettingsError("classifier_from_token is for a causal language model whose task is rerank or classify.")
    if HEAD_TOKENS in checkpoint.config and head == "generate":
        raise SettingsError("task is generate, and these weights have lost their LM head. Start from the original.")
    return head


def may_also_generate(checkpoint: Checkpoint, settings: Settings) -> bool:
    """Whether only its files make it a reranker, and it still has its whole LM head."""
    is_open = settings.task == "auto" and not settings.classifier_from_token and HEAD_TOKENS not in checkpoint.config
    return is_open and head_of(checkpoint, settings) == "tokens"


def is_built(checkpoint: Checkpoint) -> bool:
    """Whether it is an archive's. Its build has checked it, unless that was before these checks: it opens as it did."""
    return checkpoint.has_final_tokenizer and type(checkpoint) is Checkpoint


def _class_name(checkpoint: Checkpoint) -> str:
    classes = checkpoint.config.get("architectures")
    return str(classes[0]) if classes and isinstance(classes, list) else ""
