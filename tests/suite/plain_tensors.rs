//! The all-reduce without a model.

use std::sync::Barrier;

use burn::prelude::*;
use burn::tensor::DType;
use burn_compress::{AllReduce, Compression, Error, run_threads};

use crate::reference::SerialAllReduce;
use crate::support::{
    Bag, CODECS, assert_close, assert_mentions, is_exact, random, sgd, small_config, tensor, values,
};

on_every_backend!(
    several_under_way_match_the_serial_reference,
    start_does_not_wait_for_the_others,
    sums_keep_their_shapes_and_types,
    bad_tensors_are_named_and_spoil_nothing,
    residuals_move_to_a_new_one,
    results_written_in_place_reach_the_callers_thread,
);

fn input(rank: usize, step: usize) -> Vec<f32> {
    random(6 * 30, (10 * step + rank) as u64)
}

fn several_under_way_match_the_serial_reference(device: &Device) {
    // A GPU's rounding can tip a value into the next cell, which the optimizer's tests allow for.
    for codec in CODECS
        .into_iter()
        .filter(|&codec| is_exact(device) || codec == "none")
    {
        let mut serial = SerialAllReduce::new(codec, 32, 6 * 30, 3);
        let inputs = |step| {
            (0..3)
                .map(|rank| (Some(input(rank, step)), 1))
                .collect::<Vec<_>>()
        };
        let expected: Vec<_> = (0..4)
            .map(|step| serial.step(&inputs(step)).unwrap())
            .collect();
        run_threads(3, |worker| {
            // Momentum and the delay are the optimizer's, and must not apply.
            let mut all_reduce = AllReduce::mean(
                small_config(codec)
                    .with_bucket_size(32)
                    .with_local_momentum(0.9)
                    .with_delay(true),
                &worker,
            )?;
            let start =
                |step| all_reduce.start(vec![tensor(&input(worker.rank(), step), [6, 30], device)]);
            let mut pending: Vec<_> = (0..4).map(start).enumerate().collect();
            // One is dropped, and the others are awaited out of order.
            drop(pending.remove(1));
            for (step, pending) in pending.into_iter().rev() {
                assert_close(&values(pending.wait()?.remove(0)), &expected[step], 1e-5);
            }
            assert_eq!(all_reduce.stats().steps, 4);
            Ok(())
        })
        .unwrap();
    }
}

fn start_does_not_wait_for_the_others(device: &Device) {
    let (gate, ones) = (Barrier::new(2), || vec![Tensor::<1>::ones([3], device)]);
    let sums = run_threads(2, |worker| {
        let mut all_reduce = AllReduce::sum(Compression::none(), &worker)?;
        if worker.rank() == 0 {
            // It finishes without looking, and must still do its part.
            drop(all_reduce.start(ones()));
            gate.wait();
            return Ok(Vec::new());
        }
        gate.wait();
        Ok(values::<f32, 1>(all_reduce.start(ones()).wait()?.remove(0)))
    });
    assert_eq!(sums.unwrap()[1], [2.0; 3]);
}

fn sums_keep_their_shapes_and_types(device: &Device) {
    let dtypes = [DType::F32, DType::F64, DType::F16, DType::BF16];
    let dtypes: Vec<_> = dtypes
        .into_iter()
        .filter(|&dtype| device.supports_dtype(dtype))
        .collect();
    for ranks in [1, 3] {
        run_threads(ranks, |worker| {
            let own = tensor(
                &[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0],
                [3, 2],
                &device.clone().autodiff(),
            );
            let mut tensors: Vec<_> = dtypes
                .iter()
                .map(|&dtype| own.clone().cast(dtype).transpose())
                .collect();
            tensors.push(Tensor::zeros([0, 4], device));
            let mut sums = AllReduce::sum(Compression::one_bit(), &worker)?
                .start(tensors)
                .wait()?;
            assert_eq!(sums.pop().unwrap().dims(), [0, 4]);
            for (sum, &dtype) in sums.into_iter().zip(&dtypes) {
                assert_eq!((sum.dims(), sum.dtype()), ([2, 3], dtype));
                assert_eq!(
                    values::<f32, 2>(sum),
                    [1.0, 3.0, 5.0, 2.0, 4.0, 6.0].map(|x| x * ranks as f32)
                );
            }
            assert_eq!(values::<f32, 2>(own)[1], 2.0, "the input is untouched");
            Ok(())
        })
        .unwrap();
    }
}

fn bad_tensors_are_named_and_spoil_nothing(device: &Device) {
    run_threads(3, |worker| {
        let is_odd = worker.rank() == 1;
        let new = if is_odd {
            AllReduce::mean
        } else {
            AllReduce::sum
        };
        assert_mentions(
            new(Compression::none(), &worker).unwrap_err(),
            &["a mean in place of a sum"],
        );

        let mut all_reduce = AllReduce::sum(Compression::none(), &worker)?;
        let full = |len, value: f32| Tensor::<1>::full([len], value, device);
        let mut run = |odd: Vec<Tensor<1>>| {
            let usual = vec![full(2, 1.0), full(3, 1.0)];
            all_reduce.start(if is_odd { odd } else { usual }).wait()
        };
        assert_mentions(run(vec![]).unwrap_err(), &["tensor list", "empty"]);
        assert_mentions(
            run(vec![full(2, 1.0), full(4, 1.0)]).unwrap_err(),
            &["rank 1 differs", "[4]"],
        );
        // The second is finite, but three of its kind would not be.
        for value in [f32::NAN, 2e38] {
            let error = run(vec![full(2, 1.0), full(3, value)]).unwrap_err();
            assert!(
                matches!(&error, Error::NonFinite { ranks, index: 1, .. } if *ranks == [1]),
                "{error}"
            );
        }
        assert_eq!(
            values::<f32, 1>(run(vec![full(2, 1.0), full(3, 5.0)])?.remove(1)),
            [7.0; 3]
        );

        assert_mentions(
            all_reduce.start(vec![full(9, 1.0)]).wait().unwrap_err(),
            &["reset_residuals"],
        );
        all_reduce.reset_residuals();
        assert_eq!(all_reduce.start(vec![full(9, 1.0)]).wait()?[0].dims(), [9]);
        Ok(())
    })
    .unwrap();
}

fn residuals_move_to_a_new_one(device: &Device) {
    run_threads(2, |worker| {
        let tensors = |step| vec![tensor(&input(worker.rank(), step), [180], device)];
        let new = |bucket| AllReduce::mean(small_config("4bit").with_bucket_size(bucket), &worker);
        let (mut first, mut second) = (new(32)?, new(64)?);
        drop(first.start(tensors(0)));
        second.load_residuals(&tensors(0), &first.residuals()?)?;
        let [first, second] = [first, second].map(|mut each| each.start(tensors(1)));
        assert_eq!(
            values::<f32, 1>(first.wait()?.remove(0)),
            values::<f32, 1>(second.wait()?.remove(0))
        );
        Ok(())
    })
    .unwrap();
}

/// A buffer that one thread has made and another has changed is not ordered by a GPU's runtime.
fn results_written_in_place_reach_the_callers_thread(device: &Device) {
    run_threads(2, |worker| {
        let mut all_reduce = AllReduce::sum(small_config("bf16"), &worker)?;
        let (mut optim, model) = (
            sgd(&small_config("bf16").with_delay(true), &worker),
            Bag::new(&[64], device),
        );
        for round in 0..20 {
            let own = vec![(round + 2 * worker.rank()) as f32; 64];
            let pending = all_reduce.start(vec![tensor(&own, [64], device) + 1.0]);
            assert_eq!(
                values::<f32, 1>(pending.wait()?.remove(0)),
                [2.0 * round as f32 + 4.0; 64]
            );

            optim.reduce(&model, model.gradients(&[Some(own)]))?;
            let mean = optim.reduce_flush(&model)?.unwrap();
            assert_eq!(
                model.read::<f32>(&mean),
                [Some(vec![round as f32 + 1.0; 64])]
            );
        }
        Ok(())
    })
    .unwrap();
}
