//! Joins the ranks' tensors, and takes each one's gradient back to it.

use std::ops::Range;
use std::panic::Location;
use std::sync::Arc;

use burn::tensor::kind::Basic;
use burn::tensor::{DType, Tensor, TensorData};

use super::meeting::{Message, Pass, Ticket, meet};
use crate::comm::WeakWorker;
use crate::compat::device::download;
use crate::ops::custom_backward::{CustomBackward, with_custom_backward};
use crate::{Error, Result, Worker};

impl Worker {
    /// The rows of every rank's `tensor`, in rank order. Gradients flow back to the rank that each row
    /// came from, as a contrastive loss needs. The step then has the gradients of one device.
    ///
    /// Ranks that have a batch make the same calls in the same order, also with no rows, and all run the
    /// backward pass. A rank with no batch leaves them out, and goes on to its step. If the ranks'
    /// weights in that step do not follow from their rows, call [`set_samples`](Self::set_samples).
    ///
    /// # Errors
    ///
    /// If a rank is lost, is at another call in the source, or has rows of another shape or type. An
    /// error in the backward pass comes from the next step.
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
    #[track_caller]
    pub fn gather<const D: usize, K: Basic>(&self, tensor: Tensor<D, K>) -> Result<Tensor<D, K>> {
        // The folders of a file may differ from one machine to the next.
        let (caller, rows) = (Location::caller(), tensor.dims()[0]);
        let file = caller.file().rsplit(['/', '\\']).next().unwrap_or_default();
        self.gather_as(
            format!("the gather in {file}:{}", caller.line()),
            tensor,
            rows,
        )
    }

    /// Announces the samples that this rank will give to its next
    /// [`step_weighted`](crate::CompressedOptimizer::step_weighted), or 1 for a plain `step`. Call it
    /// before the backward pass of a model with a [gather](Self::gather) or a
    /// [`SyncBatchNorm`](crate::SyncBatchNorm), which needs the ranks' weights.
    ///
    /// Without it, the ranks count equally if the last step was a plain one, and else by the rows of
    /// their first gather. A step that has other weights is refused. The optimizer's
    /// [`backward_onto`](crate::CompressedOptimizer::backward_onto) announces its `samples` itself.
    pub fn set_samples(&self, samples: usize) {
        self.gathers().in_step.announced = Some(samples);
    }

    /// For a caller that scales each batch's gradient to count by its `samples`.
    #[cfg(feature = "train")]
    pub(crate) fn set_samples_of_batch(&self, samples: usize) {
        self.set_samples(samples);
        self.gathers().in_step.is_trusted = true;
    }

    /// Like `gather`, for what `name` names. The values stand for so many `rows` of a batch.
    pub(super) fn gather_as<const D: usize, K: Basic>(
        &self,
        name: String,
        tensor: Tensor<D, K>,
        rows: usize,
    ) -> Result<Tensor<D, K>> {
        if self.size() == 1 {
            return Ok(tensor);
        }
        if tensor.dtype().is_float() && tensor.device().is_autodiff() {
            self.gathers().in_step.first_rows.get_or_insert(rows);
        }
        self.join_rows(name, tensor)
    }

    fn join_rows<const D: usize, K: Basic>(
        &self,
        name: String,
        tensor: Tensor<D, K>,
    ) -> Result<Tensor<D, K>> {
        let (mut dims, dtype, device) = (tensor.dims(), tensor.dtype(), tensor.device());
        let as_floats = |tensor: Tensor<D, K>| Tensor::<D>::from_dispatch(tensor.into_dispatch());
        let takes_gradient = dtype.is_float() && device.is_autodiff();
        let is_empty = tensor.shape().num_elements() == 0;
        let is_tracked = takes_gradient && !is_empty && as_floats(tensor.clone()).is_tracked();
        let data = match is_empty {
            true => TensorData::from_bytes_vec(Vec::new(), dims, dtype),
            false => self.abort_on_error(download(tensor.clone()))?,
        };
        let (step, clock) = {
            let log = self.gathers();
            (log.step, log.clock)
        };
        let pass = Pass::Forward { clock, is_tracked };
        let messages = self.abort_on_error(meet(
            &[Message {
                step,
                name: name.clone(),
                data,
                pass,
            }],
            self,
        ))?;

        let mut backward = GatherBackward {
            worker: self.downgrade(),
            name,
            dtype,
            ticket: (0, messages.iter().position(Option::is_some).unwrap_or(0)),
            places: vec![0..0; messages.len()],
        };
        let mut bytes = Vec::new();
        dims[0] = 0;
        for (rank, message) in messages.into_iter().enumerate() {
            let Some(Message {
                name,
                data,
                pass: Pass::Forward { clock, is_tracked },
                ..
            }) = message
            else {
                continue;
            };
            if name != backward.name {
                let what = format!("it is at {name}, not at {}; {SAME_CALLS}", backward.name);
                return Err(differs(rank, self, what));
            }
            let shape = data.shape().as_slice();
            if (shape.get(1..), data.dtype()) != (dims.get(1..), dtype) {
                let (found, own) = (data.dtype().name(), (tensor.dims(), dtype.name()));
                let what = format!("it gathers {shape:?} {found}, not {:?} {}", own.0, own.1);
                return Err(differs(rank, self, what));
            }
            let start = bytes.len() / dtype.size();
            dims[0] += shape[0];
            bytes.extend(data.as_bytes());
            backward.ticket.0 = backward.ticket.0.max(clock.saturating_add(1));
            if is_tracked {
                backward.places[rank] = start..bytes.len() / dtype.size();
            }
        }
        self.gathers().clock = backward.ticket.0;
        let data = TensorData::from_bytes_vec(bytes, dims, dtype);
        let all = Tensor::<D, K>::from_data(data, (&device, dtype));
        if !takes_gradient || backward.needs().is_empty() {
            return Ok(all);
        }
        // The other ranks' rows need this rank's gradient, even if it has no rows that take one.
        let own = match is_tracked {
            true => as_floats(tensor).flatten(0, D - 1),
            false => Tensor::zeros([1], (&device, dtype)).require_grad(),
        };
        let rank = self.rank();
        // All ranks must come back to their gathers in one order, however their graphs differ.
        let back = CustomBackward {
            back: Arc::new(move |gradient| backward.back(gradient, rank)),
            last_depth: Arc::clone(&self.gathers().in_step.last_depth),
        };
        let all = with_custom_backward(as_floats(all).flatten(0, D - 1), own, back).reshape(dims);
        Ok(Tensor::from_dispatch(all.into_dispatch()))
    }

    /// Leaves the job, and keeps the first such error for the next step.
    pub(super) fn fail_next_step(&self, error: Error) {
        self.abort(&error);
        self.gathers().in_step.fault.get_or_insert(error);
    }
}

const SAME_CALLS: &str = "all ranks that have a batch must make the same gathers and pass through the \
                          same synchronised norms, with no rows if need be, and run the backward pass";

fn differs(rank: usize, worker: &Worker, difference: String) -> Error {
    Error::RankMismatch {
        rank,
        reference: worker.rank(),
        difference,
    }
}

/// Records which rank each gathered value came from, so that its gradient can go back there.
struct GatherBackward {
    worker: WeakWorker,
    name: String,
    dtype: DType,
    ticket: Ticket,
    /// For each rank, the places of its values if they take a gradient.
    places: Vec<Range<usize>>,
}

impl GatherBackward {
    fn needs(&self) -> Vec<usize> {
        (0..self.places.len())
            .filter(|&rank| !self.places[rank].is_empty())
            .collect()
    }

    /// The gradient of the values of `rank`, or of the one value that stands in for none.
    fn back(&self, gradient: Tensor<1>, rank: usize) -> TensorData {
        let mut sum = vec![0.0; self.places[rank].len().max(1)];
        let worker = self
            .worker
            .upgrade()
            .expect("a gather's backward pass must run within its job");
        if let Err(error) = self.exchange(gradient, &mut sum, &worker) {
            worker.fail_next_step(error);
        }
        let len = sum.len();
        TensorData::new(sum, [len]).convert_dtype(self.dtype)
    }

    /// Adds up the gradients of all ranks' losses with respect to this rank's values.
    fn exchange(&self, gradient: Tensor<1>, sum: &mut [f64], worker: &Worker) -> Result<()> {
        let (gradient, size) = (download(gradient)?, self.dtype.size());
        let (step, own_weight) = {
            let log = worker.gathers();
            (log.step, log.weight())
        };
        let part = |place: &Range<usize>| {
            let bytes = gradient.as_bytes()[size * place.start..size * place.end].to_vec();
            Message {
                step,
                name: String::new(),
                data: TensorData::from_bytes_vec(bytes, [place.len()], self.dtype),
                pass: Pass::Backward {
                    ticket: self.ticket,
                    needs: self.needs(),
                    weight: own_weight,
                },
            }
        };
        let messages = meet(&Vec::from_iter(self.places.iter().map(part)), worker)?;
        let is_absent = |&rank: &usize| messages.get(rank).is_none_or(Option::is_none);
        if let Some(rank) = self.needs().into_iter().find(is_absent) {
            let what = format!("its backward pass is not at {}; {SAME_CALLS}", self.name);
            return Err(differs(rank, worker, what));
        }
        let gathers = &mut worker.gathers().in_step;
        (gathers.has_passed_back, gathers.last_depth) = (true, Arc::default());
        for (rank, message) in messages.into_iter().enumerate() {
            let Some(Message {
                data,
                pass: Pass::Backward { weight, .. },
                ..
            }) = message
            else {
                continue;
            };
            // The step will weigh this part by our samples, but it must count by its sender's.
            let ratio = match (rank == worker.rank(), weight) {
                (true, _) => 1.0,
                (_, 0) => 0.0,
                _ => weight as f64 / own_weight as f64,
            };
            let counts = rank != worker.rank() && data.iter::<f64>().any(|value| value.abs() > 0.0);
            if counts && !gathers.assumed.ratios.contains(&(rank, ratio)) {
                gathers.assumed.ratios.push((rank, ratio));
                gathers.assumed.weights.push(own_weight);
            }
            // A mean over no samples is often NaN, and must not count.
            if ratio.is_normal() {
                for (sum, value) in sum.iter_mut().zip(data.iter::<f64>()) {
                    *sum += ratio * value;
                }
            }
        }
        Ok(())
    }
}
