//! Adds up how far a layer's rounded outputs are from its exact ones, channel by channel.

use std::collections::BTreeMap;
use std::sync::Mutex;

use burn::tensor::{DType, Int, Tensor};

use crate::Result;
use crate::comm::lock;
use crate::compat::device::download;
use crate::ops::flat::{cast, norms_of};

#[derive(Debug, Default)]
pub(super) struct Meters {
    pub products: ErrorMeter,
    pub rows: ErrorMeter,
}

#[derive(Debug, Default)]
pub(super) struct ErrorMeter(Mutex<Vec<Call>>);

#[derive(Clone, Debug)]
struct Call {
    /// For each channel, the norms of the error and of the exact result.
    norms: Tensor<2>,
    /// The channels, unless they are all in their order.
    ids: Option<Tensor<2, Int>>,
}

/// Relative L2 errors.
#[derive(Clone, Copy)]
pub(super) struct Reading {
    pub error: f64,
    pub worst_channel: usize,
    pub channel_error: f64,
}

impl ErrorMeter {
    /// Notes the error of `rounded`, and returns `exact`. With `ids`, both are those rows of a table.
    pub fn add<const D: usize>(
        &self,
        exact: Tensor<D>,
        rounded: Tensor<D>,
        ids: Option<Tensor<2, Int>>,
    ) -> Tensor<D> {
        let (count, width) = (exact.shape().num_elements(), exact.dims()[D - 1]);
        if count > 0 {
            let [plain, rounded] = [exact.clone(), rounded].map(|output| {
                let rows =
                    cast(output.without_autodiff(), DType::F32).reshape([count / width, width]);
                if ids.is_some() {
                    rows
                } else {
                    rows.transpose()
                }
            });
            let norms = Tensor::cat([rounded - plain.clone(), plain].map(norms_of).into(), 1);
            lock(&self.0).push(Call { norms, ids });
        }
        exact
    }

    /// Gives nothing if there was no call.
    pub fn read(&self) -> Result<Option<Reading>> {
        let (mut channels, mut whole) = (BTreeMap::<usize, [f64; 2]>::new(), [0.0; 2]);
        for Call { norms, ids } in lock(&self.0).clone() {
            let squares: Vec<f64> = download(norms)?
                .iter()
                .map(|norm: f64| norm * norm)
                .collect();
            let ids: Vec<i64> = match ids {
                Some(ids) => download(ids)?.iter().collect(),
                None => (0..squares.len() as i64 / 2).collect(),
            };
            for (id, &[distance, norm]) in ids.into_iter().zip(squares.as_chunks().0) {
                for sums in [channels.entry(id as usize).or_default(), &mut whole] {
                    *sums = [sums[0] + distance, sums[1] + norm];
                }
            }
        }
        let errors = channels
            .into_iter()
            .map(|(channel, sums)| (channel, relative(sums)));
        let worst = errors.max_by(|a, b| a.1.total_cmp(&b.1));
        Ok(worst.map(|(worst_channel, channel_error)| Reading {
            error: relative(whole),
            worst_channel,
            channel_error,
        }))
    }
}

/// A NaN is made positive, so that it sorts as the worst.
fn relative([distance, norm]: [f64; 2]) -> f64 {
    match distance {
        0.0 => 0.0,
        _ => (distance / norm).sqrt().abs(),
    }
}
