//! A second node joins a first that holds every document, and so is sent them all. Beside that, a
//! client copies the same documents into a plain table with a primary key.

use pgrx_tests::memory;
use pgrx_tests::{Cluster, Server, ServerOptions};

use crate::bulk::{self, Fillers};
use crate::report::megabytes;
use crate::ring::Ring;
use crate::system::{self, COPIES};
use crate::timing::timed;

pub fn run(size: u32) {
    let (fillers, settings) = (Fillers::new(), system::settings(1));
    let documents = || (0..size.into()).map(|number| fillers.document(number, ""));

    let plain = {
        let set =
            |options: ServerOptions, (name, value): &(&str, String)| options.setting(name, value);
        let server = Server::create("plain", settings.iter().fold(ServerOptions::default(), set));
        server.start();
        let mut client = server.client();
        let create = "CREATE TABLE docs (id uuid PRIMARY KEY DEFAULT gen_random_uuid(), doc jsonb)";
        client.batch_execute(create).expect("create the table");
        timed(|| bulk::copy_in(&mut client, documents())).1
    };

    let ring = Ring::start_empty(Cluster::builder(2).joined(1).without_proxies(), &settings);
    let create = format!("SELECT ring.create_collection('docs', {COPIES})");
    ring.client(0).batch_execute(&create).expect("create the collection");
    bulk::copy_in(&mut ring.client(0), documents());
    ring.client(0).batch_execute("VACUUM").expect("VACUUM");
    ring.client(0).batch_execute("CHECKPOINT").expect("CHECKPOINT");
    let ((joined, streamed), peak_bytes) =
        memory::peak_during(ring.cluster(), || timed(|| ring.cluster().join("b", "a")));
    joined.expect("ring.join");
    let held = ring.client(1).query_one("SELECT count(*) FROM ring.local('docs')", &[]);
    assert_eq!(held.expect("count the joiner's copies").get::<_, i64>(0), i64::from(size));

    println!("{size} documents");
    println!("{:<36}{:>8.1}", "COPY into a plain table, s", plain.as_secs_f64());
    println!("{:<36}{:>8.1}", "ring.join, s", streamed.as_secs_f64());
    println!("{:<36}{:>8.2}", "ratio", streamed.div_duration_f64(plain));
    println!("{:<36}{:>8.1}", "largest process during the join, MB", megabytes(peak_bytes as f64));
}
