use burn::backend::{Dispatch, DispatchTensor};
use burn::tensor::{DType, Device, Int, Tensor, TensorData};

use crate::Result;
use crate::backends::{RotatedOps, check_support, len_limit};
use crate::compat::device::moved;
use crate::layout::{Precision, Rotation, Width};
use crate::ops::PackedWeights;
use crate::ops::flat::upload;
use crate::ops::integer::operands::{check_weights, convert, download_bits, fitted, product_of};
use crate::ops::integer::{in_id_bands, in_row_bands};

/// Int8 weights with a scale for each channel, which were rounded after a [`Rotation`]. They are not empty.
#[derive(Clone, Debug)]
pub(crate) struct RotatedWeights {
    /// It has as many inputs as a padded line.
    codes: PackedWeights,
    terms: Tensor<1>,
    rotation: Rotation,
}

impl RotatedWeights {
    /// `dims` are the inputs, then the output channels.
    pub fn check([len, channels]: [usize; 2], device: &Device) -> Result<()> {
        check_weights(device, Precision::F32, [len, channels])?;
        let padded_len = Rotation { len }.padded_len();
        check_support(device, Precision::F32, padded_len.saturating_mul(channels))
    }

    /// `matrix` has a column for each channel, and no autodiff.
    pub fn encode(matrix: Tensor<2>) -> Result<Self> {
        let [len, channels] = matrix.dims();
        Self::check([len, channels], &matrix.device())?;
        let (matrix, rotation) = (
            convert(matrix, DType::F32).into_dispatch(),
            Rotation { len },
        );
        let terms = Dispatch::weight_terms(matrix.clone());
        let (packed, scales) = Dispatch::pack_rotated_weights(matrix, terms.clone());
        let (packed, scales) = (Tensor::from_dispatch(packed), Tensor::from_dispatch(scales));
        let dims = [rotation.padded_len(), channels];
        Ok(Self {
            codes: PackedWeights::unbiased(packed, scales, dims, Width::I8, Precision::F32),
            terms: Tensor::from_dispatch(terms),
            rotation,
        })
    }

    pub fn zeros([len, channels]: [usize; 2], device: &Device) -> Result<Self> {
        let (device, rotation) = (&device.clone().without_autodiff(), Rotation { len });
        Self::check([len, channels], device)?;
        Ok(Self {
            codes: PackedWeights::zeros([rotation.padded_len(), channels], Width::I8, device)?,
            terms: Tensor::zeros([channels + 2 * len], (device, DType::F32)),
            rotation,
        })
    }

    pub fn dims(&self) -> [usize; 2] {
        [self.rotation.len, self.codes.dims()[1]]
    }

    /// The codes, with their scales and the bias.
    pub fn packed(&self) -> &PackedWeights {
        &self.codes
    }

    pub fn with_packed(self, change: impl FnOnce(PackedWeights) -> PackedWeights) -> Self {
        let codes = change(self.codes);
        Self { codes, ..self }
    }

    pub fn terms_len(&self) -> usize {
        self.terms.dims()[0]
    }

    /// The bit patterns of the terms, as i32. Waits for the device.
    pub fn term_bits(&self) -> Result<TensorData> {
        download_bits(self.terms.clone())
    }

    #[track_caller]
    pub fn with_term_bits(self, bits: TensorData) -> Self {
        let bits = fitted(bits, &[self.terms_len()], DType::I32);
        let terms = upload(bits.as_bytes().to_vec(), DType::F32, &self.codes.device());
        Self { terms, ..self }
    }

    pub fn to_device(&self, device: &Device) -> Result<Self> {
        let device = &device.clone().without_autodiff();
        if *device == self.codes.device() {
            return Ok(self.clone());
        }
        Self::check(self.dims(), device)?;
        Ok(Self {
            codes: self.codes.to_device(device)?,
            terms: moved(self.terms.clone(), device)?,
            rotation: self.rotation,
        })
    }

    /// The codes, the scales, the terms and the bias, as ops take them.
    pub fn dispatched(&self) -> [DispatchTensor; 4] {
        let [packed, scales, bias] = self.codes.dispatched();
        [packed, scales, self.terms.clone().into_dispatch(), bias]
    }

    /// Returns a row of weights for each id in `wanted`, which is on this device and not empty.
    pub fn decode(&self, wanted: Tensor<1, Int>) -> Tensor<2> {
        in_id_bands(wanted, self.rotation.padded_len(), |wanted| {
            let [packed, scales, terms, _] = self.dispatched();
            Tensor::from_dispatch(Dispatch::decode_rotated(
                wanted.into_dispatch(),
                packed,
                scales,
                terms,
            ))
        })
    }

    /// Maps the last dimension of `input` to the channels. The result has the input's type, and no
    /// autodiff.
    #[track_caller]
    pub fn multiply<const D: usize>(&self, operation: &str, input: Tensor<D>) -> Result<Tensor<D>> {
        product_of(operation, input, (self.dims(), &self.terms), |input| {
            let limit = len_limit(&input.device());
            Ok(in_row_bands(input, self.codes.dims(), limit, |input| {
                let [packed, scales, terms, bias] = self.dispatched();
                Dispatch::multiply_rotated(input, packed, scales, terms, bias)
            }))
        })
    }
}
