//! Cuts a product that is too large for a device's kernels into bands of rows and of channels.

use burn::backend::{Dispatch, DispatchTensor};
use burn::tensor::{DType, Int, Tensor};

use crate::backends::{IntegerOps, len_limit};
use crate::layout::{Encoding, Precision, Product, Width};
use crate::ops::flat::joined;

/// Bands that start at multiples of this are views, and not copies.
const ALIGNED_LINES: usize = 512;

/// The most codes that `lines` lines of `len` values take with their padding.
pub(super) fn padded_len([len, lines]: [usize; 2]) -> usize {
    (Width::I8.per_word() * Width::I8.row_words(len)).saturating_mul(lines)
}

/// The start and length of each band of `lines` that has fewer than `limit` values.
fn bands(lines: usize, per_line: usize, limit: usize) -> impl Iterator<Item = (usize, usize)> {
    let most = match ((limit - 1) / per_line).max(1) {
        most if most >= lines || most < ALIGNED_LINES => most,
        most => most - most % ALIGNED_LINES,
    };
    let starts = (0..lines).step_by(most);
    starts.map(move |start| (start, most.min(lines - start)))
}

/// Maps the last dimension of `input` to the channels with `multiply`, for weights that are not cut.
pub(crate) fn in_row_bands<const D: usize>(
    input: Tensor<D>,
    [padded_len, channels]: [usize; 2],
    limit: usize,
    multiply: impl Fn(DispatchTensor) -> DispatchTensor,
) -> Tensor<D> {
    let (mut dims, per_row) = (input.dims(), padded_len.max(channels));
    let rows: usize = dims[..D - 1].iter().product();
    if rows.saturating_mul(per_row) < limit {
        return Tensor::from_dispatch(multiply(input.into_dispatch()));
    }
    let input = input.reshape([rows, std::mem::replace(&mut dims[D - 1], channels)]);
    let outputs = bands(rows, per_row, limit).map(|(first, count)| {
        Tensor::<2>::from_dispatch(multiply(
            input.clone().narrow(0, first, count).into_dispatch(),
        ))
    });
    joined(outputs.collect(), 0).reshape(dims)
}

/// Gives `decode` the ids as i32, and joins the rows of up to `len` values that it returns.
pub(crate) fn in_id_bands(
    ids: Tensor<1, Int>,
    len: usize,
    decode: impl Fn(Tensor<1, Int>) -> Tensor<2>,
) -> Tensor<2> {
    // Ids are clamped before the cast, so that none wraps into the table.
    let ids = match ids.dtype() {
        DType::I64 => ids.clamp(i32::MIN, i32::MAX).cast(DType::I32),
        DType::I32 => ids,
        _ => ids.cast(DType::I32),
    };
    let parts = bands(ids.dims()[0], len, len_limit(&ids.device()));
    joined(
        parts
            .map(|(first, count)| decode(ids.clone().narrow(0, first, count)))
            .collect(),
        0,
    )
}

/// Packs the columns of `matrix`. Only a GPU has a `limit`, and there channels lie one after another.
pub(super) fn pack(
    matrix: Tensor<2>,
    encoding: Encoding,
    precision: Precision,
    limit: usize,
) -> (Tensor<1, Int>, Tensor<1>) {
    let pack = |matrix: Tensor<2>| {
        let (packed, scales) = Dispatch::pack_columns(matrix.into_dispatch(), encoding, precision);
        (Tensor::from_dispatch(packed), Tensor::from_dispatch(scales))
    };
    let [len, channels] = matrix.dims();
    if padded_len([len, channels]) < limit {
        return pack(matrix);
    }
    let (packed, scales) = bands(channels, padded_len([len, 1]), limit)
        .map(|(start, count)| pack(matrix.clone().narrow(1, start, count)))
        .unzip();
    (Tensor::cat(packed, 0), Tensor::cat(scales, 0))
}

/// The values in the largest of a product's three tensors.
pub(super) fn largest_len(rows: usize, [len, channels]: [usize; 2]) -> usize {
    padded_len([len, rows.max(channels)]).max(rows.saturating_mul(channels))
}

/// Maps the last dimension of `input` to the channels of the packed words, scales and bias.
pub(super) fn multiply<const D: usize>(
    input: Tensor<D>,
    weights: (Tensor<1, Int>, Tensor<1>, Tensor<1>),
    product: Product,
    precision: Precision,
    limit: usize,
) -> Tensor<D> {
    let (mut dims, [channels]) = (input.dims(), weights.1.dims());
    let (len, rows) = (dims[D - 1], dims[..D - 1].iter().product());
    if largest_len(rows, [len, channels]) < limit {
        return multiply_at_once(input, weights, product, precision);
    }
    let (input, (packed, scales, bias)) = (input.reshape([rows, len]), weights);
    let (per_line, row_words) = (padded_len([len, 1]), product.width().row_words(len));
    let outputs = bands(channels, per_line, limit).map(|(first, count)| {
        let weights = (
            packed
                .clone()
                .narrow(0, first * row_words, count * row_words),
            scales.clone().narrow(0, first, count),
            bias.clone().narrow(0, first, count),
        );
        let outputs = bands(rows, per_line.max(count), limit).map(|(first, count)| {
            let input = input.clone().narrow(0, first, count);
            multiply_at_once(input, weights.clone(), product, precision)
        });
        joined(outputs.collect(), 0)
    });
    dims[D - 1] = channels;
    joined(outputs.collect(), 1).reshape(dims)
}

fn multiply_at_once<const D: usize>(
    input: Tensor<D>,
    (packed, scales, bias): (Tensor<1, Int>, Tensor<1>, Tensor<1>),
    product: Product,
    precision: Precision,
) -> Tensor<D> {
    let (input, packed) = (input.into_dispatch(), packed.into_dispatch());
    let (scales, bias) = (scales.into_dispatch(), bias.into_dispatch());
    let output = Dispatch::multiply_packed(input, packed, scales, bias, product, precision);
    Tensor::from_dispatch(output)
}

#[cfg(all(test, feature = "_cube"))]
mod tests {
    use burn::tensor::{Device, Distribution};

    use super::*;

    #[test]
    fn bands_stay_below_the_limit_and_cover_every_line() {
        let all: Vec<_> = bands(2000, 10, 7000).collect();
        assert_eq!(all, [(0, 512), (512, 512), (1024, 512), (1536, 464)]);
        assert_eq!(
            bands(5, 10, 30).collect::<Vec<_>>(),
            [(0, 2), (2, 2), (4, 1)]
        );
    }

    #[test]
    fn a_product_in_bands_has_the_bits_of_a_whole_one() {
        let device = Device::default();
        let normal = Distribution::Normal(0.0, 1.0);
        let input = Tensor::<3>::random([3, 25, 20], normal, &device);
        let matrix = Tensor::<2>::random([20, 90], normal, &device);
        let bias = Tensor::<1>::random([90], normal, &device);
        let [int8, int16] = [Width::I8, Width::I16].map(Encoding::PerLine);
        for (encoding, input_encoding) in [(int8, Some(int8)), (int16, Some(int16)), (int8, None)] {
            let product = Product {
                input: input_encoding,
                is_input_scale_first: false,
            };
            let run = |limit| {
                let (packed, scales) = pack(matrix.clone(), encoding, Precision::F32, limit);
                let weights = (packed, scales, bias.clone());
                multiply(input.clone(), weights, product, Precision::F32, limit).into_data()
            };
            // Too large are only the output, then the weights too, then all three.
            for limit in [6000, 2500, 1200] {
                assert_eq!(run(limit), run(usize::MAX), "{product:?} within {limit}");
            }
        }
    }
}
