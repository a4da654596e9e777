"""The links in the manual resolve, and the files that it names exist."""

import re
from collections import Counter
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from support.models import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCE_FOLDERS = (".ci", "benchmarks", "csrc", "deploy", "docs", "examples", "handlers", "tests", "tsllm")
IN_AN_ARCHIVE = "model/"  # csrc/ has a folder of that name too
PATH = re.compile(r"(?<![\w./~$:…-])(?:[\w.-]+/)+(?:[\w.-]*\w)?")
FILE_OR_FOLDER = re.compile(r".*(/|\.(py|cpp|h|js|css|html|md|png|txt|toml|json|ya?ml|xml|properties))")


def tokens_of(text):
    blocks = MarkdownIt("commonmark").enable("table").parse(text)
    return [token for block in blocks for token in (block, *(block.children or ()))]


def anchors_of(text):
    """The anchors that GitHub gives the headings. A repeated heading gets -1, -2 and so on."""
    tokens, seen, anchors = tokens_of(text), Counter(), set()
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            title = "".join(child.content for child in tokens[index + 1].children)
            slug = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
            anchors.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
            seen[slug] += 1
    return anchors


def links_of(text):
    for token in tokens_of(text):
        if token.type in ("link_open", "image"):
            yield token.attrGet("href") or token.attrGet("src")
        elif token.type in ("html_block", "html_inline"):
            yield from re.findall(r'(?:href|src)="([^"]*)"', token.content)


def broken_links(page):
    broken = []
    for link in links_of(page.read_text()):
        url = urlsplit(link)
        target = page.parent / unquote(url.path) if url.path else page
        if url.scheme:
            continue
        if not target.exists() or (url.fragment and unquote(url.fragment) not in anchors_of(target.read_text())):
            broken.append(link)
    return broken


def missing_paths(text, sources):
    """A page may shorten a path, as in `engine/engine.py`. One that starts with no folder of ours is not checked."""
    code = [token.content for token in tokens_of(text) if token.type in ("code_inline", "fence")]
    named = [path for each in code for path in PATH.findall(each) if FILE_OR_FOLDER.fullmatch(path)]
    ours = [path for path in named if f"/{path.split('/')[0]}/" in sources and not path.startswith(IN_AN_ARCHIVE)]
    return [path for path in ours if f"/{path}\n" not in sources]


@pytest.fixture(scope="module")
def sources():
    """Every file and folder, one on each line, as in /tsllm/engine/ and /tsllm/engine/engine.py."""
    found = [path for name in SOURCE_FOLDERS for path in (ROOT / name, *(ROOT / name).rglob("*"))]
    return "".join(f"/{path.relative_to(ROOT)}{'/' * path.is_dir()}\n" for path in found)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    assert broken_links(page) == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_named_files_and_folders_exist(page, sources):
    assert missing_paths(page.read_text(), sources) == []


def test_the_readme_lists_every_page():
    listed = set(links_of((ROOT / "README.md").read_text()))
    assert [page.name for page in PAGES[2:] if f"docs/{page.name}" not in listed] == []


def test_the_checks_find_what_is_broken(tmp_path, sources):
    (page := tmp_path / "page.md").write_text(
        "# The `a_b` key's use\n\n```sh\n# Comment\npython examples/gone.py\n```\n\n"
        '[a](#the-a_b-keys-use) [b](page.md#comment) [c](gone.md) <img src="gone.png"> [d](https://example.com/x)\n\n'
        "`tsllm/settings.py`, `engine/engine.py`, `engine/`, `engine/gone.py`, `tsllm/gone/` and `owner/name.json`\n"
    )
    assert broken_links(page) == ["page.md#comment", "gone.md", "gone.png"]
    assert missing_paths(page.read_text(), sources) == ["examples/gone.py", "engine/gone.py", "tsllm/gone/"]
