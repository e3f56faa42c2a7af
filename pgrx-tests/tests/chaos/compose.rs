//! `examples/compose.yaml`, used as docs/docker.md says.

use std::process::Command;

use pgrx_tests::{Sql, assert_sqlstate, eventually};
use postgres::{Client, Config, Error, NoTls};

/// With what is special to a passfile, to SQL and to a shell.
const PASSWORD: &str = r#"it's: a \ "$ecret" %s"#;

/// Dropping it removes its containers and volumes.
struct Project<'a> {
    name: String,
    image: &'a str,
    replace: &'a str,
}

impl Project<'_> {
    fn command(&self, arguments: &str) -> Command {
        let has_plugin = Command::new("docker").args(["compose", "version"]).output().unwrap();
        let mut command =
            Command::new(if has_plugin.status.success() { "docker" } else { "docker-compose" });
        command
            .args(has_plugin.status.success().then_some("compose"))
            .args([
                "-p",
                &self.name,
                "-f",
                concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/compose.yaml"),
            ])
            .args(arguments.split(' '))
            .envs([("POSTGRES_PASSWORD", PASSWORD), ("RING_PEER_PASSWORD", PASSWORD)])
            .envs([("PG_RING_IMAGE", self.image), ("RING_REPLACE", self.replace)])
            // Any free ports.
            .envs(["PORT_A", "PORT_B", "PORT_C"].map(|name| (name, "")));
        command
    }

    #[track_caller]
    fn run(&self, arguments: &str) -> String {
        let output = self.command(arguments).output().expect("run Compose");
        assert!(
            output.status.success(),
            "{arguments}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8_lossy(&output.stdout).trim().to_owned()
    }

    fn is_healthy(&self, node: &str) -> bool {
        self.command(&format!("exec -T {node} pg_ring_node check"))
            .output()
            .unwrap()
            .status
            .success()
    }

    fn up(&self) {
        self.run("up -d");
        eventually("all are healthy", || ["a", "b", "c"].iter().all(|node| self.is_healthy(node)));
    }

    fn client(&self, node: &str) -> Client {
        self.connect(node).unwrap()
    }

    fn connect(&self, node: &str) -> Result<Client, Error> {
        let address = self.run(&format!("port {node} 5432"));
        let port = address.strip_prefix("127.0.0.1:").expect("a port on loopback").parse().unwrap();
        Config::new()
            .host("127.0.0.1")
            .port(port)
            .user("postgres")
            .password(PASSWORD)
            .connect(NoTls)
    }
}

impl Drop for Project<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let _ = self.command("logs --tail 40").status();
        }
        let _ = self.command("down --volumes").output();
    }
}

mod long {
    use super::*;

    #[test]
    fn three_nodes_come_up_joined_and_outlast_a_restart_and_the_loss_of_the_founders_disk() {
        let image = &crate::image();
        let mut project =
            Project { name: format!("pg_ring{:x}", fastrand::u32(..)), image, replace: "" };
        let members = "SELECT name, state FROM ring.nodes ORDER BY name";
        project.up();
        let mut a = project.client("a");
        a.comes_to_show(members, "a|normal, b|normal, c|normal");
        a.run("SELECT ring.create_collection('users')");
        a.run(r#"INSERT INTO users (doc) VALUES ('{"name": "Ada"}')"#);
        assert!(!project.run("logs").contains("ecret"));

        project.run("down");
        project.up();
        assert_eq!(project.client("c").show("SELECT doc->>'name' FROM users"), "Ada");

        project.run("down");
        let removed =
            Command::new("docker").args(["volume", "rm", &format!("{}_a", project.name)]).output();
        assert!(removed.unwrap().status.success());
        project.run("up -d a");
        eventually("a waits for the others", || {
            project.run("logs a").contains("waiting for one of")
        });
        project.run("up -d");
        eventually("a says how to go on", || project.run("logs a").contains("replace"));
        assert!(!project.is_healthy("a"));
        assert_sqlstate(project.connect("a").map(drop), "28000");

        project.replace = "a";
        project.run("up -d a");
        eventually("a is healthy", || project.is_healthy("a"));
        let mut a = project.client("a");
        assert_eq!(a.show(members), "a|normal, b|normal, c|normal");
        assert_eq!(a.show("SELECT doc->>'name' FROM ring.local('users')"), "Ada");
    }
}
