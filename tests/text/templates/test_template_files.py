"""The chat_template setting in every form that transformers saves, and templates that would lose text."""

import json

import pytest
from transformers import AutoTokenizer

from support.models import edit_json
from support.vision_models import asking, noise, save_vision_model
from tsllm import LLM
from tsllm.archive.builder import Build, Recipe
from tsllm.errors import ModelError, RequestError, SettingsError, TsllmError
from tsllm.settings import Settings
from tsllm.text.templates.chat_format import ChatFormat
from tsllm.text.templates.chat_template import ChatTemplate
from tsllm.text.tokenizer.tokenizer import Tokenizer
from tsllm.utils.findings import enforce

PLAIN = "  {% for m in messages %}\n«{{ m.content }}»\n{% endfor %}\nA:  \n"
WITH_TOOLS = (
    "\n{% macro name(t) %}{{ t.function.name }}{% endmacro %}{{ name(tools[0]) }} {{ messages[0].content }}\n  "
)
NAMED = {"default": PLAIN, "tool_use": WITH_TOOLS, "rag": "{{ documents }}"}
LISTED = [{"name": name, "template": source} for name, source in NAMED.items()]
MESSAGES = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "now"}}]


@pytest.fixture(scope="module")
def tokenizer(tiny_text):
    return Tokenizer(tiny_text)


@pytest.fixture(scope="module")
def theirs(tiny_text):
    return AutoTokenizer.from_pretrained(tiny_text)


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        (PLAIN, PLAIN),
        (json.dumps({"chat_template": PLAIN}, indent=2), PLAIN),
        (json.dumps(PLAIN), PLAIN),
        (json.dumps({"bos_token": "<s>", "chat_template": LISTED}), NAMED),
        (json.dumps({"chat_template": NAMED}), NAMED),
        (json.dumps(LISTED, indent=2), NAMED),
        (json.dumps(NAMED), NAMED),
        ('{"messages": {{ messages | tojson }}}', None),
        ('"{{ messages[0].content }}"', None),
    ],
)
def test_each_form_renders_as_in_transformers(tokenizer, theirs, tmp_path, text, meant):
    settings = [text, f"\ufeff{text}"]
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (path := tmp_path / f"{encoding}.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
        settings.append(str(path))
    theirs.chat_template = meant or text
    for tools in (None, TOOLS):
        expected = theirs.apply_chat_template(MESSAGES, tools, tokenize=False)
        assert {ChatTemplate(tmp_path, tokenizer, each).render(MESSAGES, tools=tools) for each in settings} == {
            expected
        }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("\ufeff \r\n", "is empty"),
        ('{"chat_template": ""}', 'no "chat_template"'),
        ('{"bos_token": "<s>"}', 'no "chat_template"'),
        ('{"chat_template": "{{ messages }}",}', "not valid JSON"),
        ('{"chat_template": 7}', "must be a text"),
        (json.dumps(LISTED[1:]), "none is named default"),
        ("version https://git-lfs.github.com/spec/v1\n", "never reads `messages`"),
        ("{{ prompt }}", "never reads `messages`"),
        ("{{ .Prompt }}", "line 1"),
    ],
)
def test_a_file_that_is_no_template_is_refused_at_build_and_at_load(tiny_text, tmp_path, text, message):
    (path := tmp_path / "chat_template.json").write_text(text)
    with pytest.raises(SettingsError, match=f"chat_template.json.*{message}"):
        Build(Recipe(str(tiny_text), "m", settings=Settings(chat_template=str(path))))
    with pytest.raises(SettingsError, match=message):
        LLM(tiny_text, chat_template=str(path))


def test_a_wrong_path_is_refused(tokenizer, tmp_path):
    paths = {"t.jinj": "neither", "x" * 5000: "neither", "~nobody-at-all/t": "neither", str(tmp_path): "is a folder"}
    for setting, message in (paths | {"{{ home }}/t.jinja": "never reads"}).items():
        with pytest.raises(SettingsError, match=message):
            ChatTemplate(tmp_path, tokenizer, setting)


def test_an_archive_holds_the_named_templates_of_a_file(tiny_text, theirs, tmp_path):
    theirs.chat_template = NAMED
    theirs.save_pretrained(tmp_path, save_jinja_files=False)
    settings = Settings(chat_template=str(path := tmp_path / "tokenizer_config.json"))
    archive = Build(Recipe(str(tiny_text), "m", settings=settings, store=tmp_path, zipped=False)).write()
    path.unlink()
    llm = LLM(archive)
    for tools in (None, TOOLS):
        assert llm.encode_chat(MESSAGES, tools=tools) == theirs.apply_chat_template(MESSAGES, tools).input_ids


def test_a_models_own_templates(tokenizer, tmp_path):
    def template(stored):
        return ChatTemplate(tmp_path, Tokenizer(tmp_path, tokenizer.backend, {"chat_template": stored}))

    assert template(NAMED).source(tools=True) == template(LISTED).source(tools=True) == WITH_TOOLS
    with pytest.raises(ModelError, match="must be a text, or a list"):
        template(["{{ messages }}"])
    (tmp_path / "chat_template.jinja").write_text("\n")
    with pytest.raises(RequestError, match="no chat template"):
        template(None).render(MESSAGES)


def chat_format(tokenizer, source):
    return ChatFormat(ChatTemplate(None, tokenizer, source), tokenizer)


def test_a_template_that_drops_the_users_text_is_refused(tokenizer):
    chat = chat_format(tokenizer, "{% for m in messages %}{{ m.role }}: {{ m.value }}{% endfor %}")
    with pytest.raises(TsllmError, match="leaves out the user's text"):
        enforce(chat.findings())
    with pytest.raises(RequestError, match=r"would leave messages\.0 out"):
        chat.prompt(MESSAGES)


@pytest.mark.parametrize("kept", [1, 9])
def test_a_conversation_is_refused_if_its_template_would_drop_earlier_turns(tokenizer, kept):
    chat = chat_format(tokenizer, f"{{% for m in messages[-{kept}:] %}}{{{{ m.content }}}};{{% endfor %}}")
    turns = [{"role": "assistant" if number % 2 else "user", "content": f"t{number}"} for number in range(kept + 2)]
    assert chat.prompt(turns[:kept]).text.count(";") == kept
    named = [{"role": "system", "content": "Be brief."}, MESSAGES[0] | {"name": "Ann"}]
    assert all(text in chat.prompt(named).text for text in ("Be brief.", "Ann: Hi"))
    with pytest.raises(RequestError, match=r"would leave messages\.0 out"):
        chat.prompt(turns)


@pytest.mark.parametrize("expression", ["m.content", "m.content if m.content is string", "m.content + ''"])
def test_parts_reach_a_template_that_expects_a_string(tokenizer, expression):
    chat = chat_format(tokenizer, "{% for m in messages %}{{ " + expression + " }}{% endfor %}")
    content = [{"type": "text", "text": text} for text in "ab"]
    assert chat.prompt([{"role": "user", "content": content}]).text == "a\nb"


def test_a_template_that_takes_only_its_own_form_gets_it(tokenizer):
    source = (
        "{% set part = messages[0].content[0] %}{{ part.language.upper() }}: {{ part.text.split('>>')[1].strip() }}"
    )
    chat = chat_format(tokenizer, source)
    enforce(chat.findings(), warn=str)
    content = [{"type": "text", "language": "de", "text": "formal>> Hi"}]
    assert chat.prompt([{"role": "user", "content": content}]).text == "DE: Hi"


def test_images_get_the_processors_template_where_the_tokenizers_knows_none(tmp_path):
    save_vision_model(tmp_path, "qwen2_vl")
    question = [asking("What?", noise(32, 24))]
    expected = LLM(tmp_path).encode_chat(question)
    jinja, for_text = (
        tmp_path / "chat_template.jinja",
        "{{ tools }}{% for m in messages %}{{ '' + m.content }}{% endfor %}",
    )
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": jinja.read_text()}))
    jinja.unlink()
    edit_json(tmp_path / "tokenizer_config.json", chat_template=for_text)
    llm = LLM(tmp_path)
    assert llm.encode_chat(question) == expected
    assert llm.encode_chat(MESSAGES, tools=TOOLS) == llm.encode(f"{TOOLS}Hi")
    assert len(llm.encode_chat(question, tools=TOOLS).mm_embeddings) == 1
