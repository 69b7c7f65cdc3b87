//! Scaled dot-product attention on `[batch, heads, positions, width]`.

use std::ops::Range;

use burn::nn::Dropout;
#[cfg(feature = "flex")]
use burn::tensor::DType;
use burn::tensor::activation::{quiet_softmax, softmax};
use burn::tensor::{Bool, Int, Tensor};

use crate::layout::Scoring;
use crate::ops::flat::cast;

/// In Burn's ops, the queries go in bands of about so many scores.
const MOST_SCORES: usize = 1 << 24;

#[derive(Clone, Debug, Default)]
pub(crate) struct Masks {
    /// `[batch, keys]`.
    pub pad: Option<Tensor<2, Bool>>,
    /// `[batch, queries, keys]`.
    pub attn: Option<Tensor<3, Bool>>,
}

impl Masks {
    /// Returns the masks of the queries from `first` on.
    pub fn for_queries_from(&self, first: usize) -> Self {
        self.for_queries(first..usize::MAX)
    }

    fn for_queries(&self, queries: Range<usize>) -> Self {
        let rows = |mask: Tensor<3, Bool>| match mask.dims()[1] {
            // A mask of one row serves all queries.
            1 => mask,
            len => mask.narrow(1, queries.start, len.min(queries.end) - queries.start),
        };
        Self {
            pad: self.pad.clone(),
            attn: self.attn.clone().map(rows),
        }
    }

    pub(super) fn fit(&self, batch: usize) -> bool {
        self.all().all(|mask| [1, batch].contains(&mask.dims()[0]))
    }

    pub(super) fn for_sequences(&self, sequences: Range<usize>) -> Self {
        fn own<const D: usize>(mask: Tensor<D, Bool>, sequences: &Range<usize>) -> Tensor<D, Bool> {
            match mask.dims()[0] {
                1 => mask,
                _ => mask.narrow(0, sequences.start, sequences.len()),
            }
        }
        Self {
            pad: self.pad.clone().map(|mask| own(mask, &sequences)),
            attn: self.attn.clone().map(|mask| own(mask, &sequences)),
        }
    }

    fn all(&self) -> impl Iterator<Item = Tensor<3, Bool>> {
        let pad = self.pad.clone().map(|mask| mask.unsqueeze_dim(1));
        pad.into_iter().chain(self.attn.clone())
    }
}

/// Keys and values may have fewer heads than the queries. Neighbouring heads then share one.
pub(crate) struct Attention<'a> {
    pub dropout: Option<&'a Dropout>,
    pub scoring: Scoring,
}

impl Attention<'_> {
    /// Returns `[batch, queries, heads * width]`. Without autodiff it never holds all scores at once.
    #[track_caller]
    pub fn context(&self, queries: Tensor<4>, keys: [Tensor<4>; 2], masks: &Masks) -> Tensor<3> {
        let ([batch, heads, len, _], seen) = (queries.dims(), self.check(&queries, &keys, masks));
        #[cfg(feature = "flex")]
        if super::has_kernels(&queries)
            && keys.iter().all(|kept| {
                super::is_plain_flex(kept) && [DType::F32, DType::F16].contains(&kept.dtype())
            })
        {
            return self.by_kernel(queries, keys, masks);
        }
        let keys = keys.map(|kept| cast(kept, queries.dtype()));
        let band = (MOST_SCORES / (batch * heads * seen).max(1)).max(1);
        // A backward pass would keep every band.
        if len <= band || queries.is_autodiff() {
            return self.with_weights(queries, keys, masks).0;
        }
        let context = |first: usize| {
            let end = len.min(first + band);
            let (queries, masks) = (
                queries.clone().narrow(2, first, end - first),
                masks.for_queries(first..end),
            );
            let seen = if self.scoring.is_causal {
                seen - (len - end)
            } else {
                seen
            };
            self.with_weights(
                queries,
                keys.clone().map(|all| all.narrow(2, 0, seen)),
                &masks,
            )
            .0
        };
        Tensor::cat((0..len).step_by(band).map(context).collect(), 1)
    }

    /// Returns the context, and the weights as `[batch, heads, queries, keys]`.
    #[track_caller]
    pub fn with_weights(
        &self,
        queries: Tensor<4>,
        keys: [Tensor<4>; 2],
        masks: &Masks,
    ) -> (Tensor<3>, Tensor<4>) {
        let ([batch, heads, len, width], seen) =
            (queries.dims(), self.check(&queries, &keys, masks));
        let ([keys, values], device) = (keys, queries.device());
        // The heads that share keys become more rows of one product.
        let shared = keys.dims()[1];
        let grouped =
            |all: Tensor<4>, last| all.reshape([batch, shared, heads / shared * len, last]);
        let scores = grouped(queries, width).matmul(keys.transpose()) / (width as f32).sqrt();
        let mut scores = scores.reshape([batch, heads, len, seen]);
        for mask in masks.all() {
            scores = scores.mask_fill(mask.unsqueeze_dim(1), self.scoring.min_float);
        }
        if self.scoring.is_causal && len > 1 {
            let places =
                |first: usize| Tensor::<1, Int>::arange(first as i64..seen as i64, &device);
            let gaps =
                places(0).reshape([1, 1, 1, seen]) - places(seen - len).reshape([1, 1, len, 1]);
            scores = scores.mask_fill(gaps.greater_elem(0), f32::NEG_INFINITY);
        }
        let weights = match self.scoring.is_quiet {
            true => quiet_softmax(scores, 3),
            false => softmax(scores, 3),
        };
        let weights =
            (self.dropout.iter()).fold(weights, |weights, dropout| dropout.forward(weights));
        let context = grouped(weights.clone(), seen).matmul(values);
        let context = context.reshape([batch, heads, len, width]).swap_dims(1, 2);
        (context.reshape([batch, len, heads * width]), weights)
    }

    /// Returns the number of keys.
    #[track_caller]
    fn check(&self, queries: &Tensor<4>, [keys, values]: &[Tensor<4>; 2], masks: &Masks) -> usize {
        let ([batch, heads, len, width], [_, shared, seen, _]) = (queries.dims(), keys.dims());
        assert!(
            [keys.dims(), values.dims()] == [[batch, shared, seen, width]; 2]
                && heads.is_multiple_of(shared)
                && (len <= seen || !self.scoring.is_causal),
            "attention: queries {:?}, keys {:?} and values {:?} do not fit",
            queries.dims(),
            keys.dims(),
            values.dims(),
        );
        for dims in masks.all().map(|mask| mask.dims()) {
            let mut sizes = dims.into_iter().zip([batch, len, seen]);
            assert!(
                sizes.all(|(own, wanted)| own == wanted || own == 1),
                "attention: a mask of {dims:?} does not fit {batch} sequences of {len} queries and {seen} keys"
            );
        }
        seen
    }

    #[cfg(feature = "flex")]
    fn by_kernel(
        &self,
        queries: Tensor<4>,
        [keys, values]: [Tensor<4>; 2],
        masks: &Masks,
    ) -> Tensor<3> {
        use crate::backends::TransformerOps;

        let on_host = |mask: Tensor<3, Bool>| {
            let dims = [mask.dims()[0], mask.dims()[1], keys.dims()[2]];
            let is_hidden = mask
                .expand(dims)
                .try_into_vec_as()
                .expect("a mask has booleans");
            crate::layout::Mask { is_hidden, dims }
        };
        let masks = masks.all().map(on_host).collect();
        let [queries, keys, values] = [queries, keys, values].map(Tensor::into_dispatch);
        Tensor::from_dispatch(burn::backend::Dispatch::attend(
            queries,
            keys,
            values,
            masks,
            self.scoring,
        ))
    }
}
