"""Gives an archive the installed engine, and keeps all else that is in it."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import yaml
from packaging.utils import canonicalize_name

import tsllm
from tsllm.archive import layout
from tsllm.archive.checks import COPY_AGAIN, check_model_files, check_unaltered
from tsllm.archive.contents import rendezvous_files
from tsllm.archive.engine import LIBRARY_ENTRY, engine_digest, engine_entries, engine_state, is_engine_file
from tsllm.archive.manifest import Manifest
from tsllm.archive.ordinary import OrdinaryArchive, open_archive
from tsllm.archive.reader import Archive
from tsllm.archive.recipe import check_target
from tsllm.archive.rewriting import Rewrite
from tsllm.archive.stock import new_handler
from tsllm.archive.upgrade_check import check_loadable
from tsllm.archive.writer import Entry, Hashes
from tsllm.errors import ModelError, TsllmError, shown
from tsllm.native.abi import library_path
from tsllm.settings import Settings
from tsllm.utils.findings import enforce

_ELF_MACHINE = slice(18, 20)  # of a shared library's header


@dataclass(frozen=True)
class Outcome:
    change: str | None  # what the archive got; None if it was current
    notes: list[str] = field(default_factory=list)


def upgrade(path: Path, output: Path | None = None, *, force: bool = False) -> Outcome:
    """In place, or to `output`, which `force` may replace. After any error both are as they were."""
    archive = open_archive(path, reads_model=False)
    if isinstance(archive, OrdinaryArchive):
        raise ModelError("It is an ordinary TorchServe archive, which has no engine of tsllm to upgrade.")
    if output and output.exists() and output.samefile(archive.path):
        output = None
    if output:
        if output.resolve().is_relative_to(archive.path.resolve()) or path.resolve().is_relative_to(output.resolve()):
            raise TsllmError(f"--output {output} and the archive must not lie one inside the other.")
        check_target(output, force=force)
    with archive.files.held_open():
        rewrite, outcome = _plan_stock(archive) if archive.is_stock else _plan(archive)
        if output:
            rewrite.to(output)
        elif outcome.change and archive.files.is_tar:
            raise TsllmError("tsllm does not write a .tar.gz. Give --output FILE.mar, or a folder.")
        elif outcome.change:
            rewrite.in_place()
    return outcome


def _plan_stock(archive: Archive) -> tuple[Rewrite, Outcome]:
    """An archive of torch-model-archiver has no engine. It may have a copy of a handler that an earlier tsllm had."""
    if any(map(is_engine_file, archive.files.sizes)):
        raise ModelError("torch-model-archiver made it, with a tsllm among its extra files. Use `tsllm build`.")
    source = new_handler(archive.files, archive.handler_file)
    notes = check_loadable(archive, checks_handler=not source).notes
    if not source:
        return Rewrite(archive.files, []), Outcome(None, notes)
    rewrite = Rewrite(archive.files, [Entry.of_text(archive.handler_file, source)])
    return rewrite, Outcome(f"a {archive.handler_file} that suits tsllm {tsllm.__version__}", notes)


def _plan(archive: Archive) -> tuple[Rewrite, Outcome]:
    old, files = archive.manifest, archive.files
    if (state := engine_state(old)) == "newer":
        raise ModelError(
            f"Its engine is of tsllm {old.tsllm_version}, which is newer than the installed {tsllm.__version__}. "
            "Install the newer tsllm."
        )
    hashes = _checked_hashes(archive)
    if state == "current":
        return Rewrite(files, [], _is_manifest, lambda read: _sealed(old, hashes, read)), Outcome(None)

    _check_processor(archive)
    loadable = check_loadable(archive)
    needs_images = loadable.has_vision or bool(_packages(old.requirements) & _packages(layout.IMAGE_REQUIREMENTS))
    requirements = [*layout.REQUIREMENTS, *(layout.IMAGE_REQUIREMENTS if needs_images else ())]
    manifest = replace(
        old,
        format_version=layout.FORMAT_VERSION,
        tsllm_version=tsllm.__version__,
        built_in_format=old.built_in_format or old.format_version,
        requirements=requirements,
        memory=loadable.memory or old.memory,
    )
    new = [*_requirements_file(archive, requirements), *_for_ranks(archive), *engine_entries()]
    kept = {name: entry for name, entry in hashes.items() if not is_engine_file(name)}
    notes = loadable.notes
    if edited := sorted(name for name, entry in kept.items() if entry != old.files.get(name)):
        notes.append(f"Kept as you changed or added them: {', '.join(edited)}.")
    if (manifest.built_in_format or 0) < layout.FORMAT_VERSION:
        notes.append("An earlier release converted its weights. CHANGELOG.md lists the models to build again.")

    def seal(read: Hashes) -> Entry:
        return _sealed(manifest, kept | {entry.name: read[entry.name] for entry in new}, read)

    was = f"{old.tsllm_version}{', another build' * (state == 'different')}"
    rewrite = Rewrite(files, new, lambda name: is_engine_file(name) or _is_manifest(name), seal)
    return rewrite, Outcome(f"the engine of tsllm {tsllm.__version__} (it had {was})", notes)


def _is_manifest(name: str) -> bool:
    return name == layout.MANIFEST


def _sealed(manifest: Manifest, expected: Hashes, read: Hashes) -> Entry:
    """The new manifest. `read` has the hashes that the copy gave, which is the one pass over a zip's weights."""
    for name, entry in read.items():
        if entry != expected[name]:
            raise _altered(name)
    files = dict(sorted(expected.items()))
    return Entry.of_text(layout.MANIFEST, replace(manifest, files=files, engine=engine_digest(files)).to_json())


def _checked_hashes(archive: Archive) -> Hashes:
    """The hash that each file should have. The model and the engine must be as built; other files may be edited."""
    files, recorded = archive.files, archive.manifest.files
    enforce(check_model_files(archive.manifest, files.sizes.get))
    enforce(() if files.zipped else check_unaltered(archive.manifest, archive.path))
    if missing := sorted(recorded.keys() - files.sizes.keys()):
        raise ModelError(f"{shown(missing[0])} is missing. {COPY_AGAIN}")
    hashes: Hashes = {}
    for name, size in files.sizes.items():
        if name in recorded and name.startswith(f"{layout.MODEL_FOLDER}/"):
            hashes[name] = recorded[name]
        elif not _is_manifest(name):
            hashes[name] = {"size": size, "sha256": files.sha256(name)}
            if is_engine_file(name) and hashes[name] != recorded.get(name):
                raise _altered(name)  # perhaps a user's own patch, which an upgrade would lose
    return hashes


def _altered(name: str) -> ModelError:
    return ModelError(f"{shown(name)} has changed since the build. {COPY_AGAIN}")


def _check_processor(archive: Archive) -> None:
    """With a library for another processor, the archive would fall back to plain torch on its own hosts."""
    if LIBRARY_ENTRY in archive.files.sizes:
        with archive.files.open(LIBRARY_ENTRY) as old, library_path().open("rb") as new:
            if old.read(64)[_ELF_MACHINE] != new.read(64)[_ELF_MACHINE]:
                raise ModelError("It was built for another kind of processor. Upgrade it on a host of that kind.")


def _requirements_file(archive: Archive, requirements: list[str]) -> Iterator[Entry]:
    """Today's lines, then the user's own. A line of ours that the user changed or removed is not put back."""
    lines = archive.read_text(layout.REQUIREMENTS_FILE).splitlines()
    recorded = set(archive.manifest.requirements)
    overruled = _packages(recorded - {line.strip() for line in lines})
    ours = [line for line in requirements if not _packages([line]) & overruled]
    theirs = [line for line in lines if line.strip() not in {*recorded, *ours}]
    if set(lines) != {*ours, *theirs}:
        yield Entry.of_text(layout.REQUIREMENTS_FILE, "\n".join([*ours, *theirs]) + "\n")


def _packages(requirements: Iterable[str]) -> set[str]:
    return {canonicalize_name(re.split(r"[^\w.-]", line)[0]) for line in requirements}


def _for_ranks(archive: Archive) -> Iterator[Entry]:
    """Today's engine keeps ranks on loopback with a plugin for torchrun, which the YAML must name."""
    settings = Settings.parse(archive.settings)
    if settings.tensor_parallel_size == 1:
        return
    yield from (Entry.of_text(name, text) for name, text in rendezvous_files().items())
    if not isinstance(torchrun := archive.yaml.get("torchrun"), dict):
        raise ModelError(f"{layout.MODEL_YAML} has tensor_parallel_size, and no `torchrun` section. Build it again.")
    if torchrun.get("rdzv-backend") != layout.RENDEZVOUS:
        values = archive.yaml | {"torchrun": torchrun | {"rdzv-backend": layout.RENDEZVOUS}}
        yield Entry.of_text(layout.MODEL_YAML, yaml.safe_dump(values, sort_keys=False))
