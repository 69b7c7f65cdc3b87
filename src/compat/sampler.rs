//! Recognises Burn's sampler.

/// Whether the dataset `D` is or wraps a `SamplerDataset`, which ignores the index that it is asked for.
pub(crate) fn is_sampler<D>() -> bool {
    std::any::type_name::<D>().contains("SamplerDataset")
}

#[test]
fn a_sampler_is_known_by_its_name_and_ignores_the_index() {
    use burn::data::dataset::{Dataset, InMemDataset, transform::SamplerDataset};

    type Plain = InMemDataset<u8>;
    assert!(is_sampler::<std::sync::Arc<SamplerDataset<Plain, u8>>>() && !is_sampler::<Plain>());
    let sampler = SamplerDataset::without_replacement(Plain::new(vec![1, 2]), 2);
    assert_ne!(sampler.get(0).unwrap(), sampler.get(0).unwrap());
}
