//! Prints a [`QuantizedMatrix`].

use std::fmt;
use std::ops::{Range, RangeBounds};

use super::{QuantizedMatrix, unquantize};
use crate::BoxError;
use crate::compat::device::download;

/// Columns, and values in each, that `Display` shows of a large matrix.
const PREVIEW: usize = 8;

impl QuantizedMatrix {
    /// Shows the bounds and the decoded values of a range of columns and of values in them.
    ///
    /// The matrix's own `Display` shows the first eight of each. Both take a precision (`{:.3}`).
    ///
    /// # Panics
    ///
    /// If a range is out of bounds.
    #[track_caller]
    pub fn display_range(
        &self,
        columns: impl RangeBounds<usize>,
        values: impl RangeBounds<usize>,
    ) -> impl fmt::Display {
        let columns = self.resolve("display_range", 0, columns);
        let values = self.resolve("display_range", 1, values);
        fmt::from_fn(move |f| self.write_range(f, columns.clone(), values.clone()))
    }

    fn write_range(
        &self,
        f: &mut fmt::Formatter<'_>,
        columns: Range<usize>,
        values: Range<usize>,
    ) -> fmt::Result {
        let [count, len] = self.dims();
        let (bits, float) = (self.bits(), self.dtype().name());
        write!(f, "QuantizedMatrix [{count}, {len}], {bits}-bit {float}")?;
        let lines = match self
            .slice_columns(columns.clone())
            .read_lines(values.clone())
        {
            Ok(lines) => lines,
            Err(error) => return write!(f, " (unreadable: {error})"),
        };
        let precision = f.precision().unwrap_or(4);
        for (column, line) in columns.clone().zip(lines) {
            let ((lower, upper), decoded) = (line.bounds, line.values.iter());
            let before = (values.start > 0).then(|| "...".to_string());
            let after = (values.end < len).then(|| "...".to_string());
            let decoded = decoded.map(|&value| number(value, precision));
            let shown: Vec<_> = before.into_iter().chain(decoded).chain(after).collect();
            let (lower, upper) = (number(lower, precision), number(upper, precision));
            write!(
                f,
                "\n  {column}: bounds ({lower}, {upper}), values [{}]",
                shown.join(", ")
            )?;
        }
        match count - columns.len() {
            0 => Ok(()),
            hidden => write!(f, "\n  and {hidden} more"),
        }
    }

    fn read_lines(&self, values: Range<usize>) -> Result<Vec<Line>, BoxError> {
        let mut decoded = Vec::new();
        if self.dims()[0] * values.len() > 0 {
            decoded = download(unquantize(self).narrow(1, values.start, values.len()))?
                .iter()
                .collect();
        }
        let line = |(index, bounds)| Line {
            bounds,
            values: decoded[index * values.len()..][..values.len()].to_vec(),
        };
        Ok(self.bounds()?.into_iter().enumerate().map(line).collect())
    }
}

struct Line {
    bounds: (f64, f64),
    values: Vec<f64>,
}

/// Gradients are often too small for a fixed number of decimals.
fn number(value: f64, precision: usize) -> String {
    if value == 0.0 || (1e-2..1e6).contains(&value.abs()) {
        format!("{value:.precision$}")
    } else {
        format!("{value:.precision$e}")
    }
}

impl fmt::Display for QuantizedMatrix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [columns, values] = self.dims().map(|len| 0..len.min(PREVIEW));
        self.write_range(f, columns, values)
    }
}

impl fmt::Debug for QuantizedMatrix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QuantizedMatrix")
            .field("dims", &self.dims())
            .field("bits", &self.bits())
            .field("dtype", &self.dtype())
            .field("device", &self.device())
            .finish()
    }
}
