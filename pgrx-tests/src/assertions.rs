//! Assertions that tests make on the errors that a server sends.

use std::fmt::Debug;

use postgres::Error;
use postgres::error::{DbError, SqlState};

/// The SQLSTATE of a failure. A success has none, and neither has a lost connection.
pub fn sqlstate<T>(result: &Result<T, Error>) -> Option<&str> {
    result.as_ref().err()?.code().map(SqlState::code)
}

/// Whether a transaction failed because its row locks were lost. A failed `put_if` has the same code.
pub fn has_lost_locks<T>(result: &Result<T, Error>) -> bool {
    let error = result.as_ref().err().and_then(Error::as_db_error);
    sqlstate(result) == Some("40001") && error.is_some_and(|it| it.message().contains("row locks"))
}

/// Asserts that a statement failed with this SQLSTATE, and returns the error for a look at its
/// text.
#[track_caller]
pub fn assert_sqlstate<T: Debug>(result: Result<T, Error>, expected: &str) -> DbError {
    match result.as_ref().err().and_then(Error::as_db_error) {
        Some(error) if error.code().code() == expected => error.clone(),
        _ => panic!("expected SQLSTATE {expected}, got {result:?}"),
    }
}
