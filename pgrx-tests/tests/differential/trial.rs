//! Runs each statement on the cluster and on the reference server, and compares.

use std::collections::{BTreeMap, VecDeque};
use std::env;

use pgrx_tests::tending::await_lease_on;
use pgrx_tests::{Cluster, Server, ServerOptions, Session, Sql, eventually};
use postgres::Client;

use crate::collection::{self, AFTER_CREATION, Collection, LARGE};
use crate::document;
use crate::generator::{Generator, Ids};
use crate::statement::Statement;

const DEFAULT_SEED: u64 = 1;
const HISTORY_SHOWN: usize = 6;
/// An upsert of one row twice, a bad cast, a duplicate, a failed transaction and a missing document.
/// Any other error on a plain table is the generator's mistake, which would otherwise pass as
/// agreement.
const INTENDED_ERRORS: [&str; 5] = ["21", "22", "23", "25", "P0"];

const LABELS: &str = "
    CREATE TABLE labels (n int PRIMARY KEY, label text);
    INSERT INTO labels VALUES (0, 'open'), (1, 'closed'), (2, NULL), (3, 'open'), (5, ''), (8, 'é');
    ANALYZE labels";

pub struct Trial<'a> {
    cluster: &'a Cluster,
    coordinators: BTreeMap<&'a str, Session>,
    reference: Client,
    _reference_server: Server,
    seed: u64,
    generator: Generator,
    history: VecDeque<String>,
    /// How many queries had a local plan, since that was last asked.
    planned_locally: usize,
    answered_by_excerpts: usize,
}

impl<'a> Trial<'a> {
    /// Creates and fills the collections, and their plain twins.
    pub fn begin(cluster: &'a Cluster) -> Self {
        let seed = env::var("PG_RING_DIFF_SEED")
            .map_or(DEFAULT_SEED, |seed| seed.parse().expect("PG_RING_DIFF_SEED is a number"));
        let server = Server::create("reference", ServerOptions::default().setting("jit", "off"));
        server.start();
        let mut reference = server.client();
        reference.batch_execute(include_str!("reference.sql")).expect("define the functions");

        let mut ids = Ids::new();
        for collection in collection::all() {
            create_twin(&mut reference, collection);
            ids.insert(collection.name, create(cluster, collection));
        }
        let tables = format!("{LABELS}; {}", ids_table(&ids));
        reference.batch_execute(&tables).expect("create the ordinary tables");
        cluster.names().into_iter().for_each(|name| cluster.session(name).run(&tables));

        let mut trial = Self {
            cluster,
            coordinators: BTreeMap::new(),
            reference,
            _reference_server: server,
            seed,
            // Each size of cluster gets statements of its own.
            generator: Generator::new(seed << 8 | cluster.names().len() as u64, ids),
            history: VecDeque::new(),
            planned_locally: 0,
            answered_by_excerpts: 0,
        };
        trial.coordinate_through(&cluster.names());
        for collection in collection::all() {
            let load = trial.generator.load(collection);
            trial.check_anywhere(&[load]);
        }
        trial
    }

    pub fn coordinate_through(&mut self, names: &[&'a str]) {
        let connect = |&name: &&'a str| {
            let mut session = self.cluster.session(name);
            session.run("SET plan_cache_mode = force_generic_plan; SET jit = off");
            (name, session)
        };
        self.coordinators = names.iter().map(connect).collect();
    }

    /// A read repairs what it meets, so each round leaves new differences just before its queries.
    pub fn run(&mut self, rounds: usize) {
        for _ in 0..rounds {
            let is_large = self.generator.one_in(10);
            let collection = if is_large { LARGE } else { self.generator.small_collection() };
            self.change(collection);
            for _ in 0..3 {
                let query = self.generator.query(collection);
                self.check_by_both_paths(&query);
            }
            // Whatever a change got wrong must show before a later one covers it.
            if self.generator.one_in(4) {
                self.compare_content(collection);
            }
        }
    }

    /// The first to run meets the differences between replicas, so they take turns at that.
    fn check_by_both_paths(&mut self, query: &Statement) {
        let (name, is_local_first) = (self.any_coordinator(), self.generator.one_in(2));
        for is_local in [is_local_first, !is_local_first] {
            let session = self.coordinators.get_mut(name).expect("a coordinator");
            session.run(&format!("DEALLOCATE ALL; SET ring.enable_local_plans = {is_local}"));
            self.reference.run("DEALLOCATE ALL");
            self.check(name, query);
            let session = self.coordinators.get_mut(name).expect("a coordinator");
            let last = query.sql.rsplit("; ").next().unwrap_or_default();
            let explain = if is_local { "EXPLAIN ANALYZE" } else { "EXPLAIN" };
            let plan = session.try_show(&format!("{explain} {last}")).unwrap_or_default();
            self.planned_locally += usize::from(plan.contains("copies_"));
            self.answered_by_excerpts += usize::from(plan.contains("Excerpts"));
            session.run("RESET ring.enable_local_plans");
        }
    }

    pub fn await_leases(&mut self, names: &[&str]) {
        for name in names {
            let session = self.coordinators.get_mut(*name).expect("a coordinator");
            collection::all().for_each(|collection| await_lease_on(session, collection.name));
        }
    }

    #[track_caller]
    pub fn assert_planned_locally(&mut self, least: usize) {
        let count = std::mem::take(&mut self.planned_locally);
        assert!(count >= least, "only {count} queries had a local plan");
    }

    #[track_caller]
    pub fn assert_answered_by_excerpts(&mut self, least: usize) {
        let count = std::mem::take(&mut self.answered_by_excerpts);
        assert!(count >= least, "only {count} queries were answered by excerpts");
    }

    fn change(&mut self, collection: &Collection) {
        let generator = &mut self.generator;
        let steps = match generator.rng.u8(..20) {
            0..=3 => return self.transact(collection),
            4..=7 => generator.spoil_and_repair(collection).into(),
            8..=10 => vec![generator.churn(collection), generator.churn(collection)],
            // With statistics the planner chooses other joins.
            11 => vec![format!("ANALYZE {}", collection.name).into(), generator.change(collection)],
            _ => vec![generator.change(collection), generator.change(collection)],
        };
        for step in steps {
            self.check_anywhere(&[step]);
        }
    }

    fn transact(&mut self, collection: &Collection) {
        let transaction = self.generator.transaction(collection);
        self.check_anywhere(&transaction);
    }

    /// Leaves every collection with values, some spoiled, that only this node's writes replace.
    pub fn unsettle_all_through(&mut self, name: &str) {
        for collection in collection::all() {
            let [spoil, repair] = self.generator.spoil_and_repair(collection);
            self.check_anywhere(&[spoil]);
            self.check(name, &repair);
            let churn = self.generator.churn(collection);
            self.check(name, &churn);
        }
    }

    pub fn compare_contents(&mut self) {
        collection::all().for_each(|collection| self.compare_content(collection));
    }

    fn compare_content(&mut self, collection: &Collection) {
        self.check_anywhere(&[format!("SELECT id, doc FROM {}", collection.name).into()]);
    }

    /// All go through the same coordinator.
    fn check_anywhere(&mut self, statements: &[Statement]) {
        let name = self.any_coordinator();
        statements.iter().for_each(|statement| self.check(name, statement));
    }

    fn any_coordinator(&mut self) -> &'a str {
        self.generator.pick(&Vec::from_iter(self.coordinators.keys().copied()))
    }

    fn check(&mut self, name: &str, statement: &Statement) {
        let expected = statement.run(&mut self.reference);
        let actual = statement.run(self.coordinators.get_mut(name).expect("a coordinator"));
        let is_intended = expected.0.is_ok()
            || expected.error_class().is_some_and(|class| INTENDED_ERRORS.contains(&class));
        assert!(
            is_intended && actual.agrees_with(&expected),
            "PG_RING_DIFF_SEED={}, after:\n{}\n\non {name}: {}\n{}\n\
             The collection gave {}\n\nThe plain table gave {}",
            self.seed,
            self.history.make_contiguous().join("\n"),
            statement.sql,
            statement.input.as_deref().unwrap_or_default(),
            actual.contrast(&expected),
            expected.contrast(&actual),
        );
        self.history.push_back(format!("on {name}: {:.300}", statement.sql));
        if self.history.len() > HISTORY_SHOWN {
            self.history.pop_front();
        }
    }
}

/// Returns the ids that its documents will have.
fn create(cluster: &Cluster, collection: &Collection) -> Vec<String> {
    let Collection { name, options, capacity } = collection;
    let mut first = cluster.session("a");
    first.run(&format!("SELECT ring.create_collection('{name}'{options})"));
    let exists = format!("SELECT to_regclass('{name}') IS NOT NULL");
    for node in cluster.names() {
        let mut session = cluster.session(node);
        eventually(&format!("{node} has {name}"), || session.value(&exists));
    }
    for statement in AFTER_CREATION {
        first.run(&statement.replace("{c}", name));
    }

    let id = if collection.has_key() {
        format!("ring.id_for('{name}', identity::jsonb)")
    } else {
        "md5(identity)::uuid".to_owned()
    };
    let identities: Vec<_> =
        (0..*capacity).map(|k| format!("{{{}}}", document::identity(k))).collect();
    let sql = format!("SELECT {id}::text FROM unnest($1::text[]) AS identity");
    let rows = first.query(&sql, &[&identities]).expect("derive the ids");
    rows.iter().map(|row| row.get(0)).collect()
}

fn create_twin(reference: &mut Client, Collection { name, .. }: &Collection) {
    let sql = format!(
        "CREATE TABLE {name} (id uuid PRIMARY KEY, doc jsonb);
         CREATE TRIGGER derive_id BEFORE INSERT ON {name}
         FOR EACH ROW WHEN (NEW.id IS NULL) EXECUTE FUNCTION derive_id()"
    );
    reference.batch_execute(&sql).expect("create a plain table");
}

fn ids_table(ids: &Ids) -> String {
    let insert = |(name, ids): (&&str, &Vec<String>)| {
        format!(
            "INSERT INTO ids SELECT '{name}', place - 1, id
             FROM unnest('{{{}}}'::uuid[]) WITH ORDINALITY AS list (id, place);",
            ids.join(",")
        )
    };
    format!(
        "CREATE TABLE ids (collection text, k int, id uuid, PRIMARY KEY (collection, k));
         {} ANALYZE ids",
        ids.iter().map(insert).collect::<String>()
    )
}
