//! Int8 on tensor cores: cubek-matmul makes the i32 sums, and one pass scales them.

use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::{DType, Shape};
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use cubek::matmul::definition::{MatmulElems, MatmulGlobalElems, MatmulSetupError};
use cubek::matmul::launch::launch_ref;

use cubek::matmul::multi_level::Strategy;
use cubek::std::InputBinding;

use super::Operands;
use super::sums::output_of;
use crate::kernels::cube::launch::{Grid, allocate, buffer};

pub(super) fn are_present(like: &CubeTensor) -> bool {
    let [code, sum] = [DType::I8, DType::I32].map(dtype_to_storage_type);
    let mut forms = like.client.properties().features.matmul.mma.iter();
    forms.any(|form| (form.a_type, form.b_type, form.cd_type) == (code, code, sum))
}

/// Launches nothing if cubek-matmul declines the device or the shape.
#[allow(clippy::result_large_err)]
pub(super) fn launch(operands: &Operands) -> Result<(), MatmulSetupError> {
    let Operands {
        rows,
        channels,
        ref output,
        ..
    } = *operands;
    let [code, sum] = [DType::I8, DType::I32].map(dtype_to_storage_type);
    let matrix = |tensor: &CubeTensor, dims: [usize; 2], dtype| {
        let (client, device) = (tensor.client.clone(), tensor.device.clone());
        CubeTensor::new_contiguous(
            client,
            device,
            Shape::new(dims),
            tensor.handle.clone(),
            dtype,
        )
    };
    let len = 4 * operands.row_words;
    let input = matrix(&operands.input, [rows, len], DType::I8);
    let mut weights = matrix(&operands.weights, [channels, len], DType::I8);
    weights.meta.swap(0, 1);
    let sums = allocate(output, rows * channels, DType::I32);

    launch_ref(
        &Strategy::SimpleCyclicMma(Default::default()).into(),
        &output.client,
        InputBinding::new(input.binding(), code),
        InputBinding::new(weights.binding(), code),
        matrix(&sums, [rows, channels], DType::I32).binding(),
        &mut MatmulElems::from_globals(&MatmulGlobalElems {
            lhs: code,
            rhs: code,
            out: sum,
        }),
    )?;

    let lanes = if channels.is_multiple_of(4) { 4 } else { 1 };
    let grid = Grid::covering(output, rows * channels / lanes);
    scale_sums::launch(
        &output.client,
        grid.count,
        grid.dim,
        lanes,
        buffer(&sums),
        buffer(&operands.row_scales),
        buffer(&operands.scales),
        buffer(&operands.bias),
        buffer(output),
        operands.is_row_first,
        dtype_to_storage_type(output.dtype),
    );
    Ok(())
}

#[cube(launch)]
fn scale_sums<F: Float, N: Size>(
    sums: &[Vector<i32, N>],
    row_scales: &[F],
    scales: &[Vector<F, N>],
    bias: &[Vector<F, N>],
    output: &mut [Vector<F, N>],
    #[comptime] is_row_first: bool,
    #[define(F)] _type: ElemType,
) {
    if ABSOLUTE_POS < output.len() {
        let (row, channels) = (ABSOLUTE_POS / scales.len(), ABSOLUTE_POS % scales.len());
        let (row_scale, scales, bias) = (row_scales[row], scales[channels], bias[channels]);
        let mut values = Vector::<F, N>::cast_from(sums[ABSOLUTE_POS]);
        #[unroll]
        for lane in 0..N::value() {
            let (scale, bias) = (scales.extract(lane), bias.extract(lane));
            let value = output_of::<F>(values.extract(lane), row_scale, scale, bias, is_row_first);
            values.insert(lane, value);
        }
        output[ABSOLUTE_POS] = values;
    }
}
