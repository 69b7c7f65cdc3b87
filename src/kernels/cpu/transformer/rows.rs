//! Changes that Burn makes in several passes, each with a tensor of its own.

use fearless_simd::{Level, dispatch};

use crate::kernels::cpu::tasks::{self, TASK_LEN};
use crate::kernels::cpu::vector::dot;

/// Divides each row by its root mean square, and multiplies it with `gains`.
pub(crate) fn normalise_rms(level: Level, values: &mut [f32], gains: &[f32], epsilon: f32) {
    let (len, width) = (values.len(), gains.len());
    let pieces = values.chunks_mut((TASK_LEN / 4).next_multiple_of(width));
    tasks::run(tasks::in_a_model(len / 4), pieces, |rows| {
        dispatch!(level, simd => for row in rows.chunks_exact_mut(width) {
            let factor = (dot::<_, f32, false>(simd, row, row) / width as f32 + epsilon).sqrt().recip();
            for (value, gain) in row.iter_mut().zip(gains) {
                *value = *value * factor * gain;
            }
        });
    });
}

/// Turns value `i` of every head together with value `i` of its second half. For each position,
/// `turns` has the cosines of a half and then the sines, and `values` has `heads` heads.
pub(crate) fn rotate_halves(
    level: Level,
    values: &mut [f32],
    turns: &[f32],
    [heads, width]: [usize; 2],
) {
    let positions = values
        .chunks_exact_mut(heads * width)
        .zip(turns.chunks_exact(width).cycle());
    dispatch!(level, _simd => for (heads, turns) in positions {
        let (cosines, sines) = turns.split_at(width / 2);
        for head in heads.chunks_exact_mut(width) {
            let (first, second) = head.split_at_mut(width / 2);
            for ((a, b), (cosine, sine)) in first.iter_mut().zip(second).zip(cosines.iter().zip(sines)) {
                (*a, *b) = (*a * cosine - *b * sine, *b * cosine + *a * sine);
            }
        }
    });
}
