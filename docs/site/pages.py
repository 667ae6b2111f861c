"""MkDocs hooks. They let the pages be written for the repository, and still work on the site."""

import logging
import os
import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+(?=(?:#[^)\s]*)?\))")
CODE = re.compile(r"(^```.*?^```$|`[^`\n]*`)", re.DOTALL | re.MULTILINE)

log = logging.getLogger("mkdocs.hooks")


def relinked(markdown, new_target):
    """With each relative link outside code passed through `new_target`."""
    parts = CODE.split(markdown)
    parts[::2] = [LINK.sub(lambda link: new_target(link[0]), part) for part in parts[::2]]
    return "".join(parts)


def on_files(files, config):
    """Makes the README the home page, and a page of each file outside docs/ that a page links to."""

    def add(uri, content):
        if old := files.get_file_from_path(uri):
            files.remove(old)
        files.append(File.generated(config, uri, content=content))

    def uri_of(path):
        if path == ROOT / "README.md":
            return "index.md"
        if path.is_relative_to(DOCS) or not path.is_file():  # MkDocs reports those that lead nowhere.
            return Path(os.path.relpath(path, DOCS)).as_posix()
        name = path.relative_to(ROOT).as_posix()
        uri = f"source/{name.lstrip('.')}.md"
        add(uri, f"---\nsearch:\n  exclude: true\n---\n# {name}\n\n{fenced(path)}")
        return uri

    for page in [ROOT / "README.md", *(Path(file.abs_src_path) for file in files.documentation_pages())]:
        uri = uri_of(page)

        def new_target(target, page=page, uri=uri):
            return posixpath.relpath(uri_of((page.parent / target).resolve()), posixpath.dirname(uri) or ".")

        text = page.read_text(encoding="utf-8")
        if (new := relinked(text, new_target)) != text:
            add(uri, new)


def fenced(path):
    return f"````{'python' if path.suffix == '.py' else 'text'}\n{path.read_text(encoding='utf-8')}````\n"


def on_post_build(config):
    """Warns, which fails the build, of a missing public name or argument, or a load from another host."""
    site = Path(config.site_dir)
    pages = {path: path.read_text(encoding="utf-8") for path in site.rglob("*.html")}
    for path, html in pages.items():
        for tag in re.findall(r'<(?:script|link|img|iframe)\b[^>]*="(?:https?:)?//[^>]*>', html):
            log.warning("%s loads from another host: %s", path.relative_to(site), tag)

    api = "".join(html for path, html in pages.items() if path.is_relative_to(site / "api"))
    entries = dict(re.findall(r'(?s)<h\d id="(replaydb[\w.]*)"(.*?)(?=<h\d|</article>)', api))
    surface = (ROOT / "tests" / "public_api.txt").read_text()
    for name, signature in re.findall(r"(?m)^(replaydb[\w.]+)(\(.*)?", surface):
        owner, _, member = name.rpartition(".")
        is_listed = f">{member}<" in entries.get(owner, "") or f"replaydb.{member}" in entries
        if name not in entries and not is_listed and not member.startswith("__"):
            log.warning("%s is public, but is on no page of docs/api", name)
        # TorchRL's metaclass lends its own signature to the classes that derive from it.
        if "doc-signature" in entries.get(name, "") and "use_ray_service" not in signature:
            shown = entries[name].partition("doc-contents")[0]
            for argument in re.findall(r"(?:\(|, )\**([a-z]\w*)", signature):
                if f">{argument}<" not in shown:
                    log.warning("the signature of %s lacks %s", name, argument)
