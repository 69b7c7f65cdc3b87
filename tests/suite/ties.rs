//! A `Param` in two places trains as one that is used twice.

use burn::module::Param;
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn_compress::{retie, run_threads};

use crate::job::bits;
use crate::support::{
    Bag, adam, assert_close, assert_mentions, every_method, random, small_config, tensor,
};

on_every_backend!(clones_that_have_come_apart_are_refused_until_they_are_tied_again);

fn tied(device: &Device) -> Bag {
    let tensors = vec![Bag::new(&[40], device).tensors.remove(0); 2];
    Bag { tensors }
}

/// Its two uses have different gradients.
fn loss(model: &Bag, seed: usize) -> Tensor<1> {
    let [first, last] = [model.tensors.first(), model.tensors.last()].map(|one| one.unwrap().val());
    let input = tensor(&random::<f32>(40, seed as u64), [40], &first.device());
    (first * input - 1.0).square().mean() + last.square().mean()
}

fn gradients(model: &Bag, seed: usize) -> GradientsParams {
    GradientsParams::from_grads(loss(model, seed).backward(), model)
}

#[test]
#[cfg(feature = "flex")]
fn clones_train_as_one_and_resume_under_every_method() {
    let (base, device) = (small_config("1bit"), &Device::flex());
    // A clone would count towards the outer method's fragments, if there were several.
    let [others @ .., outer] = every_method(&base);
    for config in others
        .into_iter()
        .chain([outer.with_local_steps(1), base.with_delay(true)])
    {
        let folder = tempfile::tempdir().unwrap();
        run_threads(2, |worker| {
            let train = |model: Bag, resumes: bool| -> burn_compress::Result<_> {
                let mut optim = adam(&config, &worker);
                // A fork makes a leaf of each clone.
                let mut model = optim.broadcast(model.fork(device))?;
                for step in 0..7 {
                    if resumes && step == 4 {
                        optim.save_checkpoint(&folder, &model, &())?;
                        optim = adam(&config, &worker);
                        (model, _) = optim.load_checkpoint::<_, ()>(&folder, tied(device))?;
                    }
                    let gradients = gradients(&model, 2 * step + worker.rank());
                    model = optim.step(0.1, model, gradients)?;
                }
                Ok(optim.flush(0.1, model)?.weights())
            };
            let single = train(Bag::new(&[40], device), false)?.remove(0);
            assert_ne!(single, [1.0; 40]);
            for resumes in [false, true] {
                assert_eq!(
                    train(tied(device), resumes)?,
                    [single.clone(), single.clone()],
                    "{config:?}"
                );
            }
            Ok(())
        })
        .unwrap();
    }
}

#[test]
#[cfg(feature = "flex")]
fn tied_gradients_overlap() {
    run_threads(2, |worker| {
        let (mut optim, mut model) = (adam(&small_config("1bit"), &worker), tied(&Device::flex()));
        for step in 0..5 {
            let gradients = optim.backward(loss(&model, 2 * step + worker.rank()), &model)?;
            model = optim.step(0.1, model, gradients)?;
        }
        assert_eq!(optim.stats().overlapped_steps, 4);
        Ok(())
    })
    .unwrap();
}

fn clones_that_have_come_apart_are_refused_until_they_are_tied_again(device: &Device) {
    run_threads(2, |worker| {
        let mut optim = adam(&small_config("none"), &worker);
        let model = tied(device);
        let means = optim
            .reduce(&model, gradients(&model, worker.rank()))?
            .unwrap();
        let model = optim.inner_mut().step(0.1, model, means);

        let own = gradients(&model, 0);
        let (error, model) = optim.step(0.1, model, own).unwrap_err().into_parts();
        assert_mentions(error, &["`tensors.1` has the id of `tensors.0`", "`retie`"]);
        let model = retie(model);
        let own = gradients(&model, 0);
        let weights = optim.step(0.1, model, own)?.weights();
        assert_close(&weights[1], &[0.8; 40], 0.05);
        assert_eq!(weights[0], weights[1]);
        Ok(())
    })
    .unwrap();
}

#[test]
#[cfg(feature = "flex")]
fn a_frozen_copy_and_a_changed_clone_are_not_taken_for_ties() {
    run_threads(2, |worker| {
        let start = |change: fn(Param<Tensor<1>>) -> Param<Tensor<1>>| {
            let mut model = tied(&Device::flex());
            model.tensors[1] = change(model.tensors[1].clone());
            let mut optim = adam(&small_config("none"), &worker);
            let model = optim.broadcast(model).unwrap();
            let (before, own) = (bits(&model), gradients(&model, 0));
            (before, optim.step(0.1, model, own))
        };
        let (before, stepped) = start(|param| param.set_require_grad(false));
        let after = bits(&stepped?);
        assert!(before[..40] != after[..40] && before[40..] == after[40..]);

        let (before, stepped) = start(|param| param.map(|old| (old * 2.0).detach().require_grad()));
        assert_ne!(before[..40], before[40..]);
        assert_mentions(stepped.unwrap_err(), &["`Param::from_tensor`"]);
        Ok(())
    })
    .unwrap();
}
