//! What autoregressive inference keeps of earlier positions, which lie along the last axis but one.

use burn::tensor::Tensor;

#[derive(Clone, Debug, Default)]
pub(super) struct Past<const D: usize>(Option<Tensor<D>>);

impl<const D: usize> Past<D> {
    pub fn len(&self) -> usize {
        self.0.as_ref().map_or(0, |past| past.dims()[D - 2])
    }

    /// Returns the positions of a whole `sequence` that are not yet kept.
    #[track_caller]
    pub fn unseen(&self, sequence: Tensor<3>) -> Tensor<3> {
        let (seen, len) = (self.len(), sequence.dims()[1]);
        if seen == 0 {
            return sequence;
        }
        assert!(
            len > seen,
            "the cache has {seen} positions and the input {len}; pass the whole sequence so far"
        );
        sequence.narrow(1, seen, len - seen)
    }

    /// Appends `new`, and returns all positions so far.
    pub fn append(&mut self, new: Tensor<D>) -> Tensor<D> {
        let all = match self.0.take() {
            Some(past) => Tensor::cat(vec![past, new], D - 2),
            None => new,
        };
        self.0.insert(all).clone()
    }

    /// Keeps a tensor that does not grow, such as the keys of a fixed memory.
    pub fn get_or(&mut self, make: impl FnOnce() -> Tensor<D>) -> Tensor<D> {
        self.0.get_or_insert_with(make).clone()
    }
}
