"""Owners of cuBLASLt's objects. Keyword arguments set attributes."""

from ltbind import lt
from ltbind.descriptors._orders import leading_dimension
from ltbind.descriptors._owner import Accessors, Owning

_LAYOUT = Accessors(
    lt.MatrixLayoutAttribute, lt.matrix_layout_get_attribute, lt.matrix_layout_set_attribute
)


class Handle(Owning[lt.Handle]):
    """cuBLASLt's context on the current device. It needs a GPU."""

    def __init__(self) -> None:
        self._own(lt.create(), lt.destroy)


class MatmulDesc(
    Owning[lt.MatmulDesc],
    accessors=Accessors(
        lt.MatmulDescAttribute, lt.matmul_desc_get_attribute, lt.matmul_desc_set_attribute
    ),
):
    """What a product computes: types, transposes, epilogue and scales."""

    def __init__(
        self,
        compute_type: lt.ComputeType | int = lt.ComputeType.COMPUTE_32F,
        scale_type: lt.CudaDataType | int = lt.CudaDataType.CUDA_R_32F,
        **attributes: object,
    ) -> None:
        handle = lt.matmul_desc_create(compute_type, scale_type)
        self._own(handle, lt.matmul_desc_destroy, attributes)


class MatrixLayout(Owning[lt.MatrixLayout], accessors=_LAYOUT):
    """A matrix in memory. `ld` is by default the smallest that `order` allows."""

    def __init__(
        self,
        type: lt.CudaDataType | int,
        rows: int,
        cols: int,
        ld: int | None = None,
        *,
        order: lt.Order | int = lt.Order.COL,
        **attributes: object,
    ) -> None:
        if ld is None:
            ld = leading_dimension(order, rows, cols)
        handle = lt.matrix_layout_create(type, rows, cols, ld)
        self._own(handle, lt.matrix_layout_destroy, {"order": order, **attributes})


class GroupedMatrixLayout(Owning[lt.MatrixLayout], accessors=_LAYOUT):
    """Matrices of different shapes, whose sizes are in arrays on the device."""

    def __init__(
        self,
        type: lt.CudaDataType | int,
        group_count: int,
        rows_array: int,
        cols_array: int,
        ld_array: int,
        **attributes: object,
    ) -> None:
        handle = lt.grouped_matrix_layout_create(
            type, group_count, rows_array, cols_array, ld_array
        )
        self._own(handle, lt.matrix_layout_destroy, attributes)


class MatmulPreference(
    Owning[lt.MatmulPreference],
    accessors=Accessors(
        lt.MatmulPreferenceAttribute,
        lt.matmul_preference_get_attribute,
        lt.matmul_preference_set_attribute,
    ),
):
    """What the heuristic may assume and use."""

    def __init__(self, **attributes: object) -> None:
        self._own(lt.matmul_preference_create(), lt.matmul_preference_destroy, attributes)


class MatrixTransformDesc(
    Owning[lt.MatrixTransformDesc],
    accessors=Accessors(
        lt.MatrixTransformDescAttribute,
        lt.matrix_transform_desc_get_attribute,
        lt.matrix_transform_desc_set_attribute,
    ),
):
    """What a matrix transform computes."""

    def __init__(
        self, scale_type: lt.CudaDataType | int = lt.CudaDataType.CUDA_R_32F, **attributes: object
    ) -> None:
        handle = lt.matrix_transform_desc_create(scale_type)
        self._own(handle, lt.matrix_transform_desc_destroy, attributes)


class EmulationDesc(
    Owning[lt.EmulationDesc],
    accessors=Accessors(
        lt.EmulationDescAttribute, lt.emulation_desc_get_attribute, lt.emulation_desc_set_attribute
    ),
):
    """Settings of cuBLASLt's floating-point emulation, for `MatmulDesc.emulation_descriptor`."""

    def __init__(self, **attributes: object) -> None:
        self._own(lt.emulation_desc_create(), lt.emulation_desc_destroy, attributes)
