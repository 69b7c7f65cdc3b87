//! `BertForSequenceClassification` of `transformers`, with a new pooler and a new head.

use burn::module::ParamGroup;
use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use burn_compress::twins::Peft;

use super::bert::Bert;

#[derive(Module, Debug)]
pub struct Classifier {
    bert: Bert,
    pooler: Linear,
    classifier: Linear,
}

impl Classifier {
    pub fn new(bert: Bert, labels: usize, device: &Device) -> Self {
        let linear = |outputs| LinearConfig::new(bert.width, outputs).init(device);
        Self {
            pooler: linear(bert.width),
            classifier: linear(labels),
            bert,
        }
    }

    /// What no file has, and so trains in full.
    pub fn head() -> ParamGroup {
        ParamGroup::from_any_predicates(vec!["pooler.", "classifier."])
    }

    /// The sentences are padded to the longest.
    pub fn logits(&self, sentences: &[&[u32]], device: &Device) -> Tensor<2> {
        let shape = [
            sentences.len(),
            sentences.iter().map(|ids| ids.len()).max().unwrap_or(0),
        ];
        let places = sentences
            .iter()
            .flat_map(|ids| (0..shape[1]).map(|at| ids.get(at)));
        let (ids, is_padding): (Vec<u32>, Vec<bool>) =
            places.map(|id| (*id.unwrap_or(&0), id.is_none())).unzip();
        let ids = Tensor::from_data(TensorData::new(ids, shape), device);
        let padding = Tensor::from_data(TensorData::new(is_padding, shape), device);
        let first: Tensor<2> = self
            .bert
            .states(ids, Some(padding))
            .narrow(1, 0, 1)
            .flatten(1, 2);
        self.classifier.forward(self.pooler.forward(first).tanh())
    }
}

pub fn peft() -> Peft<impl Fn(&str) -> String> {
    const NAMES: [(&str, &str); 9] = [
        (".layers.", ".layer."),
        ("mha.output", "attention.output.dense"),
        ("mha", "attention.self"),
        ("pwff.linear_inner", "intermediate.dense"),
        ("pwff.linear_outer", "output.dense"),
        ("bert.word_", "bert.embeddings.word_"),
        ("bert.position_", "bert.embeddings.position_"),
        ("bert.token_", "bert.embeddings.token_"),
        ("pooler", "bert.pooler.dense"),
    ];
    Peft::new(|path| {
        NAMES
            .iter()
            .fold(path.into(), |path: String, (own, theirs)| {
                path.replace(own, theirs)
            })
    })
}
