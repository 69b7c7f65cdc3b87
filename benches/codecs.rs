//! Times the public ops beside the least that error feedback can cost: one plain `r[i] += g[i]`
//! pass over the same number of values. A copy is timed too, as a measure of the memory's speed.

mod timing;

use std::hint::black_box;
use std::time::Duration;

use burn::module::Param;
use burn::optim::{GradientsParams, SgdConfig};
use burn::prelude::*;
use burn::tensor::Distribution;
use burn_compress::{
    CommError, Communicator, CompressedOptimizerConfig, Compression, Quantization,
    ThreadCommunicator, TopK, ValueFormat, Worker, quantize, top_k, unquantize_add,
};
use timing::{Case, is_gpu};

/// Normal values, all of one shape and on one device.
struct Inputs<'a> {
    shape: [usize; 2],
    device: &'a Device,
}

impl Inputs<'_> {
    fn tensor(&self) -> Tensor<2> {
        Tensor::random(self.shape, Distribution::Normal(0.0, 1.0), self.device)
    }

    fn values(&self) -> Vec<f32> {
        self.tensor().try_into_vec_as().unwrap()
    }
}

fn plain_pass(inputs: &Inputs) -> Case {
    if is_gpu(inputs.device) {
        let gradient = inputs.tensor();
        return Case::new("plain_add", inputs.tensor(), move |r| r + gradient.clone());
    }
    let gradient = inputs.values();
    Case::new("plain_add", inputs.values(), move |mut residual| {
        for (r, g) in residual.iter_mut().zip(&gradient) {
            *r += g;
        }
        residual
    })
}

fn copy(inputs: &Inputs) -> Case {
    if is_gpu(inputs.device) {
        let source = inputs.tensor();
        // Burn has no op that only copies. This one moves the same bytes.
        return Case::new("copy", inputs.tensor(), move |last| {
            drop(last);
            source.clone().neg()
        });
    }
    let source = inputs.values();
    Case::new("copy", inputs.values(), move |mut destination| {
        destination.copy_from_slice(&source);
        destination
    })
}

fn quantize_case(bits: u32, inputs: &Inputs) -> Case {
    let (gradient, quantization) = (inputs.tensor(), Quantization::new(bits).unwrap());
    Case::new(
        format!("quantize_{bits}bit"),
        inputs.tensor(),
        move |residual| {
            let (matrix, residual) = quantize(gradient.clone(), residual, quantization).unwrap();
            black_box(matrix);
            residual
        },
    )
}

fn unquantize_add_case(bits: u32, inputs: &Inputs) -> Case {
    let quantization = Quantization::new(bits).unwrap();
    let (matrix, _) = quantize(inputs.tensor(), inputs.tensor(), quantization).unwrap();
    Case::new(
        format!("unquantize_add_{bits}bit"),
        inputs.tensor(),
        move |sum| unquantize_add(&matrix, sum),
    )
}

fn top_k_case(name: &str, selection: TopK, inputs: &Inputs) -> Case {
    let (gradient, selection) = (inputs.tensor(), selection.with_values(ValueFormat::Bf16));
    Case::new(name, inputs.tensor(), move |residual| {
        let (sparse, residual) = top_k(gradient.clone(), residual, selection).unwrap();
        black_box(sparse);
        residual
    })
}

/// The last of 65 ranks, which owns none of up to 64 bands. As their sums, the others send back its stripes.
#[derive(Default)]
struct Bystander {
    stripes: Option<Vec<Vec<u8>>>,
}

impl Communicator for Bystander {
    fn rank(&self) -> usize {
        64
    }

    fn size(&self) -> usize {
        65
    }

    fn exchange(
        &mut self,
        outgoing: &[&[u8]],
        incoming: &mut [Vec<u8>],
        _: Duration,
    ) -> Result<(), CommError> {
        let own = outgoing[self.rank()];
        match self.stripes.take() {
            Some(stripes) => incoming.clone_from_slice(&stripes),
            None => incoming.fill(own.to_vec()),
        }
        if outgoing[0] != own {
            self.stripes = Some(outgoing.iter().map(|message| message.to_vec()).collect());
        }
        Ok(())
    }

    fn abort(&mut self, reason: &str) {
        panic!("{reason}");
    }
}

/// These codecs have no public op. This is the encoding time that a rank with no sums to encode reports
/// for a step, so it includes cutting the payload into messages.
fn bands_case(codec: &str, inputs: &Inputs) -> Case {
    let worker = Worker::new(Bystander::default()).unwrap();
    let config = CompressedOptimizerConfig::new(codec.parse().unwrap());
    let mut optimizer = config.init(SgdConfig::new().init(), &worker).unwrap();
    let (model, gradient) = (
        Param::initialized(Default::default(), inputs.tensor()),
        inputs.tensor(),
    );
    Case::timing_itself(format!("encode_{codec}"), move || {
        let (mut gradients, before) = (GradientsParams::new(), optimizer.stats().encode_time);
        // A tensor of its own, as a backward pass gives.
        gradients.register(model.id, gradient.clone().neg());
        black_box(optimizer.reduce(&model, gradients).unwrap());
        Some((optimizer.stats().encode_time - before).as_secs_f64())
    })
}

/// The scan for values that are not finite has no public op. It is all that a lone worker's
/// `reduce` does on the device, so this includes reading its result.
fn scan_case(inputs: &Inputs) -> Case {
    let worker = Worker::new(ThreadCommunicator::group(1).unwrap().remove(0)).unwrap();
    let config = CompressedOptimizerConfig::new(Compression::one_bit());
    let mut optimizer = config.init(SgdConfig::new().init(), &worker).unwrap();
    let (model, gradient) = (
        Param::initialized(Default::default(), inputs.tensor()),
        inputs.tensor(),
    );
    Case::new("scan", (), move |()| {
        let mut gradients = GradientsParams::new();
        gradients.register(model.id, gradient.clone());
        let mean = optimizer.reduce(&model, gradients).unwrap();
        black_box(mean.expect("the values are finite"));
    })
}

fn measure(device: &Device, divisor: usize) {
    // A GPU needs more values before they outweigh a launch and leave its cache.
    let columns = if is_gpu(device) { 32_768 } else { 2048 };
    let shape = [columns / divisor, 2048];
    let (inputs, values) = (&Inputs { shape, device }, shape[0] * shape[1]);
    let mut cases = vec![plain_pass(inputs), copy(inputs)];
    cases.extend([1, 2, 4, 8].map(|bits| quantize_case(bits, inputs)));
    cases.extend([1, 4].map(|bits| unquantize_add_case(bits, inputs)));
    // On a GPU that time would include the download.
    if !is_gpu(device) {
        cases.extend(
            ["scaled2", "scaled3", "scaled4", "signs"].map(|codec| bands_case(codec, inputs)),
        );
    }
    cases.push(scan_case(inputs));
    cases.push(top_k_case("topk_block", TopK::per_block(5), inputs));
    cases.push(top_k_case(
        "topk_global",
        TopK::global(values / 100),
        inputs,
    ));
    let medians = timing::medians(&mut cases, device);

    println!("{shape:?} f32");
    let results = || cases.iter().map(|case| &case.name).zip(&medians);
    for (name, seconds) in results() {
        println!(
            "{name:<22}{:.4} ns per value",
            seconds * 1e9 / values as f64
        );
    }
    for (name, seconds) in results() {
        println!("ms {name} {:.6}", seconds * 1e3);
    }
    for (name, seconds) in results().skip(2) {
        println!("ratio {name} {:.2}", seconds / medians[0]);
        println!("over_copy {name} {:.2}", seconds / medians[1]);
    }
    timing::print_queued(&mut cases, device);
}

fn main() {
    timing::run(measure);
}
