//! Stores and finds documents with the `postgres` crate.
//!
//! ```sh
//! cargo run -p ring-example -- 'host=a,b,c dbname=app user=app connect_timeout=5'
//! ```

use std::time::Duration;
use std::{env, thread};

use postgres::error::SqlState;
use postgres::{Client, Error, NoTls, Transaction};
use serde_json::{Value, json};
use uuid::Uuid;

/// Too few replicas, and an unknown outcome.
const RETRIED: [&str; 2] = ["53000", "40003"];
const ATTEMPTS: u32 = 8;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let conninfo = env::args().nth(1).ok_or("usage: ring-example CONNECTION_STRING")?;

    transact(&conninfo, |transaction| {
        transaction.batch_execute("SELECT ring.create_collection('people', key => '{name}')")
    })?;

    transact(&conninfo, |transaction| {
        // The key decides the id, so a second put replaces the first.
        let ada = json!({"name": "Ada", "born": 1815});
        let id: Uuid = transaction.query_one("SELECT ring.put('people', $1)", &[&ada])?.get(0);
        // Without the cast, the server would ask for the id as text.
        let patch = "SELECT ring.patch('people', $1::uuid, $2)";
        transaction.execute(patch, &[&id, &json!({"city": "London"})])
    })?;

    let row = transact(&conninfo, |transaction| {
        transaction.query_one("SELECT doc FROM people WHERE doc->>'name' = $1", &[&"Ada"])
    })?;
    println!("{}", row.get::<_, Value>("doc"));
    Ok(())
}

/// Runs `work` in a transaction on the first host that answers.
///
/// After 40003 the work may have been done already, so it must be safe to repeat.
fn transact<T>(
    conninfo: &str,
    work: impl Fn(&mut Transaction) -> Result<T, Error>,
) -> Result<T, Error> {
    let try_once = || {
        let mut client = Client::connect(conninfo, NoTls)?;
        let mut transaction = client.transaction()?;
        let result = work(&mut transaction)?;
        // It is the commit that reaches other nodes.
        transaction.commit().map(|()| result)
    };
    for attempt in 1..ATTEMPTS {
        let result = try_once();
        match result.as_ref().err().and_then(Error::code).map(SqlState::code) {
            Some(code) if RETRIED.contains(&code) => eprintln!("retrying after {code}"),
            _ => return result,
        }
        thread::sleep(Duration::from_millis(100 << attempt));
    }
    try_once()
}
