//! Lets tests read and write files in a server's data directory.

use std::fs;

use crate::installation::INSTALLATION;
use crate::server::Server;

impl Server {
    pub fn read_file(&self, name: &str) -> String {
        fs::read_to_string(self.data_directory().join(name)).expect("read a server's file")
    }

    /// Writes a file that only the server's user can read, as libpq and PostgreSQL demand of keys
    /// and passwords.
    pub fn write_file(&self, name: &str, content: &str) {
        INSTALLATION.write(&self.data_directory().join(name), content);
    }
}
