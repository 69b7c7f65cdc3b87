//! Multiplies an input with weights that lie one padded row per channel.

mod few_rows;
mod operands;
mod sums;
mod tensor_cores;
#[cfg(test)]
mod tests;
mod tiled;

use burn::tensor::Shape;
use burn_cubecl::tensor::CubeTensor;

use self::operands::FEW_ROWS;
pub(super) use self::operands::Operands;
use self::sums::Terms;
use super::launch::{cube_units, zeros};
use super::rotated::{self, Role};
use crate::layout::{Precision, Product};

/// Maps the last dimension of `input` to the channels. `weights` are the words, scales and bias.
pub(crate) fn multiply(
    input: CubeTensor,
    weights: [CubeTensor; 3],
    product: Product,
    precision: Precision,
) -> CubeTensor {
    output_of(
        input.meta.shape().clone(),
        Operands::new(input, weights, product, precision),
    )
}

/// Rotates and encodes the rows of `input`. Returns their words, their scales and their offsets.
pub(crate) fn round_input(input: CubeTensor, terms: CubeTensor) -> [CubeTensor; 3] {
    let shape = input.meta.shape().clone();
    let [words, scales, offsets] = rotated::encode(input, terms, Role::Input);
    [words, in_rows_of(shape, 1, scales), offsets]
}

/// Multiplies those with rotated weights.
pub(crate) fn multiply_rounded(
    rows: [CubeTensor; 3],
    weights: [CubeTensor; 3],
    terms: CubeTensor,
) -> CubeTensor {
    output_of(
        rows[1].meta.shape().clone(),
        Operands::rotated(rows, weights, terms),
    )
}

/// The product of two sets of int8 lines, which each come as their words and their scales.
pub(crate) fn multiply_encoded(
    rows: [CubeTensor; 2],
    [words, scales]: [CubeTensor; 2],
) -> CubeTensor {
    let bias = zeros(&scales, scales.meta.num_elements(), scales.dtype);
    let operands = Operands::of_encoded(rows, [words, scales, bias], Product::INT8);
    output_of(Shape::new([operands.rows, operands.channels]), operands)
}

/// The output has `shape`, but with the channels as its last dimension.
fn output_of(shape: Shape, operands: Operands) -> CubeTensor {
    launch(&operands);
    in_rows_of(shape, operands.channels, operands.output)
}

/// Gives flat `values` that shape, but with `len` as its last dimension.
fn in_rows_of(mut shape: Shape, len: usize, values: CubeTensor) -> CubeTensor {
    let last = shape.num_dims() - 1;
    shape[last] = len;
    CubeTensor::new_contiguous(
        values.client,
        values.device,
        shape,
        values.handle,
        values.dtype,
    )
}

fn launch(operands: &Operands) {
    if operands.terms == Terms::Int8 && tensor_cores::launch(operands) {
        return;
    }
    if operands.rows <= FEW_ROWS || cube_units(&operands.output) < tiled::UNITS {
        few_rows::launch(operands)
    } else {
        tiled::launch(operands)
    }
}

/// Launches each kernel that [`multiply`] could pick.
#[cfg(all(test, feature = "_checks"))]
pub(super) fn launch_every_kernel(operands: &Operands) {
    few_rows::launch(operands);
    tiled::launch(operands);
    if operands.terms == Terms::Int8 {
        for strategy in tensor_cores::Strategy::all(&operands.output) {
            strategy.launch(operands);
        }
    }
}
