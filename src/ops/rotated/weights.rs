use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::RangeFrom;

use burn::backend::{Dispatch, DispatchTensor};
use burn::tensor::{DType, Device, Int, Tensor, TensorData};

use super::masked::{self, Spoilt};
use crate::Result;
use crate::backends::{RotatedOps, check_support, len_limit};
use crate::compat::device::moved;
use crate::layout::{Encoding, Precision, Product, Rotation, Width};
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
    /// [Masked](masked) weights are not rotated, and of their terms only the spreads are not zero.
    is_masked: bool,
    /// A hash of the direction and the spreads, if the host has seen them. Weights with equal keys round an input alike.
    input_key: Option<u64>,
}

impl RotatedWeights {
    /// `dims` are the inputs, then the output channels.
    pub fn check([len, channels]: [usize; 2], device: &Device) -> Result<()> {
        check_weights(device, Precision::F32, [len, channels])?;
        let padded_len = Rotation { len }.padded_len();
        check_support(device, Precision::F32, padded_len.saturating_mul(channels))
    }

    /// `matrix` has a column for each channel, and no autodiff. Unless told whether it is masked, this
    /// waits for the device.
    pub fn encode(matrix: Tensor<2>, is_masked: Option<bool>) -> Result<Self> {
        Self::check(matrix.dims(), &matrix.device())?;
        let matrix = convert(matrix, DType::F32);
        // As after any op, a failure then shows where the result is read, so a step or a save can report it.
        // Should the device recover, NaN is safer than a guess at the form.
        let failing =
            |Spoilt(spoilt)| Self::rotated(matrix.clone() + (spoilt.sum() * f32::NAN).unsqueeze());
        match is_masked {
            Some(true) => return Self::masked(matrix),
            Some(false) => return Ok(Self::rotated(matrix)),
            None => match masked::has_mask(&matrix) {
                Ok(true) => {}
                Ok(false) => return Ok(Self::rotated(matrix)),
                Err(spoilt) => return Ok(failing(spoilt)),
            },
        }
        let forms = [Self::masked(matrix.clone())?, Self::rotated(matrix.clone())];
        let [plain, rotated] = (forms.each_ref()).map(|form| [form.codes.scales(), form.spreads()]);
        let [masked_form, rotated_form] = forms;
        Ok(match masked::is_as_exact(matrix.clone(), plain, rotated) {
            Ok(true) => masked_form,
            Ok(false) => rotated_form,
            Err(spoilt) => failing(spoilt),
        })
    }

    fn rotated(matrix: Tensor<2>) -> Self {
        let terms = Dispatch::weight_terms(matrix.clone().into_dispatch());
        Self::under(Tensor::from_dispatch(terms), matrix)
    }

    /// Rounds what `terms` leave of `matrix`.
    pub(super) fn under(terms: Tensor<1>, matrix: Tensor<2>) -> Self {
        let ([len, channels], matrix) = (matrix.dims(), matrix.into_dispatch());
        let rotation = Rotation { len };
        let (packed, scales) =
            Dispatch::pack_rotated_weights(matrix, terms.clone().into_dispatch());
        let (packed, scales) = (Tensor::from_dispatch(packed), Tensor::from_dispatch(scales));
        let dims = [rotation.padded_len(), channels];
        Self {
            codes: PackedWeights::unbiased(packed, scales, dims, Width::I8, Precision::F32),
            terms,
            rotation,
            is_masked: false,
            input_key: None,
        }
    }

    fn masked(matrix: Tensor<2>) -> Result<Self> {
        let ([len, channels], (matrix, spreads)) = (matrix.dims(), masked::evened(matrix));
        let zeros = Tensor::zeros([channels + len], (&matrix.device(), DType::F32));
        let (rotation, encoding) = (Rotation { len }, Encoding::PerLine(Width::I8));
        let codes = PackedWeights::encode(matrix, encoding, Precision::F32)?;
        Ok(Self {
            codes: codes.with_len(rotation.padded_len()),
            terms: Tensor::cat(vec![zeros, spreads], 0),
            rotation,
            is_masked: true,
            input_key: None,
        })
    }

    pub fn zeros([len, channels]: [usize; 2], device: &Device) -> Result<Self> {
        let (device, rotation) = (&device.clone().without_autodiff(), Rotation { len });
        Self::check([len, channels], device)?;
        Ok(Self {
            codes: PackedWeights::zeros([rotation.padded_len(), channels], Width::I8, device)?,
            terms: Tensor::zeros([channels + 2 * len], (device, DType::F32)),
            rotation,
            is_masked: false,
            input_key: None,
        })
    }

    pub fn is_masked(&self) -> bool {
        self.is_masked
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
        let mut bits = Vec::from_iter(download_bits(self.terms.clone())?.iter::<i32>());
        // Both forms must have the same tensors, or one could not be loaded or sent into the other.
        let sign = if self.is_masked { i32::MIN } else { 0 };
        for spread in &mut bits[self.place_of_spreads()] {
            *spread = *spread & i32::MAX | sign;
        }
        Ok(TensorData::new(bits, [self.terms_len()]))
    }

    #[track_caller]
    pub fn with_term_bits(self, bits: TensorData) -> Self {
        let mut bits = Vec::from_iter(fitted(bits, &[self.terms_len()], DType::I32).iter::<i32>());
        let spreads = &mut bits[self.place_of_spreads()];
        let is_masked = spreads.iter().all(|spread| spread.is_negative());
        spreads.iter_mut().for_each(|spread| *spread &= i32::MAX);
        let bytes = bytemuck::cast_slice(&bits).to_vec();
        let of_inputs = &bits[self.dims()[1]..];
        Self {
            terms: upload(bytes, DType::F32, &self.codes.device()),
            is_masked,
            input_key: (!is_masked)
                .then(|| BuildHasherDefault::<DefaultHasher>::new().hash_one(of_inputs)),
            ..self
        }
    }

    pub(super) fn input_key(&self) -> Option<u64> {
        self.input_key
    }

    fn spreads(&self) -> Tensor<1> {
        self.terms.clone().slice(self.place_of_spreads())
    }

    fn place_of_spreads(&self) -> RangeFrom<usize> {
        self.terms_len() - self.rotation.len..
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
            ..*self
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
                !self.is_masked,
            ))
        })
    }

    /// Maps the last dimension of `input` to the channels. The result has the input's type, and no
    /// autodiff.
    #[track_caller]
    pub fn multiply<const D: usize>(&self, operation: &str, input: Tensor<D>) -> Result<Tensor<D>> {
        product_of(operation, input, (self.dims(), &self.terms), |input| {
            if self.is_masked {
                let evened = input * self.spreads().unsqueeze();
                let codes = self.codes.clone().with_len(self.rotation.len);
                return codes.multiply(operation, evened, Product::FLOAT_INPUT);
            }
            let limit = len_limit(&input.device());
            Ok(in_row_bands(input, self.codes.dims(), limit, |input| {
                let [packed, scales, terms, bias] = self.dispatched();
                Dispatch::multiply_rotated(input, packed, scales, terms, bias)
            }))
        })
    }
}
