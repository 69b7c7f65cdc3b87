//! Rounds the weights of layers that share an input under common terms, so that they round it alike.

use burn::backend::Dispatch;
use burn::tensor::{DType, Tensor};

use super::{RotatedWeights, masked};
use crate::Result;
use crate::backends::RotatedOps;
use crate::compat::device::download;
use crate::layout::WeightTerms;
use crate::ops::convert;
use crate::ops::flat::upload;

/// Common terms may raise a layer's error so many times.
const MOST_TYPICAL_LOSS: f32 = 1.25;
/// The same for its worst channel, and for an input with one huge value in the worst place.
const MOST_LOSS: f32 = 2.5;
/// An input that one layer damps may be huge, so its spread is at most this many times what that layer asks for.
const MOST_EXCESS: f32 = 1.5;
/// The other layers' weights grow as that spread shrinks, so it shrinks at most this many times.
const MOST_CUT: f32 = 16.0;
/// About the code of a rotated weight that is as large as its channel's RMS.
const RMS_CODE: f32 = 38.0;

impl RotatedWeights {
    /// Encodes matrices of as many inputs on one device, with no autodiff. One that common terms would not
    /// suit keeps its own. Waits for the device.
    pub fn encode_together(matrices: Vec<Tensor<2>>) -> Result<Vec<Self>> {
        let (mut forms, mut members) = (Vec::new(), Vec::new());
        for (index, matrix) in matrices.into_iter().enumerate() {
            let matrix = convert(matrix, DType::F32);
            let own = Self::encode(matrix.clone(), None)?;
            if !own.is_masked() {
                members.push(Member::new(index, matrix, &own)?);
            }
            forms.push(own);
        }
        while members.len() > 1 {
            let Some((joint, spreads)) = joint_forms(&members)? else {
                break;
            };
            let losses = (members.iter().zip(&joint)).map(|(one, form)| one.loss(form, &spreads));
            let losses = losses.collect::<Result<Vec<_>>>()?;
            // The others may suit each other once the worst has left.
            match (0..losses.len())
                .filter(|&place| losses[place] > 1.0)
                .max_by(|&a, &b| losses[a].total_cmp(&losses[b]))
            {
                Some(worst) => _ = members.remove(worst),
                None => {
                    (members.drain(..).zip(joint)).for_each(|(one, form)| forms[one.index] = form)
                }
            }
        }
        Ok(forms)
    }
}

/// A layer, and how it rounds by itself.
struct Member {
    index: usize,
    matrix: Tensor<2>,
    scales: Vec<f32>,
    /// The spreads that it asks for. Its inputs are taken to be as large as these are small.
    spreads: Vec<f32>,
}

impl Member {
    fn new(index: usize, matrix: Tensor<2>, own: &RotatedWeights) -> Result<Self> {
        let (bits, scales) = (own.term_bits()?, floats(own.packed().scales())?);
        let terms = WeightTerms::new(bytemuck::cast_slice(bits.as_bytes()), own.dims()[0]);
        // A spread is also small where the direction holds an input's weights, and that says nothing about the input.
        let part = rms(terms.spreads).min(rms(&ratios(terms.parts, &scales)) / RMS_CODE);
        let spreads = (terms.spreads.iter().zip(terms.direction))
            .map(|(spread, direction)| spread.max(part * direction.abs()))
            .collect();
        Ok(Self {
            index,
            matrix,
            scales,
            spreads,
        })
    }

    /// Lowers those of `spreads` that are too large for this layer. They began as `wide`.
    fn limit(&self, spreads: &mut [f32], wide: &[f32]) {
        let mut ratios = ratios(wide, &self.spreads);
        ratios.sort_by(f32::total_cmp);
        let most = MOST_EXCESS * ratios.get(ratios.len() / 2).unwrap_or(&1.0);
        for ((spread, own), wide) in spreads.iter_mut().zip(&self.spreads).zip(wide) {
            *spread = spread.min((most * own).max(wide / MOST_CUT));
        }
    }

    /// How much error `joint` adds, where 1 is the limit. A channel's error goes by its scale, and by the
    /// input's length after the spreads.
    fn loss(&self, joint: &RotatedWeights, spreads: &[f32]) -> Result<f32> {
        let scales = floats(joint.packed().scales())?;
        let [(input, worst_input), (channel, worst_channel)] =
            [(spreads, &self.spreads), (&scales, &self.scales)].map(|(joint, own)| {
                let all = joint.iter().zip(own).map(|(joint, own)| joint / own);
                (rms(&ratios(joint, own)), all.fold(0.0, f32::max))
            });
        let worst = (worst_input * channel).max(input * worst_channel);
        let loss = (input * channel / MOST_TYPICAL_LOSS).max(worst / MOST_LOSS);
        Ok(if loss.is_nan() { f32::INFINITY } else { loss })
    }
}

/// The layers under the terms of one wide layer, and its spreads. `None` if that layer would be too large, or
/// masked, as when only some of them read an input.
fn joint_forms(members: &[Member]) -> Result<Option<(Vec<RotatedWeights>, Vec<f32>)>> {
    let (len, device) = (members[0].spreads.len(), members[0].matrix.device());
    let channels = members.iter().map(|one| one.scales.len()).sum();
    if RotatedWeights::check([len, channels], &device).is_err() {
        return Ok(None);
    }
    let wide = Tensor::cat(members.iter().map(|one| one.matrix.clone()).collect(), 1);
    if matches!(masked::has_mask(&wide), Ok(true)) {
        return Ok(None);
    }
    let terms = Tensor::from_dispatch(Dispatch::weight_terms(wide.into_dispatch()));
    let terms = floats(terms)?;
    let mut terms = WeightTerms::new(&terms, len);
    let mut spreads = terms.spreads.to_vec();
    (members.iter()).for_each(|one| one.limit(&mut spreads, terms.spreads));
    let form = |one: &Member| {
        let parts;
        (parts, terms.parts) = terms.parts.split_at(one.scales.len());
        let bytes = bytemuck::cast_slice(&[parts, terms.direction, &spreads].concat()).to_vec();
        let form = RotatedWeights::under(upload(bytes, DType::F32, &device), one.matrix.clone());
        // Terms that come from the host get their key, as in a load.
        let bits = form.term_bits()?;
        Ok(form.with_term_bits(bits))
    };
    let forms = members.iter().map(form).collect::<Result<_>>()?;
    Ok(Some((forms, spreads)))
}

fn floats(tensor: Tensor<1>) -> Result<Vec<f32>> {
    Ok(download(tensor)?.iter().collect())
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
