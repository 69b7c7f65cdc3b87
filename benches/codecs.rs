//! Times the public ops on one thread, beside the least that error feedback can cost:
//! one plain `r[i] += g[i]` pass over the same number of values.
//!
//! The cases take turns in rounds, so a noisy moment hits them all. Each turn starts with
//! untimed calls, so every case meets the cache as its own work leaves it.

use std::hint::black_box;
use std::time::Instant;

use burn::prelude::*;
use burn::tensor::Distribution;
use burn_compress::{Quantization, TopK, ValueFormat, quantize, top_k, unquantize_add};

const SHAPE: [usize; 2] = [2048, 2048];
const ROUNDS: usize = 25;
const WARM_UP_CALLS: usize = 2;
const TIMED_CALLS: usize = 5;

struct Case {
    name: String,
    call: Box<dyn FnMut()>,
    seconds: Vec<f64>,
}

impl Case {
    /// `call` takes the state that the last call returned.
    fn new<S: 'static>(name: String, state: S, mut call: impl FnMut(S) -> S + 'static) -> Self {
        let mut state = Some(state);
        let call = Box::new(move || state = black_box(state.take().map(&mut call)));
        Self {
            name,
            call,
            seconds: Vec::new(),
        }
    }

    fn take_turn(&mut self) {
        for call in 0..WARM_UP_CALLS + TIMED_CALLS {
            let start = Instant::now();
            (self.call)();
            if call >= WARM_UP_CALLS {
                self.seconds.push(start.elapsed().as_secs_f64());
            }
        }
    }

    fn median(&self) -> f64 {
        let mut seconds = self.seconds.clone();
        seconds.sort_by(f64::total_cmp);
        seconds[seconds.len() / 2]
    }
}

fn random() -> Tensor<2> {
    Tensor::random(SHAPE, Distribution::Normal(0.0, 1.0), &Device::flex())
}

fn plain_pass() -> Case {
    let values = || random().try_into_vec_as::<f32>().unwrap();
    let gradient = values();
    Case::new("plain_add".into(), values(), move |mut residual| {
        for (r, g) in residual.iter_mut().zip(&gradient) {
            *r += g;
        }
        residual
    })
}

fn quantize_case(bits: u32) -> Case {
    let (gradient, quantization) = (random(), Quantization::new(bits).unwrap());
    Case::new(format!("quantize_{bits}bit"), random(), move |residual| {
        let (matrix, residual) = quantize(gradient.clone(), residual, quantization).unwrap();
        black_box(matrix);
        residual
    })
}

fn unquantize_add_case(bits: u32) -> Case {
    let (matrix, _) = quantize(random(), random(), Quantization::new(bits).unwrap()).unwrap();
    Case::new(format!("unquantize_add_{bits}bit"), random(), move |sum| {
        unquantize_add(&matrix, sum)
    })
}

fn top_k_case(name: &str, selection: TopK) -> Case {
    let (gradient, selection) = (random(), selection.with_values(ValueFormat::Bf16));
    Case::new(name.into(), random(), move |residual| {
        let (sparse, residual) = top_k(gradient.clone(), residual, selection).unwrap();
        black_box(sparse);
        residual
    })
}

fn measure() {
    Device::flex().seed(1);
    let mut cases = vec![plain_pass()];
    cases.extend([1, 2, 4, 8].map(quantize_case));
    cases.extend([1, 4].map(unquantize_add_case));
    cases.push(top_k_case("topk_block", TopK::per_block(5)));
    cases.push(top_k_case(
        "topk_global",
        TopK::global(SHAPE[0] * SHAPE[1] / 100),
    ));
    for _ in 0..ROUNDS {
        cases.iter_mut().for_each(Case::take_turn);
    }

    let values = SHAPE.iter().product::<usize>() as f64;
    println!(
        "{SHAPE:?} f32, one thread, medians of {} calls",
        ROUNDS * TIMED_CALLS
    );
    for case in &cases {
        println!(
            "{:<22}{:.3} ns per value",
            case.name,
            case.median() * 1e9 / values
        );
    }
    for case in &cases[1..] {
        println!(
            "ratio {} {:.2}",
            case.name,
            case.median() / cases[0].median()
        );
    }
}

fn main() {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build();
    pool.expect("one thread starts").install(measure);
}
