//! Queries. Besides the collections there are two ordinary tables: `labels (n, label)`, and
//! `ids (collection, k, id)` with every id that a document can have.

use crate::collection::Collection;
use crate::document;
use crate::generator::Generator;
use crate::statement::Statement;

impl Generator {
    pub fn query(&mut self, collection: &Collection) -> Statement {
        self.maybe_prepared(|this| match this.rng.u8(..20) {
            0..=8 => this.selection(collection).into(),
            9..=11 => Statement::ordered(this.top(collection)),
            12..=14 => this.aggregate(collection).into(),
            15..=18 => this.join(collection).into(),
            _ => this.oddity(collection).into(),
        })
    }

    fn selection(&mut self, collection: &Collection) -> String {
        let columns = self.pick(&["id, doc", "id, doc", "id", "doc->'k', doc->>'s'", "count(*)"]);
        format!("SELECT {columns} FROM {} t WHERE {}", collection.name, self.filter(collection))
    }

    fn optional_filter(&mut self, collection: &Collection) -> String {
        if self.one_in(3) { "true".to_owned() } else { self.filter(collection) }
    }

    fn sort_key(&mut self) -> String {
        let key = match self.rng.u8(..6) {
            0 | 1 => self.cast_at("n", "int"),
            2 => self.cast_at("price", "float8"),
            3 => self.text_at("s"),
            4 => self.json_at("v"),
            _ => self.cast_at("k", "int"),
        };
        format!("{key} {}", self.pick(&["", "DESC", "NULLS FIRST", "DESC NULLS LAST"]))
    }

    fn top(&mut self, collection: &Collection) -> String {
        let (name, filter) = (collection.name, self.optional_filter(collection));
        let (limit, offset) = (self.pick(&[1, 3, 10, 40, 1100]), self.pick(&[0, 0, 0, 2, 30]));
        let limit = format!("LIMIT {} OFFSET {offset}", self.literal("bigint", &limit.to_string()));
        match self.rng.u8(..5) {
            0 => format!("SELECT id, doc FROM {name} t WHERE {filter} ORDER BY id {limit}"),
            // Ties may come in any order, so only what they share is shown.
            1 => {
                let (n, direction) = (self.cast_at("n", "int"), self.pick(&["", "DESC"]));
                format!("SELECT {n} FROM {name} t WHERE {filter} ORDER BY 1 {direction} {limit}")
            }
            _ => {
                let keys = self.list(Self::sort_key);
                format!("SELECT id, doc FROM {name} t WHERE {filter} ORDER BY {keys}, id {limit}")
            }
        }
    }

    fn aggregate(&mut self, collection: &Collection) -> String {
        let (name, filter) = (collection.name, self.optional_filter(collection));
        let measures = self.list(Self::measure);
        let group = match self.rng.u8(..6) {
            0 | 1 => return format!("SELECT {measures} FROM {name} t WHERE {filter}"),
            2 => self.text_at("s"),
            3 => self.cast_at("n", "int"),
            4 => self.json_at("flag"),
            _ => self.text_at("p"),
        };
        let having = self.pick(&["", "", "HAVING count(*) > 2"]);
        format!("SELECT {group}, {measures} FROM {name} t WHERE {filter} GROUP BY 1 {having}")
    }

    fn measure(&mut self) -> String {
        let function = self.pick(&["count", "sum", "avg", "min", "max"]);
        match self.rng.u8(..8) {
            0 | 1 => self.pick(&["count(*)", "count(t.id)"]).to_owned(),
            2 => format!("{function}({})", self.cast_at("n", "int")),
            3 => format!("{function}({})", self.cast_at("price", "numeric")),
            4 => format!("{function}({})", self.cast_at("price", "float8")),
            5 => format!("{}({})", self.pick(&["min", "max", "count"]), self.text_at("s")),
            6 => format!("{function}(DISTINCT {})", self.cast_at("o.x", "int")),
            _ => format!("count(*) FILTER (WHERE {})", self.predicate()),
        }
    }

    /// A relation `u` with a column `k`, and a condition that joins it to `t`.
    fn partner(&mut self, collection: &Collection) -> (String, String) {
        let (name, other) = (collection.name, self.small_collection());
        let share = self.pick(&[3, 29]);
        let ids = format!("(SELECT * FROM ids WHERE collection = '{name}' AND k % {share} = 1) u");
        let labels = "(SELECT n AS k, label FROM labels) u".to_owned();
        match self.rng.u8(..8) {
            0 => (ids, "t.id = u.id".to_owned()),
            1 => (ids, format!("{} = u.k", self.cast_at("k", "int"))),
            2 => (labels, format!("{} = u.label", self.text_at("s"))),
            3 => (labels, format!("{} = u.k", self.cast_at("n", "int"))),
            4 => (labels, format!("{} = u.k", self.cast_at("p", "int"))),
            _ => {
                let (from, condition) = match self.rng.u8(..3) {
                    0 => (other, format!("{} = u.doc->'n'", self.json_at("k"))),
                    1 => (other, format!("{} = u.doc->>'k'", self.text_at("k"))),
                    _ => (collection, "t.id = u.id".to_owned()),
                };
                let (name, filter) = (from.name, self.filter(from));
                let rows = format!("SELECT id, doc, doc->'k' AS k FROM {name} t WHERE {filter}");
                (format!("({rows} AND (doc->>'k')::int < 40) u"), condition)
            }
        }
    }

    fn join(&mut self, collection: &Collection) -> String {
        let (t, filter) = (format!("{} t", collection.name), self.optional_filter(collection));
        let (u, on) = self.partner(collection);
        let exists = self.pick(&["EXISTS", "NOT EXISTS"]);
        match self.rng.u8(..7) {
            0 => format!("SELECT u.k, t.doc FROM {u} JOIN {t} ON {on} WHERE {filter}"),
            1 => format!("SELECT u.k, t.doc FROM {u} LEFT JOIN {t} ON {on} AND {filter}"),
            2 => format!("SELECT u.k, t.id FROM {u} LEFT JOIN {t} ON {on} WHERE {filter}"),
            3 => format!("SELECT u.k, t.id FROM {t} LEFT JOIN {u} ON {on} WHERE {filter}"),
            4 => format!(
                "SELECT u.k FROM {u} WHERE {exists} (SELECT FROM {t} WHERE {on} AND {filter})"
            ),
            5 => format!(
                "SELECT t.id FROM {t} WHERE {exists} (SELECT FROM {u} WHERE {on}) AND {filter}"
            ),
            _ => format!(
                "SELECT u.k, best.doc FROM (SELECT * FROM {u} ORDER BY k LIMIT {}) u, LATERAL \
                 (SELECT t.doc FROM {t} WHERE {on} AND {filter} ORDER BY {}, t.id LIMIT 2) best",
                self.rng.u8(1..8),
                self.sort_key()
            ),
        }
    }

    fn oddity(&mut self, collection: &Collection) -> String {
        let name = collection.name;
        match self.rng.u8(..4) {
            0 => format!("SELECT ring.get('{name}', '{}'::uuid)", self.id(collection)),
            // As the only condition it meets every row, so it throws under any plan.
            1 => format!("SELECT count(*) FROM {name} t WHERE {} > 0", self.cast_at("s", "int")),
            2 => format!(
                "SELECT id FROM {name} t WHERE {} > (SELECT avg((doc->>'n')::int) FROM {name})",
                self.cast_at("n", "int")
            ),
            _ => format!(
                "SELECT id FROM {name}, jsonb_array_elements_text(doc->'tags') tag WHERE tag = {}",
                self.draw("text", document::tag)
            ),
        }
    }
}
