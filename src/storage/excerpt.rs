//! Answers a whole query from this node's copies of some slots, for `Store::query`. Postgres plans it as it
//! would a user's, with any of the collection's indexes. An excerpt is complete, or there is none.

use ring_core::cluster::state::CollectionId;
use ring_core::document::version::{Micros, NEVER};
use ring_core::query::excerpt::{Excerpt, ExcerptQuery, ExcerptRow, Selection, Wanted};
use ring_core::query::{Order, Partial};
use uuid::Uuid;

use super::aggregate::Pieces;
use super::copies::{FIRST_UNKNOWN_FORMAT, slot_of_copy};
use super::expression::Parameters;
use super::tables::copies_name;
use super::time_budget::{self, IN_TIME};
use super::{Tables, catalog, indexes, look_ups};
use crate::pg::spi::{self, Planning, Row};
use crate::pg::xact;

/// Past either limit the coordinator reads pages instead, which bounds its memory.
const MOST_ROWS: u32 = 10_000;
const MOST_BYTES: usize = 4 << 20;
/// The slots and the time.
const OWN_PARAMETERS: usize = 2;

/// None also if the query throws or runs out of time, or if a copy is in no index.
pub fn of(_: &Tables, collection: CollectionId, query: &ExcerptQuery) -> Option<Excerpt> {
    let cluster = catalog::current().cluster.clone();
    // An index may be used only if it was valid before the snapshot: see `workers::job`.
    let is_ready = |job: &u64| indexes::is_ready(collection, *job);
    is_ready(&indexes::ID_INDEX).then_some(())?;
    let declared = cluster.collection(collection).ok()?.indexes.iter().map(|it| it.job);
    let jobs = Vec::from_iter(declared.filter(is_ready));
    let admissions =
        String::from_iter(jobs.iter().map(|&job| format!("{} AND ", indexes::admission(job))));
    let table = format!("ring_store.{}", copies_name(collection));
    // The planner expects nearly all rows to meet conditions of these forms.
    let rows = format!(
        "{table} WHERE {IN_TIME} AND get_bit($1, {}) <> 0 AND (visible_until = {NEVER} OR visible_until > $2)
         AND (versions < '\\x{FIRST_UNKNOWN_FORMAT:02x}' OR ring.check_copy(versions)) AND {admissions}",
        slot_of_copy()
    );
    let mut parameters = Parameters::for_cached_plan(OWN_PARAMETERS);
    let (mut sql, nulls) = match &query.wanted {
        Wanted::Rows(selection) => (select(selection, &rows, &mut parameters)?, "NULL, NULL, NULL"),
        Wanted::Groups(aggregation) => {
            let groups = Pieces::new(aggregation, &mut parameters)?.over(&rows);
            (format!("{groups} LIMIT {}", MOST_ROWS + 1), "NULL")
        }
    };
    if !jobs.is_empty() {
        sql = format!(
            "({sql}) UNION ALL (SELECT {nulls} FROM {table} WHERE NOT indexed ORDER BY token, id LIMIT 1)"
        );
    }
    let read = |found: &[Row]| match &query.wanted {
        _ if found.len() > MOST_ROWS as usize => None,
        Wanted::Rows(selection) => rows_in(found, selection.needs_content),
        Wanted::Groups(_) => partials_in(found),
    };
    let is_kept = sql.len() <= 4 * look_ups::LONGEST;
    if is_kept {
        look_ups::make_room_for(&sql);
    }
    time_budget::renew();
    let (planning, own) = (Planning::AsForUser { is_kept }, (query.slots.bits(), query.now as i64));
    xact::unless_data_error(|| spi::query_with(planning, &sql, own, &parameters.values, read))?
}

fn select(selection: &Selection, rows: &str, parameters: &mut Parameters) -> Option<String> {
    let conditions = parameters.all_of(&selection.conditions)?;
    let (limit, order) = selection.limit.as_ref().map_or((u32::MAX, &[][..]), |it| (it.0, &it.1));
    let key = |Order { by, descending, nulls_first }: &Order| {
        let (direction, nulls) =
            (if *descending { "DESC" } else { "ASC" }, if *nulls_first { "FIRST" } else { "LAST" });
        Some(format!("{} {direction} NULLS {nulls}", parameters.sql(by)?))
    };
    let keys = order.iter().map(key).collect::<Option<Vec<_>>>()?;
    Some(format!(
        "SELECT id, visible_until, {} FROM {rows} {conditions} {} {} LIMIT {}",
        if selection.needs_content { "doc" } else { "NULL::jsonb" },
        if keys.is_empty() { "" } else { "ORDER BY" },
        keys.join(", "),
        limit.min(MOST_ROWS + 1),
    ))
}

/// A row of nulls stands for the copies that are in no index, here and in [`partials_in`].
fn rows_in(found: &[Row], needs_content: bool) -> Option<Excerpt> {
    let mut bytes = 0;
    let row = |row: &Row| {
        let id = Uuid::from_bytes(*row.optional::<pgrx::Uuid>(1)?.as_bytes());
        let expires_at = Some(row.get::<i64>(2) as Micros).filter(|&at| at < NEVER);
        let content = needs_content.then(|| row.document(3));
        bytes += content.as_ref().map_or(0, |it| it.bytes());
        (bytes <= MOST_BYTES).then_some(ExcerptRow { id, content, expires_at })
    };
    Some(Excerpt { rows: found.iter().map(row).collect::<Option<_>>()?, ..Excerpt::default() })
}

fn partials_in(found: &[Row]) -> Option<Excerpt> {
    let mut bytes = 0;
    let partial = |row: &Row| {
        let partial: Partial = row.optional(1)?;
        bytes += partial.iter().flatten().map(String::len).sum::<usize>();
        (bytes <= MOST_BYTES).then_some(partial)
    };
    Some(Excerpt {
        partials: found.iter().map(partial).collect::<Option<_>>()?,
        ..Excerpt::default()
    })
}
