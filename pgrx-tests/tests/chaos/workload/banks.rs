//! Transfers between accounts by plain `UPDATE`s, and audits that lock all accounts of a bank.

use pgrx_tests::sql_id;

use super::{Acts, Client, id};
use crate::history::{Act, Subject};

const BANKS: u64 = 8;
pub const ACCOUNTS_PER_BANK: u64 = 4;

pub fn set_up() -> String {
    format!(
        r#"INSERT INTO accounts (id, doc) SELECT {}, '{{"balance": 0}}' FROM generate_series(0, {}) n"#,
        sql_id("n"),
        BANKS * ACCOUNTS_PER_BANK - 1
    )
}

fn accounts(bank: u64) -> Vec<u64> {
    (bank * ACCOUNTS_PER_BANK..(bank + 1) * ACCOUNTS_PER_BANK).collect()
}

fn credit(account: u64, amount: i64) -> String {
    let balance = format!("to_jsonb((doc->>'balance')::bigint + {amount})");
    format!("UPDATE accounts SET doc['balance'] = {balance} WHERE id = {}", id(account))
}

impl Client<'_> {
    pub(super) fn use_bank(&mut self) {
        let bank = self.rng.u64(..BANKS);
        if self.rng.u8(..4) == 0 {
            self.audit(bank);
            return;
        }
        let mut accounts = accounts(bank);
        self.rng.shuffle(&mut accounts);
        // So many different amounts that two faults do not cancel out.
        let amount = self.rng.i64(1..1_000_000);
        let debit = format!("BEGIN; {}", credit(accounts[0], -amount));
        // One that is rolled back stops halfway, so it would show if it counted.
        let (parts, end) = match self.rng.u8(..8) {
            0 => (vec![debit], "ROLLBACK"),
            _ => (vec![debit, credit(accounts[1], amount)], "COMMIT"),
        };
        self.call_in_parts("transfer", &parts, end, false, |_, _| Acts::new());
    }

    /// A plain read is no snapshot. This one holds its locks until it has committed, or it fails.
    fn audit(&mut self, bank: u64) -> bool {
        let ids = Vec::from_iter(accounts(bank).into_iter().map(id)).join(", ");
        let sql = format!(
            "SELECT doc->'balance' FROM accounts WHERE id IN ({ids}) ORDER BY id FOR SHARE"
        );
        self.read("audit", &sql, |rows| {
            let balances: Option<_> = rows.iter().map(|row| row.get(0)?.parse().ok()).collect();
            let act = balances.map_or_else(|| Act::Mangled(format!("{rows:?}")), Act::Balances);
            vec![(Subject::Bank(bank), act)]
        })
    }

    pub(super) fn audit_all_banks(&mut self) {
        (0..BANKS)
            .for_each(|bank| assert!(self.audit(bank), "the last audit of bank {bank} failed"));
    }
}
