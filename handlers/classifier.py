"""The handler behind `--handler classifier`."""

from tsllm.handlers.base import LLMHandler
from tsllm.protocols.predict.classifier import ClassifierService
from tsllm.protocols.served import Served
from tsllm.protocols.service import Service
from tsllm.settings import Settings


class ClassifierHandler(LLMHandler):
    """Answers a policy and a text with the probability of each label in the `labels` setting."""

    def check_settings(self, settings: Settings) -> None:
        settings.check_for_classifier()

    def make_service(self, served: Served) -> Service:
        return ClassifierService(served)
