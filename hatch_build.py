"""The wheel's build hook, which keeps it under 300 KB.

It leaves out comments and the docstrings of private code, and indents with tabs. Every statement
keeps its line, so a traceback still points into the repository. Most private files go
into one inner archive, where they compress together; `ltbind._library.packed` finds them.
"""

import ast
import base64
import hashlib
import io
import re
import tokenize
import zipfile
from copy import copy
from fnmatch import fnmatch
from typing import Any

import deflate
from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Hook(BuildHookInterface):  # type: ignore[type-arg]
    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if version == "editable":
            return
        with zipfile.ZipFile(artifact_path) as wheel:
            files = {entry: wheel.read(entry) for entry in wheel.infolist()}
        record = next(entry for entry in files if entry.filename.endswith(".dist-info/RECORD"))
        del files[record]
        packed = [x for x in files if any(fnmatch(x.filename, p) for p in self.config["packed"])]
        for entry, data in files.items():
            name = entry.filename
            if name.endswith(".py"):
                data = without_signature_types(data) if entry in packed else data
                public = any(fnmatch(name, pattern) for pattern in self.config["public"])
                files[entry] = with_tabs(without_prose(data.decode(), name, public)).encode()
            elif name.endswith((".cu", ".cuh")):
                files[entry] = re.sub(rb" *//.*", b"", data)
        archive = copy(record)
        archive.filename = "ltbind/_packed"
        pairs = [(x.filename.removeprefix("ltbind/").encode(), files.pop(x)) for x in packed]
        files[archive] = b"\0".join(part for pair in pairs for part in pair)
        rows = [_record_row(entry.filename, data) for entry, data in files.items()]
        files[record] = "".join([*rows, f"{record.filename},,\n"]).encode()
        with zipfile.ZipFile(artifact_path, "w") as wheel:
            for entry, data in files.items():
                with wheel.open(entry, "w") as member:
                    vars(member)["_compressor"] = _Tighter()  # zipfile has no public way
                    member.write(data)


class _Tighter:
    """The zip format's usual compression, by libdeflate, which saves 6 KB. It takes one write."""

    def compress(self, data: bytes) -> bytes:
        return bytes(deflate.deflate_compress(data, 12))

    def flush(self) -> bytes:
        return b""


def without_prose(source: str, path: str, public: bool) -> str:
    """`source` without comments and docstrings. If `public`, only private names lose theirs."""
    lines = source.splitlines()
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.COMMENT:
            row, column = token.start
            lines[row - 1] = lines[row - 1][:column].rstrip()
    for parent in ast.walk(ast.parse(source)):
        if not isinstance(parent, ast.Module | ast.ClassDef | ast.FunctionDef):
            continue
        if public and not re.search("(^|/)_[^_]", getattr(parent, "name", path)):
            continue
        for node in parent.body:
            match node:
                case ast.Expr(ast.Constant(str()), lineno=first, end_lineno=int(last)):
                    stand_in = " " * node.col_offset + "pass" if len(parent.body) == 1 else ""
                    lines[first - 1 : last] = [stand_in] + [""] * (last - first)
    return "".join(f"{line}\n" for line in lines)


def without_signature_types(source: bytes) -> bytes:
    """For the inner archive, which no type checker reads. An annotation of several lines stays."""
    lines, cuts = source.splitlines(keepends=True), []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.arg) and node.annotation:
            cuts.append((node.annotation, b":"))
        elif isinstance(node, ast.FunctionDef) and node.returns:
            cuts.append((node.returns, b" ->"))
    for annotation, mark in sorted(cuts, key=lambda cut: -cut[0].col_offset):
        line = lines[annotation.lineno - 1]
        before = line[: annotation.col_offset].rstrip()
        if annotation.lineno == annotation.end_lineno and before.endswith(mark):
            lines[annotation.lineno - 1] = (
                before.removesuffix(mark) + line[annotation.end_col_offset :]
            )
    return b"".join(lines)


def with_tabs(source: str) -> str:
    """Only lines that start with a token change, so no string does."""
    lines = source.splitlines(keepends=True)
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        row, column = token.start
        if token.string.strip() and lines[row - 1].startswith(" " * column + token.string[0]):
            lines[row - 1] = "\t" * (column // 4) + lines[row - 1][column:]
    return "".join(lines)


def _record_row(name: str, data: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
    return f"{name},sha256={digest},{len(data)}\n"
