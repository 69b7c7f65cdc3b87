use burn::tensor::Tensor;

use super::bucket::Bucket;
use super::stored::Stored;
use crate::codec::{Input, Turn};

/// What each rank does to its tensors before it encodes them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Weighting {
    pub scale: f64,
    /// If above zero, a rank sends its decayed running sum in place of the tensor.
    pub momentum: f64,
    /// The share of the residuals to forget first.
    pub decay: f64,
}

impl Weighting {
    pub const NONE: Self = Self {
        scale: 1.0,
        momentum: 0.0,
        decay: 0.0,
    };

    /// What a rank has to send, and its new velocity if there is momentum.
    pub(super) fn apply(
        self,
        values: Tensor<1>,
        velocity: &Option<Tensor<1>>,
        residual: &Option<Tensor<1>>,
    ) -> (Input, Option<Tensor<1>>) {
        if self.momentum == 0.0 {
            return (self.input(values, self.scale, residual), None);
        }
        let mut values = values * self.scale;
        if let Some(velocity) = velocity.clone() {
            values = values + velocity * self.momentum;
        }
        (self.input(values.clone(), 1.0, residual), Some(values))
    }

    /// Encodes the new velocity again, this time over the old residual. Returns the old velocity.
    pub(super) fn commit_velocity(
        self,
        bucket: &mut Bucket,
        velocity: Tensor<1>,
        turn: Turn,
    ) -> Option<Tensor<1>> {
        let input = match bucket.stored.take().map(Stored::into_floats) {
            Some(values) => Input {
                values,
                scale: 1.0 - self.decay,
                residual: Some(velocity.clone()),
            },
            None => self.input(velocity.clone(), 1.0, &None),
        };
        bucket.stored = bucket
            .to_owners
            .codec
            .encode(input, &bucket.columns, turn)
            .residual
            .map(Stored::Floats);
        bucket.velocity.replace(velocity)
    }

    pub(super) fn input(
        self,
        values: Tensor<1>,
        scale: f64,
        residual: &Option<Tensor<1>>,
    ) -> Input {
        let mut residual = residual.clone();
        if self.decay > 0.0 {
            residual = residual.map(|residual| residual * (1.0 - self.decay));
        }
        Input {
            values,
            scale,
            residual,
        }
    }
}
