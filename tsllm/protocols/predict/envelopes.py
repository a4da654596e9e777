"""The batch formats of KServe v1 and v2, Vertex AI and SageMaker.

TorchServe does not tell a handler which route was called, so the format is detected from the body.
"""

import base64
import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from tsllm.errors import RequestError, naming_item, shown
from tsllm.protocols.http.body import Call
from tsllm.protocols.http.errors import KSERVE_V2, error_object
from tsllm.protocols.http.fields import Json
from tsllm.protocols.http.limits import check_count, check_prompt_tokens
from tsllm.protocols.http.reply import Choice, Reply, to_json
from tsllm.protocols.routes import error_form
from tsllm.protocols.served import Served

# Options as Hugging Face's containers and Vertex AI spell them.
_SPELLINGS = {"max_new_tokens": "max_tokens", "maxOutputTokens": "max_tokens", "stop_sequences": "stop"}
_SPELLINGS |= {"topP": "top_p", "topK": "top_k", "stopSequences": "stop"}
_SPELLINGS |= {"return_full_text": "echo", "truncate": "truncate_prompt_tokens", "min_new_tokens": "min_tokens"}
_TRANSPORT_PARAMETERS = ("content_type", "binary_data_output", "headers")
_TGI_FLAGS = ("stream", "details")
_TEXT_INPUTS = ("text_input", "prompt", "content", "text", "documents", "input")


class BatchItem(NamedTuple):
    """One item of a batch: its generations, and its result once they have finished."""

    choices: Sequence[Choice]
    result: Callable[[], Any]
    numbers: Callable[[], Any] | None = None  # its part of an FP32 tensor, if that is not the result itself


class Predictor(Protocol):
    served: Served
    output_name: str
    output_type: str

    def job(self, item: Any, options: Json) -> BatchItem: ...

    def predict_tokens(self, prompt: str, options: Json, *, stream: bool, details: bool) -> Reply: ...


def batch_reply(
    predictor: Predictor,
    items: Any,
    options: Json,
    param: str,
    wrap: Callable[[list[Any]], Any],
    *,
    as_tensor: bool = False,
) -> Reply:
    if not isinstance(items, list):
        raise RequestError(f"{param} must be a list, not {shown(items)}.", param)
    check_count(len(items), param)
    jobs: list[BatchItem] = []
    choices: list[Choice] = []
    prompt_tokens = 0
    for index, item in enumerate(items):
        with naming_item(name := f"{param}[{index}]"):
            jobs.append(predictor.job(item, options))
        for choice in jobs[-1].choices:
            choice.generation.item = name
        choices += jobs[-1].choices
        check_count(len(choices) or 1, param)
        prompt_tokens += sum(choice.generation.num_prompt_tokens for choice in jobs[-1].choices)
        check_prompt_tokens(prompt_tokens, param)
    results = [job.numbers if as_tensor and job.numbers else job.result for job in jobs]
    return Reply(choices, lambda: to_json(wrap([result() for result in results])))


def open_envelope(predictor: Predictor, body: Json, call: Call) -> Reply | None:
    """Serve a body in one of the batch formats. Return None if it is in none of them."""
    if "instances" in body:
        options = _options(body, "instances")
        return batch_reply(predictor, body["instances"], options, "instances", lambda out: {"predictions": out})
    inputs = body.get("inputs")
    if isinstance(inputs, list) and (is_grpc_infer(call) or _has_tensors(body)):
        return _infer(predictor, body, encoded=is_grpc_infer(call))
    if inputs is not None:

        def wrap(results: list[Any]) -> list[Any]:
            return [{"generated_text": result} if isinstance(result, str) else result for result in results]

        options = _options(body, "inputs")
        stream, details = (options.get(name) is True for name in _TGI_FLAGS)
        if isinstance(inputs, str) and (stream or details):
            others = {key: value for key, value in options.items() if key not in _TGI_FLAGS}
            return predictor.predict_tokens(inputs, others, stream=stream, details=details)
        return batch_reply(predictor, inputs if isinstance(inputs, list) else [inputs], options, "inputs", wrap)
    return None


def is_grpc_infer(call: Call) -> bool:
    """Of gRPC's calls, only ModelInfer is given a content type."""
    return call.grpc and call.content_type == "application/json"


def _has_tensors(body: Any) -> bool:
    inputs = body.get("inputs") if isinstance(body, dict) else None
    return isinstance(inputs, list) and any(isinstance(item, dict) for item in inputs)


def error_body(served: Served, call: Call, error: RequestError) -> bytes:
    if is_grpc_infer(call):  # the frontend has no error path here
        return to_json(as_infer_response(served, call, error_object(error)["error"], "error"))
    is_v2 = not call.route and _has_tensors(call.fields.get("body"))
    return to_json((KSERVE_V2 if is_v2 else error_form(call.route)).body(error))


def as_infer_response(served: Served, call: Call, value: Any, name: str = "output") -> Json:
    """A reply to gRPC's ModelInfer, where one without an id, a model and outputs kills the worker."""
    body = call.fields.get("body")
    response = _infer_response(served, body.get("id") if isinstance(body, dict) else None, name, [value])
    return response | value if isinstance(value, dict) and "outputs" in value else response


def _options(body: Json, key: str, *others: str) -> Json:
    for name, value in body.items():
        if name not in (key, "parameters", "model", *_TGI_FLAGS, *others) and value is not None:
            raise RequestError(
                f'{shown(name)} is not supported beside {key}. Options go under "parameters".',
                name[:64],
                code="unsupported_parameter",
            )
    given = body.get("parameters")
    if not isinstance(given, dict | None):
        raise RequestError(f"parameters must be an object, not {shown(given)}.", "parameters")
    options = {_SPELLINGS.get(k, str(k)): v for k, v in (given or {}).items() if k not in _TRANSPORT_PARAMETERS}
    return options | {name: body[name] for name in _TGI_FLAGS if body.get(name) is not None}


def _infer(predictor: Predictor, body: Json, *, encoded: bool) -> Reply:
    """One BYTES tensor holds the texts. Any other is an option, since gRPC's parameters never arrive."""
    options = _options(body, "inputs", "id", "outputs", "model_name", "model_version")
    tensors = dict(_tensor(tensor, encoded) for tensor in body["inputs"])
    if len(tensors) < len(body["inputs"]):
        raise RequestError("Two of inputs have the same name. Put all the texts in one tensor.", "inputs")
    name = next((name for name in _TEXT_INPUTS if name in tensors), next(iter(tensors), ""))
    texts = tensors.pop(name, [])
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            message = f"The input {shown(name)} must be a BYTES tensor of texts, and its item {index} is {shown(text)}."
            raise RequestError(message, "inputs")
    options |= {key: data[0] if len(data) == 1 and key != "stop" else data for key, data in tensors.items()}

    def wrap(results: list[Any]) -> Json:
        if predictor.output_type == "FP32":
            numbers = np.array(results)
            tensor = {"shape": numbers.shape, "datatype": "FP32", "data": numbers.ravel().tolist()}
            return _infer_response(predictor.served, body.get("id"), predictor.output_name, [], tensor)
        # gRPC's clients get each element as JSON anyway.
        data = [r if encoded or isinstance(r, str) else to_json(r).decode() for r in results]
        return _infer_response(predictor.served, body.get("id"), predictor.output_name, data)

    return batch_reply(predictor, texts, options, "inputs", wrap, as_tensor=True)


def _tensor(tensor: Any, encoded: bool) -> tuple[str, list[Any]]:
    if not (isinstance(tensor, dict) and isinstance(tensor.get("name"), str) and isinstance(tensor.get("data"), list)):
        raise RequestError(f"Each of inputs needs a name and a list as its data, not {shown(tensor)}.", "inputs")
    data = tensor["data"]
    while data and all(isinstance(row, list) for row in data):
        data = [item for row in data for item in row]
    if encoded and tensor.get("datatype") == "BYTES":
        if not data:
            raise RequestError(
                "TorchServe drops raw_input_contents. Put the texts in contents.bytes_contents.", "inputs"
            )
        data = [_text(item, tensor["name"], index) for index, item in enumerate(data)]
    return tensor["name"], data


def _text(encoded: Any, name: str, index: int) -> str:
    try:
        return base64.b64decode(encoded).decode()
    except (ValueError, TypeError):
        raise RequestError(f"Item {index} of the input {shown(name)} is not UTF-8 text.", "inputs") from None


def _infer_response(served: Served, request_id: Any, name: str, data: list[Any], tensor: Json | None = None) -> Json:
    """`data` is texts. `tensor` replaces them with one of another type."""
    return {
        "id": request_id if isinstance(request_id, str) and request_id else uuid.uuid4().hex,
        "model_name": served.name,
        "model_version": served.version,
        "outputs": [{"name": name, "shape": [len(data)], "datatype": "BYTES", "data": data} | (tensor or {})],
    }
