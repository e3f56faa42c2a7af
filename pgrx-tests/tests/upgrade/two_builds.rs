//! The rolling upgrade from a build of the last release, and the recording of that release.
//!
//! `make test-upgrade` builds it, and stages the installations that these tests use.

mod long {
    use std::path::{Path, PathBuf};
    use std::{env, fs};

    use pgrx_tests::tending::{await_sync, copies_table, everywhere, tended, untended};
    use pgrx_tests::{Cluster, Sql};

    use crate::recording::{is_kept, start_standalone, write_rows};
    use crate::releases::{earlier, install_this_release, stage, three_nodes_folder};
    use crate::rolling::{self, Before, FEATURE_LEVEL, NAMES, Phase};
    use crate::{addresses, messages, one_build};

    fn variable(name: &str) -> String {
        env::var(name).expect("use `make test-upgrade`, which builds the earlier release")
    }

    /// The programs of an installation that has the earlier release. Each node has one under its
    /// name, to be upgraded, and `earlier` stays as it is.
    fn programs(installation: &str) -> PathBuf {
        Path::new(&variable("PG_RING_INSTALLATIONS")).join(format!("{installation}.bin"))
    }

    fn start(installations: [&str; 3]) -> Cluster {
        let plan = (NAMES.into_iter().zip(installations))
            .fold(untended(NAMES.len()), |plan, (name, it)| plan.programs(name, &programs(it)));
        let cluster = addresses::start(plan);
        everywhere(&cluster).for_each(|mut node| node.run("CREATE EXTENSION pg_ring"));
        cluster
    }

    #[test]
    fn three_nodes_of_the_last_release_are_upgraded_in_turn_under_load() {
        let cluster = start(NAMES);
        let (before, holder) = Before::make(&cluster);
        drop(holder);
        let versions = "SELECT DISTINCT version FROM ring.nodes";
        assert_eq!(cluster.client("a").show(versions), variable("PG_RING_EARLIER_VERSION"));

        rolling::run(&cluster, &before, [Phase::Earlier, Phase::Earlier, Phase::Down], |upgrade| {
            for name in NAMES {
                install_this_release(&programs(name));
                // New sessions, too, must get the library that the server has loaded.
                upgrade.check_serving_nodes();
                upgrade.restart(name);
                upgrade.update(name);
                // Only now, so that this release delivers the hints that the earlier one stored.
                if name == "a" {
                    upgrade.start_earlier("c");
                }
            }
        });
    }

    /// Maintenance runs by itself here, with either release as the oldest member.
    #[test]
    fn nodes_of_both_releases_join_leave_and_keep_each_others_copies_in_order() {
        let earlier = programs("earlier");
        let cluster = tended(3).programs("a", &earlier).programs("c", &earlier).joined(1).start();
        let mut a = cluster.session("a");
        a.run("SELECT ring.create_collection('docs')");
        a.run("SELECT ring.put('docs', jsonb_build_object('n', n)) FROM generate_series(1, 50) n");
        for (name, seed) in [("b", "a"), ("c", "b")] {
            cluster.join(name, seed).unwrap();
            a.comes_to_show("SELECT count(*) FROM ring.jobs WHERE state = 'running'", "0");
        }
        check_maintenance(&cluster, &NAMES, 1);
        a.run("SELECT ring.leave()");
        check_maintenance(&cluster, &["b", "c"], 2);

        let mut b = cluster.session("b");
        assert_eq!(b.show(FEATURE_LEVEL), "1");
        cluster.session("c").run("SELECT ring.leave()");
        b.comes_to_show(&format!("SELECT ({FEATURE_LEVEL}) > 1"), "t");
        assert_eq!(b.show("SELECT count(*), sum((doc->>'hits')::int) FROM docs"), "48|3");
    }

    /// Deletes the document `n`, and counts on another through each node but the first. b also loses some copies.
    fn check_maintenance(cluster: &Cluster, members: &[&str], n: usize) {
        let mut b = cluster.session("b");
        b.run(&format!("DELETE FROM docs WHERE doc->'n' = '{n}'"));
        for name in &members[1..] {
            let count = "SELECT ring.increment('docs', id, 'hits') FROM docs WHERE doc->'n' = '3'";
            cluster.session(name).run(count);
        }
        await_sync(&mut b);
        let copies = copies_table(&mut b, "docs");
        b.run(&format!("DELETE FROM {copies} WHERE (doc->>'n')::int > 40"));
        let stored = format!("SELECT count(*), bool_and(operated = '{{}}') FROM {copies}");
        for name in members {
            cluster.session(name).comes_to_show(&stored, &format!("{}|t", 50 - n));
        }
    }

    #[test]
    fn a_node_of_the_last_release_is_told_why_it_cannot_join_a_newer_cluster() {
        let cluster = untended(2).programs("b", &programs("earlier")).joined(1).start();
        let error = cluster.join("b", "a").unwrap_err();
        assert!(error.as_db_error().unwrap().to_string().contains("feature level"), "{error:?}");
        assert_eq!(cluster.session("a").show("SELECT name FROM ring.nodes"), "a");
    }

    /// Only `make test-upgrade ARGS=--record` keeps the record.
    #[test]
    fn a_record_of_the_last_release_is_upgraded_and_its_messages_are_understood() {
        let version = variable("PG_RING_EARLIER_VERSION");
        let scratch = tempfile::tempdir().unwrap();
        let folder = if is_kept() { three_nodes_folder(&version) } else { scratch.path().into() };
        record(&folder);

        let (_, script) = earlier().find(|it| it.0 == version).expect("it is in sql/released");
        stage("new_record", &script, "", &version);
        messages::check("new_record", &folder);
        one_build::upgrade_recorded("new_record", &folder);
    }

    fn record(folder: &Path) {
        let cluster = start(["earlier"; 3]);
        messages::begin_logging(&cluster);
        let (Before { answers, dump }, _holder) = Before::make(&cluster);
        let messages = messages::record(&cluster);
        fs::create_dir_all(folder).unwrap();
        for (file, text) in
            [("answers.txt", answers), ("dump.sql", dump), ("messages.txt", messages)]
        {
            fs::write(folder.join(file), text).unwrap();
        }

        // A node whose peers remember more of it than its rows have would take itself for a backup.
        // So all but one stand still.
        cluster.stop("b");
        ["b", "c"].into_iter().for_each(|name| start_standalone(&cluster, name));
        // Only the release itself knows which calls make its tables.
        let source = PathBuf::from(variable("PG_RING_EARLIER_SOURCE"));
        let rows = fs::read_to_string(source.join("pgrx-tests/tests/upgrade/stored_rows.sql"));
        let query = format!("{};\n{}", rows.unwrap(), include_str!("user_objects.sql"));
        write_rows(&cluster, &query, folder);
    }
}
