"""Markdown tables, and the parts of the manual that commands write."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def fill(page: Path, name: str, text: str) -> None:
    """Replace what stands between `<!-- begin NAME -->` and `<!-- end NAME -->`."""
    begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
    before, _, rest = page.read_text(encoding="utf-8").partition(begin)
    if end not in rest:
        raise ValueError(f"{page} has no {begin} with an {end} after it")
    page.write_text(f"{before}{begin}\n{text}\n{rest[rest.index(end) :]}", encoding="utf-8")


def machine() -> str:
    """The GPU and the releases that a result belongs to. Exits if there is no GPU."""
    import torch

    from ltbind import lt, splt

    if not torch.cuda.is_available():
        sys.exit("This command needs a GPU, and PyTorch finds none.")
    dense, sparse = (".".join(map(str, face.library.version)) for face in (lt, splt))
    return (
        f"{torch.cuda.get_device_name()}, cuBLASLt {dense}, cuSPARSELt {sparse}, "
        f"PyTorch {torch.__version__}"
    )
