//! Several ranks' reductions on one thread, with the test in the place of the network.

mod plans;

use burn::tensor::{Device, Shape, Tensor, TensorData};
use bytes::Bytes;

use super::all_gather::AllGather;
use super::{
    ReduceScatter, Reduction, Residual, Schedule, Sizes, Slot, SumPlan, TensorSpec, Weighting,
};
use crate::codec::{Stage, Subject};
use crate::layout::{Precision, ValueFormat};
use crate::{Compression, Result};

const SHAPES: [[usize; 2]; 6] = [[1, 5], [3, 7], [4, 9], [2, 6], [30, 17], [256, 8]];
const SIZES: Sizes = Sizes {
    block: 16,
    dense_below: 0,
    bucket: 96,
};
const PLAIN: Weighting = Weighting {
    scale: 0.5,
    momentum: 0.0,
    decay: 0.0,
};

type Values = Vec<Option<Vec<f32>>>;

fn slots(codec: &str, shapes: &[[usize; 2]], ranks: usize) -> Vec<Slot> {
    let (compression, precision) = (codec.parse::<Compression>().unwrap(), Precision::F32);
    let stage = Stage {
        top_k_values: ValueFormat::Bf16,
        quota: 1,
    };
    let spec = |&dims| {
        let (shape, block) = (Shape::new(dims), SIZES.block);
        let choice = compression.fitted(
            precision,
            Subject {
                shape: &shape,
                block,
                stage,
            },
        );
        TensorSpec {
            shape,
            precision,
            codecs: [choice; 2],
        }
    };
    Slot::list(shapes.iter().map(spec), SIZES, ranks)
}

fn plans(codec: &str, ranks: usize) -> Vec<SumPlan> {
    let slots = slots(codec, &SHAPES, ranks);
    let plan = |rank| {
        let residuals = vec![Residual::default(); SHAPES.len()];
        SumPlan::new(slots.clone(), residuals, SIZES.bucket, rank, Device::flex())
    };
    (0..ranks).map(plan).collect()
}

/// Small integers, which add up exactly.
fn input(tensor: usize, rank: usize, step: usize) -> Vec<f32> {
    let value = |index: usize| ((index * (index + rank + 1) + 5 * step + tensor) % 23) as f32 - 9.0;
    (0..SHAPES[tensor].iter().product()).map(value).collect()
}

fn read(tensors: impl IntoIterator<Item = Option<Tensor<1>>>) -> Values {
    let values = |tensor: Tensor<1>| tensor.try_into_vec_as().unwrap();
    tensors
        .into_iter()
        .map(|tensor| tensor.map(values))
        .collect()
}

fn residuals(plans: &[SumPlan]) -> Vec<Values> {
    let tensors = |residual: Residual| {
        let owned = residual.owner.into_iter().flatten().map(Some);
        [residual.sender, residual.velocity]
            .into_iter()
            .chain(owned)
    };
    plans
        .iter()
        .map(|plan| read(plan.residuals().into_iter().flat_map(tensors)))
        .collect()
}

fn schedule(overlaps: bool) -> Schedule {
    Schedule {
        halves: Default::default(),
        active: vec![true; SHAPES.len()],
        has_gpu: false,
        overlaps,
        arrivals: Vec::new(),
    }
}

fn tensors(schedule: &Schedule, rank: usize, step: usize) -> Vec<Option<Tensor<1>>> {
    let tensor = |index| {
        let values = input(index, rank, step);
        let data = TensorData::new(values.clone(), [values.len()]);
        schedule.active[index].then(|| Tensor::from_data(data, &Device::flex()))
    };
    (0..SHAPES.len()).map(tensor).collect()
}

/// Runs every wave. `damage` gets the last wave's sums.
fn exchange(
    plans: &mut [SumPlan],
    schedule: &Schedule,
    weighting: Weighting,
    step: usize,
    damage: impl Fn(&mut Vec<Bytes>),
) -> Result<Vec<Reduction>> {
    let start = |(rank, plan)| {
        Reduction::new(
            plan,
            schedule.clone(),
            tensors(schedule, rank, step),
            weighting,
        )
    };
    let mut ranks: Vec<Reduction> = plans.iter_mut().enumerate().map(start).collect();
    let waves = plans[0].waves();
    for wave in 0..waves {
        let sent = ranks
            .iter_mut()
            .zip(&*plans)
            .map(|(rank, plan)| rank.scatter.stripes(plan, wave, &[]));
        let sent = sent.collect::<Result<Vec<_>>>()?;
        let sum = |(owner, rank): (usize, &mut Reduction)| {
            let inbox = sent.iter().map(|messages| messages[owner].clone().into());
            rank.sum(&plans[owner], wave, inbox.collect())
                .map(Bytes::from)
        };
        let mut sums = ranks
            .iter_mut()
            .enumerate()
            .map(sum)
            .collect::<Result<_>>()?;
        if wave + 1 == waves {
            damage(&mut sums);
        }
        for (rank, plan) in ranks.iter_mut().zip(&*plans) {
            rank.accept(plan, wave, sums.clone())?;
        }
    }
    Ok(ranks)
}

/// The result, which must be the same on every rank.
fn sum(plans: &mut [SumPlan], schedule: &Schedule, weighting: Weighting, step: usize) -> Values {
    let ranks = exchange(plans, schedule, weighting, step, |_| {}).unwrap();
    let results: Vec<Values> = ranks
        .into_iter()
        .zip(plans)
        .map(|(rank, plan)| read(rank.commit(plan).0))
        .collect();
    assert!(results.iter().all(|result| *result == results[0]));
    results[0].clone()
}

/// A sharded optimizer would step where this squares.
#[test]
fn owners_can_send_back_other_values_than_their_sums() {
    let (mut plans, schedule) = (plans("none", 3), schedule(false));
    let (mut scatters, mut sent) = (Vec::new(), Vec::new());
    for (rank, plan) in plans.iter_mut().enumerate() {
        plan.arrange(schedule.clone());
        let scatter = ReduceScatter::new(plan, tensors(&schedule, rank, 0), Weighting::NONE);
        sent.push(scatters.push_mut(scatter).stripes(plan, 0, &[]).unwrap());
    }
    let mut messages = Vec::new();
    for (owner, (plan, scatter)) in plans.iter().zip(&mut scatters).enumerate() {
        let mut inbox: Vec<Bytes> = sent.iter().map(|all| all[owner].clone().into()).collect();
        let mut gather = AllGather::new(plan, Weighting::NONE);
        let squared = |batch| {
            let stripes = scatter.receive(plan, batch, &mut inbox).unwrap();
            let sum = scatter.add(plan, batch, stripes, None);
            gather.encode(plan, batch, sum.square()).payload
        };
        let payloads = plan.own_batches(0).map(squared).collect();
        messages.push(gather.message(plan, 0, payloads).unwrap().into());
    }
    let (plan, mut results) = (&plans[1], vec![None; SHAPES.len()]);
    let mut gather = AllGather::new(plan, Weighting::NONE);
    gather.receive(plan, 0, messages).unwrap();
    (0..plan.buckets.len()).for_each(|bucket| gather.decode(plan, bucket, None, &mut results));
    for (tensor, result) in read(results).into_iter().enumerate() {
        let [a, b, c] = [0, 1, 2].map(|rank| input(tensor, rank, 0));
        let squares = (0..a.len()).map(|at| (a[at] + b[at] + c[at]).powi(2));
        assert_eq!(result, Some(squares.collect()));
    }
}

#[test]
fn what_is_delivered_and_what_is_left_add_up_to_what_came_in() {
    // Where the codec changes, signs move the stripes, or at 256 rows on 2 ranks only their parts.
    for (codecs, ranks) in [
        (["none"; 4], 3),
        (["bf16"; 4], 2),
        (["1bit"; 4], 2),
        (["4bit"; 4], 10),
        (["signs"; 4], 3),
        (["topk:0.2"; 4], 3),
        (["1bit", "signs", "topk:0.2", "signs"], 2),
        (["signs", "4bit", "signs", "none"], 5),
    ] {
        let (mut plans, mut balance) = (plans(codecs[0], ranks), 0.0);
        // Each value counts by its place, so one that lands elsewhere shows.
        let weigh = |tensor: usize, first: usize, values: &[f32]| -> f64 {
            let weight = |place: usize| 1.0 + (place % 7 + tensor) as f64;
            (first..)
                .zip(values)
                .map(|(place, &value)| weight(place) * f64::from(value))
                .sum()
        };
        for (step, codec) in codecs.into_iter().enumerate() {
            let switch = |plan: SumPlan| plan.into_slots(slots(codec, &SHAPES, ranks));
            plans = plans.into_iter().map(switch).collect();
            let mut schedule = schedule(true);
            schedule.active[step] = false;
            for (tensor, result) in sum(&mut plans, &schedule, PLAIN, step)
                .into_iter()
                .enumerate()
            {
                assert_eq!(result.is_some(), tensor != step);
                if let Some(result) = result {
                    let inputs =
                        (0..ranks).map(|rank| weigh(tensor, 0, &input(tensor, rank, step)));
                    balance += PLAIN.scale * inputs.sum::<f64>() - weigh(tensor, 0, &result);
                }
            }
        }
        for (rank, plan) in plans.iter().enumerate() {
            for (tensor, residual) in plan.residuals().into_iter().enumerate() {
                let flat = |tensors| {
                    read(tensors)
                        .into_iter()
                        .flatten()
                        .flatten()
                        .collect::<Vec<_>>()
                };
                balance -= weigh(tensor, 0, &flat(vec![residual.sender]));
                balance -= weigh(
                    tensor,
                    plan.slots()[tensor].stripe(rank).start,
                    &flat(residual.owner),
                );
            }
        }
        assert!(balance.abs() < 0.05, "{codecs:?}: {balance}");
    }
}

/// With momentum the commit encodes again, and must find the residual that the first encoding left.
#[test]
fn momentum_and_decay_together_lose_only_what_decays() {
    let weighting = Weighting {
        momentum: 0.5,
        decay: 0.25,
        ..PLAIN
    };
    let (mut plans, schedule) = (plans("topk:0.2", 2), schedule(true));
    let total = |values: Values| {
        values
            .into_iter()
            .flatten()
            .flatten()
            .map(f64::from)
            .sum::<f64>()
    };
    let (mut velocity, mut unsent) = (0.0, 0.0);
    for step in 0..3 {
        let inputs = (0..2)
            .flat_map(|rank| (0..SHAPES.len()).map(move |tensor| Some(input(tensor, rank, step))));
        velocity = weighting.momentum * velocity + weighting.scale * total(inputs.collect());
        let delivered = total(sum(&mut plans, &schedule, weighting, step));
        let residuals = plans.iter().flat_map(SumPlan::residuals);
        let held: Vec<_> = residuals
            .flat_map(|one| Vec::from_iter(one.unsent().cloned().map(Some)))
            .collect();
        let held = total(read(held));
        assert!(
            (delivered + held - velocity - (1.0 - weighting.decay) * unsent).abs() < 0.05,
            "{step}"
        );
        assert!(held.abs() > 1.0);
        unsent = held;
    }
}

#[test]
fn waves_and_a_gpus_buckets_change_no_bit() {
    for codec in ["bf16", "1bit", "signs", "topk:0.2"] {
        let run = |schedule: Schedule| {
            let mut plans = plans(codec, 3);
            let results: Vec<_> = (0..3)
                .map(|step| sum(&mut plans, &schedule, PLAIN, step))
                .collect();
            (plans[0].waves.len(), (results, residuals(&plans)))
        };
        let (single, several) = (run(schedule(false)), run(schedule(true)));
        let gpu = run(Schedule {
            has_gpu: true,
            ..schedule(true)
        });
        assert!((single.0, gpu.0) == (1, 1) && several.0 > 1);
        assert!(several.1 == single.1 && gpu.1 == single.1, "{codec}");
    }
}

#[test]
fn a_sum_that_fails_at_its_last_message_leaves_no_trace() {
    let heavy = Weighting {
        momentum: 0.5,
        decay: 0.25,
        ..PLAIN
    };
    for codec in ["none", "bf16", "1bit", "signs", "topk:0.2"] {
        for (ranks, weighting) in [(2, PLAIN), (3, heavy), (9, PLAIN)] {
            let ([mut broken, mut unbroken], schedule) =
                ([(); 2].map(|()| plans(codec, ranks)), schedule(true));
            for step in 0..3 {
                let before = residuals(&broken);
                let damage = |sums: &mut Vec<Bytes>| sums[1] = Bytes::from_static(b"?");
                let error = exchange(&mut broken, &schedule, weighting, 9, damage)
                    .err()
                    .unwrap();
                assert!(error.to_string().contains("message from rank 1"), "{error}");
                assert_eq!(residuals(&broken), before);
                assert_eq!(
                    sum(&mut broken, &schedule, weighting, step),
                    sum(&mut unbroken, &schedule, weighting, step)
                );
            }
        }
    }
}

#[test]
fn the_bands_of_a_transformer_are_shared_out_evenly() {
    let layer = [
        [768, 768],
        [768, 768],
        [768, 768],
        [768, 768],
        [768, 3072],
        [3072, 768],
    ];
    let shapes = [&[[30_522, 768]], &layer.repeat(12)[..], &[[768, 30_522]]].concat();
    for (ranks, most) in [(2, 1.02), (8, 1.05), (16, 1.15), (64, 1.5)] {
        let slots = slots("signs", &shapes, ranks);
        let load = |rank| {
            slots
                .iter()
                .map(|slot| slot.stripe(rank).len())
                .sum::<usize>() as f64
        };
        let mean = (0..ranks).map(load).sum::<f64>() / ranks as f64;
        let largest = (0..ranks).map(load).fold(0.0, f64::max);
        assert!(largest < most * mean, "{} on {ranks} ranks", largest / mean);
    }
}
