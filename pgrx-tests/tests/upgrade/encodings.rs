//! Two replicas that store the same versions in different formats agree on everything.

use pgrx_tests::tending::{assert_on_each_node, await_sync, copies_table, start, untended};
use pgrx_tests::{Cluster, Sql};
use ring_core::cluster::feature_level::FeatureLevel;
use ring_core::document::codec;
use ring_core::document::key::Span;
use ring_core::document::merge::Versions;
use ring_core::protocol::message::Request;
use ring_core::query::{Aggregation, Content, Query, Question};
use ring_core::stored::{Stored, in_trial_format};

use crate::raw_peer::ask;

const TOKENS: &str = "SELECT ring.version('docs', u(n)) FROM generate_series(1, 4) n";

/// Those for a repair of the whole ring, and those for an aggregate.
fn digests(cluster: &Cluster, name: &str) -> [String; 2] {
    [true, false].map(|is_for_repair| {
        let reply = ask(cluster, name, FeatureLevel::NEWEST, |state| {
            let collection = state.users_collections().next().unwrap().id;
            let (conditions, groups, measures) = Default::default();
            let question =
                Question::Summary(Aggregation { conditions, groups, measures }, Content::None);
            match is_for_repair {
                true => Request::Digests(collection, vec![codec::decode(&[1]).unwrap()]),
                false => Request::Query(Query { collection, span: Span::ALL, question }),
            }
        });
        format!("{:?}", reply.unwrap())
    })
}

#[test]
fn digests_tokens_and_purges_do_not_depend_on_the_stored_format() {
    let cluster = start(untended(2), &["docs, 2"]);
    let [mut a, mut b] = ["a", "b"].map(|name| cluster.session(name));
    a.at("all").run("SELECT ring.put('docs', u(n), '{}') FROM generate_series(1, 5) n");
    a.run(
        r#"SELECT ring.patch('docs', u(2), '{"a": 1}'), ring.increment('docs', u(3), 'n'),
                  ring.put('docs', u(4), '{}', ttl => '1 day'), ring.delete('docs', u(5))"#,
    );
    await_sync(&mut a);
    let (tokens, before) = (a.show(TOKENS), digests(&cluster, "a"));
    assert!(before[0].starts_with("Digests([(5, ") && before[1].starts_with("Summary(Some"));

    let (copies, mut client) = (copies_table(&mut b, "docs"), cluster.client("b"));
    for row in client.query(&format!("SELECT versions FROM {copies}"), &[]).unwrap() {
        let stored: &[u8] = row.get(0);
        let other = in_trial_format(&Versions::from_stored(stored).unwrap());
        let update = format!("UPDATE {copies} SET versions = $2 WHERE versions = $1");
        client.execute(&update, &[&stored, &&other[..]]).unwrap();
    }
    let in_other_format = format!("SELECT count(*) FROM {copies} WHERE get_byte(versions, 0) <> 1");
    assert_eq!(b.show(&in_other_format), "5");

    assert_eq!(digests(&cluster, "b"), before);
    assert_eq!(b.at("one").show(TOKENS), tokens);
    assert_on_each_node(&cluster, "SELECT ring.repair(), count(*) FROM docs", "0|4");
    assert_eq!(b.show(&in_other_format), "5");
    let token = tokens.split(", ").next().unwrap();
    b.at("all").run(&format!("SELECT ring.put_if('docs', u(1), '{{}}', '{token}')"));
    a.run("SELECT ring.purge('docs')");
    assert_on_each_node(&cluster, "SELECT count(*) FROM ring.local('docs') WHERE deleted", "0");
}
