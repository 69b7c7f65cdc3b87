//! A rank that comes to a Learner's running job.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use burn_compress::{Worker, run_iroh};

use super::counter::data;
use super::run::{Run, all_trained, each};
use super::seeds;
use crate::internet::Ticket;
use crate::process::wait_for;
use crate::support::assert_alike;

#[test]
fn it_is_let_in_within_an_epoch_and_each_item_is_still_used_once() {
    const ITEMS: usize = 600;
    let (ticket, has_begun) = (Ticket::new(), Arc::new(AtomicBool::new(false)));
    let work = |worker: Worker| {
        let run = Run {
            epochs: 2,
            adapt: |learner| learner.with_recovery(true),
            ..Run::new(2, ITEMS)
        };
        let (has_begun, own) = (Arc::clone(&has_begun), worker.clone());
        let on_batch = move || {
            has_begun.store(true, Relaxed);
            // The job must last until the other rank has started.
            std::thread::sleep(Duration::from_millis(if own.size() == 2 { 300 } else { 0 }));
        };
        Ok(run.one_rank(&worker, data(2).build(seeds(ITEMS as u64)).into(), on_batch)?)
    };
    let models = std::thread::scope(|scope| {
        let first = scope.spawn(|| run_iroh(&ticket.lead(2).with_local_ranks(2), work));
        wait_for(|| has_begun.load(Relaxed).then_some(()));
        [
            run_iroh(&ticket.join(), work).unwrap(),
            first.join().unwrap().unwrap(),
        ]
        .concat()
    });
    assert!(models[0].trained().len() > ITEMS / 3);
    assert_eq!(all_trained(&models), each(ITEMS, 2));
    assert_alike(&Vec::from_iter(models.iter().map(|model| model.weights())));
}
