//! Saved residuals must bring back the very same run, or be refused whole.

use burn::tensor::Device;
use burn_compress::{Residuals, run_threads};

use crate::support::{Bag, assert_close, assert_mentions, fixture, sgd, small_config};

on_every_backend!(
    a_restored_run_equals_an_unbroken_one,
    the_version_1_fixture_opens,
    residuals_that_do_not_fit_are_refused,
    a_reset_starts_afresh_with_any_model,
);

const LENS: [usize; 3] = [4, 100, 45];

fn a_restored_run_equals_an_unbroken_one(device: &Device) {
    for codec in ["1bit", "bf16", "topk:0.1"] {
        let run = |restarts: bool| {
            run_threads(3, |worker| {
                let (mut optim, mut means) = (sgd(&small_config(codec), &worker), Vec::new());
                for step in 0..3 {
                    // A new model has new parameter ids, as in a new process.
                    let model = Bag::new(&LENS, device);
                    if restarts {
                        let stored = postcard::to_allocvec(&optim.residuals()?).unwrap();
                        optim = sgd(&small_config(codec).with_bucket_size(1), &worker);
                        optim.load_residuals(&model, &postcard::from_bytes(&stored).unwrap())?;
                    }
                    let mean = optim.reduce(&model, model.random_gradients(worker.rank(), step))?;
                    means.push(model.read::<f32>(&mean.unwrap()));
                }
                Ok((means, optim.residuals()?))
            })
        };
        assert_eq!(run(true).unwrap(), run(false).unwrap());
    }
}

fn stored() -> String {
    std::fs::read_to_string(fixture("residuals_v1.json")).unwrap()
}

#[test]
fn the_version_1_fixture_opens_from_postcard() {
    let bytes = std::fs::read(fixture("residuals_v1.postcard")).unwrap();
    let expected: Residuals = serde_json::from_str(&stored()).unwrap();
    assert_eq!(postcard::from_bytes::<Residuals>(&bytes).unwrap(), expected);
}

fn the_version_1_fixture_opens(device: &Device) {
    // The dense codec keeps no residual, and must still deliver one that it is given.
    for codec in ["1bit", "none"] {
        run_threads(2, |worker| {
            let mut optim = sgd(
                &small_config(codec).with_block_size(2).with_dense_below(0),
                &worker,
            );
            let model = Bag::new(&[4], device);
            if worker.rank() == 1 {
                optim.load_residuals(&model, &serde_json::from_str(&stored())?)?;
                assert_eq!(serde_json::to_string(&optim.residuals()?)?, stored().trim());
                assert_close(&[optim.residual_norm()?], &[10.5f64.sqrt()], 1e-6);
            }
            let mean = optim
                .reduce(&model, model.gradients(&[Some(vec![0.0f32; 4])]))?
                .unwrap();
            assert_close(
                model.read::<f32>(&mean)[0].as_ref().unwrap(),
                &[1.0, 1.0, -1.5, -1.5],
                1e-6,
            );
            Ok(())
        })
        .unwrap();
    }
}

fn residuals_that_do_not_fit_are_refused(device: &Device) {
    let newer =
        serde_json::from_str::<Residuals>(&stored().replace("\"version\":1", "\"version\":7"));
    assert_mentions(newer.unwrap_err(), &["version 7"]);
    run_threads(2, |worker| {
        let mut optim = sgd(
            &small_config("1bit").with_block_size(2).with_dense_below(0),
            &worker,
        );
        let model = Bag::new(&[4], device);
        optim.reduce(&model, model.random_gradients(worker.rank(), 0))?;
        let before = optim.residuals()?;
        for (from, to, cause) in [
            ("\"ranks\":2", "\"ranks\":3", "rank 1 of 3"),
            ("tensors.0", "tensors.1", "not in this model"),
            ("f32", "f64", "float type"),
            ("\"sender\":[0,", "\"sender\":[", "another size"),
            ("\"owner_start\":2", "\"owner_start\":3", "another size"),
            (
                "\"sender\":[0,0,128,63",
                "\"sender\":[0,0,128,127",
                "not finite",
            ),
        ] {
            let error = optim
                .load_residuals(&model, &serde_json::from_str(&stored().replace(from, to))?)
                .unwrap_err();
            assert_mentions(
                error,
                &[if worker.rank() == 1 {
                    cause
                } else {
                    "not 0 of 2"
                }],
            );
        }
        assert_eq!(optim.residuals()?, before);
        Ok(())
    })
    .unwrap();
}

fn a_reset_starts_afresh_with_any_model(device: &Device) {
    run_threads(2, |worker| {
        let mut optim = sgd(&small_config("1bit"), &worker);
        let (first, second) = (Bag::new(&LENS, device), Bag::new(&[70], device));
        let gradients = |model: &Bag| model.random_gradients(worker.rank(), 0);
        let fresh = first.read::<f32>(&optim.reduce(&first, gradients(&first))?.unwrap());
        assert_mentions(
            optim.reduce(&second, gradients(&second)).unwrap_err(),
            &["[70]", "reset_residuals"],
        );

        optim.reset_residuals();
        assert_eq!(optim.residual_norm()?, 0.0);
        assert!(optim.reduce(&second, gradients(&second))?.is_some());
        optim.reset_residuals();
        assert_eq!(
            first.read::<f32>(&optim.reduce(&first, gradients(&first))?.unwrap()),
            fresh
        );
        Ok(())
    })
    .unwrap();
}
