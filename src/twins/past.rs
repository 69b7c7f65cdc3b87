//! What autoregressive inference keeps of earlier positions, which lie along the last axis but one.

use burn::tensor::Tensor;

#[derive(Clone, Debug, Default)]
pub(super) struct Past<const D: usize> {
    /// It may have room for more positions, which are then written in place.
    store: Option<Tensor<D>>,
    len: usize,
    least_capacity: usize,
}

impl<const D: usize> Past<D> {
    pub fn with_capacity(least_capacity: usize) -> Self {
        Self {
            least_capacity,
            ..Self::default()
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns the positions of a whole `sequence` that are not yet kept.
    #[track_caller]
    pub fn unseen(&self, sequence: Tensor<3>) -> Tensor<3> {
        let (seen, len) = (self.len, sequence.dims()[1]);
        if seen == 0 {
            return sequence;
        }
        assert!(
            len > seen,
            "the cache has {seen} positions and the input {len}; pass the whole sequence so far"
        );
        sequence.narrow(1, seen, len - seen)
    }

    /// Appends `new`, and returns all positions so far. While that result lives, the next call must copy them.
    #[track_caller]
    pub fn append(&mut self, new: Tensor<D>) -> Tensor<D> {
        let (axis, mut dims) = (D - 2, new.dims());
        let (start, end) = (self.len, self.len + dims[axis]);
        if let Some(kept) = &self.store {
            dims[axis] = kept.dims()[axis];
            assert!(
                (dims, new.dtype()) == (kept.dims(), kept.dtype()),
                "the cache is of another batch or model: {:?} of {} cannot follow {:?} of {}",
                new.dims(),
                new.dtype().name(),
                kept.dims(),
                kept.dtype().name()
            );
        }
        let write = |store: Tensor<D>, start: usize, new: Tensor<D>| {
            let mut place = new.dims().map(|len| 0..len);
            place[axis] = start..start + place[axis].end;
            store.slice_assign(place, new)
        };
        let store = match self.store.take().filter(|_| start > 0) {
            // A plain forward pass copies nothing.
            None if end >= self.least_capacity => new,
            Some(store) if end <= dims[axis] => write(store, start, new),
            kept => {
                dims[axis] = end.max(2 * start).max(self.least_capacity);
                let larger = Tensor::zeros(dims, (&new.device(), new.dtype()));
                let kept = kept.map(|kept| kept.narrow(axis, 0, start));
                write(
                    kept.into_iter()
                        .fold(larger, |all, kept| write(all, 0, kept)),
                    start,
                    new,
                )
            }
        };
        self.len = end;
        match self.store.insert(store).clone() {
            all if all.dims()[axis] == end => all,
            all => all.narrow(axis, 0, end),
        }
    }

    /// Keeps a tensor that does not grow, such as the keys of a fixed memory.
    pub fn get_or(&mut self, make: impl FnOnce() -> Tensor<D>) -> Tensor<D> {
        self.store.get_or_insert_with(make).clone()
    }
}
