//! Times a whole training step under each codec, on two threads that share one device. There is no
//! link, so it shows what the codecs and the host cost.

#[allow(dead_code, reason = "it needs only the command line")]
mod timing;
#[allow(dead_code, reason = "it needs only the MLP")]
mod training;

use burn_compress::run_threads;
use training::models::Mlp;

const WORKERS: usize = 2;
const CASES: [&str; 8] = [
    "local", "none", "bf16", "scaled4", "4bit", "signs", "1bit", "topk",
];
const ROUNDS: usize = 4;

fn main() {
    burn_compress::keep_freed_memory();
    timing::run(|device, divisor| {
        let cases = CASES.map(String::from);
        let measure = |worker| {
            training::measure(
                &cases,
                (training::Inner::Sgd, ROUNDS),
                |device| Mlp::new(divisor, device),
                (worker, None),
                device,
            )
        };
        run_threads(WORKERS, measure).expect("the steps succeed");
    });
}
