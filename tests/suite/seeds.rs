//! Ranks in separate processes draw different dropout masks, which repeat and resume.

#![cfg(all(unix, feature = "mpi", feature = "flex"))]

use std::collections::HashSet;
use std::time::Duration;

use burn::nn::{DropoutConfig, LinearConfig};
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn_compress::{BoxError, CompressedOptimizerConfig, Worker, run_mpi};

use crate::mpirun::mpirun;
use crate::process::{Role, cast};
use crate::support::{fixture, sgd, small_config, values};

/// The mask of each step up to the fourth. With a folder it resumes from there, or saves after the second.
fn masks(
    worker: &Worker,
    (config, seed): (&CompressedOptimizerConfig, u64),
    folder: Option<&std::path::Path>,
) -> Result<Vec<Vec<bool>>, BoxError> {
    let device = Device::flex().autodiff();
    device.seed(seed);
    let mut optim = sgd(config, worker);
    let (mut model, mut done) = (
        optim.broadcast(LinearConfig::new(64, 1).init(&device))?,
        None,
    );
    if let Some(folder) = folder {
        (model, done) = optim.load_checkpoint(folder, model)?;
    }
    let mut masks = Vec::new();
    for step in done.unwrap_or(0)..4 {
        let input = DropoutConfig::new(0.5)
            .init()
            .forward(Tensor::<2>::ones([1, 64], &device));
        masks.push(
            values(input.clone())
                .iter()
                .map(|&value: &f32| value > 0.0)
                .collect(),
        );
        let gradients = GradientsParams::from_grads(model.forward(input).sum().backward(), &model);
        model = optim.step(0.1, model, gradients)?;
        if let Some(folder) = folder.filter(|_| step == 1) {
            optim.save_checkpoint(folder, &model, &2)?;
        }
    }
    Ok(masks)
}

fn play(worker: Worker, role: &Role) -> Result<(), BoxError> {
    let (config, folder) = (small_config("none"), role.folder.join("checkpoint"));
    let unbroken = masks(&worker, (&config, 1), None)?;
    assert_eq!(masks(&worker, (&config, 1), Some(&folder))?, unbroken);
    // The checkpoint counts, and not the seed. The fixture is that checkpoint.
    for folder in [folder, fixture("seeds_v1")] {
        assert_eq!(masks(&worker, (&config, 9), Some(&folder))?, unbroken[2..]);
    }
    let of_another_seed = masks(&worker, (&config, 2), None)?;
    let left_alone = masks(&worker, (&config.with_rank_seeds(false), 1), None)?;
    let all = ([unbroken, of_another_seed].concat(), left_alone);
    role.report(&worker.rank().to_string(), serde_json::to_string(&all)?);
    Ok(())
}

#[test]
fn four_ranks_have_four_masks_which_repeat_and_resume() {
    let cast =
        cast!(|role| run_mpi(Duration::from_secs(200), |worker| play(worker, role)).unwrap());
    cast.succeed(&mpirun("4"), "train");
    let read = |rank: usize| {
        serde_json::from_str::<[Vec<Vec<bool>>; 2]>(&cast.take(&rank.to_string()).unwrap())
    };
    let (seeded, left_alone): (Vec<_>, Vec<_>) =
        (0..4).map(|rank| read(rank).unwrap().into()).unzip();
    assert_eq!(
        HashSet::<Vec<bool>>::from_iter(seeded.concat()).len(),
        4 * 2 * 4
    );
    assert_eq!(left_alone[1], left_alone[3]);
}
