"""Stage 3: merge the facts of all releases of a library."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from headers import GeneratorError
from headers.facts import Facts, Function, Struct, base_type, dotted, version_of
from headers.manifest import Library, Version


@dataclass
class Model:
    """Everything that any release declares. Where releases may differ, the newest one wins."""

    library: Library
    releases: list[Version] = field(default_factory=list)
    functions: dict[str, Function] = field(default_factory=dict)
    typedefs: dict[str, str] = field(default_factory=dict)
    callbacks: dict[str, Function] = field(default_factory=dict)
    structs: dict[str, dict[Version, Struct]] = field(default_factory=dict)
    enums: dict[str, dict[str, int]] = field(default_factory=dict)
    flags: dict[str, dict[str, int]] = field(default_factory=dict)
    attributes: dict[str, str] = field(default_factory=dict)
    declared: dict[str, list[Version]] = field(default_factory=dict)  # for every name above
    exported: dict[str, list[Version]] = field(default_factory=dict)
    toolkit_enums: set[str] = field(default_factory=set)  # not versioned with the library

    def span(self, name: str) -> tuple[Version, Version]:
        """The first and last release that declare `name`."""
        return self.declared[name][0], self.declared[name][-1]

    def resolve(self, c_type: str) -> str:
        """`c_type` with its typedefs followed, except those that name a pointer."""
        name = base_type(c_type)
        target = self.typedefs.get(name)
        if target is None or target.endswith("*"):
            return c_type
        return self.resolve(c_type.replace(name, target))


def merge(library: Library, releases: Sequence[Facts]) -> Model:
    model = Model(library)
    for facts in sorted(releases, key=version_of):
        _add(model, facts)
    for values in model.enums.values():
        numbered: dict[int, str] = {}
        for name in filter(model.attributes.__contains__, values):
            if (other := numbered.setdefault(values[name], name)) != name:
                raise GeneratorError(f"the attributes {other} and {name} share a number: omit one")
    if library.integer_handles:
        for name, target in model.typedefs.items():
            if re.fullmatch(r"struct \w+\*", target):
                model.typedefs[name] = "uintptr_t"
    return model


def _add(model: Model, facts: Facts) -> None:
    version = version_of(facts)
    model.releases.append(version)

    def declare(name: str, old: object = None, new: object = None) -> None:
        """One binding serves every release, so what it depends on may not change."""
        if old is not None and old != new:
            raise GeneratorError(
                f"{model.library.key}: {name} is {old} in {dotted(model.span(name)[1])} "
                f"but {new} in {dotted(version)}"
            )
        model.declared.setdefault(name, []).append(version)

    for name, target in facts["typedefs"].items():
        declare(name, model.typedefs.get(name), target)
        model.typedefs[name] = target
    for name, c_type in facts["attributes"].items():
        if not model.library.omits(name) and model.attributes.setdefault(name, c_type) != c_type:
            declare(name, model.attributes[name], c_type)
    for known, new in (
        (model.functions, facts["functions"]),
        (model.callbacks, facts["callbacks"]),
    ):
        for name, function in new.items():
            old = _signature(model, known[name]) if name in known else None
            declare(name, old, _signature(model, function))
            known[name] = function
    for name, function in facts["functions"].items():
        if "calls" not in function:
            model.exported.setdefault(name, []).extend([version] * (name in facts["exports"]))
    for name, struct in facts["structs"].items():
        history = model.structs.setdefault(name, {})
        # An opaque struct, which has one field, may change its size.
        fixed = next((old["fields"] for old in history.values() if len(old["fields"]) > 1), None)
        declare(name, fixed, struct["fields"])
        history[version] = struct
    enums = {name: enum["values"] for name, enum in facts["enums"].items()}
    for groups, members in ((model.enums, enums), (model.flags, facts["flags"])):
        for name, values in members.items():
            if groups is model.enums:
                declare(name)
            merged = groups.setdefault(name, {})
            for enumerator, value in values.items():
                if not model.library.omits(enumerator):
                    declare(enumerator, merged.get(enumerator), value)
                    merged[enumerator] = value
    model.toolkit_enums.update(
        name for name, enum in facts["enums"].items() if enum["header"] == "library_types.h"
    )


def _signature(model: Model, function: Function) -> list[str]:
    types = (function["returns"], *function["parameters"].values())
    return [model.resolve(c_type).removeprefix("const ") for c_type in types]
