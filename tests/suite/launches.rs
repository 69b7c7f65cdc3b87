//! What a step or a model asks of a GPU: kernel launches, waits and uploads of tables.

#![cfg(all(unix, feature = "flex", feature = "wgpu"))]

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use burn::module::Param;
use burn::nn::transformer::{TransformerDecoderConfig, TransformerEncoderConfig};
use burn::nn::{self, attention::CrossAttentionConfig};
use burn::optim::GradientsParams;
use burn::prelude::*;
use burn_compress::twins::{
    CrossAttention, Gru, Lstm, Plan, SwiGlu, TransformerDecoder, TransformerDecoderInput,
    TransformerEncoder, TransformerEncoderInput,
};
use burn_compress::{CommError, Communicator, CompressedOptimizerConfig, Worker};
use cubecl::logging::{LaunchObservation, LaunchObserver};

use crate::process::cast;
use crate::support::{filled, sgd};

/// The counts depend on the ratio of tensors to buckets alone. So 100 million values, and the default
/// bucket, are this many times smaller here.
const SHRINK: usize = 32;
const TENSORS: usize = 200;
const SHAPE: [usize; 2] = [500_000 / SHRINK / 25, 25];
const RANKS: usize = 8;

static EVENTS: Mutex<BTreeMap<String, usize>> = Mutex::new(BTreeMap::new());

struct Counter;

fn count(event: String) {
    *EVENTS.lock().unwrap().entry(event).or_default() += 1;
}

impl LaunchObserver for Counter {
    fn launched(&self, kernel: &'static str) {
        count(format!("launch {kernel}"));
    }
}

impl log::Log for Counter {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.target().starts_with("burn_compress")
    }

    fn log(&self, record: &log::Record) {
        if self.enabled(record.metadata()) {
            count(record.args().to_string());
        }
    }

    fn flush(&self) {}
}

/// Rank 0 of ranks that all have its gradients. As their sums, they send back its stripes.
#[derive(Default)]
struct Echo {
    stripes: Option<Vec<Vec<u8>>>,
}

impl Communicator for Echo {
    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        RANKS
    }

    fn exchange(
        &mut self,
        outgoing: &[&[u8]],
        incoming: &mut [Vec<u8>],
        _: Duration,
    ) -> Result<(), CommError> {
        match self.stripes.take() {
            Some(stripes) => incoming.clone_from_slice(&stripes),
            None => incoming.fill(outgoing[0].to_vec()),
        }
        // Only stripes are a message of its own for each rank.
        if !std::ptr::eq(outgoing[1], outgoing[2]) {
            self.stripes = Some(outgoing.iter().map(|message| message.to_vec()).collect());
        }
        Ok(())
    }

    fn abort(&mut self, reason: &str) {
        panic!("{reason}");
    }
}

/// The events of the second `reduce`.
fn events_of_a_step(codec: &str, is_delayed: bool, is_checked: bool) -> BTreeMap<String, usize> {
    let config = CompressedOptimizerConfig::new(codec.parse().unwrap())
        .with_bucket_size((1 << 20) / SHRINK)
        .with_gather_quota(1)
        .with_replica_check(is_checked)
        .with_delay(is_delayed);
    let (device, worker) = (
        Device::wgpu(Default::default()),
        Worker::new(Echo::default()).unwrap(),
    );
    let matrix = |_| Param::from_tensor(Tensor::<2>::ones(SHAPE, &device.clone().autodiff()));
    let model: Vec<_> = (0..TENSORS).map(matrix).collect();
    let mut optim = sgd(&config, &worker);
    for _ in 0..2 {
        let mut gradients = GradientsParams::new();
        for param in &model {
            gradients.register(param.id, Tensor::<2>::full(SHAPE, 0.5, &device));
        }
        device.sync().unwrap();
        EVENTS.lock().unwrap().clear();
        let means = optim.reduce(&model, gradients).unwrap();
        let delayed = optim.reduce_flush(&model).unwrap();
        device.sync().unwrap();
        assert!(means.or(delayed).is_some());
    }
    std::mem::take(&mut EVENTS.lock().unwrap())
}

/// In a process of its own, since the counters see every thread.
#[test]
fn a_step_takes_few_launches_and_waits() {
    let cast = cast!(|_| {
        log::set_logger(&Counter).unwrap();
        log::set_max_level(log::LevelFilter::Trace);
        let _observation = LaunchObservation::new(Arc::new(Counter));
        for (codec, is_delayed, is_checked, most_launches, all_waits) in [
            ("1bit", false, false, 550, 3),
            // It waits before it hands its values to another thread, and before it takes the means.
            ("4bit", true, false, 550, 5),
            ("signs", false, false, 550, 3),
            ("default", false, false, 550, 3),
            ("none", false, false, 100, 3),
            ("bf16", false, false, 550, 3),
            ("topk", false, false, 550, 3),
            // Its matrices share few launches, and it has a second sum.
            ("lowrank:2", false, false, 13 * TENSORS, 5),
            // The step compares the replicas, and so does its flush.
            ("none", false, true, 100 + TENSORS / 2, 5),
        ] {
            let events = events_of_a_step(codec, is_delayed, is_checked);
            let total = |kind| {
                events
                    .iter()
                    .filter(|(event, _)| event.starts_with(kind))
                    .map(|(_, count)| count)
                    .sum::<usize>()
            };
            let [launches, waits, uploads] = ["launch", "waiting", "uploading"].map(total);
            println!("{codec}: {launches} launches");
            assert!(
                (50..=most_launches).contains(&launches) && waits == all_waits && uploads == 0,
                "{codec}: {events:#?}"
            );
        }
    });
    cast.succeed(&[], "count");
}

#[test]
fn frozen_twins_round_a_shared_input_once() {
    fn roundings<M: Module>(model: M, run: impl Fn(&M) -> Tensor<3>) -> usize {
        let mut model = filled(model);
        Plan::default().freeze(&mut model).unwrap();
        // A model that comes from a file must find its equal terms again.
        let model = model.clone().load_record(model.into_record());
        model.devices()[0].sync().unwrap();
        EVENTS.lock().unwrap().clear();
        run(&model).into_data();
        let events = std::mem::take(&mut *EVENTS.lock().unwrap());
        let is_rounding = |event: &str| event.to_lowercase().replace('_', "").contains("encoderow");
        events
            .iter()
            .filter(|(event, _)| is_rounding(event))
            .map(|(_, count)| count)
            .sum()
    }
    let cast = cast!(|_| {
        let _observation = LaunchObservation::new(Arc::new(Counter));
        let device = &Device::wgpu(Default::default());
        let x = || Tensor::<3>::ones([1, 2, 64], device);
        let counts = [
            roundings(
                SwiGlu::from(nn::SwiGluConfig::new(64, 64).init(device)),
                |model| model.forward(x()),
            ),
            roundings(
                TransformerEncoder::from(TransformerEncoderConfig::new(64, 64, 2, 1).init(device)),
                |model| model.forward(TransformerEncoderInput::new(x())),
            ),
            roundings(
                TransformerDecoder::from(TransformerDecoderConfig::new(64, 64, 2, 1).init(device)),
                |model| model.forward(TransformerDecoderInput::new(x(), x())),
            ),
            roundings(
                CrossAttention::new(&CrossAttentionConfig::new(64, 64, 2, 2, 32), device),
                |model| model.forward(x(), x(), None),
            ),
            roundings(
                Lstm::from(nn::LstmConfig::new(64, 64, true).init(device)),
                |model| model.forward(x(), None).0,
            ),
            roundings(
                Gru::from(nn::GruConfig::new(64, 64, true).init(device)),
                |model| model.forward(x(), None),
            ),
        ];
        // They have 2, 6, 10, 4, 12 and 9 products.
        assert_eq!(counts, [1, 4, 7, 3, 3, 3]);
    });
    cast.succeed(&[], "count");
}
