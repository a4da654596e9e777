"""What can be known about an ordinary TorchServe archive without running its code."""

import ast
import importlib.util
from collections.abc import Iterator

from packaging.requirements import InvalidRequirement, Requirement

from tsllm.archive.checks import check_packages
from tsllm.archive.ordinary import OrdinaryArchive
from tsllm.doctor.host import check_disk
from tsllm.errors import shown
from tsllm.utils.files import text_encoding
from tsllm.utils.findings import Finding

# TorchServe's own handlers, each with the package that it needs besides torch.
_BUILT_IN = dict.fromkeys(("image_classifier", "image_segmenter", "object_detector"), "torchvision") | {
    "text_classifier": "torchtext",
    "dali_image_classifier": "nvidia",
    "base_handler": "torch",
}
_AGAIN = "Run torch-model-archiver again with that file."


def check_ordinary(archive: OrdinaryArchive) -> Iterator[Finding]:
    named = [
        str(name) for key in ("serializedFile", "modelFile", "requirementsFile") if (name := archive.model.get(key))
    ]
    missing = [name for name in named if name not in archive.files.sizes]
    for name in missing:
        yield Finding("files", "error", f"The manifest names {shown(name)}, which the archive lacks.", _AGAIN)
    if not missing:
        yield Finding("files", "ok", "The files that its manifest names are present.")
    yield from _check_handler(archive)
    if (name := str(archive.model.get("requirementsFile"))) in archive.files.sizes:
        data = archive.files.read(name)
        yield from check_packages(_requirements(data.decode(text_encoding(data), errors="replace")))
    yield from check_disk(archive)


def _check_handler(archive: OrdinaryArchive) -> Iterator[Finding]:
    module = archive.model["handler"].partition(":")[0].removesuffix(".py")
    if (file := f"{module}.py") in archive.files.sizes:
        try:
            needed = _imported_packages(ast.parse(archive.files.read(file)))
        except (SyntaxError, ValueError, RecursionError) as error:
            yield Finding("handler", "error", f"{file} is not valid Python: {error}.", f"Mend it. {_AGAIN}")
            return
    elif module in _BUILT_IN:
        needed = {_BUILT_IN[module]}
    else:
        message = f"The handler {shown(module)} is neither a Python file in the archive nor one of TorchServe's."
        yield Finding("handler", "warning", message, "Unless it is an installed module, make the archive again.")
        return
    own = {name.partition("/")[0].partition(".")[0] for name in archive.files.sizes}
    if absent := sorted(name for name in needed - own if not importlib.util.find_spec(name)):
        message = f"The handler imports {', '.join(absent)}, which Python does not find here."
        yield Finding("handler", "error", message, "Install that beside TorchServe, or add it to the archive.")
    else:
        yield Finding("handler", "ok", f"Python finds the packages that the handler {module} imports.")


def _imported_packages(tree: ast.Module) -> set[str]:
    """Only imports at the top level of a file are sure to run."""
    names = [alias.name for node in tree.body if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in tree.body if isinstance(node, ast.ImportFrom) and node.module and not node.level]
    return {name.partition(".")[0] for name in names} - {"__main__"}


def _requirements(text: str) -> Iterator[str]:
    """The lines that name a package for this host. Options, paths and URLs are pip's to judge."""
    for line in text.splitlines():
        try:
            requirement = Requirement(line.partition(" #")[0].partition(" --")[0].rstrip(" \\"))
        except InvalidRequirement:
            continue
        if not requirement.name.endswith((".whl", ".gz")) and (not requirement.marker or requirement.marker.evaluate()):
            yield str(requirement)
