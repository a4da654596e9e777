"""Finds, without running it, a handler that mistakes the batch's methods for a request's."""

import ast
from collections.abc import Iterator
from typing import Literal

from tsllm.utils.findings import Finding

_BATCH_METHODS = ("preprocess", "inference", "postprocess", "handle")
_BATCH_HANDLERS = ("TextHandler", "ClassifierHandler", "EmbeddingHandler", "LLMHandler")
_OURS = (*_BATCH_HANDLERS, "GenerationHandler")
_FIX = "Subclass tsllm.handlers.GenerationHandler, and write its four methods; see docs/handlers.md."


def check_handler(source: bytes) -> Iterator[Finding]:
    """A method that the file never passes on to is an error: its worker would be ready, and serve nothing."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError) as error:
        yield Finding("handler", "error", f"The handler is not valid Python: {error}.", "Mend it, and build again.")
        return
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}

    def level(replaced: list[str]) -> Literal["warning", "error"]:
        return "warning" if used.issuperset(replaced) else "error"

    # What each name stands for: an import's real name, or the first base of a class that is not of this file.
    roots = {node.asname: node.name for node in nodes if isinstance(node, ast.alias)}
    classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
    for node in classes:
        names = [ast.unparse(base).rpartition(".")[2] for base in node.bases]
        bases = [roots.get(name, name) for name in names]
        root = roots[node.name] = next((base for base in bases if base in (*_OURS, "BaseHandler")), "")
        defined = {item.name for item in node.body if isinstance(item, ast.FunctionDef | ast.AsyncFunctionDef)}
        replaced = [name for name in _BATCH_METHODS if name in defined]
        if root in _BATCH_HANDLERS and replaced:
            message = (
                f"{node.name} replaces {', '.join(replaced)} of {root}, where they pass the frames of a whole batch."
            )
            yield Finding("handler", level(replaced), message, _FIX)
        elif root == "GenerationHandler" and "handle" in defined:
            message = f"{node.name} replaces handle, which is called over and over with every live request."
            fix = "Move its work to preprocess, inference and postprocess."
            yield Finding("handler", level(["handle"]), message, fix)
        if root in _OURS and "initialize" in defined and ".initialize(" not in ast.unparse(node):
            message = f"The initialize of {node.name} does not load the model."
            yield Finding("handler", level(["initialize"]), message, "Start it with super().initialize(context).")
    if (derived := [node for node in classes if node.bases]) and all(roots[n.name] == "BaseHandler" for n in derived):
        yield Finding("handler", "error", f"{derived[-1].name} is built on BaseHandler, which has no engine.", _FIX)
