//! Decides a `put_if` at feature level 1, which has no locks: Paxos on one [`Register`] for each
//! document, among its replicas. A commit calls this to stamp the write, and of rivals that expect
//! one version at most one wins.
//!
//! An acceptor's state is itself a document, in a hidden collection of votes. A ballot is a stamp.
//! The accepted proposal is the document's base, and a promise is a write to one field, so merging
//! keeps the highest of each. A vote counts only if the acceptor holds no higher ballot after the
//! merge. Acceptors may also hold proposals that they did not vote for, which is harmless, since
//! each was safe to make under its ballot. So votes are repaired, moved and purged like any
//! document.
//!
//! Readers never see the register. The winning document is written to the collection by its own
//! commit, or else by the next `put_if`, before that judges its own condition.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use serde_json::value::RawValue;

use super::gather::{Fanout, Gather};
use super::own_node::check_clock;
use super::read::Reader;
use super::replicate::write_all;
use super::scan::depends_on_clock;
use super::under_latest_state;
use super::write_set::{Body, Condition};
use crate::cluster::error::Error;
use crate::cluster::quorum::Level;
use crate::cluster::state::{CollectionId, HiddenKind};
use crate::cluster::watermark::Watermark;
use crate::document::json::Json;
use crate::document::key::Key;
use crate::document::merge::{Base, Document, Versions};
use crate::document::version::{Micros, Stamp, Version, micros};
use crate::ports::host::Host;
use crate::protocol::copies::Write;
use crate::protocol::message::{Reply, Request};
use crate::query::Content;
use crate::stored::Register;

const PROMISE_FIELD: &str = "promise";
/// Winners that may not know of their win are kept for longer than they go on asking, up to this many.
const WINNERS_KEPT: usize = 1024;
const TIMEOUTS_KEPT: u32 = 3;
const LONGEST_BACKOFF: Duration = Duration::from_millis(300);

impl Register {
    /// `current` is the document. Winners more than `kept_for` before `stamp` are forgotten.
    fn followed_by(
        mut self,
        stamp: Stamp,
        body: Option<&Body>,
        current: &Versions,
        kept_for: Micros,
    ) -> Register {
        // With no help, only its own caller can have written it.
        let is_written = |last: &mut Stamp| current.base_version() == Some((*last).into());
        self.winners.pop_if(|last| !self.is_helped && is_written(last));
        self.winners.push(stamp);
        let old = self.winners.partition_point(|it| it.time.saturating_add(kept_for) < stamp.time);
        let dropped = old.max(self.winners.len().saturating_sub(WINNERS_KEPT));
        let forgotten = self.winners.drain(..dropped).next_back().or(self.forgotten);
        let raw = |body: &Body| RawValue::from_string(body.content.as_str().into());
        Register {
            winners: self.winners,
            forgotten,
            is_helped: false,
            doc: body.map(|body| raw(body).expect("a document is JSON")),
            expires_at: body.and_then(|body| body.expires_at),
        }
    }

    /// Taking one that cannot be read for empty would forget its winners, and let a rival win too.
    fn accepted_in(vote: &Document) -> Option<Register> {
        if !matches!(vote.versions.base, Some(Base::Put(_))) {
            return Some(Register::default());
        }
        let is_whole = |it: &Register| it.winners.is_empty() || it.last_write().is_some();
        vote.content.to_record().filter(is_whole)
    }

    /// Exactly what the last winner's own commit writes.
    fn last_write(&self) -> Option<Document> {
        let version = Version::from(*self.winners.last()?);
        let Some(doc) = &self.doc else { return Some(Document::tombstone(version)) };
        let put = Document::put(version, Json::try_from(Arc::from(doc.get())).ok()?);
        Some(if self.expires_at.is_some() { put.expiring(version, self.expires_at) } else { put })
    }

    /// Whether it would name this stamp, if that had won.
    fn remembers(&self, stamp: Stamp) -> bool {
        Some(stamp) > self.forgotten
    }
}

/// What a quorum said to a ballot.
enum Answer {
    /// With their votes, merged.
    Granted(Box<Document>),
    /// By a ballot with this time.
    Outbid(Micros),
}

pub struct CompareAndSet<'a, H> {
    pub host: &'a H,
    pub condition: &'a Condition,
    /// The expiry that the document must have, if the caller's write carries it over.
    pub kept_expiry: Option<Option<Micros>>,
    /// Pinned by the caller's transaction, so no votes are purged under it.
    pub watermark: Watermark,
    /// True for as long as the caller's write may win.
    pub exposed: &'a Cell<bool>,
}

impl<H: Host> CompareAndSet<'_, H> {
    /// Returns the stamp under which the caller is to write `body`, or to delete if there is none.
    pub async fn decide(&self, body: Option<Body>) -> Result<Stamp, Error> {
        let host = self.host;
        let deadline = host.now() + host.timeout();
        let (mut floor, mut proposed) = (self.watermark.time, Vec::new());
        for defeats in 0.. {
            let current =
                current_versions(host, self.condition.collection, self.condition.key).await?;
            let is_written = |stamp: &&Stamp| current.base_version() == Some((**stamp).into());
            if let Some(&stamp) = proposed.iter().find(is_written) {
                return Ok(stamp);
            }
            let mut refusal = refusal(host, self.condition, self.kept_expiry, &current)?;
            if let Some(refusal) =
                refusal.take_if(|_| proposed.is_empty() && self.is_moot(&current))
            {
                return Err(refusal);
            }
            if host.now() >= deadline {
                break;
            }
            let ballot = host.stamp(host.cluster().me, floor.max(current.latest_time()));
            let attempt = Attempt { current, refusal, ballot, body: body.as_ref() };
            let began = host.now();
            match self.attempt(attempt, &mut proposed).await? {
                Step::Won(stamp) => return Ok(stamp),
                Step::Helped => floor = ballot.time,
                Step::Outbid(time) => {
                    floor = time.max(ballot.time);
                    // The rival needs a few rounds in peace, each as long as this one was.
                    let rounds = 4 << defeats.min(8);
                    let longest = ((host.now() - began) * rounds).min(LONGEST_BACKOFF);
                    host.sleep(longest.mul_f64(host.random() as f64 / u64::MAX as f64)).await;
                }
            }
        }
        Err(Error::HotDocument)
    }

    async fn attempt(
        &self,
        attempt: Attempt<'_>,
        proposed: &mut Vec<Stamp>,
    ) -> Result<Step, Error> {
        let Attempt { current, refusal, ballot, body } = attempt;
        let promise = Document::patch(ballot.into(), [PROMISE_FIELD.into()], Json::default());
        let mut register: Register = match self.poll(ballot, promise, Content::All).await? {
            Answer::Granted(accepted) => Register::accepted_in(&accepted).ok_or_else(|| {
                let Condition { collection, key, .. } = self.condition;
                let collection = self.host.cluster().describe(*collection);
                Error::Damaged(format!("the put_if vote on document {} in {collection}", key.id))
            })?,
            Answer::Outbid(time) => return Ok(Step::Outbid(time)),
        };
        let own = register.winners.iter().copied().find(|winner| proposed.contains(winner));
        let last = register.winners.last().map(|&stamp| Version::from(stamp));
        let is_unwritten = own.is_none() && last > current.base_version();
        let is_known = proposed.first().is_none_or(|&first| register.remembers(first));
        if own.is_none() && !is_known {
            return Err(Error::HotDocument);
        }

        // In all other cases the register is proposed as it is. Once that is chosen, no earlier
        // proposal that it lacks can ever be.
        let is_own_turn = own.is_none() && !is_unwritten && refusal.is_none();
        register.is_helped |= is_unwritten;
        if is_own_turn {
            let kept_for = micros(self.host.timeout() * TIMEOUTS_KEPT);
            register = register.followed_by(ballot, body, &current, kept_for);
            proposed.push(ballot);
            self.exposed.set(true);
        }
        let version = ballot.into();
        // It has expired from the start, which leaves it to the next purge.
        let proposal =
            Document::put(version, Json::of_record(&register)).expiring(version, Some(0));
        if let Answer::Outbid(time) = self.poll(ballot, proposal, Content::None).await? {
            return Ok(Step::Outbid(time));
        }
        if let Some(stamp) = own.or(is_own_turn.then_some(ballot)) {
            return Ok(Step::Won(stamp));
        }
        proposed.clear();
        self.exposed.set(false);
        let Some(write) = register.last_write().filter(|_| is_unwritten) else {
            return refusal.map_or(Ok(Step::Helped), Err);
        };
        let (Condition { collection, key, .. }, round) = (self.condition, self.watermark.round);
        write_all(self.host, *collection, Level::Quorum, round, &[(*key, write)]).await?;
        Ok(Step::Helped)
    }

    /// Whether a put or a delete has replaced what the caller expects, so that a read is enough to
    /// refuse it. If that only expired or was folded, an earlier call that expected the same may be in
    /// doubt, and its repetition must settle it.
    fn is_moot(&self, current: &Versions) -> bool {
        let expected_time = self.condition.expected.as_deref().and_then(Versions::time_in);
        expected_time.is_none() || current.base_version().map(|it| it.user.time) > expected_time
    }

    async fn poll(&self, ballot: Stamp, vote: Document, content: Content) -> Result<Answer, Error> {
        let Condition { collection, key, .. } = *self.condition;
        let copies = under_latest_state(self.host, async |cluster| {
            let votes = cluster.hidden(HiddenKind::Votes, cluster.collection(collection)?.origin);
            let votes = votes.ok_or(Error::CollectionDropped)?;
            let placement = cluster.placement(votes)?;
            let needs = &placement.needs(placement.list_of(&key), Level::Quorum);
            let purpose = &|| format!("decide a put_if on {}", cluster.describe(collection));
            let (document, round) = (vote.clone(), self.watermark.round);
            let write =
                Box::new(Write { collection: votes, key, document, needs_base: None, round });
            let request = |_| Request::Exchange(write.clone(), content.clone());
            let copy =
                |reply| if let Reply::Page(mut page) = reply { page.copies.pop() } else { None };
            let gather = Gather { cluster, needs, purpose, fanout: Fanout::Everyone(None) };
            Ok(gather.run(self.host, request, copy).await?)
        })
        .await?;
        let highest =
            copies.values().filter_map(|copy| copy.versions.of_field(PROMISE_FIELD)).max();
        Ok(match highest {
            Some(Version { user: higher, .. }) if higher != ballot => Answer::Outbid(higher.time),
            _ => {
                let accepted = copies.into_values().filter_map(|copy| copy.into_document());
                Answer::Granted(Box::new(accepted.fold(Document::default(), Document::merge)))
            }
        })
    }
}

/// The document's versions, which a quorum has on return.
pub(super) async fn current_versions(
    host: &impl Host,
    collection: CollectionId,
    key: Key,
) -> Result<Versions, Error> {
    under_latest_state(host, async |cluster| {
        let found = Reader::new(host, cluster, collection, Level::Quorum).one(key).await?;
        Ok(found.unwrap_or_default().versions)
    })
    .await
}

/// None if the condition holds, and the document has `kept_expiry` if that is given.
pub(super) fn refusal(
    host: &impl Host,
    Condition { collection, key, expected }: &Condition,
    kept_expiry: Option<Option<Micros>>,
    current: &Versions,
) -> Result<Option<Error>, Error> {
    check_clock(host, depends_on_clock(current))?;
    let found = current.is_visible(host.wall_clock()).then(|| current.to_string());
    let has_expiry = kept_expiry.is_none_or(|at| at == current.expires_at());
    let complaint = match (expected, found) {
        (expected, found) if *expected == found && has_expiry => return Ok(None),
        (None, _) => "already exists",
        (_, None) => "does not exist",
        _ => "does not have the expected version",
    };
    let collection = host.cluster().collection(*collection)?.name.clone();
    Ok(Some(Error::ConditionFailed { collection, id: key.id, complaint }))
}

struct Attempt<'a> {
    /// The document, as it was read before the ballot was chosen.
    current: Versions,
    refusal: Option<Error>,
    ballot: Stamp,
    body: Option<&'a Body>,
}

enum Step {
    Won(Stamp),
    /// It wrote another's winner, so the condition must be judged again.
    Helped,
    Outbid(Micros),
}
