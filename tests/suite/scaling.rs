//! What the docs promise for many ranks and large models: the bytes, and the memory.

#![cfg(feature = "flex")]

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use burn::prelude::*;
use burn_compress::{CommError, Communicator, CompressedOptimizerConfig, Worker};

use crate::support::{Bag, sgd, tiled_random};
use crate::transports::run_tapped;

const CODECS: [&str; 5] = ["none", "bf16", "4bit", "1bit", "topk"];

/// The formula of `docs/links.md`: the payloads, and the most that the agreement adds.
fn formula(codec: &str, values: usize, tensors: usize, ranks: usize) -> (f64, f64) {
    let (first, second) = match codec {
        "none" => (2048, 2048),
        "bf16" => (1024, 1024),
        "4bit" => (264, 264),
        "1bit" => (72, 72),
        _ => (16, 16 * ranks.min(4)),
    };
    let (blocks, peers) = (values as f64 / 512.0, (ranks - 1) as f64);
    (
        peers / ranks as f64 * blocks * (first + second) as f64,
        peers * (64.0 + tensors as f64 / 8.0),
    )
}

/// What `sent` gains in a step. The first step is left out, since it describes the model.
fn bytes_in_a_step(worker: &Worker, codec: &str, lens: &[usize], sent: &AtomicUsize) -> f64 {
    let mut optim = sgd(
        &CompressedOptimizerConfig::new(codec.parse().unwrap()),
        worker,
    );
    let model = Bag::new(lens, &Device::flex());
    let mut step = |model: Bag| {
        let gradients = model.gradients(
            &lens
                .iter()
                .map(|&len| Some(vec![0.5f32; len]))
                .collect::<Vec<_>>(),
        );
        (
            optim.step_weighted(0.1, model, gradients, 1000).unwrap(),
            sent.load(Ordering::Relaxed),
        )
    };

    let (model, before) = step(model);
    (step(model).1 - before) as f64
}

#[track_caller]
fn assert_follows_the_formula(counted: f64, codec: &str, lens: &[usize], ranks: usize) {
    let (payloads, agreement) = formula(codec, lens.iter().sum(), lens.len(), ranks);
    let expected = payloads + agreement / 3.0..=payloads + agreement;
    assert!(
        expected.contains(&counted),
        "{codec} on {ranks} ranks: {counted} is not in {expected:?}"
    );
}

fn bytes_to_others(rank: usize, outgoing: &[impl AsRef<[u8]>]) -> usize {
    let others = outgoing.iter().enumerate().filter(|&(to, _)| to != rank);
    others.map(|(_, message)| message.as_ref().len()).sum()
}

#[test]
fn the_formula_gives_the_bytes_that_threads_send() {
    let lens = [7 * 512, 30 * 512, 2 * 512];
    for (codec, ranks) in CODECS
        .into_iter()
        .flat_map(|codec| [2, 3, 4, 7, 16].map(|ranks| (codec, ranks)))
    {
        let sent: Arc<Vec<AtomicUsize>> = Arc::new((0..ranks).map(|_| 0.into()).collect());
        let counters = sent.clone();
        let tap = move |rank: usize, _, outgoing: &mut [Vec<u8>]| {
            counters[rank].fetch_add(bytes_to_others(rank, outgoing), Ordering::Relaxed);
            Ok(())
        };
        let counted = run_tapped(ranks, tap, |worker| {
            bytes_in_a_step(&worker, codec, &lens, &sent[worker.rank()])
        });
        assert_follows_the_formula(
            counted.iter().sum::<f64>() / ranks as f64,
            codec,
            &lens,
            ranks,
        );
    }
}

/// One rank among many that all do as it does, which is valid while the stripes are of one size.
struct Mirrors {
    size: usize,
    sent: Arc<AtomicUsize>,
}

impl Communicator for Mirrors {
    fn rank(&self) -> usize {
        1
    }

    fn size(&self) -> usize {
        self.size
    }

    fn exchange(
        &mut self,
        outgoing: &[&[u8]],
        incoming: &mut [Vec<u8>],
        _: Duration,
    ) -> Result<(), CommError> {
        self.sent
            .fetch_add(bytes_to_others(1, outgoing), Ordering::Relaxed);
        incoming.fill(outgoing[1].to_vec());
        Ok(())
    }

    fn abort(&mut self, reason: &str) {
        panic!("{reason}");
    }
}

#[test]
fn the_formula_gives_the_bytes_that_one_of_many_ranks_sends() {
    for (codec, size) in CODECS
        .into_iter()
        .flat_map(|codec| [64, 1024].map(|size| (codec, size)))
    {
        let (sent, lens) = (Arc::new(AtomicUsize::new(0)), [512 * size]);
        let worker = Worker::new(Mirrors {
            size,
            sent: sent.clone(),
        })
        .unwrap();
        assert_follows_the_formula(
            bytes_in_a_step(&worker, codec, &lens, &sent),
            codec,
            &lens,
            size,
        );
    }
}

#[test]
fn the_table_in_the_docs_follows_the_formula() {
    for ranks in [2, 4, 16, 64, 256, 1024] {
        let cell = |codec| {
            let (payloads, agreement) = formula(codec, 100_000_000, 200, ranks);
            format!("{:.1}", (payloads + agreement) / 1e6)
        };
        let row = format!("| {ranks} | {} |", CODECS.map(cell).join(" | "));
        assert!(
            include_str!("../../docs/links.md").contains(&row),
            "it lacks {row}"
        );
    }
}

#[global_allocator]
pub static HEAP: peak_alloc::PeakAlloc = peak_alloc::PeakAlloc;

/// In a process of its own, so that the heap holds nothing else.
#[test]
#[cfg(unix)]
fn a_step_needs_the_residuals_and_under_a_quarter_of_a_copy_more() {
    const VALUES: usize = 1 << 20;
    let cast = crate::process::cast!(|role| {
        let [codec, tensors, ranks] = role.name.split(' ').collect::<Vec<_>>().try_into().unwrap();
        let [tensors, ranks] = [tensors, ranks].map(|count| count.parse::<usize>().unwrap());
        let config =
            CompressedOptimizerConfig::new(codec.parse().unwrap()).with_bucket_size(VALUES / 128);
        let copies = burn_compress::run_threads(ranks, |worker| {
            let (mut optim, model) = (
                sgd(&config, &worker),
                Bag::new(&vec![VALUES / tensors; tensors], &Device::flex()),
            );
            worker.barrier()?;
            let (base, mut peak) = (HEAP.current_usage(), 0);
            for step in 0..3 {
                worker.barrier()?;
                // The last step lacks a gradient, so the buckets are planned again.
                let values = tiled_random::<f32>(VALUES, (10 * step + worker.rank()) as u64);
                let mut gradients: Vec<_> = (values
                    .chunks(VALUES / tensors)
                    .map(|own| Some(own.to_vec())))
                .collect();
                drop(values);
                gradients.truncate(if step == 2 {
                    (tensors - 1).max(1)
                } else {
                    tensors
                });
                let gradients = model.gradients(&{ gradients });
                worker.barrier()?;
                HEAP.reset_peak_usage();
                worker.barrier()?;
                optim.reduce(&model, gradients)?;
                worker.barrier()?;
                peak = HEAP.peak_usage().max(peak);
            }
            let residuals = if codec == "none" {
                0.0
            } else {
                1.0 + 1.0 / ranks as f64
            };
            // Handles, names and plans take some kilobytes for each tensor, however small it is.
            let bookkeeping = ranks * tensors * (4 << 10);
            Ok((peak - base - bookkeeping) as f64 / (ranks * 4 * VALUES) as f64 - 1.0 - residuals)
        });
        role.report("copies", copies.unwrap()[0]);
    });
    for role in [
        "1bit 1 2",
        "1bit 1024 2",
        "1bit 8 5",
        "4bit 8 2",
        "4bit 64 4",
        "topk 1 2",
        "none 32 2",
    ] {
        cast.succeed(&[], role);
        let copies: f64 = cast.take("copies").unwrap().parse().unwrap();
        assert!(copies < 0.25, "{role}: {copies}");
    }
}

/// In a process of its own, since glibc's limits depend on all that has been freed before.
#[test]
#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn the_heap_keeps_the_pages_of_temporaries_only_if_asked() {
    use burn::optim::{SgdConfig, momentum::MomentumConfig};

    const VALUES: usize = 1 << 18;
    const STEPS: usize = 10;
    fn page_faults() -> usize {
        let stat = std::fs::read_to_string("/proc/self/stat").unwrap();
        let mut after_name = stat.rsplit_once(')').unwrap().1.split_whitespace();
        after_name.nth(7).unwrap().parse().unwrap()
    }
    let cast = crate::process::cast!(|role| {
        if role.name == "asks" {
            burn_compress::keep_freed_memory();
        }
        let faults = burn_compress::run_threads(1, |worker| {
            let sgd = SgdConfig::new().with_momentum(Some(MomentumConfig::new()));
            let mut optim = CompressedOptimizerConfig::default().init(sgd.init(), &worker)?;
            let (mut model, mut before) = (Bag::new(&[VALUES; 4], &Device::flex()), 0);
            for step in 0..2 * STEPS {
                if step == STEPS {
                    before = page_faults();
                }
                let gradients = model.gradients(&vec![Some(vec![0.5f32; VALUES]); 4]);
                model = optim.step(0.1, model, gradients)?;
            }
            Ok(page_faults() - before)
        });
        role.report("faults", faults.unwrap()[0]);
    });
    let [asked, unasked] = ["asks", "does not ask"].map(|role| {
        cast.succeed(&[], role);
        cast.take("faults").unwrap().parse::<usize>().unwrap()
    });
    // The heap may still grow by a tensor now and then.
    let few = 3 * VALUES * size_of::<f32>() / 4096;
    assert!(
        asked < few && unasked > few,
        "{asked} and {unasked} in {STEPS} steps"
    );
}
