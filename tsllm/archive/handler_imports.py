"""Finds, without running it, a handler that imports something which the installed tsllm does not have."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

import tsllm
from tsllm.archive.files import Files
from tsllm.utils.findings import Finding


def check_imports(files: Files, handler: str) -> Iterator[Finding]:
    """Looks at the handler's file, and at each of the archive's Python files that it imports in turn."""
    waiting, seen = [handler], {handler}
    while waiting and (name := waiting.pop()):
        try:
            tree = ast.parse(files.read(name))
        except (SyntaxError, ValueError, RecursionError):
            continue  # check_handler reports the handler's own
        for line, module, member in _imports(tree, name):
            if module.partition(".")[0] != "tsllm":
                found = {each for each in _candidate_files(module, member) if each in files.sizes} - seen
                waiting, seen = [*waiting, *sorted(found)], seen | found
            elif not _is_installed(module, member):
                what = f"{member} from {module}" if member else module
                message = f"{name}, line {line}, imports {what}, which tsllm {tsllm.__version__} does not have."
                fix = "Import the names that docs/handlers.md shows, and make the archive again with that file."
                yield Finding("handler", "error", message, fix)


def _imports(node: ast.AST, file: str) -> Iterator[tuple[int, str, str]]:
    """The line, module and member of each import. Those under a `try` or an `if` may be meant to fail or not to run."""
    if isinstance(node, ast.Import):
        yield from ((node.lineno, alias.name, "") for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        package = file.split("/")[: -node.level] if node.level else []
        module = ".".join(filter(None, [*package, node.module]))
        yield from ((node.lineno, module, alias.name.strip("*")) for alias in node.names)
    elif not isinstance(node, ast.Try | ast.If | ast.expr):
        for child in ast.iter_child_nodes(node):
            yield from _imports(child, file)


def _candidate_files(module: str, member: str) -> list[str]:
    parts = [*module.split("."), member]
    return ["/".join(parts[: i + 1]) + end for i in range(len(parts)) for end in (".py", "/__init__.py")]


def _is_installed(module: str, member: str) -> bool:
    """A member counts if its module's source has the word: to import the module could take seconds."""
    place = Path(tsllm.__file__).parent.joinpath(*module.split(".")[1:])
    source = place / "__init__.py" if place.is_dir() else place.with_suffix(".py")
    if not source.is_file():
        return False
    if not member or (place / member).is_dir() or (place / f"{member}.py").is_file():
        return True
    return bool(re.search(rf"\b{member}\b", source.read_text("utf-8")))
