//! Multiplies an input with weights that lie one padded row per channel.

mod few_rows;
mod operands;
mod sums;
mod tensor_cores;
#[cfg(test)]
mod tests;
mod tiled;

use burn_cubecl::tensor::CubeTensor;

use self::operands::{FEW_ROWS, Operands};
use self::sums::Terms;
use super::launch::cube_units;
use crate::layout::{Precision, Product};

/// Maps the last dimension of `input` to the channels. `weights` are the words, scales and bias.
pub(crate) fn multiply(
    input: CubeTensor,
    weights: [CubeTensor; 3],
    product: Product,
    precision: Precision,
) -> CubeTensor {
    let (mut shape, last) = (input.meta.shape().clone(), input.meta.num_dims() - 1);
    let operands = Operands::new(input, weights, product, precision);
    launch(&operands);
    shape[last] = operands.channels;
    let output = operands.output;
    CubeTensor::new_contiguous(
        output.client,
        output.device,
        shape,
        output.handle,
        output.dtype,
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
pub(super) fn launch_every_kernel(
    input: CubeTensor,
    weights: [CubeTensor; 3],
    product: Product,
    precision: Precision,
) {
    let operands = &Operands::new(input, weights, product, precision);
    few_rows::launch(operands);
    tiled::launch(operands);
    if operands.terms == Terms::Int8 {
        for strategy in tensor_cores::Strategy::all(&operands.output) {
            strategy.launch(operands);
        }
    }
}
