//! What another rank sends. An input is a mode, a position, and the message that takes that
//! position in a recorded run.

use std::collections::VecDeque;
use std::sync::{Arc, LazyLock, Mutex};
use std::thread;
use std::time::Duration;

use burn_compress::{BoxError, CommError, Communicator, ThreadCommunicator, Worker};

use super::Target;
use super::model::{MODES, model, optimizer, two_steps};

pub const TARGET: Target = Target {
    name: "messages",
    seeds,
    check,
};

/// For each mode, what rank 1 received.
static RECORDED: LazyLock<Vec<Vec<Vec<u8>>>> = LazyLock::new(|| (0..MODES).map(record).collect());

fn job(mode: u8, communicator: impl Communicator + 'static) -> Result<(), BoxError> {
    let worker = Worker::new(communicator)?;
    let mut optimizer = optimizer(mode, &worker)?;
    let model = optimizer.broadcast(model())?;
    let model = two_steps(&mut optimizer, model, &worker)?;
    optimizer.flush(0.01, model)?;
    worker.mean([1.0], 1)?;
    Ok(())
}

/// Rank 1 of 2, which gets each message from a function of the one that it sends.
struct SecondRank<F>(F);

impl<F: FnMut(&[u8]) -> Vec<u8> + Send> Communicator for SecondRank<F> {
    fn rank(&self) -> usize {
        1
    }

    fn size(&self) -> usize {
        2
    }

    fn exchange(
        &mut self,
        outgoing: &[&[u8]],
        incoming: &mut [Vec<u8>],
        _: Duration,
    ) -> Result<(), CommError> {
        incoming[0] = self.0(outgoing[0]);
        Ok(())
    }

    fn abort(&mut self, _: &str) {}
}

fn record(mode: u8) -> Vec<Vec<u8>> {
    let [first, mut second] = ThreadCommunicator::group(2).unwrap().try_into().unwrap();
    let received = Arc::new(Mutex::new(Vec::new()));
    let log = Arc::clone(&received);
    let recorder = SecondRank(move |sent: &[u8]| {
        let (mut incoming, timeout) = ([vec![], vec![]], Duration::from_secs(60));
        second
            .exchange(&[sent, &[]], &mut incoming, timeout)
            .unwrap();
        log.lock().unwrap().push(incoming[0].clone());
        incoming[0].clone()
    });
    thread::scope(|scope| {
        scope.spawn(|| job(mode, first).unwrap());
        job(mode, recorder).unwrap();
    });
    received.lock().unwrap().clone()
}

fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for (mode, messages) in (0..).zip(&*RECORDED) {
        for (position, message) in (0..).zip(messages) {
            seeds.push([&[mode, position], &message[..]].concat());
        }
    }
    seeds
}

fn check(bytes: &[u8]) -> bool {
    let &[mode @ ..MODES, position, ref message @ ..] = bytes else {
        return false;
    };
    let mut messages = VecDeque::from(RECORDED[mode as usize].clone());
    let Some(replaced) = messages.get_mut(position as usize) else {
        return false;
    };
    *replaced = message.into();
    let replay = move |_: &[u8]| messages.pop_front().unwrap_or_default();
    job(mode, SecondRank(replay)).is_ok()
}
