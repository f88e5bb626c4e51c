"""One algorithm of cuBLASLt with its configuration."""

from functools import cached_property

from ltbind import lt
from ltbind._plan import caches
from ltbind._tuning.store_file import Config

FIELDS = (
    *("id", "tile_id", "stages_id", "cluster_shape_id", "inner_shape_id"),
    *("custom_option", "cta_swizzling", "splitk_num", "reduction_scheme"),
)
STAGE_BYTES = 128  # along k; every stage of algorithm 66 is a multiple of this
NO_REDUCTION, IN_COMPUTE_TYPE = 0, 2  # the other schemes round partial sums to the result's type


class Algorithm:
    """Its `algo` must not change any more."""

    def __init__(self, algo: lt.MatmulAlgo, workspace: int) -> None:
        self.algo, self.address, self.workspace = algo, int(algo), workspace
        self._fields: Config = {}

    @staticmethod
    def shared(algo: lt.MatmulAlgo, workspace: int) -> "Algorithm":
        """Nearby row counts are offered the same algorithms, which are then read only once."""
        key = (lt.MatmulAlgo, algo.to_bytes(), workspace)
        found: Algorithm = caches.SHARED.once(key, lambda: Algorithm(algo, workspace))
        return found

    def get(self, field: str) -> int:
        if field not in self._fields:
            attribute = lt.MatmulAlgoConfigAttribute[field.upper()]
            self._fields[field] = int(lt.matmul_algo_config_get_attribute(self.algo, attribute))
        return self._fields[field]

    @cached_property
    def config(self) -> Config:
        """All who ask get one dict, and must not change it."""
        return {field: self.get(field) for field in FIELDS}

    @property
    def splits(self) -> int:
        return max(self.get("splitk_num"), 1)

    @property
    def tile(self) -> tuple[int, int]:
        """Its extent along n and m. The usual one stands in if the library names none."""
        height, width = sizes_of(lt.MatmulTile, self.get("tile_id")) or (128, 128)
        return height, width

    @property
    def is_unsplit(self) -> bool:
        return self.get("splitk_num") in (0, 1) and not self.get("reduction_scheme")


def split_into(splits: int) -> Config:
    """The part of a configuration that splits k."""
    scheme = IN_COMPUTE_TYPE if splits > 1 else NO_REDUCTION
    return {"splitk_num": splits, "reduction_scheme": scheme}


def sizes_of(shape: type[lt.MatmulTile | lt.ClusterShape], value: int) -> tuple[int, ...]:
    """The numbers in an enumerator's name, such as (128, 64). Empty for AUTO and the like."""
    name = next((member.name for member in shape if member == value), "")
    return tuple(int(size) for size in name.rpartition("_")[2].split("x") if size.isdigit())
