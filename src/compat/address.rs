//! Tells the clones of a `Param` from tensors that only have its id.

use burn::module::{Param, Parameter};

/// Clones of a `Param` have the same address, until either is mapped. The call draws a lazy tensor.
pub(crate) fn address_of<T: Parameter>(param: &Param<T>) -> usize {
    std::ptr::from_ref::<T>(param).addr()
}

#[cfg(feature = "flex")]
#[test]
fn clones_share_an_address_until_one_is_mapped() {
    use burn::tensor::{Device, Tensor};

    let param = Param::from_tensor(Tensor::<1>::ones([1], &Device::flex().autodiff()));
    assert_eq!(address_of(&param), address_of(&param.clone()));
    assert_ne!(
        address_of(&param),
        address_of(&param.clone().map(|same| same))
    );
}
