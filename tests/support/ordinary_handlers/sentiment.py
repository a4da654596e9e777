"""A sentiment model's handler, as TorchServe's users write one."""

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from ts.torch_handler.base_handler import BaseHandler


class Sentiment(BaseHandler):
    def initialize(self, context):
        folder = context.system_properties["model_dir"]
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.model = AutoModelForSequenceClassification.from_pretrained(folder).eval()

    def preprocess(self, data):
        bodies = [row.get("data") or row.get("body") for row in data]
        texts = [body["instances"][0] if isinstance(body, dict) else body for body in bodies]
        texts = [text if isinstance(text, str) else text.decode() for text in texts]
        return self.tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False)

    @torch.inference_mode()
    def inference(self, data):
        return self.model(**data).logits.softmax(1)

    def postprocess(self, data):
        return [
            {"label": self.model.config.id2label[row.argmax().item()], "score": round(row.max().item(), 4)}
            for row in data
        ]
