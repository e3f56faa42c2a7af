//! How the link reaches a host that has several addresses.
