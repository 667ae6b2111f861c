"""A Griffe extension. It lets the docstrings be written for `help`, and still read well on the site."""

import copy
import re
import textwrap
from pathlib import Path

import griffe

ROOT = Path(__file__).parents[2]
SURFACE = (ROOT / "tests" / "public_api.txt").read_text()
PUBLIC = re.findall(r"(?m)^replaydb[\w.]+", SURFACE)


class ForReaders(griffe.Extension):
    def on_package(self, *, pkg, **_):
        griffe.DataclassesExtension().on_package(pkg=pkg)  # Now, since it needs the annotations.
        named = {}  # Each public class, function and constant, under its first name.
        for name in PUBLIC:
            if name.rpartition(".")[0] not in PUBLIC:
                found = pkg.modules_collection[name]
                named.setdefault(found.final_target if found.is_alias else found, name)

        homes = {}
        inherited = {kind: members_of(kind) for kind in named if kind.is_class}
        for kind in sorted(
            inherited, key=lambda kind: (named[kind] != "replaydb.Buffer", len(public_bases(kind, named)))
        ):
            gather_members(kind, inherited[kind], named, homes)
            name_error_bases(kind, named[kind])
            if f"\n{named[kind]}\n" in f"\n{SURFACE}" or "not public" in text_of(
                kind.members.get("__init__")
            ):
                hide_constructor(kind)

        for owner in [pkg, *named]:
            for each in [owner, *(owner.members.values() if owner.is_class else ())]:
                drop_annotations(each)
                if each.docstring:
                    each.docstring = griffe.Docstring(
                        with_links(with_plain_returns(each.docstring.value), owner, named),
                        parent=each,
                        parser=each.docstring.parser,
                        parser_options=each.docstring.parser_options,
                    )


def text_of(member):
    return member.docstring.value if member is not None and member.docstring else ""


def public_bases(kind, named):
    return [base for base in kind.mro() if base in named]


def members_of(kind):
    """By name, each definition of a public member, from the class's own to its furthest base's."""
    found = {}
    for base in [kind, *kind.mro()]:
        for name, member in base.members.items():
            if not name.startswith("_"):
                found.setdefault(name, []).append(member)
    return found


def gather_members(kind, members, named, homes):
    """A docstring is shown once, on the first class that has it. Other classes list links to it."""
    elsewhere = {}
    for name, definitions in members.items():
        documented = next(filter(text_of, definitions), None)
        if documented is None:  # The docstring of its class describes it.
            if (base := definitions[0].parent) is not kind and base in named:
                elsewhere.setdefault(named[base], []).append(f"`{name}`")
            continue
        path = f"{named[kind]}.{name}"
        home = "replaydb.Buffer" if text_of(documented) == f"As `Buffer.{name}`." else None
        if home is None and not named[kind].endswith("DeviceBuffer") and ".compat." not in path:
            home = homes.setdefault(documented.path, named[kind])
        if home in (None, named[kind]):
            member = copy.copy(definitions[0])
            member.docstring = documented.docstring
            member.parent = kind
            kind.members[name] = member
        else:
            kind.members.pop(name, None)
            elsewhere.setdefault(home, []).append(f"[`{name}`][{home}.{name}]")
    for home, links in elsewhere.items():
        kind.docstring.value += f"\n\nThe same as on `{home.rpartition('.')[2]}`: {', '.join(sorted(links))}."


def hide_constructor(kind):
    kind.decorators = []  # Or a dataclass would get one again.
    for base in [kind, *kind.mro()]:
        base.members.pop("__init__", None)


def name_error_bases(kind, name):
    if found := re.search(rf"(?m)^{name} < (.*), Exception$", SURFACE):
        bases = ", ".join(f"`{base}`" for base in found[1].split(", "))
        kind.docstring.value += f"\n\nIt derives from {bases}."


def with_plain_returns(text):
    """As a paragraph. The section would be a list whose one item has no name."""
    return re.sub(
        r"(?m)^Returns:\n((?:    .*\n?)+)", lambda found: f"**Returns:** {textwrap.dedent(found[1])}", text
    )


def drop_annotations(each):
    """They name private aliases. The docstrings say what each argument takes."""
    if each.is_attribute:
        each.annotation = each.value = None
    elif each.is_function:
        each.returns = None
        for parameter in each.parameters:
            parameter.annotation = None
            if str(parameter.default) == "Stored.STORED":
                parameter.default = "..."


def with_links(text, owner, named):
    """`Buffer.close` becomes a link to that entry, and docs/guide.md#views one to that page."""

    def to_entry(found):
        first, _, member = found[1].partition(".")
        targets = [each for each in named if each.name == first]
        if len(targets) > 1:  # Such as the two classes called ReplayBuffer: take the nearest.
            targets = [each for each in targets if owner.path.split(".")[:3] == each.path.split(".")[:3]]
        if len(targets) != 1 or (targets[0] is owner and not member):
            return found[0]
        has_entry = member and text_of(targets[0].members.get(member))
        return f"[{found[0]}][{named[targets[0]]}{f'.{member}' if has_entry else ''}]"

    def to_page(found):
        title = (ROOT / "docs" / found[1]).read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        return f"[{title}](../{found[1]}{found[2] or ''})"

    text = re.sub(r"(?<!\[)`([A-Z]\w+(?:\.\w+)?|[a-z]+_\w+)`", to_entry, text)
    return re.sub(r"docs/([\w-]+\.md)(#[\w-]+)?", to_page, text)
