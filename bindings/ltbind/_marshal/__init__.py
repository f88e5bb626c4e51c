"""The hand-written half of the low level: everything that the generated functions call."""

from ltbind._marshal.attributes import Attributes, AttributeValue
from ltbind._marshal.calls import Calls, DriverCalls
from ltbind._marshal.handles import Handle, Ref, Value
from ltbind._marshal.logger import File, LogCallback, file, log_callback
from ltbind._marshal.scalars import Scalar, dense_scalars, sparse_scalars
from ltbind._marshal.storage import Storage
from ltbind._marshal.traps import DenseCalls, SparseCalls
from ltbind._marshal.values import (
    FilePath,
    address,
    addresses,
    enumerator,
    file_path,
    integer,
    integers,
    member,
    results,
    text,
)

__all__ = [
    "AttributeValue",
    "Attributes",
    "Calls",
    "DenseCalls",
    "DriverCalls",
    "File",
    "FilePath",
    "Handle",
    "LogCallback",
    "Ref",
    "Scalar",
    "SparseCalls",
    "Storage",
    "Value",
    "address",
    "addresses",
    "dense_scalars",
    "enumerator",
    "file",
    "file_path",
    "integer",
    "integers",
    "log_callback",
    "member",
    "results",
    "sparse_scalars",
    "text",
]
