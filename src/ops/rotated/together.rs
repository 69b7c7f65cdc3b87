//! Rounds the weights of layers that share an input as those of one wide layer, so that they round it alike.

use burn::backend::Dispatch;
use burn::tensor::{DType, Tensor};

use super::{RotatedWeights, masked};
use crate::Result;
use crate::backends::RotatedOps;
use crate::compat::device::download;
use crate::layout::WeightTerms;
use crate::ops::convert;

/// Common terms may raise the error of a layer's typical channel so many times, and that of its worst.
const MOST_LOSS: [f32; 2] = [1.25, 2.5];

impl RotatedWeights {
    /// Encodes matrices of as many inputs on one device, with no autodiff. One that common terms would not
    /// suit keeps its own. Waits for the device.
    pub fn encode_together(matrices: Vec<Tensor<2>>) -> Result<Vec<Self>> {
        let matrices = Vec::from_iter(
            matrices
                .into_iter()
                .map(|matrix| convert(matrix, DType::F32)),
        );
        let alone = matrices
            .iter()
            .map(|matrix| Self::encode(matrix.clone(), None));
        let mut forms = alone.collect::<Result<Vec<_>>>()?;
        let mut members =
            Vec::from_iter((0..forms.len()).filter(|&index| !forms[index].is_masked()));
        while members.len() > 1 {
            let Some(joint) = joint_forms(
                members
                    .iter()
                    .map(|&index| matrices[index].clone())
                    .collect(),
            )?
            else {
                break;
            };
            let losses =
                (members.iter().zip(&joint)).map(|(&index, joint)| loss_of(joint, &forms[index]));
            let losses = losses.collect::<Result<Vec<_>>>()?;
            // The others may suit each other once the worst has left.
            match (0..losses.len())
                .filter(|&place| losses[place] > 1.0)
                .max_by(|&a, &b| losses[a].total_cmp(&losses[b]))
            {
                Some(worst) => _ = members.remove(worst),
                None => {
                    (members.drain(..).zip(joint)).for_each(|(index, form)| forms[index] = form)
                }
            }
        }
        Ok(forms)
    }
}

/// `None` if the wide layer would be too large, or masked, as when only some of the layers read an input.
fn joint_forms(matrices: Vec<Tensor<2>>) -> Result<Option<Vec<RotatedWeights>>> {
    let channels = matrices.iter().map(|matrix| matrix.dims()[1]).sum();
    if RotatedWeights::check([matrices[0].dims()[0], channels], &matrices[0].device()).is_err() {
        return Ok(None);
    }
    let wide = Tensor::cat(matrices.clone(), 1);
    if matches!(masked::has_mask(&wide), Ok(true)) {
        return Ok(None);
    }
    let terms = Tensor::<1>::from_dispatch(Dispatch::weight_terms(wide.into_dispatch()));
    let (of_inputs, mut first) = (terms.clone().slice(channels..), 0);
    let form = |matrix: Tensor<2>| {
        let parts = terms.clone().narrow(0, first, matrix.dims()[1]);
        first += matrix.dims()[1];
        let form = RotatedWeights::under(Tensor::cat(vec![parts, of_inputs.clone()], 0), matrix);
        // Terms that come from the host get their key, as in a load.
        let bits = form.term_bits()?;
        Ok(form.with_term_bits(bits))
    };
    matrices
        .into_iter()
        .map(form)
        .collect::<Result<_>>()
        .map(Some)
}

/// How much more error `joint` has than `own`, where 1 is [`MOST_LOSS`].
///
/// A channel's error goes by its scale, and by the input's length after the spreads.
fn loss_of(joint: &RotatedWeights, own: &RotatedWeights) -> Result<f32> {
    let (len, [joint_bits, own_bits]) = (own.dims()[0], [joint.term_bits()?, own.term_bits()?]);
    let [joint_terms, own_terms] = [&joint_bits, &own_bits]
        .map(|bits| WeightTerms::new(bytemuck::cast_slice(bits.as_bytes()), len));
    // Inputs are taken to be as large as their own spreads are small, unless the direction has made those small.
    let usual = rms(own_terms.spreads);
    let smallness = |(spread, direction): (&f32, &f32)| spread.max(usual * direction.abs());
    let smallness = Vec::from_iter(
        own_terms
            .spreads
            .iter()
            .zip(own_terms.direction)
            .map(smallness),
    );
    let [joint_length, own_length] =
        [joint_terms, own_terms].map(|terms| rms(&ratios(terms.spreads, &smallness)));

    let [joint_scales, own_scales] = [
        download(joint.packed().scales())?,
        download(own.packed().scales())?,
    ];
    let [joint_scales, own_scales] =
        [&joint_scales, &own_scales].map(|scales| bytemuck::cast_slice(scales.as_bytes()));
    let scales = ratios(joint_scales, own_scales);
    let [typical, worst] = [rms(&scales), scales.iter().copied().fold(0.0, f32::max)];
    let loss = joint_length / own_length * (typical / MOST_LOSS[0]).max(worst / MOST_LOSS[1]);
    Ok(if loss.is_nan() { f32::INFINITY } else { loss })
}

/// Lines of zeros, and those that are not finite, say nothing and are left out.
fn ratios(values: &[f32], divisors: &[f32]) -> Vec<f32> {
    let pairs = values
        .iter()
        .zip(divisors)
        .filter(|(_, divisor)| divisor.is_normal());
    pairs.map(|(value, divisor)| value / divisor).collect()
}

fn rms(values: &[f32]) -> f32 {
    (values.iter().map(|value| value * value).sum::<f32>() / values.len() as f32).sqrt()
}
