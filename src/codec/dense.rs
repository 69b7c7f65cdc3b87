use burn::tensor::{DType, Tensor};

use super::interface::validate_finite;
use super::{Choice, Codec, Compression, Encoded, Family, Input, Payload, Turn};
use crate::Result;
use crate::layout::{Columns, Precision};
use crate::ops::flat;

impl Compression {
    /// Sends every value exactly: as f64 for f64 parameters, and as f32 for the others.
    pub fn none() -> Self {
        Self::new(&DenseFamily, 0.0)
    }
}

pub(super) struct DenseFamily;

impl Family for DenseFamily {
    fn names(&self) -> &'static str {
        "none"
    }

    fn parse(&self, name: &str) -> Option<Result<Compression>> {
        (name == self.names()).then(|| Ok(Compression::none()))
    }

    fn codec(&self, choice: Choice) -> Box<dyn Codec> {
        Box::new(Dense {
            precision: choice.precision,
            headroom: 1.0,
        })
    }
}

/// Sends the values as they are. Nothing is lost, so there is no residual.
pub(super) struct Dense {
    pub precision: Precision,
    /// How many times larger than a rank's input the values can be.
    pub headroom: f64,
}

impl Codec for Dense {
    fn column_bytes(&self, len: usize) -> usize {
        len * self.precision.bytes()
    }

    fn payload_type(&self) -> DType {
        self.precision.float()
    }

    fn largest_input(&self) -> f64 {
        self.precision.max() / self.headroom
    }

    fn encode(&self, input: Input, _: &Columns, _: Turn) -> Encoded {
        let mut values = input.values;
        if input.scale != 1.0 {
            values = values * input.scale;
        }
        // An earlier codec may have left a residual.
        if let Some(residual) = input.residual {
            values = values + residual;
        }
        Encoded {
            payload: Payload::Floats(values),
            residual: None,
        }
    }

    fn validate(&self, payload: &[u8], _: &Columns) -> Result<(), String> {
        match self.precision {
            Precision::F32 => validate_finite(payload, f32::INFINITY.to_bits()),
            Precision::F64 => validate_finite(payload, f64::INFINITY.to_bits()),
        }
    }

    fn decode(
        &self,
        payloads: Payload,
        columns: &Columns,
        _: Option<Tensor<1>>,
        _: Turn,
    ) -> Tensor<1> {
        match payloads {
            Payload::Floats(only) if only.dims() == [columns.values()] => only,
            Payload::Floats(rows) => flat::add_rows(rows, columns.values(), self.precision),
            Payload::Words(_) => unreachable!("the codec's payload type is a float"),
        }
    }
}
