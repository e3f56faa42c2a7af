//! The one source of chance in a run.

use std::cell::RefCell;
use std::ops::Range;
use std::time::Duration;

pub struct Rng(RefCell<fastrand::Rng>);

impl Rng {
    pub fn new(seed: u64) -> Rng {
        Rng(RefCell::new(fastrand::Rng::with_seed(seed)))
    }

    pub fn any(&self) -> u64 {
        self.0.borrow_mut().u64(..)
    }

    pub fn below(&self, limit: usize) -> usize {
        self.0.borrow_mut().u64(..limit as u64) as usize
    }

    pub fn chance(&self, probability: f64) -> bool {
        self.0.borrow_mut().f64() < probability
    }

    pub fn pick<T: Clone>(&self, items: &[T]) -> T {
        items[self.below(items.len())].clone()
    }

    pub fn millis(&self, range: Range<u64>) -> Duration {
        Duration::from_micros(self.0.borrow_mut().u64(range.start * 1000..range.end * 1000))
    }
}
