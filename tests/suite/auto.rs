//! The codec that `auto` takes on a link, and the forecast. The rules of the choice have unit tests.
//! Here the link or the compute is so slow that no load on the machine can change the outcome.

use std::thread::sleep;
use std::time::Duration;

use burn::prelude::*;
use burn_compress::{CompressedOptimizer, Compression, Worker, run_threads};

use crate::support::{MatrixBag, assert_close, is_exact, sgd, small_config};
use crate::transports::{Tap, run_with_two_taps, untouched};

on_every_backend!(a_slow_link_gets_signs_and_the_switch_loses_nothing);

const SHAPES: [[usize; 2]; 2] = [[32, 64], [1, 40]];
const SLOW_BYTES_PER_SECOND: f64 = 1e5;

/// With a delay of 5 ms. Even 4 bits of the model take over 30 ms.
fn slow_link() -> impl Tap {
    |rank, _, outgoing: &mut [Vec<u8>]| {
        let bytes = outgoing.iter().map(Vec::len).sum::<usize>() - outgoing[rank].len();
        sleep(Duration::from_secs_f64(
            5e-3 + bytes as f64 / SLOW_BYTES_PER_SECOND,
        ));
        Ok(())
    }
}

/// Returns the codec after each of the steps.
fn train(
    optim: &mut CompressedOptimizer,
    model: &mut MatrixBag,
    worker: &Worker,
    (steps, compute): (usize, Duration),
) -> Vec<String> {
    let step = |step| {
        sleep(compute);
        let gradients = model.random_gradients(worker.rank(), step);
        *model = optim.step(1.0, model.clone(), gradients).unwrap();
        optim.compression().to_string()
    };
    (0..steps).map(step).collect()
}

fn a_slow_link_gets_signs_and_the_switch_loses_nothing(device: &Device) {
    let run = |codec, worker: &Worker| {
        let (mut optim, mut model) = (
            sgd(&small_config(codec), worker),
            MatrixBag::new(&SHAPES, device),
        );
        let codecs = train(&mut optim, &mut model, worker, (7, Duration::ZERO));
        optim.set_compression(Compression::none());
        train(&mut optim, &mut model, worker, (1, Duration::ZERO));
        assert_eq!(optim.compression(), Compression::none());
        (codecs, model.weights().concat())
    };
    let results = run_with_two_taps(2, untouched, slow_link(), |worker| run("auto", &worker));
    assert_eq!(results[0], results[1]);
    assert_eq!(results[0].0[..5], ["scaled4"; 5]);
    // A software GPU can take so long for a step that the link is not slow.
    assert!(!is_exact(device) || results[0].0[5..] == ["signs"; 2]);
    let dense = run_threads(2, |worker| Ok(run("none", &worker))).unwrap();
    assert_close(&results[0].1, &dense[0].1, 1e-4);
}

#[cfg(feature = "flex")]
mod on_a_cpu {
    use burn::module::ParamGroup;
    use burn::nn::LinearConfig;
    use burn::optim::{GradientsParams, SgdConfig};
    use burn_compress::{AllReduce, CompressedOptimizerConfig, Method};
    use tempfile::TempDir;

    use super::*;
    use crate::support::assert_mentions;

    #[test]
    fn long_steps_go_dense() {
        let codecs = run_threads(2, |worker| {
            // A delayed exchange may take the whole step.
            let mut optim = sgd(&small_config("auto").with_delay(true), &worker);
            let mut model = MatrixBag::new(&[[10, 20]], &Device::flex());
            let codecs = train(
                &mut optim,
                &mut model,
                &worker,
                (6, Duration::from_millis(500)),
            );
            optim.flush(1.0, model)?;
            Ok(codecs[4..].to_vec())
        });
        assert_eq!(codecs.unwrap(), [["scaled4", "none"]; 2]);
    }

    #[test]
    fn the_pick_is_saved_and_a_resumed_run_follows_its_new_link() {
        let (folder, config) = (TempDir::new().unwrap(), small_config("auto"));
        run_threads(2, |worker| {
            let mut optim = sgd(&config, &worker);
            optim.set_compression("auto:scaled3".parse()?);
            Ok(optim.save_checkpoint(&folder, &MatrixBag::new(&SHAPES, &Device::flex()), &())?)
        })
        .unwrap();
        let results = run_with_two_taps(2, untouched, slow_link(), |worker| {
            let (mut optim, model) = (
                sgd(&config, &worker),
                MatrixBag::new(&SHAPES, &Device::flex()),
            );
            let (mut model, _) = optim.load_checkpoint::<_, ()>(&folder, model).unwrap();
            let codecs = train(&mut optim, &mut model, &worker, (33, Duration::ZERO));
            optim.save_checkpoint(&folder, &model, &()).unwrap();

            let mut optim = sgd(&config, &worker);
            optim.load_checkpoint::<_, ()>(&folder, model).unwrap();
            assert_eq!(optim.compression(), Compression::signs());
            codecs
        });
        assert_eq!(
            results,
            vec![[&["scaled3"; 32][..], &["signs"]].concat(); 2]
        );
    }

    #[test]
    fn the_forecast_has_the_bytes_that_a_step_sends_and_changes_nothing() {
        const RANKS: usize = 3;
        let results = run_threads(RANKS, |worker| {
            let device = Device::flex();
            let mut optim = sgd(&CompressedOptimizerConfig::default(), &worker);
            let model =
                optim.broadcast(LinearConfig::new(300, 200).init(&device.clone().autodiff()))?;
            let before = optim.stats();
            let forecast = optim.forecast(&model)?;
            assert_eq!((optim.stats(), optim.residual_norm()?), (before, 0.0));

            let mut step = |compression| {
                let mut gradients = GradientsParams::new();
                gradients.register(model.weight.id, Tensor::<2>::ones([300, 200], &device));
                gradients.register(
                    model.bias.as_ref().unwrap().id,
                    Tensor::<1>::ones([200], &device),
                );
                optim.set_compression(compression);
                let before = optim.stats().bytes_sent;
                optim.reduce(&model, gradients).unwrap();
                worker
                    .mean([(optim.stats().bytes_sent - before) as f64], 1)
                    .unwrap()[0]
            };
            step(Compression::none());
            for codec in &forecast.codecs {
                let agreement = step(codec.compression) - codec.bytes as f64;
                assert!((0.0..40.0 * RANKS as f64).contains(&agreement), "{codec:?}");
                assert!(codec.codec_time > Duration::ZERO && codec.link_time >= 3 * forecast.delay);
            }
            Ok(forecast)
        });
        let results = results.unwrap();
        assert!(results.iter().all(|other| *other == results[0]));
        assert_mentions(
            &results[0],
            &["Mbit/s", "\nsigns ", "\nlowrank:4 ", "\nsparse:"],
        );
    }

    #[test]
    fn the_probe_finds_no_faster_link_than_there_is_and_a_lone_worker_sends_nothing() {
        let forecast = |worker: Worker| {
            let model = MatrixBag::new(&SHAPES, &Device::flex());
            sgd(&small_config("auto"), &worker)
                .forecast(&model)
                .unwrap()
        };
        let slow = run_with_two_taps(2, untouched, slow_link(), forecast).remove(0);
        assert!(slow.delay >= Duration::from_millis(5), "{slow}");
        assert!(
            slow.bytes_per_second < 2.0 * SLOW_BYTES_PER_SECOND,
            "{slow}"
        );
        let alone = run_threads(1, |worker| Ok(forecast(worker)))
            .unwrap()
            .remove(0);
        assert!(alone.codecs.iter().all(|codec| codec.bytes == 0));
    }

    #[test]
    fn it_is_refused_where_it_cannot_choose() {
        assert_mentions(
            "auto:1bit".parse::<Compression>().unwrap_err(),
            &["1bit", "signs"],
        );
        run_threads(2, |worker| {
            let refusal = |config: CompressedOptimizerConfig| {
                config.init(SgdConfig::new().init(), &worker).unwrap_err()
            };
            let outer = |codec| small_config(codec).with_method(Method::Outer);
            assert_mentions(
                refusal(outer("auto")),
                &["auto is for the method gradients"],
            );
            let grouped =
                small_config("scaled4").with_group(ParamGroup::all(), Compression::auto());
            assert_mentions(refusal(grouped), &["groups", "auto"]);
            let plain = AllReduce::sum(Compression::auto(), &worker).unwrap_err();
            assert_mentions(plain, &["auto is for an optimizer"]);

            let (mut optim, model) = (
                sgd(&outer("scaled4"), &worker),
                MatrixBag::new(&[[1, 8]], &Device::flex()),
            );
            optim.set_compression(Compression::auto());
            let failed = optim.step(0.1, model, GradientsParams::new()).unwrap_err();
            assert_mentions(failed, &["auto is for the method gradients"]);
            Ok(())
        })
        .unwrap();
    }
}
