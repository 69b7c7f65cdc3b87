//! A matrix that kernels read as it lies, since a transposed copy would cost two more passes.

use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;

/// Its rows lie one after another, or its columns if it is transposed.
pub(super) struct Matrix {
    /// They are contiguous.
    pub values: CubeTensor,
    pub dims: [usize; 2],
    pub is_transposed: bool,
}

impl Matrix {
    pub fn new(matrix: CubeTensor) -> Self {
        let mut swapped = matrix.clone();
        swapped.meta.swap(0, 1);
        if matrix.is_contiguous() || !swapped.is_contiguous() {
            return Self::of_rows(matrix);
        }
        Self {
            values: swapped,
            dims: matrix.meta.shape().dims(),
            is_transposed: true,
        }
    }

    /// Its rows are the last dimension of `values`.
    pub fn of_rows(values: CubeTensor) -> Self {
        let len = values.meta.shape()[values.meta.num_dims() - 1];
        Self {
            dims: [values.meta.num_elements() / len, len],
            values: into_contiguous(values),
            is_transposed: false,
        }
    }
}
