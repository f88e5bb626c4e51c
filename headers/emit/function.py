"""Emit one typed, checked function. The role of each parameter follows from its C type."""

from headers import GeneratorError
from headers.emit.attributes import getter_overloads
from headers.emit.ffi import parameter_types
from headers.emit.names import function_name, snake_case
from headers.emit.scope import ALGO, HEURISTIC_RESULT, STREAM, Scope
from headers.emit.text import bracketed
from headers.facts import base_type, dotted
from headers.manifest import Hint, first_match

_TEXT_BYTES = 256
_LOG_CALLBACK = ["int", "const char*", "const char*"]


class Wrapper:
    """The Python function for the C function `c_name`."""

    def __init__(self, scope: Scope, c_name: str) -> None:
        self._scope = scope
        self._model = model = scope.model
        self._c_name = c_name
        self._function = model.functions[c_name]
        self._target = self._function.get("calls", c_name)
        self.name = function_name(model.library, c_name)
        self._parameters: list[str] = []  # of the Python function
        self._before: list[str] = []  # statements
        self._arguments: list[str] = []  # of the C function
        self._results: list[tuple[str, str]] = []  # expression, annotation
        self._handles: list[str] = []  # the parameters that are handles
        self._pending = [
            (snake_case(name), model.resolve(c_type), model.library.hint(c_name, name))
            for name, c_type in parameter_types(model, c_name, self._function).items()
        ]

    def blocks(self) -> list[str]:
        """The function's source, after its overloads if it has any."""
        name, c_type, _ = self._pending[0] if self._pending else ("", "", None)
        if self._c_name.endswith("Destroy") and (handle := self._scope.handle(c_type)):
            if len(self._pending) > 1:
                raise self._unbound(*self._pending[1][:2])
            kind = self._scope.name(handle)
            self._parameters.append(f"{name}: {kind}")
            arguments = [name, f'"{name}"', f'"{self._c_name}"']
            return [self._definition("None", [bracketed(f"    {kind}._destroy(", arguments, ")")])]
        while self._pending:
            name, c_type, hint = self._pending.pop(0)
            if self._scope.is_attribute(c_type):
                return self._attribute_access(name, c_type)
            roles = (self._hinted, self._handle, self._value, self._sequence, self._output)
            if not any(role(name, c_type, hint) for role in roles):
                raise self._unbound(name, c_type)
        return [self._call()]

    def _unbound(self, name: str, c_type: str) -> GeneratorError:
        return GeneratorError(f"{self._c_name}: no rule passes {name}, of type {c_type}")

    def _takes(self, name: str, annotation: str, argument: str, hint: Hint) -> bool:
        default = f" = {hint.default}" if hint.default else ""
        self._parameters.append(f"{name}: {annotation}{default}")
        self._arguments.append(argument)
        return True

    def _gives(self, name: str, make: str, result: str, annotation: str) -> bool:
        self._before.append(f"    {name} = {make}")
        self._arguments.append(name)
        self._results.append((result, annotation))
        return True

    def _next_is(self, *c_types: str) -> bool:
        return tuple(c_type for _, c_type, _ in self._pending[: len(c_types)]) == c_types

    # Each role answers whether the parameter is of its kind, and if so handles it.

    def _hinted(self, name: str, c_type: str, hint: Hint) -> bool:
        base = base_type(c_type)
        if name in ("alpha", "beta"):
            if name == "alpha":
                self._convert_scalars()
            return self._takes(name, "_m.Scalar", f"{name}_pointer", hint)
        if hint.device:
            return self._takes(name, "int", f'_m.address(ffi, {name}, "{name}", "{c_type}")', hint)
        if hint.output:
            return self._gives(name, f'ffi.new("{hint.output}*")', f"int({name}[0])", "int")
        if hint.exchange and base in self._model.enums:
            kind = self._scope.name(base)
            self._parameters.append(f"{name}: {kind} | int")
            make = f'ffi.new("{c_type}", _m.enumerator({name}, {kind}, "{name}"))'
            return self._gives("former", make, f"_m.member({kind}, former[0])", kind)
        if hint.length and (integer := self._scope.integer(base)):
            argument = f'_m.integers(ffi, {name}, "{base}[]", "{integer}", "{name}", {hint.length})'
            return self._takes(name, "Sequence[int]", argument, hint)
        return False

    def _convert_scalars(self) -> None:
        call = first_match(self._model.library.scalars, self._c_name)
        if call is None:
            raise GeneratorError(f"{self._c_name}: the manifest's scalars table has no entry")
        opening = f"    alpha_pointer, beta_pointer = _m.{call[0]}("
        self._before.append(bracketed(opening, ["ffi", *call[1:], "alpha", "beta"], ")"))

    def _handle(self, name: str, c_type: str, hint: Hint) -> bool:
        handle = self._scope.handle(c_type)
        if handle is None:
            return False
        kind = self._scope.name(handle)
        writable_struct = self._scope.handles[handle][1] and not c_type.startswith("const ")
        if self._c_name.endswith("Init") and writable_struct and not self._results:
            return self._initialised(name, handle)
        self._handles.append(name)
        method = "_pointer_or_null" if hint.optional else "_pointer"
        annotation = self._scope.handle_annotation(handle) + " | None" * hint.optional
        return self._takes(name, annotation, f'{kind}.{method}({name}, "{name}")', hint)

    def _initialised(self, name: str, handle: str) -> bool:
        """A struct that C callers allocate. Unless an algorithm, it needs the other handles."""
        kind = self._scope.name(handle)
        later = [other for other, c_type, _ in self._pending if self._scope.handle(c_type)]
        parents = [] if handle == ALGO else self._handles + later
        self._before.append(bracketed(f"    {name} = {kind}._allocate(", parents, ")"))
        self._arguments.append(f"{name}._ptr")
        if "calls" in self._function:
            self._arguments.append(f"{name}._size")
        self._results.append((name, kind))
        return True

    def _value(self, name: str, c_type: str, hint: Hint) -> bool:
        named = f'{name}, "{name}"'
        if c_type in self._model.enums:
            kind = self._scope.name(c_type)
            argument = f'_m.enumerator({name}, {kind}, "{name}")'
            return self._takes(name, f"{kind} | int", argument, hint)
        if integer := self._scope.integer(c_type):
            return self._takes(name, "int", f'_m.integer({name}, "{integer}", "{name}")', hint)
        if c_type in ("void*", "const void*"):
            return self._takes(name, "int | None", f"_m.address(ffi, {named})", hint)
        if c_type == STREAM:
            return self._takes(name, "int | None", f'_m.address(ffi, {named}, "{STREAM}")', hint)
        if c_type == "const char*":
            return self._takes(name, "_m.FilePath", f"_m.file_path({named})", hint)
        if c_type == "FILE*":
            return self._takes(name, "_m.File", f"_m.file(ffi, {named})", hint)
        callback = self._model.callbacks.get(c_type)
        if callback and list(callback["parameters"].values()) == _LOG_CALLBACK:
            argument = f'_m.log_callback(ffi, {named}, "{c_type}")'
            return self._takes(name, "_m.LogCallback | None", argument, hint)
        return False

    def _sequence(self, name: str, c_type: str, hint: Hint) -> bool:
        base = base_type(c_type)
        if c_type == "void**":
            argument = f'_m.addresses(ffi, {name}, "{name}", "void*")'
            return self._takes(name, "Sequence[int]", argument, hint)
        if c_type == f"{STREAM}*" and self._next_is("int32_t"):
            self._takes(
                name, "Sequence[int]", f'_m.addresses(ffi, {name}, "{name}", "{base}")', hint
            )
            self._pending.pop(0)
            self._arguments.append(f"len({name})")
            return True
        if c_type == "char*" and self._next_is("int"):
            self._gives(name, f'ffi.new("char[{_TEXT_BYTES}]")', f"_m.text(ffi, {name})", "str")
            self._pending.pop(0)
            self._arguments.append(str(_TEXT_BYTES))
            return True
        if c_type.endswith("[]") and self._next_is("int*") and (item := self._read(base, "item")):
            # (int capacity, T items[], int* count)
            capacity = self._parameters[-1].partition(":")[0]
            self._pending.pop(0)
            self._before.append(f'    items = _m.results(ffi, "{base}", {capacity})')
            result = f"[{item[0]} for item in items[0 : count[0]]]"
            self._arguments.append("items")
            return self._gives("count", 'ffi.new("int*")', result, f"list[{item[1]}]")
        return False

    def _output(self, name: str, c_type: str, hint: Hint) -> bool:
        target = c_type.removesuffix("*")
        if target == c_type or (c_type.startswith("const ") and target != "const char*"):
            return False
        if read := self._read(target, f"{name}[0]"):
            return self._gives(name, f'ffi.new("{c_type}")', *read)
        if target in self._model.structs:
            make = f'_m.Storage(library, "{target}")'
            self._gives(name, make, f"bytes({name})", "bytes")
            self._arguments[-1] += ".pointer"
            return True
        return False

    def _read(self, c_type: str, value: str) -> tuple[str, str] | None:
        """The expression that makes a Python object of a C value, and its annotation."""
        if self._scope.integer(c_type):
            return f"int({value})", "int"
        if c_type in ("float", "double"):
            return f"float({value})", "float"
        if c_type == "const char*":
            return f"_m.text(ffi, {value})", "str"
        kind = self._scope.name(c_type)
        if c_type in self._model.enums:
            return f"_m.member({kind}, {value})", kind
        if self._scope.handle(c_type):
            return f"{kind}._adopt({value})", kind
        if c_type == HEURISTIC_RESULT:
            return f"{kind}._read({value})", kind
        return None

    # The three kinds of body.

    def _call(self) -> str:
        body = list(self._before)
        returns = self._function["returns"]
        if returns == self._model.library.status:
            body.append(bracketed("    _calls.call(", [f'"{self._target}"', *self._arguments], ")"))
        elif read := self._read(self._model.resolve(returns), "result"):
            body.append(bracketed(f"    result = raw.{self._target}(", self._arguments, ")"))
            self._results.insert(0, read)
        else:
            raise self._unbound("the result", returns)
        annotation = ", ".join(annotation for _, annotation in self._results) or "None"
        if self._results:
            body.append("    return " + ", ".join(result for result, _ in self._results))
        return self._definition(f"tuple[{annotation}]" if self._results[1:] else annotation, body)

    def _attribute_access(self, key: str, enum: str) -> list[str]:
        """(handles..., attribute, buffer, size[, size written])"""
        rest = [c_type for _, c_type, _ in self._pending]
        table = self._scope.attribute_table(enum)
        head = list(self._parameters)
        self._parameters.append(f"{key}: {self._scope.name(enum)} | int")
        common = [f'"{self._c_name}"', self._handles[-1], key]
        if rest == ["const void*", "size_t"]:
            self._parameters.append("value: _m.AttributeValue")
            body = bracketed(f"    {table}.set(", [*common, "value", *self._arguments], ")")
            return [self._definition("None", [body])]
        if rest not in (["void*", "size_t"], ["void*", "size_t", "size_t*"]):
            raise self._unbound(*self._pending[0][:2])
        options = ["reports_size=True"] * (len(rest) == 3)
        body = bracketed(f"    return {table}.get(", [*common, *self._arguments, *options], ")")
        overloads = getter_overloads(self._scope, enum, self.name, head, key)
        return [*overloads, self._definition("Any", [body])]

    def _definition(self, returns: str, body: list[str]) -> str:
        signature = bracketed(f"def {self.name}(", self._parameters, f") -> {returns}:")
        return "\n".join([signature, f'    """``{self._c_name}``{self._availability()}"""', *body])

    def _availability(self) -> str:
        releases, found = self._model.releases, self._model.exported[self._target]
        if not found:
            return ", which no known release exports."
        first = f" from {dotted(found[0])}" * (found[0] != releases[0])
        last = f" up to {dotted(found[-1])}" * (found[-1] != releases[-1])
        return f", in releases{first}{last}." if first or last else ""
