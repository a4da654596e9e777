"""Finds, without running it, a handler that mistakes the batch's methods for a request's."""

import ast
from collections.abc import Iterator

from tsllm.findings import Finding

_BATCH_METHODS = ("preprocess", "inference", "postprocess", "handle")
_BATCH_HANDLERS = ("TextHandler", "ClassifierHandler", "LLMHandler")
_FIX = "Subclass tsllm.handlers.GenerationHandler, and write its four methods; see docs/handlers.md."


def check_handler(source: bytes) -> Iterator[Finding]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError) as error:
        yield Finding("handler", "error", f"The handler is not valid Python: {error}.", "Mend it, and build again.")
        return
    # What each name stands for: an import's real name, or the first base of a class that is not of this file.
    roots = {node.asname: node.name for node in nodes if isinstance(node, ast.alias)}
    for node in (node for node in nodes if isinstance(node, ast.ClassDef)):
        names = [ast.unparse(base).rpartition(".")[2] for base in node.bases]
        bases = [roots.get(name, name) for name in names]
        root = next((base for base in bases if base in (*_BATCH_HANDLERS, "GenerationHandler", "BaseHandler")), "")
        roots[node.name] = root
        defined = {item.name for item in node.body if isinstance(item, ast.FunctionDef | ast.AsyncFunctionDef)}
        replaced = [name for name in _BATCH_METHODS if name in defined]
        if root in _BATCH_HANDLERS and replaced:
            message = (
                f"{node.name} replaces {', '.join(replaced)} of {root}, where they pass the frames of a whole batch."
            )
            yield Finding("handler", "warning", message, _FIX)
        elif root == "GenerationHandler" and "handle" in defined:
            message = f"{node.name} replaces handle, which is called over and over with every live request."
            yield Finding("handler", "warning", message, "Move its work to preprocess, inference and postprocess.")
        elif root and root != "BaseHandler" and "initialize" in defined and ".initialize(" not in ast.unparse(node):
            message = f"The initialize of {node.name} does not load the model."
            yield Finding("handler", "warning", message, "Start it with super().initialize(context).")
        elif root == "BaseHandler":
            yield Finding("handler", "warning", f"{node.name} is built on BaseHandler, which has no engine.", _FIX)
