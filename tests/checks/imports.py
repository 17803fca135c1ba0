#!/usr/bin/env python3
"""No two folders or files within a crate import each other, a module and its own children aside."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
USE = re.compile(r"^\s*(?:pub\S* )?use ([\w\s:{},*]+);", re.MULTILINE)

Module = tuple[str, ...]


def expand(tree: str) -> Iterator[Module]:
    """The paths of a `use` tree, such as `a::{b, c::{d as e, f}}`."""
    open_paths: list[Module] = []
    path: Module = ()
    for token in re.findall(r"\w+|[{},]", re.sub(r"\bas \w+", "", tree) + ","):
        if token == "{":
            open_paths.append(path)
        elif token in ",}":
            yield path
            if token == "}":
                open_paths.pop()
            path = open_paths[-1] if open_paths else ()
        else:
            path = (*path, token)


def read_crate(source: Path) -> dict[Module, str]:
    """The code of each module, without its tests and comments."""
    modules = {}
    for file in source.rglob("*.rs"):
        module = file.relative_to(source).with_suffix("").parts
        if any("tests" in part for part in module):
            continue
        code = re.split(r"#\[cfg\(test\)\]\s*mod \w+ \{", file.read_text(encoding="utf-8"))[0]
        code = re.sub(r"//.*", "", code)
        modules[module[:-1] if module[-1] in ("mod", "lib", "main") else module] = code
    return modules


@cache
def imported(code: str) -> list[Module]:
    return [path for tree in USE.findall(code) for path in expand(tree) if path]


def named(code: str) -> list[Module]:
    inline = re.findall(r"\b(?:crate|super)(?:::\w+)+", USE.sub("", code))
    return imported(code) + [tuple(path.split("::")) for path in inline]


def home(modules: dict[Module, str], at: Module, path: Module) -> Module | None:
    """The module that defines what `path` names in `at`, if this crate does."""
    if path[0] not in ("crate", "self", "super") and (*at, path[0]) not in modules:
        return None
    for name in path:
        if name in ("crate", "self", "super"):
            at = {"crate": (), "self": at, "super": at[:-1]}[name]
        elif (*at, name) in modules:
            at = (*at, name)
        else:
            reexport = next((own for own in imported(modules[at]) if own[-1] == name), None)
            return home(modules, at, reexport) if reexport else at
    return at


def circle(source: Path) -> list[Module]:
    """Some siblings that import each other in a circle; none if there are none."""
    modules, uses = read_crate(source), defaultdict(set)
    for module, code in modules.items():
        for other in filter(None, (home(modules, module, path) for path in named(code))):
            depth = next((i + 1 for i, (a, b) in enumerate(zip(module, other)) if a != b), None)
            if depth:
                uses[module[:depth]].add(other[:depth])
    try:
        TopologicalSorter(uses).prepare()
    except CycleError as error:
        return error.args[1]
    return []


def main() -> None:
    circles = {source: circle(source) for source in [*ROOT.glob("*/src"), ROOT / "src"]}
    for source, members in circles.items():
        if members:
            names = " <- ".join("/".join(member) for member in members)
            print(f"{source.relative_to(ROOT)}: {names}")
    failed = sum(map(bool, circles.values()))
    print(f"{len(circles) - failed} passed, {failed} failed")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
