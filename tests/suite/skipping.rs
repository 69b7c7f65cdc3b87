//! One NaN that reached a residual would stay there for good, so a bad step must leave no trace.

use burn::optim::{AdamConfig, GradientsParams};
use burn::tensor::Device;
use burn_compress::{Error, Skip, run_threads};

use crate::support::{Bag, Real, assert_mentions, for_each_float, sgd, small_config};

on_every_backend!(
    a_bad_step_leaves_no_trace,
    a_bad_value_is_found_anywhere,
    a_run_of_bad_steps_is_an_error,
    a_step_without_samples_changes_nothing,
    the_largest_accepted_values_stay_finite,
);

fn spoiled(model: &Bag, tensor: usize, bad: f32) -> GradientsParams {
    let mut gradients = model.random_values::<f32>(9, 9);
    gradients[tensor].as_mut().unwrap()[2] = bad;
    model.gradients(&gradients)
}

fn a_bad_step_leaves_no_trace(device: &Device) {
    let run = |bad_steps: &[(usize, f32)]| {
        run_threads(3, |worker| {
            let mut optim = small_config("1bit").init(AdamConfig::new().init(), &worker)?;
            let mut model = Bag::new(&[5, 100], device);
            for step in 0..2 {
                for &(tensor, bad) in bad_steps {
                    let gradients =
                        spoiled(&model, tensor, if worker.rank() == 1 { bad } else { 1.0 });
                    model = optim.step(0.1, model, gradients)?;
                    assert_mentions(
                        optim.last_skip().unwrap(),
                        &["[1]", &format!("`tensors.{tensor}`")],
                    );
                }
                let gradients = model.random_gradients(worker.rank(), step);
                model = optim.step(0.1, model, gradients)?;
                assert_eq!(optim.last_skip(), None);
            }
            assert_eq!(
                (optim.stats().steps, optim.stats().skipped_steps),
                (2, 2 * bad_steps.len() as u64)
            );
            Ok((model.weights(), optim.residuals()?))
        })
    };
    // The last is finite, but a block's sum of such values is not.
    let bad_steps = [
        (0, f32::NAN),
        (1, f32::INFINITY),
        (0, f32::NEG_INFINITY),
        (1, -3e38),
    ];
    assert_eq!(run(&bad_steps).unwrap(), run(&[]).unwrap());
}

fn a_bad_value_is_found_anywhere(device: &Device) {
    fn run<T: Real>(device: &Device) {
        const LEN: usize = 70_003;
        run_threads(1, |worker| {
            let (mut optim, model) = (
                sgd(&small_config("1bit"), &worker),
                Bag::of_type(&[3, LEN], T::dtype(), device),
            );
            for place in [None, Some(0), Some(255), Some(LEN / 2), Some(LEN - 1)] {
                let mut gradient = vec![-T::max_value(); LEN];
                place.inspect(|&place| gradient[place] = T::nan());
                let mean = optim.reduce(
                    &model,
                    model.gradients(&[Some(vec![T::one(); 3]), Some(gradient)]),
                )?;
                assert_eq!(mean.is_none(), place.is_some(), "{place:?}");
            }
            Ok(())
        })
        .unwrap();
    }
    for_each_float!(run(device));
}

fn a_run_of_bad_steps_is_an_error(device: &Device) {
    run_threads(2, |worker| {
        let mut optim = sgd(&small_config("1bit").with_max_skipped_steps(2), &worker);
        let model = Bag::new(&[50], device);
        let gradients = |bad| spoiled(&model, 0, if worker.rank() == 0 { bad } else { 1.0 });
        // A good step in between starts the count again.
        for bad in [f32::NAN, f32::NAN, 1.0, f32::NAN, f32::NAN] {
            assert_eq!(
                optim.reduce(&model, gradients(bad))?.is_none(),
                bad.is_nan()
            );
        }
        let failed = optim
            .step(0.1, model.clone(), gradients(f32::NAN))
            .unwrap_err();
        assert!(matches!(failed.error(), Error::Diverged { steps: 3, .. }));
        assert_mentions(&failed, &["[0]", "tensors.0"]);
        assert_eq!(failed.into_model().weights(), model.weights());
        Ok(())
    })
    .unwrap();
}

fn a_step_without_samples_changes_nothing(device: &Device) {
    run_threads(2, |worker| {
        let (mut optim, model) = (sgd(&small_config("1bit"), &worker), Bag::new(&[50], device));
        let stepped = optim.step_weighted(0.1, model.clone(), spoiled(&model, 0, f32::NAN), 0)?;
        assert_eq!(
            (stepped.weights(), optim.last_skip()),
            (model.weights(), Some(&Skip::NoSamples))
        );

        // The NaN that a mean over no samples gives does not hold up the rank that has some.
        let gradients = spoiled(&model, 0, [f32::NAN, 1.0][worker.rank()]);
        assert!(
            optim
                .reduce_weighted(&model, gradients, worker.rank())?
                .is_some()
        );
        Ok(())
    })
    .unwrap();
}

fn the_largest_accepted_values_stay_finite(device: &Device) {
    for (codec, largest) in [
        ("1bit", 5e30f32),
        ("2bit", 5e30),
        ("topk", 5e30),
        ("bf16", 1.7e38),
        ("none", 3.4e38),
    ] {
        run_threads(2, |worker| {
            let mut optim = sgd(&small_config(codec).with_block_size(1 << 16), &worker);
            let model = Bag::new(&[1 << 16], device);
            let gradient = (0..1 << 16)
                .map(|index| if index == 0 { -largest } else { largest })
                .collect();
            let mean = optim
                .reduce(&model, model.gradients(&[Some(gradient)]))?
                .unwrap();
            assert!(
                model.read::<f32>(&mean)[0]
                    .iter()
                    .flatten()
                    .all(|value| value.is_finite()),
                "{codec}"
            );
            Ok(())
        })
        .unwrap();
    }
}
