//! Transactions with many writes: to many documents, or to one.

use pgrx_tests::Sql;

use crate::support::*;

#[test]
fn a_large_commit_that_is_held_up_keeps_no_other_document_locked() {
    let cluster = start(untended(2), &["docs"]);
    let [mut large, mut small, mut holder] = ["a"; 3].map(|name| cluster.session(name));
    large.run("INSERT INTO docs SELECT u(n), '{}' FROM generate_series(1, 1100) AS n");
    let copies = copies_table(&mut holder, "docs");
    let first = holder.show(&format!("SELECT number(id) FROM {copies} ORDER BY token, id LIMIT 1"));
    holder.run(&format!("BEGIN; SELECT FROM {copies} ORDER BY token DESC, id LIMIT 1 FOR UPDATE"));

    let update = large.start("UPDATE docs SET doc['large'] = '1'");
    small.comes_to_show(
        "SELECT count(*) FROM pg_locks WHERE NOT granted AND locktype = 'transactionid'",
        "1",
    );
    // The commit is held for as long as the test likes, so this only keeps a failure short.
    small.run("SET lock_timeout = '20s'");
    // At this level it takes no row lock, and so could wait only for the copy.
    small.at("one");
    small.run(&format!(r#"SELECT ring.patch('docs', u({first}), '{{"small": 1}}')"#));
    assert!(!update.has_ended());

    holder.run("ROLLBACK");
    update.finish().1.unwrap();
    await_sync(&mut small);
    let counts = "SELECT count(doc->'large'), count(doc->'small') FROM ring.local('docs')";
    assert_on_each_node(&cluster, counts, "1100|1");
}

/// Whatever is copied for each write ends up in the temporary file, so its size counts the work.
#[test]
fn many_writes_to_one_document_do_not_each_copy_the_earlier_ones() {
    let (_cluster, mut a) = holding(1, "{}");
    a.run("SET work_mem = '64kB'; SET temp_file_limit = '1MB'");
    let fields = "(SELECT count(*) FROM jsonb_object_keys(doc))";
    let parts = "(SELECT count(*) FROM jsonb_object_keys(doc->'in'))";
    let elements = "jsonb_array_length(doc->'list')";
    for (write, count) in [
        ("PERFORM ring.patch('docs', u(1), jsonb_build_object(name, n))", fields),
        ("PERFORM ring.patch('docs', u(1), jsonb_build_object(name || '.org', n))", fields),
        ("PERFORM ring.increment('docs', u(1), name)", fields),
        ("PERFORM ring.set_add('docs', u(1), 'list', to_jsonb(name))", elements),
        ("PERFORM ring.list_append('docs', u(1), 'list', to_jsonb(name))", elements),
        ("UPDATE docs SET doc[name] = '1' WHERE id = u(1)", fields),
        ("UPDATE docs SET doc['in'][name] = '1' WHERE id = u(1)", parts),
        ("PERFORM ring.increment('docs', u(1), 'in.' || name || '.n')", parts),
    ] {
        for start in [format!("{}; COMMIT; BEGIN", put(1, "{}")), put(1, "{}")] {
            a.run(&format!(
                "BEGIN; {start};
                 DO $$ DECLARE name text; BEGIN FOR n IN 1..400 LOOP
                     name := lpad(n::text, 24, 'f');
                     {write};
                     IF n % 50 = 0 THEN ASSERT (SELECT {count} FROM ring.get('docs', u(1)) AS doc) = n; END IF;
                 END LOOP; END $$;
                 COMMIT"
            ));
            assert_eq!(a.show(&format!("SELECT {count} FROM docs")), "400", "{write}");
        }
    }
}

/// The same calls are made on a `jsonb` variable, of which a failed call leaves nothing either.
#[test]
fn many_writes_to_one_document_keep_their_meaning_their_checks_and_their_savepoints() {
    let cluster = start(untended(1), &["docs, key => '{k}'"]);
    let mut a = cluster.session("a");
    let put = "SELECT ring.put('docs', jsonb_build_object('k', 1, 'padding', repeat('x', 5000)))";
    a.run("CREATE TABLE expected (doc jsonb); SELECT setseed(0.15)");
    for start in [format!("{put}; COMMIT; BEGIN"), put.into()] {
        a.run(&format!(
            "BEGIN; TRUNCATE expected; {start};
             DO $$ DECLARE
                 target uuid := (SELECT id FROM docs); model jsonb := (SELECT doc FROM docs);
                 name text; kind int; before jsonb; must_fail bool;
             BEGIN
                 FOR n IN 1..1500 LOOP
                     name := (ARRAY['a', 'b', 'c', 'd', 'k'])[1 + floor(random() * 5)];
                     kind := floor(random() * 6);
                     before := model;
                     must_fail := name = 'k' OR coalesce(kind >= 3 AND jsonb_typeof(model->name)
                         <> CASE kind WHEN 3 THEN 'number' ELSE 'array' END, false);
                     BEGIN
                         CASE kind
                         WHEN 0, 1 THEN
                             model[name] := (ARRAY['7', '[1]', 'null'])[1 + n % 3]::jsonb;
                             PERFORM ring.patch('docs', target, jsonb_build_object(name, model->name));
                         WHEN 2 THEN
                             PERFORM ring.patch('docs', target, unset => ARRAY[name]);
                             model := model - name;
                         WHEN 3 THEN
                             PERFORM ring.increment('docs', target, name, n);
                             model[name] := to_jsonb(coalesce((model->name)::int, 0) + n);
                         WHEN 4 THEN
                             PERFORM ring.list_append('docs', target, name, to_jsonb(n % 3));
                             model[name] := coalesce(model->name, '[]') || to_jsonb(n % 3);
                         ELSE
                             PERFORM ring.set_remove('docs', target, name, '1');
                             model := jsonb_set(model, ARRAY[name],
                                 jsonb_path_query_array(coalesce(model->name, '[]'), '$[*] ? (@ != 1)'), false);
                         END CASE;
                         ASSERT NOT must_fail, format('step %s was allowed', n);
                         IF random() < 0.2 THEN RAISE division_by_zero; END IF;
                     EXCEPTION
                         WHEN division_by_zero THEN model := before;
                         WHEN invalid_parameter_value OR feature_not_supported THEN
                             ASSERT must_fail, format('step %s was refused', n);
                             model := before;
                     END;
                     IF n % 7 = 0 THEN
                         ASSERT ring.get('docs', target) = model, format('step %s differs', n);
                     END IF;
                 END LOOP;
                 INSERT INTO expected VALUES (model);
             END $$;
             COMMIT"
        ));
        assert_eq!(a.show("SELECT docs.doc = expected.doc FROM docs, expected"), "t");
    }
}
