"""What a draft model gains, and what it costs where it cannot help. Each ratio is from runs that take turns."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from servers import build
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tsllm import LLM, SamplingParams

TOPICS = (
    "Write a short story about a lighthouse keeper.",
    "Explain how vaccines work.",
    "Write an essay on the value of public libraries.",
    "Describe a walk through a market town in autumn.",
    "Write a letter to a friend about learning to cook.",
)


def compare(name: str, plain: LLM, drafting: LLM, params: SamplingParams, clients: int = 1) -> None:
    ratios = []
    for turn, topic in enumerate(TOPICS):
        prompts = [plain.encode_chat([{"role": "user", "content": topic + " " * i}]) for i in range(clients)]
        seconds, tokens = {}, {}
        for llm in (plain, drafting)[:: (-1) ** turn]:
            start = time.perf_counter()
            tokens[llm] = [output.token_ids for output in llm.generate(prompts, params)]
            seconds[llm] = time.perf_counter() - start
        if tokens[plain] != tokens[drafting]:
            raise SystemExit("the draft changed the output")
        ratios.append(seconds[plain] / seconds[drafting])
    print(f"{name}: {statistics.median(ratios):.2f}x, from {min(ratios):.2f} to {max(ratios):.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("draft", help="likewise")
    parser.add_argument("--tokens", type=int, default=128, help="of one stream's replies")
    args = parser.parse_args()
    greedy = SamplingParams(max_tokens=args.tokens, temperature=0, ignore_eos=True)
    seeded = SamplingParams(max_tokens=args.tokens, temperature=0.7, seed=1, ignore_eos=True)
    with tempfile.TemporaryDirectory() as store:
        archive, useless = build(args.model, Path(store), quantization="int8").path, Path(store, "useless")
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.draft)).save_pretrained(useless)
        AutoTokenizer.from_pretrained(args.draft).save_pretrained(useless)
        with LLM(archive, speculation="none", enable_prefix_caching=False) as plain:
            with LLM(archive, speculative_model=args.draft, enable_prefix_caching=False) as drafting:
                compare("one stream, greedy", plain, drafting, greedy)
                compare("one stream, sampled with a seed", plain, drafting, seeded)
                compare("16 streams", plain, drafting, SamplingParams(max_tokens=24, temperature=0), clients=16)
            with LLM(archive, speculative_model=str(useless), enable_prefix_caching=False) as drafting:
                compare("one stream, with a draft of random weights", plain, drafting, greedy)


if __name__ == "__main__":
    main()
