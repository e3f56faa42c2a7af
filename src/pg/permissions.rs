//! A hook that passes on each table that a statement is about to use, once Postgres has allowed
//! that. `_PG_init` installs it for `storage::guard`. It sees `COPY`, and uses through views,
//! rules and `WITH`, each time that a plan runs. It always calls the previous hook.

use std::sync::OnceLock;

use pgrx::pg_guard;
use pgrx::pg_sys::{self, List, Oid};

use super::compat::tables::Requirement;
use super::items;
use super::role::{self, Privilege};

/// Takes a table, the role whose privileges allowed its use, and one of those that were needed.
type Listener = fn(Oid, Oid, Privilege);

const USES: [Privilege; 4] =
    [Privilege::Select, Privilege::Insert, Privilege::Update, Privilege::Delete];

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
        pass_on(tables, listener);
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
        pass_on(needs, listener);
        earlier
            .is_none_or(|hook| pg_sys::ffi::pg_guard_ffi_boundary(|| hook(tables, needs, raises)))
    }
}

/// # Safety
/// `requirements` is a live list of [`Requirement`].
unsafe fn pass_on(requirements: *mut List, listener: Listener) {
    // SAFETY: the caller's promise.
    unsafe {
        for requirement in items::<Requirement>(requirements) {
            let Requirement { relid, requiredPerms, checkAsUser, .. } = *requirement;
            let role = if checkAsUser == Oid::INVALID { role::current() } else { checkAsUser };
            for privilege in
                USES.into_iter().filter(|&it| requiredPerms & it as pg_sys::AclMode != 0)
            {
                listener(relid, role, privilege);
            }
        }
    }
}
