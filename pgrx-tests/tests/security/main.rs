//! What docs/security.md says: how peers log in, who may call what, and that nothing which a user
//! or a peer supplies becomes code or brings a server down.

mod certificates;
mod drifting;
mod fuzzing;
mod installing;
mod manual;
mod messages;
#[path = "../../../core/tests/fuzz/mutate.rs"]
mod mutate;
mod names;
mod owners;
mod passwords;
mod peer;
mod privileges;
mod publications;
mod replacing;
mod revoking;
#[path = "../../../core/tests/fuzz/samples.rs"]
mod samples;
mod shadowing;
