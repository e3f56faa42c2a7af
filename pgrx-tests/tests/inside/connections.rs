//! Peers get their connections before clients do, and keep none that they have given up.
