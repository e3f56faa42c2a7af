//! The link serves every session, so it must outlast them, and keep nothing for those that are idle.

use pgrx_tests::tending::{await_sync, start, untended};
use pgrx_tests::{Session, Sql};

const SESSIONS: usize = 24;
const DOCUMENT_BYTES: i64 = 8 << 20;

fn private_bytes_of_link(session: &mut Session) -> i64 {
    session.value(
        r"SELECT substring(pg_read_file(format('/proc/%s/status', pid)) FROM 'RssAnon:\s*(\d+)')::bigint << 10
          FROM pg_stat_activity WHERE backend_type = 'pg_ring link'",
    )
}

#[test]
fn cancelling_every_statement_leaves_the_link_running() {
    let cluster = start(untended(1), &["docs"]);
    let mut a = cluster.session("a");
    let link = a.show("SELECT pid FROM pg_stat_activity WHERE backend_type = 'pg_ring link'");
    assert_eq!(a.show(&format!("SELECT pg_cancel_backend({link})")), "t");
    // Only a link that has had the signal can answer this.
    a.comes_to_show("SELECT ring.ready()", "t");
    assert_eq!(
        a.show("SELECT pid FROM pg_stat_activity WHERE backend_type = 'pg_ring link'"),
        link
    );
}

mod long {
    use super::*;

    #[test]
    fn the_link_keeps_no_memory_for_sessions_that_once_wrote_a_large_document() {
        let cluster = start(untended(2), &["docs"]);
        let put = format!(
            "SELECT ring.put('docs', u(1), jsonb_build_object('text', repeat('x', {DOCUMENT_BYTES})))"
        );
        let mut sessions: Vec<Session> = (0..SESSIONS).map(|_| cluster.session("a")).collect();
        // At `one` the write goes to the link only after the commit.
        for (session, level) in sessions.iter_mut().zip(["all", "one"].into_iter().cycle()) {
            session.at(level).run(&put);
        }
        await_sync(&mut sessions[0]);

        let bytes = private_bytes_of_link(&mut sessions[0]);
        assert!(bytes < SESSIONS as i64 * DOCUMENT_BYTES / 2, "the link has {} MB", bytes >> 20);
        for session in &mut sessions {
            assert_eq!(session.at("all").show("SELECT count(*) FROM docs"), "1");
        }
    }
}
