//! Builds and raises errors as users see them: a SQLSTATE, a short message, the details, and a hint
//! at the next step. The layers above use it, and the core's errors get their codes here.
//!
//! Clients decide from the SQLSTATE whether to retry. So an error after which a write may have
//! taken effect must be `40003`, and must never claim that nothing was changed.

use std::fmt::Display;

use pgrx::PgLogLevel;
use pgrx::PgSqlErrorCode::{self, *};
use pgrx::pg_sys::panic::ErrorReport;
use ring_core::cluster::error::{Error, MembershipError};
use ring_core::cluster::reference::ReferenceError;
use ring_core::document::codec::DecodeError;
use ring_core::document::identity::IdentityError;

/// How to give a document a new id. The steps must go in this order, or the sweeper would treat the
/// old document's children as orphans.
pub const NEW_ID_HINT: &str = "Insert a copy, which gets a new id. Then point every document that \
    refers to the old one at the copy, and delete the old one last: a rule in ring.references \
    sweeps those that still refer to it.";

pub struct UserError(Box<ErrorReport>);

#[track_caller]
pub fn new(code: PgSqlErrorCode, message: impl Display) -> UserError {
    UserError(Box::new(ErrorReport::new(code, one_line(&message.to_string()), "pg_ring")))
}

/// Escapes control characters. Messages quote names and peers' text, which must not be able to
/// forge a line in the log.
fn one_line(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            line.extend(character.escape_debug());
        } else {
            line.push(character);
        }
    }
    line
}

#[track_caller]
pub fn bad_argument(message: impl Display) -> UserError {
    new(ERRCODE_INVALID_PARAMETER_VALUE, message)
}

#[track_caller]
pub fn unsupported(message: impl Display) -> UserError {
    new(ERRCODE_FEATURE_NOT_SUPPORTED, message)
}

impl UserError {
    pub fn detail(self, detail: impl Into<String>) -> UserError {
        UserError(Box::new(self.0.set_detail(one_line(&detail.into()))))
    }

    pub fn hint(self, hint: impl Into<String>) -> UserError {
        UserError(Box::new(self.0.set_hint(hint)))
    }

    pub fn raise(self) -> ! {
        self.0.report(PgLogLevel::ERROR);
        unreachable!("an error does not return")
    }

    pub fn warn(self) {
        self.0.report(PgLogLevel::WARNING);
    }
}

#[track_caller]
pub fn notice(message: impl Display) {
    new(ERRCODE_SUCCESSFUL_COMPLETION, message).0.report(PgLogLevel::NOTICE);
}

pub trait OrRaise<T> {
    fn or_raise(self) -> T;
}

impl<T, E: Into<UserError>> OrRaise<T> for Result<T, E> {
    fn or_raise(self) -> T {
        self.unwrap_or_else(|error| error.into().raise())
    }
}

impl From<DecodeError> for UserError {
    fn from(error: DecodeError) -> UserError {
        match error {
            DecodeError::Unknown { .. } => {
                new(ERRCODE_FEATURE_NOT_SUPPORTED, error).hint("Upgrade pg_ring on this node.")
            }
            DecodeError::Malformed(_) => new(ERRCODE_DATA_CORRUPTED, error),
        }
    }
}

impl From<IdentityError> for UserError {
    fn from(error: IdentityError) -> UserError {
        Error::from(error).into()
    }
}

impl From<ReferenceError> for UserError {
    fn from(error: ReferenceError) -> UserError {
        Error::from(error).into()
    }
}

impl From<Error> for UserError {
    fn from(error: Error) -> UserError {
        let (code, hint) = classify(&error);
        let (cause, message) = match &error {
            Error::InDoubt(cause) => (&**cause, format!("the outcome is unknown: {cause}")),
            _ => (&error, error.to_string()),
        };
        let mut report = new(code, message);
        report = match cause {
            Error::Unavailable(shortfall) => report.detail(shortfall.to_string()),
            Error::LockTimeout(lock) => report.detail(format!("It waited for {lock}.")),
            Error::Deadlock(waits) => report.detail(waits.join(" ")),
            Error::LocksLost => report.detail(
                "The node that kept them failed or lost touch, or the rows were moved or truncated.",
            ),
            _ => report,
        };
        match hint {
            Some(hint) => report.hint(hint),
            None => report,
        }
    }
}

fn classify(error: &Error) -> (PgSqlErrorCode, Option<&'static str>) {
    let (code, hint) = match error {
        Error::Unavailable(shortfall) if shortfall.needed > shortfall.total => {
            (ERRCODE_INSUFFICIENT_RESOURCES, "Nothing was changed. Use a lower consistency level.")
        }
        Error::Unavailable(_) | Error::NoLockManager | Error::LockStuck(_) => (
            ERRCODE_INSUFFICIENT_RESOURCES,
            "Nothing was changed. ring.nodes shows which nodes are down.",
        ),
        Error::InDoubt(_) => (
            ERRCODE_T_R_STATEMENT_COMPLETION_UNKNOWN,
            "It may or may not have taken effect. put with an id, patch, delete, set_add and set_remove are safe to repeat.",
        ),
        Error::Outdated => (ERRCODE_INSUFFICIENT_RESOURCES, "Try again."),
        Error::Stale(_) | Error::Starting | Error::Contended | Error::HotDocument => {
            (ERRCODE_INSUFFICIENT_RESOURCES, "Nothing was changed. Try again.")
        }
        Error::CatchingUp => (
            ERRCODE_INSUFFICIENT_RESOURCES,
            "Nothing was changed. Use another node meanwhile. Catching up needs every other node up, \
             and ring.nodes shows which are down.",
        ),
        Error::InTransit => (
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            "Nothing was written. Write through another node.",
        ),
        Error::FeatureLevelTooLow { .. } => (
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            "The level rises by itself once every node is upgraded and up. The row feature_level of \
             ring.health says which ones it waits for.",
        ),
        Error::NotAtHome => (
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            "If it has moved, call ring.set_address on it. If it is a clone, write through another node.",
        ),
        Error::Removed => (
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            "It has left, was removed, or was started from a backup or as a clone. ring.join makes it a \
             member again, with its old copies set aside. If its name is still listed, add replace => that name. \
             If half of the nodes or more are fenced, use ring.force_new_cluster instead, and name the fenced ones too.",
        ),
        Error::ChangeUnderWay(..) => (ERRCODE_OBJECT_IN_USE, "Wait for it with ring.await_job."),
        Error::ChangeStalled(_) => (
            ERRCODE_T_R_STATEMENT_COMPLETION_UNKNOWN,
            "It goes on by itself when that node is back. ring.jobs shows it, and ring.cancel_job ends it.",
        ),
        Error::ClockSkewed => (
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            "Nothing was written. Correct the clock that is wrong, or use another node.",
        ),
        Error::NoDocument { .. } => (ERRCODE_NO_DATA_FOUND, "ring.put creates a document."),
        Error::LockTimeout(_) => (ERRCODE_LOCK_NOT_AVAILABLE, "ring.locks shows who holds it."),
        Error::TooManyLocks(_) => (
            ERRCODE_PROGRAM_LIMIT_EXCEEDED,
            "Commit in parts, run it while no other large transaction does, or raise \
             ring.locks_before_escalation.",
        ),
        Error::Deadlock(_) => (
            ERRCODE_T_R_DEADLOCK_DETECTED,
            "Run the transaction again. Transactions that lock rows in one order do not deadlock.",
        ),
        Error::Expired { .. } | Error::LocksLost => {
            (ERRCODE_T_R_SERIALIZATION_FAILURE, "Nothing was written. Run the transaction again.")
        }
        Error::Damaged(_) => (
            ERRCODE_DATA_CORRUPTED,
            "Check the nodes' disks. ring.purge clears votes, and an entry of the sweep log goes \
             after ring.sweep_log_retention.",
        ),
        Error::TooDeep(..) => (ERRCODE_PROGRAM_LIMIT_EXCEEDED, "Move it nearer to the top."),
        Error::UnclearField { .. } => (
            ERRCODE_INVALID_PARAMETER_VALUE,
            "UPDATE can name any field, as in SET doc['a']['b'] = '1', doc['a.b'] = '1' or \
             doc = doc #- '{a,0,b}'.",
        ),
        Error::TooLarge { .. } => {
            (ERRCODE_PROGRAM_LIMIT_EXCEEDED, "Split it into several documents.")
        }
        Error::WrongType { .. } => {
            (ERRCODE_INVALID_PARAMETER_VALUE, "Set or unset it with ring.patch first.")
        }
        Error::TooManyOperations => (
            ERRCODE_PROGRAM_LIMIT_EXCEEDED,
            "They are folded once every node is up and no migration runs on the collection: see ring.health.",
        ),
        Error::ConditionFailed { .. } => (
            ERRCODE_T_R_SERIALIZATION_FAILURE,
            "Nothing was written. Read it again with ring.get_versioned.",
        ),
        Error::CollectionDropped => return (ERRCODE_UNDEFINED_TABLE, None),
        Error::NoCollection(_) => (ERRCODE_INVALID_PARAMETER_VALUE, "ring.collections lists them."),
        Error::DependedOn { .. } => (ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST, "Drop that first."),
        Error::TooManyFields => (
            ERRCODE_PROGRAM_LIMIT_EXCEEDED,
            "Each field that is set or unset keeps a version, until ring.put replaces the document, \
             or an object that holds the field is assigned whole.",
        ),
        Error::IndexDefinedDifferently(_) | Error::NoIndex(_) | Error::NoJob(_) => {
            (ERRCODE_INVALID_PARAMETER_VALUE, "ring.jobs lists the indexes and jobs.")
        }
        Error::TooManyIndexes(_) => (ERRCODE_PROGRAM_LIMIT_EXCEEDED, "Drop one first."),
        Error::TooManyCollections(_) => (
            ERRCODE_PROGRAM_LIMIT_EXCEEDED,
            "Drop one first, or keep alike documents in one collection, with partition_by.",
        ),
        Error::NotOwner(_) => return (ERRCODE_INSUFFICIENT_PRIVILEGE, None),
        Error::Duplicate { .. } => (
            ERRCODE_UNIQUE_VIOLATION,
            "ring.put replaces a document, and ON CONFLICT DO NOTHING skips it.",
        ),
        Error::Identity(IdentityError::Changed(_)) => (ERRCODE_FEATURE_NOT_SUPPORTED, NEW_ID_HINT),
        Error::Identity(IdentityError::Expression(_)) => (
            ERRCODE_INVALID_PARAMETER_VALUE,
            "Store its value in a field, and name that, as in 'login.name'. If a field really has \
             such a name, put a backslash before the name.",
        ),
        Error::Identity(IdentityError::WrongId { .. }) => {
            (ERRCODE_INVALID_PARAMETER_VALUE, "Leave the id out, and it is derived.")
        }
        Error::Identity(_) => (
            ERRCODE_INVALID_PARAMETER_VALUE,
            "ring.collections shows each collection's key and partition.",
        ),
        Error::DefinedDifferently(_) => {
            (ERRCODE_INVALID_PARAMETER_VALUE, "ring.collections shows how it is defined.")
        }
        Error::Unreachable { .. } => (
            ERRCODE_INSUFFICIENT_RESOURCES,
            "Check the address, that CREATE EXTENSION pg_ring was run in that database, and that \
             ring_peer can log in there: it needs LOGIN, a line in pg_hba.conf, and its password in \
             the passfile of the node that dials.",
        ),
        Error::NotThisNode(_) => (
            ERRCODE_INVALID_PARAMETER_VALUE,
            "Give the address at which other nodes reach this one.",
        ),
        Error::Membership(refusal) => classify_refusal(refusal),
        Error::OutboxFull => (
            ERRCODE_CONFIGURATION_LIMIT_EXCEEDED,
            "Nothing was written. Write at level one or above, or bring back the nodes that have a \
             backlog in ring.nodes.",
        ),
        Error::WatermarkHeld(_) => (
            ERRCODE_INSUFFICIENT_RESOURCES,
            "Try again later. ring.health says what holds it back.",
        ),
        Error::Referenced { .. } => {
            (ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST, "ring.drop_reference drops the reference.")
        }
        Error::Reference(ReferenceError::TooMany) => {
            (ERRCODE_PROGRAM_LIMIT_EXCEEDED, "Drop one first.")
        }
        Error::Reference(
            ReferenceError::DefinedDifferently(_) | ReferenceError::NoReference(_),
        ) => (ERRCODE_INVALID_PARAMETER_VALUE, "ring.references lists them."),
        Error::Reference(_) | Error::Evaluation(_) => {
            return (ERRCODE_INVALID_PARAMETER_VALUE, None);
        }
        Error::MigrationRunning(_) => (
            ERRCODE_OBJECT_IN_USE,
            "Wait for it with ring.await_job, or end it with ring.cancel_job.",
        ),
        Error::MigrationOvertaken(_) => (
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            "It no longer knows which documents it did. Give it a filter that leaves those out.",
        ),
    };
    (code, Some(hint))
}

fn classify_refusal(refusal: &MembershipError) -> (PgSqlErrorCode, &'static str) {
    const WRONG_STATE: PgSqlErrorCode = ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE;
    match refusal {
        MembershipError::AlreadyMember(_) => (WRONG_STATE, "ring.nodes shows its cluster."),
        MembershipError::HasCollections => {
            (WRONG_STATE, "Drop them first, or run ring.init here and join new nodes to this one.")
        }
        MembershipError::SeedUninitialized => (WRONG_STATE, "Run ring.init on the seed first."),
        MembershipError::RevivesGrant { .. } => (
            WRONG_STATE,
            "A REVOKE under 0.1.0 held on one node only. Repeat it on that node, or GRANT the privilege there, and join again.",
        ),
        MembershipError::NoMember(_) | MembershipError::NoDc(_) | MembershipError::MustSurvive => {
            (ERRCODE_INVALID_PARAMETER_VALUE, "ring.nodes lists them.")
        }
        MembershipError::IsAlive(_) => (WRONG_STATE, "Run ring.leave on it, which loses nothing."),
        MembershipError::NoMajorityLeft => (
            ERRCODE_INSUFFICIENT_RESOURCES,
            "Run ring.force_new_cluster on the other node, and then join this one to it.",
        ),
        MembershipError::LastNode => (WRONG_STATE, "Its documents would have nowhere to go."),
        MembershipError::RemovalIsFinal => (WRONG_STATE, "The node can come back with ring.join."),
        MembershipError::NotSurvivor(_) => (WRONG_STATE, "Leave it out, and join it afterwards."),
        MembershipError::LeftOutIsUp(_) => (WRONG_STATE, "Name it too, or stop it."),
        MembershipError::NoShare => (WRONG_STATE, "ring.nodes shows each node's share."),
        MembershipError::SurvivorsApart(_) => (
            WRONG_STATE,
            "Set ring.allow_resurrection to accept that. Nothing comes back if the backups are less than \
             ring.tombstone_min_age apart. Or leave these nodes out, and join them afterwards.",
        ),
        MembershipError::LosesMajority { .. } => (
            WRONG_STATE,
            "Start it again, so that the share of the nodes that were removed before can move. \
             If it is gone for good, accept the loss with ring.force_new_cluster, naming all nodes that are left.",
        ),
        MembershipError::SeedIsSelf => (
            ERRCODE_INVALID_PARAMETER_VALUE,
            "The seed comes first, and this node's address second.",
        ),
        MembershipError::NameTaken(_) | MembershipError::AddressTaken(_) => (
            ERRCODE_INVALID_PARAMETER_VALUE,
            "ring.nodes on the seed shows those in use. To take a dead or fenced node's place, add replace => its name.",
        ),
        MembershipError::Full(_) => (ERRCODE_PROGRAM_LIMIT_EXCEEDED, "Start another cluster."),
        MembershipError::Cancelled(_) => (WRONG_STATE, "Documents are where they were before it."),
    }
}

/// Unwraps an argument or a column, or raises an error if it is null. A `STRICT` function would
/// instead skip the write silently.
pub fn required<T>(value: Option<T>, name: &str) -> T {
    value.unwrap_or_else(|| bad_argument(format!("{name} must not be null")).raise())
}
