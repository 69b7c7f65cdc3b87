//! Lets Rayon's threads help with a piece of work, with no thread ever asleep on another.
//!
//! A Rayon scope waits for every job that it has spawned, even for one whose thread has yet to wake,
//! and outside the pool it sleeps meanwhile. That takes longer than a small layer's product. Here a
//! helper joins only while the work is on offer, so the caller waits for none that came too late.

// The work borrows from the caller's stack, and Rayon's detached jobs must be `'static`.
#![allow(unsafe_code)]

use std::any::Any;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// A helper waits this long for more work. Rayon's threads sleep sooner than a model's next product
/// comes, and wake later than it ends.
const PATIENCE: Duration = Duration::from_micros(100);
/// Then it leaves in any case, since its thread may have taken it up in the middle of another job.
const LONGEST_STAY: Duration = Duration::from_millis(2);

type Work<'a> = &'a (dyn Fn() + Sync);

/// One thread's work on offer, and its helpers.
#[derive(Default)]
struct Team {
    offer: Mutex<Offer>,
    /// Jobs that have yet to end. A late one joins later work, so a busy pool piles up none.
    invited: AtomicUsize,
    /// How many offers there have been.
    offers: AtomicUsize,
    /// Helpers that hold the work. It rises only under the lock, while there is an offer.
    working: AtomicUsize,
}

#[derive(Default)]
struct Offer {
    work: Option<Work<'static>>,
    panic: Option<Box<dyn Any + Send>>,
}

thread_local! {
    /// It is empty while in use, so work that shares out work of its own gets a new team.
    static TEAM: Cell<Option<Arc<Team>>> = const { Cell::new(None) };
}

/// Calls `work` here, and on up to `helpers` threads of the current pool that are free in time.
pub(super) fn share(helpers: usize, work: Work) {
    let team = TEAM.try_with(Cell::take).ok().flatten().unwrap_or_default();
    // SAFETY: a helper takes the reference only from the offer, and counts in `working` while it holds
    // it. This function withdraws the offer and waits for that count to be zero, even after a panic.
    team.offer().work = Some(unsafe { std::mem::transmute::<Work, Work<'static>>(work) });
    team.offers.fetch_add(1, Ordering::Relaxed);
    let own = catch_unwind(AssertUnwindSafe(|| {
        for _ in team.invited.load(Ordering::Relaxed)..helpers {
            team.invited.fetch_add(1, Ordering::Relaxed);
            let team = team.clone();
            rayon::spawn(move || team.stay());
        }
        work();
    }));
    team.offer().work = None;
    while team.working.load(Ordering::Acquire) > 0 {
        std::thread::yield_now();
    }
    if let Some(panic) = own.err().or(team.offer().panic.take()) {
        resume_unwind(panic);
    }
    // A thread that is ending keeps no team.
    let _ = TEAM.try_with(|slot| slot.set(Some(team)));
}

impl Team {
    fn offer(&self) -> MutexGuard<'_, Offer> {
        self.offer.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn stay(&self) {
        let (start, mut seen) = (Instant::now(), 0);
        let mut idle_since = start;
        while idle_since.elapsed() < PATIENCE && idle_since < start + LONGEST_STAY {
            let offers = self.offers.load(Ordering::Relaxed);
            if offers != std::mem::replace(&mut seen, offers) {
                self.help();
                idle_since = Instant::now();
            } else if rayon::yield_now() != Some(rayon::Yield::Executed) {
                std::thread::yield_now();
            }
        }
        self.invited.fetch_sub(1, Ordering::Relaxed);
    }

    fn help(&self) {
        let offer = self.offer();
        let Some(work) = offer.work else { return };
        self.working.fetch_add(1, Ordering::Relaxed);
        drop(offer);
        if let Err(panic) = catch_unwind(AssertUnwindSafe(work)) {
            self.offer().panic = Some(panic);
        }
        self.working.fetch_sub(1, Ordering::Release);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Barrier, mpsc};

    use super::*;

    fn pool() -> rayon::ThreadPool {
        rayon::ThreadPoolBuilder::new()
            .num_threads(2)
            .build()
            .unwrap()
    }

    #[test]
    fn the_caller_waits_for_a_helper_and_gets_its_panic() {
        let both = Barrier::new(2);
        let message = pool().install(|| {
            let caller = std::thread::current().id();
            let work = || {
                both.wait();
                if std::thread::current().id() != caller {
                    std::thread::sleep(std::time::Duration::from_millis(20));
                    resume_unwind(Box::new("from the helper"));
                }
            };
            catch_unwind(AssertUnwindSafe(|| share(1, &work))).unwrap_err()
        });
        assert_eq!(message.downcast_ref(), Some(&"from the helper"));
    }

    #[test]
    fn a_busy_pool_holds_up_nothing_and_gathers_no_jobs() {
        let (pool, (release, held), (start, started)) =
            (pool(), mpsc::channel::<()>(), mpsc::channel());
        pool.spawn(move || {
            start.send(()).unwrap();
            held.recv().unwrap();
        });
        started.recv().unwrap();
        let calls = AtomicUsize::new(0);
        let invited = pool.install(|| {
            for _ in 0..100 {
                share(1, &|| _ = calls.fetch_add(1, Ordering::Relaxed));
            }
            TEAM.take().unwrap().invited.load(Ordering::Relaxed)
        });
        release.send(()).unwrap();
        assert_eq!((calls.into_inner(), invited), (100, 1));
    }
}
