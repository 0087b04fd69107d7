"""Let MkDocs build the site from pages that are written to be read in the repository, as plain Markdown.

The README becomes the home page. Any other file outside docs/ that a page links to becomes a page too.
"""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parents[1].resolve()
DOCS = ROOT / "docs"
README = ROOT / "README.md"
# Code comes first, so that nothing inside it is taken for a link.
CODE_OR_LINK = re.compile(r"```.*?```|`[^`]*`|\]\((?!\w+:)(?P<path>[^)#]+)", re.DOTALL)
SOURCES: dict[str, Path] = {}  # the file that each page of the site comes from


def place_in_site(path: Path) -> str:
    if path == README:
        return "index.md"
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    return path.relative_to(ROOT).as_posix() + ("" if path.suffix == ".md" else ".md")


def linked_files(page: Path) -> list[Path]:
    matches = CODE_OR_LINK.finditer(page.read_text(encoding="utf-8"))
    return [(page.parent / match["path"]).resolve() for match in matches if match["path"]]


def as_markdown(path: Path) -> str:
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".md":
        return text
    return f"# {path.relative_to(ROOT).as_posix()}\n\n````{path.suffix[1:] or 'text'}\n{text}\n````\n"


def on_files(files, config):
    SOURCES.clear()
    waiting = [README, *DOCS.rglob("*.md")]
    while waiting:
        path = waiting.pop()
        if (place := place_in_site(path)) in SOURCES or not path.is_file():  # MkDocs reports a broken link itself
            continue
        SOURCES[place] = path
        if not path.is_relative_to(DOCS):
            files.append(File.generated(config, place, content=as_markdown(path), inclusion=InclusionLevel.NOT_IN_NAV))
        if path.suffix == ".md":
            waiting += linked_files(path)
    return files


def on_page_markdown(markdown, page, config, files):
    source = SOURCES[page.file.src_uri]
    if source.suffix != ".md":
        return markdown

    def for_site(match: re.Match) -> str:
        if not match["path"]:
            return match[0].replace(r"\|", "|")  # only GitHub needs that escape, for code in a table
        target = place_in_site((source.parent / match["path"]).resolve())
        return "](" + Path(os.path.relpath(target, Path(page.file.src_uri).parent)).as_posix()

    return CODE_OR_LINK.sub(for_site, markdown).replace("<details>", "<details markdown>")
