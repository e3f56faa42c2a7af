//! Checks that every copy and every read is explained by the writes. It does not use the core's
//! merge, which is under test.
//!
//! An absent field or document can have several explanations. A read is taken to have seen the
//! oldest that is allowed, which asks the least of later reads, so no alarm is false.

use std::collections::BTreeMap;

use ring_core::cluster::quorum::Level;
use ring_core::document::merge::{Base, Document};
use ring_core::document::version::Version;

use crate::history::fields::{
    BASE_FIELD, EXPIRY_FIELD, Fields, MIGRATED_FIELD, MIGRATION_ADDS, PARENT_FIELD, all_fields,
    version_of, with_expiry,
};
use crate::history::{
    Action, DocumentHistory, Effect, Fate, History, Intent, Promise, Read, Stored, Tick, Violation,
    Work, Write,
};

/// For each field, the version of the write that decides it.
type View = BTreeMap<&'static str, Version>;

pub fn check(history: &History) -> Vec<Violation> {
    let mut violations = Vec::new();
    let mut versions = BTreeMap::new();
    for (&id, document) in &history.documents {
        let mut broke = |promise, tick, what| {
            violations.push(Violation { promise, document: Some(id), tick, what });
        };
        for write in document.writes.iter().filter(|write| write.fate != Fate::Refused) {
            if let Some(other) = versions.insert(write.version, write) {
                broke(
                    Promise::UniqueVersions,
                    write.commit_began,
                    format!("{write:?} and {other:?}"),
                );
            }
        }
        let rewrites = document.background.iter().filter_map(|work| rewrite(document, work));
        let writes: Vec<Write> = document.writes.iter().cloned().chain(rewrites).collect();
        for Stored { tick, copy, .. } in &document.stored {
            if content_of(copy, &writes) != Some(with_expiry(copy)) {
                broke(Promise::Atomicity, *tick, format!("nobody committed {copy:?}"));
            }
        }
        check_order(document, &writes, &mut broke);
    }
    violations
}

/// Models a write of background work as the patch that it should be: it changes one field, and is
/// applied only once to a user's value.
fn rewrite(document: &DocumentHistory, work: &Work) -> Option<Write> {
    let (version, field, value) = match work.action {
        Action::Removal(_) => return None,
        Action::Cut(version) => (version, PARENT_FIELD, None),
        Action::Migration(version) => {
            let before = document.users_value(MIGRATED_FIELD, version)?;
            (version, MIGRATED_FIELD, Some(before + MIGRATION_ADDS))
        }
    };
    let effect = Effect::Patch([(field.into(), value)].into());
    let intent = Intent { effect, statements: Vec::new(), base: None };
    Some(Write { intent, version, commit_began: work.tick, fate: Fate::InDoubt })
}

/// What a copy with these versions must hold, if all of them belong to writes that may exist.
fn content_of(copy: &Document, writes: &[Write]) -> Option<Fields> {
    let effect = |version| {
        let write = writes.iter().find(|w| w.version == version && w.fate != Fate::Refused);
        write.map(|write| &write.intent.effect)
    };
    let mut content = match copy.versions.base {
        None => Fields::new(),
        Some(base) => match (base, effect(base.version())?) {
            (Base::Put(_), Effect::Put(fields)) => fields.clone(),
            (Base::Delete(_), Effect::Delete) => Fields::new(),
            _ => return None,
        },
    };
    let fields = copy.versions.fields.iter().map(|(name, write)| (&name[..], write.version()));
    let expiry = copy.versions.expiry.map(|expiry| (EXPIRY_FIELD, expiry.version));
    for (name, version) in fields.chain(expiry) {
        match effect(version)?.decides(name)? {
            Some(value) => content.insert(name.into(), value),
            None => content.remove(name),
        };
    }
    Some(content)
}

fn check_order(
    document: &DocumentHistory,
    writes: &[Write],
    broke: &mut impl FnMut(Promise, Tick, String),
) {
    // What has been acknowledged or read at quorum, and since when.
    let mut settled: Vec<(Tick, View)> = Vec::new();
    for write in &document.writes {
        if let Fate::Acknowledged(tick) = write.fate
            && write.intent.statements.iter().any(|&(level, _)| is_majority(level))
        {
            let decided = all_fields().filter(|field| write.intent.effect.decides(field).is_some());
            settled.push((tick, decided.map(|field| (field, write.version)).collect()));
        }
    }

    for read in &document.reads {
        let floor = if is_majority(read.level) { as_of(&settled, read.began) } else { View::new() };
        match explain(read, &floor, document, writes) {
            Ok(view) if is_majority(read.level) => settled.push((read.ended, view)),
            Ok(_) => {}
            Err(promise) => broke(promise, read.ended, format!("{read:?} after {}", show(&floor))),
        }
    }

    for write in document.writes.iter().filter(|write| write.fate != Fate::Refused) {
        let at_quorum = write.intent.statements.iter().filter(|&&(level, _)| is_majority(level));
        let Some(began) = at_quorum.map(|&(_, began)| began).max() else { continue };
        let floor = as_of(&settled, began);
        if floor.values().any(|&earlier| earlier >= write.version) {
            let what = format!("{write:?} is not above {}", show(&floor));
            broke(Promise::LaterWriteWins, write.commit_began, what);
        }
    }
}

pub fn is_majority(level: Level) -> bool {
    matches!(level, Level::Quorum | Level::EachQuorum | Level::All)
}

fn as_of(settled: &[(Tick, View)], tick: Tick) -> View {
    let mut latest = View::new();
    for (&field, &version) in settled.iter().filter(|(at, _)| *at < tick).flat_map(|(_, view)| view)
    {
        latest.entry(field).and_modify(|known| *known = version.max(*known)).or_insert(version);
    }
    latest
}

/// The oldest view, not below `floor`, that gives what the read found.
fn explain(
    read: &Read,
    floor: &View,
    document: &DocumentHistory,
    writes: &[Write],
) -> Result<View, Promise> {
    let possible = writes.iter().filter(|w| w.fate != Fate::Refused && w.commit_began < read.ended);
    let leaving = |field: &'static str, value: Option<u64>| {
        possible.clone().filter(move |write| write.intent.effect.decides(field) == Some(value))
    };
    let Some(found) = &read.found else {
        let Some(&least) = floor.get(BASE_FIELD) else { return Ok(View::new()) };
        // Replicas that name no match repair nothing, so such a read settles nothing either.
        let fails_under = |put: &Write| {
            let values_of = |field: &str| {
                let is_fresh = |write: &&Write| Some(&write.version) >= floor.get(field);
                let origins = possible.clone().filter(|it| applies_to(put.version, it));
                origins.filter(is_fresh).filter_map(|it| it.intent.effect.decides(field)).collect()
            };
            read.unless.as_ref().is_some_and(|predicate| predicate.may_fail(&values_of))
        };
        let is_fresh_put =
            |it: &&Write| matches!(it.intent.effect, Effect::Put(_)) && it.version >= least;
        if possible.clone().filter(is_fresh_put).any(fails_under) {
            return Ok(View::new());
        }
        let is_expiry = |write: &Write| {
            Some(&write.version) >= floor.get(EXPIRY_FIELD).max(Some(&least))
                && write
                    .intent
                    .effect
                    .decides(EXPIRY_FIELD)
                    .flatten()
                    .is_some_and(|at| at <= *read.clock.end())
        };
        let is_purge = |purge: &Stored| {
            let covers =
                |(field, &version)| version_of(&purge.copy.versions, field) >= Some(version);
            purge.tick < read.ended
                && floor.iter().map(|(&field, version)| (field, version)).all(covers)
        };
        if possible.clone().any(is_expiry)
            || document.purged.iter().any(is_purge)
            || document.was_swept(read.ended, |field| floor.get(field).copied())
        {
            return Ok(View::new());
        }
        let is_overridden =
            document.was_swept(read.ended, |field| (field == BASE_FIELD).then_some(least));
        let broken = if is_overridden { Promise::UsersWin } else { Promise::Completeness };
        let deletes = leaving(BASE_FIELD, None).map(|delete| delete.version);
        let version = deletes.filter(|&version| version >= least).min();
        let view = View::from([(BASE_FIELD, version.ok_or(broken)?)]);
        return Ok(if read.unless.is_some() { View::new() } else { view });
    };

    let put = found.get(BASE_FIELD).and_then(|&value| leaving(BASE_FIELD, Some(value)).next());
    let base = put.ok_or(Promise::Atomicity)?.version;
    let is_settled = |delete: &Write| Some(&delete.version) == floor.get(BASE_FIELD);
    if leaving(BASE_FIELD, None).any(|delete| delete.version > base && is_settled(delete)) {
        return Err(Promise::DeletesStay);
    }
    let applies = |write: &&Write| applies_to(base, write);
    let mut view = View::new();
    for field in all_fields().filter(|&field| field != EXPIRY_FIELD && !read.hidden.contains(field))
    {
        let origins = leaving(field, found.get(field).copied()).filter(applies);
        let versions: Vec<_> = origins.map(|write| write.version).collect();
        let broken = if versions.is_empty() { Promise::Atomicity } else { Promise::FreshReads };
        let fresh = versions.into_iter().filter(|version| Some(version) >= floor.get(field));
        view.insert(field, fresh.min().ok_or(broken)?);
    }
    let lets_live = |write: &&Write| {
        let expiry = write.intent.effect.decides(EXPIRY_FIELD);
        expiry.is_some_and(|at| at.is_none_or(|at| at > *read.clock.start()))
            && Some(&write.version) >= floor.get(EXPIRY_FIELD)
    };
    let expiries = possible.clone().filter(applies).filter(lets_live).map(|write| write.version);
    view.insert(EXPIRY_FIELD, expiries.min().ok_or(Promise::DeletesStay)?);
    Ok(view)
}

/// Whether the write has a say in the document that this put began.
fn applies_to(base: Version, write: &Write) -> bool {
    match write.intent.effect {
        Effect::Patch(_) => write.version > base,
        _ => write.version == base,
    }
}

fn show(view: &View) -> String {
    let fields = view.iter().map(|(field, version)| format!("{field} at {}", version.user.time));
    fields.collect::<Vec<_>>().join(", ")
}
