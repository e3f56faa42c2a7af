//! The small amount of memory that all of a server's processes share: the clock, the link's view of
//! peers, and counters for each database. Every layer above `pg` but `table` reaches it through
//! [`shared`].
//!
//! The shared values are atomics, so that nobody waits to use them. They start as zeroes, also
//! after a crash, so zero must be a valid value for each. Only the read leases are behind a lock.

pub mod directory;
mod locked;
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
use ring_core::cluster::lease::LeaseTable;
use ring_core::cluster::state::MAX_MEMBERS;
use ring_core::document::clock::Clock;
use ring_core::document::version::NodeId;
use ring_core::ports::stats::Stats;
use ring_core::ports::trust::Trust;

use self::directory::Directory;
use self::locked::Locked;
use self::peer_sessions::PeerSession;
use self::slot_assignment::{SlotAssignment, SlotAssignments};
use super::{catalog, os, wait};

const CALLER_SLOTS: usize = 256;
const LOCK: &CStr = c"pg_ring";

/// The server-wide shared state. Its atomics start as zeroes.
pub struct Shared {
    pub clock: Clock,
    link_latch: AtomicPtr<pg_sys::Latch>,
    /// Channels that the link has yet to accept. Each is a database OID and a segment handle, or
    /// zero.
    callers: [AtomicU64; CALLER_SLOTS],
    has_callers: AtomicBool,
    /// The peers that seem unable to answer.
    pub suspects: NodeList,
    /// The peers that answer much more slowly than the quickest.
    pub laggards: NodeList,
    /// When a copy was last written, in seconds of [`os::now`], indexed by a hash of its
    /// collection.
    pub written_at: [AtomicU32; 8192],
    /// The highest transaction id that has written a copy, indexed in the same way.
    pub last_writers: [AtomicU64; 8192],
    /// How many connections the peers of all databases need.
    pub peer_connections: AtomicUsize,
    /// Whether `peer_connections` is known yet.
    pub peers_are_counted: AtomicBool,
    /// Rises before any database's ledger changes a term.
    pub term_changes: AtomicU64,
    pub directory: Directory,
    pub leases: Locked<LeaseTable>,
    /// This and the next two have an entry for each process that the server can have.
    peer_sessions: &'static [PeerSession],
    slot_assignments: SlotAssignments,
    databases: &'static [DatabaseSlot],
}

/// A set of nodes. One set serves all databases, since node ids are random. A torn read is
/// harmless, because the set only guides which replicas to ask.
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

/// One database's shared state. It starts as zeroes.
pub struct DatabaseSlot {
    /// How many connections this database's peers need.
    pub peer_connections: AtomicUsize,
    /// How many of its commits ended in doubt.
    pub doubts: AtomicU64,
    /// Which half of its outbox takes appends.
    pub second_half_is_active: AtomicBool,
    pub clock_is_skewed: AtomicBool,
    pub clock_is_disputed: AtomicBool,
    /// The bytes that the outbox takes on disk, or will take once its entries have become hints.
    pub outbox_bytes: AtomicU64,
    /// How many times `outbox_bytes` has been corrected from the size of the files.
    pub outbox_measurements: AtomicU64,
    /// Whether the maintenance worker is exiting voluntarily, between two transactions.
    pub maintenance_worker_steps_aside: AtomicBool,
    /// Whether a write has committed since the incarnation counter was last raised.
    pub has_written: AtomicBool,
    /// Whether [`Shared::directory`] has all of its unfinished records.
    pub ledger_is_listed: AtomicBool,
    /// How many staged transactions stand still, and since when the oldest does, in microseconds of
    /// [`os::now`], or zero.
    pub undecided: AtomicU64,
    pub undecided_since: AtomicU64,
    /// When a peer last mistook this database for another node, in microseconds of [`os::now`], or
    /// zero.
    pub mistaken_at: AtomicU64,
    /// Since when peers have been able to call this database, in the same units, or zero.
    pub listening_since: AtomicU64,
    trust: AtomicUsize,
    pub stats: Stats,
}

impl DatabaseSlot {
    /// Zeroes the slot for another database. The stores are atomic because a caller of
    /// [`Shared::database`], such as the link, may still be using it.
    fn clear(&self) {
        let DatabaseSlot {
            peer_connections,
            doubts,
            second_half_is_active,
            clock_is_skewed,
            clock_is_disputed,
            outbox_bytes,
            outbox_measurements,
            maintenance_worker_steps_aside,
            has_written,
            ledger_is_listed,
            undecided,
            undecided_since,
            mistaken_at,
            listening_since,
            trust,
            stats,
        } = self;
        for number in [
            doubts,
            outbox_bytes,
            outbox_measurements,
            undecided,
            undecided_since,
            mistaken_at,
            listening_since,
        ] {
            number.store(0, SeqCst);
        }
        for flag in [
            second_half_is_active,
            clock_is_skewed,
            clock_is_disputed,
            maintenance_worker_steps_aside,
            has_written,
            ledger_is_listed,
        ] {
            flag.store(false, SeqCst);
        }
        peer_connections.store(0, SeqCst);
        trust.store(0, SeqCst);
        stats.clear();
    }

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
        // SAFETY: both requests are valid in this hook, and Postgres copies the name. The previous
        // hook is called inside a guard because it may raise an error.
        unsafe {
            EARLIER_HOOKS
                .get()
                .and_then(|hooks| hooks.0)
                .inspect(|hook| pg_sys::ffi::pg_guard_ffi_boundary(|| hook()));
            let each =
                size_of::<PeerSession>() + size_of::<SlotAssignment>() + size_of::<DatabaseSlot>();
            let padding = 4 * pg_sys::PG_CACHE_LINE_SIZE as usize;
            pg_sys::RequestAddinShmemSpace(size_of::<Shared>() + processes() * each + padding);
            pg_sys::RequestNamedLWLockTranche(LOCK.as_ptr(), 2);
        }
    }
    #[pg_guard]
    extern "C-unwind" fn on_startup() {
        // SAFETY: only the postmaster runs this, with no child alive, also after a crash.
        // `on_request` reserved these blocks. All zeroes is valid for an atomic, and the other
        // fields are written before the pointer is published.
        unsafe {
            EARLIER_HOOKS
                .get()
                .and_then(|hooks| hooks.1)
                .inspect(|hook| pg_sys::ffi::pg_guard_ffi_boundary(|| hook()));
            let block = allocate::<Shared>(c"pg_ring", 1);
            let locks = pg_sys::GetNamedLWLockTranche(LOCK.as_ptr());
            let [lock, lease_lock] = [0, 1].map(|at| &raw mut (*locks.add(at)).lock);
            let leases = LeaseTable::new(os::since_boot(), os::seed());
            (&raw mut (*block).leases).write(Locked::new(lease_lock, leases));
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
    // SAFETY: this runs during preloading, when no other thread can touch the hook variables.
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

/// Allocates `count` values in shared memory, zeroed and aligned to a cache line.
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
    // SAFETY: the pointer is null or was set before this process forked, to memory that outlives
    // it.
    unsafe { SHARED.load(SeqCst).as_ref() }.expect("shared memory is set up")
}

impl Shared {
    pub fn become_link(&self) {
        // SAFETY: set once, before a worker's main function runs.
        self.link_latch.store(unsafe { pg_sys::MyLatch }, SeqCst);
    }

    /// Asks the link to accept a channel. Returns false if too many are already waiting.
    pub(super) fn call_link(&self, segment: pg_sys::dsm_handle) -> bool {
        let caller = u64::from(catalog::database().to_u32()) << 32 | u64::from(segment);
        let placed = self
            .callers
            .iter()
            .any(|slot| slot.compare_exchange(0, caller, SeqCst, SeqCst).is_ok());
        self.has_callers.store(true, SeqCst);
        let latch = self.link_latch.load(SeqCst);
        if !latch.is_null() {
            // SAFETY: the latch is in shared memory, so the pointer stays valid. If the link has
            // exited, at worst an unrelated process is woken.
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
        let clear = |slot: usize| self.databases[slot].clear();
        let enter = || self.slot_assignments.enter(catalog::database(), clear);
        &self.databases[SLOT.with(|slot| *slot.get_or_init(enter))]
    }

    /// The database's slot, if it has one. It always has one while its maintenance worker runs.
    pub fn database(&self, database: Oid) -> Option<&DatabaseSlot> {
        self.slot_assignments.find(database).map(|slot| &self.databases[slot])
    }
}
