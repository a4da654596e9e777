"""Each family that sees, against transformers' processor and forward."""

from dataclasses import replace

import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from support.families import save_family
from support.gpus import stand_in
from support.models import copy_tokenizer
from support.rounded import with_archived_weights
from support.vision_models import SMOLVLM, VISION_MODELS, asking, noise, save_vision_model
from tsllm import LLM, SamplingParams
from tsllm.archive.builder import Build, Recipe
from tsllm.errors import RequestError, SettingsError
from tsllm.models.multimodal import VISION_CONFIGS
from tsllm.models.towers import registry
from tsllm.runners.gpu import check
from tsllm.scheduling.cache_specs import FULL
from tsllm.settings import Settings
from tsllm.vision.native.tower import NativeTower

IMAGES = [noise(70, 40), noise(33, 60, 1), noise(50, 50, 2)]
CHAT = [
    asking(IMAGES[0], "What is this?"),
    {"role": "assistant", "content": "Noise, and a good deal of it. " * 5},
    asking("And these two?\n", IMAGES[1], IMAGES[2], " Say."),
]
SCORED = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True, logprobs=0, prompt_logprobs=0)
GREEDY = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True, logprobs=2)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    made = {}

    def save(family):
        if family not in made:
            made[family] = (folder := tmp_path_factory.mktemp("vlm")), *save_vision_model(folder, family)
        return made[family]

    return save


def scored(model):
    """A random model may reply with the image token, which transformers would take for one more image."""
    return replace(SCORED, logit_bias={model.config.image_token_id: -100})


def errors_against(output, model, processor, chat):
    """In the log-probabilities of the text's tokens, in the prompt and in the reply."""
    images = [
        part["image"] for message in chat for part in message["content"] if isinstance(part, dict) and "image" in part
    ]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = dict(processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt"))
    reply = torch.tensor([output.token_ids])
    ids = inputs["input_ids"] = torch.cat([inputs["input_ids"], reply], 1)
    del inputs["attention_mask"]
    for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.cat([inputs[name], 0 * reply], 1)
    is_text = ids[0] != model.config.image_token_id
    assert torch.equal(torch.tensor(output.prompt_token_ids + output.token_ids)[is_text], ids[0, is_text])
    with torch.no_grad():
        expected = model(**inputs, use_cache=False).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    got = torch.tensor([each.logprob for each in (*output.prompt_logprobs, *output.logprobs)])
    return (got - expected)[is_text[1:]].abs()


def test_every_vision_language_family_is_tested():
    assert {family.split()[0] for family in VISION_MODELS} == set(VISION_CONFIGS)


@pytest.mark.parametrize("family", VISION_MODELS)
def test_logits_equal_those_of_transformers(family, saved):
    folder, model, processor = saved(family)
    runners = ["packed", "sequential"] * (family in ("llava gemma2", "idefics3")) + ["native", "reference"] * (
        family != "llava gemma2"
    )
    for runner in runners:
        llm = LLM(folder, runner=runner, max_num_batched_tokens=29)
        assert llm.model.image_encoder, llm.model.why_text_only
        is_native = runner == "native" and not family.startswith("gemma4")
        assert isinstance(llm.model.image_encoder._tower, NativeTower) == is_native
        chats = [CHAT, CHAT[2:], [asking("No image.")]]
        for chat, output in zip(chats[:2], llm.chat(chats, scored(model)), strict=False):
            assert errors_against(output, model, processor, chat).max() < 3e-4, runner


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_a_picture_reaches_the_gpu_runner(family, saved, monkeypatch):
    """Gemma's image must be in one step, which then scores more tokens than a step may otherwise have."""
    folder, model, processor = saved(family)
    stand_in(monkeypatch)
    monkeypatch.setattr(check, "STEPS", ((9, 2), (1, 1)))
    settings = {"device": "cuda", "dtype": "float32", "allow_fallbacks": False, "kv_cache_memory_bytes": "1MB"}
    llm, chat = LLM(folder, max_num_seqs=1, max_num_batched_tokens=16, max_model_len=200, **settings), CHAT[:1]
    assert llm.model.plan.on_gpu
    assert errors_against(llm.chat(chat, scored(model))[0], model, processor, chat).max() < 3e-4


@pytest.mark.parametrize("family", ["idefics3", "llava", "gemma3", "gemma4 moe", "qwen2_5_vl", "qwen3_vl", "qwen3_5"])
def test_a_quantized_archive_keeps_its_tower(family, saved, tmp_path, monkeypatch):
    folder, model, processor = saved(family)
    job = Build(Recipe(str(folder), "m", store=tmp_path, zipped=False, settings=Settings(quantization="int8")))
    assert [finding for finding in job.findings if finding.check == "images"] == []
    archive, errors, settings = job.write(), [], {}
    if "moe" in family:
        assert errors_against(LLM(archive).chat(CHAT, scored(model))[0], model, processor, CHAT).median() < 0.25
        # Rounding sends tokens to other experts, so that Q8_0 too misses 0.1, on four seeds of ten. With the
        # same weights on both sides, and activations that are not rounded, a float32 tower must match exactly.
        model, settings = with_archived_weights(model, archive), {"runner": "reference", "kv_cache_dtype": "float32"}
    else:
        assert isinstance((llm := LLM(archive)).model.image_encoder._tower, NativeTower)
        assert errors_against(llm.chat(CHAT, scored(model))[0], model, processor, CHAT).median() < 0.1
        monkeypatch.setattr(registry, "TOWERS", {})  # the same archive must serve transformers' tower, as on a GPU
    for capabilities in ({}, {"amx_bf16": True}):  # that tower in float32, and in bfloat16
        monkeypatch.setattr(torch.cpu, "get_capabilities", capabilities.copy)
        (output,) = LLM(archive, **settings).chat(CHAT, scored(model))
        errors.append(errors_against(output, model, processor, CHAT))
        assert errors[-1].median() < 0.1
    assert errors[0].max() < 3e-4 if settings else not torch.equal(*errors)


@pytest.mark.parametrize("family", ["llava", "gemma3", "gemma4 moe", "qwen3_vl", "qwen3_5"])
def test_a_later_turn_encodes_nothing_again_and_the_cache_tells_images_apart(family, saved):
    folder = saved(family)[0]
    other = [asking(noise(70, 40, 9), "What is this?"), *CHAT[1:]]
    fresh = LLM(folder, enable_prefix_caching=False).chat([CHAT, other], GREEDY)
    assert fresh[0].prompt_token_ids == fresh[1].prompt_token_ids and fresh[0].logprobs != fresh[1].logprobs

    llm = LLM(folder, max_num_batched_tokens=20)
    llm.chat(CHAT[:1], GREEDY)
    assert llm.chat(CHAT, GREEDY)[0].logprobs == fresh[0].logprobs
    (again,), (changed,) = llm.chat(CHAT, GREEDY), llm.chat(other, GREEDY)
    assert (again.logprobs, changed.logprobs) == (fresh[0].logprobs, fresh[1].logprobs)
    assert again.num_cached_tokens > len(again.prompt_token_ids) - 48 and changed.num_cached_tokens <= 16
    assert llm.model.image_encoder.num_encoded == 4

    blocks = (llm := LLM(folder, max_num_batched_tokens=20)).model.engine.scheduler.block_manager.groups[FULL]
    for _ in range(blocks.num_free - len(again.prompt_token_ids) // 16 - 5):  # so that the two cannot both run
        blocks.take()
    assert [each.logprobs for each in llm.chat([CHAT, other], GREEDY)] == [each.logprobs for each in fresh]


def test_the_cache_of_embeddings_keeps_to_its_size(saved):
    llm = LLM(saved("llava")[0], image_cache_bytes=2 * 16 * 64 * 4)
    for index, encoded in ((0, 1), (1, 2), (0, 2), (2, 3), (0, 3), (1, 4)):
        llm.encode_chat([asking(IMAGES[index])])
        assert llm.model.image_encoder.num_encoded == encoded


@pytest.mark.parametrize("edge", [512, pytest.param(1024, marks=pytest.mark.large)])
def test_smolvlm_reads_an_image_as_in_transformers(edge):
    """The larger size is cut into tiles, as the tiny models' images are."""
    image = Image.new("RGB", (700, 300), "white")
    ImageDraw.Draw(image).ellipse((250, 50, 450, 250), "red")
    chat, size = [asking(image, "What colour is the circle?")], {"longest_edge": edge}
    llm = LLM(SMOLVLM, dtype="float32", mm_processor_kwargs={"size": size})
    (output,) = llm.chat(chat, SCORED)
    assert llm.model.runner_name == "native" and "red" in output.text.lower()
    model, processor = (
        AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32),
        AutoProcessor.from_pretrained(SMOLVLM, size=size),
    )
    assert errors_against(output, model, processor, chat).max() < 2e-3


def test_the_build_says_when_images_will_be_refused(saved, tmp_path):
    save_family(tmp_path / "next", "llava_next")
    copy_tokenizer(tmp_path / "next")
    for folder, settings, reason in (
        (tmp_path / "next", {}, "the images of 'llava_next' models are not supported"),
        (saved("gemma3")[0], {"runner": "packed"}, "need the native runner"),
    ):
        job = Build(Recipe(str(folder), "m", store=tmp_path, settings=Settings.parse(settings)))
        assert any(reason in finding.message for finding in job.findings if finding.level == "warning")
        with pytest.raises(RequestError, match=f"messages.0.content.0 is an image.*{reason}"):
            LLM(folder, **settings).chat(CHAT)
    with pytest.raises(SettingsError, match=r"mm_processor_kwargs has 'sise'.* size"):
        LLM(saved("llava")[0], mm_processor_kwargs={"sise": 3})
