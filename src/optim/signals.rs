//! Turns SIGTERM and SIGUSR1 into a wish to stop, for as long as an optimizer listens.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use signal_hook::{SigId, consts, flag, low_level};

use crate::comm::lock;

#[cfg(unix)]
const SIGNALS: [i32; 2] = [consts::SIGTERM, consts::SIGUSR1];
#[cfg(not(unix))]
const SIGNALS: [i32; 1] = [consts::SIGTERM];

/// How many listen, and a flag that is set while none does. A handler cannot be taken back, so
/// the flag makes it take the signal's default action.
static LISTENERS: Mutex<Option<(usize, Arc<AtomicBool>)>> = Mutex::new(None);

pub(super) struct Signals(Vec<SigId>);

impl Signals {
    pub fn listen(wish: &Arc<AtomicBool>, hears_ctrl_c: bool) -> io::Result<Self> {
        let mut listeners = lock(&LISTENERS);
        let (count, is_unheard) = match &mut *listeners {
            Some(known) => known,
            none => {
                let is_unheard = Arc::new(AtomicBool::new(true));
                for signal in SIGNALS {
                    flag::register_conditional_default(signal, Arc::clone(&is_unheard))?;
                }
                none.insert((0, is_unheard))
            }
        };
        let ids = SIGNALS.map(|signal| flag::register(signal, Arc::clone(wish)));
        let mut ids = ids.into_iter().collect::<io::Result<Vec<_>>>()?;
        if hears_ctrl_c {
            static DEFAULT: OnceLock<io::Result<SigId>> = OnceLock::new();
            DEFAULT.get_or_init(|| {
                flag::register_conditional_default(consts::SIGINT, Arc::clone(is_unheard))
            });
            // The second ends the process, in case the next exchange is far off.
            ids.push(flag::register_conditional_default(
                consts::SIGINT,
                Arc::clone(wish),
            )?);
            ids.push(flag::register(consts::SIGINT, Arc::clone(wish))?);
        }
        *count += 1;
        is_unheard.store(false, Ordering::SeqCst);
        Ok(Self(ids))
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        for &id in &self.0 {
            low_level::unregister(id);
        }
        if let Some((count, is_unheard)) = &mut *lock(&LISTENERS) {
            *count -= 1;
            is_unheard.store(*count == 0, Ordering::SeqCst);
        }
    }
}
