//! Stored payloads. Their serde form also reaches `from_bytes` with every description.

use burn::prelude::*;
use burn::tensor::DType;
use burn_compress::{
    Quantization, QuantizedMatrix, SparseTensor, TopK, ValueFormat, quantize, scatter, top_k,
    unquantize,
};

use super::model::ramp;
use super::{Target, to_cbor};

pub const TARGET: Target = Target {
    name: "records",
    seeds,
    check: |bytes| check_matrix(bytes) | check_sparse(bytes),
};

fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for dtype in [DType::F32, DType::F64] {
        let input = ramp([2, 37], 0).cast(dtype);
        for bits in [1, 4, 32] {
            let quantization = Quantization::new(bits).unwrap();
            let (matrix, _) = quantize(input.clone(), input.zeros_like(), quantization).unwrap();
            seeds.push(to_cbor(&matrix));
        }
        let blocks = TopK::per_block(3).with_block_size(20).unwrap();
        for selection in [
            TopK::global(4),
            blocks.with_values(ValueFormat::Bf16),
            blocks.with_values(ValueFormat::Int8),
            blocks.with_values(ValueFormat::Int3),
        ] {
            let (sparse, _) = top_k(input.clone(), input.zeros_like(), selection).unwrap();
            seeds.push(to_cbor(&sparse));
        }
    }
    seeds
}

fn check_matrix(bytes: &[u8]) -> bool {
    let Ok(matrix) = ciborium::from_reader::<QuantizedMatrix, _>(bytes) else {
        return false;
    };
    let copy: QuantizedMatrix = ciborium::from_reader(&*to_cbor(&matrix)).unwrap();
    assert_eq!(copy.to_bytes().unwrap(), matrix.to_bytes().unwrap());
    assert_eq!(matrix.bounds().unwrap().len(), matrix.dims()[0]);
    assert_eq!(unquantize(&matrix).dims(), matrix.dims());
    assert!(!matrix.to_string().is_empty());
    true
}

fn check_sparse(bytes: &[u8]) -> bool {
    let Ok(sparse) = ciborium::from_reader::<SparseTensor, _>(bytes) else {
        return false;
    };
    let indices = sparse.indices().unwrap();
    assert_eq!(indices.len(), sparse.entries());
    assert!(indices.is_sorted_by(|a, b| a < b) && indices.last() < Some(&sparse.len()));
    // As the docs of `len` ask.
    if sparse.len() < 1 << 16 {
        let values: Tensor<1> = scatter(&sparse);
        assert!(values.into_data().iter::<f64>().all(f64::is_finite));
    }
    true
}
