//! Int8 through cubek-matmul, which knows more makers' tensor cores than our own kernels do. It has
//! no place for scales, so it makes the i32 sums, and one more pass scales them.

use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::{DType, Shape};
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use cubek::matmul::definition::{MatmulElems, MatmulGlobalElems};
use cubek::matmul::launch::launch_ref;
use cubek::matmul::multi_level::Strategy;
use cubek::std::InputBinding;

use crate::kernels::cube::launch::{Grid, allocate, buffer, lanes_for};
use crate::kernels::cube::matmul::Operands;
use crate::kernels::cube::matmul::sums::outputs_of;

/// Its strategies for opaque fragments (`cmma`) are left out, since no test has run them in int8.
pub(super) fn can_run(like: &CubeTensor) -> bool {
    let [code, sum] = [DType::I8, DType::I32].map(dtype_to_storage_type);
    let mut forms = like.client.features().matmul.mma.iter();
    forms.any(|form| (form.a_type, form.b_type, form.cd_type) == (code, code, sum))
}

/// Launches nothing if cubek-matmul declines the device or the shape.
pub(super) fn launch(operands: &Operands) -> Result<(), String> {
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
    )
    .map_err(|error| error.to_string())?;
    scale(operands, &sums);
    Ok(())
}

pub(in crate::kernels::cube::matmul) fn scale(operands: &Operands, sums: &CubeTensor) {
    let (rows, channels, output) = (operands.rows, operands.channels, &operands.output);
    let lanes = lanes_for(&[output, &operands.scales, &operands.bias], channels);
    let grid = Grid::covering(output, rows * channels / lanes);
    scale_sums::launch(
        &output.client,
        grid.count,
        grid.dim,
        lanes,
        buffer(sums),
        buffer(&operands.row_scales),
        buffer(&operands.scales),
        buffer(&operands.bias),
        buffer(output),
        operands.is_row_first,
        dtype_to_storage_type(output.dtype),
    );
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
        output[ABSOLUTE_POS] = outputs_of::<F, N>(
            Vector::<F, N>::cast_from(sums[ABSOLUTE_POS]),
            row_scales[row],
            scales[channels],
            bias[channels],
            is_row_first,
        );
    }
}
