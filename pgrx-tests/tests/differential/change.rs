//! Changes, alone and in transactions.

use std::ops::Range;

use crate::collection::Collection;
use crate::document::{self, SPOILED};
use crate::generator::{Generator, quote};
use crate::statement::Statement;

impl Generator {
    pub fn change(&mut self, collection: &Collection) -> Statement {
        match self.rng.u8(..17) {
            16 => self.merge(collection).into(),
            0 => self.copy(collection),
            1..=3 => self.insert(collection).into(),
            4..=7 => self.maybe_prepared(|this| this.update(collection).into()),
            8 | 9 => self.maybe_prepared(|this| this.joined_change(collection).into()),
            10 => self.maybe_prepared(|this| this.delete(collection).into()),
            _ => self.call(collection).into(),
        }
    }

    pub fn transaction(&mut self, collection: &Collection) -> Vec<Statement> {
        let mut statements =
            vec!["BEGIN; SAVEPOINT s".into(), self.change(collection), "SAVEPOINT s".into()];
        for _ in 0..self.rng.u8(2..7) {
            statements.push(match self.rng.u8(..9) {
                0..=2 => self.change(collection),
                3 => {
                    let other = self.small_collection();
                    self.change(other)
                }
                4 => "SAVEPOINT s".into(),
                5 => "ROLLBACK TO s".into(),
                6 => "RELEASE s; SAVEPOINT s".into(),
                _ => self.query(collection),
            });
        }
        statements.push(self.query(collection));
        statements.push(self.pick(&["COMMIT", "COMMIT", "COMMIT", "ROLLBACK"]).into());
        statements
    }

    /// Fills all but a tenth of the collection.
    pub fn load(&mut self, collection: &Collection) -> Statement {
        self.copy_of(collection, 0..collection.capacity * 9 / 10)
    }

    /// Changes one field or two of many documents.
    pub fn churn(&mut self, collection: &Collection) -> Statement {
        let (slice, fields) = (self.slice(collection), document::fragment(&mut self.rng));
        format!("UPDATE {} t SET doc = doc || {} WHERE {slice}", collection.name, quote(&fields))
            .into()
    }

    /// A change after which casts throw, and one that puts it right. A replica that misses only
    /// the second holds values that no query may trip over.
    pub fn spoil_and_repair(&mut self, collection: &Collection) -> [Statement; 2] {
        let (name, slice) = (collection.name, self.slice(collection));
        let set =
            |fields| format!("UPDATE {name} t SET doc = doc || {} WHERE {slice}", quote(fields));
        let sound = document::object(&mut self.rng, &["n", "price", "flag", "o"]);
        let repair = match self.rng.u8(..5) {
            0 => format!("DELETE FROM {name} t WHERE {slice}"),
            1 => format!(
                "UPDATE {name} t SET doc = doc - '{{n,price,flag,o}}'::text[] WHERE {slice}"
            ),
            _ => set(&sound),
        };
        [set(SPOILED).into(), repair.into()]
    }

    /// A condition that about a dozen documents meet.
    fn slice(&mut self, collection: &Collection) -> String {
        let parts = collection.capacity / 12;
        format!("(t.doc->>'k')::int % {parts} = {}", self.rng.usize(..parts))
    }

    fn numbers(&mut self, collection: &Collection, most: usize) -> Range<usize> {
        let first = self.number(collection);
        first..collection.capacity.min(first + self.rng.usize(1..=most))
    }

    fn returning(&mut self) -> &'static str {
        self.pick(&["", "RETURNING t.id, t.doc", "RETURNING t.doc->'n'"])
    }

    fn copy(&mut self, collection: &Collection) -> Statement {
        let numbers = self.numbers(collection, 2);
        self.copy_of(collection, numbers)
    }

    fn copy_of(&mut self, collection: &Collection, numbers: Range<usize>) -> Statement {
        let line = |k| {
            format!("{}\t{}\n", self.id_of(collection, k), document::document(&mut self.rng, k))
        };
        let sql = format!("COPY {} (id, doc) FROM STDIN", collection.name);
        Statement::copy(sql, numbers.map(line).collect())
    }

    fn values(&mut self, collection: &Collection, numbers: impl Iterator<Item = usize>) -> String {
        let row = |k| {
            let doc = quote(&document::document(&mut self.rng, k));
            format!("('{}'::uuid, {doc}::jsonb)", self.id_of(collection, k))
        };
        format!("(VALUES {}) new (id, doc)", numbers.map(row).collect::<Vec<_>>().join(", "))
    }

    fn insert(&mut self, collection: &Collection) -> String {
        let (conflict, most) = match self.rng.u8(..4) {
            0 => (String::new(), 1),
            1 => (format!("ON CONFLICT (id) DO UPDATE SET doc = {}", self.new_content()), 25),
            _ => ("ON CONFLICT DO NOTHING".into(), 25),
        };
        let numbers = self.numbers(collection, most);
        let repeated = self.one_in(5).then_some(numbers.start);
        let rows = self.values(collection, numbers.chain(repeated));
        let columns = if collection.has_key() && self.rng.bool() { "doc" } else { "id, doc" };
        format!(
            "INSERT INTO {} AS t ({columns}) SELECT {columns} FROM {rows} {conflict} {}",
            collection.name,
            self.returning()
        )
    }

    fn merge(&mut self, collection: &Collection) -> String {
        let numbers = self.numbers(collection, 25);
        let (rows, name) = (self.values(collection, numbers), collection.name);
        format!(
            "MERGE INTO {name} t USING {rows} ON t.id = new.id \
             WHEN MATCHED AND t.doc->'n' = new.doc->'n' THEN DELETE \
             WHEN MATCHED AND t.doc ? 's' THEN UPDATE SET doc = {} \
             WHEN NOT MATCHED THEN INSERT (id, doc) VALUES (new.id, new.doc)",
            self.new_content()
        )
    }

    fn new_content(&mut self) -> String {
        let field = document::field_name(&mut self.rng);
        match self.rng.u8(..8) {
            0 => format!("t.doc - '{field}'"),
            1 => {
                let value = quote(&document::value(&mut self.rng, &field));
                format!("jsonb_set(t.doc, '{{{field}}}', {value})")
            }
            2 => format!("jsonb_set(t.doc, '{{o,x}}', '{}')", document::integer(&mut self.rng)),
            3 => "t.doc || jsonb_build_object('n', (coalesce((t.doc->>'n')::int, 0) + 1) % 12)"
                .into(),
            4 => "t.doc".to_owned(),
            _ => format!("t.doc || {}", quote(&document::fragment(&mut self.rng))),
        }
    }

    /// Left wide, changes would soon make all documents alike, or remove them all.
    fn narrow_filter(&mut self, collection: &Collection) -> String {
        let filter = self.filter(collection);
        let parts = collection.capacity / 25;
        format!("{filter} AND (t.doc->>'k')::int % {parts} = {}", self.rng.usize(..parts))
    }

    fn update(&mut self, collection: &Collection) -> String {
        let (content, filter) = (self.new_content(), self.narrow_filter(collection));
        format!(
            "UPDATE {} t SET doc = {content} WHERE {filter} {}",
            collection.name,
            self.returning()
        )
    }

    fn delete(&mut self, collection: &Collection) -> String {
        let filter = self.narrow_filter(collection);
        format!("DELETE FROM {} t WHERE {filter} {}", collection.name, self.returning())
    }

    fn joined_change(&mut self, collection: &Collection) -> String {
        let (name, other) = (collection.name, self.small_collection().name);
        let change = match self.rng.u8(..5) {
            0 => format!(
                "UPDATE {name} t SET doc = t.doc || jsonb_build_object('s', u.label) \
                 FROM labels u WHERE (t.doc->>'n')::int = u.n"
            ),
            1 | 2 => format!(
                "UPDATE {name} t SET doc = t.doc || jsonb_build_object('v', u.doc->'v') \
                 FROM {other} u WHERE u.doc->'k' = t.doc->'n'"
            ),
            // In these two a row has several partners, and must still change and count once.
            3 => format!(
                "UPDATE {name} t SET doc = {} FROM labels u WHERE (t.doc->>'n')::int > u.n",
                self.new_content()
            ),
            _ => format!("DELETE FROM {name} t USING labels u WHERE (t.doc->>'n')::int > u.n + 6"),
        };
        format!("{change} AND {} {}", self.narrow_filter(collection), self.returning())
    }

    fn call(&mut self, collection: &Collection) -> String {
        let (name, id) = (collection.name, self.id(collection));
        let fields = quote(&document::fragment(&mut self.rng));
        match self.rng.u8(..8) {
            0..=3 => {
                let numbers = self.numbers(collection, 20);
                format!(
                    "SELECT ring.put('{name}', id, doc) FROM {}",
                    self.values(collection, numbers)
                )
            }
            4 => format!("SELECT ring.patch('{name}', '{id}'::uuid, {fields})"),
            5 => {
                let field = document::field_name(&mut self.rng);
                format!("SELECT ring.patch('{name}', '{id}'::uuid, unset => '{{{field}}}')")
            }
            6 => {
                let filter = self.narrow_filter(collection);
                format!("SELECT ring.patch('{name}', id, {fields}) FROM {name} t WHERE {filter}")
            }
            _ => format!("SELECT ring.delete('{name}', '{id}'::uuid)"),
        }
    }
}
