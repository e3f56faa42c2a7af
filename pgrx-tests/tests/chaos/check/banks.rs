//! Whenever all accounts of a bank are locked and read, their balances add up to zero.

use super::{Breach, Step, Verdict};
use crate::history::Act;
use crate::workload::banks::ACCOUNTS_PER_BANK;

/// The witnesses are the last audit that was right and the first that was not.
pub fn check<'a>(steps: &[Step<'a>]) -> Verdict<'a> {
    let is_wrong = |step: &Step| match step.act {
        Act::Balances(all) => all.len() as u64 != ACCOUNTS_PER_BANK || all.iter().sum::<i64>() != 0,
        _ => false,
    };
    match steps.iter().position(is_wrong) {
        Some(at) => Err((Breach::BooksDoNotBalance, steps[at.saturating_sub(1)..=at].to_vec())),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::Breach::BooksDoNotBalance;
    use crate::check::script::Script;
    use crate::history::{Act, Subject};

    #[test]
    fn half_a_transfer_a_lost_update_and_a_lost_account_are_found() {
        let audit = |found: &[i64]| {
            Script::on(Subject::Bank(0)).then(Act::Balances(found.into())).breaches()
        };
        assert_eq!(audit(&[-12, 5, 7, 0]), []);
        assert_eq!(audit(&[-5, 0, 0, 0]), [BooksDoNotBalance]);
        assert_eq!(audit(&[-7, 5, 7, 0]), [BooksDoNotBalance]);
        assert_eq!(audit(&[-12, 5, 7]), [BooksDoNotBalance]);
    }
}
