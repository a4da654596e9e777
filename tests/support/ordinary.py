"""Ordinary archives, written by torch-model-archiver."""

import json
from pathlib import Path

import torch
from model_archiver.model_archiver import ModelArchiver
from model_archiver.model_archiver_config import ModelArchiverConfig

HANDLERS = Path(__file__).with_name("ordinary_handlers")


def archive(target, name, version, handler, **options):
    """The archiver names the file after the model, so it is renamed to `target`."""
    config = ModelArchiverConfig(name, str(handler), version, export_path=str(target.parent), force=True, **options)
    ModelArchiver.generate_model_archive(config)
    return (target.parent / f"{name}.mar").rename(target)


def archive_of_code(target, name, version="1.0", code="def handle(data, context):\n    return data\n", yaml=None):
    """One with a handler and no weights."""
    (sources := target.parent.with_name(f"sources-{target.stem}")).mkdir()
    (sources / "handler.py").write_text(code)
    if yaml:
        (sources / "model.yaml").write_text(yaml)
    return archive(target, name, version, sources / "handler.py", config_file=yaml and str(sources / "model.yaml"))


def archive_classifier(target, sources, version):
    """A small convolutional network in TorchScript, whose weights depend on the version."""
    torch.manual_seed(int(float(version)))
    layers = torch.nn.Conv2d(3, 4, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(4 * 14 * 14, 3)
    torch.jit.script(torch.nn.Sequential(*layers)).save(sources / "model.pt")
    (labels := sources / "index_to_name.json").write_text(json.dumps({"0": "cat", "1": "dog", "2": "fox"}))
    files = {"serialized_file": str(sources / "model.pt"), "extra_files": str(labels)}
    return archive(target, "animals", version, HANDLERS / "classifier.py", **files)


def archive_sentiment(target, sources):
    """A tiny random DistilBERT, with a YAML that asks for one worker and batches of two."""
    from transformers import DistilBertConfig, DistilBertForSequenceClassification, DistilBertTokenizer

    torch.manual_seed(0)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "good", "bad", "film", "cafe"]
    sizes = {"dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2, "vocab_size": len(words)}
    config = DistilBertConfig(id2label={0: "NEGATIVE", 1: "POSITIVE"}, initializer_range=0.5, **sizes)
    DistilBertForSequenceClassification(config).save_pretrained(saved := sources / "sentiment")
    DistilBertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(saved)
    (yaml := sources / "sentiment.yaml").write_text("minWorkers: 1\nmaxWorkers: 2\nbatchSize: 2\nmaxBatchDelay: 5\n")
    files = {"extra_files": ",".join(map(str, saved.iterdir())), "config_file": str(yaml)}
    return archive(target, "sentiment", "1.0", HANDLERS / "sentiment.py", **files)
