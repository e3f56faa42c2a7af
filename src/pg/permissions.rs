//! A hook that passes on each table that a statement is about to write, once Postgres has allowed
//! that. `_PG_init` installs it for `storage::guard`. It sees `COPY`, and writes through views,
//! rules and `WITH`, each time that a plan runs. It always calls the previous hook.

use std::sync::OnceLock;

use pgrx::pg_guard;
use pgrx::pg_sys::{self, List, Oid};

use super::{items, role};

/// Takes a table, and the role whose privileges allowed the write.
type Listener = fn(Oid, Oid);

#[cfg(feature = "pg15")]
type Requirement = pg_sys::RangeTblEntry;
#[cfg(not(feature = "pg15"))]
type Requirement = pg_sys::RTEPermissionInfo;

const WRITES: pg_sys::AclMode = (pg_sys::ACL_INSERT | pg_sys::ACL_UPDATE | pg_sys::ACL_DELETE) as _;

static HOOKS: OnceLock<(Listener, pg_sys::ExecutorCheckPerms_hook_type)> = OnceLock::new();

/// Installs the hook. An error that `listener` raises fails the statement.
pub fn listen(listener: Listener) {
    // SAFETY: this runs during preloading, when no other thread can touch the hook variable. The
    // library is never unloaded, so the function pointer stays valid.
    HOOKS.get_or_init(|| unsafe {
        (listener, (&raw mut pg_sys::ExecutorCheckPerms_hook).replace(Some(check)))
    });
}

#[cfg(feature = "pg15")]
#[pg_guard]
unsafe extern "C-unwind" fn check(tables: *mut List, raises: bool) -> bool {
    let Some(&(listener, earlier)) = HOOKS.get() else { return true };
    // SAFETY: Postgres passes a live range table. The previous hook gets the same arguments, inside
    // a guard because it may raise an error.
    unsafe {
        pass_on_writes(tables, listener);
        earlier.is_none_or(|hook| pg_sys::ffi::pg_guard_ffi_boundary(|| hook(tables, raises)))
    }
}

#[cfg(not(feature = "pg15"))]
#[pg_guard]
unsafe extern "C-unwind" fn check(tables: *mut List, needs: *mut List, raises: bool) -> bool {
    let Some(&(listener, earlier)) = HOOKS.get() else { return true };
    // SAFETY: Postgres passes live lists. The previous hook gets the same arguments, inside a guard
    // because it may raise an error.
    unsafe {
        pass_on_writes(needs, listener);
        earlier
            .is_none_or(|hook| pg_sys::ffi::pg_guard_ffi_boundary(|| hook(tables, needs, raises)))
    }
}

/// # Safety
/// `requirements` is a live list of [`Requirement`].
unsafe fn pass_on_writes(requirements: *mut List, listener: Listener) {
    // SAFETY: the caller's promise.
    unsafe {
        for requirement in items::<Requirement>(requirements) {
            let Requirement { relid, requiredPerms, checkAsUser, .. } = *requirement;
            if requiredPerms & WRITES != 0 {
                let is_own = checkAsUser == Oid::INVALID;
                listener(relid, if is_own { role::current() } else { checkAsUser });
            }
        }
    }
}
