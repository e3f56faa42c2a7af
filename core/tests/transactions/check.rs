//! Runs a model with all of its safeguards, or without one.

use std::fmt::Debug;
use std::hash::Hash;

use stateright::{Checker, HasDiscoveries, Model};

/// A search that gets this far has failed. It counts a state each time that a step leads to it.
const MOST_STATES: usize = 200_000_000;

/// Visits every state: no `always` property may fail, and each `sometimes` must be met.
pub fn holds<M>(model: M)
where
    M: Model<State: Clone + Debug + Hash + PartialEq + Send + Sync> + Send + Sync + 'static,
    M::Action: Clone + Debug + PartialEq,
{
    let checker = model.checker().target_state_count(MOST_STATES).spawn_bfs().join();
    println!("{} states", checker.unique_state_count());
    assert!(checker.state_count() < MOST_STATES, "the search was cut short");
    checker.assert_properties();
}

/// Prints a short history that breaks `property`, and fails if there is none.
pub fn breaks<M>(model: M, property: &'static str)
where
    M: Model<State: Clone + Debug + Hash + PartialEq + Send + Sync> + Send + Sync + 'static,
    M::Action: Clone + Debug + PartialEq,
{
    let checker = model.checker().target_state_count(MOST_STATES);
    let checker = checker.finish_when(HasDiscoveries::AnyOf([property].into())).spawn_bfs().join();
    let history = checker.discovery(property).unwrap_or_else(|| panic!("still true: {property}"));
    let (model, is_true) = (checker.model(), checker.model().property(property).condition);
    let steps = history.into_vec().into_iter().take_while(|(state, _)| is_true(model, state));
    steps.filter_map(|(_, step)| step).for_each(|step| println!("{step:?}"));
}

/// One test for each `name: model, safeguard => property`, which takes that safeguard out.
macro_rules! needed {
    ($($name:ident: $model:expr, $safeguard:expr => $property:expr;)*) => {$(
        #[test]
        fn $name() {
            let mut model = $model;
            model.without = Some($safeguard);
            $crate::check::breaks(model, $property);
        }
    )*};
}
pub(crate) use needed;
