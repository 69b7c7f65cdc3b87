//! Twins of Burn's modules, whose linear layers multiply integers.
//!
//! A twin has the name, the fields and the calls of its float module, is made from it with `into`,
//! and loads its files. So a model changes only its imports. A [`Plan`] then chooses each layer's
//! precision, and freezes the model.
//!
//! ```
//! use burn::nn::transformer::TransformerEncoderConfig;
//! use burn::prelude::*;
//! use burn_compress::twins::{Plan, TransformerEncoder, TransformerEncoderInput};
//!
//! let device = Device::default();
//! let mut encoder: TransformerEncoder = TransformerEncoderConfig::new(32, 64, 4, 1).init(&device).into();
//! Plan::default().freeze(&mut encoder)?;
//!
//! let input = TransformerEncoderInput::new(Tensor::ones([2, 5, 32], &device));
//! assert_eq!(encoder.forward(input).dims(), [2, 5, 32]);
//! # Ok::<(), burn_compress::Error>(())
//! ```

/// Converts Burn's module field by field. `each` names fields that hold several modules, or none.
/// `then` is a method that finishes the twin.
macro_rules! twin_of {
    ($float:ty => $twin:ty: $($field:ident),+ $(; each $many:ident)? $(=> then $finish:ident)?) => {
        impl From<$float> for $twin {
            fn from(float: $float) -> Self {
                Self {
                    $($field: float.$field.into(),)+
                    $($many: super::Twinned::twinned(float.$many),)?
                }
                $(.$finish())?
            }
        }
    };
}

mod adapter;
mod attention;
mod causal;
mod cross_attention;
mod decoder;
mod encoder;
mod errors;
mod feed_forward;
mod files;
mod form;
mod gates;
mod gru;
mod layer;
mod leaves;
mod lora;
mod lstm;
mod meter;
mod past;
mod peft;
mod plan;
mod pointwise;
mod rnn;
mod siblings;
mod slot;
mod tensors;
mod thaw;
pub(crate) mod waiting;

pub use attention::{MhaCache, MhaInput, MultiHeadAttention};
pub use causal::{KeyValueCache, RotaryHalves};
pub use cross_attention::{CrossAttention, CrossAttentionCache};
pub use decoder::{
    TransformerDecoder, TransformerDecoderAutoregressiveCache, TransformerDecoderInput,
    TransformerDecoderLayer, TransformerDecoderLayerAutoregressiveCache,
};
pub use encoder::{
    TransformerEncoder, TransformerEncoderAutoregressiveCache, TransformerEncoderInput,
    TransformerEncoderLayer, TransformerEncoderLayerAutoregressiveCache,
};
pub use errors::LayerError;
pub use feed_forward::{PositionWiseFeedForward, SwiGlu};
pub use files::load_frozen;
pub use gates::GateController;
pub use gru::{BiGru, Gru};
pub use leaves::{Embedding, Linear};
pub(crate) use lora::adapter_scales;
pub use lora::{add_lora, add_lora_with};
pub use lstm::{BiLstm, Lstm};
pub use peft::Peft;
pub use plan::Plan;
pub use pointwise::{Gelu, RmsNorm};
pub use rnn::{BiRnn, Rnn};
pub use siblings::share_input;
pub use thaw::thaw;
pub use waiting::mark_loaded;

trait Twinned<Twins> {
    fn twinned(self) -> Twins;
}

impl<Float, Twin: From<Float>> Twinned<Vec<Twin>> for Vec<Float> {
    fn twinned(self) -> Vec<Twin> {
        self.into_iter().map(Twin::from).collect()
    }
}

impl<Float, Twin: From<Float>> Twinned<Option<Twin>> for Option<Float> {
    fn twinned(self) -> Option<Twin> {
        self.map(Twin::from)
    }
}
