//! The reference has every function, view and setting, as the server has them, and no others.

use std::collections::BTreeSet;

use pgrx_tests::{Cluster, Sql};
use postgres::Client;

use crate::page::{Page, rows, spans};

/// A name, and what is in the brackets after it.
fn call(text: &str) -> Option<(&str, Vec<&str>)> {
    let (name, arguments) = text.strip_suffix(')')?.split_once('(')?;
    Some((name, arguments.split(", ").filter(|it| !it.is_empty()).collect()))
}

/// The same text for an argument, whether the page or the server spelt it.
fn normal_form(client: &mut Client, argument: &str) -> String {
    let argument = argument.replace(" DEFAULT ", " => ").replace('"', "");
    let (declared, default) = argument.split_once(" => ").unwrap_or((&argument, ""));
    let (name, its_type) = match declared {
        "c" => ("c", "regclass"),
        "id" => ("id", "uuid"),
        _ => declared.split_once(' ').unwrap_or_else(|| panic!("{declared} has no type")),
    };
    let value =
        if default.is_empty() { String::new() } else { format!(", ({default})::{its_type}") };
    client.show(&format!("SELECT '{name}', '{its_type}'::regtype {value}"))
}

fn signatures<'a>(client: &mut Client, calls: impl Iterator<Item = &'a str>) -> BTreeSet<String> {
    let signature = |(name, arguments): (&str, Vec<&str>)| {
        let arguments: Vec<_> = arguments.iter().map(|it| normal_form(client, it)).collect();
        format!("{name}({})", arguments.join(", "))
    };
    calls.filter_map(call).map(signature).collect()
}

fn lines(client: &mut Client, query: &str) -> BTreeSet<String> {
    client.query(query, &[]).unwrap().iter().map(|row| row.get(0)).collect()
}

#[track_caller]
fn assert_same(listed: &BTreeSet<String>, actual: &BTreeSet<String>) {
    let [wrong, lacking]: [Vec<_>; 2] =
        [listed.difference(actual).collect(), actual.difference(listed).collect()];
    assert!(
        wrong.is_empty() && lacking.is_empty(),
        "the reference has {wrong:#?}, and lacks {lacking:#?}"
    );
    assert!(!actual.is_empty());
}

#[test]
fn the_reference_has_the_functions_views_and_settings_that_the_server_has() {
    let cluster = Cluster::builder(1).unjoined().start();
    let (mut a, page) = (cluster.client("a"), Page::read("docs/sql.md"));
    let named: Vec<&str> = rows(&page.prose).iter().flat_map(|row| spans(row[0])).collect();
    let (views, calls): (Vec<&str>, Vec<&str>) = named.iter().partition(|span| span.contains(" ("));

    // The rest are overloads, for drivers that send an id, a step or the replicas as another type.
    let functions = lines(
        &mut a,
        "SELECT format('%s(%s)', proname, arguments)
         FROM pg_proc, split_part(pg_get_function_arguments(oid), ', OUT ', 1) AS arguments
         WHERE pronamespace = 'ring'::regnamespace AND arguments !~ '\\m(id text|replicas text|by (?!numeric))'",
    );
    let functions = signatures(&mut a, functions.iter().map(String::as_str));
    assert_same(&signatures(&mut a, calls.into_iter()), &functions);

    let relations = lines(
        &mut a,
        "SELECT format('%s (%s)', relname, string_agg(attname, ', ' ORDER BY attnum))
         FROM pg_class JOIN pg_attribute ON attrelid = oid AND attnum > 0
         WHERE relnamespace = 'ring'::regnamespace AND relkind IN ('r', 'v') GROUP BY relname",
    );
    assert_same(&views.into_iter().map(String::from).collect(), &relations);

    // The harness sets `ring.peer_conninfo`, whose default has no unit to be shown with.
    let settings = lines(
        &mut a,
        "SELECT concat_ws(' ', name, CASE WHEN source = 'default' THEN current_setting(name) ELSE boot_val END,
                CASE context WHEN 'user' THEN 'Any session' WHEN 'superuser' THEN 'Superuser'
                             WHEN 'sighup' THEN 'Reload' WHEN 'postmaster' THEN 'Restart' END)
         FROM pg_settings WHERE starts_with(name, 'ring.')",
    );
    let page = Page::read("docs/settings.md");
    let listed = page.rows("Settings").into_iter().skip(1).map(|row| {
        let [name, default] = [row[0], row[1]].map(|cell| spans(cell).next().unwrap_or_default());
        format!("{name} {default} {}", row[3])
    });
    assert_same(&listed.collect(), &settings);
}
