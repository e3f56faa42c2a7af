//! A two-way channel between the link and a session or maintenance worker, made of two `shm_mq`s.
//! `txn::host` opens channels, and `workers::link` accepts them.
//!
//! Nothing here blocks, since one slow session must not stall the link. What does not fit in a
//! queue stays in the sender's memory until the next flush.
//!
//! Polling an empty `shm_mq` wakes its sender, which would double the context switches of every
//! request. So each side counts the messages that it has begun to send, and the other polls only
//! when it has received fewer.

use std::collections::VecDeque;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use bytes::Bytes;
use pgrx::pg_sys::{self, Oid, shm_mq_result};
use ring_core::ports::host::Ticket;

use super::{in_context, shmem};

const QUEUE_BYTES: usize = 64 << 10;
const HEADER_BYTES: usize = 64;
const SEGMENT_BYTES: usize = HEADER_BYTES + 2 * QUEUE_BYTES;
/// A queue's reader keeps a buffer for the longest message so far, until the queue is closed.
const LONG_MESSAGE_BYTES: usize = 4 * QUEUE_BYTES;
/// The largest payload of a message. `shm_mq` raises an error for a message of a gigabyte.
pub const MOST_BYTES: usize = (1 << 30) - 1024;
const MAGIC: u64 = u64::from_be_bytes(*b"pg_ring1");

#[repr(C)]
#[derive(Default)]
struct Header {
    magic: AtomicU64,
    /// How many messages each side has begun to send, indexed by the sender's side.
    begun: [AtomicU64; 2],
    /// The first ticket whose outcome the caller still wants.
    wanted_from: AtomicU64,
    closed: AtomicBool,
}

const _: () = assert!(size_of::<Header>() <= HEADER_BYTES);

/// The other side has gone.
pub struct Closed;

/// One end of a channel. It is closed by [`Self::close`], or when its process exits. It has no
/// destructor, because that could run after Postgres has unmapped the segment.
pub struct Channel {
    segment: *mut pg_sys::dsm_segment,
    header: *const Header,
    /// 0 for the caller, 1 for the link.
    side: usize,
    outgoing: *mut pg_sys::shm_mq_handle,
    incoming: *mut pg_sys::shm_mq_handle,
    unsent: VecDeque<Bytes>,
    received: u64,
    has_sent_long_message: bool,
}

impl Channel {
    /// Opens a channel to the link. Returns None if the link has stopped accepting channels.
    pub fn to_link() -> Option<Channel> {
        // SAFETY: the new segment has room for the header and both queues, and is set up before the
        // link hears of it.
        unsafe {
            let segment = pg_sys::dsm_create(SEGMENT_BYTES, 0);
            let base = pg_sys::dsm_segment_address(segment);
            base.cast::<Header>().write(Header { magic: MAGIC.into(), ..Header::default() });
            for side in 0..2 {
                pg_sys::shm_mq_create(
                    base.byte_add(HEADER_BYTES + side * QUEUE_BYTES),
                    QUEUE_BYTES,
                );
            }
            let channel = Channel::attach(segment, 0);
            if shmem::shared().call_link(pg_sys::dsm_segment_handle(segment)) {
                return Some(channel);
            }
            channel.close();
            None
        }
    }

    /// The channels that were opened since the link last called this, each with its database.
    pub fn accept() -> Vec<(Oid, Channel)> {
        // SAFETY: a handle can be stale, so the segment is checked to be a channel before it is
        // used.
        let open = |(database, handle)| unsafe {
            // `dsm_attach` raises an error for a segment that is already mapped.
            if !pg_sys::dsm_find_mapping(handle).is_null() {
                return None;
            }
            let segment = pg_sys::dsm_attach(handle).as_mut()?;
            let header = pg_sys::dsm_segment_address(segment).cast::<Header>();
            if pg_sys::dsm_segment_map_length(segment) < SEGMENT_BYTES
                || (*header).magic.swap(0, SeqCst) != MAGIC
            {
                pg_sys::dsm_detach(segment);
                return None;
            }
            Some((database, Channel::attach(segment, 1)))
        };
        shmem::shared().take_callers().into_iter().filter_map(open).collect()
    }

    /// # Safety
    /// `segment` holds a header and two queues, and nobody has taken this side.
    unsafe fn attach(segment: *mut pg_sys::dsm_segment, side: usize) -> Channel {
        unsafe extern "C-unwind" fn mark_closed(
            _: *mut pg_sys::dsm_segment,
            header: pg_sys::Datum,
        ) {
            // SAFETY: detach callbacks run while the segment is still mapped.
            unsafe { (*header.cast_mut_ptr::<Header>()).closed.store(true, SeqCst) };
        }
        // SAFETY: the caller guarantees the layout and that this side is free. The mapping is
        // pinned and the handles are in `TopMemoryContext`, so they outlive any transaction.
        unsafe {
            pg_sys::dsm_pin_mapping(segment);
            let base = pg_sys::dsm_segment_address(segment);
            let queue = |sender: usize| base.byte_add(HEADER_BYTES + sender * QUEUE_BYTES).cast();
            pg_sys::shm_mq_set_sender(queue(side), pg_sys::MyProc);
            pg_sys::shm_mq_set_receiver(queue(1 - side), pg_sys::MyProc);
            let handle = |sender| pg_sys::shm_mq_attach(queue(sender), segment, null_mut());
            let (outgoing, incoming) =
                in_context(pg_sys::TopMemoryContext, || (handle(side), handle(1 - side)));
            // Registered last, so that it runs before the queues' callbacks wake the other side.
            pg_sys::on_dsm_detach(segment, Some(mark_closed), base.into());
            Channel {
                segment,
                header: base.cast(),
                side,
                outgoing,
                incoming,
                unsent: VecDeque::new(),
                received: 0,
                has_sent_long_message: false,
            }
        }
    }

    pub fn close(self) {
        self.header().closed.store(true, SeqCst);
        // SAFETY: both handles and the segment are live until here, and `self` is consumed, so
        // nothing can use them afterwards.
        unsafe {
            pg_sys::shm_mq_detach(self.outgoing);
            pg_sys::shm_mq_detach(self.incoming);
            pg_sys::dsm_detach(self.segment);
        }
    }

    pub fn is_closed(&self) -> bool {
        self.header().closed.load(SeqCst)
    }

    /// Whether the other side holds a large receive buffer, which only closing the channel frees.
    pub fn is_costly_to_keep(&self) -> bool {
        self.has_sent_long_message
    }

    pub fn send(&mut self, message: Bytes) {
        self.has_sent_long_message |= message.len() > LONG_MESSAGE_BYTES;
        self.unsent.push_back(message);
        self.header().begun[self.side].fetch_add(1, SeqCst);
    }

    /// Moves unsent messages into the queue, and returns whether all of them fit. If not, this
    /// process's latch is set when there is room.
    pub fn flush(&mut self) -> Result<bool, Closed> {
        while let Some(message) = self.unsent.front() {
            // Only the last message wakes the other side, which then finds both of a write's
            // acknowledgements at once.
            let wakes = self.unsent.len() == 1;
            // SAFETY: the handle is live until `close`, and the pointer and length are the
            // message's. A partly sent message is offered again unchanged, as `shm_mq` requires.
            match unsafe {
                pg_sys::shm_mq_send(
                    self.outgoing,
                    message.len(),
                    message.as_ptr().cast(),
                    true,
                    wakes,
                )
            } {
                shm_mq_result::SHM_MQ_SUCCESS => drop(self.unsent.pop_front()),
                shm_mq_result::SHM_MQ_WOULD_BLOCK => return Ok(false),
                _ => return Err(Closed),
            }
        }
        Ok(true)
    }

    /// The next complete message, if any. Messages sent before the other side closed are still
    /// delivered.
    pub fn receive(&mut self) -> Result<Option<&[u8]>, Closed> {
        let closed = self.is_closed();
        if self.header().begun[1 - self.side].load(SeqCst) == self.received {
            return if closed { Err(Closed) } else { Ok(None) };
        }
        let (mut length, mut data) = (0, null_mut());
        // SAFETY: the handle is live until `close`. The message's bytes stay valid until the next
        // receive, which cannot happen while the slice borrows `self`.
        unsafe {
            match pg_sys::shm_mq_receive(self.incoming, &raw mut length, &raw mut data, true) {
                shm_mq_result::SHM_MQ_SUCCESS => {
                    self.received += 1;
                    Ok(Some(std::slice::from_raw_parts(data.cast(), length)))
                }
                shm_mq_result::SHM_MQ_WOULD_BLOCK => Ok(None),
                _ => Err(Closed),
            }
        }
    }

    /// Tells the link to drop the outcomes of tickets before `ticket`, so that they do not wake
    /// this side.
    pub fn want_only_from(&self, ticket: Ticket) {
        self.header().wanted_from.store(ticket.0, SeqCst);
    }

    pub fn wants(&self, ticket: Ticket) -> bool {
        ticket.0 >= self.header().wanted_from.load(SeqCst)
    }

    fn header(&self) -> &Header {
        // SAFETY: the segment is mapped until `close`, and the header is all atomics.
        unsafe { &*self.header }
    }
}
