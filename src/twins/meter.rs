//! Adds up how far a layer's rounded outputs are from its exact ones.

use std::sync::Mutex;

use burn::tensor::{DType, Tensor};

use crate::Result;
use crate::comm::lock;
use crate::compat::device::download;
use crate::ops::flat::cast;

#[derive(Debug, Default)]
pub(super) struct Meters {
    pub products: ErrorMeter,
    pub rows: ErrorMeter,
}

/// Holds the squared error and the squared norm of the exact result, for each call.
#[derive(Debug, Default)]
pub(super) struct ErrorMeter(Mutex<Vec<Tensor<1>>>);

impl ErrorMeter {
    /// Notes the error of `rounded`, and returns `exact`.
    pub fn add<const D: usize>(&self, exact: Tensor<D>, rounded: Tensor<D>) -> Tensor<D> {
        if exact.shape().num_elements() > 0 {
            let [plain, rounded] =
                [exact.clone(), rounded].map(|output| cast(output.without_autodiff(), DType::F32));
            let squares = [rounded - plain.clone(), plain].map(|values| values.square().sum());
            let squares = Tensor::cat(squares.into(), 0);
            lock(&self.0).push(squares);
        }
        exact
    }

    /// Returns the relative L2 error. A NaN is made positive, so that it sorts as the worst.
    pub fn error(&self) -> Result<Option<f64>> {
        let calls = lock(&self.0).clone();
        let Some(squares) = calls.into_iter().reduce(|sum, call| sum + call) else {
            return Ok(None);
        };
        let squares: Vec<f64> = download(squares)?.iter().collect();
        Ok(Some(match squares[0] {
            0.0 => 0.0,
            distance => (distance / squares[1]).sqrt().abs(),
        }))
    }
}
