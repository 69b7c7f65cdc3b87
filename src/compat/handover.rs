//! Makes tensors safe to send to another thread.

use std::sync::LazyLock;

use burn::tensor::StreamId;

/// The same tensors, in a form that another thread can take while this one keeps clones of them.
///
/// Burn's fusion frees a tensor when any thread drops its last clone, even if the thread that made it
/// is just then queueing an op on it. A clone that is made on another stream has a life of its own.
/// No values are copied. Tensors behind an `Arc` are not reached.
pub(crate) fn for_another_thread<T: Clone>(tensors: T) -> T {
    static BETWEEN_THREADS: LazyLock<StreamId> = LazyLock::new(StreamId::allocate);

    BETWEEN_THREADS.executes(move || {
        let own = tensors.clone();
        // A drop on the tensors' own stream would only be queued, and keep kernels from working in place.
        drop(tensors);
        own
    })
}

#[cfg(all(test, feature = "_cube"))]
mod tests {
    use std::sync::Barrier;
    use std::{hint, thread};

    use burn::tensor::{Device, Tensor};

    use super::*;

    /// The other thread drops its clones while this one uses up the originals.
    #[test]
    fn an_op_keeps_its_input_while_another_thread_drops_a_clone() {
        const TENSORS: usize = 50;
        let device = Device::default();
        for round in 0..100 {
            let ones = || Tensor::<1>::from_floats([1.0], &device);
            let tensors: Vec<_> = (0..TENSORS).map(|_| ones()).collect();
            let (clones, start) = (for_another_thread(tensors.clone()), Barrier::new(2));
            let joined = thread::scope(|scope| {
                scope.spawn(|| {
                    start.wait();
                    (0..round * 40).for_each(|_| hint::spin_loop());
                    drop(clones);
                });
                start.wait();
                Tensor::cat(tensors, 0)
            });
            assert_eq!(joined.to_data().iter::<f32>().sum::<f32>(), TENSORS as f32);
        }
    }
}
