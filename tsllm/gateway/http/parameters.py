"""The parameters of the management API, which come in the query or in a JSON body."""

import difflib
import json
from typing import Annotated, Any, TypeVar
from urllib.parse import parse_qs

from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tsllm.errors import RequestError, shown
from tsllm.gateway.control.registry import MAX_WORKERS
from tsllm.gateway.http.bodies import BodyReader
from tsllm.protocols.http.fields import Json

MAX_PARAMETER_BYTES = 1 << 16

Text = Annotated[str, Field(max_length=4096)]
Number = Annotated[int, Field(ge=-1, le=999_999_999)]  # TorchServe takes -1 for "the default"


class Parameters(BaseModel):
    """An unknown parameter is passed over, as TorchServe and vLLM do, unless it looks like a known one misspelled."""

    model_config = ConfigDict(extra="ignore", defer_build=True, protected_namespaces=())


class ListModels(Parameters):
    limit: int = Field(100, description="The most models in one reply, up to 100.")
    next_page_token: int = Field(0, description="The nextPageToken of the reply before.")


class DescribeModel(Parameters):
    customized: bool = Field(False, description="Add what the handler's describe_handle returns.")


class RegisterModel(Parameters):
    url: Text | None = Field(None, description="An archive in the store: its name, its path or a file: URL. Required.")
    model_name: Text | None = Field(None, description="Default: the archive's own.")
    handler: Text | None = Field(None, description="Replaces an ordinary archive's handler.")
    runtime: Text | None = Field(None, description="python or python3.")
    batch_size: Number = -1
    max_batch_delay: Number = Field(-1, description="In milliseconds.")
    initial_workers: int | None = Field(None, ge=-1, le=MAX_WORKERS)
    synchronous: bool = Field(True, description="Answer only when the workers have loaded.")
    response_timeout: Number = Field(-1, description="In seconds.")
    startup_timeout: Number = Field(-1, description="In seconds.")


class ScaleWorkers(Parameters):
    min_worker: int = Field(1, ge=0, le=MAX_WORKERS, description="The number of workers.")
    max_worker: int | None = Field(None, description="At least min_worker. No more than min_worker are started.")
    model_version: Text | None = None
    synchronous: bool = Field(False, description="Answer only when the workers have loaded.")
    timeout: Number = Field(-1, description="Has no effect. A worker always finishes its requests first.")


class LoadAdapterRequest(Parameters):
    lora_name: Text | None = Field(None, description="What requests give as their model. Required.")
    lora_path: Text | None = Field(None, description="A PEFT adapter's folder in the store. Required.")
    model: Text | None = Field(None, description="The base model. It may be left out if only one generates.")
    load_inplace: bool = Field(False, description="Replace an adapter of the same name.")


class UnloadAdapterRequest(Parameters):
    lora_name: Text | None = Field(None, description="Required.")


Schema = TypeVar("Schema", bound=Parameters)


async def read_parameters(request: web.Request, schema: type[Schema], bodies: BodyReader) -> Schema:
    """The body wins over the query. An empty value is the same as none, but for min_worker, whose default does harm."""
    body = await bodies.read(request, MAX_PARAMETER_BYTES)
    given: Json = {key: request.query[key] for key in request.query}
    # `curl -d` calls JSON a form.
    if body.strip() and (request.content_type.endswith("json") or body.lstrip().startswith(b"{")):
        given |= _json_object(body)
    elif lost := [key for key in parse_qs(body.decode("latin-1")) if key in schema.model_fields and key not in given]:
        raise RequestError(f"{lost[0]} came in a form. Give it in the URL's query, or in a JSON body.", lost[0])
    given = {key: value for key, value in given.items() if value is not None and (value != "" or key == "min_worker")}
    _check_spelling(given, schema)
    try:
        return schema.model_validate(given)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        name = str(error["loc"][0])
        raise RequestError(f"{name}: {error['msg']}, not {shown(error['input'])}.", name) from None


def _json_object(body: bytes) -> Json:
    try:
        value: Any = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The body is not valid JSON: {str(error)[:200]}.") from None
    if not isinstance(value, dict):
        raise RequestError(f"The JSON body must be an object of parameters, not {shown(value)}.")
    return value


def _check_spelling(given: Json, schema: type[Parameters]) -> None:
    """Passing over `min_workers=4` would scale a model down to one worker."""
    missing = [name for name in schema.model_fields if name not in given]
    for key in given.keys() - schema.model_fields.keys():
        if near := difflib.get_close_matches(key[:100].lower(), missing, 1, 0.88):
            raise RequestError(f"There is no parameter {shown(key)}. Did you mean {near[0]}?", near[0])
