//! A transformer's ops on Flex, whose views the kernels read as they lie.

use burn::backend::flex::FlexTensor;
use burn::backend::{Flex, TensorMetadata};
use burn::tensor::Shape;
use fearless_simd::Level;

use super::TransformerOps;
use super::host::HostBackend;
use crate::kernels::cpu::transformer::{self, Heads, Operands};
use crate::layout::{Curve, Mask, Scoring};

fn with_whole_rows(tensor: FlexTensor) -> FlexTensor {
    match tensor.layout().strides() {
        &[sequence, head, position, 1] if sequence.min(head).min(position) >= 0 => tensor,
        _ => tensor.to_contiguous(),
    }
}

fn heads_of(tensor: &FlexTensor) -> Heads<'_> {
    let layout = tensor.layout();
    Heads {
        values: &tensor.storage()[layout.start_offset()..],
        dims: layout.shape().dims(),
        // The stride of an axis of one is never used, and may be anything.
        strides: [0, 1, 2].map(|axis| layout.strides()[axis].max(0) as usize),
    }
}

impl TransformerOps for Flex {
    fn activate(mut values: FlexTensor, curve: Curve) -> FlexTensor {
        transformer::activate(Level::new(), Self::modify(&mut values), None, curve);
        values
    }

    fn activate_and_multiply(
        mut values: FlexTensor,
        factors: FlexTensor,
        curve: Curve,
    ) -> FlexTensor {
        let factors = Self::read(&factors);
        transformer::activate(
            Level::new(),
            Self::modify(&mut values),
            Some(&factors),
            curve,
        );
        values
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
        let tensors = [queries, keys, values].map(with_whole_rows);
        let [queries, keys, values] = tensors.each_ref().map(heads_of);
        let operands = Operands {
            queries,
            keys,
            values,
            masks: &masks,
            scoring,
        };
        let [batch, heads, len, width] = queries.dims;
        let context = transformer::attend(Level::new(), &operands);
        Self::shaped(context, Shape::new([batch, len, heads * width]))
    }
}
