//! What the server's environment must not change.
