//! A music shop, made alike as collections and as plain tables.

use pgrx_tests::Sql;
use postgres::Client;

/// Each with its number of rows, and a row's document. `n` counts from 0, and `size` is the shop's.
const TABLES: [(&str, &str, &str); 8] = [
    ("genres", "25", "'name', 'Genre ' || n"),
    ("artists", "size / 12", "'name', 'Artist ' || n"),
    ("albums", "size / 10", "'title', 'Album ' || n, 'artist', key(n * 7 % (size / 12))"),
    (
        "tracks",
        "size",
        "'name', 'Song of ' || word(n % 997) || ' and ' || word(n % 89), 'album', key(n % (size / 10)),
         'genre', key(n * n % 25), 'length', 60000 + n * 7919 % 400000, 'price', 0.99, 'plays', 0",
    ),
    ("customers", "size", "'name', word(n), 'email', initcap(word(n)) || '@example.org'"),
    ("staff", "size", "'name', word(n), 'boss', CASE WHEN n > 0 THEN key((n - 1) / 8) END"),
    ("sales", "0", ""),
    ("scores", "1", "'plays', 0, 'notes', (SELECT string_agg(md5(k::text), '') FROM generate_series(1, 32000) k)"),
];

const INDEXES: [(&str, &str, &str); 5] = [
    ("tracks", "by_length", "((doc->>'genre'), ((doc->>'length')::int) DESC)"),
    ("tracks", "by_album", "((doc->>'album'))"),
    ("tracks", "by_words", "USING gin (to_tsvector('english', doc->>'name'))"),
    ("customers", "by_email", "(lower(doc->>'email'))"),
    ("staff", "by_boss", "((doc->>'boss'))"),
];

const FUNCTIONS: &str = "
    CREATE FUNCTION key(n bigint) RETURNS uuid IMMUTABLE PARALLEL SAFE RETURN md5(n::text)::uuid;
    CREATE FUNCTION word(n bigint) RETURNS text IMMUTABLE PARALLEL SAFE
        RETURN translate(n::text, '0123456789', 'bcdfghklmn') || 'o'";

pub fn tables() -> impl Iterator<Item = &'static str> {
    TABLES.into_iter().map(|(name, ..)| name)
}

pub fn make_tables(client: &mut Client, size: u32) {
    for name in tables() {
        let columns = "id uuid PRIMARY KEY DEFAULT gen_random_uuid(), doc jsonb";
        client.run(&format!("CREATE TABLE {name} ({columns})"));
    }
    fill(client, size);
    for (table, name, definition) in INDEXES {
        client.run(&format!("CREATE INDEX {name} ON {table} {definition}"));
    }
}

pub fn make_collections(client: &mut Client, size: u32) {
    tables().for_each(|name| client.run(&format!("SELECT ring.create_collection('{name}')")));
    fill(client, size);
    for (table, name, definition) in INDEXES {
        let job = format!("ring.create_index('{table}', '{name}', $${definition}$$)");
        assert_eq!(
            client.show(&format!("SELECT ring.await_job({job})")),
            "t",
            "{name} is not built"
        );
    }
}

fn fill(client: &mut Client, size: u32) {
    client.run(FUNCTIONS);
    for (name, rows, fields) in TABLES {
        client.run(&format!(
            "INSERT INTO {name} (id, doc) SELECT key(n), jsonb_build_object({fields})
             FROM (VALUES ({size}::bigint)) AS shop (size), generate_series(0, {rows} - 1) AS n"
        ));
    }
}
