"""Emit attribute tables, and the overloads that give each attribute's value its type."""

from headers import GeneratorError
from headers.emit.names import member_names
from headers.emit.scope import Scope
from headers.emit.text import bracketed
from headers.manifest import first_match


def attribute_table(scope: Scope, enum: str) -> str:
    entries = [
        bracketed(f"        {member}: (", [f'"{name}"', f'"{c_type}"', kind], ")")
        for name, member, c_type, kind in _attributes(scope, enum)
    ]
    table = bracketed("    {", entries, "}")
    opening = f"{scope.attribute_table(enum)} = _m.Attributes("
    return bracketed(opening, ["_calls", scope.name(enum), table], ")")


def getter_overloads(scope: Scope, enum: str, name: str, head: list[str], key: str) -> list[str]:
    """Overloads of the function `name`, whose parameters are `head` and then the attribute."""
    groups: dict[str, list[str]] = {}
    for c_name, member, c_type, kind in _attributes(scope, enum):
        result = kind
        if kind not in ("int", "float") and _is_open(scope, c_name):
            result = f"{kind} | int"
        groups.setdefault(f"list[{kind}]" if c_type.endswith("[]") else result, []).append(member)
    keys = {r: bracketed(f"    {key}: Literal[", members, "]") for r, members in groups.items()}
    return [
        "@overload\n" + bracketed(f"def {name}(", [*head, parameter], f") -> {result}: ...")
        for result, parameter in {**keys, "Any": f"{key}: int"}.items()
    ]


def _is_open(scope: Scope, attribute: str) -> bool:
    """Whether a plain int is a normal value: -1 for "no data type", or a borrowed handle."""
    return attribute.endswith("_DATA_TYPE") or scope.model.attributes[attribute] in scope.handles


def _attributes(scope: Scope, enum: str) -> list[tuple[str, str, str, str]]:
    """Each attribute's C name, enum member, C type and Python type."""
    model = scope.model
    names = list(model.enums[enum])
    rows = []
    for name, member in zip(names, member_names(scope.manifest, enum, names), strict=True):
        c_type = model.attributes[name]
        values = first_match(model.library.attribute_values, name)
        if c_type in scope.handles:
            c_type, values = "void*", c_type
        elif c_type in model.enums:
            c_type, values = "int32_t", c_type
        element = c_type.removesuffix("[]")
        if integer := scope.integer(element):
            c_type = c_type.replace(element, integer)
        elif element not in ("float", "void*"):
            raise GeneratorError(f"the attribute {name} has the unknown type {c_type}")
        if values and values not in (*model.enums, *model.flags, *scope.handles):
            raise GeneratorError(f"attribute_values gives {name} the unknown type {values}")
        kind = scope.name(values) if values else "float" if c_type == "float" else "int"
        rows.append((name, f"{scope.name(enum)}.{member}", c_type, kind))
    return rows
