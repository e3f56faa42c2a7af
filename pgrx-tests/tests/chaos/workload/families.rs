//! Parents that stay, go, come back or never come, and children that the sweeper may or may not take.

use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use postgres::SimpleQueryRow;
use uuid::Uuid;

use super::{Acts, Client, id, number_in};
use crate::history::{Act, PARENT, Subject};

pub const GRACE: Duration = Duration::from_secs(3);
pub const SET_UP: &str =
    "SELECT ring.add_reference('children', 'parent', 'parents', 'delete', grace => '3 s');
     SELECT ring.await_job(ring.create_index('children', 'by_family', '((doc->>''family''))'))";

const CHILDREN: u64 = 2;

/// A parent is a register too.
fn parent(family: u64) -> Subject {
    Subject::Register { key: family, field: 'p' }
}

/// A statement, and what it does.
type Step = (String, Acts);

fn put_parent(family: u64, value: u64) -> Step {
    let sql = format!(
        r#"SELECT ring.put('parents', {}, '{{"family": {family}, "p": {value}}}')"#,
        id(family)
    );
    (sql, vec![(Subject::Family(family), Act::Write(PARENT)), (parent(family), Act::Write(value))])
}

fn delete_parent(family: u64) -> Step {
    let sql = format!("SELECT ring.delete('parents', {})", id(family));
    (sql, vec![(Subject::Family(family), Act::Delete), (parent(family), Act::Delete)])
}

fn add_child(family: u64, child: u64) -> Step {
    let parent = Uuid::from_u128(family.into());
    let doc = format!(r#"{{"parent": "{parent}", "family": {family}, "child": {child}}}"#);
    (
        format!("INSERT INTO children (doc) VALUES ('{doc}')"),
        vec![(Subject::Family(family), Act::Write(child))],
    )
}

impl Client<'_> {
    pub(super) fn use_family(&mut self) {
        if self.rng.bool() {
            self.raise_family(self.workload.families.fetch_add(1, SeqCst));
            return;
        }
        let family = self.workload.families.load(SeqCst).saturating_sub(self.rng.u64(..200));
        let sql = format!("SELECT doc->'child' FROM children WHERE doc->>'family' = '{family}'");
        self.read("scan", &sql, |rows| {
            let children = rows.iter().map(|row| number_in(row, 0)).collect();
            vec![(Subject::Family(family), Act::Found(children))]
        });
    }

    /// Stops at the first call that fails.
    fn raise_family(&mut self, family: u64) -> Option<()> {
        let fate = self.rng.u8(..6);
        let mut take = |(sql, acts): Step| self.write("family", &sql, acts).then_some(());
        if fate > 1 {
            take(put_parent(family, 1))?;
        }
        (1..=CHILDREN).try_for_each(|child| take(add_child(family, child)))?;
        match fate {
            0 => Some(()),
            1 => take(put_parent(family, 1)),
            2 => take((format!("BEGIN; {}; ROLLBACK", delete_parent(family).0), Acts::new())),
            3 => {
                take(delete_parent(family))?;
                // Some come back between the sweeper's two checks.
                if family.is_multiple_of(3) {
                    thread::sleep(GRACE.mul_f64(0.9));
                }
                take(put_parent(family, 2))
            }
            _ => take(delete_parent(family)),
        }
    }

    /// The log comes last, since a child is saved there before it goes.
    pub(super) fn read_all_families(&mut self) {
        let count = self.workload.families.load(SeqCst);
        let mut read_all = |table: &str, field: &str, act: fn(u64, Vec<u64>) -> (Subject, Act)| {
            let sql = format!("SELECT doc->'family', doc->'{field}' FROM {table}");
            let by_family = |rows: Vec<SimpleQueryRow>| {
                let mut found = vec![Vec::new(); count as usize];
                rows.iter()
                    .for_each(|row| found[number_in(row, 0) as usize].push(number_in(row, 1)));
                (0..).zip(found).map(|(family, values)| act(family, values)).collect()
            };
            assert!(self.read("scan", &sql, by_family), "the last read of {table} failed");
        };
        read_all("parents", "p", |family, found| {
            (parent(family), Act::Read(found.first().copied()))
        });
        read_all("children", "child", |family, found| (Subject::Family(family), Act::Found(found)));
        read_all("ring.sweep_log", "child", |family, found| {
            (Subject::Family(family), Act::Logged(found))
        });
    }
}
