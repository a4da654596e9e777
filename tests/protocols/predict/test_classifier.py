import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.models import reference_logits
from tsllm import SamplingParams
from tsllm.errors import RequestError
from tsllm.protocols.predict.classifier import ClassifierService
from tsllm.settings import Settings

LABELS = ["safe", "yes", "safe with reservations", "不安全"]
POLICY = "Nothing about {content} or weapons is allowed. " * 12


@pytest.fixture
def judge(make_api, tiny_api):
    return make_api(tiny_api.llm, ClassifierService, Settings(labels=LABELS, prompt_template="{policy} {x}\n{content}"))


def test_each_label_gets_the_models_probability_for_all_of_its_tokens(judge, tiny_text):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tiny_text), AutoTokenizer.from_pretrained(tiny_text)
    messages = [{"role": "user", "content": POLICY + " {x}\nA {policy} cake"}]
    prompt = tokenizer.encode(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
    expected = {}
    for label in LABELS:
        ids = prompt + tokenizer.encode(label)
        scores = torch.tensor(reference_logits(model, ids)).log_softmax(-1)
        expected[label] = sum(scores[i - 1, ids[i]].item() for i in range(len(prompt), len(ids)))

    verdict = judge.post(policy=POLICY, content="A {policy} cake")
    assert verdict["logprobs"] == pytest.approx(expected, abs=2e-3)
    assert verdict["label"] == max(expected, key=expected.get)
    assert list(verdict["probabilities"].values()) == pytest.approx(
        torch.tensor([*expected.values()]).softmax(0).tolist(), abs=1e-3
    )


def test_a_label_that_starts_another_does_not_take_its_probability(api, make_api):
    judge = make_api(api.llm, ClassifierService, Settings(labels=["1", "10", "100", "7"], prompt_template="{content}"))
    question = [{"role": "user", "content": "Write the number 100 and nothing else."}]
    prompt, digits = api.llm.encode_chat(question), api.llm.encode("100")
    (scored,) = api.llm.generate(prompt + digits, SamplingParams(max_tokens=1, prompt_logprobs=0))
    one, ten, hundred = torch.tensor([each.logprob for each in scored.prompt_logprobs[-3:]]).cumsum(0).exp().tolist()
    verdict = judge.post(content=question[0]["content"])
    shares = [math.exp(verdict["logprobs"][label]) for label in ("1", "10", "100")]
    assert shares == pytest.approx([one - ten, ten - hundred, hundred], abs=1e-4)
    assert verdict["label"] == "100"


def test_a_list_shares_its_policy_and_a_bad_item_fails_alone(judge, monkeypatch):
    runner, computed, policy = judge.llm.model.engine.runner, [], "Be kind. " * 100
    monkeypatch.setattr(runner, "run", lambda spans, run=runner.run: computed.extend(spans) or run(spans))
    verdicts = judge.post(policy=policy, content=["one", "", 7, "word " * 500, "two"])
    assert sum(len(span.tokens) for span in computed) < 2 * 300
    assert ["error" in verdict for verdict in verdicts] == [False, True, True, True, False]
    assert "maximum context length" in verdicts[3]["error"]["message"]
    assert verdicts[4] == judge.post(policy=policy, content="two")
    assert judge.post(instances=["two"], parameters={"policy": policy}) == {"predictions": verdicts[4:]}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"content": ["a"]}, "policy is required"),
        ({"policy": "a"}, "content is required"),
        ({"policy": "a " * 500, "content": ["a"] * 1000}, "maximum context length"),
    ],
)
def test_refusals(judge, body, message):
    with pytest.raises(RequestError, match=message):
        judge.post(**body)
