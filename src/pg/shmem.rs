//! The little that all of a server's processes share. It is all atomics, so nobody waits to use it.

pub mod peer_sessions;
mod slot_assignment;

use std::cell::OnceCell;
use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, AtomicUsize};

use pgrx::pg_guard;
use pgrx::pg_sys::{self, Oid};
use ring_core::cluster::state::MAX_MEMBERS;
use ring_core::document::clock::Clock;
use ring_core::document::version::NodeId;
use ring_core::ports::stats::Stats;
use ring_core::ports::trust::Trust;

use self::peer_sessions::PeerSession;
use self::slot_assignment::{SlotAssignment, SlotAssignments};
use super::{catalog, os, wait};

const CALLER_SLOTS: usize = 256;
const LOCK: &CStr = c"pg_ring";

/// Its atomics start as zeroes.
pub struct Shared {
    pub clock: Clock,
    link_latch: AtomicPtr<pg_sys::Latch>,
    /// Channels that the link has yet to pick up: a database and a segment, or zero.
    callers: [AtomicU64; CALLER_SLOTS],
    has_callers: AtomicBool,
    pub suspects: NodeList,
    pub laggards: NodeList,
    /// When a copy was last written, in seconds of [`os::now`], by a hash of its collection.
    pub written_at: [AtomicU32; 8192],
    /// How many the peers of all databases need.
    pub peer_connections: AtomicUsize,
    /// Whether that is known yet.
    pub peers_are_counted: AtomicBool,
    /// This and the next two have an entry for each process that the server can have.
    peer_sessions: &'static [PeerSession],
    slot_assignments: SlotAssignments,
    databases: &'static [DatabaseSlot],
}

/// Of all databases, as node ids are random. A torn read is harmless, since this is a hint.
pub struct NodeList {
    nodes: [AtomicU64; MAX_MEMBERS],
    count: AtomicUsize,
}

impl NodeList {
    pub fn set(&self, nodes: impl Iterator<Item = NodeId>) {
        let mut count = 0;
        for (slot, node) in self.nodes.iter().zip(nodes) {
            slot.store(node.0, SeqCst);
            count += 1;
        }
        self.count.store(count, SeqCst);
    }

    pub fn contains(&self, node: NodeId) -> bool {
        self.nodes.iter().take(self.count.load(SeqCst)).any(|slot| slot.load(SeqCst) == node.0)
    }
}

/// Starts as zeroes.
pub struct DatabaseSlot {
    /// How many its peers need.
    pub peer_connections: AtomicUsize,
    /// How many of its commits ended in doubt.
    pub doubts: AtomicU64,
    /// Which half of its outbox takes appends.
    pub second_half_is_active: AtomicBool,
    pub clock_is_skewed: AtomicBool,
    /// What its outbox takes on disk, or will once that has become hints.
    pub outbox_bytes: AtomicU64,
    /// How often that has been corrected by the size of the files.
    pub outbox_measurements: AtomicU64,
    /// Its maintenance worker is ending of its own accord, between two transactions.
    pub maintenance_worker_steps_aside: AtomicBool,
    /// Since its mark was last raised.
    pub has_written: AtomicBool,
    /// When a peer last took it for another node, in microseconds of [`os::now`], or zero.
    pub mistaken_at: AtomicU64,
    /// Since when a peer's call would have been heard, in the same units, or zero.
    pub listening_since: AtomicU64,
    trust: AtomicUsize,
    pub stats: Stats,
}

impl DatabaseSlot {
    pub fn trust(&self) -> Trust {
        use Trust::{AtHome, CatchingUp, Isolated, Unchecked, Vouched};
        [Unchecked, Isolated, CatchingUp, Vouched, AtHome][self.trust.load(SeqCst)]
    }

    pub fn raise_trust(&self, trust: Trust) {
        self.trust.fetch_max(trust as usize, SeqCst);
    }
}

static SHARED: AtomicPtr<Shared> = AtomicPtr::new(null_mut());
static EARLIER_HOOKS: OnceLock<(pg_sys::shmem_request_hook_type, pg_sys::shmem_startup_hook_type)> =
    OnceLock::new();

pub fn request() {
    #[pg_guard]
    extern "C-unwind" fn on_request() {
        // SAFETY: this is the hook's purpose, and the earlier hook expects to be called from it.
        unsafe {
            EARLIER_HOOKS
                .get()
                .and_then(|hooks| hooks.0)
                .inspect(|hook| pg_sys::ffi::pg_guard_ffi_boundary(|| hook()));
            let each =
                size_of::<PeerSession>() + size_of::<SlotAssignment>() + size_of::<DatabaseSlot>();
            let padding = 4 * pg_sys::PG_CACHE_LINE_SIZE as usize;
            pg_sys::RequestAddinShmemSpace(size_of::<Shared>() + processes() * each + padding);
            pg_sys::RequestNamedLWLockTranche(LOCK.as_ptr(), 1);
        }
    }
    #[pg_guard]
    extern "C-unwind" fn on_startup() {
        // SAFETY: only the postmaster runs this, with no child alive, also after a crash. The blocks
        // are those that were requested. Any atomic may be all zeroes, and the other fields are written.
        unsafe {
            EARLIER_HOOKS
                .get()
                .and_then(|hooks| hooks.1)
                .inspect(|hook| pg_sys::ffi::pg_guard_ffi_boundary(|| hook()));
            let block = allocate::<Shared>(c"pg_ring", 1);
            let lock = &raw mut (*pg_sys::GetNamedLWLockTranche(LOCK.as_ptr())).lock;
            let slot_assignments =
                SlotAssignments::new(for_each_process(c"pg_ring tenancies"), lock);
            (&raw mut (*block).clock).write(Clock::new(os::seed() as u32));
            (&raw mut (*block).slot_assignments).write(slot_assignments);
            (&raw mut (*block).databases).write(for_each_process(c"pg_ring databases"));
            (&raw mut (*block).peer_sessions).write(for_each_process(c"pg_ring peer sessions"));
            SHARED.store(block, SeqCst);
        }
        wait::name_events();
    }
    // SAFETY: preloading is single-threaded, and is when hooks are to be set.
    unsafe {
        EARLIER_HOOKS.get_or_init(|| (pg_sys::shmem_request_hook, pg_sys::shmem_startup_hook));
        pg_sys::shmem_request_hook = Some(on_request);
        pg_sys::shmem_startup_hook = Some(on_startup);
    }
}

fn processes() -> usize {
    // SAFETY: set before shared memory is requested, and never again.
    unsafe { pg_sys::MaxBackends as usize }
}

/// Zeroed, and aligned to a cache line.
///
/// # Safety
/// Shared memory is being set up, and this much was requested.
unsafe fn allocate<T>(name: &CStr, count: usize) -> *mut T {
    // SAFETY: the caller's promise.
    unsafe {
        let block = pg_sys::ShmemInitStruct(name.as_ptr(), count * size_of::<T>(), &mut false);
        block.cast::<T>().write_bytes(0, count);
        block.cast()
    }
}

/// # Safety
/// As for [`allocate`], and `T` may be all zeroes.
unsafe fn for_each_process<T>(name: &CStr) -> &'static [T] {
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts(allocate(name, processes()), processes()) }
}

pub fn shared() -> &'static Shared {
    // SAFETY: the pointer is null or was set before this process forked, to memory that outlives it.
    unsafe { SHARED.load(SeqCst).as_ref() }.expect("shared memory is set up")
}

impl Shared {
    pub fn become_link(&self) {
        // SAFETY: set once, before a worker's main function runs.
        self.link_latch.store(unsafe { pg_sys::MyLatch }, SeqCst);
    }

    /// Asks the link to pick up a channel. False if too many are waiting for it already.
    pub(super) fn call_link(&self, segment: pg_sys::dsm_handle) -> bool {
        let caller = u64::from(catalog::database().to_u32()) << 32 | u64::from(segment);
        let placed = self
            .callers
            .iter()
            .any(|slot| slot.compare_exchange(0, caller, SeqCst, SeqCst).is_ok());
        self.has_callers.store(true, SeqCst);
        let latch = self.link_latch.load(SeqCst);
        if !latch.is_null() {
            // SAFETY: a process's latch is in shared memory. If the link is gone, a stranger wakes.
            unsafe { pg_sys::SetLatch(latch) };
        }
        placed
    }

    pub(super) fn take_callers(&self) -> Vec<(Oid, pg_sys::dsm_handle)> {
        if !self.has_callers.swap(false, SeqCst) {
            return Vec::new();
        }
        let callers =
            self.callers.iter().map(|slot| slot.swap(0, SeqCst)).filter(|&caller| caller != 0);
        callers.map(|caller| (Oid::from((caller >> 32) as u32), caller as u32)).collect()
    }

    pub fn this_database(&self) -> &DatabaseSlot {
        thread_local! {
            static SLOT: OnceCell<usize> = const { OnceCell::new() };
        }
        // SAFETY: a slot is all atomics, which may be zeroes, and no process has this one as its own.
        let clear = |slot: usize| unsafe {
            std::ptr::from_ref(&self.databases[slot]).cast_mut().write_bytes(0, 1)
        };
        let enter = || self.slot_assignments.enter(catalog::database(), clear);
        &self.databases[SLOT.with(|slot| *slot.get_or_init(enter))]
    }

    /// It has one at least while its maintenance worker runs.
    pub fn database(&self, database: Oid) -> Option<&DatabaseSlot> {
        self.slot_assignments.find(database).map(|slot| &self.databases[slot])
    }
}
