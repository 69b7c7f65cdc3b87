//! Joins the ranks' tensors, and takes each one's gradient back to it.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use burn::tensor::kind::Basic;
use burn::tensor::{DType, Tensor, TensorData};
use serde::{Deserialize, Serialize};

use crate::comm::WeakWorker;
use crate::compat::device::download;
use crate::ops::custom_backward::{CustomBackward, with_custom_backward};
use crate::{Error, Result, Worker};

#[derive(Serialize, Deserialize)]
enum Message {
    Rows {
        data: TensorData,
        /// The sender's share in the step's mean, in samples.
        samples: usize,
        /// The first rank's ticket tells this gather from others in the backward pass.
        ticket: u64,
    },
    Gradient {
        data: TensorData,
        ticket: u64,
    },
}

impl Worker {
    /// The rows of every rank's `tensor`, in rank order. Gradients flow back to the rank that each row
    /// came from, as a contrastive loss needs.
    ///
    /// Ranks that have a batch make the same gathers in the same order, and all run the backward
    /// pass. A rank with no batch leaves them out, and goes on to its step. If the numbers of rows
    /// differ, give them to [`step_weighted`](crate::CompressedOptimizer::step_weighted).
    ///
    /// # Errors
    ///
    /// If a rank is lost, or its rows have another shape or type. An error in the backward pass
    /// shows in the next step.
    ///
    /// ```
    /// use burn::prelude::*;
    ///
    /// let gradients = burn_compress::run_threads(2, |worker| {
    ///     let value = 1.0 + worker.rank() as f32;
    ///     let own = Tensor::<2>::full([1, 3], value, &Device::flex().autodiff()).require_grad();
    ///     let all = worker.gather(own.clone())?; // [2, 3]
    ///     let grads = own.clone().matmul(all.transpose()).sum().backward();
    ///     Ok(own.grad(&grads).unwrap().mean().into_scalar::<f32>())
    /// })?;
    /// assert_eq!(gradients, [6.0; 2]);
    /// # Ok::<(), burn_compress::Error>(())
    /// ```
    pub fn gather<const D: usize, K: Basic>(&self, tensor: Tensor<D, K>) -> Result<Tensor<D, K>> {
        let rows = tensor.dims()[0];
        self.gather_weighted(tensor, rows)
    }

    /// Like `gather`, where this rank will give `samples` to the step in place of its count of rows.
    pub(super) fn gather_weighted<const D: usize, K: Basic>(
        &self,
        tensor: Tensor<D, K>,
        samples: usize,
    ) -> Result<Tensor<D, K>> {
        static TICKETS: AtomicU64 = AtomicU64::new(0);
        if self.size() == 1 {
            return Ok(tensor);
        }
        let own = Message::Rows {
            data: self.abort_on_error(download(tensor.clone()))?,
            samples,
            ticket: TICKETS.fetch_add(1, Ordering::Relaxed),
        };
        let messages = self.abort_on_error(self.swap_among_present(&[own]))?;
        let (mut dims, dtype) = (tensor.dims(), tensor.dtype());
        let (mut bytes, mut backward) = (Vec::new(), GatherBackward::new(self, dtype));
        dims[0] = 0;
        for (rank, message) in messages.into_iter().enumerate() {
            let start = bytes.len() / dtype.size();
            let samples = match message {
                Some(Message::Rows {
                    data,
                    samples,
                    ticket,
                }) => {
                    let shape = data.shape().as_slice();
                    if (shape.get(1..), data.dtype()) != (dims.get(1..), dtype) {
                        let (found, own) = (data.dtype().name(), (tensor.dims(), dtype.name()));
                        let what =
                            format!("it gathers {shape:?} {found}, not {:?} {}", own.0, own.1);
                        return Err(differs(rank, self, what));
                    }
                    dims[0] += shape[0];
                    bytes.extend(data.as_bytes());
                    backward.ticket.get_or_insert(ticket);
                    Some(samples).filter(|_| data.num_elements() > 0)
                }
                Some(Message::Gradient { .. }) => return Err(differs(rank, self, OUT_OF_STEP)),
                None => None,
            };
            backward.places.push(start..bytes.len() / dtype.size());
            backward.samples.push(samples);
        }
        let data = TensorData::from_bytes_vec(bytes, dims, dtype);
        let all = Tensor::<D, K>::from_data(data, (&tensor.device(), dtype));
        if !dtype.is_float() || tensor.shape().num_elements() == 0 {
            return Ok(all);
        }
        let [all, own] = [all, tensor]
            .map(|one| Tensor::<D>::from_dispatch(one.into_dispatch()).flatten(0, D - 1));
        let back = CustomBackward(Arc::new(move |gradient| backward.back(gradient)));
        let all = with_custom_backward(all, own, back).reshape(dims);
        Ok(Tensor::from_dispatch(all.into_dispatch()))
    }
}

const OUT_OF_STEP: &str = "it is at another gather; all ranks that have a batch must make the same \
                           gathers and backward passes";

fn differs(rank: usize, worker: &Worker, difference: impl Into<String>) -> Error {
    Error::RankMismatch {
        rank,
        reference: worker.rank(),
        difference: difference.into(),
    }
}

/// Records which rank each gathered value came from, so that its gradient can go back there.
struct GatherBackward {
    worker: WeakWorker,
    rank: usize,
    dtype: DType,
    ticket: Option<u64>,
    /// For each rank, its values' places, and its samples if it has any values.
    places: Vec<Range<usize>>,
    samples: Vec<Option<usize>>,
}

impl GatherBackward {
    fn new(worker: &Worker, dtype: DType) -> Self {
        Self {
            worker: worker.downgrade(),
            rank: worker.rank(),
            dtype,
            ticket: None,
            places: Vec::new(),
            samples: Vec::new(),
        }
    }

    /// A backward pass cannot fail, so an error waits for the step.
    fn back(&self, gradient: Tensor<1>) -> TensorData {
        let place = self.places[self.rank].clone();
        let exchange =
            |worker: Worker| worker.abort_on_error(self.exchange(gradient.clone(), &worker));
        match self.worker.upgrade().map(exchange) {
            Some(Ok(sum)) => TensorData::new(sum, [place.len()]).convert_dtype(self.dtype),
            _ => {
                log::warn!("the gradient of a gather lacks the other ranks' parts");
                gradient.narrow(0, place.start, place.len()).into_data()
            }
        }
    }

    /// Sums the gradients of all ranks' losses with respect to this rank's values.
    fn exchange(&self, gradient: Tensor<1>, worker: &Worker) -> Result<Vec<f64>> {
        let (gradient, ticket) = (download(gradient)?, self.ticket.unwrap_or_default());
        let part = |place: &Range<usize>| {
            let size = self.dtype.size();
            let bytes = gradient.as_bytes()[size * place.start..size * place.end].to_vec();
            let data = TensorData::from_bytes_vec(bytes, [place.len()], self.dtype);
            Message::Gradient { data, ticket }
        };
        let messages = worker.swap_among_present(&Vec::from_iter(self.places.iter().map(part)))?;
        let mut sum = vec![0.0; self.places[self.rank].len()];
        for ((rank, message), samples) in messages.into_iter().enumerate().zip(&self.samples) {
            match message.zip(*samples) {
                Some((
                    Message::Gradient {
                        data,
                        ticket: other,
                    },
                    samples,
                )) if other == ticket => {
                    // The step will weigh this part by our samples, but it must count by its sender's.
                    let weight = samples as f64 / self.samples[self.rank].unwrap_or(1) as f64;
                    for (sum, value) in sum.iter_mut().zip(data.iter::<f64>()) {
                        *sum += weight * value;
                    }
                }
                Some(_) => return Err(differs(rank, worker, OUT_OF_STEP)),
                None => {}
            }
        }
        Ok(sum)
    }
}
