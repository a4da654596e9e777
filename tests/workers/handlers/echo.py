"""An ordinary handler that tells what it was given, or does what the header X-Do names."""

import hashlib
import os
import sys
import time

import torch
from ts.handler_utils.utils import send_intermediate_predict_response
from ts.torch_handler.base_handler import BaseHandler
from ts.utils.util import PredictionException


class Echo(BaseHandler):
    def initialize(self, context):
        self.calls = 0

    def preprocess(self, data):
        self.calls += 1
        return data

    def inference(self, data):
        context = self.context
        return getattr(self, f"do_{context.get_request_header(0, 'X-Do') or 'echo'}")(data, context)

    def postprocess(self, data):
        return data

    def explain_handle(self, data, raw):
        return [{"explained": True}]

    def describe_handle(self):
        return {"described": True}

    def do_echo(self, data, context):
        def told(value):
            return hashlib.sha256(value).hexdigest() if isinstance(value, bytearray) else value

        replies = []
        for index, row in enumerate(data):
            headers = context.get_all_request_header(index)
            context.set_response_status(201, "Made", index)
            context.set_response_header(index, "X-Reply", headers.get("X-Ask", ""))
            fields = {name: [type(value).__name__, told(value), headers[name]] for name, value in row.items()}
            names = [context.model_name, context.manifest["model"]["modelName"], context.manifest["model"]["handler"]]
            replies.append(
                {"fields": fields, "names": names, "path": headers["url_path"], "yaml": context.model_yaml_config}
            )
        return replies

    def do_name(self, data, context):
        return [ascii(context.get_request_header(0, "X-Name"))]

    def do_bytes(self, data, context):
        context.set_response_content_type(0, "image/png")
        return [bytes(data[0]["body"])]

    def do_state(self, data, context):
        context.metrics.add_counter("EchoCalls", 1)
        state = {"batch": len(data), "calls": self.calls, "threads": torch.get_num_threads()}
        state |= {"version": context.manifest["model"]["modelVersion"], "engine": "tsllm.engine" in sys.modules}
        return [state | {"headers": sorted(context.get_all_request_header(0))}] * len(data)

    def do_stream(self, data, context):
        for piece in "ab":
            send_intermediate_predict_response([piece], context.request_ids, "", 200, context)
        return ["c"]

    def do_flood(self, data, context):
        while True:
            send_intermediate_predict_response(["x"], context.request_ids, "", 200, context)

    def do_wait(self, data, context):
        gate = context.get_request_header(0, "X-Gate")
        os.mkdir(gate)  # noqa: PTH102
        while os.path.exists(gate):  # noqa: PTH110
            time.sleep(0.01)
        return ["done"] * len(data)

    def do_refuse(self, data, context):
        raise PredictionException("Not that.", 422)

    def do_crash(self, data, context):
        raise ValueError("a client's secret")

    def do_fork_and_die(self, data, context):
        if os.fork() == 0:
            os.setsid()
            time.sleep(600)
        os._exit(3)
