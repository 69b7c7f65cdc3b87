//! Lets a layer that a load has filled wait for those that share its input.
//!
//! A mapper meets one layer at a time, and cannot go back. So such a layer leaves with a cell, which the last of its
//! group fills. If the mapper never gets that far, whatever next needs the layer freezes it by itself.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use burn::module::{ModuleMapper, ParamId};

use super::form::Form;
use crate::nn::{Rounded, or_panic};

/// A layer's place among those that share its input. A clone has the same.
#[derive(Clone, Copy, Debug)]
pub(super) struct Seat {
    pub group: ParamId,
    pub index: usize,
    count: usize,
}

impl Seat {
    /// The seats of a new group.
    pub fn group_of(count: usize) -> impl Iterator<Item = Self> {
        let group = ParamId::new();
        (0..count).map(move |index| Self {
            group,
            index,
            count,
        })
    }
}

#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant, reason = "nearly all are settled")]
pub(super) enum Slot {
    Settled(Form),
    Filled(Arc<Cell>),
}

#[derive(Debug)]
pub(super) struct Cell {
    /// They are dropped once `frozen` is set.
    floats: Mutex<Option<Rounded>>,
    frozen: OnceLock<Form>,
}

/// By group and mapper, since a thread that waits for Rayon may load a clone meanwhile.
type Loads = HashMap<(ParamId, usize), Vec<Weak<Cell>>>;

thread_local! {
    static LOADS: RefCell<Loads> = RefCell::default();
}

impl Cell {
    fn floats(&self) -> MutexGuard<'_, Option<Rounded>> {
        self.floats.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn frozen(&self) -> &Form {
        if let Some(frozen) = self.frozen.get() {
            return frozen;
        }
        // Packing holds no lock, since a thread that waits for Rayon may come here again.
        let floats = self.floats().clone();
        if let Some(floats) = floats {
            let frozen = or_panic("Plan", Form::frozen(&floats));
            self.frozen.get_or_init(|| frozen);
            *self.floats() = None;
        }
        self.frozen.wait()
    }
}

impl Slot {
    pub fn filled(floats: Rounded) -> Self {
        Self::Filled(Arc::new(Cell {
            floats: Mutex::new(Some(floats)),
            frozen: OnceLock::new(),
        }))
    }

    pub fn into_form(self) -> Form {
        match self {
            Self::Settled(form) => form,
            Self::Filled(cell) => cell.frozen().clone(),
        }
    }

    /// Each layer of a group calls this after it is mapped, in the order of their seats. The last freezes those that were filled.
    pub fn arrive(&self, seat: Seat, mapper: &impl ModuleMapper) {
        let key = (seat.group, std::ptr::from_ref(mapper).addr());
        let group = LOADS.with_borrow_mut(|loads| {
            if seat.index == 0 {
                loads.remove(&key);
            }
            if let Self::Filled(cell) = self {
                loads.entry(key).or_default().push(Arc::downgrade(cell));
            }
            (seat.index + 1 == seat.count).then(|| loads.remove(&key))?
        });
        let Some(group) = group else { return };
        let cells = Vec::from_iter(group.iter().filter_map(Weak::upgrade));
        let floats = Vec::from_iter(cells.iter().filter_map(|cell| cell.floats().clone()));
        or_panic("Plan", Rounded::round_together(&floats));
        cells.iter().for_each(|cell| _ = cell.frozen());
    }
}

impl From<Form> for Slot {
    fn from(form: Form) -> Self {
        Self::Settled(form)
    }
}

impl Deref for Slot {
    type Target = Form;

    fn deref(&self) -> &Form {
        match self {
            Self::Settled(form) => form,
            Self::Filled(cell) => cell.frozen(),
        }
    }
}

impl DerefMut for Slot {
    fn deref_mut(&mut self) -> &mut Form {
        match self {
            Self::Settled(form) => form,
            Self::Filled(cell) => {
                *self = Self::Settled(cell.frozen().clone());
                self
            }
        }
    }
}
