"""A handler of a vision-language model, whose methods, hook and tower do not end if a request asks so."""

import time

from tsllm import SamplingParams
from tsllm.handlers import GenerationHandler
from tsllm.work.cancellation import current_work

ENDLESS_PIXEL_VALUES = 5000  # of an image on which the tower runs again and again


def spin():
    while True:
        pass


class Runaway(GenerationHandler):
    response_timeout = 2

    def initialize(self, context):
        super().initialize(context)
        tower = self.model.image_encoder._tower

        def embed(inputs, once=tower.embed):
            while inputs["pixel_values"].size > ENDLESS_PIXEL_VALUES:
                once(inputs)
            return once(inputs)

        tower.embed = embed

    def edit_prompt(self, prompt):
        return spin() if prompt == "spin" else prompt

    def preprocess(self, data):
        return data[0]["body"]["do"]

    def inference(self, name):
        return [getattr(self, f"do_{name}")()]

    def do_spin(self):
        spin()

    def do_spin_in_a_stream(self):
        yield "a"
        while True:
            current_work.get().handler_seconds = 0  # so that only a hang-up can end it

    def do_sleep(self):
        time.sleep(1e6)

    def do_stream_slowly(self):
        for _ in range(5):
            time.sleep(0.5)
            yield "a"

    def do_generate_for_long(self):
        ends = time.monotonic() + 2.5
        while time.monotonic() < ends:
            self.llm.generate(["Hi"] * 4, SamplingParams(max_tokens=200, ignore_eos=True))
        return "done"
