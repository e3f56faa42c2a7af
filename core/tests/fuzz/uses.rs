//! What a node goes on to do with a value that it has accepted.

use std::collections::BTreeMap;

use ring_core::cluster::change::ChangeKind;
use ring_core::cluster::layout::{Copies, Layout, Site};
use ring_core::cluster::quorum::Level;
use ring_core::cluster::reference::{Action, ParentLink};
use ring_core::cluster::state::{Address, Cluster, CollectionId, Member, State};
use ring_core::document::identity::{Identity, KnownValues};
use ring_core::document::json::Json;
use ring_core::document::merge::{Document, Versions};
use ring_core::document::version::{NEVER, NodeId};
use ring_core::query::filter::Filter;
use ring_core::stored::Stored;
use ring_core::transport::link::MemberList;
use uuid::Uuid;

use crate::samples::{self, CONTENT, json, stamp};

pub const ME: NodeId = NodeId(1);

/// Three members at rest, and then in the middle of each kind of change.
pub fn states() -> Vec<State> {
    let member = |number, zone: &str| Member {
        id: NodeId(number),
        name: format!("n{number}"),
        address: Some(Address { host: "h".into(), port: number as u16, dbname: "d".into() }),
        site: Site { zone: zone.into(), ..Site::default() },
    };
    let mut calm = State::of_one(Uuid::from_u128(9), ME);
    calm.members = vec![member(1, "x")];
    calm.layout = Layout::of_one(ME, member(1, "x").site);
    calm.collections = samples::collections();
    let mut states = Vec::new();
    for joiner in [member(2, "y"), member(3, "y")] {
        let joining = calm.next(|next| next.begin_join(&joiner, None));
        calm = joining.next(State::switch_to_target).next(State::end_change);
        states.push(joining);
    }
    let begin = |kind, target| calm.next(|next| next.begin_change(kind, "why".into(), target));
    let leaving =
        begin(ChangeKind::Leave(NodeId(3)), calm.layout.without(|node| node == NodeId(3)));
    states.extend([
        leaving.next(State::switch_to_target),
        leaving,
        begin(ChangeKind::Copies(CollectionId(1), Copies::Anywhere(2)), calm.layout.clone()),
        calm.next(|next| next.remove_members(|node| node == NodeId(2))),
    ]);
    states.insert(0, calm);
    assert!(states.iter().all(State::is_well_formed));
    states
}

pub fn state(state: &State) {
    let cluster = Cluster::new(ME, state.clone());
    MemberList::of(&cluster);
    assert!(!state.voters().is_empty());
    for collection in &state.collections {
        let placement = cluster.placement(collection.id).unwrap();
        for level in [Level::Quorum, Level::LocalQuorum, Level::EachQuorum] {
            let needs = placement.needs(0, level);
            assert!(!needs.is_empty(), "a write would be acknowledged by nobody");
        }
        identity(&collection.definition.identity, &json(CONTENT));
        for reference in &collection.references {
            let _ = reference.check(&collection.definition.identity, &collection.references);
            reference.copied_from(&json(CONTENT));
            link(&reference.link, &json(CONTENT));
        }
    }
    // A maintenance worker takes these steps unasked, for as long as their results are voted for.
    let step = if state.target().is_some() { State::switch_to_target } else { State::end_change };
    for next in [state.next(step), state.next(State::cancel_change)] {
        assert!(next.epoch > state.epoch && !next.members.is_empty());
    }
}

pub fn identity(identity: &Identity, document: &Json) {
    if let Ok(id) = identity.id_for(document, Uuid::nil()) {
        identity.check(id, document).unwrap();
    }
    let names = document.field_names().collect();
    identity.check_patch(document, &names, document).unwrap();
    let fields = identity.fields().iter().map(|path| (path.clone(), vec!["1".into()])).collect();
    assert_eq!(identity.spans(&KnownValues { ids: None, fields }).1.len(), 1);
}

pub fn link(link: &ParentLink, document: &Json) {
    let mentions = link.mentions(document);
    let is_doomed = |value: &str| mentions.iter().any(|mention| mention.value == value);
    let action = if link.json_path.has_array() { Action::Pull } else { Action::Unset };
    let left = link.json_path.cut(document, action, &is_doomed);
    assert!(link.json_path.values(&left).iter().all(|(_, is_reached)| !is_reached));
    link.json_path.put_back(&left, document, action, &is_doomed).fields();
}

/// Whatever comes of merging it must be fit to be stored and read again.
pub fn document(document: &Document, other: &Document) {
    for (one, other) in [(document, other), (other, document)] {
        let _ = (one.versions.covers(&other.versions), one.versions.inexact_field(&other.versions));
        let mut merged = one.clone().merge(other.clone().listed_only());
        let chunks = merged.versions.shorten();
        merged.versions.lengthen(chunks);
        if merged.versions.is_visible(0) {
            let names = merged.content.field_names().collect();
            merged = merged.rewritten(stamp(NEVER), &names, &json(CONTENT));
        }
        merged = merged.fold(NEVER).merge(merged);
        merged.assigned_content().fields();
        assert!(merged.versions.dead_at().max(merged.versions.written_at()) <= NEVER);
        assert_eq!(Versions::from_stored(&merged.versions.to_stored()).unwrap(), merged.versions);
    }
}

/// None of its text may get into SQL.
pub fn filter(filter: &Filter) {
    for filter in Filter::candidates(vec![filter.clone()]).iter().chain([filter]) {
        let sql = filter.to_sql(|_| "$1".into()).unwrap_or_default();
        assert!(!sql.contains(['\'', '"', ';', '.', '\\', '\0', '\n']) && !sql.contains("--"));
    }
}

/// How many cases got how far, so that a test fails if its damage only ever meets the first check.
#[derive(Default)]
pub struct Tally(BTreeMap<bool, u64>);

impl Tally {
    pub fn count<T>(&mut self, accepted: Option<T>) -> Option<T> {
        *self.0.entry(accepted.is_some()).or_default() += 1;
        accepted
    }

    #[track_caller]
    pub fn assert_mixed(self) {
        let [refused, accepted] = [false, true].map(|it| self.0.get(&it).copied().unwrap_or(0));
        println!("{accepted} accepted, {refused} refused");
        assert!(refused + accepted < 100 || 20 * refused.min(accepted) > refused + accepted);
    }
}
