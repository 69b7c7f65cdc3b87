use burn::tensor::{DType, Tensor};

use super::interface::{HEADROOM, decode_with, encode_with};
use super::{Choice, Codec, Compression, Encoded, Family, Input, Payload, Subject, Turn};
use crate::layout::{BandFormat, Columns, Precision};
use crate::ops::flat;
use crate::{Error, Result};

/// A band of up to this many values keeps all its rows, since its owner has little to do.
const LIGHT_BAND: usize = 1 << 17;

/// A tensor that is no matrix is folded into the first of these widths at which it fills a band. There are
/// few, so that many tensors share a bucket.
const FOLDED_WIDTHS: [usize; 3] = [BandFormat::TILE_WIDTH, 64, 16];
const NARROWEST: usize = 4;
/// A matrix with fewer columns is thin.
const THIN_WIDTH: usize = 32;
/// A matrix is folded too if it would take this many times the bytes of that, since it is too thin for its scales.
const MOST_OVERHEAD: f64 = 1.5;

impl Compression {
    /// Sends 2, 3 or 4 bits for each value, with a scale for each row and each column of its matrix.
    ///
    /// It has a level at zero, so a value that has never had a gradient on any rank gets exactly
    /// zero. The scales add 0.31 bits to a value of a large matrix.
    pub fn scaled(bits: u32) -> Result<Self> {
        if !(2..=4).contains(&bits) {
            return Err(Error::setting(
                "bits",
                format!("{bits} is not one of 2, 3 and 4"),
            ));
        }
        Ok(Self::new(&ScaledFamily, bits.into()))
    }

    /// Sends each value's sign, with a scale for each row and each column of its matrix.
    ///
    /// It is the 1-bit codec to put before Adam, whose settings can stay as they are. A tensor for
    /// which 4 bits are no larger, such as a vector, goes at 4 bits.
    pub fn signs() -> Self {
        Self::new(&SignsFamily, 0.0)
    }

    /// For a sharded optimizer's gradients. Signs cost most loss on a thin matrix, such as a classifier's head,
    /// and save least there, since its scales take as much as its codes.
    pub(crate) fn finer_if_thin(self, precision: Precision, subject: Subject) -> Self {
        let fitted = self.fitted(precision, subject);
        match fitted.compression == Self::signs() && fitted.width < THIN_WIDTH {
            true => Self::new(&ScaledFamily, 3.0),
            false => self,
        }
    }
}

/// [`scaled`](Compression::scaled) with 4 bits.
impl Default for Compression {
    fn default() -> Self {
        Self::new(&ScaledFamily, 4.0)
    }
}

/// This family's parameter is the number of bits.
pub(super) struct ScaledFamily;

impl Family for ScaledFamily {
    fn names(&self) -> &'static str {
        "default, scaled2, scaled3, scaled4"
    }

    fn name(&self, bits: f64) -> String {
        format!("scaled{bits}")
    }

    fn parse(&self, name: &str) -> Option<Result<Compression>> {
        if name == "default" {
            return Some(Ok(Compression::default()));
        }
        Some(Compression::scaled(
            name.strip_prefix("scaled")?.parse().ok()?,
        ))
    }

    fn fit(&self, plain: Choice, subject: Subject) -> Choice {
        let (len, rows) = (subject.shape.num_elements(), BandFormat::GROUP_ROWS);
        let bytes = |matrix: Choice| matrix.bytes(len, matrix.width * rows) as f64;
        let fills_a_band = |&width: &usize| width * rows <= len;
        let width = FOLDED_WIDTHS
            .into_iter()
            .find(fills_a_band)
            .unwrap_or(NARROWEST);
        let folded = Choice { width, ..plain };
        let matrix = subject
            .matrices(plain)
            .min_by(|&a, &b| bytes(a).total_cmp(&bytes(b)));
        matrix
            .filter(|&matrix| bytes(matrix) <= MOST_OVERHEAD * bytes(folded))
            .unwrap_or(folded)
    }

    fn codec(&self, choice: Choice) -> Box<dyn Codec> {
        Bands::of(choice, choice.compression.parameter as usize)
    }
}

pub(super) struct SignsFamily;

impl Family for SignsFamily {
    fn names(&self) -> &'static str {
        "signs"
    }

    fn parse(&self, name: &str) -> Option<Result<Compression>> {
        (name == self.names()).then(|| Ok(Compression::signs()))
    }

    fn fit(&self, plain: Choice, subject: Subject) -> Choice {
        subject.smallest_matrix(plain, |matrix| {
            matrix.bytes(
                subject.shape.num_elements(),
                matrix.width * BandFormat::SIGN_ROWS,
            )
        })
    }

    fn codec(&self, choice: Choice) -> Box<dyn Codec> {
        Bands::of(choice, 1)
    }
}

/// Sends one record for each band of rows.
struct Bands(BandFormat);

impl Bands {
    fn of(
        Choice {
            width, precision, ..
        }: Choice,
        bits: usize,
    ) -> Box<dyn Codec> {
        Box::new(Self(BandFormat {
            width,
            bits,
            precision,
        }))
    }
}

impl Codec for Bands {
    fn column_bytes(&self, len: usize) -> usize {
        4 * self.0.record_words(len)
    }

    /// A wide matrix with fewer bands than ranks gets lower bands, though each must send its scales.
    fn own_block(&self, len: usize, ranks: usize) -> Option<usize> {
        let (width, most) = (self.0.width, self.0.band_rows());
        let rows = len.div_ceil(ranks).max(LIGHT_BAND).div_ceil(width);
        Some(width * most.min(rows.next_multiple_of(BandFormat::GROUP_ROWS)))
    }

    fn payload_type(&self) -> DType {
        DType::U32
    }

    fn largest_input(&self) -> f64 {
        Precision::F32.max() / HEADROOM
    }

    fn unshrinking_gain(&self) -> f64 {
        // Signs keep normal values at their size with about 1.5 times the best fit.
        match self.0.bits {
            1 => 1.5 / f64::from(BandFormat::GAIN),
            _ => 1.0,
        }
    }

    fn band_format(&self) -> Option<BandFormat> {
        Some(self.0)
    }

    fn encode(&self, input: Input, bands: &Columns, _: Turn) -> Encoded {
        encode_with(input, |operands| {
            flat::encode_bands(operands, bands, self.0)
        })
    }

    fn validate(&self, payload: &[u8], bands: &Columns) -> Result<(), String> {
        self.0.validate(payload, bands)
    }

    fn decode(
        &self,
        payloads: Payload,
        bands: &Columns,
        spare: Option<Tensor<1>>,
        _: Turn,
    ) -> Tensor<1> {
        let dtype = self.0.precision.float();
        decode_with(payloads, spare, bands, dtype, |records, values| {
            flat::decode_bands(records, values, bands, self.0)
        })
    }
}
