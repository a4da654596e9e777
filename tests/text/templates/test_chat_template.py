"""Our Jinja environment against transformers'."""

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tsllm.errors import RequestError
from tsllm.text.templates.chat_template import ChatTemplate
from tsllm.text.tokenizer.tokenizer import Tokenizer

MESSAGES = [{"role": "user", "content": "<é>"}, {"role": "assistant", "content": "So far ", "reasoning_content": "Hm"}]
TOOLS = [{"name": "<é>", "a": [1, None]}]
EVERYTHING = """
{% set state = namespace(dict(dict.fromkeys('ab')), count=0) %}
  {% for message in messages %}
    {% if loop.index > 9 %}{% break %}{% endif %}
    {% generation %}
      {% set state.count = state.count + 1 %}{% set inner = 1 %}
[{{ message.role }} {{ message.reasoning_content }}] {{ message.content }}|{{ eos_token }}
    {% endgeneration %}{{ inner }}
  {% endfor %}
{{ state.count }} {{ tools | tojson }} {{ tools | tojson(indent=1) }} {{ documents }} {{ strftime_now("%C") }}
{% if add_generation_prompt %}{{ extra }}{% endif %}
"""


@pytest.fixture(scope="module")
def template(tiny_text):
    tokenizer = Tokenizer(tiny_text)
    return lambda source: ChatTemplate(tiny_text, tokenizer, source)


@pytest.mark.parametrize("continued", [False, True])
@pytest.mark.parametrize("source", [EVERYTHING, "{% for m in messages %}{{ m.content | trim }}<end>{% endfor %}"])
def test_the_same_text(template, source, continued):
    options = {"tools": TOOLS, "add_generation_prompt": not continued, "continue_final_message": continued}
    expected = render_jinja_template([MESSAGES], chat_template=source, eos_token="<|im_end|>", extra="x", **options)
    assert template(source).render(MESSAGES, variables={"extra": "x"}, **options) == expected[0][0]


@pytest.mark.parametrize(
    "expression",
    [
        "raise_exception('no')",
        "messages.pop()",
        "dict.clear(messages[0])",
        "namespace(__html__=1)",
        "raise_exception.__globals__.keys()",
    ],
)
def test_the_sandbox_holds(template, expression):
    with pytest.raises(RequestError, match="refused these messages"):
        template("{{ messages }}{{ " + expression + " }}").render(MESSAGES)
