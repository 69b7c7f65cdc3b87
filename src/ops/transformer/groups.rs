//! Cuts a batch so that its states stay in a CPU's cache from layer to layer.

use burn::tensor::Tensor;

use super::Masks;
use crate::backends::is_gpu;

/// The values of the states of a group, for each thread.
const GROUP_VALUES: usize = 96 << 10;

/// `work` keeps the sequences of `states` apart. Only inference on a CPU is cut.
pub(crate) fn in_groups_of_sequences(
    states: Tensor<3>,
    masks: Masks,
    work: impl Fn(Tensor<3>, Masks) -> Tensor<3>,
) -> Tensor<3> {
    let [batch, len, width] = states.dims();
    let most = (rayon::current_num_threads() * GROUP_VALUES / (len * width).max(1)).max(1);
    if batch <= most || states.is_autodiff() || is_gpu(&states.device()) || !masks.fit(batch) {
        return work(states, masks);
    }
    let size = batch.div_ceil(batch.div_ceil(most));
    let group = |first: usize| {
        let sequences = first..batch.min(first + size);
        work(
            states.clone().narrow(0, first, sequences.len()),
            masks.for_sequences(sequences),
        )
    };
    Tensor::cat((0..batch).step_by(size).map(group).collect(), 0)
}
