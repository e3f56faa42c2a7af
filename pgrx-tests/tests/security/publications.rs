//! No publication has the tables in which a node keeps its copies.

use pgrx_tests::Sql;
use pgrx_tests::tending::untended;

const REFUSAL: &str = r#"publication "leak" would publish the tables of pg_ring"#;

#[test]
fn a_publication_of_the_store_is_refused_in_every_form_and_one_of_ordinary_tables_is_not() {
    let cluster = untended(1).without_extension().start();
    let mut a = cluster.client("a");
    a.run("CREATE PUBLICATION leak FOR ALL TABLES");
    a.refuses("CREATE EXTENSION pg_ring", "0A000", REFUSAL);
    a.run("DROP PUBLICATION leak; CREATE EXTENSION pg_ring");
    a.run("CREATE SCHEMA apart; SELECT ring.create_collection('apart.docs')");

    for statement in [
        "CREATE PUBLICATION leak FOR ALL TABLES",
        "CREATE PUBLICATION leak FOR TABLES IN SCHEMA public, ring_store",
        "CREATE PUBLICATION leak FOR TABLE ring_store.outbox_0",
        "CREATE PUBLICATION leak; ALTER PUBLICATION leak ADD TABLE ring_store.hints",
        "CREATE PUBLICATION leak; ALTER PUBLICATION leak SET TABLES IN SCHEMA ring_store",
        "SET session_replication_role = replica; CREATE PUBLICATION leak FOR ALL TABLES",
    ] {
        a.refuses(statement, "0A000", REFUSAL);
    }

    a.run("CREATE PUBLICATION whole FOR TABLES IN SCHEMA public");
    a.run("CREATE ROLE app; GRANT CREATE ON DATABASE postgres TO app");
    a.run("GRANT CREATE ON SCHEMA public TO app; SET ROLE app");
    a.run("CREATE TABLE plain (); CREATE PUBLICATION own FOR TABLE plain");
    let published = "SELECT pubname, tablename FROM pg_publication_tables ORDER BY 1";
    assert_eq!(a.show(published), "own|plain, whole|plain");
}
