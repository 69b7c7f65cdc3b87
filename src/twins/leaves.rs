//! The two twins that hold weights.

use burn::module::{Content, Module, ModuleDisplayDefault, Param};
use burn::nn;
use burn::tensor::{Int, Tensor};

use super::layer::Layer;
use crate::nn::Rounded;
use crate::nn::modules::{display_on_one_line, module_like_its_field};
use crate::ops::SharedInput;
use crate::{LinearPrecision, QuantizedLinear};

/// The twin of [`nn::Linear`]. It starts as a default [`QuantizedLinear`], and a
/// [`Plan`](super::Plan) can freeze it in place.
#[derive(Clone, Debug)]
pub struct Linear(pub(super) Layer);

impl Linear {
    /// Maps `[.., d_input]` to `[.., d_output]`.
    ///
    /// # Panics
    ///
    /// As [`QuantizedLinear::forward`] does.
    #[track_caller]
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        self.0.forward(input)
    }

    /// What each of `layers` makes of `input`. Frozen layers that [share an input](super::share_input) round it once.
    ///
    /// # Panics
    ///
    /// As [`forward`](Self::forward) does.
    #[track_caller]
    pub fn forward_all<const D: usize, const N: usize>(
        layers: [&Self; N],
        input: Tensor<D>,
    ) -> [Tensor<D>; N] {
        let input = SharedInput::new(input);
        layers.map(|layer| layer.0.forward_shared(&input))
    }

    /// What the layer multiplies, or `None` for floats.
    pub fn precision(&self) -> Option<LinearPrecision> {
        self.0.precision()
    }

    /// The float weights, of shape `[d_input, d_output]`, unless the layer is frozen.
    pub fn weight(&self) -> Option<&Param<Tensor<2>>> {
        self.0.float_weight()
    }
}

impl From<nn::Linear> for Linear {
    fn from(floats: nn::Linear) -> Self {
        QuantizedLinear::from(floats).into()
    }
}

impl From<QuantizedLinear> for Linear {
    fn from(layer: QuantizedLinear) -> Self {
        Self(Layer::new(layer.0))
    }
}

/// The twin of [`nn::Embedding`], which can also be a model's tied output layer. Its integers are
/// always rotated or in blocks.
#[derive(Clone, Debug)]
pub struct Embedding(Layer);

impl Embedding {
    /// Maps ids of `[batch, len]` to their rows, `[batch, len, d_model]`.
    ///
    /// They have the type of the float table, even once it is frozen.
    ///
    /// # Panics
    ///
    /// If the ids are on another device, or on a CPU if one is out of range. A GPU gives a row of NaN.
    #[track_caller]
    pub fn forward(&self, ids: Tensor<2, Int>) -> Tensor<3> {
        self.0.look_up(ids)
    }

    /// The tied output layer: maps `[.., d_model]` to its product with every row.
    ///
    /// # Panics
    ///
    /// As [`QuantizedLinear::forward`] does.
    #[track_caller]
    pub fn logits<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        self.0.forward(input)
    }

    /// What the table holds, or `None` for floats.
    pub fn precision(&self) -> Option<LinearPrecision> {
        self.0.precision()
    }

    /// The float table, of shape `[n_embedding, d_model]`, unless it is frozen.
    pub fn weight(&self) -> Option<&Param<Tensor<2>>> {
        self.0.float_weight()
    }
}

impl From<nn::Embedding> for Embedding {
    fn from(nn::Embedding { weight }: nn::Embedding) -> Self {
        let floats = nn::Linear { weight, bias: None };
        Self(Layer::new(Rounded::new(
            floats,
            true,
            LinearPrecision::default(),
        )))
    }
}

macro_rules! leaf_module {
    ($leaf:ident, $inputs:literal, $outputs:literal) => {
        module_like_its_field!($leaf);
        display_on_one_line!($leaf);

        impl ModuleDisplayDefault for $leaf {
            fn content(&self, content: Content) -> Option<Content> {
                let [inputs, outputs] = self.0.dims();
                let content = content
                    .set_top_level_type(stringify!($leaf))
                    .add($inputs, &inputs)
                    .add($outputs, &outputs)
                    .add_debug_attribute("precision", &self.precision());
                Some(content.add("frozen", &self.weight().is_none()))
            }

            fn num_params(&self) -> usize {
                Module::num_params(self)
            }
        }
    };
}

leaf_module!(Linear, "d_input", "d_output");
leaf_module!(Embedding, "d_model", "n_embedding");
