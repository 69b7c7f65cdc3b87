//! Scores the model on the test digits, and reports that.

use burn_compress::{Result, TrainingRun};

use crate::common::{Job, Outcome, Position, Progress, Score};
use crate::data::Mnist;
use crate::model::Classifier;

pub fn after_epoch(
    job: &Job<Mnist>,
    run: &mut TrainingRun<impl Classifier, Position>,
    progress: &mut Progress,
    (epoch, epochs): (usize, usize),
) -> Result<()> {
    let (optim, model) = run.optim_and_model();
    let [loss, accuracy] = evaluate(job, model)?;
    let text = format!("epoch {epoch}/{epochs}: {accuracy:.2}%");
    progress.evaluated(job.worker, optim, loss, text)
}

pub fn at_end(
    job: &Job<Mnist>,
    run: &mut TrainingRun<impl Classifier, Position>,
    progress: &Progress,
) -> Result<Outcome> {
    let (optim, model) = run.optim_and_model();
    let [loss, value] = evaluate(job, model)?;
    let score = Score {
        key: "test_accuracy",
        value,
        loss,
        text: format!("{value:.2}%"),
    };
    Outcome::new(job.worker, model, optim, progress, score)
}

/// The loss, and the percentage of digits that the model gets right. Each worker scores its share.
fn evaluate(job: &Job<Mnist>, model: &impl Classifier) -> Result<[f64; 2]> {
    let (worker, digits) = (job.worker, &job.data.test);
    let (model, device) = (model.valid(), job.device.clone().without_autodiff());
    let (mut sums, mut seen) = ([0.0; 2], 0);
    for indices in worker
        .batches(digits.len(), 500)?
        .filter(|indices| !indices.is_empty())
    {
        let (loss, correct) = model.score(digits.batch(&indices, &device));
        sums = [sums[0] + loss, sums[1] + 100.0 * correct];
        seen += indices.len();
    }
    worker.mean(sums.map(|sum| sum / seen as f64), seen)
}
