//! What every launch needs: buffers and a grid.

use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::{DType, Shape};
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::ops::numeric::empty_device_contiguous_dtype;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use cubecl::server::CubeCountSelection;

use crate::layout::{Precision, WriteMode};

/// Units that reach memory together on most GPUs.
pub(super) const WARP: usize = 32;

/// The widest load or store of a unit.
const VECTOR_BYTES: usize = 16;

/// The cubes for a number of units. The last cubes may reach past that number.
pub(super) struct Grid {
    pub count: CubeCount,
    pub dim: CubeDim,
}

impl Grid {
    pub fn covering(like: &CubeTensor, units: usize) -> Self {
        let per_cube = cube_units(like);
        Self::of_cubes(like, units.div_ceil(per_cube), per_cube)
    }

    pub fn of_cubes(like: &CubeTensor, cubes: usize, units: usize) -> Self {
        let dim = CubeDim::new_1d(units as u32);
        // This spreads over the other axes beyond the 65,535 cubes that one axis may hold.
        let count = CubeCountSelection::new(&like.client, cubes as u32).cube_count();
        Self { count, dim }
    }
}

/// Units in a cube: a power of two.
pub(super) fn cube_units(like: &CubeTensor) -> usize {
    most_cube_units(like).min(256)
}

/// Units in the largest cube that the device takes: a power of two.
pub(super) fn most_cube_units(like: &CubeTensor) -> usize {
    let hardware = &like.client.properties().hardware;
    let limit = hardware.max_units_per_cube.min(hardware.max_cube_dim.0);
    1 << limit.ilog2()
}

/// The values in a vector of `tensors`, which are of one type and are cut at multiples of `len`:
/// 128 bits of them if that leaves every vector aligned, or else one.
pub(super) fn lanes_for(tensors: &[&CubeTensor], len: usize) -> usize {
    let lanes = VECTOR_BYTES / tensors[0].dtype.size();
    let is_aligned = |tensor: &&CubeTensor| {
        let offset = tensor.handle.offset_start.unwrap_or(0);
        offset.is_multiple_of(VECTOR_BYTES as u64)
    };
    if len.is_multiple_of(lanes) && tensors.iter().all(is_aligned) {
        lanes
    } else {
        1
    }
}

/// The float type and the word type.
pub(super) fn element_types(precision: Precision) -> [ElemType; 2] {
    [precision.float(), precision.word()].map(dtype_to_storage_type)
}

pub(super) fn scalar(value: f64, precision: Precision) -> InputScalar {
    InputScalar::new(value, dtype_to_storage_type(precision.float()))
}

/// Exactly the values of a contiguous tensor. A kernel's `len()` counts the whole allocation,
/// which CUDA and ROCm pad.
pub(super) fn buffer(tensor: &CubeTensor) -> BufferArg {
    let mut tensor = tensor.clone();
    let bytes = (tensor.meta.num_elements() * tensor.dtype.size()) as u64;
    let padding = tensor.handle.size_in_used() - bytes;
    if padding > 0 {
        tensor.handle = tensor.handle.offset_end(padding);
    }
    tensor.into_buffer_arg()
}

pub(super) fn allocate(like: &CubeTensor, len: usize, dtype: DType) -> CubeTensor {
    allocate_shaped(like, Shape::new([len]), dtype)
}

pub(super) fn allocate_shaped(like: &CubeTensor, shape: Shape, dtype: DType) -> CubeTensor {
    empty_device_contiguous_dtype(like.client.clone(), like.device.clone(), shape, dtype)
}

pub(super) fn zeros(like: &CubeTensor, len: usize, dtype: DType) -> CubeTensor {
    let tensor = allocate(like, len, dtype);
    fill_with_zeros(&tensor);
    tensor
}

pub(super) fn fill_with_zeros(tensor: &CubeTensor) {
    let len = tensor.meta.num_elements();
    let lanes = lanes_for(&[tensor], len);
    let Grid { count, dim } = Grid::covering(tensor, len / lanes);
    clear::launch(
        &tensor.client,
        count,
        dim,
        lanes,
        buffer(tensor),
        dtype_to_storage_type(tensor.dtype),
    );
}

#[cube(launch)]
fn clear<E: Numeric, N: Size>(values: &mut [Vector<E, N>], #[define(E)] _type: ElemType) {
    if ABSOLUTE_POS < values.len() {
        values[ABSOLUTE_POS] = Vector::new(E::from_int(0));
    }
}

/// A contiguous tensor that nobody else sees: `tensor` itself if possible. It holds the same
/// values unless they are about to be overwritten.
pub(super) fn writable(tensor: CubeTensor, mode: WriteMode) -> CubeTensor {
    match mode {
        _ if tensor.can_mut() && tensor.is_contiguous() => tensor,
        WriteMode::Overwrite => allocate(&tensor, tensor.meta.num_elements(), tensor.dtype),
        WriteMode::Add if tensor.is_contiguous() => tensor.copy(),
        WriteMode::Add => into_contiguous(tensor),
    }
}

/// A tensor on the default device, which is a GPU whenever these kernels are built.
#[cfg(test)]
pub(super) fn test_tensor<E: bytemuck::Pod>(
    values: &[E],
    shape: Shape,
    dtype: DType,
) -> CubeTensor {
    let default = burn::tensor::Device::default();
    let burn::backend::DispatchDevice::Cube(device) = default.as_dispatch() else {
        panic!("Burn prefers a GPU, but chose {default:?}");
    };
    let client = device.client();
    let handle = client.create_from_slice(bytemuck::cast_slice(values));
    CubeTensor::new_contiguous(client, device.clone(), shape, handle, dtype)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Software Vulkan pads nothing, so the suite cannot show this there.
    #[test]
    fn a_kernel_does_not_see_the_padding_of_an_allocation() {
        let tensor = test_tensor(&[7u32; 8], Shape::new([5]), DType::U32);
        fill_with_zeros(&tensor);
        let bytes = tensor.client.read_one(tensor.handle).unwrap();
        assert_eq!(
            bytemuck::cast_slice::<u8, u32>(&bytes),
            [0, 0, 0, 0, 0, 7, 7, 7]
        );
    }
}
