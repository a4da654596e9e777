"""vLLM's routes for the tokenizer, which evaluation harnesses use in place of a copy of their own."""

from tsllm.errors import RequestError
from tsllm.protocols.chat.conversation import prompt_ids
from tsllm.protocols.http.fields import Json, parse
from tsllm.protocols.http.reply import Reply
from tsllm.protocols.openai.schemas import DetokenizeRequest, TokenizeChatRequest, TokenizeRequest
from tsllm.protocols.served import Served

MAX_DETOKENIZED = 1 << 18


def tokenize(served: Served, body: Json) -> Reply:
    if body.get("messages") is not None:
        ids = prompt_ids(served, parse(TokenizeChatRequest, body))
    else:
        request = parse(TokenizeRequest, body)
        ids = served.input_processor.encode(request.prompt, add_special_tokens=request.add_special_tokens)
    return Reply.of({"count": len(ids), "max_model_len": served.input_processor.max_model_len, "tokens": ids})


def detokenize(served: Served, body: Json) -> Reply:
    tokens = parse(DetokenizeRequest, body).tokens
    if len(tokens) > MAX_DETOKENIZED:
        raise RequestError(f"tokens has {len(tokens)} ids, and the limit is {MAX_DETOKENIZED}.", "tokens")
    served.input_processor.check_token_ids("tokens", tokens)
    return Reply.of({"prompt": served.tokenizer.decode(tokens)})


def tokenizer_info(served: Served, body: Json) -> Reply:
    named = dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token")) | served.tokenizer.named_tokens
    limit = served.input_processor.max_model_len
    return Reply.of({**named, "model_max_length": limit, "chat_template": served.chat_format.template.source()})
