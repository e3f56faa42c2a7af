//! Conditions on the row `t`, in the spellings that people and ORMs use. None of them can throw on
//! a current document, so the order in which a plan tests them does not matter.

use fastrand::Rng;

use crate::collection::Collection;
use crate::document::{self, FIELDS, PARTITIONS, pick};
use crate::generator::Generator;

const COMPARISONS: [&str; 9] = ["=", "=", "=", "<>", "<", "<=", ">", ">=", "IS DISTINCT FROM"];
const PATTERNS: [&str; 9] = ["op%", "OP%", "%É%", "%en", "_pen", "%o%", r"a\_b", "%", "1%"];
const TRUTHS: [&str; 6] = ["TRUE", "NOT TRUE", "FALSE", "NOT FALSE", "UNKNOWN", "NOT UNKNOWN"];

impl Generator {
    pub fn filter(&mut self, collection: &Collection) -> String {
        match self.rng.u8(..10) {
            0 => self.lookup(collection),
            1 => format!("{} AND {}", self.lookup(collection), self.condition(collection, 1)),
            2..=4 => self.predicate(),
            5 | 6 => format!("{} AND {}", self.predicate(), self.predicate()),
            _ => self.condition(collection, 3),
        }
    }

    fn condition(&mut self, collection: &Collection, depth: u8) -> String {
        if depth == 0 {
            return if self.one_in(8) { self.lookup(collection) } else { self.predicate() };
        }
        let left = self.condition(collection, depth - 1);
        match self.rng.u8(..8) {
            0 | 1 => format!("({left} AND {})", self.condition(collection, depth - 1)),
            2 | 3 => format!("({left} OR {})", self.condition(collection, depth - 1)),
            4 => format!("(NOT ({left}))"),
            5 => format!("(({left}) IS {})", self.pick(&TRUTHS)),
            _ => left,
        }
    }

    /// A dotted path as `jsonb`.
    pub fn json_at(&mut self, path: &str) -> String {
        match self.rng.u8(..4) {
            0 | 1 => format!("(t.doc->{})", steps(path).join("->")),
            2 => format!("(t.doc #> '{{{}}}')", path.replace('.', ",")),
            _ => format!("(t.doc[{}])", steps(path).join("][")),
        }
    }

    /// A dotted path as `text`.
    pub fn text_at(&mut self, path: &str) -> String {
        let mut steps = steps(path);
        match self.rng.u8(..8) {
            0 | 1 => format!("(t.doc #>> '{{{}}}')", path.replace('.', ",")),
            2 => format!("({} #>> '{{}}')", self.json_at(path)),
            3 => format!("jsonb_extract_path_text(t.doc, '{}')", path.replace('.', "', '")),
            _ => {
                let last = steps.pop().expect("a step");
                let parents: String = steps.iter().map(|step| format!("->{step}")).collect();
                format!("(t.doc{parents}->>{last})")
            }
        }
    }

    pub fn cast_at(&mut self, path: &str, sql_type: &str) -> String {
        let field = if self.one_in(4) { self.json_at(path) } else { self.text_at(path) };
        format!("{field}::{sql_type}")
    }

    /// Names the id, the key or the partition, whether or not this collection has one.
    fn lookup(&mut self, collection: &Collection) -> String {
        let k = self.number(collection);
        let (id, p) = (self.id_of(collection, k), (k % PARTITIONS).to_string());
        let number = |rng: &mut Rng| rng.usize(..collection.capacity).to_string();
        match self.rng.u8(..9) {
            0 => format!("t.id = {}", self.literal("uuid", &id)),
            1 => format!("t.id::text = {}", self.literal("text", &id)),
            2 => {
                let ids = self.list(|this| this.id(collection));
                format!("t.id = ANY({})", self.literal("uuid[]", &format!("{{{ids}, {id}, {id}}}")))
            }
            3 => self.equals("k", &k.to_string()),
            4 => {
                let field = self.cast_at("k", "int");
                format!("{field} IN ({})", self.list(|this| this.draw("int", number)))
            }
            5 => {
                let identity = format!("{{{}}}", document::identity(k));
                format!("t.doc @> {}", self.literal("jsonb", &identity))
            }
            6 => {
                let (partition, code) = (self.equals("p", &p), self.text_at("login.code"));
                format!("({partition} AND {code} = {})", self.literal("text", &format!("c{k}")))
            }
            7 => format!("t.id {} {}", self.pick(&["<", ">="]), self.literal("uuid", &id)),
            _ => self.equals("p", &p),
        }
    }

    fn equals(&mut self, field: &str, integer: &str) -> String {
        let (left, sql_type, right) = match self.rng.u8(..6) {
            0 => (self.text_at(field), "text", integer.to_owned()),
            1 => (self.json_at(field), "jsonb", integer.to_owned()),
            2 => (self.json_at(field), "jsonb", format!("{integer}.0")),
            3 => (self.cast_at(field, "numeric"), "numeric", format!("{integer}.00")),
            _ => (self.cast_at(field, "int"), "bigint", integer.to_owned()),
        };
        format!("{left} = {}", self.literal(sql_type, &right))
    }

    pub fn predicate(&mut self) -> String {
        match self.rng.u8(..14) {
            0 | 1 => self.containment(),
            2 => self.existence(),
            3 => self.json_path(),
            4..=6 => self.on_number(),
            7 | 8 => self.on_text(),
            9 => self.on_json(),
            10 => self.on_flag(),
            11 => self.on_null(),
            12 => self.on_anything(),
            _ => self.on_two_fields(),
        }
    }

    fn compare(
        &mut self,
        left: &str,
        sql_type: &'static str,
        source: impl Fn(&mut Rng) -> String,
    ) -> String {
        let value = |this: &mut Self| this.draw(sql_type, &source);
        match self.rng.u8(..11) {
            0 => format!("{left} IN ({})", self.list(value)),
            1 => format!("{left} NOT IN ({})", self.list(value)),
            2 => format!("{left} BETWEEN {} AND {}", value(self), value(self)),
            3 => format!("{left} = ANY(ARRAY[{}, NULL])", self.list(value)),
            4 => format!("{} {} {left}", value(self), self.pick(&COMPARISONS)),
            5 => {
                let (operator, null) = (self.pick(&["<>", "<", ">="]), self.pick(&["", ", NULL"]));
                format!("({left} {operator} ALL(ARRAY[{}{null}])) IS NOT FALSE", self.list(value))
            }
            _ => format!("{left} {} {}", self.pick(&COMPARISONS), value(self)),
        }
    }

    fn containment(&mut self) -> String {
        let tags = |rng: &mut Rng| document::value(rng, "tags");
        match self.rng.u8(..6) {
            0 => format!("{} @> {}", self.json_at("tags"), self.draw("jsonb", tags)),
            1 => format!("{} <@ {}", self.json_at("tags"), self.draw("jsonb", tags)),
            2 => format!("{} <@ t.doc", self.draw("jsonb", document::fragment)),
            _ => format!("t.doc @> {}", self.draw("jsonb", document::fragment)),
        }
    }

    fn existence(&mut self) -> String {
        let (object, key): (_, fn(&mut Rng) -> String) = match self.rng.u8(..4) {
            0 => (self.json_at("tags"), document::tag),
            1 => (self.json_at("v"), document::tag),
            _ => ("t.doc".to_owned(), document::field_name),
        };
        match self.pick(&["?", "?|", "?&"]) {
            "?" => format!("{object} ? {}", self.draw("text", key)),
            operator => {
                let keys = self.list(|this| key(&mut this.rng));
                format!("{object} {operator} {}", self.literal("text[]", &format!("{{{keys}}}")))
            }
        }
    }

    fn json_path(&mut self) -> String {
        let (n, tag) = (document::integer(&mut self.rng), document::tag(&mut self.rng));
        let (operator, path) = match self.rng.u8(..10) {
            0 => ("@?", format!("$.n ? (@ > {n})")),
            1 => ("@?", format!("$.tags[*] ? (@ == \"{tag}\")")),
            2 => ("@?", "strict $.o.y.z".to_owned()),
            3 => ("@?", format!("$ ? (@.n <= {n} && @.flag == true)")),
            4 => ("@?", format!("$.* ? (@ == {n})")),
            5 => ("@@", format!("$.o.x == {n}")),
            6 => ("@@", format!("$.price < {n} || $.s starts with \"op\"")),
            7 => ("@@", "$.v >= 1".to_owned()),
            8 => ("@@", "$.flag".to_owned()),
            _ => ("@@", "$.n < $.o.x".to_owned()),
        };
        format!("t.doc {operator} {}", self.literal("jsonpath", &path))
    }

    fn on_number(&mut self) -> String {
        if self.one_in(3) {
            let sql_type = self.pick(&["numeric", "float8"]);
            let field = self.cast_at("price", sql_type);
            return self.compare(&field, sql_type, document::price);
        }
        let path = self.pick(&["n", "n", "o.x"]);
        let sql_type = self.pick(&["int", "int", "bigint", "smallint", "numeric", "float8"]);
        let field = self.cast_at(path, sql_type);
        match self.rng.u8(..6) {
            0 => self.compare(&field, "numeric", document::price),
            1 => self.compare(&format!("{field} + 1"), "int", document::integer),
            _ => self.compare(&field, "int", document::integer),
        }
    }

    fn on_text(&mut self) -> String {
        let path = self.pick(&["s", "s", "s", "o.y.z", "tags.0", "tags.-1", "v"]);
        let field = self.text_at(path);
        match self.rng.u8(..8) {
            0 | 1 => {
                let (operator, pattern) = (
                    self.pick(&["LIKE", "LIKE", "NOT LIKE", "ILIKE", "NOT ILIKE"]),
                    self.pick(&PATTERNS),
                );
                format!("{field} {operator} {}", self.literal("text", pattern))
            }
            2 => self.compare(&format!("lower({field})"), "text", document::word),
            3 => self.compare(&format!("({field} COLLATE \"C\")"), "text", document::word),
            4 => self.compare(&format!("coalesce({field}, 'open')"), "text", document::word),
            _ => self.compare(&field, "text", document::word),
        }
    }

    fn on_json(&mut self) -> String {
        let field = self.pick(&FIELDS);
        let left = self.json_at(field);
        self.compare(&left, "jsonb", |rng| document::value(rng, field))
    }

    fn on_flag(&mut self) -> String {
        let flag = self.cast_at("flag", "boolean");
        match self.rng.u8(..4) {
            0 => flag,
            1 => format!("NOT {flag}"),
            2 => format!("{flag} IS {}", self.pick(&TRUTHS)),
            _ => format!("{flag} = {}", self.draw("boolean", |rng| rng.bool().to_string())),
        }
    }

    fn on_null(&mut self) -> String {
        let path = self.pick(&["n", "s", "v", "o.y", "v.x", "v.0", "tags.1", "absent"]);
        let field = if self.rng.bool() { self.json_at(path) } else { self.text_at(path) };
        format!("{field} IS {}", self.pick(&["NULL", "NOT NULL"]))
    }

    fn on_anything(&mut self) -> String {
        let kind = format!("jsonb_typeof({})", self.json_at("v"));
        match self.rng.u8(..4) {
            0 => self.compare(&kind, "text", |rng| pick(rng, &["null", "number", "array"]).into()),
            1 => {
                let text = self.text_at("v");
                self.compare(&text, "text", |rng| pick(rng, &["1", "1.0", "true", "[]"]).into())
            }
            2 => format!("t.doc->>{} IS NULL", self.draw("text", document::field_name)),
            _ => {
                let number = self.cast_at("v", "numeric");
                let guarded = format!("CASE WHEN {kind} = 'number' THEN {number} END");
                self.compare(&guarded, "int", |rng| rng.i32(0..3).to_string())
            }
        }
    }

    fn on_two_fields(&mut self) -> String {
        let (n, operator) = (self.cast_at("n", "int"), self.pick(&COMPARISONS));
        match self.rng.u8(..3) {
            0 => format!("{n} {operator} {}", self.cast_at("o.x", "int")),
            1 => format!("{} {operator} {}", self.text_at("s"), self.text_at("o.y.z")),
            _ => {
                let product = format!("{n} * {}", self.cast_at("price", "numeric"));
                self.compare(&product, "int", document::integer)
            }
        }
    }
}

/// Keys in quotes, and array positions without.
fn steps(path: &str) -> Vec<String> {
    let step = |step: &str| match step.parse::<i32>() {
        Ok(position) => format!("({position})"),
        Err(_) => format!("'{step}'"),
    };
    path.split('.').map(step).collect()
}
