"""Emit `<key>_facts.py`: which release has what."""

from collections.abc import Iterable

from headers.emit.ffi import parameter_types
from headers.emit.names import function_name
from headers.emit.text import bracketed, module
from headers.manifest import Version
from headers.model import Model


def facts_module(model: Model) -> str:
    def symbol(version: Version) -> str:
        return "_V" + "_".join(map(str, version))

    def versions(opening: str, items: Iterable[Version]) -> str:
        symbols = list(map(symbol, items))
        return bracketed(f"{opening}(", symbols, ",)" if len(symbols) == 1 else ")")

    def table(name: str, value_type: str, entries: Iterable[str]) -> str:
        return bracketed(f"{name}: dict[str, {value_type}] = {{", entries, "}")

    def signature(name: str) -> str:
        function = model.functions[name]
        types = ", ".join(parameter_types(model, name, function).values()).replace("[]", "*")
        return f'"{name}": "{function["returns"]}(*)({types or "void"})"'

    def sizes(name: str) -> str:
        entries = [
            f"{symbol(version)}: ({struct['size']}, {struct['alignment']})"
            for version, struct in model.structs[name].items()
        ]
        return bracketed(f'    "{name}": {{', entries, "}")

    inline = {name: f["calls"] for name, f in model.functions.items() if "calls" in f}
    wrapped = [name for name in model.functions if name not in inline.values()]
    enumerators = [
        enumerator
        for name, values in {**model.enums, **model.flags}.items()
        if name not in model.toolkit_enums
        for enumerator in values
    ]
    blocks = [
        "Version = tuple[int, int, int]",
        "\n".join(f"{symbol(version)} = {version}" for version in model.releases),
        versions("RELEASES: tuple[Version, ...] = ", model.releases),
        "# Every function declared for export, and the releases that do export it.\n"
        + table(
            "EXPORTS",
            "tuple[Version, ...]",
            (versions(f'    "{name}": ', found) for name, found in model.exported.items()),
        ),
        "# The type of a pointer to each of them.\n"
        + table("SIGNATURES", "str", map(signature, model.exported)),
        table("INLINE", "str", (f'"{name}": "{target}"' for name, target in inline.items())),
        table(
            "PYTHON_NAMES",
            "str",
            (f'"{function_name(model.library, name)}": "{name}"' for name in wrapped),
        ),
        "# Size and alignment by release.\n"
        + table("STRUCTS", "dict[Version, tuple[int, int]]", map(sizes, model.structs)),
        "# First and last release.\n"
        + table(
            "ENUMERATORS",
            "tuple[Version, Version]",
            (versions(f'    "{name}": ', model.span(name)) for name in enumerators),
        ),
    ]
    summary = f"What each release of {model.library.header} has."
    return module(summary, "# ruff: noqa\n# fmt: off", ["\n\n".join(blocks)])
