//! Lets a layer that a load has filled wait for those that share its input.
//!
//! A mapper meets one layer at a time, and cannot go back. So such a layer leaves with a cell, which the last of its
//! group fills. To all but a mapper it is frozen already, since a look at it freezes it by itself.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use burn::module::{ModuleMapper, ParamId};

use super::layer::{Form, Mode};
use super::siblings::{Gathering, Seat};
use crate::nn::{Rounded, or_panic};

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

enum Arrival {
    Filled(Weak<Cell>),
    /// A later file may fill it.
    Awaited,
    Apart,
}

thread_local! {
    /// By group and mapper, since a thread that waits for Rayon may load a clone meanwhile.
    static LOADS: RefCell<Gathering<(ParamId, usize), Arrival>> = RefCell::new(Gathering::new());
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

    /// The floats of a layer that still waits for its group.
    pub fn waiting_floats(&self) -> Option<Rounded> {
        match self {
            Self::Filled(cell) => cell.floats().clone(),
            Self::Settled(_) => None,
        }
    }

    pub fn into_form(self) -> Form {
        match self {
            Self::Settled(form) => form,
            Self::Filled(cell) => cell.frozen().clone(),
        }
    }

    /// Every layer of a group calls this after it is mapped. The last freezes them, unless one is still awaited.
    pub fn arrive(&self, seat: Seat, mapper: &impl ModuleMapper) {
        let arrival = match self {
            Self::Filled(cell) => Arrival::Filled(Arc::downgrade(cell)),
            Self::Settled(Form::Floats(_, Mode::Awaited)) => Arrival::Awaited,
            Self::Settled(_) => Arrival::Apart,
        };
        let key = (seat.group, std::ptr::from_ref(mapper).addr());
        let group = LOADS.with_borrow_mut(|loads| loads.arrive(key, seat, arrival));
        let mut cells = Vec::new();
        for arrival in group.into_iter().flatten() {
            match arrival {
                Arrival::Filled(cell) => cells.extend(cell.upgrade()),
                Arrival::Awaited => return,
                Arrival::Apart => {}
            }
        }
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
