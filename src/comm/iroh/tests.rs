//! The vote on members under drawn faults, and the checks that no test from outside can reach.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use iroh::SecretKey;
use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

use super::handshake::Greeter;
use super::members::Members;
use super::status::{Departure, Id, Phase, Status, View};
use crate::comm::Terms;

/// Ranks whose statuses travel in order, each at a speed of its own.
struct World {
    ranks: BTreeMap<Id, Members>,
    /// Ranks hear each other if they have the same.
    sides: BTreeMap<Id, u8>,
    under_way: BTreeMap<(Id, Id), VecDeque<Status>>,
    formed: Vec<View>,
    now: Instant,
    last_id: Id,
    dice: ChaCha8Rng,
}

impl World {
    fn new(ranks: usize, seed: u64) -> Self {
        let mut world = Self {
            ranks: BTreeMap::new(),
            sides: BTreeMap::new(),
            under_way: BTreeMap::new(),
            formed: Vec::new(),
            now: Instant::now(),
            last_id: 0,
            dice: ChaCha8Rng::seed_from_u64(seed),
        };
        (0..ranks).for_each(|_| world.start(None, 0));
        world.ranks.get_mut(&1).unwrap().founds = Some(ranks);
        world.run(40);
        world
    }

    fn start(&mut self, vouched: Option<Departure>, side: u8) {
        self.last_id += 1;
        let terms = Some(Terms {
            optimizer: 1,
            settings: 2,
            model: 3,
            store: 0,
        });
        let mut rank = Members::new(
            self.last_id,
            Status {
                terms,
                ..Status::default()
            },
        );
        rank.vouched.extend(vouched);
        self.ranks.insert(self.last_id, rank);
        self.sides.insert(self.last_id, side);
    }

    fn kill(&mut self, id: Id) -> Departure {
        let last_vote = self.ranks.remove(&id).unwrap().own.last_number();
        Departure {
            id,
            last_vote,
            reason: "killed".into(),
        }
    }

    fn run(&mut self, ticks: usize) {
        for _ in 0..ticks {
            self.now += Duration::from_millis(300);
            let ids = Vec::from_iter(self.ranks.keys().copied());
            ids.iter().for_each(|&id| self.tick(id, &ids));
        }
    }

    fn tick(&mut self, id: Id, ids: &[Id]) {
        let (rank, dice) = (self.ranks.get_mut(&id).unwrap(), &mut self.dice);
        let is_in_reach = |other: Id| ids.contains(&other) && self.sides[&other] == self.sides[&id];
        // Each rank notices a silence at a time of its own.
        rank.peers
            .retain(|&other, _| is_in_reach(other) || dice.random_ratio(3, 4));
        for &other in ids.iter().filter(|&&other| other != id) {
            let queue = self.under_way.entry((other, id)).or_default();
            if !is_in_reach(other) {
                queue.clear();
            }
            let count = queue.len().min(dice.random_range(0..4));
            rank.peers
                .extend(queue.drain(..count).map(|status| (other, status)));
        }
        if (rank.own.phase == Phase::Broken || rank.has_callers()) && dice.random_ratio(1, 2) {
            rank.ask_for_view(self.now + Duration::from_secs(600));
        }
        rank.advance(self.now);
        self.formed.extend(
            rank.own
                .formed
                .clone()
                .filter(|view| !self.formed.contains(view)),
        );
        for &other in ids
            .iter()
            .filter(|&&other| other != id && is_in_reach(other))
        {
            self.under_way
                .entry((id, other))
                .or_default()
                .push_back(rank.own.clone());
        }
    }

    /// The ranks that train, if all of them do so in one view.
    fn training(&self) -> Vec<Id> {
        let training = Vec::from_iter(
            self.ranks
                .values()
                .filter(|rank| rank.own.phase == Phase::Training),
        );
        assert!(
            training.iter().all(|rank| rank.view == training[0].view),
            "the job has split"
        );
        training.iter().map(|rank| rank.id).collect()
    }

    fn cut(&mut self, ids: &[Id]) {
        self.sides
            .iter_mut()
            .for_each(|(id, side)| *side = ids.contains(id).into());
        self.run(80);
    }
}

#[test]
fn the_larger_side_goes_on_or_the_half_with_the_oldest_rank() {
    let mut world = World::new(5, 1);
    assert_eq!(world.training(), [1, 2, 3, 4, 5]);
    world.cut(&[1]);
    assert_eq!(world.training(), [2, 3, 4, 5]);
    // The oldest is now 2, and rank 1 no longer counts.
    world.cut(&[1, 3, 4]);
    assert_eq!(world.training(), [2, 5]);
    world.cut(&[]);
    assert_eq!(world.training(), [1, 2, 3, 4, 5]);
    let view = world.ranks[&1].view.as_ref().unwrap();
    assert_eq!(view.members[..2], [2, 5]);
}

#[test]
fn one_of_two_waits_for_a_silent_first_until_its_seat_shows_it_dead() {
    let mut world = World::new(2, 1);
    let first = world.kill(1);
    world.run(80);
    assert!(world.training().is_empty());
    world.start(Some(first), 0);
    world.run(80);
    assert_eq!(world.training(), [2, 3]);
}

#[test]
fn no_cuts_kills_and_returns_ever_split_a_job() {
    let mut healed = 0;
    for seed in 0..150 {
        let mut world = World::new(2 + seed as usize % 5, seed);
        for _ in 0..12 {
            let ids = Vec::from_iter(world.ranks.keys().copied());
            let (victim, side) = (
                ids[world.dice.random_range(0..ids.len())],
                world.dice.random_range(0..3),
            );
            if world.dice.random_ratio(1, 3) {
                let gone = world.kill(victim);
                world.start(Some(gone), side);
            } else {
                world
                    .sides
                    .values_mut()
                    .for_each(|own| *own = world.dice.random_range(0..=side));
            }
            // Many faults come in the middle of a vote.
            let ticks = world.dice.random_range(1..15);
            world.run(ticks);
        }
        world.cut(&[]);
        world.formed.sort_by_key(|view| view.number);
        for [before, after] in world.formed.array_windows() {
            let old = &after.members[..after.first_newcomer];
            let follows = before.number < after.number
                && after.members.iter().any(|id| before.members.contains(id));
            assert!(
                follows && !old.is_empty(),
                "seed {seed}: {after:?} does not follow {before:?}"
            );
        }
        healed += usize::from(world.training().len() == world.ranks.len());
    }
    // The others have lost every rank with the job's state, or too many of which nothing is known.
    assert!(healed > 75, "{healed}");
}

#[test]
fn a_greeting_shows_the_ticket_for_one_key_and_names_another_release() {
    let [ticket, other_ticket, own, thief] = [1, 2, 3, 4].map(|byte| SecretKey::from([byte; 32]));
    let host = Greeter::new(&ticket, ticket.public(), 1);
    let check = |greeter: Greeter, key: &SecretKey| {
        host.check(&greeter.greeting, key.public())
            .map_err(|refusal| refusal.0)
    };
    assert_eq!(check(Greeter::new(&ticket, own.public(), 7), &own), Ok(7));
    assert!(
        check(Greeter::new(&ticket, own.public(), 7), &thief)
            .unwrap_err()
            .contains("ticket")
    );
    assert!(
        check(Greeter::new(&other_ticket, own.public(), 7), &own)
            .unwrap_err()
            .contains("ticket")
    );
    let refusal = check(Greeter::of_release(&ticket, own.public(), 7, "9.9.9"), &own).unwrap_err();
    assert!(
        refusal.contains("9.9.9") && refusal.contains(env!("CARGO_PKG_VERSION")),
        "{refusal}"
    );
}

#[test]
fn a_second_job_of_one_ticket_gives_way_to_the_first() {
    let mut world = World::new(2, 1);
    (0..2).for_each(|_| world.start(None, 1));
    let first = world.ranks.get_mut(&3).unwrap();
    (first.founds, first.job) = (Some(2), 1);
    world.run(40);
    assert!(
        world
            .ranks
            .values()
            .all(|rank| rank.own.phase == Phase::Training)
    );
    world.cut(&[]);
    let have_ended = Vec::from_iter(world.ranks.values().map(|rank| rank.own.has_ended(rank.id)));
    assert_eq!(have_ended, [false, false, true, true]);
    assert_eq!(world.ranks[&1].view.as_ref().unwrap().number, 1);
}
