//! What the twins do between their linear layers, at sizes that reach every part of the kernels.

use burn::module::Param;
use burn::nn::attention::{self, MultiHeadAttentionConfig};
use burn::nn::transformer::{self, TransformerEncoderConfig};
use burn::nn::{self, RmsNormConfig, SwiGluConfig};
use burn::prelude::*;
use burn::tensor::DType;
use burn_compress::twins::{self, KeyValueCache, Plan, RotaryHalves};

use crate::block_reference::assert_within;
use crate::support::{assert_mentions, panic_of, tensor};
use crate::twins::{flat, input};

on_every_backend!(
    a_cache_attends_as_plain_loops_do,
    masks_hide_what_they_hide_in_burn,
    activations_and_the_norm_are_burns,
    halves_turn_by_their_position,
);

/// Causal attention in f64, on `[batch, len, heads, width]`.
fn plain_attention([queries, keys, all]: &[Tensor<4>; 3]) -> Vec<f32> {
    let ([batch, len, heads, width], shared) = (queries.dims(), keys.dims()[2]);
    let [queries, keys, all] = [queries, keys, all].map(|one| flat(one.clone()));
    let mut context = Vec::new();
    for (row, head) in (0..batch * len).flat_map(|row| (0..heads).map(move |head| (row, head))) {
        let query = &queries[(row * heads + head) * width..][..width];
        let starts =
            (row - row % len..=row).map(|key| (key * shared + head / (heads / shared)) * width);
        let (mut sums, mut total) = (vec![0.0; width], 0.0);
        for start in starts {
            let products = query
                .iter()
                .zip(&keys[start..])
                .map(|(a, b)| f64::from(a * b));
            let weight = (products.sum::<f64>() / (width as f64).sqrt()).exp();
            total += weight;
            for (sum, &value) in sums.iter_mut().zip(&all[start..]) {
                *sum += weight * f64::from(value);
            }
        }
        context.extend(sums.iter().map(|sum| (sum / total) as f32));
    }
    context
}

fn a_cache_attends_as_plain_loops_do(device: &Device) {
    // The pieces fill tiles of every size, cross blocks and runs of keys, and make the cache grow.
    let cases: [([usize; 4], &[usize]); 4] = [
        ([2, 6, 2, 16], &[70, 1, 2, 11]),
        ([1, 2, 2, 5], &[1, 20, 40, 1]),
        ([1, 1, 1, 80], &[255, 3, 1]),
        ([1, 2, 1, 18], &[3, 0, 130]),
    ];
    for (case, ([batch, heads, shared, width], pieces)) in cases.into_iter().enumerate() {
        let len = pieces.iter().sum();
        let all = [(heads, 1), (shared, 2), (shared, 3)]
            .map(|(heads, seed)| input([batch, len, heads, width], seed, device) * 2.0);
        let expected = plain_attention(&all);
        for (is_half, tolerance) in [(false, 1e-5), (true, 1e-3)] {
            let mut cache = KeyValueCache::with_capacity([0, 30][case % 2])
                .with_half_floats(is_half && device.supports_dtype(DType::F16));
            let contexts = pieces.iter().map(|&count| {
                let first = cache.len();
                let [queries, keys, new] = all
                    .clone()
                    .map(|all| all.slice(s![.., first..first + count]));
                cache.attend(queries, keys, new)
            });
            let contexts = flat(Tensor::cat(contexts.collect(), 1));
            assert_within(&contexts, &expected, tolerance);
        }
    }
}

#[test]
fn a_clone_of_a_cache_goes_its_own_way() {
    let device = &Device::default();
    let attend = |cache: &mut KeyValueCache, seed| {
        let new = input([1, 1, 1, 16], seed, device);
        flat(cache.attend(new.clone(), new.clone(), new))
    };
    let after = |forks: bool| {
        let mut cache = KeyValueCache::with_capacity(8);
        attend(&mut cache, 1);
        let mut fork = cache.clone();
        attend(&mut cache, 2);
        if forks {
            attend(&mut fork, 3);
        }
        attend(&mut cache, 4)
    };
    assert_eq!(after(true), after(false));
}

#[test]
#[cfg(feature = "flex")]
fn a_cache_refuses_other_shapes_and_stays_as_it_was() {
    let (device, mut cache) = (&Device::flex(), KeyValueCache::default());
    let mut attend = |batch, heads| {
        let new = input([batch, 1, 2, 4], 1, device);
        cache.attend(input([batch, 1, heads, 4], 2, device), new.clone(), new)
    };
    attend(2, 2);
    assert_mentions(panic_of(|| attend(2, 3)), &["KeyValueCache", "do not fit"]);
    assert_mentions(panic_of(|| attend(1, 2)), &["another batch"]);
    let wide = input([2, 1, 2, 4], 1, device).cast(DType::F64);
    assert_mentions(
        panic_of(|| cache.attend(wide.clone(), wide.clone(), wide)),
        &["f64", "f32"],
    );
    assert_eq!(cache.len(), 1);
}

/// In f64 the twins use Burn's ops, and take so many queries in bands.
#[test]
#[cfg(feature = "flex")]
fn bands_of_queries_give_what_the_kernel_does() {
    let all = [1, 2, 3].map(|seed| input([1, 4100, 1, 1], seed, &Device::flex()));
    let [kernel, bands] = [DType::F32, DType::F64].map(|dtype| {
        let [queries, keys, new] = all.clone().map(|all| all.cast(dtype));
        flat(
            KeyValueCache::default()
                .attend(queries, keys, new)
                .cast(DType::F32),
        )
    });
    assert_within(&kernel, &bands, 1e-5);
}

fn masks_hide_what_they_hide_in_burn(device: &Device) {
    const KEYS: usize = 140;
    let places = |len: usize| Tensor::<1, Int>::arange(0..len as i64, device);
    // The first sequence is all padding, and the others hide whole blocks at their start or their end.
    let hidden = [0..KEYS, 0..70, 50..KEYS]
        .map(|keys| Vec::from_iter((0..KEYS).map(|key| keys.contains(&key))));
    let pad = Tensor::<2, Bool>::from_data(TensorData::new(hidden.concat(), [3, KEYS]), device);
    for (len, is_quiet, min_float) in [
        (70, false, -1e4),
        (70, true, -2.0),
        (2, true, -1e4),
        (2, false, -2.0),
    ] {
        let config = MultiHeadAttentionConfig::new(32, 2).with_quiet_softmax(is_quiet);
        let float = config.with_min_float(min_float).init(device);
        let mut twin = twins::MultiHeadAttention::from(float.clone());
        Plan::new(None).apply(&mut twin).unwrap();
        let (query, key) = (
            input([3, len, 32], 1, device) * 3.0,
            input([3, KEYS, 32], 2, device) * 3.0,
        );
        let later =
            (places(KEYS).reshape([1, 1, KEYS]) - places(len).reshape([1, len, 1])).greater_elem(9);
        for mask in [later, input([3, len, KEYS], 3, device).greater_elem(0.3)] {
            let burns = attention::MhaInput::new(query.clone(), key.clone(), key.clone());
            let burns = burns
                .mask_pad(pad.clone())
                .mask_attn(mask.clone().expand([3, len, KEYS]));
            let own = twins::MhaInput::new(query.clone(), key.clone(), key.clone());
            let context = twin.forward_context(own.mask_pad(pad.clone()).mask_attn(mask));
            assert_within(&flat(context), &flat(float.forward(burns).context), 1e-5);
        }
    }
}

#[test]
#[cfg(feature = "flex")]
fn a_large_batch_is_cut_and_threads_change_no_bit() {
    let device = &Device::flex();
    let float = TransformerEncoderConfig::new(256, 8, 2, 1).init(device);
    let mut twin = twins::TransformerEncoder::from(float.clone());
    Plan::default().freeze(&mut twin).unwrap();
    let (x, pad) = (
        input([41, 10, 256], 1, device),
        input([41, 10], 2, device).greater_elem(0.5),
    );
    let on_threads = |threads| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build();
        let input = twins::TransformerEncoderInput::new(x.clone()).mask_pad(pad.clone());
        pool.unwrap().install(|| flat(twin.forward(input)))
    };
    let cut = on_threads(1);
    assert_eq!(cut, on_threads(3));
    let burns = float.forward(transformer::TransformerEncoderInput::new(x).mask_pad(pad));
    assert_within(&cut, &flat(burns), 0.01);
}

fn activations_and_the_norm_are_burns(device: &Device) {
    let sweep = Vec::from_iter(
        (-1200..=1200)
            .map(|step| step as f32 / 100.0)
            .chain([1e4, -1e4]),
    );
    let x = tensor(&sweep, [sweep.len()], device);
    for approximate in [false, true] {
        let float = nn::Gelu { approximate };
        let own = flat(twins::Gelu::from(float.clone()).forward(x.clone()));
        for ((own, burns), x) in own
            .into_iter()
            .zip(flat(float.forward(x.clone())))
            .zip(&sweep)
        {
            assert!(
                (own - burns).abs() <= 1e-6 * x.abs().max(1.0),
                "{x} gives {own}, not {burns}"
            );
        }
    }
    assert_eq!(flat(x), sweep, "a shared input must stay as it is");

    let x = input([2, 37, 3], 1, device).swap_dims(1, 2) * 20.0;
    let mut norm = RmsNormConfig::new(37).init(device);
    norm.gamma = Param::from_tensor(input([37], 2, device));
    let own = twins::RmsNorm::from(norm.clone()).forward(x.clone());
    assert_within(&flat(own), &flat(norm.forward(x.clone())), 1e-6);

    let float = SwiGluConfig::new(37, 21).init(device);
    let mut twin = twins::SwiGlu::from(float.clone());
    Plan::new(None).apply(&mut twin).unwrap();
    assert_within(
        &flat(twin.forward(x.clone())),
        &flat(float.forward(x)),
        1e-5,
    );
}

fn halves_turn_by_their_position(device: &Device) {
    let (frequencies, heads) = ([1.0, 0.3, 0.01], input([2, 4, 2, 6], 1, device));
    let turned = flat(RotaryHalves::new(&frequencies, 5..9, device).apply(heads.clone()));
    let mut expected = flat(heads);
    for (index, head) in expected.chunks_mut(6).enumerate() {
        for (pair, frequency) in frequencies.iter().enumerate() {
            let (a, b) = (head[pair], head[pair + 3]);
            let angle = b.atan2(a) + (5 + index / 2 % 4) as f32 * frequency;
            (head[pair], head[pair + 3]) = (a.hypot(b) * angle.cos(), a.hypot(b) * angle.sin());
        }
    }
    assert_within(&turned, &expected, 1e-5);
    let none =
        RotaryHalves::new(&frequencies, 3..3, device).apply(Tensor::zeros([1, 0, 2, 6], device));
    assert_eq!(none.dims(), [1, 0, 2, 6]);
}

#[test]
#[cfg(feature = "flex")]
fn a_hidden_score_may_be_beyond_f32() {
    struct Widen;
    impl burn::module::ModuleMapper for Widen {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            param.map(|values| values.cast(DType::F64))
        }
    }
    let (device, config) = (
        &Device::flex(),
        MultiHeadAttentionConfig::new(4, 2).with_min_float(-1e100),
    );
    let twin = twins::MultiHeadAttention::from(config.init(device).map(&mut Widen));
    let all_hidden = Tensor::<2>::zeros([1, 3], device).equal_elem(0.0);
    let input = twins::MhaInput::self_attn(input([1, 3, 4], 1, device).cast(DType::F64));
    let weights = twin.forward(input.mask_pad(all_hidden)).weights;
    assert_within(&flat(weights.cast(DType::F32)), &[1.0 / 3.0; 18], 1e-6);
}

#[test]
#[cfg(feature = "flex")]
fn nan_is_never_lost() {
    let device = &Device::flex();
    for approximate in [false, true] {
        let gelu = twins::Gelu::from(nn::Gelu { approximate });
        assert!(flat(gelu.forward(tensor(&[f32::NAN], [1], device)))[0].is_nan());
    }
    for (len, spoilt) in [(2, 0), (2, 1), (20, 0), (20, 1), (20, 2)] {
        let mut all = [1, 2, 3].map(|seed| input([1, len, 1, 16], seed, device));
        let position = if spoilt == 0 { len - 1 } else { 0 };
        all[spoilt] = all[spoilt]
            .clone()
            .slice_fill(s![.., position, .., 0], f32::NAN);
        let [queries, keys, new] = all;
        let context = flat(KeyValueCache::default().attend(queries, keys, new));
        assert!(context[(len - 1) * 16].is_nan(), "{len}, {spoilt}");
    }
}

#[test]
fn gradients_pass_through_a_cache() {
    let device = &Device::default().autodiff();
    let gradient_in = |pieces: &[std::ops::Range<usize>]| {
        let (x, mut cache) = (
            input([1, 5, 2, 4], 1, device).require_grad(),
            KeyValueCache::with_capacity(4),
        );
        let contexts = pieces.iter().map(|piece| {
            let new = x.clone().narrow(1, piece.start, piece.len());
            cache.attend(new.clone(), new.clone(), new)
        });
        let loss = Tensor::cat(contexts.collect(), 1).square().sum();
        flat(x.grad(&loss.backward()).unwrap())
    };
    assert_within(
        &gradient_in(&[0..2, 2..3, 3..5]),
        &gradient_in(std::slice::from_ref(&(0..5))),
        1e-5,
    );
}

#[test]
#[cfg(feature = "flex")]
fn an_activation_in_a_product_has_the_bits_of_one_after_it() {
    let device = &Device::flex();
    let mut gated = twins::SwiGlu::from(SwiGluConfig::new(200, 333).with_bias(true).init(device));
    Plan::default().freeze(&mut gated).unwrap();
    let gelu = twins::Gelu::from(nn::Gelu::new());
    // These go in one block, in cuts of the channels, and in even and uneven bands.
    for (threads, rows) in [(1, 1), (1, 501), (3, 40), (2, 96), (3, 777)] {
        let (x, pool) = (
            input([rows, 200], 1, device),
            rayon::ThreadPoolBuilder::new().num_threads(threads),
        );
        let (fused, product) = pool.build().unwrap().install(|| {
            (
                gelu.after(&gated.linear_inner, x.clone()),
                gated.forward(x.clone()),
            )
        });
        let by_row = |layer: &twins::Linear| {
            Tensor::cat(
                x.clone()
                    .iter_dim(0)
                    .map(|row| layer.forward(row))
                    .collect(),
                0,
            )
        };
        let [gates, factors] = [&gated.linear_inner, &gated.linear_outer].map(by_row);
        assert_eq!(flat(fused), flat(gelu.forward(gates.clone())));
        let expected = burn::tensor::activation::silu(gates) * factors;
        assert_within(&flat(product), &flat(expected), 1e-5);
    }
}
