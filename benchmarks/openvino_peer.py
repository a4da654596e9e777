"""Runs jobs from standard input on OpenVINO GenAI, in this process. Usage: openvino_peer.py MODEL.gguf CLIENTS"""

import json
import sys
import time
from typing import Any

import openvino_genai as genai


def run(pipeline: Any, jobs: list[tuple[str, int]], clients: int, first_id: int) -> list[dict[str, float]]:
    tokenizer, waiting = pipeline.get_tokenizer(), list(enumerate(jobs, first_id))
    running: list[tuple[Any, dict[str, float]]] = []
    timings = []
    while waiting or running:
        while waiting and len(running) < clients:
            request_id, (prompt, new_tokens) = waiting.pop(0)
            sent, ids = time.perf_counter(), tokenizer.encode(prompt).input_ids
            config = genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True, apply_chat_template=False)
            timing = {"sent": sent, "prompt_tokens": ids.shape[1], "output_tokens": new_tokens}
            running.append((pipeline.add_request(request_id, ids, config), timing))
        pipeline.step()
        for handle, timing in list(running):
            if handle.get_status() != genai.GenerationStatus.RUNNING:
                timing["output_tokens"] = len(handle.read_all()[0].generated_ids)
                timings.append(timing | {"finished": time.perf_counter()})
                running.remove((handle, timing))
    return timings


def main() -> None:
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size = 2  # GB
    scheduler.enable_prefix_caching = True
    pipeline = genai.ContinuousBatchingPipeline(sys.argv[1], scheduler, "CPU")
    run(pipeline, [("Warm up " * 200, 4)], 1, 0)
    print(json.dumps(run(pipeline, json.load(sys.stdin), int(sys.argv[2]), 1)))


if __name__ == "__main__":
    main()
