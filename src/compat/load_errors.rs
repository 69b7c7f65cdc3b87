//! Makes one of Burn's loaders fail, although `Module::map` cannot return an error.

use burn::module::{Module, ModuleMapper, Param, Parameter};
use burn::tensor::kind::Basic;
use burn::tensor::{Device, Shape, Tensor};

/// Asks `mapper` for two decoys that no file holds: `param` in another shape, and a tensor whose name
/// carries `reason`. A loader leaves both lazy, and reports them. Returns whether `mapper` is a loader.
pub(crate) fn fail_load<const D: usize, K: Basic + 'static>(
    mapper: &mut impl ModuleMapper,
    [name, container]: [&str; 2],
    param: &Param<Tensor<D, K>>,
    reason: &str,
) -> bool
where
    Tensor<D, K>: Parameter,
    Param<Tensor<D, K>>: Module,
{
    let (device, dims) = (param.lazy_device(), param.lazy_shape().dims::<D>());
    let mut stays_lazy = |name: &str| {
        let shape = Shape::new(dims.map(|len| len + 1));
        let make = move |device: &Device, _| Tensor::<D, K>::zeros(dims, device);
        let decoy = Param::uninitialized(param.id, make, device.clone(), false, shape);
        mapper.enter_module(name, container);
        let decoy = Module::map(decoy, mapper);
        mapper.exit_module(name, container);
        !decoy.is_initialized()
    };
    stays_lazy(name) && stays_lazy(&format!("{name} ({reason})"))
}

#[cfg(all(test, feature = "flex"))]
mod tests {
    use burn::tensor::Int;

    use super::*;

    /// The record of a frozen layer, with scales that will have too few bits.
    #[derive(Module, Debug)]
    struct Misfit {
        int8_codes_v1: Param<Tensor<2, Int>>,
        scale_bits: Param<Tensor<1, Int>>,
    }

    #[test]
    fn the_loader_reports_the_reason() {
        let (device, id) = (Device::flex(), burn::module::ParamId::new);
        let bytes = (&device, burn::tensor::DType::I8);
        let saved = Misfit {
            int8_codes_v1: Param::initialized(id(), Tensor::zeros([2, 4], bytes)),
            scale_bits: Param::initialized(id(), Tensor::zeros([2], bytes)),
        };
        let config = crate::QuantizedLinearConfig::new(4, 2).with_bias(false);
        let layer = config.init_frozen(&device);
        let error = layer.try_load_record(saved.into_record()).unwrap_err();
        assert!(error.to_string().contains("and must be i32"), "{error}");
    }
}
