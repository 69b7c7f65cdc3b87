//! Converts between f16 and f32. The slice functions of `half` make a call for every eight values.

#![allow(unsafe_code)]

use half::f16;
use half::slice::HalfFloatSliceExt;

/// The two have one length.
pub(crate) fn widen(halves: &[f16], floats: &mut [f32]) {
    let done = native::widen(halves, floats);
    if done < halves.len() {
        halves[done..].convert_to_f32_slice(&mut floats[done..]);
    }
}

/// The two have one length.
pub(crate) fn narrow(floats: &[f32], halves: &mut [f16]) {
    let done = native::narrow(floats, halves);
    halves[done..].convert_from_f32_slice(&floats[done..]);
}

/// Each converts what it can of the start, and returns how many values those are.
#[cfg(target_arch = "x86_64")]
mod native {
    use std::arch::x86_64::{
        _MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph, _mm512_cvtph_ps,
    };

    use bytemuck::cast;
    use half::f16;

    #[inline(always)]
    fn in_chunks<Old: Copy, New, const N: usize>(
        old: &[Old],
        new: &mut [New],
        convert: impl Fn([Old; N]) -> [New; N],
    ) -> usize {
        for (new, &old) in new.as_chunks_mut().0.iter_mut().zip(old.as_chunks().0) {
            *new = convert(old);
        }
        old.len() / N * N
    }

    pub fn widen(halves: &[f16], floats: &mut [f32]) -> usize {
        #[target_feature(enable = "avx512f")]
        fn avx512(halves: &[f16], floats: &mut [f32]) -> usize {
            in_chunks::<_, _, 16>(halves, floats, |chunk| cast(_mm512_cvtph_ps(cast(chunk))))
        }
        #[target_feature(enable = "f16c")]
        fn f16c(halves: &[f16], floats: &mut [f32]) -> usize {
            in_chunks::<_, _, 8>(halves, floats, |chunk| cast(_mm256_cvtph_ps(cast(chunk))))
        }
        // SAFETY: each function is called only on a CPU that has its feature.
        unsafe {
            let done = if is_x86_feature_detected!("avx512f") {
                avx512(halves, floats)
            } else {
                0
            };
            match done < halves.len() && is_x86_feature_detected!("f16c") {
                true => done + f16c(&halves[done..], &mut floats[done..]),
                false => done,
            }
        }
    }

    pub fn narrow(floats: &[f32], halves: &mut [f16]) -> usize {
        #[target_feature(enable = "f16c")]
        fn f16c(floats: &[f32], halves: &mut [f16]) -> usize {
            in_chunks::<_, _, 8>(floats, halves, |chunk| {
                cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(chunk)))
            })
        }
        if is_x86_feature_detected!("f16c") {
            // SAFETY: the CPU has its feature.
            unsafe { f16c(floats, halves) }
        } else {
            0
        }
    }
}

/// Other CPUs leave it all to `half`.
#[cfg(not(target_arch = "x86_64"))]
mod native {
    pub use self::widen as narrow;

    pub fn widen<Old, New>(_: &[Old], _: &mut [New]) -> usize {
        0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_half_and_the_floats_between_convert_as_single_values_do() {
        let halves = Vec::from_iter(
            (7..=u16::MAX)
                .map(f16::from_bits)
                .filter(|half| !half.is_nan()),
        );
        let mut floats = vec![0.0; halves.len()];
        widen(&halves, &mut floats);
        assert!(
            floats
                .iter()
                .zip(&halves)
                .all(|(float, half)| *float == half.to_f32_const())
        );

        floats.iter_mut().for_each(|float| *float *= 1.0005);
        let mut back = halves.clone();
        narrow(&floats, &mut back);
        assert!(
            floats
                .iter()
                .zip(back)
                .all(|(&float, half)| half == f16::from_f32_const(float))
        );
    }
}
