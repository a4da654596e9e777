"""An image classifier's handler, as TorchServe's users write one. It also reports what reached it."""

import io

import numpy as np
import torch
from PIL import Image
from ts.torch_handler.base_handler import BaseHandler
from ts.utils.util import PredictionException


class Classifier(BaseHandler):
    def handle(self, data, context):
        if context.get_request_header(0, "X-Report"):
            return [self._report(data[0], context)]
        return super().handle(data, context)

    def preprocess(self, data):
        try:
            images = [Image.open(io.BytesIO(row.get("data") or row.get("body"))).convert("RGB") for row in data]
        except OSError:
            raise PredictionException("That is no image.", 422) from None
        return torch.stack(
            [torch.from_numpy(np.array(image.resize((16, 16)))).permute(2, 0, 1) / 255 for image in images]
        )

    def postprocess(self, data):
        version = self.context.manifest["model"]["modelVersion"]
        rows = data.softmax(1).tolist()
        return [{"version": version} | {self.mapping[str(i)]: round(p, 4) for i, p in enumerate(row)} for row in rows]

    def explain_handle(self, data_preprocess, raw_data):
        return [{"brightness": round(image.mean().item(), 4)} for image in data_preprocess]

    def describe_handle(self):
        return {"labels": len(self.mapping)}

    def _report(self, row, context):
        wanted = context.get_request_header(0, "X-Report")
        if wanted == "crash":
            raise KeyError("on purpose")
        context.set_response_status(201, "", 0)
        context.set_response_header(0, "X-Echo", wanted)
        if wanted == "bytes":
            context.set_response_content_type(0, "image/png")
            return bytes(row["body"])
        names = ("X-User", "Content-Encoding", "Authorization", "url_path")
        headers = {name: context.get_request_header(0, name) for name in names}
        return {"row": repr(sorted(row.items())), "batch": context.system_properties["batch_size"], **headers}
