"""Open one shared library, and make sure that it is the one that was meant."""

import ctypes
import os
import struct

_ELF64 = b"\x7fELF\x02\x01"
_ELF_HEADER = struct.Struct("<40xQ10xHH2x")  # where the section table starts, and its size


class _SymbolInfo(ctypes.Structure):
    _fields_ = (
        ("file", ctypes.c_char_p),
        ("base", ctypes.c_void_p),
        ("symbol", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
    )


def open_library(name: str, anchor: str, *, load: bool = True) -> tuple[ctypes.CDLL, str]:
    """Open a path or a soname that defines the symbol `anchor`; return it with its path.

    With `load=False` only a copy that is already in the process is accepted.
    Raises OSError with the reason otherwise.
    """
    is_path = os.sep in name
    if is_path:
        _check_file(name)
    mode = os.RTLD_LOCAL if load else os.RTLD_NOLOAD
    if load and hasattr(ctypes.CDLL(None), anchor):
        # Another copy is visible to the whole process; ours must not call into it by mistake.
        mode |= getattr(os, "RTLD_DEEPBIND", 0)
    try:
        library = ctypes.CDLL(name, mode)
    except OSError as error:
        raise OSError(str(error).removeprefix(f"{name}: ") if load else "not loaded") from None
    if not hasattr(library, anchor):
        raise OSError(f"another library: it does not export {anchor}")
    path = _file_of(library[anchor])
    # A look-up also searches the dependencies of a library.
    if is_path and os.path.exists(path) and not os.path.samefile(name, path):
        raise OSError(f"another library: it only links to {path}")
    return library, path


def _check_file(path: str) -> None:
    """Refuse what the system's loader would hang on (a pipe) or crash on (a truncated file)."""
    if not os.path.isfile(path):
        raise OSError("not a regular file" if os.path.exists(path) else "no such file or folder")
    with open(path, "rb") as file:
        header = file.read(_ELF_HEADER.size)
    if len(header) < _ELF_HEADER.size or not header.startswith(_ELF64):
        raise OSError("not a 64-bit shared library")
    start, entry_size, entries = _ELF_HEADER.unpack(header)
    expected, size = start + entry_size * entries, os.path.getsize(path)
    if size < expected:
        raise OSError(f"truncated: it has {size} of {expected} bytes")


def _file_of(function: object) -> str:
    info = _SymbolInfo()
    ctypes.CDLL(None).dladdr(function, ctypes.byref(info))
    return os.path.abspath(os.fsdecode(info.file))
