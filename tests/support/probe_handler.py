"""A GenerationHandler that does whatever its request's `do` names."""

import sys
import time

from ts.handler_utils.utils import send_intermediate_predict_response
from ts.utils.util import PredictionException

from tsllm import SamplingParams
from tsllm.handlers import GenerationHandler, RequestCancelled

FEW = SamplingParams(max_tokens=4, temperature=0)
ENDLESS = SamplingParams(max_tokens=30_000, ignore_eos=True)


class Probe(GenerationHandler):
    def initialize(self, context):
        super().initialize(context)
        self.section = context.model_yaml_config["handler"]
        self.warm_text = self.llm.generate("Hi", FEW)[0].text
        self.cancelled = 0

    def preprocess(self, data):
        body = data[0]["body"]
        if not isinstance(body, dict) or "do" not in body:
            return None, super().preprocess(data)
        time.sleep(body.get("sleep", 0))
        return body["do"], body

    def inference(self, data):
        name, body = data
        return getattr(self, f"do_{name}")(body) if name else super().inference(body)

    def do_describe(self, body):
        context = self.context
        context.set_response_status(201, "", 0)
        context.set_response_header(0, "X-Echo", body.get("echo", ""))
        context.metrics.add_counter("ProbeCalls", 1)
        headers = {name.lower(): value for name, value in context.get_all_request_header(0).items()}
        is_warm = self.llm.generate("Hi", FEW)[0].text == self.warm_text
        reply = {"section": self.section, "ids": len(context.request_ids), "warm": is_warm, "cancelled": self.cancelled}
        return [reply | {"user": headers.get("x-user"), "path": headers.get("url_path")}]

    def do_refuse(self, body):
        self.llm.generate("Hi", FEW)
        raise PredictionException("Not that.", 422)

    def do_crash(self, body):
        sys.exit("no more")

    def do_two(self, body):
        return [1, 2]

    def do_stream(self, body):
        self.context.set_response_content_type(0, "text/event-stream")
        return [({"piece": piece} for piece in self.llm.stream("Hi", FEW))]

    def do_intermediate(self, body):
        for piece in "ab":
            send_intermediate_predict_response([piece], self.context.request_ids, "", 200, self.context)
        return ["c"]

    def do_break_off(self, body):
        return [(str(1 // number) for number in (1, 0))]

    def do_endless(self, body):
        def pieces():
            try:
                yield from self.llm.stream("Hi", ENDLESS) if body["stream"] else self.llm.generate("Hi", ENDLESS)
            except (RequestCancelled, GeneratorExit):
                self.cancelled += 1
                raise

        return [pieces()]
