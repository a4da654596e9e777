"""What the Responses and Messages APIs share about tools that this server does not run, and results it cannot show."""

from tsllm.errors import RequestError, shown
from tsllm.protocols.http.fields import Json


def forced_hosted_tool(kind: str) -> RequestError:
    message = f"The request forces the hosted tool {shown(kind)}, and this server runs no tools."
    return RequestError(message, "tool_choice", code="unsupported_parameter")


def unknown_tool_type(kind: str, param: str) -> RequestError:
    message = f"{param} has the type {shown(kind)}, which is not supported. Send it as a function with a schema."
    return RequestError(message, f"{param}.type", code="unsupported_parameter")


def unreadable_result(what: str) -> Json:
    """A text part that tells the model that it cannot read a tool's result.

    The result stays in the agent's history, so refusing it would fail every later request.
    """
    return {"type": "text", "text": f"Error: the tool returned {what}, which this model cannot read."}
