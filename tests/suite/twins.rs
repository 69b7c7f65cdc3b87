//! Each twin computes what Burn's module does.

use burn::nn::attention::{
    self, CrossAttentionConfig, MultiHeadAttentionConfig, generate_autoregressive_mask,
};
use burn::nn::transformer::{
    self, PositionWiseFeedForwardConfig, TransformerDecoderConfig, TransformerEncoderConfig,
};
use burn::nn::{self, LstmState, RnnState};
use burn::prelude::*;
use burn_compress::twins::{self, Plan};

use crate::block_reference::{assert_within, distance};
use crate::support::{assert_mentions, panic_of, random, tensor, values};

on_every_backend!(encoder, gru);

pub fn input<const D: usize>(dims: [usize; D], seed: u64, device: &Device) -> Tensor<D> {
    tensor(&random::<f32>(dims.iter().product(), seed), dims, device)
}

pub fn flat<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    values(tensor)
}

/// The second sequence's second position is padding.
fn padding(len: usize, device: &Device) -> Tensor<2, Bool> {
    Tensor::arange(0..2 * len as i64, device)
        .equal_elem(len as i64 + 1)
        .reshape([2, len])
}

/// A twin with other weights loads Burn's record. In floats it must then give Burn's outputs, and
/// rounded or frozen it must be near them, but not on them.
#[track_caller]
fn check<Float: Module, Twin: Module>(
    float: &Float,
    twin: Twin,
    expected: &[f32],
    run: impl Fn(&Twin) -> Vec<f32>,
) {
    let mut twin = twin.load_record(float.clone().into_record());
    assert_eq!(twin.num_params(), float.num_params());
    let rounded = run(&twin);
    Plan::new(None).apply(&mut twin).unwrap();
    assert_within(&run(&twin), expected, 1e-5);
    Plan::default().freeze(&mut twin).unwrap();
    for output in [rounded, run(&twin)] {
        let error = distance(&output, expected);
        assert!((1e-5..0.03).contains(&error), "{error}");
    }
}

/// Runs `$body` with `$model` as Burn's module and as its twin. In it, `$names` is the module that
/// has the input types of each.
macro_rules! compare {
    ($new:expr => $twin:ident, $names:ident = $burn:path, |$model:ident| $body:expr) => {{
        let float = $new;
        let expected = {
            #[allow(unused_imports)]
            use $burn as $names;
            let $model = &float;
            $body
        };
        check(&float, twins::$twin::from($new), &expected, |$model| {
            #[allow(unused_imports)]
            use twins as $names;
            $body
        });
    }};
}

#[test]
fn feed_forward() {
    let device = &Device::default();
    let x = input([2, 3, 8], 1, device);
    let config = PositionWiseFeedForwardConfig::new(8, 12);
    compare!(config.init(device) => PositionWiseFeedForward, names = nn, |model| flat(model.forward(x.clone())));
    let config = nn::SwiGluConfig::new(8, 12).with_bias(true);
    compare!(config.init(device) => SwiGlu, names = nn, |model| flat(model.forward(x.clone())));
}

#[test]
fn attention() {
    let device = &Device::default();
    let [query, key, value] = [1, 2, 3].map(|seed| input([2, 4, 8], seed, device) * 3.0);
    let upto = |all: &Tensor<3>, len| all.clone().narrow(1, 0, len);
    for is_quiet in [false, true] {
        let config = MultiHeadAttentionConfig::new(8, 2)
            .with_quiet_softmax(is_quiet)
            .with_key_bias(is_quiet);
        compare!(config.init(device) => MultiHeadAttention, names = attention, |model| {
            let whole = names::MhaInput::new(upto(&query, 3), key.clone(), value.clone());
            let mut outputs = vec![model.forward(whole.mask_pad(padding(4, device)))];
            let (mut own, mut cross) = (names::MhaCache::autoregressive(), names::MhaCache::autoregressive_cross_attention());
            for len in 2..=4 {
                let mask = generate_autoregressive_mask(2, len, device);
                outputs.push(model.forward_cache(names::MhaInput::self_attn(upto(&query, len)).mask_attn(mask), &mut own));
                outputs.push(model.forward_cache(names::MhaInput::new(upto(&query, len), key.clone(), value.clone()), &mut cross));
            }
            outputs.into_iter().flat_map(|output| [flat(output.context), flat(output.weights)]).flatten().collect::<Vec<_>>()
        });
    }
}

#[test]
fn cross_attention() {
    let (device, config) = (&Device::default(), CrossAttentionConfig::new(8, 6, 4, 2, 3));
    let (query, context) = (
        input([2, 3, 8], 1, device) * 3.0,
        input([2, 5, 6], 2, device) * 3.0,
    );
    let float = config.init(device);
    let expected = flat(float.forward(query.clone(), context.clone(), Some(padding(5, device))));
    check(
        &float,
        twins::CrossAttention::new(&config, device),
        &expected,
        |twin| {
            let mut cache = twins::CrossAttentionCache::new();
            twin.forward_cache(query.zeros_like(), context.clone(), None, &mut cache);
            flat(twin.forward_cache(
                query.clone(),
                context.zeros_like(),
                Some(padding(5, device)),
                &mut cache,
            ))
        },
    );
}

/// A new model's norms are all alike, which would hide a wrong order.
fn with_distinct_norms<M: Module>(model: M) -> M {
    struct Shift(f32);
    impl burn::module::ModuleMapper for Shift {
        fn map_float<const D: usize>(
            &mut self,
            param: burn::module::Param<Tensor<D>>,
        ) -> burn::module::Param<Tensor<D>> {
            self.0 = (self.0 + 0.13) % 0.5;
            param.map(|values| if D == 1 { values + self.0 } else { values })
        }
    }
    model.map(&mut Shift(0.0))
}

fn encoder(device: &Device) {
    let x = input([2, 3, 8], 1, device);
    for is_norm_first in [false, true] {
        let config = TransformerEncoderConfig::new(8, 8, 2, 2).with_norm_first(is_norm_first);
        compare!(with_distinct_norms(config.init(device)) => TransformerEncoder, names = transformer, |model| {
            let mut outputs = flat(model.forward(names::TransformerEncoderInput::new(x.clone()).mask_pad(padding(3, device))));
            let mut cache = model.new_autoregressive_cache();
            for len in 2..=3 {
                let input = names::TransformerEncoderInput::new(x.clone().narrow(1, 0, len));
                let input = input.mask_attn(generate_autoregressive_mask(2, len, device));
                outputs.extend(flat(model.forward_autoregressive_inference(input, &mut cache)));
            }
            outputs
        });
    }
}

#[test]
fn decoder() {
    let device = &Device::default();
    let (target, memory) = (input([2, 4, 8], 1, device), input([2, 5, 8], 2, device));
    let hidden = input([2, 4, 5], 3, device).greater_elem(0.5);
    for is_norm_first in [false, true] {
        let config = TransformerDecoderConfig::new(8, 12, 2, 2).with_norm_first(is_norm_first);
        compare!(with_distinct_norms(config.init(device)) => TransformerDecoder, names = transformer, |model| {
            let upto = |len| {
                names::TransformerDecoderInput::new(target.clone().narrow(1, 0, len), memory.clone())
                    .target_mask_pad(padding(len, device))
                    .target_mask_attn(generate_autoregressive_mask(2, len, device))
                    .memory_mask_pad(padding(5, device))
                    .memory_mask_attn(hidden.clone().narrow(1, 0, len))
            };
            let mut cache = model.new_autoregressive_cache();
            let steps = (2..=4).map(|len| model.forward_autoregressive_inference(upto(len), &mut cache));
            steps.chain([model.forward(upto(4))]).flat_map(flat).collect::<Vec<_>>()
        });
    }
}

#[test]
fn a_cache_refuses_a_sequence_that_has_not_grown() {
    let device = &Device::default();
    let model =
        twins::TransformerEncoder::from(TransformerEncoderConfig::new(8, 8, 2, 1).init(device));
    let mut cache = model.new_autoregressive_cache();
    let mut step = || {
        model.forward_autoregressive_inference(
            twins::TransformerEncoderInput::new(input([1, 1, 8], 1, device)),
            &mut cache,
        )
    };
    step();
    assert_mentions(panic_of(step), &["pass the whole sequence"]);
}

/// Each of the two sets every option of a recurrent module another way.
const VARIANTS: [(bool, Option<f64>); 2] = [(false, None), (true, Some(0.3))];

#[test]
fn lstm() {
    let device = &Device::default();
    let parts = |output, cell, hidden| [flat::<3>(output), cell, hidden].concat();
    for (flag, clip) in VARIANTS {
        let x = input(if flag { [4, 2, 5] } else { [2, 4, 5] }, 1, device);
        let both = LstmState::new(input([2, 2, 6], 2, device), input([2, 2, 6], 3, device));
        let config = nn::LstmConfig::new(5, 6, !flag)
            .with_batch_first(!flag)
            .with_reverse(flag);
        let config = config.with_input_forget(flag).with_clip(clip);
        compare!(config.init(device) => Lstm, names = nn, |model| {
            let (output, state) = model.forward(x.clone(), flag.then(|| both.clone().slice(0).squeeze_dim(0)));
            parts(output, flat(state.cell), flat(state.hidden))
        });
        let config = nn::BiLstmConfig::new(5, 6, true)
            .with_batch_first(!flag)
            .with_clip(clip);
        compare!(config.init(device) => BiLstm, names = nn, |model| {
            let (output, state) = model.forward(x.clone(), flag.then(|| both.clone()));
            parts(output, flat(state.cell), flat(state.hidden))
        });
    }
}

fn gru(device: &Device) {
    let x = input([2, 3, 5], 1, device);
    for (flag, clip) in VARIANTS {
        let config = nn::GruConfig::new(5, 6, true)
            .with_reset_after(flag)
            .with_clip(clip);
        compare!(config.init(device) => Gru, names = nn, |model| flat(model.forward(x.clone(), flag.then(|| input([2, 6], 2, device)))));
        let config = nn::BiGruConfig::new(5, 6, flag).with_batch_first(flag);
        compare!(config.init(device) => BiGru, names = nn, |model| {
            let (output, state) = model.forward(x.clone(), flag.then(|| input([2, 2, 6], 2, device)));
            [flat(output), flat(state)].concat()
        });
    }
}

#[test]
fn rnn() {
    let device = &Device::default();
    let x = input([2, 3, 5], 1, device);
    for (flag, clip) in VARIANTS {
        let config = nn::RnnConfig::new(5, 6, true)
            .with_batch_first(flag)
            .with_reverse(flag)
            .with_clip(clip);
        compare!(config.init(device) => Rnn, names = nn, |model| {
            let (output, state) = model.forward(x.clone(), flag.then(|| RnnState::new(input([2, 6], 2, device))));
            [flat(output), flat(state.hidden)].concat()
        });
        let config = nn::BiRnnConfig::new(5, 6, flag).with_batch_first(flag);
        compare!(config.init(device) => BiRnn, names = nn, |model| {
            let (output, state) = model.forward(x.clone(), flag.then(|| RnnState::new(input([2, 2, 6], 2, device))));
            [flat(output), flat(state.hidden)].concat()
        });
    }
}
