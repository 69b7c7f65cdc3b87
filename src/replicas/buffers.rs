//! Knows a model's *buffers*: the tensors that have no gradient, such as a codebook or a frozen base.
//!
//! No one rule suits all that a loop may change, so the user declares each. Checksums in a step's
//! agreement find any other buffer that differs among the ranks.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};

use burn::module::{self, Module, Param};
use burn::tensor::Tensor;
use burn::tensor::kind::Basic;

use super::rule::{matches, rule_for};
use super::{Ledger, StateRule};
use crate::compat::apply_running_updates;
use crate::model::tensors::{Form, for_each};
use crate::model::walk::{Kind, Visit, address_of, walk};
use crate::model::{Parameter, parameters};
use crate::ops::scan;
use crate::{Error, Result};

pub(crate) struct BufferSync {
    pub(super) rules: BTreeMap<String, StateRule>,
    /// Whether steps compare and merge. A flush always does.
    pub(super) in_steps: bool,
    pub(super) is_alone: bool,
    /// By position.
    watched: BTreeMap<usize, Watched>,
    /// For each float parameter, whether it has ever been trained.
    was_trained: Vec<bool>,
    pub ledger: Ledger,
    /// The optimizer's id, once it has claimed any sums.
    pub(super) owner: Option<u32>,
    /// The `Param` of each declared buffer after the last call that succeeded, by position.
    pub(super) committed: BTreeMap<usize, Box<dyn Any + Send>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Meaning {
    Declared(StateRule),
    /// A running statistic of batch norm. It has no effect on training, so it waits for a flush.
    Statistic,
    Undeclared,
}

/// Which buffers are read anew, beside those that have changed before. A frozen base takes long to read.
#[derive(Clone, Copy)]
pub(crate) enum Effort {
    All,
    /// Those that the loop has replaced since the last step.
    Replaced,
    Small,
}

const SMALL_LEN: usize = 1 << 16;

pub(crate) struct Buffer {
    pub path: String,
    pub meaning: Meaning,
    /// Its place among all of the model's tensors.
    pub position: usize,
    /// Its place among the float parameters, if it is one.
    pub(super) index: Option<usize>,
    kind: Kind,
    len: usize,
    pub(super) id: u64,
    pub(super) param: Held,
}

/// Where a `Param` is, and a clone that keeps others from that place.
pub(super) type Held = (usize, Box<dyn Any + Send>);

#[derive(Default)]
struct Watched {
    /// The `Param` after the last step.
    last: Option<Held>,
    checksum: Option<u64>,
    has_changed: bool,
}

/// A buffer's length, id and `Param`.
type Found = (usize, u64, Held);

struct Finder;

impl Visit for Finder {
    type Output = (String, Kind, Option<Found>);

    fn visit<const D: usize, K: Basic + 'static>(
        &mut self,
        path: String,
        kind: Kind,
        param: &Param<Tensor<D, K>>,
    ) -> Self::Output
    where
        Tensor<D, K>: module::Parameter,
    {
        // A frozen layer's integers are lazy.
        let is_buffer = param.is_initialized()
            && !module::Parameter::is_require_grad(&**param)
            && param.shape().num_elements() > 0;
        (
            path,
            kind,
            is_buffer.then(|| {
                (
                    param.shape().num_elements(),
                    param.id.val(),
                    (address_of(param), Box::new(param.clone()) as _),
                )
            }),
        )
    }
}

pub(super) fn module_of(path: &str) -> &str {
    path.rsplit_once('.').map_or("", |(module, _)| module)
}

impl BufferSync {
    pub fn new(rules: BTreeMap<String, StateRule>, in_steps: bool, is_alone: bool) -> Self {
        Self {
            rules,
            in_steps: in_steps && !is_alone,
            is_alone,
            watched: BTreeMap::new(),
            was_trained: Vec::new(),
            ledger: Ledger::default(),
            owner: None,
            committed: BTreeMap::new(),
        }
    }

    /// The buffers of `model`. Those floats are none that are `trained`, though a model from `valid`
    /// needs no gradient, or that hold local steps.
    pub fn list(&self, model: &impl Module, trained: &[bool]) -> Vec<Buffer> {
        let mut floats = 0..;
        let buffer = |(position, (path, kind, param)): (usize, (String, Kind, Option<Found>))| {
            let index = (kind == Kind::Float).then(|| floats.next()).flatten();
            let (len, id, param) =
                param.filter(|_| index.and_then(|index| trained.get(index)) != Some(&true))?;
            let is_statistic = index.is_some()
                && matches!(
                    path.rsplit('.').next(),
                    Some("running_mean" | "running_var")
                );
            let meaning = match rule_for(&self.rules, &path) {
                Some(rule) => Meaning::Declared(rule),
                None if is_statistic => Meaning::Statistic,
                None => Meaning::Undeclared,
            };
            Some(Buffer {
                path,
                meaning,
                position,
                index,
                kind,
                len,
                id,
                param,
            })
        };
        walk(model, Finder)
            .into_iter()
            .enumerate()
            .filter_map(buffer)
            .collect()
    }

    /// The positions of the tensors that each rank keeps for itself.
    pub fn own(&self, model: &impl Module) -> Vec<usize> {
        let own = self
            .list(model, &[])
            .into_iter()
            .filter(|one| one.meaning == Meaning::Declared(StateRule::Own));
        own.map(|one| one.position).collect()
    }

    /// The positions of the buffers that may differ from rank to rank, as far as this rank knows alone.
    pub fn may_differ(
        &self,
        model: &impl Module,
        is_left_out: impl Fn(&str) -> bool,
    ) -> Vec<usize> {
        let may_differ = |one: &Buffer| {
            one.meaning != Meaning::Undeclared
                || !(self.in_steps || self.is_alone || is_left_out(&one.path))
        };
        self.list(model, &[])
            .into_iter()
            .filter(may_differ)
            .map(|one| one.position)
            .collect()
    }

    /// A misspelt path would otherwise go unnoticed, and so would a rule that cannot hold.
    pub fn check_rules(&self, model: &impl Module) -> Result<()> {
        if self.rules.is_empty() {
            return Ok(());
        }
        let paths = for_each(model, |path, _| path);
        if let Some(pattern) = self
            .rules
            .keys()
            .find(|pattern| !paths.iter().any(|path| matches(pattern, path)))
        {
            let example = self
                .list(model, &[])
                .first()
                .map_or(paths[0].clone(), |one| one.path.clone());
            return Err(Error::setting(
                "state",
                format!("`{pattern}` matches no tensor, such as `{example}`"),
            ));
        }
        let buffers = self.list(model, &[]);
        let is_in_vain = |(pattern, rule): &(&String, &StateRule)| {
            **rule == StateRule::Own && !buffers.iter().any(|one| matches(pattern, &one.path))
        };
        if let Some((pattern, _)) = self.rules.iter().find(is_in_vain) {
            let reason = format!(
                "`{pattern}` is trained, so it cannot be each rank's own; step it with an optimizer of plain Burn, in a module of its own"
            );
            return Err(Error::setting("state", reason));
        }
        let misfit = |one: &Buffer| match one.meaning {
            Meaning::Declared(StateRule::Mean) if one.kind != Kind::Float => {
                Some("holds no floats, so it has no mean; use `Sum`, `First` or `Own`")
            }
            Meaning::Declared(StateRule::Sum) if one.kind == Kind::Bool => {
                Some("holds booleans, so it has no sum; use `First` or `Own`")
            }
            _ => None,
        };
        buffers.iter().try_for_each(|one| {
            misfit(one).map_or(Ok(()), |reason| Err(Error::parameter(&one.path, reason)))
        })
    }

    /// Counts a step's samples towards the statistics of each batch norm that has had a gradient.
    /// A frozen norm has none, and then its checksum tells whether it has run.
    pub fn count_statistics(
        &mut self,
        buffers: &[Buffer],
        parameters: &[Parameter],
        has_gradient: &[bool],
        samples: u64,
    ) {
        let mut statistics = buffers
            .iter()
            .filter(|one| one.meaning == Meaning::Statistic)
            .peekable();
        if statistics.peek().is_none() {
            return;
        }
        let mut has_run = BTreeMap::<_, bool>::new();
        for (parameter, has_gradient) in parameters
            .iter()
            .zip(has_gradient)
            .filter(|(one, _)| one.is_trained)
        {
            *has_run.entry(module_of(&parameter.path)).or_default() |= has_gradient;
        }
        for one in statistics.filter(|one| has_run.get(module_of(&one.path)) != Some(&false)) {
            self.ledger.add_samples(&one.path, samples);
        }
    }

    /// Like [`undeclared`](Self::undeclared), if steps compare them.
    pub fn undeclared_in_step(
        &mut self,
        model: &impl Module,
        buffers: &[Buffer],
        parameters: &[Parameter],
        effort: Effort,
    ) -> Result<Vec<(String, u64)>> {
        self.was_trained.resize(parameters.len(), false);
        for (was_trained, parameter) in self.was_trained.iter_mut().zip(parameters) {
            *was_trained |= parameter.is_trained;
        }
        match self.in_steps {
            true => self.undeclared(model, buffers, parameters, effort),
            false => Ok(Vec::new()),
        }
    }

    /// The path and the checksum of each buffer that must be equal on all ranks.
    pub(super) fn undeclared(
        &mut self,
        model: &impl Module,
        buffers: &[Buffer],
        parameters: &[Parameter],
        effort: Effort,
    ) -> Result<Vec<(String, u64)>> {
        let undeclared = || {
            buffers
                .iter()
                .filter(|one| one.meaning == Meaning::Undeclared)
        };
        // A tensor that is trained again starts afresh once it is frozen.
        let mut before = std::mem::take(&mut self.watched);
        self.watched = undeclared()
            .map(|one| {
                (
                    one.position,
                    before.remove(&one.position).unwrap_or_default(),
                )
            })
            .collect();
        let is_due = |one: &&Buffer| {
            let watched = &self.watched[&one.position];
            watched.has_changed
                || match effort {
                    Effort::All => true,
                    Effort::Replaced => {
                        watched.last.as_ref().map(|last| last.0) != Some(one.param.0)
                    }
                    Effort::Small => one.len <= SMALL_LEN,
                }
        };
        let due: Vec<&Buffer> = undeclared().filter(is_due).collect();
        for (one, (new, _)) in due.iter().zip(checksums(model, parameters, &due)?) {
            let watched = self.watched.entry(one.position).or_default();
            watched.has_changed |= watched.checksum.replace(new).is_some_and(|old| old != new);
        }
        let compared = undeclared().filter(|one| !self.is_frozen_weights(one));
        Ok(compared
            .filter_map(|one| Some((one.path.clone(), self.watched[&one.position].checksum?)))
            .collect())
    }

    /// Weights that were frozen in mid-run keep any drift that they had, which a flush averages.
    pub(super) fn is_frozen_weights(&self, buffer: &Buffer) -> bool {
        let was_trained = buffer.index.and_then(|index| self.was_trained.get(index)) == Some(&true);
        was_trained
            && self
                .watched
                .get(&buffer.position)
                .is_some_and(|one| !one.has_changed)
    }

    /// A step gives each tensor a new `Param`, which must not pass for a change by the loop.
    pub fn after_step(&mut self, model: &impl Module) {
        if self.watched.is_empty() {
            return;
        }
        for (position, (.., param)) in walk(model, Finder).into_iter().enumerate() {
            if let Some(watched) = self.watched.get_mut(&position) {
                watched.last = param.map(|(.., held)| held);
            }
        }
    }
}

/// Each buffer's checksum, and whether its values are finite. Floats go a few at a time, since a frozen
/// base in half precision is widened to be read.
pub(super) fn checksums(
    model: &impl Module,
    parameters: &[Parameter],
    buffers: &[&Buffer],
) -> Result<Vec<(u64, bool)>> {
    const VALUES_AT_ONCE: usize = 1 << 26;
    if buffers.is_empty() {
        return Ok(Vec::new());
    }
    apply_running_updates(model);
    let (mut turns, mut values) = (vec![None; parameters.len()], 0);
    for index in buffers.iter().filter_map(|one| one.index) {
        values += parameters[index].len();
        turns[index] = Some(values / VALUES_AT_ONCE);
    }
    let mut floats = vec![None; parameters.len()];
    for turn in BTreeSet::from_iter(turns.iter().flatten()) {
        let chosen: Vec<bool> = turns.iter().map(|other| *other == Some(*turn)).collect();
        let scans = scan::checksums_and_finiteness(&parameters::read(model, parameters, &chosen)?)?;
        for (checksum, new) in floats.iter_mut().zip(scans) {
            *checksum = new.or(*checksum);
        }
    }
    let others = BTreeSet::from_iter(
        buffers
            .iter()
            .filter(|one| one.index.is_none())
            .map(|one| one.position),
    );
    let mut positions = 0..;
    let others = for_each(model, |_, tensor| {
        let is_wanted = positions
            .next()
            .is_some_and(|position| others.contains(&position));
        is_wanted
            .then(|| {
                Ok((
                    crc32fast::hash(tensor.read(Form::Live)?.as_bytes()).into(),
                    true,
                ))
            })
            .transpose()
    });
    let others = others.into_iter().collect::<Result<Vec<_>>>()?;
    let find = |one: &&Buffer| {
        one.index
            .map_or(others[one.position], |index| floats[index])
            .unwrap_or((0, true))
    };
    Ok(buffers.iter().map(find).collect())
}
