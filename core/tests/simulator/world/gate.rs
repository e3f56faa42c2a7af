//! A place at which a script holds processes.

use std::cell::Cell;

use super::executor::Signal;

#[derive(Debug, Default)]
pub struct Gate {
    is_reached: Cell<bool>,
    is_open: Cell<bool>,
    opened: Signal,
}

impl Gate {
    pub async fn pass(&self) {
        self.is_reached.set(true);
        self.opened.until(|| self.is_open.get().then_some(())).await;
    }

    pub fn is_reached(&self) -> bool {
        self.is_reached.get()
    }

    pub fn open(&self) {
        self.is_open.set(true);
        self.opened.notify();
    }
}
