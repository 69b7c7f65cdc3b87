//! How a plan groups its work and counts its bytes. A mistake here changes no bit of a small sum,
//! and costs launches, memory or a true forecast.

use super::*;
use crate::reduce::Seat;
use crate::reduce::reduction::is_summed_again;

fn arranged(slots: Vec<Slot>, schedule: Schedule) -> SumPlan {
    let (residuals, active) = (
        vec![Residual::default(); slots.len()],
        vec![true; slots.len()],
    );
    let mut plan = SumPlan::new(slots, residuals, SIZES.bucket, 0, Device::flex());
    plan.arrange(Schedule { active, ..schedule });
    plan
}

fn members_by_wave(plan: &SumPlan) -> Vec<Vec<usize>> {
    (0..plan.waves.len())
        .map(|wave| plan.members_of(wave).collect())
        .collect()
}

#[test]
fn a_bucket_is_encoded_once_though_another_codec_lies_between_its_parts() {
    let shapes = [[3, 7], [1, 5], [7, 32]];
    let mut mixed = slots("4bit", &shapes, 2);
    mixed[1] = slots("none", &shapes, 2).remove(1);
    let plan = arranged(mixed, schedule(false));
    let parts = plan.batches.iter().flat_map(|batch| &batch.parts);
    assert_eq!(Vec::from_iter(parts.map(|part| part.bucket)), [0, 2, 1, 2]);
    assert_eq!(plan.waves[0].new_buckets, [0, 2, 1]);
}

#[test]
fn only_a_codec_of_many_launches_on_a_gpu_gets_larger_buckets() {
    let buckets = |codec, has_gpu| {
        let schedule = Schedule {
            has_gpu,
            ..schedule(true)
        };
        arranged(slots(codec, &[[4, 16]; 6], 2), schedule)
            .buckets
            .len()
    };
    let others = [("topk:0.1", false), ("1bit", true), ("1bit", false)];
    assert_eq!(buckets("topk:0.1", true), 1);
    assert_eq!(
        others.map(|(codec, has_gpu)| buckets(codec, has_gpu)),
        [6; 3]
    );
}

#[test]
fn waves_leave_as_their_tensors_arrive_and_never_mix_two_rails() {
    let mut slots = slots("4bit", &[[10, 16]; 3], 2);
    let arriving = Schedule {
        arrivals: vec![7, 9, 2],
        ..schedule(false)
    };
    assert_eq!(
        members_by_wave(&arranged(slots.clone(), arriving)),
        [[2], [0], [1]]
    );

    for (rail, slot) in slots.iter_mut().enumerate() {
        slot.seat = Some(Seat {
            host: 0,
            rail,
            is_leader: true,
        });
    }
    assert_eq!(
        members_by_wave(&arranged(slots, schedule(false))),
        [[0], [1], [2]]
    );
}

/// The residual has 3,200 bytes.
#[test]
fn an_owner_sums_again_only_if_its_residual_is_large_and_the_stripes_are_smaller() {
    let cases = [(2, 100), (1, 100), (8, 100), (2, 3200)];
    let answers = cases.map(|(ranks, stripe_bytes)| is_summed_again(ranks, stripe_bytes, 3200));
    assert_eq!(answers, [true, false, false, false]);
}

#[test]
fn a_slot_knows_the_bytes_that_a_rank_sends() {
    let slot = |codec| slots(codec, &[[64, 32]], 4).remove(0);
    // Three quarters of a payload go to the owners, and a quarter to each of three ranks.
    assert_eq!(slot("lowrank:1").dense_bytes(1), 4 * 2048 * 3 / 2);
    let payloads = [
        ("none", 4 * 2048),
        ("4bit", 128 * (8 + 8)),
        ("lowrank:1", 4 * (64 + 32)),
    ];
    for (codec, bytes) in payloads {
        assert_eq!(slot(codec).mean_bytes(), 1.5 * f64::from(bytes), "{codec}");
        assert_eq!(slot(codec).is_lossy(), codec != "none");
    }
}

#[test]
fn a_factor_is_cut_evenly_whatever_the_blocks_and_parts_of_its_matrix() {
    let matrix = slots("lowrank:1", &[[64, 32]], 4).remove(0);
    let factor = matrix.for_factor(32, SIZES.bucket);
    assert_eq!([0, 1, 2, 3].map(|rank| factor.stripe(rank).len()), [8; 4]);
    assert_eq!((matrix.parts, factor.parts), (6, 1));
}
