//! Visits every tensor of a model with its path, whatever its kind. Lazy tensors stay undrawn.

use burn::module::{Module, ModuleVisitor, Param, Parameter};
use burn::tensor::kind::Basic;
use burn::tensor::{Bool, DType, Int, Tensor};

pub(crate) use crate::compat::address_of;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Float,
    Int,
    Bool,
}

impl Kind {
    pub fn of(dtype: DType) -> Self {
        match dtype {
            DType::Bool(_) => Self::Bool,
            _ if dtype.is_int() || dtype.is_uint() => Self::Int,
            _ => Self::Float,
        }
    }
}

/// What `walk` calls for each tensor. It is a trait, since a closure cannot be generic over rank and kind.
pub(crate) trait Visit {
    type Output;

    fn visit<const D: usize, K: Basic + 'static>(
        &mut self,
        path: String,
        kind: Kind,
        param: &Param<Tensor<D, K>>,
    ) -> Self::Output
    where
        Tensor<D, K>: Parameter;
}

/// What `visitor` gives for each tensor, in the model's order.
pub(crate) fn walk<V: Visit>(model: &impl Module, visitor: V) -> Vec<V::Output> {
    let mut walker = Walker {
        visitor,
        path: Vec::new(),
        outputs: Vec::new(),
    };
    model.visit(&mut walker);
    walker.outputs
}

struct Walker<V: Visit> {
    visitor: V,
    path: Vec<String>,
    outputs: Vec<V::Output>,
}

impl<V: Visit> Walker<V> {
    fn add<const D: usize, K: Basic + 'static>(&mut self, kind: Kind, param: &Param<Tensor<D, K>>)
    where
        Tensor<D, K>: Parameter,
    {
        let output = self.visitor.visit(self.path.join("."), kind, param);
        self.outputs.push(output);
    }
}

impl<V: Visit> ModuleVisitor for Walker<V> {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.into());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.add(Kind::Float, param);
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.add(Kind::Int, param);
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.add(Kind::Bool, param);
    }
}
