//! A database with one of everything that a backup must keep, and a description of it to compare.

use pgrx_tests::{Cluster, Sql};
use postgres::Client;

const ODD: &str = "\"Odd \"\"s\".\"a'b\\.\n\\.\n\té; --\"";

/// They are no part of a dump.
pub fn create_roles(cluster: &Cluster) {
    for name in cluster.names() {
        cluster.client(name).run(r#"CREATE ROLE app; CREATE ROLE "the reader"; CREATE ROLE local"#);
    }
}

/// Views, and all else that belongs to one server, are on `node`.
pub fn create(node: &mut Client) {
    for statement in [
        r#"CREATE SCHEMA "Odd ""s" AUTHORIZATION app; GRANT CREATE ON SCHEMA public TO app"#,
        &format!(
            "SET ROLE app;
             SELECT ring.create_collection($n${ODD}$n$, on_duplicate => 'replace'),
                    ring.create_collection('users', key => '{{org,name}}', partition_by => '{{org}}');
             RESET ROLE"
        ),
        "SELECT ring.create_collection('docs'), ring.create_collection('empty', replicas => 5),
                ring.create_collection('sessions', ttl => '1 hour')",
        "TRUNCATE docs",
        r#"SELECT ring.alter_collection('sessions', ttl => '1 day'),
                  ring.create_index('docs', 'by n', '(((doc->>''n'')::int)) WHERE doc ? ''n'''),
                  ring.create_index('users', 'all', 'USING gin (doc jsonb_path_ops)'),
                  ring.add_reference('docs', 'by', 'users', 'unset', '1 hour', copy => '{"who": "name"}'),
                  ring.add_reference('sessions', 'tags[]', 'docs', 'pull', '1 day', '2 days', 'doc/'),
                  ring.pause_sweep('sessions'),
                  ring.grant('docs', '{all}', 'the reader'), ring.revoke('docs', '{delete}', 'the reader'),
                  ring.grant('users', '{select}', 'the reader')"#,
        "GRANT SELECT ON users TO local",
        "INSERT INTO docs (id, doc) SELECT md5(n::text)::uuid, jsonb_build_object('n', n)
         FROM generate_series(1, 1200) n",
        "DELETE FROM docs WHERE (doc->>'n')::int % 100 = 0",
        r#"UPDATE docs SET doc = doc || '{"patched": null}' WHERE (doc->>'n')::int % 100 = 1"#,
        r#"INSERT INTO docs (doc) VALUES ('{"n": "no number"}'),
               ('{"big": [12345678901234567890.123456789000, 1e400, -0.10]}'),
               (('{"deep": ' || repeat('[', 499) || repeat(']', 499) || '}')::jsonb),
               (jsonb_build_object('long', repeat('é\', 400000)))"#,
        r#"INSERT INTO users (doc) SELECT jsonb_build_object('org', n % 3, 'name', 'user ' || n)
           FROM generate_series(1, 20) n"#,
        &format!(r#"INSERT INTO {ODD} (doc) VALUES ('{{"\\.\n\t''": "\\N \"\r\u2028"}}')"#),
        r#"INSERT INTO sessions (doc, expires_at) VALUES ('{"is": "usual"}', NULL),
               ('{"is": "lasting"}', 'infinity'), ('{"is": "late"}', '2100-01-01')"#,
        r#"SELECT ring.put('sessions', ring.new_id(), '{"is": "expired"}', '1 microsecond')"#,
        "SELECT ring.set_add('docs', md5('2')::uuid, 'set', '1'),
                ring.list_append('docs', md5('2')::uuid, 'list', '[]')",
        r#"SELECT ring.put_if('docs', md5('won')::uuid, '{"won": true}', NULL)"#,
        "CREATE VIEW small AS SELECT doc FROM docs WHERE doc @> '{\"n\": 7}';
         CREATE MATERIALIZED VIEW tally AS SELECT count(*) FROM users;
         CREATE TABLE plain AS SELECT 1 AS one;
         COMMENT ON VIEW small IS 'kept'",
    ] {
        node.run(statement);
    }
    // Enough for the older ones to be archived.
    (0..80).for_each(|_| node.run("SELECT ring.increment('docs', md5('3')::uuid, 'hits', 0.5)"));
    await_jobs(node);
}

pub fn await_jobs(node: &mut Client) {
    node.comes_to_show("SELECT detail FROM ring.jobs WHERE state = 'running'", "");
}

/// Each query, with its result.
pub fn describe(node: &mut Client) -> Vec<(String, String)> {
    let documents = ["docs", "users", "sessions", "empty", ODD].map(|name| {
        format!(
            "SELECT count(*), md5(string_agg(concat_ws(' ', id, doc, expires_at), ',' ORDER BY id)) FROM {name}"
        )
    });
    let others = [
        "SELECT * FROM ring.collections ORDER BY name",
        "SELECT * FROM ring.references ORDER BY path",
        "SELECT id, collection, split_part(detail, ';', 1) FROM ring.jobs WHERE kind = 'index' ORDER BY id",
        // From PostgreSQL 17 on, an owner also has MAINTAIN.
        "SELECT relname, relowner::regrole, grantee::regrole, privilege_type
         FROM pg_class LEFT JOIN aclexplode(relacl) ON true WHERE relam = (SELECT oid FROM pg_am WHERE amname = 'ring')
           AND (grantee, privilege_type) IS DISTINCT FROM (relowner, 'MAINTAIN')
         ORDER BY relname, grantee::regrole::text, privilege_type",
        "SELECT doc, ring.writetime('docs', id) FROM docs
         WHERE id IN (md5('1')::uuid, md5('2')::uuid, md5('3')::uuid) OR doc ? 'big' ORDER BY id",
        r#"SELECT doc FROM users WHERE doc @> '{"org": 1, "name": "user 4"}'"#,
        "SELECT * FROM small, tally, plain",
    ];
    let queries = documents.into_iter().chain(others.map(String::from));
    queries.map(|query| (query.clone(), node.show(&query))).collect()
}

#[track_caller]
pub fn assert_is_as_described(node: &mut Client, description: &[(String, String)]) {
    for (query, expected) in description {
        assert_eq!(&node.show(query), expected, "{query}");
    }
}
