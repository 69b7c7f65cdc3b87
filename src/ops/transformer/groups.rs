//! Cuts a batch so that its states stay in one core's cache from layer to layer.

use burn::tensor::Tensor;
use rayon::prelude::*;

use super::Masks;
use crate::backends::is_gpu;

/// The most values in the states of a group.
const GROUP_VALUES: usize = 96 << 10;

/// `work` keeps the sequences of `states` apart. Only inference on a CPU is cut.
///
/// Groups run side by side only if the layers `are_frozen`. A thread that draws lazy weights holds their
/// lock, and while one of Burn's ops waits for Rayon, it may take up another group.
pub(crate) fn in_groups_of_sequences(
    states: Tensor<3>,
    masks: Masks,
    are_frozen: bool,
    work: impl Fn(Tensor<3>, Masks) -> Tensor<3> + Sync,
) -> Tensor<3> {
    let [batch, len, width] = states.dims();
    let most = (GROUP_VALUES / (len * width).max(1)).max(1);
    if batch <= most || states.is_autodiff() || is_gpu(&states.device()) || !masks.fit(batch) {
        return work(states, masks);
    }
    let threads = if are_frozen {
        rayon::current_num_threads()
    } else {
        1
    };
    let count = batch.div_ceil(most).next_multiple_of(threads).min(batch);
    let group = |number: usize| {
        let sequences = number * batch / count..(number + 1) * batch / count;
        let own = states.clone().narrow(0, sequences.start, sequences.len());
        work(own, masks.for_sequences(sequences))
    };
    let groups = match threads {
        1 => (0..count).map(group).collect(),
        _ => (0..count).into_par_iter().map(group).collect(),
    };
    Tensor::cat(groups, 0)
}
