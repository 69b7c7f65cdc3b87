//! The test suite checks the best instruction set against a plain reference. This checks that
//! every other one, and every thread count, gives the same bits; otherwise replicas would drift.

use fearless_simd::{Level, prelude::*};
use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

use super::{Input, Real, Word, bands, bf16, low_rank, quantize, scan, top_k};
use crate::layout::{
    BandFormat, Basis, Columns, LowRank, Precision, Quota, RecordFormat, ScanSum, SparseFormat,
    Statistic, ValueFormat, WriteMode,
};

pub(super) fn supported_levels() -> Vec<Level> {
    let best = Level::new();
    #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
    let between = [
        best.as_sse4_2().map(Simd::level),
        best.as_avx2().map(Simd::level),
    ];
    #[cfg(not(any(target_arch = "x86", target_arch = "x86_64")))]
    let between = [best.as_neon().map(Simd::level)];
    let ends = [Level::baseline(), best];
    ends.into_iter()
        .chain(between.into_iter().flatten())
        .collect()
}

fn random_three<T: Real>(columns: &Columns) -> (Vec<T>, Vec<T>, Vec<T>) {
    let mut rng = ChaCha8Rng::seed_from_u64(1);
    let mut random = || -> Vec<T> {
        let values = (0..columns.values()).map(|_| T::of(rng.random_range(-1.0..1.0)));
        values.collect()
    };
    (random(), random(), random())
}

/// The bytes of everything that the kernels compute from one seeded input.
fn outputs<T: Real>(
    level: Level,
    columns: &Columns,
    format: RecordFormat,
    statistic: Statistic,
) -> Vec<u8> {
    let (input, mut residual, mut sum) = random_three::<T>(columns);
    let input = Input {
        addend: &input,
        scale: T::of(0.3),
    };

    let records = quantize::quantize(level, &mut residual, input, columns, format, statistic);
    quantize::unquantize(level, &records, &mut sum, columns, format, WriteMode::Add);
    let halves = bf16::narrow(level, &mut residual, input);
    bf16::widen(level, &halves, &mut sum, WriteMode::Add);
    let (quota, precision) = (
        Quota::Density {
            density: 0.02,
            times: 1,
        },
        format.precision,
    );
    let format = SparseFormat {
        quota,
        values: ValueFormat::Int8,
        precision,
    };
    let selected = top_k::top_k(level, &mut residual, input, columns, format);
    top_k::scatter(&selected, &mut sum, columns, format, WriteMode::Add);
    let scanned = [ScanSum::Checksum, ScanSum::Squares].map(|kind| scan::scan(level, &sum, kind));

    let words = [records, scanned.concat()].concat();
    let words = bytemuck::cast_slice::<Word<T>, u8>(&words);
    [words, bytemuck::cast_slice(&[residual, sum].concat())].concat()
}

#[test]
fn every_instruction_set_gives_the_same_bits() {
    let mut columns = Columns::default();
    for len in [1, 15, 16, 17, 127, 128, 129, 512, 700, 16_385] {
        columns.push_blocks(len, len);
    }
    for (bits, statistic) in [
        (1, Statistic::SplitAtZero),
        (1, Statistic::SplitAtMean),
        (2, Statistic::Extremes),
        (16, Statistic::Squares),
        (32, Statistic::Extremes),
    ] {
        let run = |level| {
            let format = |precision| RecordFormat { bits, precision };
            let single = outputs::<f32>(level, &columns, format(Precision::F32), statistic);
            (
                single,
                outputs::<f64>(level, &columns, format(Precision::F64), statistic),
            )
        };
        let expected = run(Level::new());
        for level in supported_levels() {
            assert!(
                run(level) == expected,
                "{level:?}, {bits} bits, {statistic:?}"
            );
        }
    }
}

/// The same for bands of these numbers of rows.
fn band_outputs<T: Real>(level: Level, bands: &[usize], format: BandFormat) -> Vec<u8> {
    let mut columns = Columns::default();
    for len in bands.iter().map(|rows| rows * format.width) {
        columns.push_blocks(len, len);
    }
    let (addend, mut residual, mut sum) = random_three::<T>(&columns);
    let input = Input {
        addend: &addend,
        scale: T::of(0.3),
    };
    let records = bands::encode(level, &mut residual, input, &columns, format).repeat(2);
    bands::decode(level, &records, &mut sum, &columns, format);
    [
        bytemuck::cast_slice::<u32, u8>(&records),
        bytemuck::cast_slice(&[residual, sum].concat()),
    ]
    .concat()
}

#[test]
fn every_instruction_set_gives_the_same_bands() {
    for (width, bits) in [
        (5, 1),
        (16, 1),
        (17, 1),
        (300, 1),
        (5, 2),
        (300, 3),
        (17, 4),
        (40, 8),
    ] {
        let format = |precision| BandFormat {
            width,
            bits,
            precision,
        };
        let run = |level| {
            let single = band_outputs::<f32>(
                level,
                &[31 + 2 * usize::from(bits == 1), 1],
                format(Precision::F32),
            );
            (
                single,
                band_outputs::<f64>(
                    level,
                    &[31 + 2 * usize::from(bits == 1), 1],
                    format(Precision::F64),
                ),
            )
        };
        let expected = run(Level::new());
        for level in supported_levels() {
            assert!(run(level) == expected, "{level:?}, {width} wide");
        }
    }
}

/// The same for a step of the power iteration.
fn low_rank_outputs(level: Level, rows: usize, width: usize) -> Vec<f32> {
    let (rank, precision) = (3, Precision::F32);
    let format = LowRank {
        rows,
        width,
        rank,
        precision,
    };
    let (addend, mut matrix, start) = random_three::<f32>(&Columns::uniform(rows, width));
    let input = Input {
        addend: &addend,
        scale: 0.3,
    };
    let basis = |len| Basis {
        len,
        rank: format.rank,
        noise: 0.01,
        precision,
    };
    let right = low_rank::orthonormalize(level, &start[..format.right_len()], basis(width));
    let left = low_rank::multiply_rows(level, &mut matrix, input, &right, format);
    let left = low_rank::orthonormalize(level, &left, basis(rows));
    let right = low_rank::multiply_columns(level, &matrix, &left, format);
    low_rank::expand(
        level,
        [&left, &right],
        -1.3,
        &mut matrix,
        format,
        WriteMode::Add,
    );
    matrix
}

#[test]
fn every_instruction_set_gives_the_same_factors() {
    let expected = low_rank_outputs(Level::new(), 21, 37);
    for level in supported_levels() {
        assert!(low_rank_outputs(level, 21, 37) == expected, "{level:?}");
    }
}

#[test]
fn every_thread_count_gives_the_same_bits() {
    let mut columns = Columns::uniform(1, 270_001);
    columns.push_blocks(140_000, 512);
    let format = RecordFormat {
        bits: 1,
        precision: Precision::F32,
    };
    let run = |threads| {
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(threads)
            .build()
            .unwrap();
        let (level, precision) = (Level::new(), format.precision);
        pool.install(|| {
            let signs = band_outputs::<f32>(
                level,
                &[128; 5],
                BandFormat {
                    width: 420,
                    bits: 1,
                    precision,
                },
            );
            (
                signs,
                low_rank_outputs(level, 260, 1020),
                outputs::<f32>(level, &columns, format, Statistic::SplitAtMean),
            )
        })
    };
    assert!(run(1) == run(3));
}
