//! A transformer's ops on Flex, whose views the kernels read as they lie.

use burn::backend::flex::FlexTensor;
use burn::backend::{Flex, TensorMetadata};
use burn::tensor::{DType, Shape};
use fearless_simd::Level;

use super::host::HostBackend;
use super::{TransformerOps, host_rotated};
use crate::kernels::cpu::transformer::{self, Floats, Heads, Operands};
use crate::layout::{Curve, Mask, Scoring};

fn with_whole_rows(tensor: FlexTensor) -> FlexTensor {
    match tensor.layout().strides() {
        &[sequence, head, position, 1] if sequence.min(head).min(position) >= 0 => tensor,
        _ => tensor.to_contiguous(),
    }
}

fn heads_of<V>(tensor: &FlexTensor, values: V) -> Heads<V> {
    let layout = tensor.layout();
    Heads {
        values,
        dims: layout.shape().dims(),
        // The stride of an axis of one is never used, and may be anything.
        strides: [0, 1, 2].map(|axis| layout.strides()[axis].max(0) as usize),
    }
}

fn kept_heads_of(tensor: &FlexTensor) -> Heads<Floats<'_>> {
    let start = tensor.layout().start_offset();
    let values = match tensor.dtype() {
        DType::F16 => Floats::Half(&tensor.storage()[start..]),
        _ => Floats::Single(&tensor.storage()[start..]),
    };
    heads_of(tensor, values)
}

impl TransformerOps for Flex {
    fn activate(mut values: FlexTensor, curve: Curve) -> FlexTensor {
        transformer::activate(Level::new(), Self::modify(&mut values), None, curve);
        values
    }

    fn gate(mut values: FlexTensor, factors: FlexTensor, curve: Curve) -> FlexTensor {
        let (own, factors) = (Self::modify(&mut values), Self::read(&factors));
        transformer::activate(Level::new(), own, Some(&factors), curve);
        values
    }

    fn multiply_and_activate(
        input: FlexTensor,
        packed: FlexTensor,
        scales: FlexTensor,
        terms: FlexTensor,
        bias: FlexTensor,
        curve: Curve,
    ) -> FlexTensor {
        let activation = transformer::activation(Level::new(), None, curve);
        host_rotated::multiply::<Self>(input, [packed, scales, terms, bias], Some(&activation))
    }

    fn multiply_and_gate(
        words: FlexTensor,
        row_scales: FlexTensor,
        offsets: FlexTensor,
        packed: FlexTensor,
        scales: FlexTensor,
        terms: FlexTensor,
        bias: FlexTensor,
        factors: FlexTensor,
        curve: Curve,
    ) -> FlexTensor {
        let factors = Self::read(&factors);
        let activation = transformer::activation(Level::new(), Some(&factors), curve);
        let (rows, weights) = ([words, row_scales, offsets], [packed, scales, terms, bias]);
        host_rotated::multiply_rounded::<Self>(rows, weights, Some(&activation))
    }

    fn normalise_rms(mut values: FlexTensor, gains: FlexTensor, epsilon: f32) -> FlexTensor {
        let gains = Self::read(&gains);
        transformer::normalise_rms(Level::new(), Self::modify(&mut values), &gains, epsilon);
        values
    }

    fn rotate_halves(mut values: FlexTensor, turns: FlexTensor) -> FlexTensor {
        let ([_, _, heads, width], turns) = (values.shape().dims(), Self::read(&turns));
        transformer::rotate_halves(
            Level::new(),
            Self::modify(&mut values),
            &turns,
            [heads, width],
        );
        values
    }

    fn attend(
        queries: FlexTensor,
        keys: FlexTensor,
        values: FlexTensor,
        masks: Vec<Mask>,
        scoring: Scoring,
    ) -> FlexTensor {
        let [queries, keys, values] = [queries, keys, values].map(with_whole_rows);
        let queries = heads_of(
            &queries,
            &queries.storage()[queries.layout().start_offset()..],
        );
        let operands = Operands {
            queries,
            keys: kept_heads_of(&keys),
            values: kept_heads_of(&values),
            masks: &masks,
            scoring,
        };
        let [batch, heads, len, width] = queries.dims;
        let context = transformer::attend(Level::new(), &operands);
        Self::shaped(context, Shape::new([batch, len, heads * width]))
    }
}
