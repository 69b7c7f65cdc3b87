//! What top-K adds to the optimizer: its traffic bound, its schedules, and early momentum.

use std::sync::{Arc, Mutex};

use burn::optim::SgdConfig;
use burn::optim::momentum::MomentumConfig;
use burn::tensor::Device;
use burn_compress::{CompressedOptimizerConfig, Compression, ValueFormat, run_threads};

use crate::reference::largest;
use crate::sums::sums;
use crate::support::{Bag, assert_close, assert_mentions, random, sgd, small_config, tensor};
use crate::transports::run_tapped;

on_every_backend!(
    traffic_is_bounded_at_any_rank_count,
    dense_is_sent_where_sparse_is_no_smaller,
    sparse_sends_its_largest_values_in_twelve_bits_each,
    changing_the_density_loses_nothing,
    a_warm_up_halves_the_density_and_resumes,
    early_momentum_equals_sgd_momentum_when_dense,
);

fn config(density: f64) -> CompressedOptimizerConfig {
    CompressedOptimizerConfig::new(Compression::top_k(density).unwrap())
}

fn traffic_is_bounded_at_any_rank_count(device: &Device) {
    // An entry is 9 bits of index and 16 of value, so 5 take 16 bytes and each 5 more 16 more.
    const BLOCKS: usize = 101;
    const BIAS: usize = 256;
    let payload = 16 * BLOCKS + 4 * BIAS;
    for (ranks, times) in [(2, 4), (4, 4), (8, 4), (16, 4), (16, 2)] {
        let quota = 16 * times * BLOCKS + 4 * BIAS;
        // One more block and value than the even share, and the first step's agreement.
        let overhead_per_peer = 16 * times + 4 + 128;
        let sent = Arc::new(Mutex::new(vec![0; ranks]));
        let counter = sent.clone();
        // Exchange 0 is `init`.
        let tap = move |rank: usize, exchange, outgoing: &mut [Vec<u8>]| {
            let to_others = outgoing
                .iter()
                .enumerate()
                .filter(|&(to, _)| to != rank && exchange > 0);
            counter.lock().unwrap()[rank] +=
                to_others.map(|(_, message)| message.len()).sum::<usize>();
            Ok(())
        };
        run_tapped(ranks, tap, |worker| {
            let (mut optim, model) = (
                sgd(&config(0.01).with_gather_quota(times), &worker),
                Bag::new(&[512 * BLOCKS, BIAS], device),
            );
            optim
                .reduce(&model, model.random_gradients(worker.rank(), 0))
                .unwrap();
        });
        for &sent in sent.lock().unwrap().iter() {
            let bound = payload + quota + overhead_per_peer * (ranks - 1);
            assert!(
                (payload..=bound).contains(&sent),
                "{sent} bytes at {ranks} ranks"
            );
        }
    }
}

fn dense_is_sent_where_sparse_is_no_smaller(device: &Device) {
    let ratio = |density, format| {
        let results = run_threads(2, |worker| {
            let mut optim = sgd(&config(density).with_top_k_values(format), &worker);
            let model = Bag::new(&[4096], device);
            optim.reduce(&model, model.random_gradients(worker.rank(), 0))?;
            Ok(optim.stats().compression_ratio())
        });
        results.unwrap()[0]
    };
    // An entry takes 41 bits. At half density the stripes are sparse, and their sums dense.
    assert_eq!(
        [1.0, 0.8].map(|density| ratio(density, ValueFormat::F32)),
        [1.0; 2]
    );
    assert_close(
        &[ratio(0.5, ValueFormat::F32)],
        &[2.0 / (1.0 + 0.5 * 41.0 / 32.0)],
        0.01,
    );
    // With narrower values, dense bf16 is the one to beat.
    assert_close(&[ratio(0.7, ValueFormat::Bf16)], &[2.0], 0.02);
}

fn sparse_sends_its_largest_values_in_twelve_bits_each(device: &Device) {
    let (compression, matrix) = ("sparse".parse().unwrap(), random::<f32>(8 * 512, 1));
    let input = |rank: usize, _| vec![tensor(&matrix, [8, 512], device) * rank as f32];
    let (sums, bytes) = sums::<f32, 2>(compression, (2, 1), input);
    let mut expected = vec![0.0; matrix.len()];
    for (block, sent) in matrix.chunks(512).zip(expected.chunks_mut(512)) {
        let step = block.iter().fold(0.0, |most, value| value.abs().max(most)) / 3.0;
        for index in largest(block, 15) {
            sent[index] = (block[index] / step).round() * step;
        }
    }
    assert_close(&sums[0][0], &expected, 1e-5);
    // A scale and 15 entries to the owner, and a scale and 30 back. The rest is the agreement.
    let payloads = 8 * (4 + 24 + 4 + 48);
    assert!((payloads..=payloads + 144).contains(&bytes), "{bytes}");
}

fn changing_the_density_loses_nothing(device: &Device) {
    // The last step is dense, so it delivers all that is left.
    let total = |names: [&str; 5]| {
        let results = run_threads(3, |worker| {
            let mut optim = sgd(
                &small_config("none").with_top_k_values(ValueFormat::Int8),
                &worker,
            );
            let mut model = Bag::new(&[5, 200, 33], device);
            for (step, name) in names.iter().enumerate() {
                optim.set_compression(name.parse()?);
                let gradients = model.random_gradients(worker.rank(), step);
                model = optim.step(1.0, model, gradients)?;
            }
            assert_eq!(optim.residual_norm()?, 0.0);

            optim.set_compression(Compression::top_k([0.5, 0.1, 0.5][worker.rank()])?);
            let error = optim
                .reduce(&model, model.random_gradients(0, 0))
                .unwrap_err();
            assert_mentions(error, &["rank 1 differs", "topk:0.1, not topk:0.5"]);
            Ok(model.weights().concat())
        });
        results.unwrap().swap_remove(0)
    };
    assert_close(
        &total(["topk:0.5", "topk:0.01", "1bit", "topk:0.1", "none"]),
        &total(["none"; 5]),
        1e-5,
    );
}

fn a_warm_up_halves_the_density_and_resumes(device: &Device) {
    let run = |restart_at: usize| {
        let config = config(0.03).with_density_warmup(6).with_local_momentum(0.5);
        let results = run_threads(2, |worker| {
            let (mut optim, mut model, mut names) =
                (sgd(&config, &worker), Bag::new(&[1500], device), Vec::new());
            for step in 0..8 {
                if step == restart_at {
                    let saved = optim.residuals()?;
                    optim = sgd(&config, &worker);
                    optim.load_residuals(&model, &saved)?;
                }
                names.push(optim.compression().to_string().replace("topk:", ""));
                let gradients = model.random_gradients(worker.rank(), step);
                model = optim.step(0.1, model, gradients)?;
            }
            Ok((names.join(" "), model.weights()))
        });
        results.unwrap()
    };
    let unbroken = run(usize::MAX);
    assert_eq!(unbroken[0].0, "0.24 0.24 0.12 0.12 0.06 0.06 0.03 0.03");
    assert_eq!(run(3), unbroken);
}

fn early_momentum_equals_sgd_momentum_when_dense(device: &Device) {
    let run = |ranks, is_early: bool| {
        let results = run_threads(ranks, |worker| {
            let late = MomentumConfig::new().with_momentum(0.9).with_dampening(0.0);
            let inner = SgdConfig::new()
                .with_momentum((!is_early).then_some(late))
                .init();
            let config = small_config("none").with_local_momentum(if is_early { 0.9 } else { 0.0 });
            let (mut optim, mut model) = (
                config.init(inner, &worker)?,
                Bag::new(&[5, 100, 40], device),
            );
            for step in 0..4 {
                // A gap plans the buckets again, and the velocities must survive that.
                let mut gradients = model.random_values::<f32>(worker.rank(), step);
                gradients[1].take_if(|_| step == 2);
                let gradients = model.gradients(&gradients);
                model = optim.step(0.1, model, gradients)?;
            }
            Ok(model.weights().concat())
        });
        results.unwrap().swap_remove(0)
    };
    for ranks in [1, 3] {
        assert_close(&run(ranks, true), &run(ranks, false), 1e-5);
    }
}

#[test]
fn bad_settings_are_refused_with_the_valid_range() {
    for density in [0.0, -0.1, 1.01, f64::NAN, f64::INFINITY] {
        assert_mentions(
            Compression::top_k(density).unwrap_err(),
            &["density", "(0, 1]"],
        );
    }
    for (config, range) in [
        (config(0.1).with_local_momentum(1.0), "[0, 1)"),
        (config(0.1).with_gather_quota(0), "from 1"),
    ] {
        let result = run_threads(1, |worker| {
            Ok(config.init(SgdConfig::new().init(), &worker).map(drop)?)
        });
        assert_mentions(result.unwrap_err(), &[range]);
    }
}
