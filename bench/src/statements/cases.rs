//! The statements. `$1` counts the calls of each, and stays below the shop's least size.

pub struct Case {
    pub name: &'static str,
    pub kind: Kind,
    pub on_collections: &'static str,
    pub on_tables: &'static str,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// A query that has a ceiling.
    Query,
    Read,
    Write,
    CopyIn,
    CopyOut,
}

const fn both(kind: Kind, name: &'static str, sql: &'static str) -> Case {
    Case { name, kind, on_collections: sql, on_tables: sql }
}

const fn query(name: &'static str, sql: &'static str) -> Case {
    both(Kind::Query, name, sql)
}

const fn write(name: &'static str, sql: &'static str) -> Case {
    both(Kind::Write, name, sql)
}

const BY_ID: &str = "SELECT doc FROM tracks WHERE id = key($1)";
const INSERT: &str = "INSERT INTO sales (doc) VALUES (jsonb_build_object('track', $1::bigint))";
const UPSERT: &str = "INSERT INTO customers VALUES (key($1), jsonb_build_object('name', word($1)))
                      ON CONFLICT (id) DO UPDATE SET doc = excluded.doc";
const SET_PRICE: &str = "UPDATE tracks SET doc['price'] = to_jsonb($1::bigint) WHERE id = key($1)";
const COUNT_PLAY: &str =
    "UPDATE tracks SET doc['plays'] = to_jsonb((doc->>'plays')::int + 1) WHERE id = key($1)";

/// In the order in which they run.
pub const CASES: [Case; 27] = [
    query(
        "GROUP BY",
        "SELECT doc->>'genre', count(*), sum((doc->>'length')::int) FROM tracks GROUP BY 1 ORDER BY 1",
    ),
    query(
        "join of four",
        "SELECT r.doc->>'name', g.doc->>'name', count(*) FROM tracks t
         JOIN albums a ON a.id = (t.doc->>'album')::uuid JOIN artists r ON r.id = (a.doc->>'artist')::uuid
         JOIN genres g ON g.id = (t.doc->>'genre')::uuid GROUP BY 1, 2 ORDER BY 3 DESC, 1, 2 LIMIT 10",
    ),
    query("count(*)", "SELECT count(*) FROM tracks"),
    query("ORDER BY id LIMIT", "SELECT id, doc FROM tracks ORDER BY id LIMIT 20"),
    query(
        "top 20 by two columns",
        "SELECT (doc->>'length')::int FROM tracks ORDER BY doc->>'genre', 1 DESC LIMIT 20",
    ),
    query(
        "recursive",
        "WITH RECURSIVE team AS (SELECT id FROM staff WHERE id = key(1 + $1::bigint % 8)
             UNION ALL SELECT s.id FROM staff s JOIN team ON s.doc->>'boss' = team.id::text)
         SELECT count(*) FROM team",
    ),
    query("keyset paging", "SELECT id, doc FROM tracks WHERE id > key($1) ORDER BY id LIMIT 20"),
    query(
        "full-text search",
        "SELECT count(*) FROM tracks
         WHERE to_tsvector('english', doc->>'name') @@ to_tsquery('english', word(100 + $1::bigint % 800))",
    ),
    query(
        "lower(email) =",
        "SELECT doc FROM customers WHERE lower(doc->>'email') = word($1) || '@example.org'",
    ),
    both(Kind::Read, "SELECT by id", BY_ID),
    Case {
        on_collections: "SELECT ring.get('tracks', key($1))",
        ..both(Kind::Read, "ring.get", BY_ID)
    },
    both(Kind::Read, "SELECT of 1 MB", "SELECT doc FROM scores WHERE id = key(0)"),
    both(Kind::CopyOut, "COPY TO", "COPY tracks (id, doc) TO STDOUT"),
    both(Kind::Read, "FOR UPDATE", "SELECT doc FROM tracks WHERE id = key($1) FOR UPDATE"),
    write("INSERT", INSERT),
    Case {
        on_collections: "SELECT ring.put('sales', jsonb_build_object('track', $1::bigint))",
        ..write("ring.put, new id", INSERT)
    },
    write("INSERT with an id", "INSERT INTO sales VALUES (key($1), '{}')"),
    write("ON CONFLICT", UPSERT),
    Case {
        on_collections: "SELECT ring.put('customers', key($1), jsonb_build_object('name', word($1)))",
        ..write("ring.put", UPSERT)
    },
    write("UPDATE by id", SET_PRICE),
    Case {
        on_collections: "SELECT ring.patch('tracks', key($1), jsonb_build_object('price', $1::bigint))",
        ..write("ring.patch", SET_PRICE)
    },
    Case {
        on_collections: "SELECT ring.increment('tracks', key($1), 'plays')",
        ..write("ring.increment", COUNT_PLAY)
    },
    Case {
        on_collections: "SELECT ring.increment('scores', key(0), 'plays')",
        ..write(
            "ring.increment in 1 MB",
            "UPDATE scores SET doc['plays'] = to_jsonb((doc->>'plays')::int + 1) WHERE id = key(0)",
        )
    },
    write(
        "UPDATE of 10 by an index",
        "UPDATE tracks SET doc['price'] = '2' WHERE doc->>'album' = key($1::bigint % 300)::text",
    ),
    write(
        "MERGE",
        "MERGE INTO staff USING (SELECT key($1) AS id) AS new ON staff.id = new.id
         WHEN MATCHED THEN UPDATE SET doc = doc || '{\"paid\": true}' WHEN NOT MATCHED THEN DO NOTHING",
    ),
    write("DELETE by id", "DELETE FROM staff WHERE id = key($1)"),
    both(Kind::CopyIn, "COPY FROM of 1,000", "COPY sales (doc) FROM STDIN"),
];
